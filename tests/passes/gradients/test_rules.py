import onnx
import pytest

from tests.passes.gradients.cases import CASES
from tests.passes.gradients.checking import check

KNOWN = [case for case in CASES if case.opset <= onnx.defs.onnx_opset_version()]


@pytest.mark.parametrize("case", KNOWN, ids=str)
def test_rule(case):
    check(case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("case", KNOWN, ids=str)
def test_rule_on_more_draws(case, seed):
    check(case, seed)
