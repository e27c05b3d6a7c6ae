"""Builds valid random models. Each step adds a few nodes that read earlier tensors, whose shapes it keeps track of."""

import math

import numpy as np
from onnx import helper
from onnx.numpy_helper import from_array

from tests.lowering.ops.support import describe, model_of


class RandomGraph:
    """All tracked tensors are float32 and of moderate size, so one tolerance fits every graph.

    A `large` graph has tensors of tens of thousands of elements, which XLA hands to its library's kernels.
    """

    def __init__(self, seed, large=False):
        self.rng = np.random.default_rng(seed)
        self.large = large
        self.opset = self.pick([11, 13, 17, 18, 21, 23])
        self.nodes, self.initializers, self.shapes, self.weights = [], {}, {}, []
        self.feed = {f"x{k}": self.normal(self.input_shape()) for k in range(2)}
        self.shapes |= {name: value.shape for name, value in self.feed.items()}
        for _ in range(self.rng.integers(6, 16)):
            x = self.pick(list(self.shapes)[-4:])
            if (made := self.pick(STEPS)(self, x, self.shapes[x])) and math.prod(made[1]) <= (
                200_000 if large else 2000
            ):
                self.shapes[made[0]] = tuple(map(int, made[1]))
        # Everything feeds the loss, so that there is a gradient to build.
        means = [self.add("ReduceMean", self.add("Sin", name), keepdims=0) for name in self.shapes]
        self.loss = self.add("Sum", *means)
        self.shapes[self.loss] = ()
        outputs = list(self.shapes)[len(self.feed) :][-4:]
        self.model = model_of(self.nodes, self.feed, [], self.initializers, self.opset)
        self.model.graph.output.extend(describe(name, self.normal(self.shapes[name])) for name in outputs)
        for value in self.model.graph.input[: self.pick([0, 1, 2])]:
            value.type.tensor_type.shape.dim[0].dim_param = f"{value.name}_batch"

    def input_shape(self):
        if self.large:
            return self.pick([(784, 64), (6, 4096), (4, 96, 48), (2, 32, 20, 20)])
        return self.rng.integers(1, 6, self.pick([2, 3, 4]))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def normal(self, shape):
        return self.rng.standard_normal(tuple(shape)).astype(np.float32)

    def axis(self, shape):
        return int(self.rng.integers(-len(shape), len(shape)))

    def constant(self, value):
        name = f"c{len(self.initializers)}_{len(self.nodes)}"
        self.initializers[name] = np.asarray(value, np.int64 if isinstance(value, list) else None)
        return name

    def weight(self, *shape):
        """Often equal to another weight, or to a neutral element, which is what passes look for."""
        values = self.pick([self.normal(shape) / 2] * 3 + [np.full(shape, fill, np.float32) for fill in (0, 1)])
        self.weights.append(self.constant(values))
        return self.weights[-1]

    def factor(self, inner, *shape):
        """A product's weight. In a large graph it keeps the sums moderate, and may be one value that XLA can see."""
        if not self.large:
            return self.weight(*shape)
        if self.pick([0, 1]):
            return self.add("ConstantOfShape", list(map(int, shape)), value=from_array(np.float32([1 / inner])))
        self.weights.append(self.constant(self.normal(shape) / np.float32(math.sqrt(inner))))
        return self.weights[-1]

    def add(self, op, *inputs, outputs=1, **attrs):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"{op.lower()}{len(self.nodes)}_{k}" for k in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attrs))
        return self.pick(results)

    def with_axes(self, op, x, axes, since, **attrs):
        """An op whose axes are an input from opset `since` on."""
        return self.add(op, x, axes, **attrs) if self.opset >= since else self.add(op, x, axes=axes, **attrs)

    def peer(self, shape):
        """A tensor that broadcasts to `shape`."""
        fitting = [name for name, other in self.shapes.items() if other == shape[len(shape) - len(other) :]]
        return self.pick([*fitting, self.weight(*(self.pick([size, 1]) for size in shape[self.pick([0, 1]) :]))])


def replaced(shape, axis, *sizes):
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def unary(g, x, shape):
    ops = ["Abs", "Cos", "Elu", "Erf", "HardSigmoid", "Identity", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Softplus"]
    return g.add(g.pick(ops), x), shape


def binary(g, x, shape):
    return g.add(g.pick(["Add", "Sub", "Mul", "Max", "Min"]), *g.pick([(x, g.peer(shape)), (g.peer(shape), x)])), shape


def quotient(g, x, shape):
    return g.add("Div", x, g.add("Sqrt", g.add("Add", g.add("Pow", x, np.float32(2)), np.float32(1)))), shape


def repeated(g, x, shape):
    """The same op twice, with equal or unequal attributes."""
    return g.add("Add", *(g.add("LeakyRelu", x, alpha=g.pick([0.1, 0.5])) for _ in range(2))), shape


def masked(g, x, shape):
    positions = g.add("Range", np.int64(0), g.add("Gather", g.add("Shape", x), np.int64(-1)), np.int64(1))
    return g.add("Where", g.add("Less", positions, np.int64(2)), x, g.peer(shape)), shape


def cast(g, x, shape):
    return g.add("Cast", g.add("Cast", x, to=g.pick([1, 11])), to=1), shape


def clip(g, x, shape):
    return g.add("Clip", x, g.pick(["", np.float32(-0.5)]), np.float32(0.7)), shape


def softmax(g, x, shape):
    return g.add(g.pick(["Softmax", "LogSoftmax"]), x, axis=g.axis(shape)), shape


def layer_norm(g, x, shape):
    if g.opset >= 17:
        return g.add("LayerNormalization", x, g.weight(shape[-1]), g.weight(shape[-1]), epsilon=0.1), shape


def reduce(g, x, shape):
    op, axis = g.pick(["ReduceMax", "ReduceMean", "ReduceSum", "ReduceL2"]), g.axis(shape)
    if op == "ReduceSum" and g.large:
        x = g.add("Mul", x, np.float32(1 / shape[axis]))
    keep = int(len(shape) == 1 or g.pick([0, 1]))
    y = g.with_axes(op, x, [axis], 13 if op == "ReduceSum" else 18, keepdims=keep)
    return y, replaced(shape, axis, *[1] * keep)


def matmul(g, x, shape):
    width = g.pick([1, 32, 64] if g.large else [1, 3, 8])
    return g.add("Tanh", g.add("MatMul", x, g.factor(shape[-1], shape[-1], width))), replaced(shape, -1, width)


def gemm(g, x, shape):
    flat = g.add("Flatten", x, axis=len(shape) - 1)
    y = g.add(
        "Gemm", flat, g.factor(shape[-1], 4, shape[-1]), g.weight(4), transB=1, alpha=0.5, beta=g.pick([0.0, 1.0])
    )
    return y, (math.prod(shape[:-1]), 4)


def transpose(g, x, shape):
    for _ in range(g.pick([1, 2])):
        order = g.rng.permutation(len(shape)).tolist()
        x, shape = g.add("Transpose", x, perm=order), [shape[axis] for axis in order]
    return x, shape


def reshape(g, x, shape):
    """As exporters write it, with the target computed from the shape."""
    target = g.add("Concat", g.add("Slice", g.add("Shape", x), [0], [1]), [-1], axis=0)
    return g.add("Reshape", x, g.pick([target, [0, -1]])), (shape[0], math.prod(shape[1:]))


def expand(g, x, shape):
    if len(shape) < 4:
        return g.add("Expand", g.with_axes("Unsqueeze", x, [0], 13), [2, *[1] * len(shape)]), (2, *shape)


def concat(g, x, shape):
    axis = g.axis(shape)
    return g.add("Concat", x, g.weight(*replaced(shape, axis, 2)), axis=axis), replaced(shape, axis, shape[axis] + 2)


def split(g, x, shape):
    axis = g.axis(shape)
    if shape[axis] % 2 == 0:
        y = g.add("Split", x, outputs=2, axis=axis, num_outputs=2 if g.opset >= 18 else None)
        return y, replaced(shape, axis, shape[axis] // 2)


def slice_(g, x, shape):
    axis, (start, end, step) = g.axis(shape), g.pick([(0, 2**63 - 1, 1), (0, 9, 2), (-1, -(2**31), -1), (-2, 2**31, 1)])
    size = len(range(shape[axis])[start:end:step])
    return g.add("Slice", x, [start], [end], [axis], [step]), replaced(shape, axis, size)


def gather(g, x, shape):
    axis = g.axis(shape)
    return g.add("Gather", x, g.rng.integers(-shape[axis], shape[axis], 3), axis=axis), replaced(shape, axis, 3)


def pad(g, x, shape):
    pads = g.rng.integers(0, 2, (2, len(shape)))
    return g.add("Pad", x, pads.ravel(), mode=g.pick(["constant", "edge"])), shape + pads.sum(0)


def convolution(g, x, shape):
    if len(shape) > 2:
        kernel = [g.pick([1, 3])] * (len(shape) - 2)
        filters = g.factor(shape[1] * math.prod(kernel), 3, shape[1], *kernel)
        y = g.add("Conv", x, filters, g.weight(3), pads=[size // 2 for size in kernel * 2])
        y = g.add("BatchNormalization", y, *(g.weight(3) for _ in range(3)), np.float32([4, 9, 16]))
        return g.add("Tanh", y), replaced(shape, 1, 3)


def pool(g, x, shape):
    if len(shape) > 2:
        twos = [2] * (len(shape) - 2)
        y = g.add(g.pick(["MaxPool", "AveragePool"]), x, kernel_shape=twos, strides=twos, auto_pad="SAME_UPPER")
        return y, (*shape[:2], *((size + 1) // 2 for size in shape[2:]))


def mean_of_product(g, x, shape):
    """The product has no other reader, so XLA makes one kernel of both."""
    y = g.add("MatMul", x, g.factor(shape[-1], shape[-1], 32))
    return g.with_axes("ReduceMean", y, [0], 18), replaced(replaced(shape, -1, 32), 0, 1)


def branch(g, x, shape):
    """An If on a shape, whose branches capture `x` and a weight."""
    weight, bodies = g.weight(shape[-1]), {}
    for side, op in (("then_branch", "Add"), ("else_branch", "Mul")):
        result = describe(f"{side}{len(g.nodes)}", g.normal(shape))
        bodies[side] = helper.make_graph([helper.make_node(op, [x, weight], [result.name])], side, [], [result])
    return g.add("If", g.add("Greater", g.add("Size", x), np.int64(12)), **bodies), shape


STEPS = [
    *(unary, binary, binary, quotient, repeated, masked, cast, clip, softmax, layer_norm, reduce, matmul, gemm),
    *(transpose, reshape, expand, concat, split, slice_, gather, pad, convolution, pool, mean_of_product, branch),
]
