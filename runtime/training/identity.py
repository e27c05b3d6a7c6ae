"""Checksums of what a checkpoint relies on and does not hold: the graph, and the weights that the run began with."""

import json
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...graph import Constant, Model
from ...graph.errors import abridged
from ...passes.training.lora import adapter_scales
from ..weights.store import READING_THREADS


def identify(model: Model, variable: Collection[str]) -> dict[str, Any]:
    """Format 1 has only "graph" and "frozen". `variable` names the weights that training changes."""
    nodes, stored = list(model.graph.all_nodes()), model.initializers
    graph = [(node.kind, [tensor.name for tensor in node.inputs]) for node in nodes]
    attributes = [{name: _plain(value) for name, value in node.attrs.items()} for node in nodes]
    with ThreadPoolExecutor(READING_THREADS) as pool:
        weights = dict(sorted(zip(stored, pool.map(_checksum, stored.values()))))
    return {
        "graph": zlib.crc32(json.dumps(graph).encode()),
        "attributes": zlib.crc32(json.dumps(attributes, sort_keys=True).encode()),
        "lora_scales": adapter_scales(model),
        "frozen": {name: total for name, total in weights.items() if name not in variable},
        "start": {name: total for name, total in weights.items() if name in variable},
    }


def difference(saved: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """Why a checkpoint does not fit. Both hold the "parameters" with their shapes, and what `identify` gives."""

    def differs(key: str) -> bool:
        return key in saved and saved[key] != own[key]

    def changed(key: str) -> str:
        return abridged(
            (repr(name) for name, total in own[key].items() if saved.get(key, {}).get(name, total) != total), 4
        )

    theirs, ours = saved["parameters"], own["parameters"]
    if reshaped := [name for name in ours if name in theirs and theirs[name] != ours[name]]:
        return f"its {reshaped[0]!r} has the shape {theirs[reshaped[0]]}, not {ours[reshaped[0]]}"
    if theirs.keys() != ours.keys():
        sides = (("it lacks", ours.keys() - theirs.keys()), ("it also trains", theirs.keys() - ours.keys()))
        return "; ".join(f"{verb} {abridged(map(repr, sorted(names)), 4)}" for verb, names in sides if names)
    if differs("graph"):
        return "the graphs differ"
    if differs("lora_scales"):
        found, expected = (", ".join(f"{scale:g}" for scale in side["lora_scales"]) for side in (saved, own))
        return f"its LoRA alpha / rank was {found}, not {expected}"
    if differs("attributes"):
        return "the graphs differ in an attribute or a constant"
    if names := changed("frozen"):
        return f"the frozen {names} had other values"
    if names := changed("start"):
        return f"its run began with other values of {names}"
    return None


def _checksum(tensor: Constant) -> int:
    total = 0
    for chunk in tensor.weight.chunks() if tensor.dtype != object else ():
        total = zlib.crc32(chunk.data, total)
    return total


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Constant):
        return _checksum(value)
    return value if isinstance(value, int | float | str) else None  # a subgraph's nodes are listed themselves
