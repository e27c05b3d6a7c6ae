"""Adds a loss to a model, as standard ONNX nodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Model, Tensor, Variable, dtypes, infer_types, normalize
from ...graph.errors import OptionError, suggestion
from ..pipeline.base import Pass
from .logits import ZIP_MAP, Logits


def _squared_error(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    difference = b.Sub(x, y)
    return b.Mul(difference, difference)


_ELEMENTWISE: dict[str, Callable[[Builder, Tensor, Tensor], Tensor]] = {
    "binary_cross_entropy": lambda b, x, y: b.Sub(b.Softplus(x), b.Mul(x, y)),
    "mse": _squared_error,
    "l1": lambda b, x, y: b.Abs(b.Sub(x, y)),
}
LOSSES = ("cross_entropy", *_ELEMENTWISE)


def _may_be_float(tensor: Tensor) -> bool:
    return tensor.dtype is None or dtypes.is_float(tensor.dtype)


@dataclass
class Loss(Pass):
    """Adds an input for the labels, and the mean loss as a scalar output.

    Args:
        kind: "cross_entropy" or "binary_cross_entropy"; "mse" or "l1". Where the output holds probabilities, as after
            a Softmax or Sigmoid, the first two read the logits behind it.
        of: The output that is compared with the labels; by default "logits", or else the first of floats.
        labels: The name of the new input.
        output: The name of the new output.
        weight: Multiplies the loss.
        ignore_index: The cross-entropy label that does not count.
        axis: The axis of the classes, for cross-entropy.
        shift: Compare each position's logits with the next position's label, as a causal language model needs.
        as_logits: Takes the output itself as logits, whatever op makes it.

    Example:
        Pipeline([Loss("cross_entropy", of="logits"), Gradient(of="loss")])
    """

    kind: str = "cross_entropy"
    of: str | None = None
    labels: str = "labels"
    output: str = "loss"
    weight: float = 1.0
    ignore_index: int = -100
    axis: int = -1
    shift: bool = False
    as_logits: bool = False

    not_after = {"assign-streams": "the loss would have no stream"}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.kind not in LOSSES:
            raise OptionError(f"there is no loss {self.kind!r}; the built-in ones are {', '.join(LOSSES)}")

    @property
    def classifies(self) -> bool:
        return self.kind == "cross_entropy"

    def apply(self, model: Model) -> None:
        normalize(model)
        infer_types(model)
        b = Builder(model)
        for name, option in ((self.labels, "labels"), (self.output, "output")):
            if name in b.names:
                raise OptionError(f"the model already uses the name {name!r}; choose another with {option}=")
        loss, _ = self.build(b)
        loss.name, loss.shape = self.output, ()
        model.graph.nodes += b.nodes
        model.graph.outputs.append(loss)

    def target(self, model: Model) -> Tensor:
        outputs = {tensor.name: tensor for tensor in model.graph.outputs}
        floats = [name for name, tensor in outputs.items() if _may_be_float(tensor)]
        name = self.of or ("logits" if "logits" in outputs else next(iter(floats or outputs), ""))
        if name not in outputs:
            hint = suggestion(name, outputs) or f" Its outputs are {list(outputs)}."
            raise OptionError(f"the model has no output {name!r} for the loss.{hint}")
        if not _may_be_float(outputs[name]):
            raise OptionError(f"the output {name!r} is {outputs[name].dtype}; name a float one with Loss(of=)")
        return outputs[name]

    def scores(self, model: Model) -> Tensor:
        """The `target`, or the tensor in it if scikit-learn has made a dict of each row."""
        x = self.target(model)
        return x.producer.inputs[0] if x.producer and x.producer.kind == ZIP_MAP else x

    def reads_probabilities(self, model: Model) -> bool:
        """Whether it goes back from the output to the logits."""
        is_of_logits = self.kind.endswith("cross_entropy") and not self.as_logits
        return is_of_logits and bool(Logits(Builder(model), np.dtype(np.float32)).holds(self.scores(model)))

    def label_shape(self, output_shape: tuple[int | str | None, ...]) -> tuple[int | str | None, ...]:
        """The shape of the labels for an output of this shape."""
        if not self.classifies:
            return output_shape
        if not -len(output_shape) <= self.axis < len(output_shape):
            raise OptionError(f"cross_entropy: an output of the shape {list(output_shape)} has no axis {self.axis}")
        axis = self.axis % len(output_shape)
        return output_shape[:axis] + output_shape[axis + 1 :]

    def build(self, b: Builder) -> tuple[Tensor, Variable]:
        """Builds the loss on a model with inferred types, and adds its labels to the inputs. Returns both."""
        x = self.scores(b.model)
        dims = x.dims if x.dims is not None else x.shape and (None,) * len(x.shape)
        shape = None if dims is None else tuple(s if isinstance(s, int) else None for s in self.label_shape(dims))
        dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
        labels = Variable(b.names.fresh(self.labels), np.dtype(np.int64) if self.classifies else dtype, shape)
        b.model.graph.inputs.append(labels)
        b.scope = "loss/"
        if self.classifies:
            if dims and dims[self.axis] == 1:
                raise OptionError(
                    f"cross_entropy needs two classes or more, and the output {self.target(b.model).name!r} has one "
                    f"on its axis {self.axis}; for a yes or no use binary_cross_entropy, and for a number mse"
                )
            x = b.cast(x, dtype) if self.as_logits else Logits(b, dtype).of_classes(x, self.axis)
            loss = self._cross_entropy(b, x, labels, None if dims is None else len(dims))
        else:
            reads_logits = self.kind == "binary_cross_entropy" and not self.as_logits
            x = Logits(b, dtype).of_each(x) if reads_logits else b.cast(x, dtype)
            # Reshaped, so that labels of another size fail and do not broadcast.
            terms = _ELEMENTWISE[self.kind](b, x, b.Reshape(labels, b.Shape(x), allowzero=1))
            loss = b.ReduceMean(terms, keepdims=0)
        return (loss if self.weight == 1 else b.Mul(loss, float(self.weight))), labels

    def _cross_entropy(self, b: Builder, x: Tensor, labels: Tensor, rank: int | None) -> Tensor:
        if self.shift:  # moving the labels is cheaper than slicing the logits
            later = b.Slice(labels, [1], [np.iinfo(np.int64).max], [-1])
            labels = b.Pad(later, [0, 1], b.constant(self.ignore_index, np.int64), [-1])
        if self.axis != -1 and rank is None:
            raise OptionError("cross_entropy: axis= needs an output of known rank")
        if rank is not None and (axis := self.axis % rank) != rank - 1:
            x = b.Transpose(x, perm=[*(k for k in range(rank) if k != axis), axis])
        if rank != 2:
            rows = b.Concat(b.constant([-1], np.int64), b.Shape(x, start=-1), axis=0)
            x, labels = b.Reshape(x, rows), b.Reshape(labels, [-1])
        return b.SoftmaxCrossEntropyLoss(x, labels, ignore_index=self.ignore_index)
