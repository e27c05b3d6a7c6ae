"""The Gradient and Recompute passes: `python -m benchmarks.gradients [steps|building|memory|recompute]...`."""

import functools
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import onnx

import suture
from suture import passes
from suture.graph import Builder
from suture.lowering import Program, Target
from suture.lowering.tracing.context import Trace, tracing
from suture.runtime.compile.compiler import Compiler
from suture.runtime.devices import choose_device

Feed = Mapping[str, np.ndarray]

SIZES = {"minilm": (8, 128), "roberta": (4, 128), "distilgpt2": (4, 128), "resnet50": (4, 224)}


def mean_square(model: suture.Model) -> None:
    """A pass that leaves one output, `loss`."""
    b = Builder(model)
    logits = model.graph.outputs[0]
    loss = b.ReduceMean(b.Mul(logits, logits), keepdims=0)
    loss.name, loss.shape = "loss", ()
    model.graph.nodes += b.nodes
    model.graph.outputs = [loss]


def compiled(model: suture.Model, feed: Feed) -> tuple[Any, Callable[[], list[np.ndarray]]]:
    """The executable for `model` as it is, and a function that loads the weights to call it with."""
    program = Program(model)

    def run(weights: list[Any], feed: Feed) -> dict[str, Any]:
        with tracing(Trace(Target())):
            return program.outputs(program.evaluate(weights, feed))

    types = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in program.weights]
    executable = Compiler(choose_device("cpu"), Target()).compile(run, (types, feed))
    return executable, lambda: [tensor.values for tensor in program.weights]


def activation_bytes(model: suture.Model, feed: Feed) -> int:
    return compiled(model, feed)[0].memory_analysis().temp_size_in_bytes


def best_seconds(*calls: Callable[[], Any], repeats: int) -> list[float]:
    """The calls take turns, so that a change in the machine's load falls on all of them."""
    times = np.empty((repeats, len(calls)))
    for turn, k in np.ndindex(times.shape):
        started = time.perf_counter()
        jax.block_until_ready(calls[k]())
        times[turn, k] = time.perf_counter() - started
    return times.min(0).tolist()


def _with_loss(name: str, batch: int, size: int) -> tuple[suture.Model, Feed]:
    from .models import ARCHITECTURES, export

    model = passes.Pipeline([passes.Simplify(), mean_square]).run(export(name, "dynamo", pretrained=True))
    return model, ARCHITECTURES[name].inputs(np.random.default_rng(0), batch, size)


def _step(model: suture.Model, feed: Feed, *more: passes.Pass) -> Callable[[], Any]:
    executable, weights = compiled(passes.Pipeline([passes.Gradient(), *more]).run(model), feed)
    return functools.partial(executable, jax.device_put(weights()), feed)


def _against_jax(name: str) -> list[float]:
    model, feed = _with_loss(name, *SIZES[name])
    apply, params = suture.to_jax(model)
    peer = jax.jit(jax.value_and_grad(lambda params, feed: apply(params, feed)["loss"]))
    return best_seconds(_step(model, feed), lambda: peer(params, feed), repeats=5)


def steps() -> None:
    print("| model | batch | gradient graph, ms | jax.grad of to_jax, ms |\n| --- | --- | --- | --- |")
    for name, (batch, size) in SIZES.items():
        ours, theirs = _against_jax(name)
        print(f"| {name} | {batch} x {size} | {ours * 1000:.0f} | {theirs * 1000:.0f} |", flush=True)


def _chain(length: int) -> suture.Model:
    nodes = "".join(f"m{k} = Mul(h{k}, w) h{k + 1} = Tanh(m{k})\n" for k in range(length // 2))
    header = '<ir_version: 10, opset_import: ["": 21]>'
    signature = f"g (float[N,2] h0) => (float[N,2] h{length // 2}) <float[2] w = {{1, 2}}>"
    return suture.load(onnx.parser.parse_model(f"{header} {signature} {{ {nodes} }}"))


def building() -> None:
    from .models import EXPORTERS, export

    models = {f"roberta, {how}": suture.load(export("roberta", how, pretrained=True)) for how in EXPORTERS}
    models |= {f"chain of {length:,}": _chain(length) for length in (5_000, 50_000)}
    print("| model | nodes | seconds | microseconds a node |\n| --- | --- | --- | --- |")
    for name, model in models.items():
        (seconds,) = best_seconds(functools.partial(passes.Pipeline("gradient").run, model), repeats=2)
        count = len(model.graph.nodes)
        print(f"| {name} | {count:,} | {seconds:.2f} | {seconds / count * 1e6:.0f} |", flush=True)


def memory() -> None:
    model, feed = _with_loss("roberta", 8, 512)
    for text in "gradient", "gradient,recompute":
        size = activation_bytes(passes.Pipeline(text).run(model), feed)
        print(f"roberta at 8 x 512, {text}: {size / 1e6:,.0f} MB of temporaries", flush=True)


def recompute() -> None:
    model, feed = _with_loss("roberta", 8, 512)
    plain, again = best_seconds(_step(model, feed), _step(model, feed, passes.Recompute()), repeats=2)
    print(f"roberta at 8 x 512: {plain:.1f} s, and {again:.1f} s with recompute ({again / plain:.2f}x)")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, building, memory, recompute)}
    with jax.enable_x64(True):
        for name in sys.argv[1:] or parts:
            parts[name]()
