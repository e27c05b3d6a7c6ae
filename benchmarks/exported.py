"""Models as other tools leave them: hub files, exports with a key-value cache, and onnxruntime's optimized graphs.

Each builder returns the path of a file that is made on first use. Only making one needs PyTorch.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from .export_cache import cached

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"

Feed = dict[str, np.ndarray]


def minilm() -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def quantized_minilm() -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def optimized_roberta() -> Path:
    """RoBERTa-base after onnxruntime's transformer optimizer."""

    def write(path: Path) -> None:
        from .models import export

        _optimize(export("roberta", "torchscript", pretrained=True), path)

    return cached("roberta-optimized", write)


def optimized_minilm() -> Path:
    """An older export, in which the optimizer also recognises the attention and the embeddings."""
    return cached("minilm-optimized", lambda path: _optimize(minilm(), path))


def four_bit_minilm() -> Path:
    def write(path: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32)
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    return cached("minilm-4-bit", write)


def vit() -> Path:
    def write(path: Path) -> None:
        import torch
        import transformers as hf

        from .models import Logits

        module = Logits(hf.ViTForImageClassification.from_pretrained(VIT), ["pixel_values"])
        _export(module, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {"pixel_values": {0: "batch"}}, ["logits"], path)

    return cached("vit", write)


def smollm2() -> Path:
    """SmolLM2 with no cache: `input_ids` and `attention_mask` in, `logits` out."""

    def write(path: Path) -> None:
        import torch

        from .models import Logits

        inputs = {"input_ids": torch.full((2, 9), 5), "attention_mask": torch.tensor([[1] * 9, [1] * 6 + [0] * 3])}
        axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
        _export(Logits(_language_model(use_cache=False), list(inputs)), inputs, axes, ["logits"], path)

    return cached("smollm2", write)


def smollm2_with_cache(pretrained: bool = True) -> Path:
    """SmolLM2 with the inputs and outputs of Hugging Face's own exports: `past_key_values.*` in, `present.*` out."""

    def write(path: Path) -> None:
        import torch
        import transformers as hf

        class Step(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = _language_model(use_cache=True, pretrained=pretrained)

            def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
                cache = hf.DynamicCache()
                for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
                    cache.update(key[:, :, :0], value[:, :, :0], layer)
                    cache.layers[layer].keys, cache.layers[layer].values = key, value
                logits = self.model(ids, mask, positions, cache).logits
                return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

        step = Step()
        config = step.model.config
        slots = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
        inputs = {
            "input_ids": torch.full((2, 4), 5),
            "attention_mask": torch.tensor([[1] * 9, [0] * 2 + [1] * 7]),
            "position_ids": torch.arange(5, 9).repeat(2, 1),
        }
        axes = {name: {0: "batch", 1: "total" if name == "attention_mask" else "sequence"} for name in inputs}
        for slot in slots:
            inputs[f"past_key_values.{slot}"] = torch.zeros(2, config.num_key_value_heads, 5, config.head_dim)
            axes[f"past_key_values.{slot}"] = {0: "batch", 2: "past"}
            axes[f"present.{slot}"] = {0: "batch", 2: "total"}
        _export(step, inputs, axes, ["logits", *(f"present.{slot}" for slot in slots)], path)

    return cached("smollm2-cache" if pretrained else "smollm2-cache-random", write)


def generate(session: Any, prompt: np.ndarray) -> Iterator[int]:
    """Greedy tokens for one prompt, by the loop that onnxruntime's users write."""
    slots = [value for value in session.get_inputs() if value.name.startswith("past_key_values")]
    past = {value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in slots}
    ids, seen = prompt[None], 0
    while True:
        total = seen + ids.shape[1]
        feed = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        logits, *present = session.run(None, {**feed, "position_ids": np.arange(seen, total)[None], **past})
        past = dict(zip(past, present, strict=True))
        ids, seen = logits[:, -1:].argmax(-1), total
        yield int(ids[0, 0])


def chat_prompt(question: str) -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    return np.array(tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids)


def sample_feed(session: Any, batch: int, length: int) -> Feed:
    """Random inputs for any model here but the one with a cache. The last row of text is a third padding."""
    rng = np.random.default_rng([batch, length])
    names = [value.name for value in session.get_inputs()]
    if names == ["pixel_values"]:
        return {"pixel_values": rng.standard_normal((batch, 3, length, length), np.float32)}
    mask = np.ones((batch, length), np.int64)
    mask[-1, length - length // 3 :] = 0
    feed = {"input_ids": rng.integers(1000, 20_000, mask.shape), "attention_mask": mask, "token_type_ids": 0 * mask}
    return {name: feed[name] for name in names}


def _optimize(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert").save_model_to_file(str(path))


def _language_model(*, use_cache: bool, pretrained: bool = True) -> Any:
    import torch
    import transformers as hf

    from .models import build

    if pretrained:
        model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    else:
        model = build("smollm2", pretrained=False).model
    model.config.use_cache = use_cache
    return model


def _export(module: Any, inputs: dict[str, Any], axes: dict[str, Any], outputs: list[str], path: Path) -> None:
    import torch

    names = {"input_names": list(inputs), "output_names": outputs}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module.eval(), tuple(inputs.values()), path, dynamic_axes=axes, dynamo=False, **names)
