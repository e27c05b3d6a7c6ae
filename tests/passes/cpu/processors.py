"""Other processors than this one, with the instructions that it lacks written out as Intel's manual defines them."""

import contextlib

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import suture
from suture.graph.processor import Processor, host_processor
from suture.passes.cpu import between_products, bfloat16, layers, pack_products

AVX2 = frozenset({"avx2", "fma"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
FLAGS = {
    "avx2": AVX2,
    "avx-vnni": AVX2 | {"avx_vnni"},
    "avx512": AVX512,
    "avx512-bf16": AVX512 | {"avx512_vnni", "avx512_bf16", "sse4a"},
    "amx": AVX512 | {"avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"},
}
needs_kernels = pytest.mark.skipif(not host_processor().has_kernels, reason="needs x86-64 with AVX2, and llvmlite")


@contextlib.contextmanager
def as_on(name, cores=4):
    from suture.lowering.kernels.cpu import products
    from suture.lowering.kernels.cpu.generated import instructions, threads

    with pytest.MonkeyPatch.context() as patch:
        for module in (bfloat16, pack_products, products, threads):
            patch.setattr(module, "host_processor", lambda: Processor(FLAGS[name], cores, 1 << 19, True))
        patch.setattr(pack_products, "MIN_LARGEST_SIZE", 0)
        patch.setattr(pack_products, "MIN_SHARED_WORK", 0)
        patch.setattr(between_products, "MIN_SIZE", 32)
        patch.setattr(layers, "MIN_SLIDING_SIZE", 0)
        if not FLAGS[name] - {"sse4a"} <= host_processor().flags:
            for instruction, emulation in _emulations().items():
                patch.setattr(instructions, instruction, emulation)
        yield


def run(model, feed, processor="avx2", products=1, **options):
    """The first output. It fails unless Suture's own kernels made this many products."""
    with as_on(processor):
        session = suture.compile(model, device="cpu", **options)
        y = session.run(None, feed)[0]
    kinds = [node.op for node in session._binding.current[0].call(feed).program.model.graph.nodes]
    assert kinds.count("PackedProduct") == products, kinds
    run.kinds = kinds
    return y


def integers(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def plainly(model, feed):
    """By onnxruntime's float kernels. Its fused integer ones saturate on some processors."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)[0]


def _emulations():
    from suture.lowering.kernels.cpu.generated.code import F32, I8, I16, I32, vector

    def add_half_products(sums, left, right):
        for half in (lambda x: x & -65536, lambda x: x << 16):
            sums = half(left).view(F32).times_plus(half(right).view(F32), sums)
        return sums

    def add_products(element, widen_left, sums, left, right):
        products = left.view(element).cast(widen_left, I32) * right.view(element).cast("sext", I32)
        group = products.lanes // sums.lanes
        return sum((products.shuffled(range(k, products.lanes, group)) for k in range(group)), sums)

    def add_byte_products(*operands):
        return add_products(I8, "zext", *operands)

    def to_halves(floats):
        bits = floats.view(I32)
        return (floats.equals(floats).choose(bits + 0x7FFF + (bits >> 16 & 1), bits | 1 << 22) >> 16).cast("trunc", I16)

    class Tiles:
        def __init__(self, f):
            self.f, self.memory = f, f.reserve(8 << 10)

        def start(self):
            pass

        stop = start

        def rows(self, tile):
            return ((row, self.memory + (tile * 16 + row) * 64) for row in self.f.range(0, 16))

        def clear(self, tile):
            for _, address in self.rows(tile):
                self.f.store(address, self.f.constant(0, vector(I32, 16)))

        def load(self, tile, start, stride):
            for row, address in self.rows(tile):
                self.f.store(address, self.f.load(start + row * stride, I32, 16))

        def store(self, tile, start, stride):
            for row, address in self.rows(tile):
                self.f.store(start + row * stride, self.f.load(address, I32, 16))

        def add_products(self, sums, left, right, is_integer):
            f, add = self.f, add_byte_products if is_integer else add_half_products
            for row, address in self.rows(sums):
                for k, weights in self.rows(right):
                    x = f.load(self.memory + (left * 16 + row) * 64 + 4 * k, I32).spread(16)
                    f.store(address, add(f.load(address, I32 if is_integer else F32, 16), x, f.load(weights, I32, 16)))

    return {
        "add_half_products": add_half_products,
        "add_byte_products": add_byte_products,
        "add_word_products": lambda *operands: add_products(I16, "sext", *operands),
        "to_halves": to_halves,
        "Tiles": Tiles,
    }
