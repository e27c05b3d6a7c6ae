"""A small transformer in the forms that exporters write."""

import numpy as np

from tests.support import normal, parse

WIDTH, VOCABULARY, LENGTH = 8, 11, 16
LOWEST = float(np.finfo(np.float32).min)

MASKS = {
    "additive": "inverse = Sub(one, allowed)\n bias = Mul(inverse, low)",
    "selected": "keep = Cast<to = 9>(allowed)\n bias = Where(keep, zero, low)",
    "filled": "keep = Cast<to = 9>(allowed)",
}
HEADS = {
    "first": "picked = Gather<axis = 1>(last, first)\n y = MatMul(picked, out)",
    "last": """count = ReduceSum<keepdims = 1>(mask, axis1)
        index = Sub(count, axis1)
        wide = Unsqueeze(index, axis2)
        spread = Expand(wide, row)
        picked = GatherElements<axis = 1>(last, spread)
        y = MatMul(picked, out)""",
    "mean": "column = Unsqueeze(real, axis2)\n kept = Mul(last, column)\n y = ReduceSum<keepdims = 0>(kept, axis1)",
    "attended": """score = MatMul(last, probe)
        column = Unsqueeze(real, axis2)
        gap = Sub(one, column)
        offset = Mul(gap, floor)
        shifted = Add(score, offset)
        share = Softmax<axis = 1>(shifted)
        kept = Mul(last, share)
        y = ReduceSum<keepdims = 0>(kept, axis1)""",
    "unmasked mean": "y = ReduceMean<keepdims = 0>(last, axis1)",
    "tokens": "y = MatMul(last, out)",
}
# Further forms of a layer. Those with tables hold for LENGTH tokens only.
LAYERS = ("plain", "op", "rotary groups", "position bias", "relative")


def transformer(
    head, masking="additive", low=LOWEST, causal=False, fused_qkv=False, layer="plain", layers=2, window=16
):
    everyone = "square" if layer == "op" else "keys"  # onnxruntime's Attention wants a row for each query
    text = f"""g (int64[batch, length] ids, int64[batch, length] mask) => (float[] y) {{
        one = Constant<value_float = 1.0>()
        floor = Constant<value_float = -1e30>()
        h0 = Gather(embedding, ids)
        real = Cast<to = 1>(mask)
        keys = Unsqueeze(real, axes12)
        queries = Transpose<perm = [0, 1, 3, 2]>(keys)
        any = Max(queries, one)
        square = Mul(keys, any)
        earlier = Trilu<upper = 0>(square)
        allowed = {"Trilu<upper = 1>(earlier, reach)" if causal else f"Identity({everyone})"}
        {MASKS[masking]}
        {" ".join(_layer(n, masking, fused_qkv, layer) for n in range(layers))}
        last = Identity(h{layers})
        {HEADS[head]}
    }}"""
    shapes = {"embedding": (VOCABULARY, WIDTH), "out": (WIDTH, VOCABULARY), "probe": (WIDTH, 1)}
    for n in range(layers):
        shapes |= {f"w{part}{n}": (WIDTH, WIDTH) for part in "qkvo"} | {f"wqkv{n}": (WIDTH, 3 * WIDTH)}
        shapes |= {f"gain{n}": (WIDTH,), f"offset{n}": (WIDTH,)}
    shapes |= {"slopes": (2, LENGTH, LENGTH), "offsets": (2, WIDTH // 2, 2 * LENGTH), "turn": (LENGTH, WIDTH // 2)}
    weights = {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    constants = {"low": np.float32(low), "zero": np.float32(0), "scale": np.float32(2), "first": 0}
    constants |= {"axis1": [1], "axis2": [2], "axes12": [1, 2], "row": [1, 1, WIDTH]}
    constants |= {"heads": [0, 0, 2, WIDTH // 2], "joined": [0, 0, WIDTH]}
    constants |= {"reach": 1 - window, "rate": np.float32(0.5), "on": True}
    constants |= {"distances": np.arange(LENGTH) - np.arange(LENGTH)[:, None] + LENGTH, "lead": [0], "two": [2]}
    constants |= {"end": [4], "axis3": [3], "pairs": [1, 1, 2, 1, 1], "all_heads": [0, 2, -1, WIDTH // 2]}
    used = set(text.replace(",", " ").replace(")", " ").replace("(", " ").split())
    return parse(
        text,
        23 if layer == "op" else 21,
        **{name: value for name, value in (weights | constants).items() if name in used},
    )


def _layer(n, masking, fused_qkv, layer):
    separate = "\n".join(f"{part}{n} = MatMul(h{n}, w{part}{n})" for part in "qkv")
    fused = f"qkv{n} = MatMul(h{n}, wqkv{n})\n q{n}, k{n}, v{n} = Split<axis = 2, num_outputs = 3>(qkv{n})"
    heads = " ".join(
        f"{part}h{n} = Reshape({part}{n}, heads) {part}t{n} = Transpose<perm = [0, 2, 1, 3]>({part}h{n})"
        for part in "qkv"
    )
    return f"""{fused if fused_qkv else separate}
        {heads}
        {_attention(n, masking, layer)}
        back{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
        context{n} = Reshape(back{n}, joined)
        o{n} = MatMul(context{n}, wo{n})
        active{n} = Gelu(o{n})
        sum{n} = Add(active{n}, h{n})
        h{n + 1} = LayerNormalization(sum{n}, gain{n}, offset{n})"""


def _attention(n, masking, layer):
    if layer == "op":
        return f"mixed{n} = Attention(qt{n}, kt{n}, vt{n}, {'keep' if masking == 'filled' else 'bias'})"
    q, k, v, before = f"qt{n}", f"kt{n}", f"vt{n}", ""
    if layer == "rotary groups":
        before = f"""k1{n} = Slice({k}, lead, axis1, axis1) v1{n} = Slice({v}, lead, axis1, axis1)
            {_rotated(q, f"qr{n}")} {_rotated(f"k1{n}", f"kr{n}")}
            {_repeated(f"kr{n}", f"ka{n}")} {_repeated(f"v1{n}", f"va{n}")}"""
        q, k, v = f"qr{n}", f"ka{n}", f"va{n}"
    terms = {
        "position bias": f"Add(scaled{n}, slopes)",
        "relative": f"Add(scaled{n}, related{n})",
    }
    relative = f"""all{n} = Shape(raw{n}) at{n} = Expand(distances, all{n})
        qo{n} = MatMul({q}, offsets) by_query{n} = GatherElements<axis = 3>(qo{n}, at{n})
        ko{n} = MatMul({k}, offsets) by_key{n} = GatherElements<axis = 3>(ko{n}, at{n})
        across{n} = Transpose<perm = [0, 1, 3, 2]>(by_key{n}) related{n} = Add(by_query{n}, across{n})"""
    return f"""{before}
        ks{n} = Transpose<perm = [0, 1, 3, 2]>({k})
        raw{n} = MatMul({q}, ks{n})
        scaled{n} = Div(raw{n}, scale)
        {relative if layer == "relative" else ""}
        scores{n} = {terms.get(layer, f"Identity(scaled{n})")}
        masked{n} = {f"Where(keep, scores{n}, low)" if masking == "filled" else f"Add(scores{n}, bias)"}
        soft{n} = Softmax(masked{n})
        broken{n} = IsNaN(soft{n})
        guarded{n} = Where(broken{n}, zero, soft{n})
        p{n} = {f"Dropout(guarded{n}, rate, on)" if layer == "dropout" else f"Identity(guarded{n})"}
        mixed{n} = MatMul(p{n}, {v})"""


def _rotated(x, y):
    return f"""{y}a = Slice({x}, lead, two, axis3) {y}b = Slice({x}, two, end, axis3) {y}c = Neg({y}b)
        {y}d = Concat<axis = 3>({y}c, {y}a) {y}e = Mul({y}d, turn) {y} = Add({x}, {y}e)"""


def _repeated(x, y):
    return f"{y}a = Unsqueeze({x}, axis2) {y}b = Expand({y}a, pairs) {y} = Reshape({y}b, all_heads)"
