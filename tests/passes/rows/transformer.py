"""A small transformer in the forms that exporters write."""

import numpy as np

from tests.support import normal, parse

WIDTH, VOCABULARY = 8, 11
LOWEST = float(np.finfo(np.float32).min)

MASKS = {
    "additive": "inverse = Sub(one, allowed)\n bias = Mul(inverse, low)",
    "selected": "keep = Cast<to = 9>(allowed)\n bias = Where(keep, zero, low)",
    "filled": "keep = Cast<to = 9>(allowed)",
}
HEADS = {
    "first": "picked = Gather<axis = 1>(h2, first)\n y = MatMul(picked, out)",
    "last": """count = ReduceSum<keepdims = 1>(mask, axis1)
        index = Sub(count, axis1)
        wide = Unsqueeze(index, axis2)
        spread = Expand(wide, row)
        picked = GatherElements<axis = 1>(h2, spread)
        y = MatMul(picked, out)""",
    "mean": "column = Unsqueeze(real, axis2)\n kept = Mul(h2, column)\n y = ReduceSum<keepdims = 0>(kept, axis1)",
    "attended": """score = MatMul(h2, probe)
        column = Unsqueeze(real, axis2)
        gap = Sub(one, column)
        offset = Mul(gap, floor)
        shifted = Add(score, offset)
        share = Softmax<axis = 1>(shifted)
        kept = Mul(h2, share)
        y = ReduceSum<keepdims = 0>(kept, axis1)""",
    "unmasked mean": "y = ReduceMean<keepdims = 0>(h2, axis1)",
    "tokens": "y = MatMul(h2, out)",
}


def transformer(head, masking="additive", low=LOWEST, causal=False, fused_qkv=False):
    text = f"""g (int64[batch, length] ids, int64[batch, length] mask) => (float[] y) {{
        one = Constant<value_float = 1.0>()
        floor = Constant<value_float = -1e30>()
        h0 = Gather(embedding, ids)
        real = Cast<to = 1>(mask)
        keys = Unsqueeze(real, axes12)
        queries = Transpose<perm = [0, 1, 3, 2]>(keys)
        any = Max(queries, one)
        square = Mul(keys, any)
        allowed = {"Trilu<upper = 0>(square)" if causal else "Identity(keys)"}
        {MASKS[masking]}
        {_layer(0, masking, fused_qkv)}
        {_layer(1, masking, fused_qkv)}
        {HEADS[head]}
    }}"""
    shapes = {"embedding": (VOCABULARY, WIDTH), "out": (WIDTH, VOCABULARY), "probe": (WIDTH, 1)}
    for n in range(2):
        shapes |= {f"w{part}{n}": (WIDTH, WIDTH) for part in "qkvo"} | {f"wqkv{n}": (WIDTH, 3 * WIDTH)}
        shapes |= {f"gain{n}": (WIDTH,), f"offset{n}": (WIDTH,)}
    weights = {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    constants = {"low": np.float32(low), "zero": np.float32(0), "scale": np.float32(2), "first": 0}
    constants |= {"axis1": [1], "axis2": [2], "axes12": [1, 2], "row": [1, 1, WIDTH]}
    constants |= {"heads": [0, 0, 2, WIDTH // 2], "joined": [0, 0, WIDTH]}
    used = set(text.replace(",", " ").replace(")", " ").replace("(", " ").split())
    return parse(text, **{name: value for name, value in (weights | constants).items() if name in used})


def _layer(n, masking, fused_qkv):
    separate = "\n".join(f"{part}{n} = MatMul(h{n}, w{part}{n})" for part in "qkv")
    fused = f"qkv{n} = MatMul(h{n}, wqkv{n})\n q{n}, k{n}, v{n} = Split<axis = 2, num_outputs = 3>(qkv{n})"
    return f"""{fused if fused_qkv else separate}
        qh{n} = Reshape(q{n}, heads)
        kh{n} = Reshape(k{n}, heads)
        vh{n} = Reshape(v{n}, heads)
        qt{n} = Transpose<perm = [0, 2, 1, 3]>(qh{n})
        kt{n} = Transpose<perm = [0, 2, 3, 1]>(kh{n})
        vt{n} = Transpose<perm = [0, 2, 1, 3]>(vh{n})
        raw{n} = MatMul(qt{n}, kt{n})
        scores{n} = Div(raw{n}, scale)
        masked{n} = {f"Where(keep, scores{n}, low)" if masking == "filled" else f"Add(scores{n}, bias)"}
        soft{n} = Softmax(masked{n})
        broken{n} = IsNaN(soft{n})
        p{n} = Where(broken{n}, zero, soft{n})
        mixed{n} = MatMul(p{n}, vt{n})
        back{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
        context{n} = Reshape(back{n}, joined)
        o{n} = MatMul(context{n}, wo{n})
        active{n} = Gelu(o{n})
        sum{n} = Add(active{n}, h{n})
        h{n + 1} = LayerNormalization(sum{n}, gain{n}, offset{n})"""
