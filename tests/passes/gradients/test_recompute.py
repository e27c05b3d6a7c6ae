import jax
import numpy as np
import onnx
import pytest

import suture
from benchmarks.gradients import activation_bytes
from suture import passes
from suture.passes.training.recompute import REPEATS
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime


def residual_network(layers, rows, activation="Tanh(u{k})"):
    nodes = "".join(
        f"u{k} = MatMul(h{k}, a{k})  t{k} = {activation.format(k=k)}  d{k} = MatMul(t{k}, b{k})"
        f"  h{k + 1} = Add(h{k}, d{k})\n"
        for k in range(layers)
    )
    weights = {f"a{k}": normal(8, 128, seed=k) / 8 for k in range(layers)}
    weights |= {f"b{k}": normal(128, 8, seed=k) / 8 for k in range(layers)}
    text = f"g (float[{rows},8] h0) => (float loss) {{ {nodes} loss = ReduceSumSquare<keepdims=0>(h{layers}) }}"
    return parse(text, **weights, ratio=np.float32(0.5), on=True)


def with_gradient(model, *more):
    return passes.Pipeline([passes.Gradient(), *more]).run(model)


def repeated_products(graph):
    return sum(REPEATS in node.metadata and node.op == "MatMul" for node in graph.graph.nodes)


def test_the_gradients_are_the_same_in_both_runtimes():
    model, feed = residual_network(4, "N"), {"h0": normal(5, 8)}
    graph = with_gradient(model, passes.Recompute())
    assert repeated_products(graph) == 3
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    expected = run_onnxruntime(with_gradient(model), feed)
    assert_same_outputs(run_onnxruntime(graph, feed), expected, 1e-4, 1e-4)
    assert_same_outputs(suture.compile(graph)(feed), expected, 1e-3, 1e-3)


def test_dropout_is_not_drawn_again():
    model, feed = residual_network(3, 5, "Dropout(u{k}, ratio, on)"), {"h0": normal(5, 8)}
    graph = with_gradient(model, passes.Recompute())
    assert repeated_products(graph) == 2
    expected = jax.tree.map(np.asarray, dict(suture.compile(with_gradient(model))(feed)))
    found = suture.compile(graph)(feed)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-3, 1e-3)


def test_xla_keeps_the_saving():
    model, feed = residual_network(12, 1024), {"h0": normal(1024, 8)}
    plain = activation_bytes(with_gradient(model), feed)
    assert activation_bytes(with_gradient(model, passes.Recompute()), feed) < plain / 2


def test_a_budget_recomputes_only_what_it_must():
    model = residual_network(12, 1024)  # 0.5 MiB in each block
    counts = [repeated_products(with_gradient(model, passes.Recompute(budget))) for budget in ("1GB", "4MiB", 2**21)]
    assert counts[0] == 0 < counts[1] < counts[2]
    with pytest.warns(UserWarning, match="more than the budget of 1,000"):
        with_gradient(model, passes.Recompute("1kB"))


def test_a_plain_chain_is_cut_into_blocks():
    nodes = "".join(f"m{k} = MatMul(h{k}, w)  h{k + 1} = Tanh(m{k})\n" for k in range(50))
    model = parse(f"g (float[2,2] h0) => (float y) {{ {nodes} y = ReduceSum<keepdims=0>(h50) }}", w=normal(2, 2))
    graph, feed = with_gradient(model, passes.Recompute()), {"h0": normal(2, 2)}
    assert 1 < sum(node.kind == "suture.After" for node in graph.graph.nodes) < 10
    assert_same_outputs(run_onnxruntime(graph, feed), run_onnxruntime(with_gradient(model), feed))


def test_misuse():
    with pytest.raises(suture.SutureError, match="run Gradient before"):
        passes.Pipeline("recompute").run(residual_network(1, 2))
    with pytest.raises(suture.SutureError, match="found 'lots'"):
        passes.Recompute("lots")
    assert str(passes.Pipeline("gradient,recompute{budget=2GB}")) == "gradient,recompute{budget=2GB}"
