"""Lets a model that was exported for one batch size take any, so that BatchNormalization sees the whole batch."""

from ...graph import Builder, Model, Node, infer_types, rewrite
from ...graph.batch_axis import follow_batch
from ..simplify import Simplify


def fixed_batch_size(model: Model) -> int | None:
    """The size that all the inputs declare for their first axis."""
    sizes = {tensor.shape[0] for tensor in model.required_inputs if tensor.shape}
    return size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) and size > 0 else None


def free_batch_size(model: Model) -> bool:
    """Makes the inputs' first axis dynamic, if every node is proved to treat each example by itself."""
    if (size := fixed_batch_size(model)) is None:
        return False
    Simplify().apply(model)
    infer_types(model)
    batch = follow_batch(model, (tensor for tensor in model.required_inputs if tensor.shape), size)
    if not batch.is_free:
        return False
    spelled = dict(batch.spelled)

    def respell(b: Builder, node: Node) -> None:
        if node in spelled:
            shape, source, place = node.inputs[spelled[node]], batch.axes[node.inputs[0]], batch.axes[node.outputs[0]]
            examples = b.Slice(b.Shape(node.inputs[0]), [source], [source + 1])
            parts = b.Slice(shape, [0], [place]), examples, b.Slice(shape, [place + 1], [node.outputs[0].rank or 0])
            node.inputs[spelled[node]] = b.Concat(*parts, axis=0)

    rewrite(model, respell)
    for tensor, axis in batch.axes.items():
        if tensor.shape is not None:
            tensor.shape = (*tensor.shape[:axis], "batch", *tensor.shape[axis + 1 :])
    infer_types(model)
    return True
