"""The end of a kernel: elementwise ops on a row of its sums, and the store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import ml_dtypes
import numpy as np

from .....graph.epilogue import Step
from . import instructions
from .code import I8, Function, Value
from .functions import apply_steps, load_widened


class Extent(Enum):
    """What an operand has a value for."""

    ALL = auto()
    COLUMN = auto()
    ELEMENT = auto()


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...]
    operands: tuple[tuple[Extent, np.dtype], ...]
    result: np.dtype
    lanes: int

    @classmethod
    def of(cls, steps: tuple[Step, ...], operands: Sequence[Any], result: Any, lanes: int) -> "Epilogue":
        by_size = {result.shape[-1]: Extent.COLUMN, 1: Extent.ALL}
        forms = tuple((by_size.get(each.size, Extent.ELEMENT), np.dtype(each.dtype)) for each in operands)
        # Two short registers at a time hide the wait for each op's result.
        return cls(steps, forms, np.dtype(result.dtype), 16 if result.shape[-1] >= 16 else lanes)

    def finish_row(
        self,
        f: Function,
        total: Callable[[Value, int], Value],
        buffers: Sequence[Value],
        offset: Value,
        start: Value,
        stop: Value,
    ) -> None:
        """For the columns from `start` to `stop` of the row at `offset`. `buffers` end with the operands and result."""
        *operands, result = buffers[-1 - len(self.operands) :]
        scalars = [load_widened(at, dtype) for at, (_, dtype) in zip(operands, self.operands)]
        for column, lanes in f.vectors(start, stop, self.lanes):
            values = [total(column, lanes)]
            for (extent, dtype), address, scalar in zip(self.operands, operands, scalars):
                if extent is Extent.ALL:
                    values.append(scalar.spread(lanes))
                else:
                    index = column if extent is Extent.COLUMN else offset + column
                    values.append(load_widened(address + dtype.itemsize * index, dtype, lanes))
            y = self._narrowed(apply_steps(self.steps, values)[-1])
            f.store(result + (offset + column) * self.result.itemsize, y)

    def _narrowed(self, y: Value) -> Value:
        if self.result == ml_dtypes.bfloat16:
            return instructions.to_halves(y)
        return y.cast("trunc", I8) if self.result.itemsize == 1 else y
