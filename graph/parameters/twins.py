"""Brings back a layer that the dynamo exporter dropped because an equal one had the same input."""

import re
from collections import defaultdict

from ..ir import Constant, Node, Tensor, Variable
from ..traits import LAYERS
from .fixed_constants import NORMS, layer_weight
from .module_paths import Use, reads
from .restoring import Restoration
from .torch_record import call_of, function_of, name_of_call


def restore_twins(work: Restoration) -> None:
    """Two fresh norms of one tensor become one node. Its readers still name the call whose result they wanted."""
    untraced: dict[str, list[str]] = defaultdict(list)
    for name in work.record.untraced():
        untraced[name.rpartition(".")[0]].append(name.rpartition(".")[2])
    if not untraced:
        return
    graph, calls = work.model.graph, {name_of_call(node) for node in work.model.graph.all_nodes()}
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if node.kind not in LAYERS | NORMS and not (node.kind == "Add" and layer_weight(node)):
            continue
        for group in _readers_of_lost_calls(node, calls):
            if twin := _twin(work, node, untraced):
                nodes.append(twin)
                work.redirect(group, twin.outputs[0])
            elif weight := layer_weight(node):
                work.guess(weight, "an equal layer with the same input may have been merged with it")
    graph.nodes = nodes
    work.relink()


def _readers_of_lost_calls(node: Node, calls: set[str]) -> list[list[Use]]:
    own, groups = name_of_call(node), defaultdict(list)
    for use in reads(node.outputs[0]):
        passed = re.findall(r"%(\w+)", " ".join(call_of(use[0])[1]))
        lost = [name for name in passed if name not in calls and function_of(name) == function_of(own)]
        if len(lost) == 1 and own not in passed and name_of_call(use[0]) != own:
            groups[lost[0]].append(use)
    return list(groups.values())


def _twin(work: Restoration, node: Node, untraced: dict[str, list[str]]) -> Node | None:
    """A copy of `node` for a sibling module that has the same parameters, and has left no trace."""
    own = [t for t in node.inputs if isinstance(t, Constant) and work.record.is_parameter.get(t.name)]
    if not own or len(node.outputs) > 1 or node.kind in ("Add", "MatMul"):
        return None
    parent, parts = own[0].name.rpartition(".")[0].rpartition(".")[0], [t.name.rpartition(".")[2] for t in own]
    siblings = (module for module, names in untraced.items() if module.rpartition(".")[0] == parent and names == parts)
    if (module := next(siblings, None)) is None:
        return None
    del untraced[module]
    copies: dict[Tensor, Tensor] = {
        tensor: work.add(work.fresh(f"{module}.{part}"), tensor.weight, f"stored once with {tensor.name}", tensor.name)
        for tensor, part in zip(own, parts)
    }
    result = Variable(work.fresh(node.outputs[0].name), node.outputs[0].dtype, node.outputs[0].shape)
    return Node(node.op, work.fresh(node.name), dict(node.attrs), [copies.get(t, t) for t in node.inputs], [result])
