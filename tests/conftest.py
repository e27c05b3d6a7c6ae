import os
import signal

import jax
import pytest
from hypothesis import HealthCheck, settings

from suture.graph.weights import files
from suture.runtime.compile.cards import find_card
from suture.runtime.devices import DeviceError, choose_device, start_jax

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SUTURE_CACHE"] = "off"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    # If a test started JAX by itself first, the plugin that compiles for a GPU would not load without a driver.
    start_jax()
    if choose_device(None).platform == "gpu":  # where JAX would round the products of an oracle to TF32
        jax.config.update("jax_default_matmul_precision", "highest")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and choose_device(None).platform != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def h100():
    """An H100 to compile for."""
    try:
        return find_card("h100")
    except DeviceError as error:
        if os.environ.get("SUTURE_REQUIRE_CUDA_COMPILE"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def mapped(monkeypatch):
    """Treats every file as a large one, which is mapped."""
    monkeypatch.setattr(files, "COPIED_BYTES", 0)
