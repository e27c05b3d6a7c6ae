import os
import shlex
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import suture
from suture import passes
from suture.graph import Node, Variable
from tests.support import assert_same_outputs, normal, op_types, parse, run_onnxruntime

ALL_PASSES = "simplify,gradient{of=y},share-initializers,layout-external-data,assign-streams"


@pytest.fixture
def proto():
    return parse(
        """mlp (float[batch, 32] x) => (float[batch, 32] y) {
            h = MatMul(x, w1)
            unused = Neg(h)
            a = Tanh(h)
            b = MatMul(a, w2)
            y = Add(a, b)
        }""",
        opset=13,
        ir_version=7,
        w1=normal(32, 32),
        w2=normal(32, 32, seed=1),
    )


def fail(model):
    model.graph.nodes.clear()
    raise RuntimeError("out of ideas")


def test_the_input_is_untouched(proto):
    model = suture.load(proto)
    result = passes.Pipeline(ALL_PASSES).run(model)
    assert model.to_proto() == proto
    assert [output.name for output in result.graph.outputs] == ["y", "w1_grad", "w2_grad"]


def test_a_pass_that_does_nothing_changes_nothing(proto):
    onnx.helper.set_model_props(proto, {"author": "someone"})
    proto.graph.initializer.append(onnx.helper.make_tensor("narrow", onnx.TensorProto.FLOAT8E4M3FNUZ, [2], [1.5, -2]))
    assert passes.Pipeline([lambda model: None]).run(proto).to_proto() == proto


def test_a_function_changes_the_model_or_returns_another(proto):
    def use_sigmoid(model):
        next(node for node in model.graph.nodes if node.op == "Tanh").op = "Sigmoid"

    def through_protobuf(model):
        changed = model.to_proto()
        changed.graph.node[-1].op_type = "Sub"
        return changed

    result = passes.Pipeline([use_sigmoid, passes.Pipeline([through_protobuf])]).run(proto)
    assert op_types(result) == ["MatMul", "Neg", "Sigmoid", "MatMul", "Sub"]


def test_a_pass_cannot_write_into_the_weights_of_its_input(proto):
    def scale_in_place(model):
        model.initializers["w1"].values[...] *= 2

    model = suture.load(proto)
    with pytest.raises(suture.SutureError, match="read-only"):
        passes.Pipeline([scale_in_place]).run(model)
    assert model.to_proto() == proto


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.nodes.pop(0), "reads 'h', which no input"),
        (lambda graph: graph.nodes[0].inputs.__setitem__(0, graph.outputs[0]), "cycle"),
        (lambda graph: graph.nodes.append(Node("Neg", inputs=graph.inputs, outputs=[Variable("a")])), "defined twice"),
        (lambda graph: graph.nodes[2].inputs.append(graph.inputs[0]), "expected 1 inputs, found 2"),
        (lambda graph: graph.nodes[2].attrs.update(alpha=1.0), "attribute 'alpha'"),
    ],
)
def test_the_graph_is_checked_after_each_pass(proto, damage, message):
    def vandal(model):
        damage(model.graph)

    with pytest.raises(suture.SutureError, match=f"vandal failed.*invalid graph.*{message}"):
        passes.Pipeline([vandal, passes.Simplify()]).run(proto)


def test_a_wrong_order_is_refused_with_the_reason():
    with pytest.raises(suture.SutureError, match="gradient cannot run after share-initializers: two parameters"):
        passes.Pipeline([passes.ShareInitializers(), passes.Simplify(), passes.Gradient(of="y")])


def test_nodes_out_of_order_run(proto):
    feed = {"x": normal(2, 32)}
    expected = run_onnxruntime(proto, feed)
    proto.graph.node.reverse()
    assert_same_outputs(suture.compile(proto)(feed), expected, atol=1e-5)


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_the_hash_seed(proto, tmp_path):
    onnx.save(proto, tmp_path / "model.onnx")
    written = []
    for seed in "12":
        command = [sys.executable, "-m", "suture", "opt", "model.onnx", "--passes", ALL_PASSES, "--dump-dir", seed]
        subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": seed}, check=True)
        stages = [path for path in (tmp_path / seed).iterdir() if path.name[0].isdigit() or path.suffix == ".data"]
        written.append({path.name: path.read_bytes() for path in stages})
    assert written[0] == written[1]
    assert len(written[0]) == 13


def test_every_stage_of_a_dump_runs_on_one_copy_of_the_weights(proto, tmp_path):
    passes.Pipeline(ALL_PASSES).run(proto, dump_dir=tmp_path)
    feed = {"x": normal(2, 32)}
    expected = run_onnxruntime(proto, feed)["y"]
    stages = sorted(tmp_path.glob("*.onnx"))
    assert [path.stem for path in stages][:3] == ["00-input", "01-simplify", "02-gradient"]
    for position, path in enumerate(stages):
        onnx.checker.check_model(path, full_check=True)
        cotangent = {"y_grad": expected} if position >= 2 else {}
        np.testing.assert_allclose(run_onnxruntime(path, feed | cotangent)["y"], expected, atol=1e-5)
        assert path.stem in (tmp_path / "summary.txt").read_text()
    assert (tmp_path / "weights.data").stat().st_size == 2 * 32 * 32 * 4
    before, after = (set(path.with_suffix(".txt").read_text().splitlines()) for path in stages[:2])
    assert before - after == {"opset ai.onnx 13", "unused = Neg(h)"}


def test_a_dump_replaces_the_one_before_and_nothing_else(proto, tmp_path):
    (tmp_path / "07-mine.onnx").write_text("keep")
    passes.Pipeline(ALL_PASSES).run(proto, dump_dir=tmp_path)
    passes.Pipeline("simplify").run(tmp_path / "00-input.onnx", dump_dir=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.onnx")) == [
        "00-input.onnx",
        "01-simplify.onnx",
        "07-mine.onnx",
    ]
    np.testing.assert_array_equal(suture.load(tmp_path / "01-simplify.onnx").initializers["w1"].values, normal(32, 32))


def test_a_failure_leaves_the_graph_and_a_command_that_repeats_it(proto, tmp_path):
    folder = tmp_path / "a dump; here"
    with pytest.raises(
        suture.SutureError, match=r"fail failed \(after simplify\): RuntimeError: out of ideas"
    ) as caught:
        passes.Pipeline([passes.Simplify(), fail]).run(proto, dump_dir=folder)
    command = shlex.split((folder / "reproduce.sh").read_text())
    assert shlex.join(command) in str(caught.value)
    assert op_types(suture.load(command[2])) == ["MatMul", "Tanh", "MatMul", "Add"]
    repeated = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert repeated.returncode == 1
    assert "out of ideas" in repeated.stderr


def test_a_subclass_has_a_text_form_with_typed_options(proto):
    @dataclass
    class ScaleWeight(passes.Pass):
        weight: str
        factor: float = 1.0

        def apply(self, model):
            tensor = model.initializers[self.weight]
            tensor.values = tensor.values * np.float32(self.factor)

    pipeline = passes.Pipeline("scale-weight{weight=w1 factor=2}")
    assert pipeline.passes == (ScaleWeight("w1", 2.0),)
    np.testing.assert_array_equal(pipeline.run(proto).initializers["w1"].values, 2 * normal(32, 32))
