"""The package as users install it, run outside the checkout."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.end_to_end.test_manual import ROOT, small_classifier
from tests.support import normal, run_onnxruntime

pytestmark = pytest.mark.slow

JOB = """
import numpy as np, optax, suture
assert "site-packages" in suture.__file__
data = np.load("data.npz")
pipeline = suture.passes.Pipeline("simplify,gradient,share-initializers,layout-external-data,assign-streams")
pipeline.run("model.onnx", "dump")
trainer = suture.Trainer("model.onnx", loss="cross_entropy", optimizer=optax.adamw(0.1))
losses = [trainer.step({"x": data["x"]}, np.arange(6) % 3) for _ in range(20)]
assert losses[-1] < losses[0] / 2
trainer.export("tuned.onnx")
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(source, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", requirement)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "environment")
    scripts = Path(tmp_path, "environment", "bin")
    run(scripts / "pip", "install", "-q", requirement)
    onnx.save(small_classifier(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(6, 4))
    run(scripts / "python", "-c", JOB)
    run(scripts / "suture", "run", "tuned.onnx", "--inputs", "data.npz", "-o", "out.npz")
    expected = run_onnxruntime(tmp_path / "tuned.onnx", {"x": normal(6, 4)})["logits"]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["logits"], expected, atol=1e-5)
