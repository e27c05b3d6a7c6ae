"""Exports one network that has every kind of tensor which exporters disguise, and records how PyTorch trains it.

Run it as `python -m tests.stored.write_exports`.
"""

import copy

import numpy as np
import onnx
import torch
from torch import nn

from tests.stored import EXPORTERS, FOLDER


class Medley(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4, padding_idx=0)
        self.positions = nn.Embedding(7, 4)
        self.kinds = nn.Embedding(2, 4)
        self.cls_token = nn.Parameter(torch.randn(1, 1, 4))
        self.gate = nn.Parameter(torch.zeros(1))
        self.logit_scale = nn.Parameter(torch.tensor(0.3))
        self.left, self.right = nn.LayerNorm(4), nn.LayerNorm(4)
        self.shared = nn.Linear(4, 4)
        self.first = nn.Linear(4, 4)
        self.clone = copy.deepcopy(self.first)
        self.groups = nn.GroupNorm(2, 6)
        self.rnn = nn.LSTM(4, 4, batch_first=True)
        self.mix = nn.Linear(4, 4)
        self.mix.bias.data.zero_()
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.words.weight
        angles = torch.arange(6.0)[:, None] * torch.tensor([1, 0.1])
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, ids):
        h = self.words(ids) + self.positions(torch.arange(5)[None]) + self.kinds(torch.zeros(3, 5, dtype=torch.int64))
        h = torch.cat([self.cls_token.expand(ids.shape[0], -1, -1), h], 1) + self.waves
        h = self.shared(self.shared(self.left(h)).tanh()) + self.gate * self.right(h).sin()
        h = self.rnn(self.groups(self.clone(self.first(h).tanh())))[0]
        return self.head(h * self.mix(h.mean(1))[:, None] + h)[:, -1] * self.logit_scale.exp()


def main():
    torch.manual_seed(0)
    module, ids, labels = Medley().eval(), torch.randint(0, 9, (3, 5)), torch.tensor([1, 4, 7])
    ids[1, 3:] = 0
    for exporter in EXPORTERS:
        names = {"input_names": ["ids"], "output_names": ["logits"]}
        torch.onnx.export(
            module,
            (ids,),
            path := FOLDER / f"{exporter}.onnx",
            dynamo=exporter == "dynamo",
            external_data=False,
            **names,
        )
        model = onnx.load(path)
        for node in model.graph.node:  # these have the paths of this machine's files
            kept = [
                entry
                for entry in node.metadata_props
                if not entry.key.endswith(("stack_trace", "namespace", "hierarchy"))
            ]
            del node.metadata_props[:]
            node.metadata_props.extend(kept)
        onnx.save(model, path)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(ids), labels).backward()
        optimizer.step()
    state = {f"state/{name}": tensor.numpy() for name, tensor in module.state_dict().items()}
    np.savez_compressed(FOLDER / "pytorch.npz", ids=ids, labels=labels, logits=module(ids).detach(), **state)


if __name__ == "__main__":
    main()
