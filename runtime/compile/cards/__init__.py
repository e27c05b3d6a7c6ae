"""GPUs that can be compiled for without being there. Each `.txtpb` file holds one's hardware figures."""

import functools
import importlib.metadata
import importlib.resources
import re
from dataclasses import dataclass

import jax
from jax.experimental import topologies

from ....graph.errors import OptionError
from ....passes.gpu.speeds import H100, Speeds
from ...devices import Device, DeviceError, start_jax

_PLUGIN = "jax-cuda13-pjrt"
_SPEEDS = {"h100": H100}


@dataclass(frozen=True)
class Card:
    """A GPU that compiles, and runs nothing."""

    device: Device
    memory_bytes: int
    speeds: Speeds


@functools.cache
def find_card(name: str) -> Card:
    files = {file.name.removesuffix(".txtpb"): file for file in importlib.resources.files(__name__).iterdir()}
    names = sorted(stem for stem, file in files.items() if stem != file.name)
    if str(name).lower() not in names:
        raise OptionError(f"there is no target {name!r}; the targets are {', '.join(names)}")
    figures = files[name.lower()].read_text()
    _check_plugin()
    start_jax()
    try:
        topology = topologies.get_topology_desc(name, "cuda", topology="1x1x1", target_config=figures)
    except (NotImplementedError, RuntimeError) as error:
        raise DeviceError(
            f"JAX has not loaded its CUDA plugin ({error}). On a machine with no GPU, set JAX_PLATFORMS=cpu, or call "
            "Suture before anything else starts JAX."
        ) from None
    return Card(topology.devices[0], int(re.findall(r"device_memory_size: (\d+)", figures)[0]), _SPEEDS[name.lower()])


def _check_plugin() -> None:
    """A plugin of another version than jaxlib's can crash the process."""
    try:
        found = importlib.metadata.version(_PLUGIN)
    except importlib.metadata.PackageNotFoundError:
        raise DeviceError("compiling for a GPU needs XLA's CUDA plugin: install Suture's cuda-compile extra") from None
    if found != jax.lib.__version__:
        raise DeviceError(
            f"{_PLUGIN} is {found}, but jaxlib is {jax.lib.__version__}: install Suture's cuda-compile extra"
        )
