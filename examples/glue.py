"""Fine-tunes RoBERTa or BERT on a GLUE sentence-pair task (MRPC, QQP, RTE, QNLI or WNLI), from its TSV files.

python -m examples.export FacebookAI/roberta-base roberta
python -m examples.glue roberta MRPC/train.tsv MRPC/dev.tsv --output tuned.onnx

The defaults are those of ONNX Runtime Training's run on MRPC.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import optax

import suture
from examples.text import encode
from suture.metrics import mean_loss, predicted_classes

COLUMNS = [
    ("#1 string", "#2 string", "quality"),
    ("question1", "question2", "is_duplicate"),
    ("sentence1", "sentence2", "label"),
    ("question", "sentence", "label"),
]
CLASSES = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "entailment": 0, "not_entailment": 1}


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each line's number and fields. In GLUE's own files a quotation mark is plain text."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    rows = [(n, [field.strip() for field in line.split("\t")]) for n, line in enumerate(lines, 1) if line.strip()]
    # A spreadsheet or pandas saves them with whole fields in quotes, and the marks inside doubled.
    marked = [field for _, row in rows for field in row if '"' in field]
    is_escaped = any('""' in field for field in marked) or (marked and rows[0][1][0].startswith('"'))
    if is_escaped and all(re.fullmatch(r'"([^"]|"")*"', field) for field in marked):
        return [(n, [field[1:-1].replace('""', '"') if '"' in field else field for field in row]) for n, row in rows]
    return rows


def read_pairs(path: Path) -> tuple[list[tuple[str, str]], list[int]]:
    rows = read_rows(path)
    header = [name.lower() for name in rows[0][1]] if rows else []
    names = next((names for names in COLUMNS if set(names) <= set(header)), None)
    if names is None or len(rows) < 2:
        raise SystemExit(f"{path}: expected a tab-separated header with one of {COLUMNS}, then rows; found {header}")
    pairs, labels = [], []
    for number, row in rows[1:]:
        if len(row) != len(header):
            raise SystemExit(f"{path}, line {number}: expected {len(header)} fields, found {len(row)}")
        first, second, label = (row[header.index(name)] for name in names)
        if label.lower() not in CLASSES:
            raise SystemExit(f"{path}, line {number}: expected a label among {list(CLASSES)}, found {label!r}")
        pairs.append((first, second))
        labels.append(CLASSES[label.lower()])
    return pairs, labels


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds model.onnx and tokenizer.json")
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    for name, default in {"length": 128, "batch-size": 8, "epochs": 3, "learning-rate": 2e-5, "seed": 42}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in ("output", "checkpoint", "metrics"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--shuffle", action="store_true")
    options = parser.parse_args(arguments)

    train, dev = (
        suture.Dataset(encode(options.folder, pairs, options.length), labels)
        for pairs, labels in map(read_pairs, (options.train, options.dev))
    )
    rate = optax.linear_schedule(
        options.learning_rate, 0, suture.count_steps(len(train), options.batch_size, options.epochs)
    )
    optimizer = optax.adam(rate, eps=1e-6)
    trainer = suture.Trainer(
        options.folder / "model.onnx", "cross_entropy", optimizer, precision=options.precision, seed=options.seed
    )

    def evaluate() -> dict[str, float]:
        found = predicted_classes(trainer, dev, options.batch_size, "logits")
        f1 = 2 * np.sum(found * dev.labels) / max(found.sum() + dev.labels.sum(), 1)
        return {"loss": mean_loss(trainer, dev, options.batch_size), "accuracy": np.mean(found == dev.labels), "f1": f1}

    result = suture.fit(
        trainer,
        train,
        batch_size=options.batch_size,
        epochs=options.epochs,
        shuffle=options.shuffle,
        seed=options.seed,
        evaluate=evaluate,
        checkpoint=options.checkpoint,
        checkpoint_every=100,
        metrics=options.metrics,
    )
    if options.output:
        trainer.export(options.output)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
