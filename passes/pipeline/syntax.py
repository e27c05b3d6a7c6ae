"""The text form of a pipeline: `simplify,gradient{of=loss wrt=[a.*,b]},my_module:my_function`."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...graph.errors import PipelineError

Value = str | list[str]

_BARE = r'[^\s,={}\[\]"]+'
_TOKEN = re.compile(rf'\s*("(?:[^"\\]|\\.)*"|{_BARE}|\S)')


def format_pass(name: str, options: Mapping[str, Any]) -> str:
    body = " ".join(f"{key}={_format_value(value)}" for key, value in options.items())
    return f"{name}{{{body}}}" if body else name


def function_address(function: Callable[..., Any]) -> str | None:
    """`module:name`, if another process could import the function by it."""
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "<")
    return None if module in (None, "__main__") or not name.isidentifier() else f"{module}:{name}"


def _format_value(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(_format_value, value))}]"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if re.fullmatch(_BARE, text) else json.dumps(text)


def parse(text: str) -> list[tuple[str, dict[str, Value]]]:
    """The name and options of each pass. Options are separated by spaces or commas."""
    tokens = _Tokens(text)
    passes: list[tuple[str, dict[str, Value]]] = []
    while not tokens.accept(""):
        if passes:
            tokens.expect(",")
        passes.append((tokens.word("a pass name"), _options(tokens) if tokens.accept("{") else {}))
    return passes


def _options(tokens: "_Tokens") -> dict[str, Value]:
    options: dict[str, Value] = {}
    while not tokens.accept("}"):
        key = tokens.word("an option name or '}'")
        if key in options:
            raise PipelineError(f"the option {key!r} is given twice")
        tokens.expect("=")
        options[key] = _items(tokens) if tokens.accept("[") else tokens.word("a value")
        tokens.accept(",")
    return options


def _items(tokens: "_Tokens") -> list[str]:
    items = []
    while not tokens.accept("]"):
        items.append(tokens.word("a value or ']'"))
        tokens.accept(",")
    return items


class _Tokens:
    def __init__(self, text: str) -> None:
        found = [(match.start(1), match[1]) for match in _TOKEN.finditer(text.rstrip())]
        self._pending = [(len(text), ""), *reversed(found)]

    def accept(self, token: str) -> bool:
        if self._pending[-1][1] != token:
            return False
        self._pending.pop()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self._error(repr(token))

    def word(self, meaning: str) -> str:
        token = self._pending[-1][1]
        try:
            word = token if re.fullmatch(_BARE, token) else json.loads(token)
        except json.JSONDecodeError:
            raise self._error(meaning) from None
        self._pending.pop()
        return word

    def _error(self, expected: str) -> PipelineError:
        position, token = self._pending[-1]
        found = repr(token) if token else "the end"
        return PipelineError(f"pipeline text, column {position + 1}: expected {expected}, found {found}")
