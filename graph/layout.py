"""Where weights go when they are stored outside the model's file."""

from dataclasses import dataclass

from .weights import SparseWeight, Weight

_PAGE = 4096
_LARGE_PAGE = 65536
_LARGE_TENSOR = 1 << 20


@dataclass(frozen=True)
class Layout:
    """Tensors of at least `threshold` bytes go to the data file."""

    threshold: int = 1024

    def is_external(self, weight: Weight) -> bool:
        has_raw_form = weight.dtype != object and not isinstance(weight, SparseWeight)
        return has_raw_form and weight.nbytes >= max(self.threshold, 1)


def aligned(offset: int, weight: Weight) -> int:
    """The first offset from `offset` on at which `weight` can be mapped."""
    alignment = _LARGE_PAGE if weight.nbytes >= _LARGE_TENSOR else _PAGE
    return -(-offset // alignment) * alignment
