"""ONNX's own node cases cover each op's attribute forms. Their gradients must equal `jax.vjp` of the lowering."""

import functools
import re
import warnings

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import suture
from suture.graph.schemas import draws
from suture.passes.gradients import support
from tests.passes.gradients.checking import differentiate
from tests.support import normal, run_onnxruntime

pytestmark = pytest.mark.slow


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases() if len(case.model.graph.node) == 1]


def floats(infos):
    return [info.name for info in infos if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]


def with_constant_settings(case):
    """The model, with every input that is not differentiated as an initializer, and the feed for the rest."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    values = dict(zip((info.name for info in model.graph.input), case.data_sets[0][0]))
    if not all(isinstance(value, np.ndarray | np.generic) for value in values.values()):
        return None, {}
    every = suture.passes.Gradient(floats(model.graph.output), floats(model.graph.input))
    wrt = set(every.wrt) - set(every.unreached(suture.load(model)))
    for info in [info for info in model.graph.input if info.name not in wrt]:
        model.graph.input.remove(info)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values.pop(info.name)), info.name))
    # The cases are full of ties and zeros, where conventions differ.
    return model, {
        name: np.asarray(value + 0.01 * normal(*value.shape, seed=len(name))) for name, value in values.items()
    }


def can_run(model, feed):
    try:
        return run_onnxruntime(model, feed)
    except Exception:  # onnxruntime's errors have no common base
        return None


def are_close(first, second):
    return first.shape == second.shape and np.allclose(first, second, 1e-3, 1e-3)


def check(case):
    of = floats(case.model.graph.output)
    if not of or not floats(case.model.graph.input) or any(map(draws, suture.load(case.model).graph.nodes)):
        return
    model, feed = with_constant_settings(case)
    if not feed:
        return
    apply, params = suture.to_jax(model)

    @jax.jit
    def oracle(feed):
        outputs, pull_back = jax.vjp(lambda feed: {name: apply(params, feed)[name] for name in of}, feed)
        seeds = {name: normal(*y.shape) if y.ndim else np.ones((), "f4") for name, y in outputs.items()}
        seeds = {name: jax.numpy.where(jax.numpy.isfinite(outputs[name]), dy, 0) for name, dy in seeds.items()}
        return outputs, seeds, pull_back(seeds)[0]

    outputs, seeds, expected = jax.tree.map(np.asarray, oracle(feed))
    graph = differentiate(model, of, list(feed))
    forward = can_run(model, feed)
    agrees = forward and all(are_close(forward[name], outputs[name]) for name in of)
    is_portable = agrees and not any(node.op == "Vjp" for node in graph.graph.nodes)
    feed |= {f"{name}_grad": seed for name, seed in seeds.items() if seed.ndim}
    found = run_onnxruntime(graph, feed) if is_portable else suture.compile(graph)(feed)
    for name, gradient in expected.items():
        finite = np.isfinite(gradient)
        scale = np.abs(gradient[finite]).max(initial=1)
        np.testing.assert_allclose(np.asarray(found[f"{name}_grad"])[finite], gradient[finite], 2e-3, 2e-4 * scale)


# Their shapes depend on data, so `jax.vjp` cannot be the oracle. They have rows in `cases.py`.
CUT = {"Range", "Unique"}
OPS = sorted(
    {s.name for s in onnx.defs.get_all_schemas() if not s.domain and support(s.name) in ("portable", "generic")}
)


@pytest.mark.parametrize("op", [op for op in OPS if op not in CUT])
def test_node_cases(op):
    failures = []
    for case in node_cases():
        if case.model.graph.node[0].op_type == op:
            try:
                check(case)
            except Exception as error:
                failures.append(f"{case.name}: " + re.sub(r"\s+", " ", str(error))[:300])
    assert not failures, "\n".join(failures)
