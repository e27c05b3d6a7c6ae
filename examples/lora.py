"""Teaches a causal language model, such as SmolLM2, to complete prompts, by training low-rank adapters.

python -m examples.export HuggingFaceTB/SmolLM2-135M smollm2 --task causal-lm
python -m examples.lora smollm2 train.jsonl --adapter adapter.safetensors --output merged.onnx

Each line is {"prompt": "...", "completion": "..."}.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import optax

import suture
from examples.text import encode, read_json_lines
from suture.metrics import mean_loss
from suture.passes import LoRA, Loss


def read_completions(path: Path, folder: Path, length: int) -> suture.Dataset:
    """Only a completion's tokens count towards the loss."""
    records = read_json_lines(path, "prompt", "completion")
    inputs = encode(folder, [record["prompt"] + record["completion"] for record in records], length)
    prompts = encode(folder, [record["prompt"] for record in records], length)
    # A token that spans the join belongs to the completion.
    is_prompt = np.cumprod((prompts["input_ids"] == inputs["input_ids"]) & (prompts["attention_mask"] == 1), axis=1)
    counts = (inputs["attention_mask"] == 1) & (is_prompt == 0)
    return suture.Dataset(inputs, np.where(counts, inputs["input_ids"], -100))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds model.onnx and tokenizer.json")
    parser.add_argument("train", type=Path)
    for name, default in {"length": 128, "batch-size": 4, "epochs": 3, "learning-rate": 5e-4, "rank": 8}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--targets", nargs="+", default=["q_proj", "v_proj"])
    parser.add_argument("--adapter", type=Path, default=Path("adapter.safetensors"))
    parser.add_argument("--output", type=Path, help="the model with the adapters merged in")
    options = parser.parse_args(arguments)

    data = read_completions(options.train, options.folder, options.length)
    trainer = suture.Trainer(
        options.folder / "model.onnx",
        Loss("cross_entropy", shift=True),
        optax.adam(options.learning_rate),
        lora=LoRA(options.targets, rank=options.rank, alpha=2 * options.rank),
    )
    before = mean_loss(trainer, data, options.batch_size)
    suture.fit(trainer, data, batch_size=options.batch_size, epochs=options.epochs)
    trainer.save_parameters(options.adapter)
    if options.output:
        trainer.export(options.output)
    print(json.dumps({"loss_before": before, "loss_after": mean_loss(trainer, data, options.batch_size)}))


if __name__ == "__main__":
    main()
