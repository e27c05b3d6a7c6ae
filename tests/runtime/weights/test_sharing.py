"""Sessions share equal weights, and variants of a graph their executable."""

import gc
import os
import resource
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import onnx
import optax
import pytest

import suture
from suture import passes
from suture.graph.weights import handles as weights
from suture.lowering.registry import RULES, lowers
from tests.graph.models import X, address, assert_computes, two_layers, values_of, write
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

BASE_BYTES, HEAD_BYTES = 64 * 64 * 4, 65 * 3 * 4


def product(name, value):
    return suture.compile(parse(f"g (float[2, 64] x) => (float[2, 64] y) {{y = MatMul(x, {name})}}", **{name: value}))


def saved(model, path):
    suture.save(model, path, external_data=True)
    return path


def test_one_weight_under_two_names_in_two_graphs_is_one_buffer():
    first, second = suture.compile(two_layers(1)), product("other", normal(64, 64, seed=1))
    assert address(first.initializers["base"]) == address(second.initializers["other"])


def test_weights_that_differ_in_any_one_element_are_apart():
    values = [np.zeros((64, 64), np.float32) for _ in range(12)]
    for index, value in enumerate(values[1:]):
        value.flat[index * 409] = 1 if index else -0.0
    sessions = [product("w", value) for value in values * 2]
    assert len({address(session.initializers["w"]) for session in sessions}) == len(values)
    for session, value in zip(sessions, values * 2):
        assert np.asarray(session.initializers["w"]).tobytes() == value.tobytes()


def test_equal_bytes_of_another_type_or_shape_are_apart():
    text = "g () => (float[4, 300] x, int32[4, 300] y, float[300, 4] z) {x = Neg(a) y = Neg(b) z = Neg(c)}"
    value = normal(4, 300)
    model = parse(text, a=value, b=value.view(np.int32), c=value.reshape(300, 4))
    assert_same_outputs(suture.compile(model)({}), run_onnxruntime(model, {}))


def test_bytes_held_and_saved_and_freed_with_the_last_user():
    gc.collect()
    before = suture.weight_memory()
    sessions = [suture.compile(two_layers(2, head)) for head in range(3)]
    during = suture.weight_memory()
    assert during.held_bytes - before.held_bytes == BASE_BYTES + 3 * HEAD_BYTES
    assert during.saved_bytes - before.saved_bytes == 2 * BASE_BYTES
    base, head = (weakref.ref(sessions[0].initializers[name]) for name in ("base", "head"))
    assert_computes(sessions[0], values_of(two_layers(2)))
    del sessions[0]
    assert head() is None and base() is not None
    assert_computes(sessions[0], values_of(two_layers(2, 1)))
    sessions.clear()
    assert base() is None and suture.weight_memory() == before


def test_a_lone_model_neither_hashes_nor_reads_its_mapped_weights(tmp_path, mapped, monkeypatch):
    path = saved(two_layers(3), tmp_path / "m.onnx")
    read = []
    chunks = weights.Weight.chunks
    monkeypatch.setattr(weights.Weight, "chunks", lambda self: read.append(self.nbytes) or chunks(self))
    before = suture.weight_memory().mapped_bytes
    session = suture.compile(path, device="cpu")  # only a CPU computes on a file's own pages
    assert BASE_BYTES not in read
    assert suture.weight_memory().mapped_bytes - before >= BASE_BYTES
    assert_computes(session, values_of(two_layers(3)))


def test_threads_that_compile_variants_share_one_base_and_one_executable():
    def serve(head):
        model = two_layers(4, head)
        model.graph.node[0].name = "threads"
        session = suture.compile(model)
        assert_computes(session, values_of(model))
        return session

    with ThreadPoolExecutor(8) as pool:
        sessions = list(pool.map(serve, range(16)))
    assert len({address(session.initializers["base"]) for session in sessions}) == 1
    assert sum(session.compile_count for session in sessions) == 1


def test_a_further_variant_skips_the_passes_and_the_compile(monkeypatch):
    first = suture.compile(two_layers(5))
    first({"x": X})
    monkeypatch.setattr(passes.Simplify, "apply", None)
    model = two_layers(5, head=1)
    model.producer_name = "another"
    assert_computes(second := suture.compile(model), values_of(model))
    assert second.compile_count == 0


@pytest.mark.parametrize("change", ["weights", "a small constant", "a large constant", "a shape"])
def test_files_that_spell_their_graph_alike_keep_their_own_values(tmp_path, change):
    def model(changed):
        seed = {part: int(changed and part == change) for part in ("weights", "a small constant", "a large constant")}
        text = "g (float[2, 64] x) => (float[2, n] y) {h = MatMul(x, large) p = MatMul(h, w) y = Add(p, small)}"
        proto = parse(text, w=normal(64, 5 if changed and change == "a shape" else 32, seed=seed["weights"]))
        for name, shape in {"small": (1,), "large": (64, 64)}.items():
            value = onnx.numpy_helper.from_array(normal(*shape, seed=seed[f"a {name} constant"]))
            if name == "small" or change == "a large constant":
                proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
            else:
                proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape), name))
        return write(proto, tmp_path / f"{changed}.onnx")

    for session, path in [(suture.compile(path), path) for path in (model(False), model(True))]:
        assert_same_outputs(session({"x": X}), run_onnxruntime(path, {"x": X}), atol=1e-3)


def test_a_rule_that_is_registered_anew_takes_effect(monkeypatch):
    model, sessions = parse("g (float[2, 64] x) => (float[2, 64] y) {y = test.Scale(x)}", imports=', "test": 1'), []
    monkeypatch.setitem(RULES, "test.Scale", None)
    for factor in (2, 3):
        lowers("test.Scale")(lambda x, *, factor=factor: x * factor)
        sessions.append(suture.compile(model))
        np.testing.assert_array_equal(sessions[-1]({"x": X})["y"], X * factor)


def test_a_users_pass_runs_for_every_variant_which_still_share_an_executable():
    scales = iter([2, 3])

    def scale(model):
        model.initializers["head"].values = model.initializers["head"].values * next(scales)

    values = values_of(two_layers(6))
    sessions = [suture.compile(two_layers(6), pipeline=[scale]) for _ in range(2)]
    for session, factor in zip(sessions, [2, 3]):
        assert_computes(session, values | {"head": values["head"] * factor})
    assert sessions[1].compile_count == 0


@pytest.mark.parametrize(
    ("body", "variants"),
    [
        ("y = Reshape(x, k)", [np.array([4, 32]), np.array([8, 16])]),
        ("s = Neg(k) y = Reshape(x, s)", [np.array([-4, -32]), np.array([-8, -16])]),
        ("r = Resize(x, , k) s = Shape(r) y = Expand(r, s)", [np.float32([1, 2]), np.float32([1, 3])]),
        ("y = Mul(x, k)", [np.float32(2), np.float32(3)]),
    ],
)
def test_variants_that_differ_in_a_value_that_is_compiled_in(body, variants):
    models = [parse(f"g (float[2, 64] x) => (float[a, b] y) {{{body}}}", k=k) for k in variants]
    sessions = [suture.compile(model) for model in models]
    supplied = suture.compile(models[0], initializers={"k": variants[1]})
    for session, model in zip([*sessions, supplied], [*models, models[1]]):
        assert_same_outputs(session({"x": X}), run_onnxruntime(model, {"x": X}))
    sessions[0].update_initializers({"k": variants[1]})
    assert_same_outputs(sessions[0]({"x": X}), run_onnxruntime(models[1], {"x": X}))


@pytest.mark.parametrize("size", [64, 8192])
def test_graphs_that_differ_in_a_constant_node_or_an_attribute(size):
    def model(seed, alpha):
        values = ", ".join(map(str, normal(size, seed=seed)))
        body = f"c = Constant<value = float[{size}] {{{values}}}>() s = Add(x, c) y = LeakyRelu<alpha = {alpha}>(s)"
        return parse(f"g (float[1] x) => (float[{size}] y) {{{body}}}")

    models, feed = [model(0, 0.5), model(1, 0.5), model(0, 0.25)], {"x": normal(1)}
    for session, proto in [(suture.compile(proto), proto) for proto in models]:
        assert_same_outputs(session(feed), run_onnxruntime(proto, feed))


def test_a_variant_keeps_no_file_of_the_first_alive(tmp_path, mapped):
    model = suture.load(saved(two_layers(7), tmp_path / "m.onnx"))
    file = weakref.ref(model.initializers["base"].weight.file)
    first, second = suture.compile(model), suture.compile(two_layers(8))
    first({"x": X})
    del model, first
    gc.collect()
    assert file() is None
    assert_computes(second, values_of(two_layers(8)))


def test_training_never_changes_a_session_that_shares_the_weights(tmp_path, mapped):
    path = saved(two_layers(9), tmp_path / "m.onnx")
    session = suture.compile(path)
    trainer = suture.Trainer(path, loss="cross_entropy", optimizer=optax.sgd(0.1))
    for _ in range(2):
        trainer.step({"x": X}, np.array([0, 1]))
    values = values_of(two_layers(9))
    assert not np.array_equal(trainer.parameters["base"], values["base"])
    np.testing.assert_equal(jax.device_get(session.initializers), values)


def test_a_buffer_that_a_caller_deleted_is_not_handed_out_again():
    first = suture.compile(two_layers(10))
    first.initializers["base"].delete()
    assert_computes(suture.compile(two_layers(10)), values_of(two_layers(10)))


def test_a_small_file_may_be_overwritten_in_place(tmp_path):
    path = saved(two_layers(11), tmp_path / "m.onnx")
    model, session = suture.load(path), suture.compile(path)
    (tmp_path / "m.onnx.data").write_bytes(b"")
    for survivor in (session, suture.compile(model)):
        assert_computes(survivor, values_of(two_layers(11)))


@pytest.mark.parametrize("content", [b"", bytes(BASE_BYTES)], ids=["truncated", "same size"])
def test_overwriting_a_mapped_file_in_place_stops_its_own_session_only(tmp_path, mapped, content):
    paths = [saved(two_layers(12 + bool(content)), tmp_path / name) for name in ("a.onnx", "b.onnx")]
    first, second = (suture.compile(path, device="cpu") for path in paths)
    assert address(first.initializers["base"]) == address(second.initializers["base"])
    (tmp_path / "a.onnx.data").write_bytes(content)
    with pytest.raises(suture.SutureError, match=r"a\.onnx\.data was overwritten in place"):
        first({"x": X})
    for survivor in (suture.compile(paths[1]), second):
        assert_computes(survivor, values_of(two_layers(12 + bool(content))))


def test_overwriting_is_noticed_though_the_time_is_put_back(tmp_path, mapped):
    path, data = saved(two_layers(16), tmp_path / "m.onnx"), tmp_path / "m.onnx.data"
    model, status, content = suture.load(path), data.stat(), data.read_bytes()
    data.chmod(0o640)
    os.link(data, tmp_path / "backup")
    assert model.initializers["base"].values.any()
    time.sleep(0.02)  # a tick of the file system's clock
    doubled = 2 * values_of(two_layers(16))["base"]
    data.write_bytes(content.replace((doubled / 2).tobytes(), doubled.tobytes()))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_computes(suture.compile(path), values_of(two_layers(16)) | {"base": doubled})
    with pytest.raises(suture.SutureError, match="overwritten in place"):
        suture.compile(model)


def test_an_array_that_a_user_keeps_is_safe_from_the_file(tmp_path, mapped):
    session = suture.compile(saved(two_layers(17), tmp_path / "m.onnx"))
    kept = session.initializers["base"]
    assert kept is session.initializers["base"]
    np.testing.assert_equal(jax.device_get(session.initializers), values_of(two_layers(17)))
    (tmp_path / "m.onnx.data").write_bytes(bytes(2 * BASE_BYTES))
    np.testing.assert_array_equal(kept, values_of(two_layers(17))["base"])


def test_a_trainer_saves_the_frozen_weights_that_it_holds_after_their_file_is_overwritten(tmp_path, mapped):
    trainer = suture.Trainer(path := write(two_layers(18), tmp_path / "m.onnx"), loss="mse", trainable=["head"])
    trainer.step({"x": X}, np.zeros((len(X), 3), np.float32))
    path.write_bytes(b"")
    trainer.save_checkpoint(tmp_path / "checkpoint")
    trainer.export(tmp_path / "tuned.onnx")
    expected = values_of(two_layers(18)) | {"head": np.asarray(trainer.parameters["head"])}
    assert_computes(suture.compile(tmp_path / "tuned.onnx"), expected)


def test_unaligned_weights_are_copied_and_let_the_file_go(tmp_path, mapped):
    path = write(two_layers(14), tmp_path / "m.onnx")
    assert suture.load(path).initializers["base"].weight.offset % 64
    session = suture.compile(path)
    path.write_bytes(b"")
    assert_computes(session, values_of(two_layers(14)))


def test_more_mapped_models_than_the_process_has_descriptors(tmp_path, mapped):
    paths = [write(two_layers(15), tmp_path / f"{index}.onnx", external=True) for index in range(300)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        models = [suture.load(path) for path in paths]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(models[-1].initializers["base"].values, normal(64, 64, seed=15))
    (tmp_path / "299.onnx.data").write_bytes(b"")
    with pytest.raises(suture.SutureError, match="overwritten in place"):
        models[-1].to_proto()
    del models
    gc.collect()
