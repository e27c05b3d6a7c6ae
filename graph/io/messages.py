"""Copies parts of protobuf messages.

Protobuf parses a string that is not UTF-8, as some exporters write in doc strings, and hands it over as bytes. It then
refuses to be assigned those bytes.
"""

from collections.abc import Collection, Iterable
from typing import Any

from google.protobuf.message import Message

from ..errors import ModelError
from . import wire


def copy_fields(source: Any, target: Any, names: Collection[str]) -> None:
    for field, value in source.ListFields():
        if field.name in names:
            _set(target, field, value)


def copy_fields_but(source: Any, target: Any, *left_out: str) -> Any:
    """Returns `target`."""
    for field in source.DESCRIPTOR.fields:  # ListFields would copy even the bytes that are left out
        if field.name not in left_out and (not field.has_presence or source.HasField(field.name)):
            _set(target, field, getattr(source, field.name))
    return target


def _set(target: Message, field: Any, value: Any) -> None:
    if isinstance(value, bytes) and field.type == field.TYPE_STRING:
        target.MergeFromString(wire.delimited(field.number, value))
    elif isinstance(value, (str, bytes, int)):
        setattr(target, field.name, value)
    else:
        getattr(target, field.name).MergeFrom(value)


def check_names(*names: object) -> None:
    for name in names:
        if type(name) is bytes:
            raise ModelError(f"the name {name!r} is not UTF-8")


def metadata_of(entries: Iterable[Any]) -> dict[str, str]:
    return {_text(entry.key): _text(entry.value) for entry in entries}


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")
