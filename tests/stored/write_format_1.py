"""Records runs of release 0.1.0: a checkpoint and a file of parameters after two steps, and how each run went on.

Run this file with that release installed.
"""

from pathlib import Path

import numpy as np
import onnx
import optax

import suture

FOLDER = Path(__file__).parent


def normalized():
    """Fixed at batch 1, with Dropout, a norm that has no scale, a weight in a node, a scalar and a mel filter bank."""
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 17], producer_name: "maker">
        net (float[1, 3, 4] x) => (float[1, 9] logits)
        <float[3] mean = {0, 0, 0}, float[3] var = {1, 1, 1}, float[3] gain = {1, 1, 1}, float[3] shift = {0, 0, 0},
         float ratio = {0.25}, float gate = {0.5}, float tiny = {0.1},
         float[4, 2] bank = {1, 0, 0.5, 0, 0, 0.5, 0, 1}> {
            ones = Constant<value = float[3] {1, 1, 1}>()
            zeros = Constant<value = float[3] {0, 0, 0}>()
            inner = Constant<value = float[2, 2] {0.3, -1.2, 0.7, 0.4}>()
            a = BatchNormalization(x, ones, zeros, mean, var)
            power = Mul(a, a)
            bands = MatMul(power, bank)
            floor = Add(bands, tiny)
            b = Log(floor)
            c = BatchNormalization(b, gain, shift, mean, var)
            d = MatMul(c, inner)
            e = Dropout(d, ratio)
            f = Mul(e, gate)
            g = Flatten(f)
            logits = MatMul(g, last)
        }"""
    )
    last = np.random.default_rng(0).standard_normal((6, 9), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(last, "last"))
    return model


def start(name):
    """A new trainer for the run of this name, and its batch."""
    recorded = np.load(FOLDER / "pytorch.npz")
    model, inputs = FOLDER / f"{name.partition('-')[0]}.onnx", {"ids": recorded["ids"]}
    if name == "normalized":
        model, inputs = normalized(), {"x": np.random.default_rng(1).standard_normal((3, 3, 4), np.float32)}
    options = {"lora": suture.passes.LoRA(["first", "head"], rank=1)} if name.endswith("lora") else {}
    options |= {"device": "cpu"} if name == "normalized" else {}  # a GPU draws other masks for its Dropout
    return suture.Trainer(model, optimizer=optax.sgd(0.01, 0.9), seed=3, **options), (inputs, recorded["labels"])


RUNS = ["dynamo", "torchscript", "torchscript-lora", "normalized"]

if __name__ == "__main__":
    (folder := FOLDER / "format_1").mkdir(exist_ok=True)
    results = {}
    for name in RUNS:
        trainer, batch = start(name)
        for _ in range(2):
            trainer.step(*batch)
        trainer.save_checkpoint(folder / f"{name}.checkpoint.safetensors", extra={"position": 2})
        trainer.save_parameters(folder / f"{name}.parameters.safetensors")
        results[f"{name}/saved"] = trainer.predict(batch[0])["logits"]
        results[f"{name}/losses"] = [trainer.step(*batch) for _ in range(2)]
        results[f"{name}/logits"] = trainer.predict(batch[0])["logits"]
    np.savez_compressed(folder / "results.npz", **results)
