"""A run's state as one safetensors file, which is replaced whole."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from ...graph import Model
from ...graph.errors import SutureError, abridged
from ...graph.io.safetensors import read_safetensors
from ...graph.weights.files import writing
from ..sharding import Placement, fetch
from .storage import write_safetensors

FORMAT_VERSION = 1
FILE_NAME = "checkpoint.safetensors"

_KEY = "suture.checkpoint"


class CheckpointError(SutureError):
    """A checkpoint cannot be read, or belongs to another model or optimizer."""


def checkpoint_file(path: str | os.PathLike[str]) -> Path:
    """A checkpoint is a folder with one file, or that file alone if the path ends in .safetensors."""
    path = Path(path)
    return path if path.suffix == ".safetensors" else path / FILE_NAME


def identify(model: Model, variable: Iterable[str]) -> dict[str, Any]:
    """Checksums of all that a checkpoint relies on and does not hold: the graph, and the weights that stay."""
    graph = [(node.kind, [tensor.name for tensor in node.inputs]) for node in model.graph.all_nodes()]
    weights = dict.fromkeys(sorted(model.initializers.keys() - set(variable)), 0)
    for name, tensor in model.initializers.items():
        for chunk in tensor.weight.chunks() if name in weights and tensor.dtype != object else ():
            weights[name] = zlib.crc32(np.frombuffer(chunk, np.uint8).data, weights[name])
    return {"graph": zlib.crc32(json.dumps(graph).encode()), "frozen": weights}


def write_checkpoint(path: Path, tree: Any, header: Mapping[str, Any], placement: Placement) -> None:
    metadata = {_KEY: json.dumps({"version": FORMAT_VERSION, **header})}
    arrays = {name: fetch(_plain(leaf)) for name, leaf in _named(tree).items()}
    if placement.writes_files:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_safetensors(path, arrays, metadata)
    placement.wait_for_all("checkpoint")


def read_header(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_KEY])
        version = header["version"]
    except FileNotFoundError:
        raise CheckpointError(f"there is no checkpoint at {path}") from None
    except (KeyError, TypeError):
        raise CheckpointError(f"{path} holds arrays, but is not a Suture checkpoint") from None
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error}") from None
    if version != FORMAT_VERSION:
        raise CheckpointError(f"{path} has the format version {version}; this Suture reads version {FORMAT_VERSION}")
    return header


def check_same_model(path: Path, header: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Both hold the model's name, its parameters' shapes, and `identify`'s checksums."""
    saved, own = header["parameters"], expected["parameters"]
    changed = [name for name, total in expected["frozen"].items() if header["frozen"].get(name, total) != total]
    if reshaped := [name for name in own if name in saved and saved[name] != own[name]]:
        reason = f"its {reshaped[0]!r} has the shape {saved[reshaped[0]]}, not {own[reshaped[0]]}"
    elif saved.keys() != own.keys():
        sides = (("it lacks", own.keys() - saved.keys()), ("it also trains", saved.keys() - own.keys()))
        reason = "; ".join(f"{verb} {abridged(map(repr, sorted(names)), 4)}" for verb, names in sides if names)
    elif header["graph"] != expected["graph"]:
        reason = "the graphs differ"
    elif changed:
        reason = f"the frozen {abridged(map(repr, changed), 4)} had other values"
    else:
        return
    raise CheckpointError(
        f"{path} is a checkpoint of {header['model']!r}, and does not fit {expected['model']!r}: {reason}"
    )


def read_arrays(path: Path, like: Any, shardings: Any, placement: Placement) -> Any:
    """The file's arrays, in the structure and types of `like`."""
    stored, expected = read_safetensors(path), _named(like)
    if differing := sorted(stored.keys() ^ expected.keys()):
        side = "has" if differing[0] in stored else "lacks"
        raise CheckpointError(f"{path} was saved with another optimizer or precision: it {side} {differing[0]!r}")
    leaves = []
    for (name, leaf), sharding in zip(expected.items(), jax.tree.leaves(shardings), strict=True):
        weight, plain = stored[name], _plain(leaf)
        if (weight.dtype, weight.shape) != (plain.dtype, plain.shape):
            found, wanted = (f"{each.dtype}{list(each.shape)}" for each in (weight, plain))
            raise CheckpointError(f"{path}: expected {name!r} as {wanted}, found {found}")
        array = placement.own(weight.load(), sharding)
        leaves.append(array if plain is leaf else jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)))
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _named(tree: Any) -> dict[str, Any]:
    leaves, _ = jax.tree.flatten_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _plain(leaf: Any) -> Any:
    """Some optimizers keep a PRNG key."""
    return jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
