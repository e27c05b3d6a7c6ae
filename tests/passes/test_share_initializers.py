"""The ShareInitializers pass."""

import ml_dtypes
import numpy as np
import onnx
import optax
import pytest

import suture
from suture import passes
from suture.graph.weights import handles as weights
from tests.graph.models import X, places
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

SHARE = passes.Pipeline([passes.ShareInitializers()])
W = normal(64, 64, seed=30) / 8


def chain(**replaced):
    text = "g (float[2, 64] x) => (float[2, 64] y) {p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c)}"
    return parse(text, **{"a": W, "b": W, "c": W.T} | replaced)


def assert_equivalent(shared, model, feed):
    onnx.checker.check_model(shared.to_proto(), full_check=True)
    expected = run_onnxruntime(model, feed)
    assert_same_outputs(run_onnxruntime(shared, feed), expected, atol=1e-4)
    assert_same_outputs(suture.compile(shared)(feed), expected, atol=1e-4)


def test_equal_and_transposed_copies_are_stored_once():
    shared = SHARE.run(chain())
    assert list(shared.initializers) == ["a"]
    assert_equivalent(shared, chain(), {"x": X})
    assert SHARE.run(shared).to_proto() == shared.to_proto()
    assert list(passes.Pipeline("share-initializers{transposed=false}").run(chain()).initializers) == ["a", "c"]


def test_the_gathered_table_is_the_one_that_stays():
    table = normal(50, 16)
    text = "g (int64[3] ids) => (float[3, 50] y) {e = Gather(table, ids) y = MatMul(e, output)}"
    model = parse(text, output=table.T, table=table)
    shared = SHARE.run(model)
    assert list(shared.initializers) == ["table"]
    assert_equivalent(shared, model, {"ids": np.array([0, 7, 49])})


@pytest.mark.parametrize("position", [0, 1234, 64 * 64 - 1])
def test_one_differing_element_keeps_them_apart(position, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(weights.TransposedWeight, "_BAND_BYTES", 4000)
    b, c = W.copy(), W.T.copy()
    b.flat[position] += 1
    c.flat[position] += 2
    assert list(SHARE.run(chain(b=b, c=c)).initializers) == ["a", "b", "c"]
    assert list(SHARE.run(chain()).initializers) == ["a"]


def test_across_subgraphs_and_for_outputs():
    text = """g (bool c) => (float[2] y, float[2] outer, float[2] twin)
        <float[2] outer = {1, 2}, float[2] twin = {1, 2}> {
        y = If(c) <then_branch = t () => (float[2] p) <float[2] inner = {1, 2}> {p = Neg(inner)},
                   else_branch = e () => (float[2] q) <float[2] inner = {1, 2}> {q = Exp(inner)}>}"""
    shared = SHARE.run(parse(text))
    assert list(shared.initializers) == ["outer"]
    for c in (True, False):
        assert_equivalent(shared, parse(text), {"c": np.array(c)})


def test_strings_packed_types_and_shapes():
    values = [np.array(["a", "b"], object), np.array([1, -2, 3], ml_dtypes.int4), np.array([2, 3])]
    copies = {f"{side}{index}": value for index, value in enumerate(values) for side in "ab"}
    model = parse("g (float x) => (float y) {y = Neg(x)}", **copies, other=np.array(["a", "c"], object))
    assert list(SHARE.run(model).initializers) == ["a0", "a1", "a2", "other"]


def test_an_initializer_that_is_an_input_can_still_be_fed_alone(tmp_path):
    model = chain()
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [64, 64]))
    shared = SHARE.run(model)
    assert_equivalent(shared, model, {"x": X, "b": W * 2})
    suture.save(shared, tmp_path / "m.onnx", external_data=True)
    assert len(set(places(tmp_path / "m.onnx").values())) == 1


@pytest.mark.parametrize("name", "abc")
@pytest.mark.parametrize("when", ["in the session", "before"])
def test_replacing_one_of_the_merged_leaves_the_others(name, when):
    model, pipeline = chain(), "simplify,share-initializers"
    if when == "before":
        model, pipeline = passes.Pipeline("share-initializers,simplify").run(model).to_proto(), None
    supplied = {name: normal(64, 64, seed=31) / 8}
    swapped = suture.compile(model, pipeline=pipeline)
    swapped.update_initializers(supplied)
    for session in (swapped, suture.compile(model, initializers=supplied, pipeline=pipeline)):
        assert_same_outputs(session({"x": X}), run_onnxruntime(chain(**supplied), {"x": X}), atol=1e-4)


def test_merged_parameters_train_apart():
    trainers = [
        suture.Trainer(m, loss="cross_entropy", optimizer=optax.sgd(0.1)) for m in (SHARE.run(chain()), chain())
    ]
    for trainer in trainers:
        trainer.step({"x": X}, np.array([0, 1]))
    for name in "abc":
        np.testing.assert_allclose(*(trainer.parameters[name] for trainer in trainers), atol=1e-6)


def test_weights_whose_samples_differ_are_never_read_whole(monkeypatch):
    model = suture.load(chain(b=normal(64, 64, seed=1), c=normal(64, 64, seed=2)))
    for kind in (weights.Weight, weights.TransposedWeight):
        monkeypatch.setattr(kind, "chunks", None)
    result = passes.Pipeline("simplify,share-initializers,layout-external-data").run(model)
    assert list(result.initializers) == ["a", "b", "c"]
