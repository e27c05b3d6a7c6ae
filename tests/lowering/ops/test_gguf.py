import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import suture
from suture.lowering.ops.gguf import FORMATS
from tests.graph.normalize.cases import codes, one_node

pytestmark = pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="the op is newer than this onnx")


def packed(name, x, width):
    return one_node("DequantizePacked", [x], domain="", version=29, format=name, shape=[3, width], output_dtype=1)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_the_reference(name):
    values, size, _ = FORMATS[name]
    model, feed = packed(name, codes(3 * size), values)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(suture.compile(model)(feed)["out0"], expected, rtol=1e-5, atol=1e-37)


def test_a_format_with_a_codebook_is_refused():
    model, feed = packed("gguf:iq2_xs", codes(3 * 74), 256)
    with pytest.raises(suture.SutureError, match="has the format 'gguf:iq2_xs'"):
        suture.compile(model)(feed)
