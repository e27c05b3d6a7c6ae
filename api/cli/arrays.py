"""Files of named arrays."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..graph.errors import InputError
from ..graph.weights.files import replacing


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a `.safetensors` or `.npz` file."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.numpy.load_file(path)
        with open(path, "rb") as file:
            return dict(np.lib.npyio.NpzFile(file))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} as named arrays (.npz or .safetensors): {error}") from None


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
