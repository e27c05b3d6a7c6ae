"""Writes a file of named arrays."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..graph.weights.files import replacing


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        if path.suffix == ".safetensors":
            file.write(safetensors.numpy.save(dict(arrays)))
            return
        # numpy.savez takes names as keywords, and so cannot write one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array.astype(str) if array.dtype == object else array)
