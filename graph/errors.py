"""Every error that a user's model, data or options can cause."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

# What NumPy, JAX and rules raise for a node whose operands or attributes do not suit its op.
MISFITS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(MemoryError, NotImplementedError, TypeError, ValueError),
)


class SutureError(Exception):
    """The base of every error that a user's model, data or options can cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ModelError(SutureError):
    """The model cannot be read, or is not valid ONNX."""


class UnsupportedError(SutureError):
    """The model is valid, but uses something that Suture cannot compile."""


class InputError(SutureError, ValueError):
    """An input, label or supplied weight does not fit the model."""


class OptionError(SutureError, ValueError):
    """An option has a value that cannot be used."""


class PipelineError(SutureError):
    """A pipeline is malformed, or one of its passes failed."""


class GradientError(SutureError):
    """The gradient that was asked for cannot be built."""


class StorageError(SutureError):
    """A file could not be written."""


@contextlib.contextmanager
def blaming(culprit: str, kind: type[SutureError] = ModelError) -> Iterator[None]:
    """For code that works on one node. A schema cannot tell all that its op requires."""
    try:
        yield
    except SutureError:
        raise
    except MISFITS as error:
        raise kind(f"{culprit}: {type(error).__name__}: {error}") from error


def printable(text: str) -> str:
    """`text` with its control characters written out, since a file's own words could steer a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """A sentence to append to an error, naming the candidates nearest to `name`; empty if none is near."""
    near = difflib.get_close_matches(name, list(candidates), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def abridged(items: Iterable[str], most: int = 8) -> str:
    """`items` joined by commas, with those past the first `most` counted instead."""
    items = list(items)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
