"""Spoils a model. Most changes keep it a protobuf message, since few changed bytes get past the parser."""

import math
import random

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from tests.end_to_end.fuzzing.originals import families

INTEGERS = [
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    5,
    7,
    9,
    16,
    65,
    -1,
    -1,
    -2,
    -3,
    -9,
    2**31,
    -(2**31),
    2**40,
    2**62,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e12, 3e38, math.inf, -math.inf, math.nan]
DTYPES = [bool, np.int8, np.uint8, np.int32, np.int64, np.float16, np.float32, np.float64, np.complex64, str]
OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def mutant(seed):
    """The bytes of a file, and the inputs of the model that it was."""
    rng = random.Random(seed)
    original, feed = rng.choice(rng.choice(families()))
    if rng.random() < 0.1:
        return _with_other_bytes(original.SerializeToString(), rng), feed
    model = onnx.ModelProto.FromString(original.SerializeToString())
    left = rng.choice([1, 1, 2, 3])
    while left:
        before = model.SerializeToString()
        rng.choice(_CHANGES)(model, rng)
        left -= model.SerializeToString() != before
    return model.SerializeToString(), feed


def _with_other_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 20])] = [rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])]
    return bytes(data)


def _parts(message, kind=Message):
    found = [message] if isinstance(message, kind) else []
    for field, value in message.ListFields():
        for part in () if not field.message_type else [value] if isinstance(value, Message) else value:
            found += _parts(part, kind)
    return found


def _any(kind):
    """Makes a change to one message of a kind into a change to a model."""

    def decorate(change):
        return lambda model, rng: (parts := _parts(model, kind)) and change(rng.choice(parts), model, rng)

    return decorate


def _names(model):
    return ["", *(name for node in _parts(model, onnx.NodeProto) for name in (*node.input, *node.output))]


def _edit_list(items, new, rng):
    at, action = rng.randrange(len(items) + 1), rng.random()
    if at == len(items) or action < 0.15:
        items.insert(at, new)
    elif action < 0.3:
        del items[at]
    else:
        items[at] = new


@_any(Message)
def _field(message, model, rng):
    """Any field that is set, of any message."""
    if not (fields := message.ListFields()):
        return
    field, value = rng.choice(fields)
    if rng.random() < 0.3 or isinstance(value, Message):
        return message.ClearField(field.name)
    if field.message_type:
        return value.append(rng.choice(value)) if rng.random() < 0.5 else value.remove(rng.choice(value))
    is_list = not isinstance(value, (int, float, str, bytes))
    words = [*_names(model), "\x1b[2J", "../x"]
    options = {int: INTEGERS, float: FLOATS, str: words, bytes: [b"", b"\xff", b"SAME_UPPER", bytes(8)]}
    new = rng.choice(options[type(value[0] if is_list else value)])
    try:
        _edit_list(value, new, rng) if is_list else setattr(message, field.name, new)
    except ValueError:  # it does not fit the field
        return


@_any(onnx.NodeProto)
def _operands(node, model, rng):
    _edit_list(rng.choice([node.input, node.input, node.output]), rng.choice([*_names(model), "new"]), rng)


@_any(onnx.NodeProto)
def _op(node, model, rng):
    node.op_type = rng.choice(OPS)
    if rng.random() < 0.8:
        del node.attribute[:]


@_any(onnx.NodeProto)
def _attribute(node, model, rng):
    """Sets one that the op has, mostly to a value of the right type."""
    kinds = {attribute.name: attribute.type for attribute in node.attribute}
    if isinstance(node.op_type, str) and onnx.defs.has(node.op_type):
        kinds |= {name: each.type.value for name, each in onnx.defs.get_schema(node.op_type).attributes.items()}
    if not kinds:
        return
    name, count = rng.choice(sorted(kinds)), rng.choice([1, 2, 2, 3, 4])
    values = {
        onnx.AttributeProto.INT: rng.choice(INTEGERS),
        onnx.AttributeProto.FLOAT: rng.choice(FLOATS),
        onnx.AttributeProto.STRING: rng.choice(["", "VALID", "SAME_LOWER", "linear", "none", "max", "->"]),
        onnx.AttributeProto.INTS: [rng.choice([1, 2, rng.choice(INTEGERS)]) for _ in range(count)],
        onnx.AttributeProto.FLOATS: rng.choices(FLOATS, k=count),
        onnx.AttributeProto.STRINGS: ["Relu"] * count,
        onnx.AttributeProto.TENSOR: numpy_helper.from_array(np.ones(count - 1)),
    }
    kind = kinds[name] if kinds[name] in values and rng.random() < 0.9 else rng.choice(list(values))
    for old in [attribute for attribute in node.attribute if attribute.name == name]:
        node.attribute.remove(old)
    node.attribute.append(helper.make_attribute(name, values[kind]))


@_any(onnx.TensorProto)
def _tensor(tensor, model, rng):
    """Gives it another value, shape or type, and keeps it whole."""
    try:
        values = numpy_helper.to_array(tensor).copy()
    except Exception:  # an earlier change broke it
        return
    action = rng.random()
    if action < 0.5 and values.size and (values.dtype == np.int64 or values.dtype == np.float32):
        values.flat[rng.randrange(values.size)] = rng.choice(INTEGERS if values.dtype == np.int64 else FLOATS)
    elif action < 0.85:
        _edit_list(shape := list(values.shape), rng.choice([0, 1, 2, 3]), rng)
        values = np.resize(values, shape) if values.size else np.zeros(shape, values.dtype)
    else:
        values = np.ones(values.shape).astype(rng.choice(DTYPES))
    tensor.CopyFrom(numpy_helper.from_array(values.astype(object) if values.dtype.kind == "U" else values, tensor.name))


@_any(onnx.OperatorSetIdProto)
def _opset(entry, model, rng):
    entry.version = rng.randint(1, 30)


_CHANGES = [_field, _field, _operands, _op, _attribute, _attribute, _attribute, _tensor, _tensor, _tensor, _opset]
