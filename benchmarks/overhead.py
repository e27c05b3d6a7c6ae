"""The fixed cost of a call: a two-layer model too small to take any time, beside bare `jax.jit` and onnxruntime."""

import os
import timeit

import jax
import numpy as np
import onnx

import suture

MODEL = """<ir_version: 10, opset_import: ["": 21]>
g (float[batch, 8] x) => (float[batch, 8] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }"""
CALLS, REPEATS = 500, 20


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    x, w, v = np.random.default_rng(0).standard_normal((3, 8, 8), np.float32)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend([onnx.numpy_helper.from_array(w, "w"), onnx.numpy_helper.from_array(v, "v")])
    session, peer = suture.compile(model), onnxruntime.InferenceSession(model.SerializeToString())
    bare = jax.jit(lambda weights, feed: {"y": jax.nn.relu(feed["x"] @ weights[0]) @ weights[1]})
    weights, on_host, on_device = jax.device_put([w, v]), {"x": x}, jax.device_put({"x": x})
    rows = {
        "NumPy in, JAX out": (
            lambda: session(on_host)["y"].block_until_ready(),
            lambda: bare(weights, on_host)["y"].block_until_ready(),
        ),
        "JAX in, JAX out": (
            lambda: session(on_device)["y"].block_until_ready(),
            lambda: bare(weights, on_device)["y"].block_until_ready(),
        ),
        "NumPy in, NumPy out": (
            lambda: session.run(None, on_host),
            lambda: np.array(bare(weights, on_host)["y"]),
            lambda: peer.run(None, on_host),
        ),
    }
    print(f"{'microseconds a call':22} {'Suture':>8} {'jax.jit':>8} {'ratio':>6} {'onnxruntime':>12}")
    for name, calls in rows.items():
        ours, jitted, *other = (min(timeit.repeat(c, number=CALLS, repeat=REPEATS)) / CALLS * 1e6 for c in calls)
        print(f"{name:22} {ours:8.1f} {jitted:8.1f} {ours / jitted:6.2f}", *(f"{time:12.1f}" for time in other))


if __name__ == "__main__":
    main()
