"""What a pass is."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ...graph import Model
from ...graph.io.loading import load
from . import syntax

PASS_TYPES: dict[str, type["Pass"]] = {}


class Pass:
    """One step of a pipeline. A subclass is a dataclass whose fields are its options.

    Attributes:
        name: The name in a pipeline's text; by default the class name in kebab case.
        not_after: The passes that must not run earlier, each with the reason.
        drops_names: Whether it removes or merges tensors. Those that a later pass names are then kept for it.
    """

    name: ClassVar[str]
    not_after: ClassVar[Mapping[str, str]] = {}
    drops_names: ClassVar[bool] = False

    def __init_subclass__(cls, *, named: bool = True) -> None:
        if named:
            cls.name = cls.__dict__.get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()
            PASS_TYPES.setdefault(cls.name, cls)

    def apply(self, model: Model) -> None:
        """Changes `model` in place. It is the pipeline's own copy."""
        raise NotImplementedError

    def __str__(self) -> str:
        return syntax.format_pass(self.name, self._changed_options())

    def anticipate(self, model: Model) -> None:
        """Called before an earlier pass removes or merges tensors, to secure what this one needs of them."""

    def mentioned_names(self) -> set[str]:
        """The strings among its options, any of which may name a tensor."""
        options = self._changed_options().values()
        items = (item for value in options for item in (value if isinstance(value, list | tuple) else [value]))
        return {item for item in items if isinstance(item, str)}

    def _changed_options(self) -> dict[str, Any]:
        if not dataclasses.is_dataclass(self):
            return {}
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {field.name: value for field, value in values.items() if value != field.default}


class FunctionPass(Pass, named=False):
    """A user's function as a pass. It changes the model that it is given, or returns another."""

    def __init__(self, function: Callable[[Model], Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)  # type: ignore[misc]

    def apply(self, model: Model) -> None:
        if (result := self.function(model)) is not None and result is not model:
            vars(model).update(vars(load(result).copy()))

    def __str__(self) -> str:
        return syntax.function_address(self.function) or self.name
