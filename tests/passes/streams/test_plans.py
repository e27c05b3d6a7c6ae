import random

import networkx as nx
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import suture
from benchmarks import graphs
from suture.graph.order import dependencies
from suture.graph.stream_plan import PHASE, STREAM, phases
from suture.passes import AssignStreams, Gradient, Pipeline
from suture.passes.streams import planner
from tests.support import normal, parse


@pytest.fixture(autouse=True)
def _cheap_waits(monkeypatch):
    """Lets a few products be worth a fork. What a real card is worth is in test_calibration."""
    monkeypatch.setattr(planner, "WAIT_SECONDS", 2e-7)
    monkeypatch.setattr(planner, "_MIN_GAIN", 1)


def plan(model, **options):
    return Pipeline([AssignStreams(**options)]).run(model)


def streams(model):
    return {node.outputs[0].name: int(node.metadata[STREAM]) for node in model.graph.nodes}


def towers(size=512):
    """A long tower and two short ones."""
    return parse(
        f"""g (float[{size},{size}] x, float[{size},{size}] w) => (float[{size},{size}] y) {{
            b = MatMul(x, w) c = MatMul(w, x) a1 = MatMul(x, x) r = Relu(a1) a2 = MatMul(r, w) y = Sum(a2, b, c)
        }}"""
    )


BRANCH = """g (float[512,512] x, bool flag) => (float[512,512] y) {
    a = MatMul(x, x) t = Transpose(x) b = MatMul(t, x) other = Gemm<transB=1>(x, x)
    c = If(flag) <then_branch = yes () => (float[512,512] p) { p = MatMul(a, b) },
                  else_branch = no () => (float[512,512] q) { q = Neg(a) }>
    y = Add(c, other)
}"""


@st.composite
def random_graphs(draw, size=256):
    """Products, cheap ops, shapes and subgraphs that capture, wired at random. Every result is an output."""
    names, lines, kind = ["x", "w"], [], f"float[{size},{size}]"
    forms = (
        *["{y} = MatMul({a}, {b})"] * 3,
        "{y} = Add({a}, {b})",
        "{y} = Tanh({a})",
        "{y} = Transpose({a})",
        "{y}_shape = Shape({b}) {y} = Reshape({a}, {y}_shape)",
        "{y} = If(flag) <then_branch = t () => ({kind} {y}_t) {{ {y}_t = MatMul({a}, {b}) }},"
        " else_branch = e () => ({kind} {y}_e) {{ {y}_e = Neg({b}) }}>",
    )
    for index in range(draw(st.integers(1, 20))):
        a, b = (draw(st.sampled_from(names)) for _ in "ab")
        lines.append(draw(st.sampled_from(forms)).format(y=f"n{index}", a=a, b=b, kind=kind))
        names.append(f"n{index}")
    outputs = ", ".join(f"{kind} {name}" for name in names[2:])
    return parse(f"g ({kind} x, bool flag) => ({outputs}) {{ {' '.join(lines)} }}", w=normal(size, size) / size)


def assert_every_dependency_is_ordered(model):
    """Builds happens-before from nothing but stream order and the barriers between phases."""
    order, position = nx.DiGraph(), {node: index for index, node in enumerate(model.graph.nodes)}
    for number, phase in enumerate(phases(model.graph.nodes)):
        nx.add_path(order, [("start", number), *map(position.get, phase.before), ("fork", number)])
        for lane in (*phase.lanes.values(), []):
            nx.add_path(order, [("fork", number), *map(position.get, lane), ("start", number + 1)])
    assert nx.is_directed_acyclic_graph(order)
    assert set(position.values()) <= set(order)
    assert all(nx.has_path(order, *edge) for edge in dependencies(model.graph).edges)


@given(random_graphs(), st.integers(1, 5), st.randoms(use_true_random=False))
def test_every_dependency_of_a_plan_is_ordered(model, max_streams, rng):
    pins = {node.output[0]: rng.randrange(max_streams) for node in model.graph.node if rng.random() < 0.2}
    planned = plan(model, max_streams=max_streams, pin=pins)
    assert_every_dependency_is_ordered(planned)
    assert len(planned.graph.nodes) == len(model.graph.node)
    assert pins.items() <= streams(planned).items()
    assert max(streams(planned).values()) < max_streams
    assert len(phases(planned.graph.nodes)) == len({node.metadata[PHASE] for node in planned.graph.nodes})


@given(random_graphs(4), st.integers(0, 1000))
def test_any_labels_are_ordered_too(model, seed):
    model, rng = suture.load(model), random.Random(seed)
    for node in model.graph.nodes:
        node.metadata = {key: str(rng.randrange(4)) for key in (STREAM, PHASE) if rng.random() < 0.7}
    assert_every_dependency_is_ordered(model)


def test_the_critical_path_keeps_the_main_stream():
    found = streams(plan(towers()))
    assert found["a1"] == found["r"] == found["a2"] == found["y"] == 0
    assert found["b"] != 0 and found["c"] != 0


def test_two_short_towers_share_a_stream_where_there_are_too_few():
    found = streams(plan(towers(), max_streams=2))
    assert found["b"] == found["c"] != 0


def test_inception_towers_fork_once_for_each_module():
    forks = [phase for phase in phases(plan(graphs.inception(2)).graph.nodes) if len(phase.lanes) > 1]
    assert [sum(node.op == "Conv" for lane in phase.lanes.values() for node in lane) for phase in forks] == [6, 6]


def test_weight_gradients_run_beside_the_backward_chain():
    model = parse(
        "g (float[256,512] x) => (float[256,512] y) { a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) y = MatMul(b, w) }",
        **{name: normal(512, 512, seed=seed) for seed, name in enumerate("uvw")},
    )
    planned = Pipeline([Gradient(), AssignStreams()]).run(model)
    beside = {node.op for node in planned.graph.nodes if node.metadata[STREAM] != "0"}
    assert "Gemm" in beside


@pytest.mark.parametrize(
    "model",
    [
        parse("g (float[512,512] x) => (float[512,512] y) { a = MatMul(x, x) y = MatMul(a, x) }"),
        parse("g (float[512,512] x) => (float[512,512] y) { a = Relu(x) b = Tanh(x) y = Add(a, b) }"),
    ],
    ids=["chain", "fusible"],
)
def test_one_stream_where_a_fork_would_not_pay(model):
    assert set(streams(plan(model)).values()) == {0}


def test_a_subgraph_waits_for_what_it_captures():
    planned = plan(parse(BRANCH))
    nodes = {node.outputs[0].name: node for node in planned.graph.all_nodes()}
    assert nodes["a"].metadata[STREAM] != nodes["b"].metadata[STREAM]
    assert int(nodes["c"].metadata[PHASE]) > int(nodes["b"].metadata[PHASE])
    assert nodes["p"].metadata[STREAM] == nodes["c"].metadata[STREAM]


def test_a_plan_is_valid_onnx_and_planning_again_changes_nothing():
    once = plan(towers(), pin={"b": 3})
    onnx.checker.check_model(once.to_proto(), full_check=True)
    assert streams(plan(once.to_proto())) == streams(once)
    assert set(streams(plan(plan(towers()), max_streams=1)).values()) == {0}


def test_pins_come_from_text_and_from_metadata():
    pipeline = Pipeline([AssignStreams(pin={"a*": 2})])
    assert Pipeline(str(pipeline)) == pipeline
    model = suture.load(towers(4))
    model.graph.nodes[0].metadata[STREAM] = "3"
    found = streams(Pipeline(str(pipeline)).run(model))
    assert (found["a1"], found["a2"], found["b"]) == (2, 2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_streams": 0}, "max_streams must be"),
        ({"pin": {"a": -1}}, "from 0 up"),
        ({"pin": {"a": 4}}, "max_streams is 4"),
        ({"pin": {"othr": 1}}, "Did you mean 'other'"),
        ({"pin": ["a:1", "a:2"]}, "both stream 1 and stream 2"),
        ({"pin": {"c": 1, "p": 2}}, "subgraph runs on its node's stream"),
    ],
)
def test_impossible_pins_are_refused(options, message):
    with pytest.raises(suture.SutureError, match=message):
        plan(parse(BRANCH), **options)


@pytest.mark.parametrize(
    ("key", "value", "message"), [(STREAM, "3", "could race"), (PHASE, "9", "could deadlock"), (STREAM, "x", "number")]
)
def test_an_edited_plan_that_is_unsafe_is_refused(key, value, message):
    planned = plan(towers())
    next(node for node in planned.graph.nodes if node.op == "Relu").metadata[key] = value
    with pytest.raises(suture.SutureError, match=message):
        suture.compile(planned)


def test_the_dump_shows_the_plan_and_its_gain(tmp_path):
    Pipeline([AssignStreams()]).run(towers(), tmp_path)
    text = (tmp_path / "01-assign-streams.txt").read_text()
    assert "stream=1" in text
    assert "3 streams, 4 waits, predicted gain 1." in text


def test_a_plan_costs_nothing_on_cpu(tmp_path):
    feed = {"x": normal(256, 256), "w": normal(256, 256, seed=1)}
    planned = plan(towers(256), pin={"b": 1})
    found = suture.compile(planned, device="cpu", dump_dir=tmp_path)(feed)["y"]
    np.testing.assert_array_equal(found, suture.compile(towers(256), device="cpu")(feed)["y"])
    module = (tmp_path / "executable-00.stablehlo.mlir").read_text()
    assert "_xla_stream_annotation" not in module
    assert "optimization_barrier" not in module
