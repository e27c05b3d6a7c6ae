import numpy as np
import pytest

import suture
from suture import passes
from tests.graph.normalize.cases import assert_matches, codes, one_node
from tests.support import normal, run_onnxruntime

EXPERTS, WIDTH, INNER = 5, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


def experts(tokens=(2, 7), has_bias=True, scores=None, **attrs):
    inner = INNER * (2 if attrs.get("swiglu_fusion") else 1)
    scores = normal(int(np.prod(tokens)), EXPERTS) if scores is None else scores
    biases = [normal(EXPERTS, size) if has_bias else None for size in (inner, WIDTH)]
    first, second = normal(EXPERTS, inner, WIDTH) / 4, normal(EXPERTS, WIDTH, INNER) / 8
    return [normal(*tokens, WIDTH), scores, first, biases[0], second, biases[1]], attrs


def as_node(inputs, attrs, op="MoE"):
    return one_node(op, inputs, stored=range(2, len(inputs)), **attrs)


@pytest.mark.parametrize(
    "case",
    [
        experts(k=2, normalize_routing_weights=1, **SWIGLU),
        experts((1, 1), k=3, activation_alpha=1.702, activation_beta=1.0, swiglu_limit=1.5, **SWIGLU),
        experts((9,), False, k=1, activation_type="gelu"),
        experts((13,), scores=np.tile(normal(1, EXPERTS), (13, 1)), k=2, activation_type="silu"),
    ],
    ids=["normalized", "one token, limits", "packed tokens", "all to the same experts"],
)
@pytest.mark.slow
def test_mixture_of_experts(case):
    assert_matches(*as_node(*case), atol=1e-4)


@pytest.mark.slow
def test_gate_and_up_may_be_stored_in_three_ways():
    (x, scores, first, bias, *second), attrs = experts(k=2, **SWIGLU)
    expected = run_onnxruntime(*as_node([x, scores, first, bias, *second], attrs))
    gate, up = ([each[:, half::2] for each in (first, bias)] for half in (0, 1))
    declared = [x, scores, first, bias, second[0].reshape(EXPERTS, INNER, WIDTH), second[1]]
    assert_matches(*as_node(declared, attrs), atol=1e-4)
    halves = [np.concatenate(pair, 1) for pair in zip(gate, up)]
    assert_matches(*as_node([x, scores, *halves, *second], attrs | {"swiglu_fusion": 2}), expected, atol=1e-4)
    assert_matches(*as_node([x, scores, *gate, *second, *up], {"k": 2, "activation_type": "silu"}), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "attrs"),
    [
        pytest.param(4, 32, False, {}, marks=pytest.mark.slow),
        (4, 16, True, {}),
        (8, 0, False, {"swiglu_limit": 2.0}),
        pytest.param(4, 0, True, {}, marks=pytest.mark.slow),
    ],
)
def test_quantized_experts(bits, block, has_zeros, attrs):
    (x, scores, first, first_bias, second, second_bias), _ = experts(**SWIGLU)
    layers, zeros = [], []
    for weight, bias in ((first, first_bias), (second, second_bias)):
        _, outputs, inputs = weight.shape
        table = (EXPERTS, outputs, inputs // block) if block else (EXPERTS, outputs)
        layers += [codes(EXPERTS, outputs, inputs * bits // 8), normal(*table) / 2**bits / 2, bias]
        zeros.append(codes(*table[:-1], -(-table[-1] * bits // 8), seed=1))
    inputs = [x, scores, *layers, *([None, None, None, *zeros] if has_zeros else [])]
    attrs = {**SWIGLU, **attrs, "k": 2, "expert_weight_bits": bits, "normalize_routing_weights": 1}
    attrs |= {"block_size": block} if block else {}
    assert_matches(*as_node(inputs, attrs, "QMoE"), atol=1e-4)


def test_weights_in_the_order_of_cudas_kernel_are_refused():
    layers = [codes(EXPERTS, WIDTH, INNER), normal(EXPERTS, 2 * INNER), None]
    layers += [codes(EXPERTS, INNER, WIDTH // 2), normal(EXPERTS, WIDTH)]
    with pytest.raises(suture.SutureError, match="prepacked"):
        suture.compile(as_node([normal(3, WIDTH), normal(3, EXPERTS), *layers], SWIGLU, "QMoE")[0])


@pytest.mark.slow
def test_gradients_reach_the_tokens_and_the_router():
    model, feed = as_node(*experts((5,), k=2, normalize_routing_weights=1, **SWIGLU))
    graded = passes.Pipeline([passes.Loss("mse"), passes.Gradient("loss", wrt=["in0", "in1"])]).run(model)
    found = suture.compile(graded)(feed | {"labels": np.zeros_like(feed["in0"])})
    for name, x in feed.items():
        step = normal(*x.shape, seed=3) / 1000
        ahead, behind = (np.mean(run_onnxruntime(model, feed | {name: x + d})["out0"] ** 2) for d in (step, -step))
        np.testing.assert_allclose(np.sum(found[f"{name}_grad"] * step), (ahead - behind) / 2, rtol=2e-2)


@pytest.mark.slow
def test_sparse_mixer_routes_as_transformers_does():
    import torch
    from transformers.models.phimoe.modeling_phimoe import sparsemixer

    scores = 1 + normal(40, EXPERTS) / 30
    (x, _, first, _, second, _), attrs = experts((40,), k=2, use_sparse_mixer=1, activation_type="identity")
    shares, chosen = (each.numpy() for each in sparsemixer(torch.tensor(scores), 0.01, training=False))
    expected = np.einsum("tk,tkoi,tkih,th->to", shares, second[chosen], first[chosen], x, optimize=True)
    assert_matches(*as_node([x, scores, first, None, second], attrs), {"out0": expected}, atol=1e-4)
