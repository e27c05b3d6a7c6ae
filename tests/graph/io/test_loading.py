"""Where external data may lie, and files that are not what they should be."""

import copy
import json
import os
import pickle
import random
import re

import huggingface_hub
import ml_dtypes
import numpy as np
import onnx
import pytest

import suture
from suture.graph import listing
from suture.graph.io.safetensors import read_safetensors
from tests.graph.io.test_round_trip import MODELS
from tests.graph.models import assert_computes, refer, two_layers, values_of, write
from tests.support import normal, parse

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16384\n"
ROUNDS = int(os.environ.get("SUTURE_FUZZ_ROUNDS", 150))
BASE = normal(64, 64).tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (two_layers().SerializeToString()[:9000], "truncated"),
        (two_layers().SerializeToString()[:-2], "truncated"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not an ONNX file"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX file"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "no graph"),
        (os.mkdir, "a folder"),
        (os.mkfifo, "not a regular file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    path = tmp_path / "bad.onnx"
    if content is not None:
        content(path) if callable(content) else path.write_bytes(content)
    with pytest.raises(suture.SutureError, match=rf"bad\.onnx: .*{message}"):
        suture.load(path)


@pytest.mark.parametrize("source", [None, 3, {}, "a\0b"])
def test_what_is_no_model(source):
    with pytest.raises(suture.SutureError, match="expected a path"):
        suture.load(source)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "sub/../../outside.bin"}, "outside the model's folder"),
        ({"location": "..\\outside.bin"}, "outside the model's folder"),
        ({"location": "{root}/outside.bin"}, "outside the model's folder"),
        ({"location": "{root}/model/w.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "a link to .* outside the model's folder"),
        ({"location": "linked/outside.bin"}, "a link to .* outside the model's folder"),
        ({"location": "loop.bin"}, "cannot be read"),
        ({"location": "missing.bin"}, "'missing.bin', which is missing"),
        ({"location": "sub"}, "a folder"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "w\0.bin"}, "not a file name"),
        ({}, "not a file name"),
        ({"location": "w.bin", "offset": 1}, "bytes 1 to 16385 of .*w.bin, which has 16384"),
        ({"location": "w.bin", "offset": -1}, "offset '-1'"),
        ({"location": "w.bin", "offset": "1e3"}, "offset '1e3'"),
        ({"location": "w.bin", "length": ""}, "length ''"),
        ({"location": "w.bin", "length": 16380}, r"float32\[64, 64\]: expected 16384 bytes, found 16380"),
    ],
)
def test_bad_external_data_is_refused_by_name(tmp_path, entries, message):
    (folder := tmp_path / "model").mkdir()
    (folder / "sub").mkdir()
    for path in (tmp_path / "outside.bin", folder / "w.bin"):
        path.write_bytes(BASE)
    for name, target in {"link.bin": "../outside.bin", "linked": "..", "loop.bin": "loop.bin"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    model = refer(two_layers(), "base", **{key: str(value).format(root=tmp_path) for key, value in entries.items()})
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(suture.SutureError, match=f"tensor 'base' .*{message}"):
        suture.load(folder / "m.onnx")


def test_data_that_is_a_git_lfs_pointer(tmp_path):
    path = write(two_layers(), tmp_path / "m.onnx", external=True)
    (tmp_path / "m.onnx.data").write_bytes(LFS_POINTER)
    with pytest.raises(suture.SutureError, match=r"m\.onnx\.data is a Git LFS pointer"):
        suture.load(path)


@pytest.mark.parametrize("index", range(3))
def test_embedded_data_that_disagrees_with_the_shape(index):
    model = two_layers()
    model.graph.initializer[index].dims[0] += 1
    with pytest.raises(suture.SutureError, match=f"'{model.graph.initializer[index].name}'.* expected .* found"):
        suture.load(model.SerializeToString())


@pytest.mark.parametrize("offset", [0, 1, 7, 4100])
def test_external_data_at_odd_offsets(tmp_path, mapped, offset):
    values = values_of(model := two_layers(50 + offset))
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "w.bin").write_bytes(bytes(offset) + values["base"].tobytes() + b"more")
    (tmp_path / "m.onnx").write_bytes(refer(model, "base", location="./sub/w.bin", offset=offset).SerializeToString())
    assert_computes(suture.compile(tmp_path / "m.onnx"), values)


@pytest.mark.parametrize("form", [bytes, onnx.ModelProto.FromString])
def test_a_model_in_memory_needs_a_base_folder(tmp_path, monkeypatch, form):
    source = form(write(two_layers(), tmp_path / "m.onnx", external=True).read_bytes())
    assert_computes(suture.compile(suture.load(source, base_dir=tmp_path)), values_of(two_layers()))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(suture.SutureError, match="base_dir"):
        suture.load(source)


def test_a_link_to_a_model_finds_the_data_beside_its_target(tmp_path):
    (tmp_path / "current.onnx").symlink_to(write(two_layers(), tmp_path / "v3" / "m.onnx", external=True))
    assert_computes(suture.compile(tmp_path / "current.onnx"), values_of(two_layers()))


class Cache:
    """A Hugging Face cache that `download` fills, as the client does."""

    def __init__(self, root):
        self.remote = write(two_layers(), root / "remote" / "onnx" / "model.onnx", external=True).parents[1]
        self.blobs = root / "hub" / "models--org--repo" / "blobs"
        self.snapshot = self.blobs.parent / "snapshots" / "c0ffee"
        self.requests = []
        for folder in (self.blobs, self.snapshot / "onnx"):
            folder.mkdir(parents=True)

    def download(self, repository, name, revision=None, repo_type=None):
        self.requests.append((repository, name, revision))
        (blob := self.blobs / str(len(self.requests))).write_bytes((self.remote / name).read_bytes())
        (self.snapshot / name).symlink_to(f"../../../blobs/{blob.name}")
        return str(self.snapshot / name)


def test_a_cache_of_links_loads_and_its_blobs_are_never_written(tmp_path):
    cache = Cache(tmp_path)
    path, _ = (cache.download("org/repo", f"onnx/{name}") for name in ("model.onnx", "model.onnx.data"))
    blobs = {blob: blob.read_bytes() for blob in cache.blobs.iterdir()}
    for model in (path, suture.load(blobs[cache.blobs / "1"], base_dir=cache.snapshot / "onnx")):
        assert_computes(suture.compile(model), values_of(two_layers()))
    suture.save(two_layers(60), path, external_data=True)
    assert {blob: blob.read_bytes() for blob in cache.blobs.iterdir()} == blobs
    assert_computes(suture.compile(path), values_of(two_layers(60)))


def test_a_blob_that_links_out_of_the_cache_is_refused(tmp_path):
    cache = Cache(tmp_path)
    path, _ = (cache.download("org/repo", f"onnx/{name}") for name in ("model.onnx", "model.onnx.data"))
    (cache.blobs / "2").unlink()
    (cache.blobs / "2").symlink_to(cache.remote / "onnx" / "model.onnx.data")
    with pytest.raises(suture.SutureError, match="outside the model's folder"):
        suture.load(path)


def test_the_hub_gives_external_data_from_the_same_commit(tmp_path, monkeypatch):
    cache = Cache(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cache.download)
    assert_computes(suture.compile("hf://org/repo@v1/onnx/model.onnx"), values_of(two_layers()))
    assert cache.requests == [("org/repo", "onnx/model.onnx", "v1"), ("org/repo", "onnx/model.onnx.data", "c0ffee")]
    for address, message in {"hf://org/repo": "expected hf://", "hf://org/repo/no.onnx": "cannot download no"}.items():
        with pytest.raises(suture.SutureError, match=message):
            suture.load(address)


@pytest.mark.parametrize(
    "address, expected",
    [
        ("models/org/repo/m.onnx", ("org/repo", "m.onnx", None, "model")),
        ("datasets/org/repo/a/m@1.onnx", ("org/repo", "a/m@1.onnx", None, "dataset")),
        ("org/repo@feature%2Fx/m.onnx", ("org/repo", "m.onnx", "feature/x", "model")),
        ("org/repo@refs/convert/onnx/m.onnx", ("org/repo", "m.onnx", "refs/convert/onnx", "model")),
    ],
)
def test_hub_addresses_mean_what_they_do_to_its_client(address, expected, tmp_path, monkeypatch):
    def download(repository, name, revision, repo_type):
        assert (repository, name, revision, repo_type) == expected
        return write(two_layers(), tmp_path / "m.onnx")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert set(suture.load(f"hf://{address}").initializers) == set(values_of(two_layers()))


def test_an_external_length_of_zero_means_as_long_as_the_shape_needs(tmp_path):
    model = onnx.load(path := write(two_layers(), tmp_path / "m.onnx", external=True), load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "0" if entry.key == "length" else entry.value
    path.write_bytes(model.SerializeToString())
    assert_computes(suture.compile(path), values_of(two_layers()))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("make", MODELS)
def test_a_model_can_be_pickled_and_copied(clone, make, tmp_path, mapped):
    suture.save(make(), path := tmp_path / "m.onnx", external_data=True)
    twin = clone(model := suture.load(path))
    assert (twin.to_proto(), twin.layout) == (model.to_proto(), model.layout)
    assert not set(twin.graph.nodes) & set(model.graph.nodes)


def test_a_long_model_can_be_pickled():
    nodes = " ".join(f"t{k + 1} = Neg(t{k})" for k in range(2000))
    model = suture.load(parse(f"g (float[1] t0) => (float[1] t2000) {{ {nodes} }}"))
    assert pickle.loads(pickle.dumps(model)).to_proto() == model.to_proto()


@pytest.mark.parametrize("name, dtype", [("F8_E4M3FNUZ", "float8_e4m3fnuz"), ("F8_E5M2FNUZ", "float8_e5m2fnuz")])
def test_safetensors_without_a_negative_zero(name, dtype, tmp_path):
    values = np.array([1, -0.5], getattr(ml_dtypes, dtype))
    header = json.dumps({"w": {"dtype": name, "shape": [2], "data_offsets": [0, 2]}}).encode()
    (path := tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values.tobytes())
    np.testing.assert_array_equal(read_safetensors(path)["w"].load(), values, strict=True)


def mutated(data, rng):
    """Changes bytes of the structure. Most of a file is weights, where any value is valid."""
    data = bytearray(data)
    # Names and numbers stand among the tags and lengths.
    near = [match.start() for match in re.finditer(rb"[a-zA-Z_]{3}|[\x01-\x7f]{8}", data)]
    for _ in range(rng.randint(1, 3)):
        position = (rng.choice(near) + rng.randrange(-8, 8)) % len(data)
        if rng.random() < 0.1:
            del data[position : position + rng.choice([1, 50])]
        else:
            data[position] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(32), rng.randrange(256)])
    return bytes(data)


@pytest.mark.parametrize("make", MODELS)
def test_a_mutated_file_gives_a_model_or_a_suture_error(tmp_path, make):
    suture.save(make(), path := tmp_path / "m.onnx", external_data=True)
    rng, outcomes = random.Random(0), set()
    for original in (path.read_bytes(), make().SerializeToString()):
        for _ in range(ROUNDS):
            try:
                model = suture.load(mutated(original, rng), base_dir=tmp_path)
                listing(model)
                model.to_proto()
                for tensor in model.initializers.values():
                    assert np.shape(tensor.values) == tuple(tensor.shape)
                outcomes.add("loaded")
            except suture.SutureError:
                outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}
