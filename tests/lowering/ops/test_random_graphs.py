"""Random graphs give onnxruntime's results, before and after each pass, in Suture and in onnxruntime itself."""

import onnx
import pytest

import suture
from suture import passes
from tests.lowering.ops.random_graphs import RandomGraph
from tests.support import assert_same_outputs, run_onnxruntime

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 100))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_no_pass_changes_a_result(seed, tmp_path):
    graph = RandomGraph(seed, large=seed % 3 == 0)
    expected = run_onnxruntime(graph.model, graph.feed)

    def assert_unchanged(outputs):
        assert_same_outputs({name: outputs[name] for name in expected}, expected, 1e-4, 1e-4)

    source = suture.load(graph.model)
    assert_unchanged(suture.compile(source, pipeline=passes.Pipeline([]))(graph.feed))
    steps = [
        passes.Simplify(),
        passes.Gradient(of=graph.loss, wrt=[*graph.feed, *graph.weights]),
        passes.ShareInitializers(),
        passes.LayoutExternalData(),
        passes.AssignStreams(max_streams=3),
    ]
    for index, pipeline in enumerate([*([step] for step in steps), steps]):
        path = tmp_path / f"{index}.onnx"
        suture.save(passes.Pipeline(pipeline).run(source), path)
        onnx.checker.check_model(path, full_check=True)
        assert_unchanged(run_onnxruntime(path, graph.feed))
        # Compiling is the slow part, so each seed does it for one pass alone, and for all of them together.
        if index in (seed % len(steps), len(steps)):
            assert_unchanged(suture.compile(path, pipeline=passes.Pipeline([]))(graph.feed))
