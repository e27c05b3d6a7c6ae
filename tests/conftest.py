import os
import signal

from hypothesis import HealthCheck, settings

from suture.runtime.devices import start_jax

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SUTURE_CACHE"] = "off"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    # If a test started JAX by itself first, the plugin that compiles for a GPU would not load without a driver.
    start_jax()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
