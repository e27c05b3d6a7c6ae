"""Where XLA's CPU compiler must stop fusing.

It copies cheap ops into each of their readers, however many lie before them. Every layer of a residual network would
then add up all earlier layers again, and both the compile and the run would grow with the square of the depth.
"""

from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ....graph import Constant, Graph, Node, Tensor, dtypes
from ....graph.traits import LAYERS, Cost, traits_of
from ...tracing.context import Array, is_traced

_WRONG_IN_A_REDUCTION = LAYERS | {"Clip", "HardSigmoid", "Max", "Min", "Relu", "suture.ChannelsLastConv"}
_MAX_SOURCES = 2
_MAX_LENGTH = 32
_MIN_NESTED_SIZE = 1 << 12


def fusion_ends(graph: Graph) -> set[Node]:
    """The cheap nodes with several readers that would cost each of them more to repeat than to read from memory."""
    nodes = list(graph.all_nodes())
    reads = Counter(tensor for node in nodes for tensor in set(node.inputs))
    # For each fused tensor: the tensors in memory that it is made from, and the longest run of nodes since them.
    fused: dict[Tensor, tuple[frozenset[Tensor], int]] = {}
    ends = set()
    for node in nodes:
        if traits_of(node).cost > Cost.FUSED:
            continue
        parts = [fused.get(t, (frozenset([t]), 0)) for t in node.inputs if t.name and not isinstance(t, Constant)]
        sources = frozenset(list({tensor for sources, _ in parts for tensor in sources})[: _MAX_SOURCES + 1])
        length = 1 + max((length for _, length in parts), default=0)
        if reads[node.outputs[0]] > 1 and (len(sources) > _MAX_SOURCES or length > _MAX_LENGTH):
            ends.add(node)
        else:
            fused[node.outputs[0]] = sources, length
    return ends


def unfused(value: Array, is_nested: bool) -> Array:
    """`value` behind a barrier. A loop over small values is left alone: XLA compiles it whole, as one kernel."""
    if not is_traced(value) or (is_nested and value.size < _MIN_NESTED_SIZE):
        return value
    return jax.lax.optimization_barrier(value)


def apart_from_reductions(node: Node, results: Sequence[Array]) -> Sequence[Array]:
    """For a target with faulty reductions, which may be the caller's own and so cannot be changed.

    XLA drops a barrier too early there. A rounding to the same type stays: loops fuse it, and the library cannot.
    """
    if node.kind not in _WRONG_IN_A_REDUCTION or not is_traced(y := results[0]) or not dtypes.is_float(y.dtype):
        return results
    return [jax.lax.reduce_precision(y, jnp.finfo(y.dtype).nexp, jnp.finfo(y.dtype).nmant)]
