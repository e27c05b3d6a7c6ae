"""The row of an embedding that stands for padding, which PyTorch leaves out of the gradient."""

from ..ir import Constant
from . import tables
from .module_paths import uses
from .torch_record import TorchRecord, call_of

# On the table of a graph that is being trained; the value is the row's number.
PADDING_ROW = "suture.padding_row"

# Tokenizers number their special tokens first.
_SPECIAL_ROWS = 4


def padding_row(record: TorchRecord, table: Constant) -> int | None:
    """The dynamo exporter records `padding_idx`. In a TorchScript file it shows as the one row that is still zero."""
    lookups = [node for node, k in uses(table) if (node.kind, k) == ("Gather", 0) and not node.attrs.get("axis")]
    if not lookups or len(table.shape) != 2 or not record.is_torch:
        return None
    if record.is_parameter:
        given = {(*call_of(node)[1], "", "", "")[2] if call_of(node)[0] == "embedding" else "" for node in lookups}
        return int(text) if len(given) == 1 and (text := given.pop()).isdecimal() and len(text) < 19 else None
    height, width = table.shape
    if not table.name.endswith("weight") or width < 2:
        return None
    zero = [row for row in range(min(height, _SPECIAL_ROWS)) if not tables.leading(table, width, row * width).any()]
    return zero[0] if len(zero) == 1 and height > 1 else None
