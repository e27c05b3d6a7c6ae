"""The lowering for a GPU, run on the CPU, where a stream's call is a plain one."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture.lowering import Program, Target
from suture.passes import AssignStreams, Pipeline
from suture.runtime.compile.compiler import Compiler
from suture.runtime.devices import choose_device
from suture.runtime.dispatch.call import Call
from suture.runtime.dispatch.executor import Executor
from tests.passes.streams.test_plans import random_graphs
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime


def run_as_for_gpu(model, pins, feed, dump_dir=None):
    program = Program(Pipeline([AssignStreams(pin=pins)]).run(model))
    executor = Executor(Compiler(choose_device("cpu"), Target("gpu"), dump_dir=dump_dir))
    return jax.device_get(executor.run(Call(program, feed), executor.hold({t.name: t.weight for t in program.weights})))


@settings(max_examples=12)
@given(random_graphs(4), st.randoms(use_true_random=False))
def test_any_plan_gives_the_same_results(model, rng):
    pins = {node.output[0]: rng.randrange(4) for node in model.graph.node}
    feed = {"x": normal(4, 4) / 2, "flag": np.array(rng.random() < 0.5)}
    found = run_as_for_gpu(model, pins, feed)
    for name, expected in run_onnxruntime(model, feed).items():
        np.testing.assert_allclose(found[name], expected, 1e-4, 1e-5)


def test_results_of_several_types_and_checks_leave_a_branch(tmp_path):
    model = parse(
        """g (float[4,4] x, int64[2] rows) => (float16[2,4] half, float[2,4] picked, bool[2,4] sign, int64[2] top) {
            picked = Gather(x, rows) half = Cast<to=10>(picked) sign = Less(picked, zero)
            top = ArgMax<axis=1, keepdims=0>(picked)
        }""",
        zero=np.float32(0),
    )
    pins, feed = {"*": 1}, {"x": normal(4, 4), "rows": np.array([3, 0])}
    found = run_as_for_gpu(model, pins, feed, tmp_path)
    assert_same_outputs({name: found[name] for name in ("half", "picked", "sign", "top")}, run_onnxruntime(model, feed))
    assert '_xla_stream_annotation = "1"' in (tmp_path / "executable-00.stablehlo.mlir").read_text()
    with pytest.raises(suture.SutureError, match=r"Gather.*7"):
        run_as_for_gpu(model, pins, {**feed, "rows": np.array([1, 7])})


def test_a_shape_that_depends_on_data_runs_without_the_fork():
    model = parse("g (float[4] x) => (int64[1,n] at, float[4] y) { r = Relu(x) at = NonZero(r) y = Neg(x) }")
    feed = {"x": np.float32([1, -1, 2, 0])}
    assert_same_outputs(run_as_for_gpu(model, {"at": 1, "y": 2}, feed), run_onnxruntime(model, feed))
