"""Fine-tunes a sentence-embedding model, straight from its ONNX file, to group messages by intent and not by subject.

Usage: python examples/demo.py OUTPUT_FOLDER
"""

import csv
import os
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import track
from tokenizers import Tokenizer

import suture
from suture import passes

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
EPOCHS, BATCH, LENGTH = 5, 16, 24


def read_messages(split):
    with open(Path(__file__).parent / "data" / "messages.tsv", encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["split"] == split]
    tokenizer = Tokenizer.from_pretrained(REPOSITORY)
    tokenizer.enable_padding(length=LENGTH)
    tokenizer.enable_truncation(LENGTH)
    encoded = tokenizer.encode_batch([row["text"] for row in rows])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}
    return inputs, np.unique([row["intent"] for row in rows], return_inverse=True)[1]


def embeddings(outputs, inputs):
    summed = (outputs["last_hidden_state"] * inputs["attention_mask"][..., None]).sum(1)
    return summed / jnp.linalg.norm(summed, axis=1, keepdims=True)


def loss(outputs, labels, parameters, inputs):
    logits = 10 * embeddings(outputs, inputs) @ parameters["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def quality(trainer, inputs, labels):
    """The share of each message's five nearest neighbours that have its intent. It needs no head."""
    vectors = np.asarray(embeddings(trainer.predict(inputs), inputs))
    neighbours = np.argsort(-vectors @ vectors.T, axis=1)[:, 1:6]
    return np.mean(labels[neighbours] == labels[:, None])


def main(folder):
    model = suture.load(f"hf://{REPOSITORY}/onnx/model.onnx")
    train, test = read_messages("train"), read_messages("test")

    pipeline = passes.Pipeline(
        "simplify,gradient{of=last_hidden_state},share-initializers,layout-external-data,assign-streams"
    )
    pipeline.run(model, dump_dir=folder / "dump")
    print((folder / "dump" / "summary.txt").read_text())

    rng = np.random.default_rng(0)
    head = {"head": rng.normal(0, 0.05, (384, 4)).astype(np.float32)}
    trainer = suture.Trainer(model, loss=loss, optimizer=optax.adamw(1e-4), loss_parameters=head)
    print(f"Held-out neighbours with the same intent, before: {quality(trainer, *test):.0%}")
    inputs, labels = train
    batches = np.concatenate([rng.permutation(len(labels)) for _ in range(EPOCHS)]).reshape(-1, BATCH)
    for rows in track(batches, description="Fine-tuning"):
        trainer.step({name: value[rows] for name, value in inputs.items()}, labels[rows])
    print(f"Held-out neighbours with the same intent, after:  {quality(trainer, *test):.0%}")

    trainer.export(tuned := folder / "tuned.onnx")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    (theirs,) = onnxruntime.InferenceSession(tuned).run(None, test[0])
    difference = np.abs(theirs - trainer.predict(test[0])["last_hidden_state"]).max()
    print(f"onnxruntime runs {tuned} with the same outputs (largest difference {difference:.0e}).")
    print(f"To see what each pass did, open {folder / 'dump' / 'index.html'}.")
    assert difference < 1e-3


if __name__ == "__main__":
    main(Path(sys.argv[1]))
