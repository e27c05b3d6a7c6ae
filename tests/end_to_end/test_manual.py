"""Runs the Python blocks of the README and the docs. Blocks fenced as `py` need more than this folder has."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import normal, parse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def small_classifier():
    shapes = {"encoder.weight": (4, 8), "encoder.bias": (8,), "classifier.weight": (3, 8), "classifier.bias": (3,)}
    text = """classifier (float[batch, 4] x) => (float[batch, 3] logits) {
        product = MatMul(x, "encoder.weight")
        shifted = Add(product, "encoder.bias")
        hidden = Relu(shifted)
        logits = Gemm<transB = 1>(hidden, "classifier.weight", "classifier.bias")
    }"""
    return parse(text, **{name: normal(*shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_classifier(), "model.onnx")
    namespace = {"__name__": __name__, "np": np, "x": normal(6, 4), "labels": np.arange(6) % 3}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
    assert "suture" in namespace or "passes" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!http)([^)#\s]+)[^)]*\)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
