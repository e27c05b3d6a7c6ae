import jax
import numpy as np
import pytest

import suture
from suture.lowering import Program, Target
from suture.lowering.tracing.context import Trace, tracing
from tests.support import normal, parse


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(
    ("shape", "axes", "is_split"),
    [((1088, 5), [0], True), ((9, 120, 2, 3), [0, 1], True), ((1025, 5), [0], False), ((2, 1024, 3), [1], False)],
)
def test_long_columns_are_summed_in_two_steps_on_a_gpu(shape, axes, is_split, keepdims):
    text = f"g (float{list(shape)} x) => (float[] y) {{ y = ReduceSum<keepdims = {keepdims}>(x, axes) }}"
    program, x = Program(suture.load(parse(text, axes=np.array(axes)))), normal(*shape)

    def run(x):
        with tracing(Trace(Target("gpu"))):
            return program.outputs(program.evaluate([], {"x": x}))["y"]

    expected = x.astype(np.float64).sum(tuple(axes), keepdims=keepdims).astype(np.float32)
    np.testing.assert_allclose(jax.jit(run)(x), expected, atol=1e-4, strict=True)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: run(x).sum()))(x), np.ones(shape))
    assert ("optimization_barrier" in str(jax.make_jaxpr(run)(x))) == is_split
