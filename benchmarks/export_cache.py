"""Exported models, kept among the user's caches."""

import os
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "suture-exports"


def cached(name: str, write: Callable[[Path], None]) -> Path:
    """The path of a model that `write` makes on first use."""
    folder = CACHE / name
    if not folder.exists():
        staging = folder.with_name(f"{name}.{os.getpid()}")
        staging.mkdir(parents=True)
        write(staging / "model.onnx")
        staging.rename(folder)
    return folder / "model.onnx"
