"""Small transformers in the styles of different exporters."""

import numpy as np

from tests.support import normal, parse

_NUMBERS = {"zero": 0, "one": 1, "first": [0], "second": [1], "third": [2], "last": [-1], "heads": [0, 0, 2, -1]}
_WEIGHTS = {"table": normal(11, 16), "places": normal(300, 16), "out": normal(16, 11)} | {
    name: normal(16, 16, seed=seed) / 4 for seed, name in enumerate(("wq", "wk", "wv"))
}
_HEADER = """g (int64[B,S] ids, int64[B,T] mask, float[B,2,P,8] past_k, float[B,2,P,8] past_v)
    => (float[B,S,11] logits, float[B,2,T,8] k, float[B,2,T,8] v)"""
_PROJECTIONS = """
    words = Gather(table, ids)
    ps = Shape(past_k)  p = Gather(ps, two)  ms = Shape(mask)  t = Gather(ms, one)
    at = Range(p, t, one)  place = Gather(places, at)  x = Add(words, place)
    q0 = MatMul(x, wq)  k0 = MatMul(x, wk)  v0 = MatMul(x, wv)"""
_ATTENTION = {
    "standard": """
        q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
        k1 = Reshape(k0, heads)  k2 = Transpose<perm=[0,2,1,3]>(k1)  k = Concat<axis=2>(past_k, k2)
        v1 = Reshape(v0, heads)  v2 = Transpose<perm=[0,2,1,3]>(v1)  v = Concat<axis=2>(past_v, v2)
        kt = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(q, kt)
        keys = Range(zero, t, one)  queries = Unsqueeze(at, second)  causal = LessOrEqual(keys, queries)
        m0 = Cast<to=9>(mask)  m1 = Unsqueeze(m0, second)  m2 = Unsqueeze(m1, second)  seen = And(causal, m2)
        masked = Where(seen, scores, low)  weights = Softmax(masked)  y0 = MatMul(weights, v)
        y1 = Transpose<perm=[0,2,1,3]>(y0)  xs = Shape(x)  y = Reshape(y1, xs)""",
    "grouped": """
        n = ReduceSum<keepdims=0>(mask, second)  n1 = Sub(n, one)  ends = Cast<to=6>(n1)  total = Cast<to=6>(t)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
            q0, k0, v0, past_k, past_v, ends, total)""",
    "multi-head": """
        m = Cast<to=6>(mask)
        y, k, v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q0, k0, v0, , m, , past_k, past_v)""",
}
STYLES = list(_ATTENTION)


def decoder(style):
    text = f"{_HEADER} {{ {_PROJECTIONS} {_ATTENTION[style]} z = Add(x, y) logits = MatMul(z, out) }}"
    return parse(text, imports=', "com.microsoft": 1', two=2, low=np.float32(-1e30), **_NUMBERS, **_WEIGHTS)


def classifier():
    """Attention over a masked sequence, a flattened dense layer, and a mean over the whole length."""
    text = """g (int64[B,S] ids, int64[B,S] mask) => (float[B,11] logits) {
        words = Gather(table, ids)  s = Shape<start=1>(ids)  place = Slice(places, first, s, first)
        x = Add(words, place)  q = MatMul(x, wq)  k = MatMul(x, wk)  kt = Transpose<perm=[0,2,1]>(k)
        scores = MatMul(q, kt)  m0 = Cast<to=9>(mask)  m = Unsqueeze(m0, second)  masked = Where(m, scores, low)
        weights = Softmax(masked)  y = MatMul(weights, x)
        flat = Flatten<axis=2>(y)  dense = Gemm(flat, wv)  xs = Shape(x)  z = Reshape(dense, xs)
        squares = Mul(z, z)  sums = ReduceSum(squares, last)  norms = Sqrt(sums)  unit = Div(z, norms)
        pooled = ReduceMean<keepdims=0>(unit, second)  logits = MatMul(pooled, out) }"""
    return parse(text, low=np.float32(-1e30), first=[0], second=[1], last=[-1], **_WEIGHTS)
