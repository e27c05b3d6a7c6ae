import pytest

import suture
from suture import passes
from suture.graph import infer_types
from tests.support import assert_same_outputs, normal, op_types, parse, run_onnxruntime


@pytest.mark.parametrize(
    ("shape", "product", "is_widened"),
    [
        ((1, 1, 256), "MatMul(x, w)", True),
        ((1, 256), "Gemm<transB=1, alpha=0.5>(x, w, bias)", True),
        ((2, 256), "MatMul(x, w)", False),
        ((256, 1), "Gemm<transA=1>(x, w)", False),
    ],
)
def test_only_a_single_row_is_widened_and_its_product_stays(shape, product, is_widened):
    text = f"g (float{list(shape)} x) => (float[] y) {{ y = {product} }}"
    model, feed = parse(text, w=normal(256, 256), bias=normal(1, 256)), {"x": normal(*shape)}
    widened = passes.Pipeline([infer_types, passes.WidenVectorProducts()]).run(model)
    assert ("Pad" in op_types(widened)) == is_widened
    assert_same_outputs(suture.compile(widened)(feed), run_onnxruntime(model, feed), atol=1e-4)
