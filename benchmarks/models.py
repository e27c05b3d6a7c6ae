"""The real models that benchmarks and slow tests use, as PyTorch modules and as ONNX exports."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from .export_cache import cached

EXPORTERS = ("torchscript", "dynamo")

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Architecture:
    repository: str
    model_class: type
    config: Callable[[], hf.PretrainedConfig]
    reads_images: bool = False

    @property
    def input_names(self) -> list[str]:
        return ["pixel_values"] if self.reads_images else ["input_ids", "attention_mask"]

    def inputs(self, rng: np.random.Generator, batch: int, size: int) -> Batch:
        """Random unpadded inputs; `size` is the sequence length or the image's side."""
        if self.reads_images:
            return {"pixel_values": rng.standard_normal((batch, 3, size, size), np.float32)}
        ids = rng.integers(5, 30_000, (batch, size))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _from_timm(name: str) -> Architecture:
    config = functools.partial(hf.TimmWrapperConfig, architecture=name.partition(".")[0], num_labels=1000)
    return Architecture(f"timm/{name}", hf.TimmWrapperForImageClassification, config, reads_images=True)


ARCHITECTURES = {
    "minilm": Architecture(
        "sentence-transformers/all-MiniLM-L6-v2",
        hf.BertForSequenceClassification,
        lambda: hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    ),
    "roberta": Architecture(
        "FacebookAI/roberta-base",
        hf.RobertaForSequenceClassification,
        lambda: hf.RobertaConfig(vocab_size=50265, max_position_embeddings=514, type_vocab_size=1),
    ),
    "distilbert": Architecture(
        "distilbert/distilbert-base-uncased", hf.DistilBertForSequenceClassification, hf.DistilBertConfig
    ),
    "distilgpt2": Architecture("distilbert/distilgpt2", hf.GPT2LMHeadModel, lambda: hf.GPT2Config(n_layer=6)),
    "smollm2": Architecture(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        hf.LlamaForCausalLM,
        lambda: hf.LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        ),
    ),
    "mobilenet": _from_timm("mobilenetv2_100.ra_in1k"),
    "resnext": _from_timm("resnext50_32x4d.a1h_in1k"),
    "resnet50": Architecture(
        "microsoft/resnet-50",
        hf.ResNetForImageClassification,
        lambda: hf.ResNetConfig(num_labels=1000),
        reads_images=True,
    ),
}


class Logits(torch.nn.Module):
    """A Hugging Face model with positional inputs and one output."""

    def __init__(self, model: torch.nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs))).logits


def build(name: str, *, pretrained: bool) -> Logits:
    """The model in evaluation mode, with the same weights on every call. Only `pretrained` needs a network.

    A name that ends in "-dropout" gives the model in training mode.
    """
    architecture = ARCHITECTURES[name.removesuffix("-dropout")]
    torch.manual_seed(0)
    if pretrained:
        model = architecture.model_class.from_pretrained(architecture.repository, dtype=torch.float32)
    else:
        model = architecture.model_class(architecture.config())
    model.config.use_cache = False
    with torch.no_grad():
        for parameter in model.parameters():
            # The TorchScript exporter merges equal tensors, which would tie all freshly initialised biases.
            if parameter.min() == parameter.max():
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
        norms = [] if pretrained else [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        for layer in norms:  # or each residual block would double the variance
            layer.running_var.fill_(2)
        if norms and architecture.repository.startswith("timm/"):  # their signal would die out, so they measure it
            torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], model)
    return Logits(model, architecture.input_names).train(name.endswith("-dropout"))


def fold_batch_norms(module: Logits) -> Logits:
    """Folds each batch norm into its convolution, as the exporters do, so that both sides train the same weights."""
    for layer in list(module.modules()):
        if isinstance(getattr(layer, "normalization", None), torch.nn.BatchNorm2d):
            layer.convolution = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
            layer.normalization = torch.nn.Identity()
    return module.requires_grad_()  # a bias made by folding starts frozen


class _Adapted(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear, down: np.ndarray) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Parameter(torch.tensor(down))
        self.up = torch.nn.Parameter(torch.zeros(base.out_features, len(down)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + x @ self.down.T @ self.up.T


def add_adapters(module: Logits, first_values: Mapping[str, np.ndarray]) -> None:
    """Freezes `module`, and adds LoRA to each layer that has a `<layer>.lora_A.weight` in `first_values`."""
    module.requires_grad_(False)
    layers = dict(module.named_modules())
    for name, down in first_values.items():
        (path,) = (path for path in layers if f".{path}.lora_A.weight".endswith(f".{name}"))
        module.set_submodule(path, _Adapted(layers[path], down))


def export(name: str, exporter: str, *, pretrained: bool) -> Path:
    """The path of the model's export with dynamic axes, made on first use."""
    architecture = ARCHITECTURES[name.removesuffix("-dropout")]
    key = f"{name}-{exporter}-{'pretrained' if pretrained else 'random'}-torch{torch.__version__}"
    return cached(key, lambda path: _export(architecture, build(name, pretrained=pretrained), exporter, path))


def _export(architecture: Architecture, module: Logits, exporter: str, path: Path) -> None:
    example = architecture.inputs(np.random.default_rng(0), 2, 64)
    if "attention_mask" in example:
        example["attention_mask"][1, 40:] = 0  # tracing an all-ones mask would drop the mask from the graph
    axes = {0: "batch", 2: "height", 3: "width"} if architecture.reads_images else {0: "batch", 1: "sequence"}
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes for _ in example),)}
    else:
        options = {"dynamic_axes": dict.fromkeys(example, axes), "dynamo": False}
        if module.training:
            options |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.from_numpy, example.values()))
        torch.onnx.export(
            module, arguments, path, input_names=list(example), output_names=["logits"], verbose=False, **options
        )
