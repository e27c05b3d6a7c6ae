"""Decides what each Identity node stands for that TorchScript left in place of a weight which equals an earlier one."""

import re
from collections import defaultdict
from collections.abc import Hashable

from .. import dtypes
from ..ir import Constant, Node, Tensor
from . import tables
from .module_paths import origin
from .restoring import Restoration


def is_exporters_alias(node: Node) -> bool:
    if node.kind != "Identity" or not re.fullmatch(r"Identity_\d+", node.name):
        return False
    return isinstance(node.inputs[0], Constant) and dtypes.is_float(node.inputs[0].dtype)


def resolve_aliases(work: Restoration) -> None:
    """A named alias is a tensor of the module. A folded one may also be a second call of the same layer."""
    results = {tensor for graph in work.model.graph.walk() for tensor in graph.outputs}
    aliases: dict[Constant, list[Tensor]] = defaultdict(list)
    for node in filter(is_exporters_alias, work.model.graph.all_nodes()) if work.record.is_torch else ():
        if node.outputs[0].outputs and node.outputs[0] not in results:
            aliases[node.inputs[0]].append(node.outputs[0])
    named = [source for source, group in aliases.items() if any(map(work.record.is_named, group))]
    resolver = _Resolver(work, is_fresh=bool(named), has_clones=not all(map(tables.is_uniform, named)))
    work.replace({alias: new for source, group in aliases.items() for alias, new in resolver.resolve(source, group)})


class _Resolver:
    """Tells layers apart by their bias or their module.

    Args:
        is_fresh: Whether some of the module's tensors are equal, as they are before any training.
        has_clones: Whether some of those are random, as in a copied layer.
    """

    def __init__(self, work: Restoration, is_fresh: bool, has_clones: bool) -> None:
        self._work = work
        self._is_fresh = is_fresh
        self._has_clones = has_clones

    def resolve(self, source: Constant, aliases: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each alias, with the initializer that takes its place."""
        work, is_uniform = self._work, tables.is_uniform(source)
        layers: dict[Hashable, Tensor] = {(first := self._layer(source, is_uniform)): source}
        resolved = []
        for alias in sorted(aliases, key=_serial):
            layer = self._layer(alias, is_uniform)
            is_own = work.record.is_named(alias) or alias.name in work.kept
            # A copy of a layer would have an equal bias.
            is_tied = isinstance(layer, Tensor) and isinstance(first, Tensor) and origin(layer) is not origin(first)
            is_open = not (is_own or is_uniform or is_tied or layer in layers or self._has_clones)
            if not is_own and (layer in layers or is_tied or (is_open and not self._is_fresh)):
                work.note(tensor := layers.get(layer, source), "used by more than one call", alias.name)
            else:
                tensor = work.add(alias.name, source.weight, f"stored once with {source.name}", source.name)
            if is_open:
                choice = "share it" if tensor is source else "each have their own"
                work.guess(tensor, f"layers with equal weights may be tied or cloned; here they {choice}")
            layers.setdefault(layer, tensor)
            resolved.append((alias, tensor))
        return resolved

    def _layer(self, tensor: Tensor, is_uniform: bool) -> Hashable:
        """What is equal for two calls of one layer."""
        if (node := next((node for node in tensor.outputs if not is_exporters_alias(node)), None)) is None:
            return object()
        module = self._work.modules.of(node)
        if is_uniform:
            return module, node.name.rpartition("/")[2] or node
        readers = node.outputs[0].outputs if node.kind == "MatMul" else ()
        added = (x for reader in readers if reader.kind == "Add" for x in reader.inputs)
        bias = next((x for x in added if isinstance(origin(x), Constant) and self._work.record.is_named(x)), None)
        return bias or (module if module or not self._has_clones else node)


def _serial(tensor: Tensor) -> int:
    """Exporters number their tensors in the order of the calls."""
    return int(match[0]) if (match := re.search(r"\d{1,18}$", tensor.name)) else 0
