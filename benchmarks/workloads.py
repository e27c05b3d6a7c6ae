"""The rows of the main benchmark, and their batches."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batch = tuple[dict[str, np.ndarray], np.ndarray]
IGNORED = -100
LORA_TARGETS, LORA_RANK = ("q_proj", "v_proj"), 8
PYTORCH = ("torch-eager", "torch-compile")


@dataclass(frozen=True)
class Workload:
    """One row. `goal` is the wanted ratio of the fastest peer's time to Suture's.

    A row with `epochs` is a whole job, timed from loading the model to the end of its last step.
    """

    title: str
    model: str
    trains: bool
    draw: Callable[[np.random.Generator, int], Batch]
    batch: int
    goal: float
    peers: tuple[str, ...] = PYTORCH
    peer_trims_padding: bool = False
    steps: int = 8
    new_tokens: int = 0
    precision: str = "float32"
    epochs: int = 0

    def batches(self, pairs: Path | None = None) -> Iterator[Batch]:
        """The same endless stream of fresh batches in every process."""
        if pairs and self.draw is sentence_pairs:
            yield from _tokenized_pairs(pairs, self.batch)
        rng = np.random.default_rng(0)
        while True:
            yield self.draw(rng, self.batch)


def _text(rng: np.random.Generator, lengths: np.ndarray, width: int) -> dict[str, np.ndarray]:
    mask = (np.arange(width) < lengths[:, None]).astype(np.int64)
    return {"input_ids": np.where(mask, rng.integers(5, 30_000, mask.shape), 1), "attention_mask": mask}


def sentence_pairs(rng: np.random.Generator, batch: int) -> Batch:
    """Lengths as MRPC's pairs have them under RoBERTa's tokenizer."""
    return _text(rng, rng.normal(53, 14, batch).clip(20, 103), 128), rng.integers(0, 2, batch)


def _tokenized_pairs(path: Path, batch: int) -> Iterator[Batch]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("FacebookAI/roberta-base")
    tokenizer.enable_padding(pad_id=1, length=128)
    with open(path, encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    for start in range(0, len(rows) - batch + 1, batch):
        chosen = rows[start : start + batch]
        encoded = tokenizer.encode_batch([(row[3], row[4]) for row in chosen])
        ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
        yield {"input_ids": ids, "attention_mask": mask}, np.array([int(row[0]) for row in chosen])


def _full(width: int) -> Callable[[np.random.Generator, int], Batch]:
    return lambda rng, batch: (_text(rng, np.full(batch, width), width), rng.integers(0, 2, batch))


def _instructions(rng: np.random.Generator, batch: int) -> Batch:
    """Sequences of 32 to 128 tokens, whose first half is a prompt. Each label is the next token."""
    lengths = rng.integers(32, 129, batch)
    inputs, positions = _text(rng, lengths, 128), np.arange(128)
    is_answer = (positions >= lengths[:, None] // 2) & (positions < lengths[:, None] - 1)
    return inputs, np.where(is_answer, np.roll(inputs["input_ids"], -1, 1), IGNORED)


def _next_tokens(rng: np.random.Generator, batch: int) -> Batch:
    """Full sequences of 512 tokens, whose second half is labelled."""
    inputs, positions = _text(rng, np.full(batch, 512), 512), np.arange(512)
    return inputs, np.where((positions >= 256) & (positions < 511), np.roll(inputs["input_ids"], -1, 1), IGNORED)


def _images(rng: np.random.Generator, batch: int) -> Batch:
    return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}, rng.integers(0, 1000, batch)


def trimmed(batch: Batch) -> Batch:
    """The batch padded only to its longest sequence."""
    inputs, labels = batch
    width = inputs["attention_mask"].sum(1).max()
    cut = {name: np.ascontiguousarray(value[:, :width]) for name, value in inputs.items()}
    return cut, np.ascontiguousarray(labels[:, :width]) if labels.ndim == 2 else labels


_RUNTIME = ("onnxruntime",)
WORKLOADS = {
    "roberta-step": Workload("RoBERTa-base step, 8 pairs padded to 128", "roberta", True, sentence_pairs, 8, 2.0),
    "roberta-step-trimmed": Workload(
        "the same, the peer padding to the longest", "roberta", True, sentence_pairs, 8, 1.3, peer_trims_padding=True
    ),
    "roberta-step-full": Workload(
        "RoBERTa-base step, 8 x 128, no padding", "roberta", True, _full(128), 8, 1.1, steps=5
    ),
    "minilm-step-full": Workload("MiniLM step, 8 x 128, no padding", "minilm", True, _full(128), 8, 1.1, steps=16),
    "smollm2-lora": Workload(
        "SmolLM2 LoRA step, 4 ragged sequences", "smollm2", True, _instructions, 4, 1.5, peer_trims_padding=True
    ),
    "resnet50-step": Workload("ResNet-50 step, 4 images", "resnet50", True, _images, 4, 1.0),
    "roberta-run": Workload(
        "RoBERTa-base inference, 8 pairs padded to 128",
        "roberta",
        False,
        sentence_pairs,
        8,
        2.0,
        _RUNTIME + PYTORCH,
        steps=16,
    ),
    "minilm-run": Workload("MiniLM inference, 1 x 16", "minilm", False, _full(16), 1, 1.0, _RUNTIME, steps=500),
    "resnet50-run": Workload("ResNet-50 inference, 4 images", "resnet50", False, _images, 4, 1.0, _RUNTIME, steps=30),
    "smollm2-decode": Workload(
        "SmolLM2, a prompt of 24 tokens and 64 more",
        "smollm2-cache",
        False,
        _full(24),
        1,
        1.0,
        _RUNTIME,
        steps=4,
        new_tokens=64,
    ),
}

MRPC_PAIRS = 3668
_COMPILED = ("torch-compile", "torch-graph")


def _on_gpu(title: str, model: str, trains: bool, draw: Any, batch: int, goal: float, **others: Any) -> Workload:
    others = {"peers": _COMPILED, "precision": "bfloat16", "steps": 48} | others
    return Workload(title, model, trains, draw, batch, goal, **others)


_EAGER_TOO = {"peers": ("torch-eager", *_COMPILED), "peer_trims_padding": True}
GPU_WORKLOADS = {
    "step-8": _on_gpu("RoBERTa step, 8 pairs padded to 128", "roberta", True, sentence_pairs, 8, 2.0, **_EAGER_TOO),
    "step-8-float32": _on_gpu("the same in float32", "roberta", True, sentence_pairs, 8, 2.0, precision="float32"),
    "step-64": _on_gpu("RoBERTa step, 64 pairs padded to 128", "roberta", True, sentence_pairs, 64, 2.0),
    "step-64-dropout": _on_gpu("the same with dropout", "roberta-dropout", True, sentence_pairs, 64, 2.0),
    "step-full": _on_gpu("RoBERTa step, 32 x 512, no padding", "roberta", True, _full(512), 32, 1.1, steps=16),
    "lora": _on_gpu("SmolLM2 LoRA step, 8 x 512, no padding", "smollm2", True, _next_tokens, 8, 1.1, steps=24),
    "resnet": _on_gpu("ResNet-50 step, 64 images", "resnet50", True, _images, 64, 1.1, steps=24),
    "run-64": _on_gpu("RoBERTa inference, 64 pairs padded to 128", "roberta", False, sentence_pairs, 64, 2.0),
    "run-1": _on_gpu("RoBERTa inference, 1 x 128", "roberta", False, _full(128), 1, 1.0, steps=200),
    "decode": _on_gpu(
        "SmolLM2, each of 64 tokens",
        "smollm2-cache",
        False,
        _full(24),
        1,
        1.0,
        peers=_COMPILED[:1],
        steps=1,
        new_tokens=64,
    ),
    "mrpc": _on_gpu(
        "three epochs of 3,668 pairs at batch 8, with dropout",
        *("roberta-dropout", True, sentence_pairs, 8, 2.0),
        peers=("torch-eager",),
        peer_trims_padding=True,
        epochs=3,
    ),
}
