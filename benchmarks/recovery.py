"""How much of what quantization lost one `suture train --teacher` wins back, measured in onnxruntime on held-out data.

python -m benchmarks.recovery minilm --mrpc MRPC
python -m benchmarks.recovery classifier --mrpc MRPC --float minilm-mrpc.onnx
python -m benchmarks.recovery resnet
python -m benchmarks.recovery decoder --mrpc MRPC --float fp32/model.onnx --quantized int4/model.onnx

Further options go to `suture train`.
"""

import argparse
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tokenizers import Tokenizer

from . import exported
from .export_cache import cached
from .exported import Feed
from .quantizing import in_qdq

MINILM = "Xenova/all-MiniLM-L6-v2"
SIDE, WINDOW = 128, 64


@dataclass
class Case:
    """`measure` gives figures by name for a file."""

    original: Path
    quantized: Path
    data: Feed
    measure: Callable[[Path], dict[str, float]]


def run(path: Path, feed: Feed, rows: int = 16) -> np.ndarray:
    session = onnxruntime.InferenceSession(path)
    name, count = session.get_outputs()[0].name, len(next(iter(feed.values())))
    parts = ({key: value[start : start + rows] for key, value in feed.items()} for start in range(0, count, rows))
    return np.concatenate([session.run([name], part)[0] for part in parts])


def pairs(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text("utf-8-sig").splitlines()[1:]]


def tokenized(texts: list[Any], length: int) -> Feed:
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.enable_padding(length=None)
    tokenizer.enable_truncation(length)
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}


def in_blocks(original: Path, result: Path, **options: Any) -> Path:
    quantizer = MatMulNBitsQuantizer(onnx.load(original), block_size=32, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, result)
    return result


def minilm(options: argparse.Namespace, folder: Path) -> Case:
    train, dev = (tokenized([row[3] for row in pairs(options.mrpc / f"{name}.tsv")], 64) for name in ("train", "dev"))
    original, is_token = exported.minilm(), dev["attention_mask"] > 0
    expected = run(original, dev)[is_token]
    quantized = in_blocks(original, folder / "int4.onnx", is_symmetric=True)
    return Case(original, quantized, train, lambda path: {"squared error": _error(run(path, dev)[is_token], expected)})


def classifier(options: argparse.Namespace, folder: Path) -> Case:
    rows = [pairs(options.mrpc / f"{name}.tsv") for name in ("train", "dev")]
    train, dev = (tokenized([(row[3], row[4]) for row in each], 128) for each in rows)
    labels = np.array([int(row[0]) for row in rows[1]])
    quantized = in_blocks(options.float, folder / "int2.onnx", bits=2, is_symmetric=True)
    return Case(options.float, quantized, train, lambda path: {"accuracy": np.mean(run(path, dev).argmax(1) == labels)})


def crops(count: int, is_held_out: bool = False) -> Feed:
    """Of scikit-learn's two photographs. The held-out ones are from the right third of each, and the others are not."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, rng, found = [Image.fromarray(each) for each in load_sample_images().images], np.random.default_rng(0), []
    for index in range(count):
        photo, size = photos[index % 2], rng.integers(100, 210)
        first, last = (photo.width * 2 // 3, photo.width) if is_held_out else (0, photo.width * 2 // 3)
        left, top = rng.integers(first, last - size), rng.integers(0, photo.height - size)
        found.append(np.asarray(photo.resize((SIDE, SIDE), box=(left, top, left + size, top + size))))
    pixels = (np.array(found) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"x": pixels.transpose(0, 3, 1, 2).astype(np.float32)}


def resnet18() -> Path:
    def write(path: Path) -> None:
        import timm
        import torch

        module, axes = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), {"x": {0: "batch"}}
        names = {"input_names": ["x"], "output_names": ["logits"], "dynamic_axes": axes}
        torch.onnx.export(module, (torch.zeros(1, 3, SIDE, SIDE),), path, dynamo=False, **names)

    return cached(f"resnet18-{SIDE}", write)


def resnet(options: argparse.Namespace, folder: Path) -> Case:
    original, held_out = resnet18(), crops(128, is_held_out=True)
    expected = run(original, held_out)

    def measure(path: Path) -> dict[str, float]:
        found = run(path, held_out)
        return {"squared error": _error(found, expected), "same class": np.mean(found.argmax(1) == expected.argmax(1))}

    # Seven bits, with which onnxruntime's sums do not saturate on any CPU.
    return Case(original, in_qdq(original, folder / "qdq.onnx", crops(32), reduce_range=True), crops(800), measure)


def decoder(options: argparse.Namespace, folder: Path) -> Case:
    """Two builds by onnxruntime-genai, with the tokenizer beside them."""
    tokenizer = Tokenizer.from_file(str(options.float.with_name("tokenizer.json")))

    def windows(name: str, count: int) -> np.ndarray:
        ids = tokenizer.encode("\n".join(row[3] for row in pairs(options.mrpc / f"{name}.tsv"))).ids
        return np.reshape(ids[: count * WINDOW], (count, WINDOW))

    def measure(path: Path) -> dict[str, float]:
        session, losses = onnxruntime.InferenceSession(path), []
        pasts = [each for each in session.get_inputs() if each.name.startswith("past")]
        empty = {each.name: np.zeros((1, each.shape[1], 0, 64), np.float32) for each in pasts}
        for ids in windows("dev", 32):
            feed = {"input_ids": ids[None], "attention_mask": np.ones((1, WINDOW), np.int64), **empty}
            logits = session.run(["logits"], feed)[0][0, :-1]
            logits -= logits.max(1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(WINDOW - 1), ids[1:]])
        return {"perplexity": float(np.exp(np.mean(losses)))}

    ids = windows("train", 1280)
    return Case(options.float, options.quantized, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, measure)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.mean((found - expected) ** 2))


def main() -> None:
    cases = {each.__name__: each for each in (minilm, classifier, resnet, decoder)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--mrpc", type=Path, help="The folder with MRPC's train.tsv and dev.tsv")
    parser.add_argument("--float", type=Path)
    parser.add_argument("--quantized", type=Path)
    options, others = parser.parse_known_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        case = cases[options.case](options, folder := Path(name))
        np.savez(data := folder / "inputs.npz", **case.data)
        figures = {"float": case.measure(case.original), "quantized": case.measure(case.quantized)}
        print(figures, file=sys.stderr)
        command = ["train", case.quantized, "--teacher", case.original, "--data", data, "-o", folder / "recovered.onnx"]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "suture", *command, *others], check=True, stdout=sys.stderr)
        seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        figures["recovered"] = case.measure(folder / "recovered.onnx")
    print(f"| {options.case} | float | quantized | recovered | won back |\n| --- | --- | --- | --- | --- |")
    for measure in figures["float"]:
        best, before, after = (each[measure] for each in figures.values())
        share = f"{(after - before) / (best - before):.0%}" if best != before else ""
        print(f"| {measure} | {best:.4g} | {before:.4g} | {after:.4g} | {share} |")
    print(f"\nThe command took {seconds:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU time.")


if __name__ == "__main__":
    main()
