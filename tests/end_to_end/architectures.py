"""Tiny networks of many families, and their exports. Each takes the inputs that it comes with and gives two logits."""

import warnings

import timm
import torch
import transformers
from torch import nn

from benchmarks.export_cache import cached

BATCH, LENGTH, WORDS = 4, 6, 24
_TEXT = {"vocab_size": WORDS, "max_position_embeddings": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
_LAYERS |= {"initializer_range": 0.2}


class Net(nn.Module):
    """`function(self, *inputs)`. A plain tensor among the parts becomes a buffer."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def floats(*shape):
    return {"x": torch.randn(BATCH, *shape)}


def tokens():
    mask = torch.ones(BATCH, LENGTH, dtype=torch.int64)
    mask[1, 4:] = 0
    return {"input_ids": torch.randint(3, WORDS, mask.shape) * mask, "attention_mask": mask}


def hub(kind, auto, **options):
    return getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **options))


def encoder(kind, **options):
    model = hub(kind, "AutoModelForSequenceClassification", **_TEXT | _LAYERS | options)
    return Net(lambda s, ids, mask: s.m(ids, attention_mask=mask).logits, m=model), tokens()


def decoder(kind, **options):
    model = hub(kind, "AutoModelForCausalLM", **_TEXT | _LAYERS | {"use_cache": False} | options)
    return Net(lambda s, ids, mask: s.m(ids, attention_mask=mask).logits[:, 3, 3:5], m=model), tokens()


def translator(kind, **options):
    model = hub(kind, "AutoModelForSeq2SeqLM", **_TEXT | {"d_model": 8, "use_cache": False} | options)

    def forward(s, ids, mask):
        return s.m(ids, attention_mask=mask, decoder_input_ids=ids[:, :3]).logits[:, -1, 3:5]

    return Net(forward, m=model), tokens()


def vision(kind, **options):
    return Net(lambda s, x: s.m(x).logits, m=hub(kind, "AutoModelForImageClassification", **options)), floats(3, 8, 8)


def whisper():
    sizes = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 12, "init_std": 0.2}
    options = {"num_mel_bins": 5, "max_source_positions": 4, "classifier_proj_size": 6, **sizes}
    return Net(lambda s, x: s.m(x).logits, m=hub("whisper", "AutoModelForAudioClassification", **options)), floats(5, 8)


def recurrent(kind, **options):
    layer = kind(5, 6, batch_first=True, **options)
    head = nn.Linear(6 * (1 + layer.bidirectional), 2)
    return Net(lambda s, x: s.head(s.rnn(x)[0][:, -1]), rnn=layer, head=head), floats(3, 5)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)
    angles = torch.arange(5.0)[:, None] * 100 ** -(torch.arange(4.0) / 4)
    parts = {"table": torch.stack([angles.sin(), angles.cos()], -1).flatten(1), "head": nn.Linear(8, 2)}
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Net(lambda s, x: s.head(s.body(x + s.table).mean(1)), body=body, **parts), floats(5, 8)


def siamese():
    def forward(s, x):
        return s.head((s.tower(x[:, 0]).mean(1) - s.tower(x[:, 1]).mean(1)).abs())

    tower = nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8, bias=False))
    return Net(forward, tower=tower, head=nn.Linear(8, 2)), floats(2, 3, 5)


def gated():
    def forward(s, x):
        h = (s.first(x) + s.pe) * s.alpha
        return s.head((h + s.gate * s.second(h).tanh()).mean(1)) * s.logit_scale

    values = {"pe": torch.randn(1, 3, 8), "alpha": torch.tensor([0.5]), "gate": torch.zeros(1)}
    learned = {name: nn.Parameter(value) for name, value in (values | {"logit_scale": torch.tensor(2.0)}).items()}
    return Net(forward, first=nn.Linear(5, 8), second=nn.Linear(8, 8), head=nn.Linear(8, 2), **learned), floats(3, 5)


def coincidences():
    """Scalars that equal literals in the code, a weight shared by two layers, and equal gains."""

    def forward(s, x):
        h = nn.functional.gelu(s.first(x) * 0.5, approximate="tanh") * s.half_gain
        attended = nn.functional.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0]
        h = attended**2 * s.two + s.second(h) * s.gains[0].view(1, 1, 8)
        return s.head((s.third(h.tanh()) * s.gains[1].view(1, 1, 8) + s.mixer.sigmoid() * h).mean(1))

    parts = {"first": nn.Linear(5, 8), "second": nn.Linear(8, 8), "third": nn.Linear(8, 8), "head": nn.Linear(8, 2)}
    parts["third"].weight = parts["second"].weight
    values = {"half_gain": torch.tensor(0.5), "two": torch.tensor(2.0), "mixer": torch.zeros(8)}
    parts |= {name: nn.Parameter(value) for name, value in values.items()}
    return Net(forward, gains=nn.ParameterList(torch.ones(8) for _ in range(2)), **parts), floats(3, 5)


def first_state():
    def forward(s, x):
        return s.head(s.rnn(x, s.state.repeat(1, x.shape[0], 1))[0][:, -1])

    parts = {"rnn": nn.GRU(5, 6, batch_first=True), "head": nn.Linear(6, 2)}
    return Net(forward, state=nn.Parameter(torch.zeros(1, 1, 6)), **parts), floats(3, 5)


def cross_attention():
    def forward(s, x):
        return s.head(s.attention(s.queries.expand(x.shape[0], -1, -1), x, x)[0].mean(1))

    parts = {"attention": nn.MultiheadAttention(8, 2, batch_first=True), "head": nn.Linear(8, 2)}
    return Net(forward, queries=nn.Parameter(torch.randn(1, 2, 8)), **parts), floats(3, 8)


def bag_of_words():
    def forward(s, ids, mask):
        return s.head(s.words(ids).mean(1).tanh() * mask[:, :1])

    return Net(forward, words=nn.Embedding(WORDS, 8, padding_idx=0), head=nn.Linear(8, 2)), tokens()


def spectrogram():
    def forward(s, x):
        return s.head((x.square() @ s.filters + 1e-3).log().mean(1))

    filters = (1 - (torch.arange(9.0)[:, None] - torch.arange(1.0, 9, 2)).abs() / 2).clamp(min=0)
    return Net(forward, filters=filters, head=nn.Linear(4, 2)), floats(3, 9)


def layers(*parts, shape=(3, 8, 8)):
    return Net(lambda s, x: s.m(x), m=nn.Sequential(*parts)), floats(*shape)


def image_model(kind, **options):
    return layers(getattr(timm.models, kind)(num_classes=2, **options))


_EAGER = {"attn_implementation": "eager"}  # the dynamo exporter fails on their fused attention with a bias
_PATCHES = {"img_size": 8, "patch_size": 4, "embed_dim": 8}
_BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 12, "decoder_ffn_dim": 12, "init_std": 0.2}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}

ARCHITECTURES = {
    "gated": gated,
    "siamese": siamese,
    "transformer": transformer,
    "lstm": lambda: recurrent(nn.LSTM, num_layers=2),
    "gru": lambda: recurrent(nn.GRU, bidirectional=True),
    "rnn": lambda: recurrent(nn.RNN),
    "bag_of_words": bag_of_words,
    "spectrogram": spectrogram,
    "group_norm": lambda: layers(
        *(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(), nn.Conv2d(4, 4, 3), nn.InstanceNorm2d(4)),
        *(nn.ConvTranspose2d(4, 2, 2), nn.Flatten(), nn.Linear(50, 2)),
    ),
    "conv_batch_norm": lambda: layers(nn.Conv2d(3, 4, 5), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2)),
    "live_batch_norm": lambda: layers(
        *(nn.Conv2d(3, 4, 5), nn.Tanh(), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 4), nn.Tanh()),
        *(nn.BatchNorm1d(4, affine=False, momentum=0.3), nn.Linear(4, 2)),
    ),
    "coincidences": coincidences,
    "first_state": first_state,
    "cross_attention": cross_attention,
    "bert": lambda: encoder("bert"),
    "albert": lambda: encoder("albert", embedding_size=4),
    "gpt2": lambda: decoder("gpt2"),
    "llama": lambda: decoder("llama", num_key_value_heads=1),
    "timm_vit": lambda: image_model("VisionTransformer", **_PATCHES, depth=2, num_heads=2, init_values=0.1),
    "timm_convnext": lambda: image_model("ConvNeXt", depths=(1,) * 4, dims=(4,) * 4, patch_size=1, kernel_sizes=3),
    "timm_mixer": lambda: image_model("MlpMixer", **_PATCHES, num_blocks=2),
    "t5": lambda: translator("t5", d_kv=4, d_ff=12, num_layers=1, num_heads=2, **_EAGER),
    "swin": lambda: vision(
        "swin", image_size=8, patch_size=2, embed_dim=4, depths=[2], num_heads=[2], window_size=2, **_EAGER
    ),
    "whisper": whisper,
    "gemma": lambda: decoder("gemma", num_hidden_layers=1, num_key_value_heads=1, head_dim=4),
    "roberta": lambda: encoder("roberta", num_hidden_layers=1),
    "distilbert": lambda: encoder("distilbert", num_hidden_layers=1, hidden_dim=12),
    "electra": lambda: encoder("electra", num_hidden_layers=1, embedding_size=4),
    "deberta": lambda: encoder("deberta-v2", num_hidden_layers=1, relative_attention=True, pos_att_type=["c2p"]),
    "mpnet": lambda: encoder("mpnet", num_hidden_layers=1),
    "qwen2": lambda: decoder("qwen2", num_hidden_layers=1, num_key_value_heads=2, tie_word_embeddings=True),
    "gpt_neox": lambda: decoder("gpt_neox", num_hidden_layers=1, hidden_size=16),
    "opt": lambda: decoder("opt", num_hidden_layers=1, ffn_dim=12, word_embed_proj_dim=8, init_std=0.2),
    "bloom": lambda: decoder("bloom", num_hidden_layers=1),
    "bart": lambda: translator("bart", **_BART),
    "vit": lambda: vision("vit", image_size=8, patch_size=4, **_LAYERS | {"num_hidden_layers": 1}),
    "poolformer": lambda: vision(
        "poolformer", depths=[2], hidden_sizes=[4], patch_sizes=[3], strides=[2], padding=[1], num_encoder_blocks=1
    ),
}


def build(name, perturbed):
    """The module in eval mode, and a batch. A fresh one has equal biases and scales, which the exporters merge."""
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    for parameter in module.parameters() if perturbed else ():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    for layer in module.modules():
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            layer.weight.data[layer.padding_idx] = 0  # as training leaves it
    return module.eval(), inputs


def export(name, exporter, perturbed, dynamic=False):
    """The path of an export with the exporter's defaults, or with a `dynamic` batch size."""

    def write(path):
        module, inputs = build(name, perturbed)
        options = {"input_names": list(inputs), "output_names": ["logits"], "dynamo": exporter == "dynamo"}
        if dynamic and exporter == "dynamo":
            options["dynamic_shapes"] = (tuple({0: "batch"} for _ in inputs),)
        elif dynamic:
            options["dynamic_axes"] = {key: {0: "batch"} for key in inputs}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, tuple(inputs.values()), path, verbose=False, **options)

    return cached(f"tiny-{name}-{exporter}-{'perturbed' if perturbed else 'fresh'}{'-dynamic' * dynamic}", write)
