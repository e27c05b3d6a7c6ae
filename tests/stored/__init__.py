"""Small files with random weights that the quick tests cannot make: PyTorch's exports, and release 0.1.0's runs."""

from pathlib import Path

FOLDER = Path(__file__).parent
EXPORTERS = ["dynamo", "torchscript"]
