"""The one form of a model that rules are written for."""

from ..builder import Builder
from ..edit import relink
from ..inference import infer_types
from ..ir import Constant, Model
from .functions import inline_functions
from .opsets import upgrade_opset
from .rewrites import rewrite_fused_ops


def normalize(model: Model, *, to_compile: bool = False) -> None:
    """Leaves only standard ops of MIN_OPSET or later where it can, and all initializers in the main graph.

    Loading leaves a model as the file has it. A pass or lowering that reads ops calls this first. With `to_compile`,
    ONNX's Attention becomes Suture's own op too.
    """
    inline_functions(model)
    if model.opsets.get("", 13) < 13:
        infer_types(model)  # ranks let the old Softmax stay one node
    upgrade_opset(model)
    _hoist_initializers(model)
    for node in model.graph.all_nodes():
        if node.kind == "Constant":
            node.attrs = {"value": Constant.from_attributes(node.attrs)}
    rewrite_fused_ops(model, late=to_compile)


def _hoist_initializers(model: Model) -> None:
    main, *subgraphs = model.graph.walk()
    if not any(graph.initializers for graph in subgraphs):
        return
    b = Builder(model)
    owners: dict[str, int] = {}
    for graph in (main, *subgraphs):
        for tensor in graph.defined():
            owners[tensor.name] = owners.get(tensor.name, 0) + 1
    for graph in subgraphs:
        hoisted = [tensor for tensor in graph.initializers if tensor not in graph.inputs]
        for tensor in hoisted:
            if owners[tensor.name] > 1:
                tensor.name = b.names.fresh(tensor.name)
        main.initializers += hoisted
        graph.initializers = [tensor for tensor in graph.initializers if tensor in graph.inputs]
        inner = b.child()
        graph.outputs = [inner.Identity(tensor) if tensor in hoisted else tensor for tensor in graph.outputs]
        graph.nodes += inner.nodes
    relink(model)
