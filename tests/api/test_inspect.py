import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from suture.cli import app
from tests.graph.normalize.cases import one_node
from tests.support import normal, parse

TEXT = """g (float[batch,4] x, string[batch] s) => (float[batch,3] y, string[batch] t) {
    h = MatMul(x, val_7)  k = Mul(h, half)  f = com.microsoft.FastGelu(k)  y = com.example.Mystery(f)
    t = StringConcat(s, s) }"""


@pytest.fixture
def model():
    imports = ', "com.microsoft": 1, "com.example": 1'
    model = parse(TEXT, imports=imports, val_7=normal(4, 3), half=np.float32(0.5))
    model.graph.node[0].name = "/encoder/dense/MatMul"
    return model


def inspect(model, folder, *options):
    onnx.save(model, folder / "model.onnx")
    result = CliRunner().invoke(app, ["inspect", str(folder / "model.onnx"), *options], catch_exceptions=False)
    return json.loads(result.output) if options else result.output


def test_json_holds_the_whole_report(model, tmp_path):
    report = inspect(model, tmp_path, "--json")
    assert report["inputs"][0] == {"name": "x", "type": "float32[batch, 4]", "dtype": "float32", "shape": ["batch", 4]}
    assert report["opsets"] == {"ai.onnx": 21, "com.microsoft": 1, "com.example": 1}
    assert report["ops"]["com.microsoft.FastGelu"] == 1
    assert [(w["name"], w["path"]) for w in report["weights"] if w["parameter"]] == [("val_7", "encoder.dense.weight")]
    assert (report["parameter_count"], report["weight_bytes"]) == (12, 52)
    assert report["unsupported"] == {"com.example.Mystery": ["y"]}
    assert report["host"] == {"StringConcat": ["t"]}


def test_names_cannot_steer_the_terminal_or_fake_a_line(model, tmp_path):
    model.producer_name = model.graph.node[3].name = "\x1b[2J\nunsupported: none"
    text = inspect(model, tmp_path)
    assert "\x1b" not in text
    assert "unsupported: none" not in text.splitlines()
    assert "  val_7  float32[4, 3]  encoder.dense.weight" in text.splitlines()


def test_a_refused_form_is_reported_and_not_raised(tmp_path):
    model, _ = one_node("Attention", [normal(1, 2, 4), normal(4, 12)], num_heads=2, do_rotary=1)
    assert "is not supported with do_rotary=1" in inspect(model, tmp_path)
