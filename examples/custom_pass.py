"""A pass of one's own: it swaps each Relu for a LeakyRelu, so that dead units can learn again.

python -m examples.custom_pass model.onnx leaky.onnx
suture opt model.onnx --passes 'simplify,examples.custom_pass:Leaky{slope=0.1}' -o leaky.onnx
"""

import sys
from dataclasses import dataclass

import suture
from suture.graph import Builder, Node, Tensor, rewrite
from suture.passes import Pass, Pipeline


@dataclass
class Leaky(Pass):
    """The fields are its options, in Python and in a pipeline's text."""

    slope: float = 0.01

    not_after = {"gradient": "the backward nodes would still be those of Relu"}  # noqa: RUF012

    def apply(self, model: suture.Model) -> None:
        def replace(b: Builder, node: Node) -> Tensor | None:
            return b.LeakyRelu(node.inputs[0], alpha=self.slope) if node.kind == "Relu" else None

        rewrite(model, replace)


def main(source: str, destination: str) -> None:
    suture.save(Pipeline([Leaky()]).run(source), destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
