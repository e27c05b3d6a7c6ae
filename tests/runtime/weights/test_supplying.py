"""`initializers=` and swaps, for arrays of any origin and any layout in memory."""

import json
import threading

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import optax
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import suture
from suture.graph.weights.memory import aligned_copy
from tests.graph.models import X, address, assert_computes, two_layers, values_of
from tests.support import normal, parse


def supply_at_once(model, supplied):
    return suture.compile(model, initializers=supplied)


def swap_later(model, supplied):
    session = suture.compile(model)
    session.update_initializers(supplied)
    return session


both_ways = pytest.mark.parametrize("supply", [supply_at_once, swap_later])


@both_ways
@pytest.mark.parametrize("origin", ["numpy", "jax", "safetensors", "shards"])
def test_each_origin(supply, origin, tmp_path):
    values = supplied = values_of(two_layers(21))
    if origin == "jax":
        supplied = jax.tree.map(jnp.asarray, values)
    elif origin == "safetensors":
        safetensors.numpy.save_file(values, supplied := tmp_path / "w.safetensors", {"format": "np"})
    elif origin == "shards":
        for name, value in values.items():
            safetensors.numpy.save_file({name: value}, tmp_path / f"{name}.safetensors")
        supplied = tmp_path / "model.safetensors.index.json"
        supplied.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in values}}))
    session = supply(two_layers(20), supplied)
    assert_computes(session, values)
    np.testing.assert_equal(jax.device_get(session.initializers), values)


@both_ways
@pytest.mark.parametrize(
    ("supplied", "message"),
    [
        ({"haed": normal(64, 3)}, "no initializer 'haed'. Did you mean 'head'"),
        ({"x": X}, "'x' is an input"),
        ({"head": normal(3, 64)}, r"'head': expected .*\[64, 3\], found .*\[3, 64\]"),
        ({"head": normal(64, 3).view(np.int32)}, "expected float32.*found int32"),
        ({"head": normal(64, 3, dtype=np.float64)}, "expected float32.*found float64"),
        ({"head": None}, "'head'"),
        ([normal(64, 3)], "expected arrays by name"),
        ("missing.safetensors", "missing.safetensors: No such file"),
        (__file__, "not a safetensors file"),
    ],
)
def test_what_does_not_fit_is_refused(supply, supplied, message):
    with pytest.raises(suture.SutureError, match=message):
        supply(two_layers(22), supplied)


def test_a_refused_swap_changes_nothing():
    session = suture.compile(two_layers(23))
    with pytest.raises(suture.SutureError):
        session.update_initializers({"base": normal(64, 64), "head": normal(1)})
    assert_computes(session, values_of(two_layers(23)))


@both_ways
def test_later_changes_to_the_callers_arrays_and_files_are_not_seen(supply, tmp_path, mapped):
    text = "g (float[2, 64] x) => (float[a, b] y) {p = MatMul(x, w) y = Reshape(p, shape)}"
    model = parse(text, w=normal(64, 64), shape=np.array([2, 64]), unused=normal(3))
    values = {"w": normal(64, 64, seed=24), "shape": np.array([4, 32]), "unused": normal(3, seed=24)}
    arrays = jax.tree.map(aligned_copy, values)  # JAX would use these in place
    safetensors.numpy.save_file(values, path := tmp_path / "w.safetensors")
    donated = jnp.array(values["w"])
    sessions = [supply(model, arrays), supply(model, path), supply(model, values | {"w": donated})]
    for array in arrays.values():
        array.fill(1)
    path.write_bytes(b"")
    donated.delete()
    for session in sessions:
        np.testing.assert_allclose(session({"x": X})["y"], (X @ values["w"]).reshape(4, 32), atol=1e-4)
        np.testing.assert_equal(jax.device_get(session.initializers), values)


def test_fifty_adapters_take_one_compile_and_one_base():
    body = "h = MatMul(x, base) low = MatMul(x, a) change = MatMul(low, b) y = Add(h, change)"
    base = normal(64, 64, seed=25)
    model = parse(f"g (float[2, 64] x) => (float[2, 64] y) {{{body}}}", base=base, a=normal(64, 4), b=normal(4, 64))
    adapters = [{"a": normal(64, 4, seed=seed), "b": normal(4, 64, seed=seed)} for seed in range(50)]
    swapped = suture.compile(model)
    base_address = address(swapped.initializers["base"])
    sessions = [suture.compile(model, initializers=adapter) for adapter in adapters]
    for session, adapter in zip(sessions, adapters):
        swapped.update_initializers(adapter)
        for served in (session, swapped):
            np.testing.assert_allclose(served({"x": X})["y"], X @ base + X @ adapter["a"] @ adapter["b"], atol=1e-3)
            assert address(served.initializers["base"]) == base_address
    assert sum(session.compile_count for session in [swapped, *sessions]) == 1


def test_a_call_during_a_swap_sees_the_old_weights_or_the_new():
    model = parse("g () => (float[300] y) {y = Sub(a, b)}", a=normal(300), b=normal(300))
    session = suture.compile(model)
    session({})

    def swap():
        for seed in range(100):
            session.update_initializers(dict.fromkeys("ab", normal(300, seed=seed)))

    (thread := threading.Thread(target=swap)).start()
    while thread.is_alive():
        assert not np.any(session({})["y"])
    np.testing.assert_array_equal(session.initializers["a"], normal(300, seed=99))


@both_ways
def test_an_initializer_of_a_subgraph(supply):
    text = """g (bool c) => (float[2] y) {y = If(c) <
        then_branch = t () => (float[2] p) <float[2] inner = {1, 2}> {p = Neg(inner)},
        else_branch = e () => (float[2] q) <float[2] other = {1, 2}> {q = Neg(other)}>}"""
    session = supply(parse(text), {"inner": np.float32([5, 6])})
    assert [session({"c": np.array(c)})["y"].tolist() for c in (True, False)] == [[-5, -6], [-1, -2]]


@both_ways
@pytest.mark.parametrize(
    ("stored", "message"),
    [(normal(3, 64), r"float32\[3, 64\]"), (normal(64, 3, dtype=np.float16), r"float16\[64, 3\]"), (None, "truncated")],
)
def test_a_safetensors_file_that_does_not_fit(supply, stored, message, tmp_path):
    content = safetensors.numpy.save({"head": normal(64, 3) if stored is None else stored})
    (path := tmp_path / "w.safetensors").write_bytes(content[:-1] if stored is None else content)
    with pytest.raises(suture.SutureError, match=message):
        supply(two_layers(22), path)


@both_ways
def test_four_bit_weights_and_strings(supply):
    text = "g () => (float[5001] y, string[2] z) {y = DequantizeLinear(q, scale) z = Identity(words)}"
    q = (np.arange(5001) % 7).astype(ml_dtypes.int4)
    model = parse(text, q=q, scale=np.float32(2), words=np.array(["a", "b"], object))
    sessions = [supply(model, {"q": q[::-1], "words": np.array(["c", "d"])}) for _ in range(2)]
    y, z = sessions[1].run(None, {})
    np.testing.assert_array_equal(y, q[::-1].astype(np.float32) * 2)
    assert z.tolist() == sessions[1].initializers["words"].tolist() == ["c", "d"]
    assert sessions[0].initializers["q"] is sessions[1].initializers["q"]


def without_weights(model):
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    del model.graph.initializer[:]
    return model


def test_a_graph_without_its_weights_runs_swaps_and_trains():
    values, model = values_of(two_layers(26)), without_weights(two_layers(26))
    session = suture.compile(model, initializers=values | {"norm.num_batches_tracked": np.array(0)})
    assert [tensor.name for tensor in session.get_inputs()] == ["x"]
    assert_computes(session, values)
    session.update_initializers(other := values_of(two_layers(27)))
    assert_computes(session, other)
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.01)}
    trainers = [suture.Trainer(model, initializers=values, **options), suture.Trainer(two_layers(26), **options)]
    for trainer in trainers:
        trainer.step({"x": X}, np.array([0, 1]))
    np.testing.assert_equal(*(jax.device_get(dict(trainer.parameters)) for trainer in trainers))


@both_ways
def test_a_weight_that_the_exporter_merged_with_another(supply):
    model = parse("g () => (float[3] y) {b = Identity(a) y = Sub(a, b)}", a=normal(3))
    session = supply(model, {"a": np.float32([5, 6, 7]), "b": np.float32([1, 1, 1])})
    assert session({})["y"].tolist() == [4, 5, 6]


def test_weights_that_the_dynamo_exporter_left_undeclared():
    model = two_layers(29)
    del model.graph.initializer[:]
    signature = "p_0: PARAMETER target='base'\np_1: PARAMETER target='head'\nb_0: BUFFER target='bias' persistent=True"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    values = values_of(two_layers(29))
    assert_computes(suture.compile(model, initializers=values), values)
    trainer = suture.Trainer(model, initializers=values, loss="cross_entropy", optimizer=optax.sgd(0.01))
    assert set(trainer.parameters) == {"base", "head"}


def test_a_weight_that_was_not_supplied_is_named():
    session = suture.compile(without_weights(two_layers(28)), initializers={"base": normal(64, 64)})
    with pytest.raises(suture.SutureError, match="missing inputs: 'head'"):
        session({"x": X})


@st.composite
def strided(draw, shape, dtype):
    """An array of `shape` with odd strides, byte order and alignment, and the memory that it lies in."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1, -3])) for _ in shape]
    sizes = [min(size, 1) if draw(st.integers(0, 4)) == 0 else size for size in shape]  # these get stride 0
    whole = [sizes[axis] * abs(steps[axis]) for axis in order]
    values = (normal(*whole, seed=draw(st.integers(0, 9))) * 50).astype(dtype)
    if dtype != ml_dtypes.bfloat16 and draw(st.booleans()):
        values = values.astype(values.dtype.newbyteorder(">"))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    memory = aligned_copy(np.frombuffer(bytes(offset) + values.tobytes(), np.uint8))
    array = memory[offset:].view(values.dtype).reshape(whole).transpose(np.argsort(order))
    array = array[tuple(slice(None, None, step) for step in steps)]
    if array.shape != shape:
        array = np.broadcast_to(array, shape)
    elif draw(st.booleans()):
        array.flags.writeable = False
    return array, memory


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 4, 5), np.float32), ((6, 6), np.int64), ((4, 0), np.float32), ((40, 40), ml_dtypes.bfloat16)],
)
def test_any_strides_give_the_result_of_a_contiguous_copy(shape, dtype):
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    kind = f"{name}{list(shape)}"
    text = f"g ({kind} x) => ({kind} y, {kind} fed, {kind} held) {{y = Max(x, w) fed = Identity(x) held = Identity(w)}}"
    model = parse(text, w=np.zeros(shape, dtype))
    kept = suture.compile(model)  # holds the executable

    @given(strided(shape, dtype), strided(shape, dtype), st.sampled_from([supply_at_once, swap_later]))
    def check(x, w, supply):
        before = [memory.tobytes() for _, memory in (x, w)]
        plain_x, plain_w = (np.array(array, dtype, order="C") for array, _ in (x, w))
        outputs = supply(model, {"w": w[0]})({"x": x[0]})
        assert [memory.tobytes() for _, memory in (x, w)] == before
        x[1].fill(7), w[1].fill(7)  # no output may be a view of the caller's memory
        for found, expected in zip(outputs.values(), [np.maximum(plain_x, plain_w), plain_x, plain_w], strict=True):
            assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, shape, expected.tobytes())

    check()
    assert not np.any(kept.initializers["w"])
