"""Scan-8, whose operands have a batch axis and may have a length for each example."""

import numpy as np

from ...builder import Builder
from ...ir import Graph, Node, Tensor, Variable
from .registry import changed, set_operands


@changed(9, "Scan")
def _scan_over_batch(b: Builder, node: Node) -> None:
    """Becomes a Scan over the examples, around a Scan over each one's steps."""
    lengths, operands = node.operands[0], list(node.inputs[1:])
    body, scanned = node.attrs["body"], node.attrs["num_scan_inputs"]
    states, directions = len(operands) - scanned, node.attrs.get("directions")
    if lengths is not None:
        for position, backward in enumerate(directions or (), states):
            if backward:
                operands[position] = b.ReverseSequence(operands[position], lengths, batch_axis=0, time_axis=1)
        steps = b.Range(0, b.Gather(b.Shape(operands[-1]), 1), 1)
        operands.append(b.Less(steps, b.Unsqueeze(lengths, [1])))
        scanned, directions = scanned + 1, None
        _skip_padded_steps(b.child(), body, states)

    def one_example(inner: Builder, *example: Tensor) -> list[Tensor]:
        attrs = {"body": body, "num_scan_inputs": scanned, "scan_input_directions": directions}
        results = inner.node("Scan", example, len(body.outputs), **attrs)
        for result, output in zip(results, body.outputs):
            result.dtype = output.dtype
        return results

    examples = [Variable("example", operand.dtype) for operand in operands]
    node.attrs = {"body": b.subgraph(one_example, *examples), "num_scan_inputs": len(operands)}
    set_operands(node, 0, operands)


def _skip_padded_steps(b: Builder, body: Graph, states: int) -> None:
    """Adds an input to `body`. Where it is false, the states stay as they are and the outputs are zero."""
    is_real = Variable(b.names.fresh("is_real"), np.dtype(bool), ())
    otherwise = [*body.inputs[:states], *(b.like(0, output) for output in body.outputs[states:])]
    body.outputs = [b.Where(is_real, output, other) for output, other in zip(body.outputs, otherwise)]
    body.inputs = [*body.inputs, is_real]
    body.nodes += b.nodes
