"""A run's state as one safetensors file, which is replaced whole."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import safetensors

from ...graph.errors import SutureError
from ...graph.io.safetensors import read_safetensors
from ...graph.weights.files import writing
from ..sharding import Placement, fetch
from .identity import difference
from .locks import claimed
from .storage import write_safetensors

FORMAT_VERSION = 2
FILE_NAME = "checkpoint.safetensors"

_KEY = "suture.checkpoint"


class CheckpointError(SutureError):
    """A checkpoint cannot be read, or belongs to another model or optimizer."""


def checkpoint_file(path: str | os.PathLike[str]) -> Path:
    """A checkpoint is a folder with one file, or that file alone if the path ends in .safetensors."""
    path = Path(path)
    return path if path.suffix == ".safetensors" else path / FILE_NAME


@contextlib.contextmanager
def claimed_checkpoint(path: Path) -> Iterator[None]:
    """Makes the file's folder, and keeps other runs from writing the file."""
    with writing(path):
        if path.parent.is_file():
            raise NotADirectoryError(f"{path.parent} is a file, and a checkpoint is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
    with claimed(path):
        yield


def write_checkpoint(path: Path, tree: Any, header: Mapping[str, Any], placement: Placement) -> None:
    metadata = {_KEY: json.dumps({"version": FORMAT_VERSION, **header})}
    arrays = {name: fetch(_plain(leaf)) for name, leaf in _named(tree).items()}
    if placement.writes_files:
        with claimed_checkpoint(path):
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
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(f"{path} has the format version {version}; this Suture reads up to {FORMAT_VERSION}")
    return header


def check_same_model(path: Path, header: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if reason := difference(header, expected):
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
