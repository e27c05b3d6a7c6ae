"""The estimate of a call's time: the work that is read from HLO, and the figures that turn it into time."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import suture
from benchmarks import fit_estimate
from suture.passes.gpu.speeds import H100, Launch
from suture.runtime.compile.hlo import read_entry
from suture.runtime.compile.workload import launches
from tests.support import normal, parse

ATTENTION = """HloModule m

ENTRY %main (q: bf16[2,128,4,64]) -> bf16[2,4,128,64] {
  %q = bf16[2,128,4,64]{3,2,1,0} parameter(0)
  ROOT %y = (bf16[2,4,128,64]{3,1,2,0}, u8[512]{0}) custom-call(%q, %q, %q), custom_call_target="__cudnn$fmhaSoftmax", \
backend_config={"intermediate_tensor_shape": {"dimensions": ["2", "4", "128", "128"]}, "mask_type": "MASK"}
}
"""


def test_the_figures_are_those_that_the_fit_gives():
    assert fit_estimate.fit([run for run in fit_estimate.RUNS if run["fitted"]]) == H100


@pytest.mark.parametrize("run", fit_estimate.RUNS, ids=lambda run: run["run"])
def test_each_measured_run_is_estimated_within_15_percent(run):
    assert fit_estimate.estimated_ms(run["work"], H100) == pytest.approx(run["ms"], rel=0.15)


@pytest.mark.parametrize(("mask", "share"), [("NO_MASK", 1), ("CAUSAL", 0.5)])
def test_attention_counts_two_products_and_no_workspace(mask, share):
    (launch,) = launches(read_entry(ATTENTION.replace('"MASK"', f'"{mask}"')))
    assert launch == Launch("attention", 2 * 2 * (2 * 128 * 4 * 64), share * 4 * (2 * 4 * 128 * 128) * 64, "bf16")


@settings(max_examples=3)
@given(st.tuples(*[st.integers(2, 40).map(lambda size: 16 * size)] * 3), st.sampled_from(["float32", "bfloat16"]))
@example((512, 256, 128), "tf32")
def test_a_product_counts_its_arithmetic(h100, sizes, precision):
    rows, depth, columns = sizes
    text = (
        f"g (float[{rows},{depth}] x, float[{depth},{columns}] w) => (float[{rows},{columns}] y) {{ y = MatMul(x, w) }}"
    )
    report = suture.compile_for(parse(text), precision=precision)
    assert report.flops == 2 * math.prod(sizes)
    multiplied = {launch.dtype for launch in launches(read_entry(report.hlo))} - {""}
    assert multiplied == {{"float32": "f32", "tf32": "tf32", "bfloat16": "bf16"}[precision]}


def test_a_convolution_and_its_gradients_count_alike(h100):
    text = "g (float[8,16,20,20] x) => (float[8,32,18,18] y) { y = Conv(x, w) }"
    model, forward = parse(text, w=normal(32, 16, 3, 3)), 2 * (8 * 32 * 18 * 18) * (16 * 3 * 3)
    report = suture.compile_for(suture.passes.Pipeline("gradient{of=y,wrt=[x,w]}").run(model))
    assert report.flops == 3 * forward
    assert report.estimated_ms > report.estimated_ms_by_kind["convolutions"] > 0


def test_a_gather_moves_its_rows_and_not_its_table(h100):
    text = "g (float[100000,256] table, int64[512] ids) => (float[512,256] y) { y = Gather(table, ids) }"
    assert suture.compile_for(parse(text)).moved_bytes == pytest.approx(2 * 4 * 512 * 256, rel=0.05)


def test_a_loop_counts_each_trip(h100):
    model = parse(
        """g (float[256,256] h, float[50,256,256] xs) => (float[256,256] y) {
            y = Scan(h, xs) <num_scan_inputs = 1,
                body = f (float[256,256] a, float[256,256] x) => (float[256,256] b) { p = MatMul(a, x) b = Tanh(p) }>
        }"""
    )
    assert suture.compile_for(model).flops == 50 * 2 * 256**3


def test_a_pass_over_memory_takes_a_little_longer_than_the_data_sheet_says(h100):
    report = suture.compile_for(parse("g (float[100000000] x) => (float[100000000] y) { y = Relu(x) }"))
    assert report.moved_bytes == 8e8
    assert 1 < report.estimated_ms / (1e3 * 8e8 / 3.35e12) < 1.4
    assert f"estimated time    {report.estimated_ms:.2f} ms" in str(report)
    assert report.to_dict()["estimated_ms"] == report.estimated_ms


def test_unusual_kernels_are_read_too(h100):
    model = parse(
        """g (float[64,512] x, float[4,8,8] m, uint8[64,64] q, float[2,8,9,9] image, float[0,3] empty, bool flag)
            => (float[64,5] top, int32[64,64] exact, float[2,8,7,7] conv, float[0,3] none,
                float[4,8,8] chosen, float[64,512,2] spectrum) {
            k = Constant<value_ints = [5]>() top, places = TopK(x, k)
            exact = MatMulInteger(q, q) conv = Conv<group = 8>(image, w) none = Relu(empty)
            chosen = If(flag) <then_branch = a () => (float[4,8,8] p) { p = MatMul(m, m) },
                               else_branch = b () => (float[4,8,8] r) { r = Identity(m) }>
            last = Constant<value_ints = [2]>() signal = Unsqueeze(x, last) spectrum = DFT(signal)
        }""",
        w=normal(8, 1, 3, 3),
    )
    report = suture.compile_for(model)
    assert report.flops >= 2 * 64**3 + 2 * (2 * 8 * 7 * 7) * 9
    assert report.launches * 5e-4 < report.estimated_ms < report.launches * 2e-2
