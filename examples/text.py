"""What the text examples share: reading records, and turning text into a model's inputs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import suture


def read_json_lines(path: Path, *fields: str) -> list[dict[str, Any]]:
    records = []
    with open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    record = json.loads(line)
                    records.append({field: record[field] for field in fields})
            except (KeyError, TypeError, ValueError):
                raise SystemExit(f"{path}, line {number}: expected a JSON object with {', '.join(fields)}") from None
    return records


def encode(folder: Path, texts: Sequence[Any], length: int, side: str = "right") -> dict[str, np.ndarray]:
    """Texts or pairs of texts, padded to `length`, as the inputs of the model in `folder`."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    padding = next((token for token in ("<pad>", "[PAD]") if tokenizer.token_to_id(token) is not None), "")
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(direction=side, length=length, pad_id=tokenizer.token_to_id(padding) or 0)
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = suture.load(folder / "model.onnx").required_inputs
    return {t.name: np.array([getattr(row, fields[t.name]) for row in rows], t.dtype) for t in inputs}
