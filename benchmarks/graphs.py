"""Real architectures at their real widths, written as PyTorch's exporters write them, but without PyTorch."""

import math
from typing import Any

import numpy as np

from suture.graph import Builder, Constant, Graph, Model, Tensor, Variable
from suture.graph.edit import relink


class Network:
    """A model under construction, with random weights."""

    def __init__(self, **inputs: tuple[Any, tuple[int | str, ...]]) -> None:
        self.inputs = [Variable(name, np.dtype(dtype), shape) for name, (dtype, shape) in inputs.items()]
        self.model = Model(Graph(inputs=self.inputs), {"": 21})
        self.b = Builder(self.model)
        self._rng = np.random.default_rng(0)

    def weight(self, name: str, *shape: int, mean: float = 0.0, spread: float = 0.02) -> Constant:
        values = mean + (self._rng.random(shape, np.float32) - 0.5) * (2 * spread)
        self.model.graph.initializers.append(tensor := Constant(self.b.names.fresh(name), values))
        return tensor

    def linear(self, x: Tensor, before: int, after: int, bias: bool = True) -> Tensor:
        y = self.b.MatMul(x, self.weight("weight", before, after))
        return self.b.Add(self.weight("bias", after), y) if bias else y

    def conv(self, x: Tensor, before: int, after: int, size: int, stride: int = 1) -> Tensor:
        w = self.weight("weight", after, before, size, size, spread=math.sqrt(3 / before) / size)
        return self.b.Conv(x, w, self.weight("bias", after), strides=[stride] * 2, pads=[size // 2] * 4)

    def layer_norm(self, x: Tensor, width: int) -> Tensor:
        return self.b.LayerNormalization(x, self.weight("gain", width, mean=1), self.weight("bias", width))

    def rms_norm(self, x: Tensor, width: int) -> Tensor:
        b = self.b
        inverse = b.Reciprocal(b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), [-1]), 1e-5)))
        return b.Mul(self.weight("gain", width, mean=1), b.Mul(x, inverse))

    def heads(self, x: Tensor, count: int) -> Tensor:
        return self.b.Transpose(self.b.Reshape(x, [0, 0, count, 64]), perm=[0, 2, 1, 3])

    def attention(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        b, half = self.b, 64**-0.25
        scores = b.MatMul(b.Mul(q, half), b.Mul(b.Transpose(k, perm=[0, 1, 3, 2]), half))
        weights = b.Softmax(b.Add(scores, b.Where(visible, np.float32(0), np.float32(-np.inf))), axis=-1)
        y = b.MatMul(b.Where(b.IsNaN(weights), 0.0, weights), v)
        return b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])

    def classify_image(self, x: Tensor, channels: int, classes: int) -> Model:
        pooled = self.b.Flatten(self.b.GlobalAveragePool(x))
        logits = self.b.Gemm(pooled, self.weight("weight", classes, channels), self.weight("bias", classes), transB=1)
        return self.finish(logits, "batch", classes)

    def finish(self, logits: Tensor, *shape: int | str) -> Model:
        logits.name, logits.shape = "logits", shape
        self.model.graph.nodes, self.model.graph.outputs = self.b.nodes, [logits]
        relink(self.model)
        return self.model


def _text_network() -> Network:
    return Network(**dict.fromkeys(("input_ids", "attention_mask"), (np.int64, ("batch", "sequence"))))


def _positions(b: Builder, ids: Tensor) -> Tensor:
    return b.Range(b.constant(0), b.Gather(b.Shape(ids), 1), b.constant(1))


def roberta(layers: int = 12, vocabulary: int = 50265) -> Model:
    n, width = _text_network(), 768
    b, (ids, mask) = n.b, n.inputs
    visible = b.Unsqueeze(b.cast(mask, bool), [1, 2])
    places = b.Gather(n.weight("positions", 514, width), _positions(b, ids))
    x = n.layer_norm(b.Add(b.Gather(n.weight("words", vocabulary, width), ids), places), width)
    for _ in range(layers):
        attended = n.attention(*(n.heads(n.linear(x, width, width), 12) for _ in "qkv"), visible)
        x = n.layer_norm(b.Add(n.linear(attended, width, width), x), width)
        x = n.layer_norm(b.Add(n.linear(b.Gelu(n.linear(x, width, 3072)), 3072, width), x), width)
    return n.finish(n.linear(b.Tanh(n.linear(b.Gather(x, 0, axis=1), width, width)), width, 2), "batch", 2)


def smollm2(layers: int = 30, vocabulary: int = 49152) -> Model:
    n, width = _text_network(), 576
    b, (ids, mask) = n.b, n.inputs
    positions = _positions(b, ids)
    visible = b.And(b.LessOrEqual(positions, b.Unsqueeze(positions, [1])), b.Unsqueeze(b.cast(mask, bool), [1, 2]))
    frequencies = np.tile(1e5 ** -np.linspace(0, 1, 32, endpoint=False, dtype=np.float32), 2)
    angles = b.Mul(b.Unsqueeze(b.cast(positions, np.float32), [1]), frequencies)
    cos, sin = b.Cos(angles), b.Sin(angles)

    def rotated(x: Tensor) -> Tensor:
        turned = b.Concat(b.Neg(b.Slice(x, [32], [64], [3])), b.Slice(x, [0], [32], [3]), axis=-1)
        return b.Add(b.Mul(x, cos), b.Mul(turned, sin))

    def repeated(x: Tensor) -> Tensor:
        return b.Reshape(b.Expand(b.Unsqueeze(x, [2]), [1, 1, 3, 1, 1]), [0, 9, -1, 64])

    x = b.Gather(words := n.weight("words", vocabulary, width), ids)
    for _ in range(layers):
        h = n.rms_norm(x, width)
        q, k, v = (n.heads(n.linear(h, width, count * 64, False), count) for count in (9, 3, 3))
        attended = n.attention(rotated(q), repeated(rotated(k)), repeated(v), visible)
        x = b.Add(x, n.linear(attended, width, width, False))
        h = n.rms_norm(x, width)
        gate, up = (n.linear(h, width, 1536, False) for _ in range(2))
        x = b.Add(x, n.linear(b.Mul(b.Mul(gate, b.Sigmoid(gate)), up), 1536, width, False))
    return n.finish(b.MatMul(n.rms_norm(x, width), b.Transpose(words)), "batch", "sequence", vocabulary)


def resnet(blocks: tuple[int, ...] = (3, 4, 6, 3)) -> Model:
    """ResNet-50 by default, with each batch normalization folded into its convolution."""
    n, before = Network(pixel_values=(np.float32, ("batch", 3, 224, 224))), 64
    b = n.b
    x = b.MaxPool(b.Relu(n.conv(n.inputs[0], 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            y = b.Relu(n.conv(b.Relu(n.conv(x, before, width, 1)), width, width, 3, stride))
            shortcut = x if block else n.conv(x, before, 4 * width, 1, stride)
            x, before = b.Relu(b.Add(n.conv(y, width, 4 * width, 1), shortcut)), 4 * width
    return n.classify_image(x, before, 1000)


def inception(modules: int = 6, side: int = 28) -> Model:
    """GoogLeNet's four-tower modules."""
    n = Network(pixel_values=(np.float32, ("batch", 256, side, side)))
    b, x = n.b, n.inputs[0]
    for _ in range(modules):
        towers = (
            n.conv(x, 256, 64, 1),
            n.conv(b.Relu(n.conv(x, 256, 96, 1)), 96, 128, 3),
            n.conv(b.Relu(n.conv(x, 256, 16, 1)), 16, 32, 5),
            n.conv(b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), 256, 32, 1),
        )
        x = b.Concat(*map(b.Relu, towers), axis=1)
    return n.classify_image(x, 256, 10)
