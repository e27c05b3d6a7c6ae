"""JSON that any parser reads."""

import json
import math
from typing import Any


def strict_json(value: Any) -> str:
    """One line. JSON has no NaN or infinity, so those become null."""
    return json.dumps(_finite(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
