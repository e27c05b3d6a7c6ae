"""The planner against what an H100 measured: Inception blocks gained 26% at batch 32, and the others lost."""

import re

import numpy as np
import pytest

from benchmarks import graphs
from suture import passes
from suture.graph.stream_plan import STREAM
from suture.lowering import Program, Target
from suture.lowering.specialize.static import specialize
from suture.passes.streams import by_default
from suture.passes.streams.assign import PLAN
from suture.passes.streams.by_default import AssignStreamsIfWide
from tests.support import parse


def static(model, feed, *steps):
    model = passes.Pipeline([passes.Simplify(), *steps]).run(model)
    return specialize(Program(model), Target(), feed).model


def inception(batch):
    return static(graphs.inception(2), {"pixel_values": np.broadcast_to(np.float32(0), (batch, 256, 28, 28))})


def streams(model, step):
    return {node.metadata.get(STREAM, "0") for node in passes.Pipeline([step]).run(model).graph.nodes}


@pytest.mark.parametrize("step", [passes.AssignStreams(), AssignStreamsIfWide()], ids=["asked", "unasked"])
def test_inception_blocks_fork_at_a_large_batch_only(step):
    assert len(streams(inception(32), step)) == 4
    assert len(streams(inception(1), step)) == 1


def test_the_predicted_gain_is_near_the_measured_one():
    summary = passes.Pipeline([AssignStreamsIfWide()]).run(inception(32)).graph.nodes[0].metadata[PLAN]
    assert float(re.search(r"gain ([\d.]+)x", summary)[1]) == pytest.approx(5.00 / 3.97, rel=0.05)


def test_faster_arithmetic_leaves_less_to_win():
    assert len(streams(inception(16), AssignStreamsIfWide("float32"))) > 1
    assert len(streams(inception(16), AssignStreamsIfWide("tf32"))) == 1


@pytest.mark.parametrize("batch", [8, 64])
def test_a_transformers_step_stays_on_one_stream(batch):
    ids = np.ones((batch, 128), np.int64)
    feed = {"input_ids": ids, "attention_mask": ids, "logits_grad": np.ones((batch, 2), np.float32)}
    step = static(graphs.roberta(1, 100), feed, passes.MixedPrecision(), passes.Gradient(of="logits"))
    assert streams(step, passes.AssignStreams()) == {"0"}


def test_tiny_branches_stay_on_one_stream():
    model = parse(
        "g (float[4,4] x, float[4,4] w) => (float[4,4] a, float[4,4] b) { a = MatMul(x, w) b = MatMul(w, x) }"
    )
    assert streams(model, passes.AssignStreams()) == {"0"}


@pytest.mark.parametrize("model", [graphs.resnet((2, 2)), graphs.roberta(1, 100)], ids=["resnet", "roberta"])
def test_a_chain_is_not_even_planned_unasked(model, monkeypatch):
    monkeypatch.setattr(by_default, "infer_types", None)
    assert streams(model, AssignStreamsIfWide()) == {"0"}


def test_a_refused_plan_leaves_no_trace_and_a_users_own_is_kept():
    for model in (inception(1), passes.Pipeline([passes.AssignStreams(max_streams=1)]).run(inception(32))):
        after = passes.Pipeline([AssignStreamsIfWide()]).run(model)
        assert [(n.name, n.metadata) for n in after.graph.nodes] == [(n.name, n.metadata) for n in model.graph.nodes]
