"""Suture as an `onnx.backend`, for code and test suites that are written against that interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from .graph.errors import InputError, OptionError
from .runtime.devices import choose_device
from .runtime.session import Session

__all__ = ["Backend", "Prepared", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    """A compiled model. `session` is the `suture.Session` behind it."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. `inputs` is a dict, a list in the model's order, or the only input."""
        feed = _by_name([value.name for value in self.session.get_inputs()], inputs)
        names = [value.name for value in self.session.get_outputs()]
        return base.namedtupledict("Outputs", names)(*self.session.run(None, feed))


class Backend(base.Backend):
    """Devices are named as ONNX names them: "CPU", "CUDA" or "CUDA:1". Keywords go on to `suture.compile`."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> Prepared:
        for tolerance in ("rtol", "atol"):  # ONNX's test runner passes a test's own options along
            options.pop(tolerance, None)
        return Prepared(Session(model, device=_device_name(device), **options))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Runs one node, at the newest opset unless `opset_version` names another."""
        feed = _by_name([name for name in node.input if name], inputs)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in feed.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opsets = {"": onnx.defs.onnx_opset_version(), node.domain: options.pop("opset_version", newest)}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()])
        return cls.run_model(model, feed, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            choose_device(_device_name(device))
        except OptionError:
            return False
        return True


def _device_name(device: str) -> str:
    return device.lower().replace("cuda", "gpu")


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, (list, tuple)) else [inputs]
    if len(values) != len(names):
        raise InputError(f"expected {len(names)} inputs ({', '.join(names)}), found {len(values)}")
    return dict(zip(names, values))


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        element = _type_of(value[0] if value else np.float32(0))
        element.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(element)
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
