import os

import pytest

from suture.runtime.cards import find_card
from suture.runtime.devices import DeviceError, choose_device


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
