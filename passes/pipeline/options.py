"""Builds a pass from its parsed text, converting each option to the type that the class declares."""

import dataclasses
import pkgutil
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from ...graph.errors import PipelineError, suggestion
from .base import PASS_TYPES, FunctionPass, Pass
from .syntax import Value


def create_pass(name: str, options: Mapping[str, Value]) -> Pass:
    kind = _import(name) if ":" in name else PASS_TYPES.get(name)
    if kind is None:
        raise PipelineError(
            f"there is no pass {name!r}.{suggestion(name, PASS_TYPES)} The passes are {', '.join(sorted(PASS_TYPES))}."
        )
    fields = {field.name: field for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for key in options:
        if key not in fields:
            raise PipelineError(f"{name} has no option {key!r}; it takes {', '.join(fields) or 'none'}")
    for key, field in fields.items():
        if key not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise PipelineError(f"{name} needs the option {key!r}")
    if not isinstance(kind, type):
        return FunctionPass(kind)
    hints = typing.get_type_hints(kind)
    return kind(**{key: _convert(value, hints[key], f"{name}: {key}") for key, value in options.items()})


def _import(address: str) -> Any:
    try:
        found = pkgutil.resolve_name(address)
    except (ImportError, AttributeError, ValueError) as error:
        raise PipelineError(f"cannot import the pass {address!r}: {error}") from None
    if not (issubclass(found, Pass) if isinstance(found, type) else callable(found)):
        raise PipelineError(f"{address!r} is neither a function nor a Pass")
    return found


def _convert(value: Value, hint: Any, option: str) -> Any:
    choices = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    lists = [choice for choice in choices if typing.get_origin(choice) in (Sequence, list, tuple)]
    scalars = [choice for choice in choices if choice in (bool, int, float, str)]
    if lists and (isinstance(value, list) or not scalars):
        items = value if isinstance(value, list) else [value]
        return [_convert(item, typing.get_args(lists[0])[0], option) for item in items]
    for kind in scalars if isinstance(value, str) else ():
        try:
            return {"true": True, "false": False}[str(value)] if kind is bool else kind(value)
        except (KeyError, ValueError):
            continue
    raise PipelineError(f"{option}: expected {' or '.join(kind.__name__ for kind in scalars)}, found {value!r}")
