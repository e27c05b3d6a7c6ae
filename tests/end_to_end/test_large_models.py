"""Models past protobuf's limit, and real exports. Memory is measured in a fresh process."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import suture
from benchmarks.weights import FEED, in_fresh_process, measure, write_variants
from suture import passes
from tests.graph.models import places
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

pytestmark = pytest.mark.slow

ALL_PASSES = "simplify,gradient{of=y,wrt=x},share-initializers,layout-external-data,assign-streams"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def write_large(model, shapes, path):
    """Gives `model` these weights, written a few rows at a time and at odd offsets. No two are equal."""
    with open(f"{path}.bin", "wb") as file:
        for seed, (name, (rows, columns)) in enumerate(shapes.items()):
            tensor = model.graph.initializer.add(name=name, dims=[rows, columns], data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            file.write(bytes(4))
            for key, value in {"location": f"{path.name}.bin", "offset": file.tell()}.items():
                tensor.external_data.add(key=key, value=str(value))
            block = normal(67, columns, seed=seed) / np.float32(rows**0.5)
            for start in range(0, rows, len(block)):
                file.write(np.roll(block, start, 1)[: rows - start].tobytes())
    path.write_bytes(model.SerializeToString())
    return path


def peak_megabytes_of_passes(source, pipeline, target, dump_dir=None):
    model = suture.load(source)
    model.layout = None  # so that `save` has to see the need itself
    suture.save(passes.Pipeline(pipeline).run(model, dump_dir), target)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def transformer(layers, width):
    body, shapes = ["h0 = Identity(x)"], {}
    for i in range(layers):
        shapes |= {f"w{name}{i}": (width, width) for name in "qkvo"}
        shapes |= {f"up{i}": (width, 4 * width), f"down{i}": (4 * width, width)}
        body.append(f"""
            n{i} = LayerNormalization(h{i}, gain)
            q{i} = MatMul(n{i}, wq{i})  k{i} = MatMul(n{i}, wk{i})  v{i} = MatMul(n{i}, wv{i})
            kt{i} = Transpose(k{i})  s{i} = MatMul(q{i}, kt{i})  scaled{i} = Mul(s{i}, scale)  p{i} = Softmax(scaled{i})
            c{i} = MatMul(p{i}, v{i})  o{i} = MatMul(c{i}, wo{i})  r{i} = Add(h{i}, o{i})
            m{i} = LayerNormalization(r{i}, gain)
            u{i} = MatMul(m{i}, up{i})  g{i} = Gelu(u{i})  d{i} = MatMul(g{i}, down{i})  h{i + 1} = Add(r{i}, d{i})""")
    text = f"g (float[n, {width}] x) => (float[n, {width}] y) {{{' '.join(body)} y = Identity(h{layers})}}"
    return parse(text, gain=np.ones(width, np.float32), scale=np.float32(width**-0.5)), shapes


def test_a_transformer_of_over_4_gb_passes_and_saves_in_under_1_gb(folder):
    source = write_large(*transformer(21, 2048), folder / "source.onnx")
    peak = in_fresh_process(peak_megabytes_of_passes, source, ALL_PASSES, path := folder / "m.onnx", folder / "dump")
    size = Path(f"{path}.data").stat().st_size
    print(f"{size / 1e9:.2f} GB saved, and dumped, at a peak of {peak:.0f} MB")
    assert size > 4e9 and peak < 1000
    shutil.rmtree(folder / "dump")
    Path(f"{source}.bin").unlink()
    feed = {"x": normal(4, 2048), "y_grad": normal(4, 2048, seed=1)}
    assert_same_outputs(suture.compile(path)(feed), run_onnxruntime(path, feed), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("count", "rows"), [(1, 140_400), (3, 48_900)], ids=["2.3 GB", "three of 0.8 GB"])
def test_huge_tensors_load_differentiate_save_and_reload(folder, count, rows):
    names = [f"w{index}" for index in range(count)]
    body = " ".join(f"{name}_out = MatMul(x, {name})" for name in names)
    model = parse(f"g (float[1, {rows}] x) => (float[1, 4096] y) {{{body} y = Sum({'_out, '.join(names)}_out)}}")
    source = write_large(model, dict.fromkeys(names, (rows, 4096)), folder / "source.onnx")
    path = folder / "m.onnx"
    assert in_fresh_process(peak_megabytes_of_passes, source, "gradient{of=y,wrt=x}", path) < 500
    assert sum(place[2] for place in places(path).values()) > 2**31
    x, cotangent = normal(1, rows), normal(1, 4096)
    weights = [tensor.values for tensor in suture.load(source).initializers.values()]
    expected = {"y": 0, "x_grad": np.zeros_like(x)}
    for weight in weights:
        for start in range(0, rows, 4096):
            part = weight[start : start + 4096]
            expected["y"] = expected["y"] + x[:, start : start + 4096] @ part
            expected["x_grad"][:, start : start + 4096] += cotangent @ part.T
    assert_same_outputs(suture.compile(path)({"x": x, "y_grad": cotangent}), expected, rtol=1e-3, atol=1e-3)


def export(name, exporter):
    return pytest.importorskip("benchmarks.models").export(name, exporter, pretrained=True)


def test_distilgpt2s_tied_embedding_is_stored_once(folder):
    source = export("distilgpt2", "torchscript")
    suture.save(passes.Pipeline([passes.ShareInitializers()]).run(source), path := folder / "m.onnx")
    print(source.stat().st_size, path.stat().st_size)
    assert source.stat().st_size > 480e6 and path.stat().st_size < 330e6
    expected = run_onnxruntime(source, FEED)
    for found in (run_onnxruntime(path, FEED), suture.compile(path)(FEED)):
        assert_same_outputs(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_twenty_robertas_take_little_more_than_one(folder, exporter):
    paths = write_variants(export("roberta", exporter), folder, 20)
    _, megabytes, results = in_fresh_process(measure, "suture", paths)
    print(f"{exporter}: one {megabytes[0]:.0f} MB, twenty {megabytes[-1]:.0f} MB")
    assert megabytes[-1] < 1.2 * megabytes[0]
    np.testing.assert_allclose(results[-1], run_onnxruntime(paths[-1], FEED)["logits"], atol=1e-4)
