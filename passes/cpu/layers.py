"""The nodes of a static graph that a generated CPU kernel could take: products, convolutions and pools."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import Node
from ...graph.normalize.rewrites.registry import KEPT
from ...graph.traits import is_static, sizes
from ...graph.weights.panels import Method, Panels
from .matrices import is_bytes

CONVOLUTION, INTEGER_CONVOLUTION = "suture.ChannelsLastConv", "suture.ChannelsLastConvInteger"
ON_INTEGERS = ("MatMulInteger", INTEGER_CONVOLUTION)
KINDS = ("Gemm", "MatMul", "MaxPool", CONVOLUTION, *ON_INTEGERS)
# XLA does fewer channels, or a smaller result, as fast.
_MIN_SLIDING_WIDTH = 4
MIN_SLIDING_SIZE = 1 << 12
_MAX_GROUP_COLUMNS = 128


@dataclass(frozen=True)
class Layer:
    """A node that multiplies rows, or windows of images, by one matrix. Or a pool, which has the windows alone.

    Attributes:
        depth: How many elements a column is made from.
    """

    node: Node
    depth: int
    columns: int
    geometry: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> "Layer | None":
        if node.kind not in KINDS or node.kind in KEPT or not is_static(node):
            return None
        x, y, attrs = node.inputs[0], node.outputs[0], dict(node.attrs)
        if not sizes(y) or min(attrs.get("pads") or [0]) < 0:
            return None
        if node.kind == "MaxPool":
            return cls._of_pool(node)
        if node.kind not in ON_INTEGERS and y.dtype != np.float32:
            return None
        weight = sizes(node.inputs[1])
        if node.kind not in (CONVOLUTION, INTEGER_CONVOLUTION):
            return cls(node, sizes(x)[-1], sizes(y)[-1], {}) if len(weight) == 2 and not attrs.get("transA") else None
        attrs.pop("tiled", None)
        kernels = {"winograd": (3, 3), "taps": weight[:-2], "stored": weight[2:]}
        if not (kernel := kernels.get(attrs.pop("form", None if node.kind == CONVOLUTION else "stored"))):
            return None
        depth = math.prod(kernel) * sizes(x)[-1] // attrs.get("group", 1)
        return cls(node, depth, sizes(y)[-1], attrs | {"kernel_shape": list(kernel)}) if len(kernel) < 3 else None

    @classmethod
    def _of_pool(cls, node: Node) -> "Layer | None":
        """As `ChannelsLast` leaves it: one channel, and a last axis that the window does not move along."""
        x, attrs, dims = node.inputs[0], dict(node.attrs), sizes(node.inputs[0])
        if (
            len(node.outputs) > 1
            or len(dims) not in (4, 5)
            or dims[1] != 1
            or not (x.dtype == np.float32 or is_bytes(x))
        ):
            return None
        attrs.pop("storage_order", None)
        lists = {name: list(attrs[name]) for name in ("dilations", "kernel_shape", "strides") if name in attrs}
        pads, axes = list(attrs.get("pads") or [0] * 2 * (len(dims) - 2)), len(dims) - 3
        # Otherwise a window could hold nothing but padding.
        is_covered = max(pads) < min(lists["kernel_shape"][:-1]) and max(lists.get("dilations", [1])) == 1
        if {each.pop() for each in lists.values()} != {1} or pads.pop() or pads.pop(axes) or not is_covered:
            return None
        geometry = attrs | lists | {"pads": pads, "group": dims[-1]}
        return cls(node, math.prod(lists["kernel_shape"]), dims[-1], geometry)

    @property
    def slides(self) -> bool:
        return self.geometry.get("group", 1) > 1 or self.node.kind == "MaxPool"

    @property
    def rows(self) -> int:
        return math.prod(sizes(self.node.outputs[0])[:-1])

    def sliding_panels(self, lanes: int) -> Panels | None:
        """Those of a layer that `slides`, if the kernel has room for it."""
        geometry, groups, is_pool = self.geometry, self.geometry["group"], self.node.kind == "MaxPool"
        inputs, outputs = sizes(self.node.inputs[0])[-1] // groups, self.columns // groups
        width = lanes if inputs == outputs == 1 else math.gcd(outputs, 2 * lanes)
        panels = Panels(Method.MAXIMA if is_pool else Method.TAPS, lanes, columns=width)
        ones = [1] * len(geometry["kernel_shape"])
        spans = [(size - 1) * by + 1 for size, by in zip(geometry["kernel_shape"], geometry.get("dilations") or ones)]
        fits = panels.takes_window(spans, (geometry.get("strides") or ones)[-1], inputs * max(width // outputs, 1))
        gains = min(width, self.columns) >= _MIN_SLIDING_WIDTH and self.rows * self.columns >= MIN_SLIDING_SIZE
        return panels if fits and gains and outputs <= _MAX_GROUP_COLUMNS else None
