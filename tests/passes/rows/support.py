"""Packs a model to chosen capacities, whatever a cost model would make of them."""

import numpy as np

import suture
from suture.lowering import Program, Target
from suture.lowering.specialize.static import specialize
from suture.passes import Gradient, Loss, Pipeline
from suture.runtime.dispatch.batch_planner import BatchPlanner
from tests.passes.rows.transformer import LENGTH, VOCABULARY


class _TakingLengths(Target):
    fused_attention_types = ("float32",)


# A GPU lays sequences side by side, or gives long ones their lengths. Its plans run on any device.
CPU, GPU, GPU_FOR_LONG = Target("cpu"), Target("gpu"), _TakingLengths("cpu")
TARGETS = (CPU, GPU, GPU_FOR_LONG)


def padded(lengths, seed=0, width=LENGTH):
    ids = np.random.default_rng(seed).integers(0, VOCABULARY, (len(lengths), width))
    return {"ids": ids, "mask": (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)}


def with_loss(model, **options):
    model = Pipeline([Loss("cross_entropy", **options)]).run(model)
    model.graph.outputs = [tensor for tensor in model.graph.outputs if tensor.name == "loss"]
    return model


class Packed:
    def __init__(self, model, feed, target=CPU, pipeline="simplify", wrt=()):
        self.model = Pipeline(pipeline).run(model)
        self._finish = [Gradient(of=self.model.graph.outputs[0].name, wrt=list(wrt))] if wrt else []
        for gradient in self._finish:
            gradient.anticipate(self.model)  # the static model has no weights to read
        self.static = specialize(Program(self.model, wrt), CPU, feed, wrt).model
        self.planner = BatchPlanner(self.static, target)

    def graph(self, capacities):
        graph = Pipeline([*self.planner.passes(capacities), *self._finish]).run(self.static)
        graph.graph.inputs = graph.required_inputs
        for name, tensor in graph.initializers.items():
            stored = self.model.initializers.get(name)
            tensor.weight = stored.weight if stored else Program(self.model).model.initializers[name].weight
        return graph

    def describe(self, capacities):
        return " ".join(map(str, self.planner.passes(capacities)[1:]))

    def run(self, feed, capacities=None):
        need = self.planner.need(feed)
        capacities = need.sizes if capacities is None else capacities
        session = suture.compile(self.graph(capacities), pipeline="")
        return {name: np.asarray(value) for name, value in session(feed | need.feed(capacities)).items()}
