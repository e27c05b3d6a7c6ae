from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import suture
from suture import passes
from suture.graph.normalize.rewrites import registry as rewrites
from suture.lowering import Program, Target
from suture.lowering import registry as lowerings
from suture.passes.gradients import registry as gradients
from suture.runtime.compile.compiler import Compiler
from suture.runtime.devices import choose_device
from suture.runtime.dispatch.call import Call
from suture.runtime.dispatch.executor import Executor
from tests.support import normal, parse, run_onnxruntime

X, W, COTANGENT = normal(5, 4), normal(4, 3), normal(5, 3)
IMPORTS = ', "com.example": 1, "com.microsoft": 1'


@pytest.fixture(autouse=True)
def _rules_end_with_the_test():
    with mock.patch.dict(lowerings.RULES), mock.patch.dict(gradients.RULES):
        yield
    rewrites.KEPT.clear()


def model_with(op):
    return parse(f"g (float[N,4] x) => (float[N,3] y) {{ h = MatMul(x, w) y = {op}(h) }}", imports=IMPORTS, w=W)


def gradient_of(model):
    differentiated = passes.Pipeline([passes.Simplify(), passes.Gradient(wrt="w")]).run(model)
    return suture.compile(differentiated)({"x": X, "y_grad": COTANGENT})


def cube(x, *, scale=1.0):
    return scale * x**3


def test_an_op_runs_once_it_has_a_lowering_and_has_a_gradient_once_it_has_a_rule():
    model = model_with("com.example.Cube<scale=2.0>")
    with pytest.raises(suture.SutureError, match=r"com\.example\.Cube"):
        suture.compile(model)
    suture.lowers("com.example.Cube")(cube)
    np.testing.assert_allclose(suture.compile(model)({"x": X})["y"], 2 * (X @ W) ** 3, rtol=1e-4)
    with pytest.raises(suture.SutureError, match=r"com\.example\.Cube"):
        gradient_of(model)

    @suture.gradient("com.example.Cube")
    def _(b, dy, y, x, *, scale=1.0):
        return [lambda: b.Mul(dy, b.Mul(b.Mul(x, x), 3 * scale))]

    np.testing.assert_allclose(gradient_of(model)["w_grad"], X.T @ (COTANGENT * 6 * (X @ W) ** 2), rtol=1e-4)


def test_a_lowering_alone_is_trainable_if_it_says_so():
    suture.lowers("com.example.Cube", differentiable=True)(cube)
    model = model_with("com.example.Cube<scale=0.1>")
    np.testing.assert_allclose(gradient_of(model)["w_grad"], X.T @ (COTANGENT * 0.3 * (X @ W) ** 2), rtol=1e-4)
    trainer = suture.Trainer(model, loss="cross_entropy", optimizer=optax.sgd(0.01))
    losses = [float(trainer.step({"x": X}, np.array([0, 1, 2, 0, 1]))) for _ in range(5)]
    assert losses == sorted(set(losses), reverse=True)


def test_a_lowering_takes_the_place_of_a_rewrite():
    suture.lowers("com.microsoft.FastGelu")(lambda x: jnp.sign(x))
    np.testing.assert_array_equal(suture.compile(model_with("com.microsoft.FastGelu"))({"x": X})["y"], np.sign(X @ W))


def test_a_gradient_takes_the_place_of_a_rewrites_and_leaves_its_values():
    suture.gradient("com.microsoft.FastGelu")(lambda b, dy, y, x: [lambda: dy])
    model = model_with("com.microsoft.FastGelu")
    results = gradient_of(model)
    np.testing.assert_allclose(results["y"], run_onnxruntime(model, {"x": X})["y"], atol=1e-5)
    np.testing.assert_allclose(results["w_grad"], X.T @ COTANGENT, atol=1e-5)


@pytest.mark.parametrize("name", ["lowers", "gradient"])
def test_a_decorator_with_no_op_says_what_it_needs(name):
    with pytest.raises(suture.SutureError, match="expected the names of ops"):
        getattr(suture, name)(cube)


def run_on(platform, model):
    """Traces for `platform`, and runs the result on the CPU."""
    executor = Executor(Compiler(choose_device("cpu"), Target(platform)))
    return executor.run(Call(Program(suture.load(model)), {"x": X}), executor.hold({}), changing={"w": W})["y"]


def test_the_newest_case_that_applies_is_used_and_else_the_general_rule():
    suture.lowers("com.example.Cube")(cube)
    suture.lowers("com.example.Cube", platform="gpu")(lambda x, *, scale: x + scale)
    suture.lowers("com.example.Cube", when=lambda x, *, scale: scale > x.shape[1])(lambda x, *, scale: x - scale)
    small, large = model_with("com.example.Cube<scale=2.0>"), model_with("com.example.Cube<scale=4.0>")
    np.testing.assert_allclose(run_on("cpu", small), 2 * (X @ W) ** 3, rtol=1e-4)
    np.testing.assert_allclose(run_on("gpu", small), X @ W + 2, atol=1e-5)
    for platform in ("cpu", "gpu"):
        np.testing.assert_allclose(run_on(platform, large), X @ W - 4, atol=1e-5)


def test_a_general_rule_takes_the_place_of_the_cases_too():
    suture.lowers("Conv")(lambda x, w: x)
    model = parse("g (float[1,2,3,3] x) => (float[1,2,3,3] y) { y = Conv(x, w) }", w=normal(2, 2, 1, 1))
    x = normal(1, 2, 3, 3)
    np.testing.assert_array_equal(suture.compile(model, device="cpu", pipeline="")({"x": x})["y"], x)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("com.example.Cube", {"platform": "gpu"}, "no general rule"),
        ("Relu", {"platform": "cuda"}, "cpu, gpu.*'cuda'"),
        ("Relu", {"when": True}, "must be a function"),
        ("Relu", {"platform": "cpu", "known": ["x"]}, "shares the general rule's known"),
    ],
)
def test_a_case_that_could_never_work_is_refused(kind, options, message):
    with pytest.raises(suture.SutureError, match=message):
        suture.lowers(kind, **options)(cube)


def test_a_target_has_the_capabilities_of_the_card_that_is_compiled_for(h100):
    assert Target.of(h100.device, "float32").compute_capability == 9
    assert not Target.of(choose_device("cpu"), "float32").has_cudnn_attention
