"""Bad operands give an error that names the cause, and never a clamped or wrapped result."""

import numpy as np
import pytest

import suture
from tests.lowering.ops.support import Fixed, row, run
from tests.support import normal

CASES = {
    "index 3 is out of range": row("Gather", normal(3, 2), np.array([0, 3])),
    "index -4 is out of range": row("Gather", normal(3, 2), [-4]),
    "index 2 is out of range": row("GatherElements", normal(3, 2), np.array([[2]]), axis=1),
    "no larger outside axis 1": row("GatherElements", normal(1, 2), np.array([[0], [1]]), axis=1),
    "index 5 is out of range": row("GatherND", normal(3, 2), np.array([[0, 5]])),
    "index 7 is out of range": row("ScatterND", normal(3), np.array([[7]]), normal(1)),
    "index -9 is out of range": row("ScatterElements", normal(3), np.array([-9]), normal(1)),
    "expected updates of shape": row("ScatterND", normal(3, 2), np.array([[0]]), normal(1, 1)),
    "label 3 is out of range for 3 classes": row("SoftmaxCrossEntropyLoss", normal(2, 3), np.array([0, 3])),
    "label -1 is out of range": row("NegativeLogLikelihoodLoss", normal(2, 3), np.array([-1, -100]), ignore_index=-100),
    "expected labels of shape": row("SoftmaxCrossEntropyLoss", normal(2, 3), np.array([[0], [1]])),
    "position 4 is out of range": row("TensorScatter", normal(1, 4, 2), normal(1, 2, 2), np.array([3]), opset=24),
    "a length of 4 is out of range": row("ReverseSequence", normal(3, 1), np.array([4])),
    "batch index 1 is out of range": row("RoiAlign", normal(1, 1, 4, 4), normal(1, 4), np.array([1])),
    "index 99 is out of range": row("MaxUnpool", normal(1, 1, 1), np.array([[[99]]]), kernel_shape=[2]),
    "expected 2 input channels, found 3": row("Conv", normal(1, 3, 4), normal(1, 2, 1)),
    "more than the padded input": row("Conv", normal(1, 1, 2), normal(1, 1, 3)),
    "auto_pad must be one of": row("MaxPool", normal(1, 1, 4), kernel_shape=[2], auto_pad="SAME"),
    "mode must be one of": row("Resize", normal(4), None, Fixed([2]), mode="area"),
    "scales must be positive": row("Resize", normal(4), None, Fixed([-2])),
    "integer division by zero": row("Div", np.array([1, 2]), np.array([1, 0])),
    "division by zero": row("Mod", np.array([1, 2]), [0]),
    "delta is zero": row("Range", Fixed(0), Fixed(1), Fixed(0)),
    "no device can hold": row("Tile", normal(2, 2), [2, -1]),
    "which no device": row("RoiAlign", normal(1, 1, 4, 4), normal(1, 4), np.array([0]), sampling_ratio=2**40),
    "expected 2 repeats": row("Tile", normal(2, 2), [2]),
    "axis 2 is out of range": row("LayerNormalization", normal(2, 2), normal(2), axis=2),
}


@pytest.mark.parametrize("message", CASES)
def test_error(message):
    op, operands, options = CASES[message]
    with pytest.raises(suture.SutureError, match=f"{op}.*{message}"):
        run(op, *operands, **options)
