import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy

import suture
from suture.cli import main
from tests.support import normal, parse, run_onnxruntime


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[batch, 4] x) => (float[batch, 3] file) { h = MatMul(x, w)\n file = Sqrt(h) }"
    onnx.save(parse(text, w=np.abs(normal(4, 3))), "model.onnx")
    np.savez("in.npz", x=np.abs(normal(2, 4)))
    np.savez("negative.npz", x=-np.abs(normal(2, 4)))
    np.savez("wrong.npz", x=normal(2, 5))
    (tmp_path / "empty").touch()


@pytest.fixture
def command(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["suture", *line.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, capsys.readouterr().out

    return run


def test_run_writes_the_outputs_and_any_tensor(command):
    assert command("run model.onnx --inputs in.npz --tensor h -o out.npz") == (
        0,
        "file: float32[2, 3]\nh: float32[2, 3]\n",
    )
    expected, found = run_onnxruntime("model.onnx", dict(np.load("in.npz")))["file"], np.load("out.npz")
    np.testing.assert_allclose(found["file"], expected, 1e-6)
    np.testing.assert_allclose(found["h"], expected**2, 1e-6)
    np.testing.assert_allclose(json.loads(command("run model.onnx --inputs in.npz --json")[1])["file"], expected, 1e-6)


def test_json_has_null_for_nan(command):
    printed = command("run model.onnx --inputs negative.npz --json")[1]
    assert json.loads(printed, parse_constant=pytest.fail) == {"file": [[None] * 3] * 2}


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx --inputs in.npz -o model.onnx",
        "run link.onnx --inputs in.npz -o ./model.onnx",
        "run model.onnx --inputs in.npz -o in.npz",
        "run external.onnx --inputs in.npz -o big.onnx.data",
        "opt model.onnx -o model.onnx",
        "opt external.onnx -o big.onnx",
        "opt 01-simplify.onnx --dump-dir .",
        "train model.onnx --data in.npz --initializers w.safetensors --save-parameters w.safetensors",
        "train model.onnx --data w.safetensors --checkpoint w.safetensors",
        "train external.onnx --data in.npz --metrics big.onnx.data",
    ],
)
def test_no_command_overwrites_its_input(command, line, tmp_path):
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    suture.save("model.onnx", "01-simplify.onnx")
    safetensors.numpy.save_file({"w": normal(4, 3)}, "w.safetensors")
    options = {"save_as_external_data": True, "location": "big.onnx.data", "size_threshold": 0}
    onnx.save(onnx.load("model.onnx"), "external.onnx", **options)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "name another" in command(line)[0]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_opt_prints_saves_and_dumps(command):
    assert "h = MatMul(x, w)" in command("opt model.onnx")[1]
    code, summary = command("opt model.onnx --passes simplify,gradient{wrt=w} -o gradient.onnx --dump-dir dump")
    assert (code, "02-gradient" in summary) == (0, True)
    assert [tensor.name for tensor in suture.load("gradient.onnx").graph.outputs] == ["file", "w_grad"]


def test_debug_exits_with_one_on_a_finding(command):
    assert command("debug model.onnx --inputs in.npz")[0] == 0
    code, output = command("debug model.onnx --inputs negative.npz --nan --json")
    assert (code, json.loads(output)["op"]) == (1, "Sqrt")


def test_bench_times_both_runtimes(command):
    results = json.loads(command("bench model.onnx --shape batch=2 --seconds 0 --json")[1])
    assert {name: result["runs"] for name, result in results.items()} == {"suture": 3, "onnxruntime": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx", "missing.onnx: No such file"),
        ("opt empty", "empty"),
        ("opt in.npz", "not an ONNX"),
        ("run model.onnx", "missing inputs: 'x' (float32[batch, 4])"),
        ("run model.onnx --inputs empty", "cannot read empty"),
        ("run model.onnx --inputs wrong.npz", "found [2, 5]"),
        ("run model.onnx --inputs in.npz --tensor hh", "Did you mean 'h'"),
        ("run model.onnx --inputs in.npz --device tpu", "no device 'tpu'"),
        ("run model.onnx --inputs in.npz -o missing/out.npz", "cannot write missing/out.npz"),
        ("opt model.onnx --dump-dir empty", "cannot dump to empty"),
        ("bench model.onnx", "batch"),
    ],
)
def test_bad_input_gets_one_message(command, line, message):
    code, _ = command(line)
    assert code.startswith("error: ")
    assert message in code


@pytest.mark.parametrize(("arguments", "unwanted"), [("--help", "numpy"), ("opt model.onnx", "jax")])
def test_commands_import_only_what_they_need(arguments, unwanted):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "suture", *arguments.split()], capture_output=True)
    assert done.returncode == 0
    assert unwanted not in [line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()]
