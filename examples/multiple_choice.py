"""Fine-tunes a multiple-choice model, whose inputs are [batch, choices, length].

python -m examples.export FacebookAI/roberta-base roberta --task multiple-choice
python -m examples.multiple_choice roberta train.jsonl dev.jsonl --output tuned.onnx

Each line is {"context": "...", "choices": ["...", "..."], "label": 0}. XLNet reads its last token: give it --pad left.
"""

import argparse
import json
from pathlib import Path

import optax

import suture
from examples.text import encode, read_json_lines
from suture.metrics import accuracy
from suture.passes import Loss


def read_questions(path: Path, folder: Path, length: int, side: str) -> suture.Dataset:
    records = read_json_lines(path, "context", "choices", "label")
    if len(counts := {len(record["choices"]) for record in records}) != 1:
        raise SystemExit(f"{path}: every question needs the same number of choices; found {sorted(counts)}")
    pairs = [(record["context"], choice) for record in records for choice in record["choices"]]
    inputs = {
        name: rows.reshape(len(records), -1, length) for name, rows in encode(folder, pairs, length, side).items()
    }
    return suture.Dataset(inputs, [record["label"] for record in records])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds model.onnx and tokenizer.json")
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    for name, default in {"length": 80, "batch-size": 4, "epochs": 3, "learning-rate": 2e-5}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--pad", choices=["left", "right"], default="right")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args(arguments)

    train, dev = (read_questions(p, options.folder, options.length, options.pad) for p in (options.train, options.dev))
    loss = Loss("cross_entropy", of="logits")  # [batch, choices]: the choices are the classes
    trainer = suture.Trainer(options.folder / "model.onnx", loss, optax.adam(options.learning_rate))
    result = suture.fit(
        trainer,
        train,
        batch_size=options.batch_size,
        epochs=options.epochs,
        evaluate=lambda: {"accuracy": accuracy(trainer, dev, options.batch_size, loss)},
    )
    if options.output:
        trainer.export(options.output)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
