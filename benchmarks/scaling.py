"""Times each public function and command on a tiny model, on RoBERTa-base, and on graphs of 5,000 and 50,000 nodes."""

import argparse
import gc
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import suture
from suture import passes

Feed = dict[str, np.ndarray]
MAX_WEIGHTS = 1000
PIPELINES = (
    *("simplify", "gradient", "gradient,recompute", "share-initializers", "layout-external-data", "assign-streams"),
    *("lora", "lora,merge-lora", "mixed-precision", "fuse-attention", "loss", "training-mode", "tie,untie", "expose"),
)


def chain(nodes: int, path: Path) -> tuple[Path, Feed]:
    """Residual blocks of five nodes, with a weight of their own each until there are as many as in a large model."""
    rng, graph, weights, x = np.random.default_rng(0), [], [], "x"
    for n in range(nodes // 5):
        if n < MAX_WEIGHTS:
            weights.append(numpy_helper.from_array(rng.normal(0, 0.01, (8, 8)).astype("f"), f"w{n}"))
        steps = [
            ("MatMul", [x, f"w{n % MAX_WEIGHTS}"]),
            ("Tanh", [f"t{n}.0"]),
            ("Mul", [f"t{n}.1", x]),
            ("Add", [f"t{n}.2", x]),
        ]
        graph += [helper.make_node(op, inputs, [f"t{n}.{k}"]) for k, (op, inputs) in enumerate(steps)]
        graph.append(helper.make_node("Relu", [f"t{n}.3"], [x := f"x{n}"]))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 8])] for name in ("x", x)]
    body = helper.make_graph(graph, "chain", *ends, weights)
    suture.save(helper.make_model(body, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path, {"x": rng.standard_normal((2, 8), np.float32)}


def roberta() -> tuple[Path, Feed]:
    from .models import ARCHITECTURES, export

    return export("roberta", "dynamo", pretrained=False), ARCHITECTURES["roberta"].inputs(
        np.random.default_rng(0), 2, 32
    )


def jobs(path: Path, feed: Feed, folder: Path, compiles: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    def command(*arguments: Any) -> Callable[[], Any]:
        line = [sys.executable, "-m", "suture", *map(str, arguments)]
        return lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL)

    yield "load", lambda: suture.load(path)
    model = suture.load(path)
    yield "save", lambda: suture.save(model, folder / "saved.onnx")
    yield "to_proto", model.to_proto
    yield "save_together", lambda: suture.save_together({folder / "a.onnx": model, folder / "b.onnx": model})
    for text in PIPELINES:
        yield text, lambda text=text: passes.Pipeline(text).run(model)
    yield "simplify, with a dump", lambda: passes.Pipeline("simplify").run(model, folder / "dump")
    yield "to_jax", lambda: suture.to_jax(model)
    yield "backend.prepare", lambda: suture.backend.prepare(model)
    yield "suture inspect", command("inspect", path)
    yield "suture opt", command("opt", path, "-o", folder / "saved.onnx")

    made: dict[str, Any] = {}
    yield "compile", lambda: made.update(session=suture.compile(model))
    session = made.pop("session")
    name, weight = next((name, value) for name, value in session.initializers.items() if value.ndim == 2)
    yield "update_initializers", lambda: session.update_initializers({name: weight * 2})
    yield "weight_memory", suture.weight_memory
    yield "Trainer", lambda: made.update(trainer=suture.Trainer(model))
    trainer, labels = made.pop("trainer"), np.arange(2)
    yield "save_checkpoint", lambda: trainer.save_checkpoint(folder / "checkpoint")
    yield "load_checkpoint", lambda: trainer.load_checkpoint(folder / "checkpoint")
    yield "save_parameters", lambda: trainer.save_parameters(folder / "saved.safetensors")
    yield "export", lambda: trainer.export(folder / "saved.onnx")
    yield "export_step", lambda: trainer.export_step(folder / "saved.onnx")
    if not compiles:
        return

    yield from (("first call", lambda: session(feed)), ("second call", lambda: session(feed)))
    yield from (("first step", lambda: trainer.step(feed, labels)), ("second step", lambda: trainer.step(feed, labels)))
    yield "fit, one more step", lambda: suture.fit(trainer, suture.Dataset(feed, labels), epochs=3, progress=False)
    yield "evaluate", lambda: trainer.evaluate(feed, labels)
    yield "predict", lambda: trainer.predict(feed)
    yield "compute_gradients", lambda: trainer.compute_gradients(feed, labels)
    yield "debug.tensors", lambda: suture.debug.tensors(model, feed)
    yield "debug.first_nan", lambda: suture.debug.first_nan(model, feed)
    yield "debug.first_difference", lambda: suture.debug.first_difference(model, feed)
    np.savez(inputs := folder / "inputs.npz", **feed)
    np.savez(data := folder / "data.npz", **feed, labels=labels)
    for each in ("run", "debug"):
        yield f"suture {each}", command(each, path, "--inputs", inputs)
    yield "suture bench", command("bench", path, "--inputs", inputs, "--seconds", 0)
    yield "suture train", command("train", path, "--data", data, "-o", folder / "saved.onnx", "--no-progress")
    if importlib.util.find_spec("jax_plugins"):
        yield "compile_for", lambda: suture.compile_for(model, "h100", {k: v.shape for k, v in feed.items()})
        yield (
            "suture compile",
            command("compile", path, *(f"--shape={k}={len(v)}x{v.shape[1]}" for k, v in feed.items())),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["10", "roberta", "5000", "50000"], help="roberta, or a node count"
    )
    parser.add_argument("--no-xla", action="store_true", help="leave out what waits for XLA to compile")
    parser.add_argument("--only", default="", help="a regular expression for the rows to time")
    arguments = parser.parse_args()
    os.environ["SUTURE_CACHE"] = "off"
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "model.onnx")
            path, feed = roberta() if name == "roberta" else chain(int(name), target)
            for title, job in jobs(path, feed, Path(folder), not arguments.no_xla):
                if not re.search(arguments.only, title) and title not in ("compile", "Trainer"):
                    continue
                gc.collect()  # or this row would pay for the garbage of earlier ones
                started = time.perf_counter()
                job()
                print(f"{name:>8} {title:24} {time.perf_counter() - started:8.3f} s", flush=True)


if __name__ == "__main__":
    main()
