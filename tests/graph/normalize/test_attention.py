import numpy as np
import pytest

import suture
from suture.graph import Builder
from suture.graph.attention import ATTENTION, Operands
from tests.graph.normalize.cases import assert_matches, codes, one_node
from tests.passes.rows.support import GPU_FOR_LONG, Packed
from tests.support import assert_same_outputs, normal, run_onnxruntime

X, WEIGHTS, BIAS = normal(2, 5, 8), normal(8, 24) / 3, normal(24)
MASK = np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]], np.int32)
LONG_MASK = np.concatenate([np.ones((2, 3), np.int32), MASK], 1)
Q, K, V = normal(2, 5, 8), normal(2, 7, 8, seed=1), normal(2, 7, 12)


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("rest", "outputs", "attrs"),
    [
        ([], 1, {}),
        ([MASK], 1, {"scale": 0.2, "mask_filter_value": -3.0}),
        ([ints(5, 2)], 1, {}),
        ([ints(5, 4, 2, 1)], 1, {}),
        ([(normal(2, 5, 5) > -0.5).astype(np.int32)], 1, {}),
        ([None, None, normal(1, 2, 5, 5)], 1, {"unidirectional": 1}),
        ([LONG_MASK, normal(2, 2, 2, 3, 4)], 2, {"unidirectional": 1}),
        ([MASK], 1, {"unidirectional": 1}),
        ([MASK], 1, {"qkv_hidden_sizes": [6, 6, 12]}),
    ],
)
def test_attention(rest, outputs, attrs):
    assert_matches(*one_node("Attention", [X, WEIGHTS, BIAS, *rest], outputs, num_heads=2, **attrs))


def test_quantized_attention():
    scales = [np.float32(0.01), np.float32(0.004)]
    inputs = [codes(2, 5, 8), codes(8, 24), BIAS, *scales, MASK, np.uint8(120), np.uint8(131)]
    assert_matches(*one_node("QAttention", inputs, num_heads=2))


@pytest.mark.parametrize(
    ("inputs", "outputs", "attrs"),
    [
        ([Q, K, V], 1, {}),
        ([Q, K, V], 1, {"unidirectional": 1}),
        ([Q, -Q, Q * 2, None, MASK], 1, {"unidirectional": 1}),
        ([Q, normal(2, 2, 7, 4), normal(2, 2, 7, 4, seed=1), BIAS], 1, {}),
        ([Q, K, V, normal(28), ints(7, 3)], 1, {"scale": 0.3}),
        ([Q, K, V, None, None, normal(2, 1, 5, 7)], 1, {}),
        ([Q, normal(2, 2, 7, 4), normal(2, 2, 7, 4, seed=1)], 1, {}),
        (
            [Q, -Q, Q * 2, BIAS, LONG_MASK, None, normal(2, 2, 3, 4), normal(2, 2, 3, 4, seed=1)],
            3,
            {"unidirectional": 1},
        ),
        ([Q, -Q, Q * 2, None, None, None, normal(2, 2, 0, 4), normal(2, 2, 0, 4)], 3, {"unidirectional": 1}),
    ],
)
def test_multi_head_attention(inputs, outputs, attrs):
    assert_matches(*one_node("MultiHeadAttention", inputs, outputs, num_heads=2, **attrs))


def test_packed_inputs_equal_separate_ones():
    packed = normal(2, 5, 2, 3, 4)
    q, k, v = (packed[:, :, :, part].reshape(2, 5, 8) for part in range(3))
    expected = run_onnxruntime(*one_node("MultiHeadAttention", [q, k, v], num_heads=2))
    assert_matches(*one_node("MultiHeadAttention", [packed], num_heads=2), expected)
    assert_matches(*one_node("MultiHeadAttention", [q, packed[:, :, :, 1:]], num_heads=2), expected)


def grouped(count, past, ends, total, packed=False, shared=False, extra=(), **attrs):
    batch = len(ends)
    parts = [normal(batch, count, heads * 16, seed=k) for k, heads in enumerate((4, 2, 2))]
    parts = [parts[0], parts[1][:, :0], parts[2][:, :0]] if shared else parts
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    cache = [None if past is None else normal(batch, 2, past, 16, seed=k) for k in range(2)]
    angles = [f(normal(32, 8)) if attrs.get("do_rotary") else None for f in (np.cos, np.sin)]
    inputs = [*parts, *cache, ints(*ends) - 1, np.int32(total), *angles, *extra]
    return one_node("GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **attrs)


@pytest.mark.parametrize(
    "case",
    [
        grouped(5, None, [5, 5], 5),
        grouped(5, 0, [5, 3], 5, do_rotary=1),
        grouped(1, 6, [7, 4], 7, do_rotary=1, rotary_interleaved=1, packed=True),
        grouped(3, 4, [7], 7, do_rotary=1, local_window_size=3, softcap=2.0, scale=0.4),
        grouped(1, 12, [7, 4], 7, smooth_softmax=1),
        grouped(1, 6, [7, 7], 7, do_rotary=1, extra=[np.array([[9], [2]]), normal(2, 1, 1, 7), normal(4)]),
        grouped(3, 0, [3, 3], 3, do_rotary=1, extra=[np.array([[4, 9, 2], [0, 0, 1]])]),
        grouped(3, 0, [3, 2], 3, causal=0),
        grouped(3, 4, [7], 7, local_window_size=0, softcap=-2.0),
        grouped(3, 4, [7], 7, softcap=-2.0),
        grouped(1, 4, [4], 4, shared=True),
        grouped(4, 4, [4], 4, shared=True, do_rotary=1),
    ],
    ids=[
        "no cache",
        "padded prompt",
        "ragged step",
        "window",
        "fixed buffer",
        "positions, bias and sink",
        "prompt positions",
        "not causal",
        "empty window",
        "negative cap",
        "shared cache, step",
        "shared cache, prompt",
    ],
)
@pytest.mark.slow
def test_group_query_attention(case):
    assert_matches(*case)


@pytest.mark.parametrize(
    ("count", "room", "ends", "has_bias"),
    [(3, 8, [3, 3], False), (11, 4, [11, 11], False), (1, 6, [7, 3, 15], True), (5, 6, [14], True), (1, 4, [9], False)],
    ids=["short prompt", "prompt past the room", "ragged step", "chunk", "no slack"],
)
@pytest.mark.slow
def test_windowed_cache(count, room, ends, has_bias):
    extra = [None, normal(1, 4, count, max(ends))] if has_bias else []
    model, feed = grouped(
        count, room, ends, max(ends), do_rotary=1, extra=extra, local_window_size=4, sliding_window_cache=1
    )
    expected, found = run_onnxruntime(model, feed), suture.compile(model)(feed)
    for row, end in enumerate(ends):  # what lies past a row's tokens is not specified
        stride = room - 3
        resident = end - stride * -(-max(end - room, 0) // stride)
        for name, part in {
            "out0": np.s_[row, :end],
            **dict.fromkeys(("out1", "out2"), np.s_[row, :, :resident]),
        }.items():
            assert found[name].shape == expected[name].shape
            np.testing.assert_allclose(found[name][part], expected[name][part], atol=2e-5)


@pytest.mark.parametrize(("count", "past"), [(7, 0), (1, 3)])
def test_windowed_cache_with_less_room_than_the_window_grows(count, past):
    case = count, past, [count + past], count + past
    model, feed = grouped(*case, local_window_size=4, sliding_window_cache=1)
    assert_same_outputs(suture.compile(model)(feed), run_onnxruntime(*grouped(*case, local_window_size=4)), atol=2e-5)


@pytest.mark.parametrize("op", ["MultiHeadAttention", "GroupQueryAttention"])
def test_float16_scores_do_not_overflow_before_their_scale(op):
    q, k, v = (
        x.astype(np.float16) for x in (normal(1, 3, 64) + 34, normal(1, 3, 64, seed=1) / 100 + 34, normal(1, 3, 64))
    )
    rest = [None, None, ints(2), np.int32(3)] if op == "GroupQueryAttention" else []
    groups = {"kv_num_heads": 1} if rest else {}
    model, feed = one_node(op, [q, k, v, *rest], 3 if rest else 1, num_heads=1, **groups)
    assert_matches(model, feed, atol=1e-2)


@pytest.mark.parametrize(
    ("case", "form", "groups"),
    [
        (grouped(6, None, [6, 3], 6, do_rotary=1), {"causal": 1}, 2),
        (grouped(6, None, [6, 6], 6, local_window_size=3), {"causal": 1, "window": 3}, 2),
        (one_node("MultiHeadAttention", [Q, K, V, None, ints(7, 3)], num_heads=2, mask_filter_value=-1e30), {}, 2),
    ],
)
def test_fused_ops_reach_the_attention_op_with_their_structure(case, form, groups):
    model, feed = suture.load(case[0]), dict(case[1])
    q = model.graph.nodes[0].inputs[0]
    b = Builder(model)
    projected = b.MatMul(q, np.eye(feed[q.name].shape[-1], dtype=np.float32))
    if "in6" in feed:  # the total length, which a real graph takes from a shape
        model.graph.inputs.remove(model.graph.nodes[0].inputs[6])
        model.graph.nodes[0].inputs[6] = b.constant(feed.pop("in6"))
    model.graph.nodes[0].inputs[0] = projected
    model.graph.nodes[:0] = b.nodes
    packed = Packed(model, feed, GPU_FOR_LONG)
    sizes = packed.planner.need(feed).sizes
    (node,) = (node for node in packed.graph(sizes).graph.nodes if node.kind == ATTENTION)
    x = Operands(*node.operands)
    assert x.mask is None and x.k.dims[1] == groups and form.items() <= node.attrs.items()
    assert_same_outputs(packed.run(feed), run_onnxruntime(*case), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "positions", "width", "attrs"),
    [
        (normal(2, 3, 16), np.array([[0, 4, 2], [7, 1, 1]]), 4, {}),
        (normal(2, 3, 16), np.array([2]), 2, {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": 1}),
        (normal(2, 2, 3, 8), np.array([5]), 4, {}),
    ],
)
def test_rotary_embedding(x, positions, width, attrs):
    angles = normal(9, width)
    assert_matches(*one_node("RotaryEmbedding", [x, positions, np.cos(angles), np.sin(angles)], **attrs))


@pytest.mark.parametrize(
    ("x", "attrs"),
    [
        (normal(2, 3, 24), {"mrope_section": [1, 3, 2], "num_heads": 2}),
        (normal(2, 3, 32), {"mrope_section": [3, 2, 1], "mrope_layout": 1, "num_heads": 2, "rotary_embedding_dim": 12}),
    ],
)
def test_multimodal_rotary_embedding(x, attrs):
    angles, positions = normal(9, 6), np.random.default_rng(0).integers(0, 9, (3, 2, 3))
    assert_matches(*one_node("MRotaryEmbedding", [x, positions, np.cos(angles), np.sin(angles)], **attrs))


@pytest.mark.parametrize(
    ("case", "form"),
    [
        (one_node("Attention", [X, WEIGHTS, BIAS], num_heads=2, past_present_share_buffer=1), "share_buffer"),
        (one_node("Attention", [X, WEIGHTS, BIAS, MASK[None, None]], num_heads=2), "a mask of rank 4"),
        (one_node("MultiHeadAttention", [Q, K, V], 4, num_heads=2), "output 3"),
        (one_node("MultiHeadAttention", [Q, K, V, *[None] * 5, ints(1)], num_heads=2), "9 inputs"),
        (grouped(5, 0, [5], 5, k_quant_type="PER_TENSOR"), "a quantized cache"),
        (grouped(5, 0, [5], 5, from_the_future=1), "from_the_future"),
    ],
)
def test_other_forms_are_refused_by_name(case, form):
    with pytest.raises(suture.SutureError, match=f"node 'fused' is not supported with .*{form}"):
        suture.compile(case[0])
