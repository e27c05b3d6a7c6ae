"""Checks a gradient graph against finite differences in float64, and runs it in onnxruntime."""

import re
import warnings
import zlib
from dataclasses import dataclass, field

import numpy as np
import onnx

import suture
from suture import passes
from tests.support import parse, run_onnxruntime

TYPE_NAMES = {"float64": "double", "float32": "float"}


@dataclass
class Case:
    """Nodes in ONNX's text syntax that write `y`, and perhaps `y2` and `y3`. `T` stands for the float type.

    An operand given as a string is differentiated: it lists sizes, in which a capital letter is symbolic and drawn,
    and may end in a range such as " in 0.5:2". Any other operand is a constant.
    """

    nodes: str
    operands: dict = field(default_factory=dict)
    opset: int = 21
    generic: bool = False
    in_onnxruntime: bool = True
    smallest: int = 1
    computes_in_float32: bool = False

    @property
    def varying(self):
        return {name: spec for name, spec in self.operands.items() if isinstance(spec, str)}

    @property
    def outputs(self):
        return sorted(set(re.findall(r"\by\d?\b", self.nodes)))

    def __str__(self):
        return re.sub(r"\s+", "", f"{self.nodes[:70]}{list(self.varying.values())}")

    def model(self, dtype):
        name = TYPE_NAMES[np.dtype(dtype).name]
        shapes = {operand: spec.partition(" in ")[0] for operand, spec in self.varying.items()}
        inputs = ", ".join(f"{name}{f'[{shape}]' if shape else ''} {operand}" for operand, shape in shapes.items())
        constants = {key: np.asarray(value) for key, value in self.operands.items() if key not in shapes}
        constants = {key: value.astype(dtype) if value.dtype == float else value for key, value in constants.items()}
        nodes = re.sub(r"\bT\b", name, self.nodes.replace(";", "\n"))
        outputs = ", ".join(f"{name}[] {output}" for output in self.outputs)
        imports = "".join(f', "{domain}": 1' for domain in set(re.findall(r"([a-z.]+)\.[A-Z]", nodes)))
        return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", self.opset, imports=imports, **constants)

    def draw(self, rng):
        sizes = {letter: int(rng.integers(self.smallest, self.smallest + 4)) for letter in "ABCHNW"}
        feed = {}
        for name, spec in self.varying.items():
            shape, _, limits = spec.partition(" in ")
            shape = [sizes.get(size) or int(size) for size in shape.split(",") if size]
            feed[name] = np.asarray(rng.uniform(*map(float, (limits or "-2:2").split(":")), shape))
        return feed

    def rng(self, seed=0):
        return np.random.default_rng([zlib.crc32(str(self).encode()), seed])


def case(nodes, *, opset=21, generic=False, in_onnxruntime=True, smallest=1, computes_in_float32=False, **operands):
    nodes = nodes if re.search(r"\by\b", nodes) else f"y = {nodes}"
    return Case(nodes, operands, opset, generic, in_onnxruntime, smallest, computes_in_float32)


def differentiate(model, of, wrt, **options):
    return passes.Pipeline([passes.Gradient(of=of, wrt=wrt, **options)]).run(model)


def numerically(run, feed, name, direction, step):
    """The slope of the scalar `run(feed)` along `direction` in one input."""
    above, below = (run({**feed, name: np.asarray(feed[name] + sign * step * direction)}) for sign in (1, -1))
    return (above - below) / (2 * step)


def check_against_differences(model, of, wrt, feed, rng, shapes=None, step=1e-6, tolerance=2e-6):
    """Returns the feed with the cotangents that were drawn, and the gradients."""
    graph = differentiate(model, of, wrt)
    session = suture.compile(graph)
    shapes = shapes or {name: value.shape for name, value in suture.compile(model)(feed).items()}
    asked = {tensor.name for tensor in graph.required_inputs} - feed.keys()
    weights = {name: rng.standard_normal(shapes[name]) if shapes[name] else 1.0 for name in of}
    added = [tensor.name for tensor in graph.required_inputs if tensor.name in asked]
    feed = feed | {name: np.asarray(weights[name.removesuffix("_grad")]) for name in added}
    results = session(feed)
    gradients = dict(zip(wrt, (np.asarray(results[tensor.name]) for tensor in graph.graph.outputs[-len(wrt) :])))

    def objective(feed):
        results = session(feed)
        return sum((np.asarray(results[name]) * weights[name]).sum() for name in of)

    for name, gradient in gradients.items():
        assert (gradient.shape, gradient.dtype) == (feed[name].shape, feed[name].dtype)
        for _ in range(2):
            direction = rng.standard_normal(gradient.shape)
            expected = numerically(objective, feed, name, direction, step)
            np.testing.assert_allclose((gradient * direction).sum(), expected, tolerance, tolerance, err_msg=name)
    return feed, gradients


def check(case, seed=0):
    rng = case.rng(seed)
    feed, of, wrt = case.draw(rng), case.outputs, list(case.varying)
    narrow, shapes = case.model(np.float32), None
    if case.in_onnxruntime:
        shapes = {name: value.shape for name, value in run_onnxruntime(narrow, _narrowed(feed)).items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "does not vary")
        precision = (1e-3, 5e-3) if case.computes_in_float32 else ()
        feed, gradients = check_against_differences(case.model(np.float64), of, wrt, feed, rng, shapes, *precision)
    for output in narrow.graph.output if shapes else ():
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [None] * len(shapes[output.name])))
    graph = differentiate(narrow, of, wrt)
    assert any(node.op == "Vjp" for node in graph.graph.all_nodes()) == case.generic
    if case.in_onnxruntime and not case.generic:
        proto = graph.to_proto()
        onnx.checker.check_model(proto, full_check=True)
        asked = {tensor.name for tensor in graph.required_inputs}
        feed = {name: value for name, value in feed.items() if name in asked or value.ndim}
        found = run_onnxruntime(proto, _narrowed(feed))
        scale = max(np.abs(gradient).max(initial=1) for gradient in gradients.values())
        for name, gradient in gradients.items():
            np.testing.assert_allclose(found[f"{name}_grad"], gradient.astype("f4"), 1e-3, 1e-4 * scale, strict=True)


def _narrowed(feed):
    return {name: value.astype(np.float32) for name, value in feed.items()}
