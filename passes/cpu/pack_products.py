"""Gives products and convolutions with fixed weights to Suture's own CPU kernels."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from ...graph import Builder, Constant, Model, Node, Tensor, dtypes, prune, rewrite
from ...graph.inference import complete_dims
from ...graph.ir import SUTURE_DOMAIN
from ...graph.processor import Processor, host_processor
from ...graph.traits import is_static, sizes, typed
from ...graph.weights.panels import MAX_BLOCK, MIN_BLOCK, TABLE_END, Method, Panels
from ...graph.weights.prepared import Form, PreparedWeight, form_of, literal_form
from ..attention import FuseAttention
from ..mixed_precision import computes_angles
from ..pipeline.base import Pass
from .between_products import use_kernels_between_products
from .epilogues import PRODUCT, absorb_epilogues
from .integer_layers import INTEGER_KINDS, expose_integer_layers
from .layers import INTEGER_CONVOLUTION, KINDS, ON_INTEGERS, Layer
from .matrices import Codes, Matrices, is_bytes, quantized_source, transposed

# A model with no matrix this large, and fewer multiplications in a call, would not earn back generating a kernel.
MIN_LARGEST_SIZE = 1 << 15
_MIN_WORK = 1 << 28
_MIN_COLUMNS = 8
# With less work in a whole call, waking a second thread takes longer than it saves. Reading a weight counts too.
MIN_SHARED_WORK, _WORK_OF_READING = 1 << 22, 4
# Without instructions for bfloat16, such weights save time only where reading them outweighs the arithmetic:
# in the layer, and in the model as a whole.
_MAX_WIDENED_ROWS = 64
# Packed float32 weights are as large as the file's own, and are held beside them. Past this, the rest are left to XLA.
MAX_PACKED_FLOAT_BYTES = 1 << 30
# Large models were often trained in bfloat16. A smaller one would not earn back the time to generate a second kernel.
MIN_HALVED_SIZE = 1 << 25
# Past this depth, the sums of a dequantized product could overflow as integers.
_MAX_INTEGER_DEPTH = (1 << 31) // 255**2
# A sliding kernel sums integers in float32, which is exact up to here.
_MAX_SLIDING_INTEGER_DEPTH = (1 << 24) // 255**2


@dataclass
class PackProducts(Pass, named=False):
    """Replaces each with a `suture.PackedProduct`, whose weights the runtime packs once. It follows `ChannelsLast`.

    Attentions, normalizations and quantizations between them get kernels too. The graph must be static and get no
    gradient. The result runs only on this machine's kind of processor.

    Args:
        precision: With "bfloat16", float weights are packed in 16 bits.
    """

    precision: str = "float32"

    name = "pack-products"

    def apply(self, model: Model) -> None:
        if not (processor := host_processor()).has_kernels:
            return
        if any(node.kind in (*KINDS, *INTEGER_KINDS) and not is_static(node) for node in model.graph.nodes):
            complete_dims(model)  # packing the live rows leaves them out
        expose_integer_layers(model)
        layers = {node: layer for node in model.graph.nodes if (layer := Layer.of(node))}
        rounds = self.precision == "bfloat16"
        counts = [layer.depth * layer.columns for layer in layers.values()]
        work = sum(count * layer.rows for count, layer in zip(counts, layers.values()))
        if work >= _MIN_WORK or any(rounds or count >= MIN_LARGEST_SIZE for count in counts):
            FuseAttention().apply(model)
            gains = processor.has_bfloat16 or work <= _MAX_WIDENED_ROWS * sum(counts)
            packer = _Packer(model, processor, rounds and gains, sum(counts) >= MIN_HALVED_SIZE)
            rewrite(model, lambda b, node: packer.pack(b, layers[node]) if node in layers else None)
            prune(model)
            absorb_epilogues(model)
            if work + _WORK_OF_READING * sum(counts) < MIN_SHARED_WORK:
                for node in model.graph.nodes:
                    node.attrs |= {"alone": 1} if node.kind == PRODUCT else {}
            is_narrow = rounds and processor.has_bfloat16
            panels = Panels.of_halves(processor) if is_narrow else Panels(Method.FLOATS, processor.lanes)
            use_kernels_between_products(model, panels)


class _Packer:
    def __init__(self, model: Model, processor: Processor, rounds: bool, may_halve: bool) -> None:
        self._floats = Panels(Method.FLOATS, processor.lanes, may_be_halves=may_halve)
        self._graph, self._processor, self._rounds = model.graph, processor, rounds
        self._matrices = Matrices(model.graph)
        self._prepared: dict[Form, Constant] = {}
        self._room = MAX_PACKED_FLOAT_BYTES

    def pack(self, b: Builder, layer: Layer) -> Tensor | None:
        node = layer.node
        if layer.slides and not layer.sliding_panels(self._processor.lanes):
            return None
        if node.kind == "MaxPool":
            return self._pool(b, layer)
        if node.kind in ON_INTEGERS:
            return self._of_integers(b, layer)
        stored = node.inputs[1], bool(node.attrs.get("transB"))
        if matrix := self._matrices.plain(*stored):
            y = self._of_floats(b, layer, matrix)
        elif codes := self._matrices.codes(*stored):
            y = self._of_dequantized_bytes(b, layer, codes) or self._of_codes(b, layer, codes)
        else:
            return None
        return _finish_gemm(b, node, y) if y and node.kind == "Gemm" else y

    def _of_floats(self, b: Builder, layer: Layer, matrix: Form) -> Tensor | None:
        x, panels, floats = layer.node.inputs[0], self._floats, Panels(Method.FLOATS, self._processor.lanes)
        gains = self._processor.has_bfloat16 or layer.rows <= _MAX_WIDENED_ROWS
        if sliding := self._sliding(layer):
            panels = sliding
        elif self._rounds and gains and not computes_angles(layer.node):
            panels = Panels.of_halves(self._processor)
        elif layer.columns < _MIN_COLUMNS:
            return None
        elif layer.node.attrs.get("tiled"):
            if sizes(x)[-1] % floats.step:
                return None
            layer = replace(layer, depth=16 * sizes(x)[-1], geometry=layer.geometry | {"tiled": 1})
            panels, matrix = floats, self._matrices.transformed(layer.node.inputs[1])
        panels = panels if "tiled" in layer.geometry else panels.fitted(layer.columns)
        form = form_of("suture.PackMatrix", matrix, panels=panels)
        if panels.method is Method.FLOATS and form not in self._prepared:
            if (size := math.prod(panels.shape(layer.depth, layer.columns))) > self._room:
                return None
            self._room -= size
        return self._product(b, layer, panels, layer.node.inputs[0], form)

    def _of_codes(self, b: Builder, layer: Layer, codes: Codes) -> Tensor | None:
        if (block := math.gcd(codes.block, MAX_BLOCK)) < MIN_BLOCK or layer.slides:
            return None
        method = Method.ROUNDED_CODES if codes.may_round or self._rounds else Method.CODES
        panels = Panels(method, self._processor.lanes, codes.bits, block, codes.zeros is not None)
        options = {"depth": layer.depth, "block": codes.block or layer.depth, "is_packed": codes.is_packed}
        tables = [codes.scales] if codes.zeros is None else [codes.scales, codes.zeros]
        form = form_of("suture.PackCodes", codes.codes, *tables, panels=panels, **options)
        return self._product(b, layer, panels, layer.node.inputs[0], form)

    def _of_integers(self, b: Builder, layer: Layer) -> Tensor | None:
        x, weight, x_zero, zeros = (*layer.node.operands, None, None)[:4]
        assert x is not None and weight is not None
        zero_form = self._matrices.forms.get(zeros) if zeros else literal_form(np.zeros(1, weight.dtype))
        has_one_zero = x_zero is None or math.prod(sizes(x_zero)) == 1
        matrix = self._matrices.plain(weight, layer.node.kind == INTEGER_CONVOLUTION)
        if not matrix or not zero_form or not has_one_zero or not is_bytes(x):
            return None
        if layer.slides and layer.depth > _MAX_SLIDING_INTEGER_DEPTH:
            return None
        return self._integer_product(b, layer, x, x_zero, matrix, zero_form)

    def _of_dequantized_bytes(self, b: Builder, layer: Layer, codes: Codes) -> Tensor | None:
        source = quantized_source(layer.node.inputs[0])
        if source is None or codes.column_scales is None or layer.depth > _MAX_INTEGER_DEPTH:
            return None
        x, scale, x_zero = (*source[0].operands, None)[:3]
        for move in source[1]:
            (x,) = b.node(move.op, [x, *move.operands[1:]], **move.attrs)
            x.dims = move.outputs[0].dims
        assert x is not None
        zeros = codes.zeros or literal_form(np.zeros(1, np.int8))
        if (sums := self._integer_product(b, layer, x, x_zero, transposed(codes.codes), zeros)) is None:
            return None
        factor = b.Mul(b.Reshape(scale, [1]), b.Reshape(codes.column_scales, [-1]))
        factor.dims = (math.prod(sizes(codes.column_scales)),)
        return typed(b.Mul(typed(b.cast(sums, np.float32), sizes(sums)), factor), sizes(sums))

    def _integer_product(
        self, b: Builder, layer: Layer, x: Tensor, x_zero: Tensor | None, matrix: Form, zeros: Form
    ) -> Tensor | None:
        x_zero = x_zero or b.like(0, x)
        if sliding := self._sliding(layer):
            form = form_of("suture.PackMatrix", form_of("suture.CentreMatrix", matrix, zeros), panels=sliding)
            return self._product(b, layer, sliding, x, form, x_zero)
        panels = Panels.of_bytes(self._processor).fitted(layer.columns)
        shape = (2 * layer.columns + TABLE_END,)
        table = self._weight(b, np.int32, shape, form_of("suture.ColumnTable", matrix, zeros))
        form = form_of("suture.PackMatrix", matrix, panels=panels)
        return table and self._product(b, layer, panels, x, form, x_zero, table)

    def _sliding(self, layer: Layer) -> Panels | None:
        return layer.sliding_panels(self._processor.lanes) if layer.slides else None

    def _pool(self, b: Builder, layer: Layer) -> Tensor:
        x, dims, panels = layer.node.inputs[0], sizes(layer.node.outputs[0]), self._sliding(layer)
        assert panels is not None
        images = typed(b.Squeeze(x, [1]), (dims[0], *sizes(x)[2:]))
        return b.Unsqueeze(_packed_product(b, layer, panels, [images], x.dtype, (dims[0], *dims[2:])), [1])

    def _product(self, b: Builder, layer: Layer, panels: Panels, x: Tensor, form: Form, *more: Tensor) -> Tensor | None:
        weights = self._weight(b, np.uint8, panels.shape(layer.depth, layer.columns), form)
        if weights is None or not panels.takes(layer.depth):
            return None
        dtype = np.int32 if is_bytes(x) else np.float32
        return _packed_product(b, layer, panels, [x, weights, *more], dtype, sizes(layer.node.outputs[0]))

    def _weight(self, b: Builder, dtype: Any, shape: tuple[int, ...], form: Form) -> Constant | None:
        """None for one that is made of literals alone."""
        if form not in self._prepared and (weight := PreparedWeight(np.dtype(dtype), shape, form)).sources:
            self._prepared[form] = Constant(b.names.fresh(f"{weight.sources[0]}.packed"), weight)
            self._graph.initializers.append(self._prepared[form])
        return self._prepared.get(form)


def _packed_product(
    b: Builder, layer: Layer, panels: Panels, operands: list[Tensor], dtype: Any, dims: tuple[int, ...]
) -> Tensor:
    method, *layout = astuple(panels)
    attrs = {"method": str(method), "layout": list(map(int, layout)), "columns": layer.columns, **layer.geometry}
    (y,) = b.node("PackedProduct", operands, 1, SUTURE_DOMAIN, to=dtypes.to_onnx(dtype), **attrs)
    y.dtype, y.dims = np.dtype(dtype), dims
    return y


def _finish_gemm(b: Builder, node: Node, y: Tensor) -> Tensor:
    def scaled(x: Tensor, name: str) -> Tensor:
        return x if node.attrs.get(name, 1) == 1 else typed(b.Mul(x, node.attrs[name]), sizes(x))

    y, bias = scaled(y, "alpha"), (*node.operands, None)[2]
    return y if bias is None or node.attrs.get("beta") == 0 else typed(b.Add(y, scaled(bias, "beta")), sizes(y))
