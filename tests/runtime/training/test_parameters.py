import warnings

import jax
import numpy as np
import onnx
import optax
import pytest

import suture
from suture.graph.parameters.module_paths import weight_path
from suture.graph.parameters.selection import parameters, select
from suture.runtime.weights.overrides import with_initializers
from tests.runtime.training.models import assert_close, batch, classifier
from tests.support import normal, parse, run_onnxruntime

f32 = np.float32


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_weights_that_are_also_inputs_are_parameters(tmp_path):
    model = parse(
        """net (float[n, 20] x, float[10, 20] A, float[10] B, float[1, 10] C, float[1] D) => (float[n, 1] y) {
            h = Gemm<transB = 1>(x, A, B)
            r = Relu(h)
            y = Gemm<transB = 1>(r, C, D)
        }""",
        opset=9,
        ir_version=3,
        A=normal(10, 20),
        B=normal(10),
        C=normal(1, 10),
        D=normal(1),
    )
    onnx.helper.set_model_props(model, {"licence": "none"})
    trainer = suture.Trainer(model, "mse", optax.sgd(0.01))
    before, inputs = trainer.parameters, {"x": normal(6, 20)}
    trainer.step(inputs, normal(6))
    assert list(before) == ["A", "B", "C", "D"]
    assert all((trainer.parameters[name] != before[name]).any() for name in before)

    trainer.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    assert_close(run_onnxruntime(tuned, inputs), trainer.predict(inputs))
    for each in (model, tuned):
        each.graph.ClearField("initializer")
    assert tuned == model


def test_constants_of_the_architecture_are_not_parameters():
    causal = np.tril(np.ones((1, 1, 4, 4), f32))
    learned = {"kernel": normal(3, 3, 1, 1), "gain": np.ones(3, f32), "shift": np.zeros(3, f32)}
    learned |= {"positions": np.zeros((1, 3, 4, 4), f32), "layer_scale": np.ones((3, 1, 1), f32)}
    learned |= {"last": normal(4, 1), "lone": normal(1)}
    model = parse(
        """net (float[n, 3, 2, 2] x, float[n, 1] steps) => (float[n, 3, 4, 1] y, float[n, 2] sin, float[n, 2] cos) {
            centred = Sub(x, c0)
            standard = Div(centred, c1)
            large = Resize(standard, , c2)
            conv = Conv(large, kernel)
            norm = BatchNormalization(conv, gain, shift, c3, c4)
            a = Mul(norm, c5)
            b = Add(a, c6)
            c = Mul(b, c7)
            window = Identity(c8)
            d = Add(c, window)
            e = Add(d, positions)
            f = Mul(e, layer_scale)
            g = MatMul(f, last)
            y = Add(g, lone)
            angles = MatMul(steps, c9)
            sin = Sin(angles)
            cos = Cos(angles)
        }""",
        **learned,
        c0=normal(1, 3, 1, 1),
        c1=normal(3, 1, 1),
        c2=f32([1, 1, 2, 2]),
        c3=normal(3),
        c4=np.ones(3, f32),
        c5=f32(0.5),
        c6=f32([1e-3]),
        c7=causal,
        c8=(1 - causal) * np.finfo(f32).min,
        c9=f32([[1, 0.01]]),
    )
    model = suture.load(model)
    assert names(parameters(model)) == list(learned)
    assert names(select(model, ["c5", "ga*"])) == ["c5", "gain"]


def renamed(style):
    model = classifier()
    model.producer_name = "pytorch"
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "onnx::MatMul_7"
    for node, module in zip(model.graph.node, ["blocks.0.up", "blocks.0.up", "blocks.0", "blocks.0", "head"]):
        if style == "torchscript":
            node.name = "/" + module.replace("blocks.0", "blocks/blocks.0").replace(".up", "/up") + "/" + node.op_type
        else:
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, "linear"]))
    return model


@pytest.mark.parametrize("style", ["torchscript", "dynamo"])
def test_renamed_weights_are_chosen_by_module_path(style):
    model = suture.load(renamed(style))
    assert weight_path(model.initializers["onnx::MatMul_7"]) == "blocks.0.up.weight"
    assert names(select(model, "blocks.*.weight")) == ["onnx::MatMul_7"]
    assert names(select(model, "up")) == ["onnx::MatMul_7", "b1"]
    assert list(suture.Trainer(model, frozen=["blocks.*", "*.bias"]).parameters) == ["w2"]
    with pytest.raises(suture.SutureError, match=r"Did you mean 'blocks\.0\.up\.weight'"):
        select(model, "block.0.up.weight")


@pytest.mark.parametrize("style", ["torchscript", "dynamo"])
def test_weights_that_an_exporter_merged_train_apart(style):
    model = parse(
        """net (float[n, 4] x) => (float[n, 4] y) {
            [Identity_0] "two.bias" = Identity("one.bias")
            h = Gemm(x, tied, "one.bias")
            y = Gemm(h, tied, "two.bias")
        }""",
        **{"tied": normal(4, 4), "one.bias": np.zeros(4, f32)},
    )
    model.producer_name = "pytorch"
    if style == "dynamo":
        del model.graph.node[0]
        for node, module in zip(model.graph.node, ["one", "two"]):
            node.input[2] = "one.bias"
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, "linear"]))

    def loss(p, inputs, labels):
        return ((((inputs["x"] @ p["tied"] + p["one.bias"]) @ p["tied"] + p["two.bias"]) - labels) ** 2).mean()

    trainer = suture.Trainer(model, "mse")
    example = batch()[0], normal(8, 4)
    assert list(trainer.parameters) == ["tied", "one.bias", "two.bias"]
    assert_close(trainer.compute_gradients(*example), jax.grad(loss)(trainer.parameters, *example), 1e-4)


def test_a_folded_output_layer_is_tied_unless_it_is_named():
    model = parse(
        """lm (int64[n] ids) => (float[n, 5] logits) {
            e = Gather(table, ids)
            h = MatMul(e, mix)
            logits = MatMul(h, out)
        }""",
        table=normal(5, 5),
        mix=normal(5, 5, seed=1),
        out=normal(5, 5).T,
    )
    example = {"ids": np.arange(4)}, np.arange(4)
    apart = suture.Trainer(model, trainable=["*", "out"]).compute_gradients(*example)
    for tied in (model, suture.passes.Pipeline("tie").run(model)):
        found = suture.Trainer(tied).compute_gradients(*example)
        assert_close(found, {"table": apart["table"] + apart["out"].T, "mix": apart["mix"]})


@pytest.mark.parametrize("is_merged", [True, False])
def test_a_layer_that_is_called_twice_is_one_parameter(is_merged):
    first, second = '"onnx::MatMul_5"', '"onnx::MatMul_6"'
    inputs = "" if is_merged else f", float[4, 4] {first}, float[4, 4] {second}"
    model = parse(
        f"""net (float[n, 4] x{inputs}) => (float[n, 4] y) {{
            {f"[Identity_0] {second} = Identity({first})" * is_merged}
            ["/fc/MatMul"] h = MatMul(x, {first})
            ["/fc_1/MatMul"] y = MatMul(h, {second})
        }}""",
        **{name.strip('"'): normal(4, 4) for name in (first, second)[: 2 - is_merged]},
    )
    x, trainer = normal(3, 4), suture.Trainer(model, "mse")
    expected = jax.grad(lambda w: ((x @ w @ w - x) ** 2).mean())(normal(4, 4))
    assert_close(trainer.compute_gradients({"x": x}, x), {"onnx::MatMul_5": expected}, 1e-4)
    swapped = with_initializers(suture.load(model), {"onnx::MatMul_5": 2 * np.eye(4, dtype=f32)})
    assert_close(run_onnxruntime(swapped, {"x": x}), {"y": 4 * x})


def test_weights_in_nodes_and_in_branches_train_and_are_saved(tmp_path):
    model = parse(
        """net (float[n, 2] x, bool wide) => (float[n, 2] y) {
            last = Constant<value = float[2, 2] {0.3, -1.2, 0.7, 2.1}>()
            h = If(wide) <
                then_branch = one () => (float[n, 2] a) {
                    w = Constant<value = float[2, 2] {1, 2, 3, 4}>()
                    a = MatMul(x, w)
                },
                else_branch = other () => (float[n, 2] b) <float[2, 2] w = {0.5, 0, 1, -1}> { b = MatMul(x, w) }
            >
            y = MatMul(h, last)
        }"""
    )
    trainer, x = suture.Trainer(model, "mse", optax.sgd(0.1)), normal(3, 2)
    before, feed = trainer.parameters, {"x": x, "wide": np.array(False)}
    inner = next(name for name, value in before.items() if value[0, 0] == 0.5)
    expected = jax.grad(lambda p: ((x @ p[inner] @ p["last"] - x) ** 2).mean())(before)
    trainer.step(feed, x)
    assert len(before) == 3
    assert_close(trainer.parameters, {name: before[name] - 0.1 * expected[name] for name in before})
    trainer.save_parameters(saved := tmp_path / "tuned.safetensors")
    for wide in (False, True):
        feed["wide"] = np.array(wide)
        assert_close(suture.compile(model, initializers=saved)(feed), run_onnxruntime(trainer.to_model(), feed))


def test_what_the_export_left_open_is_said_once_until_the_user_decides():
    model = parse(
        'net (float[n, 2, 3] x) => (float[n, 2, 3] y) { h = Conv(x, "onnx::Conv_9") y = Add(h, offset) }',
        **{"onnx::Conv_9": normal(2, 2, 1), "offset": normal(2, 3)},
    )
    with pytest.warns(
        suture.TrainingWarning, match=r"(?s)'onnx::Conv_9'.*folded into it.*'offset'.*or a buffer"
    ) as told:
        assert list(suture.Trainer(model, "mse").parameters) == ["onnx::Conv_9", "offset"]
    assert len(told) == 1
    with warnings.catch_warnings(action="error"):
        suture.Trainer(model, "mse", trainable="onnx::Conv_9", frozen="offset")


def test_gradient_and_to_jax_see_a_learned_attention_scale_and_merged_weights():
    model = parse(
        """net (float[n, 2, 4, 4] x) => (float[n, 2, 4, 4] y) {
            [Identity_0] "two.bias" = Identity("one.bias")
            q = Add(x, "one.bias")
            k = Transpose<perm = [0, 1, 3, 2]>(x)
            scores = MatMul(q, k)
            scaled = Mul(scores, logit_scale)
            p = Softmax(scaled)
            mixed = MatMul(p, x)
            y = Add(mixed, "two.bias")
        }""",
        **{"one.bias": np.zeros(4, f32), "logit_scale": f32(0.5)},
    )
    model.producer_name, x = "pytorch", normal(3, 2, 4, 4)

    def total(p):
        return (jax.nn.softmax((x + p["one.bias"]) @ x.swapaxes(2, 3) * p["logit_scale"]) @ x + p["two.bias"]).sum()

    apply, values = suture.to_jax(model)
    expected = jax.jit(jax.grad(total))(values)
    assert_close(jax.jit(jax.grad(lambda p: apply(p, {"x": x})["y"].sum()))(values), expected, 1e-4)
    found = suture.compile(model, pipeline="simplify,gradient")({"x": x, "y_grad": np.ones_like(x)})
    assert_close({name.removesuffix("_grad"): found[name] for name in found if name != "y"}, expected, 1e-4)
