"""Exports a Hugging Face model to ONNX with its dropout, and its tokenizer beside it. Needs PyTorch and transformers.

python -m examples.export FacebookAI/roberta-base roberta
python -m examples.export xlnet/xlnet-base-cased xlnet --task multiple-choice
python -m examples.export HuggingFaceTB/SmolLM2-135M smollm2 --task causal-lm
"""

import argparse
import warnings
from pathlib import Path

import torch
import transformers as hf

TASKS = {
    "classification": hf.AutoModelForSequenceClassification,
    "multiple-choice": hf.AutoModelForMultipleChoice,
    "causal-lm": hf.AutoModelForCausalLM,
}


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs))).logits


def export(model: hf.PreTrainedModel, task: str, path: Path) -> None:
    model.config.use_cache = False
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1 or model.config.model_type == "xlnet"
    names = ["input_ids", "attention_mask", "token_type_ids"][: 3 if has_segments else 2]
    axes = ["batch", "choices", "length"] if task == "multiple-choice" else ["batch", "length"]
    ids = torch.full((2, 3, 8)[-len(axes) :], 5)
    mask = (torch.arange(8) < 6).long().expand_as(ids)  # tracing a mask of all ones would drop it from the graph
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Logits(model, names),
            (ids, mask.contiguous(), torch.zeros_like(ids))[: len(names)],
            path,
            input_names=names,
            output_names=["logits"],
            dynamic_axes={name: dict(enumerate(axes)) for name in names} | {"logits": {0: "batch"}},
            training=torch.onnx.TrainingMode.TRAINING,  # an export for inference has no Dropout nodes
            dynamo=False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--task", choices=TASKS, default="classification")
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--seed", type=int, default=42, help="seeds the new head")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    head = {"num_labels": options.classes} if options.task == "classification" else {}
    model = TASKS[options.task].from_pretrained(options.checkpoint, dtype=torch.float32, **head)
    options.folder.mkdir(parents=True, exist_ok=True)
    hf.AutoTokenizer.from_pretrained(options.checkpoint).save_pretrained(options.folder)
    export(model, options.task, options.folder / "model.onnx")


if __name__ == "__main__":
    main()
