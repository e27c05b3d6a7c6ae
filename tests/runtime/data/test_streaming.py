import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import optax
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import suture
from suture.data import Reader
from suture.runtime.training import dataset, epochs
from tests.runtime.data.samples import REVIEWS, encoder, save, save_tokenizer, write, write_json_lines
from tests.runtime.training import models

X, Y = models.batch(size=20)


@pytest.mark.parametrize(
    ("path", "store"),
    [
        ("a.npz", np.savez),
        ("a.npz", np.savez_compressed),
        ("a.npz", lambda path, x, **rest: np.savez(path, x=np.asfortranarray(x), **rest)),
        ("a.npz", lambda path, x, **rest: np.savez(path, x=x.astype(">f8"), **rest)),
        ("a.safetensors", lambda path, **arrays: safetensors.numpy.save_file(arrays, path)),
    ],
)
def test_arrays_in_a_file_equal_those_in_memory(path, store):
    store(path, **X, labels=Y, unused=np.zeros(3))
    stored, held = Reader(models.classifier()).read(path), suture.Dataset(X, Y)
    for rows in (slice(3, 30), np.array([19, 0, 7])):
        np.testing.assert_equal(stored[rows], held[rows])
    assert stored.checksum() == held.checksum()


def test_a_file_that_is_cut_short_or_overwritten_is_named():
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 4)})
    with pytest.raises(suture.SutureError, match=r"x\.npy is cut short"):
        Reader(models.classifier()).read("huge.npz")
    np.savez("a.npz", **X, labels=Y)
    data = Reader(models.classifier()).read("a.npz")
    write("a.npz", "")
    with pytest.raises(suture.SutureError, match=r"a\.npz was overwritten"):
        data[:2]


def test_a_bad_row_in_a_late_piece_keeps_its_number(monkeypatch):
    monkeypatch.setattr(dataset, "CHUNK_BYTES", 100)
    with pytest.raises(suture.SutureError, match="the data: row 17: labels"):
        suture.Trainer(models.classifier()).check(suture.Dataset(X, np.where(np.arange(20) == 17, 3, Y)))


@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_computed_order_has_each_row_once(count, seed):
    assert sorted(epochs.shuffled(np.arange(count), count, [seed, 0])) == list(range(count))


def test_a_computed_order_mixes_a_sorted_file():
    first, second = (epochs.shuffled(np.arange(4000), 10**9, [0, epoch]) for epoch in range(2))
    assert np.abs(np.bincount(first // 10**8) - 400).max() < 80
    assert np.abs(np.corrcoef([first[:-1], first[1:], second[1:]]) - np.eye(3)).max() < 0.06


def test_a_run_on_a_file_resumes_to_the_bit(monkeypatch):
    monkeypatch.setattr(epochs, "_MAX_LISTED_ORDER", 0)
    write_json_lines("a.jsonl", [{"text": text, "label": label} for text, label in REVIEWS * 3])

    def run(name, stop_at=None):
        reader = Reader(encoder(), tokenizer=save_tokenizer("words"), head=True)
        data = reader.read("a.jsonl")
        trainer = suture.Trainer(encoder(), reader.loss, optax.adam(0.05), head=reader.head, deterministic=True)

        def evaluate():
            if trainer.step_count == stop_at:
                signal.raise_signal(signal.SIGINT)
            return {"error": abs(trainer.step_count - 2)}

        how = {"evaluate": evaluate, "evaluate_every": 2, "best": f"{name}.best", "report": f"{name}.html"}
        result = suture.fit(trainer, data, batch_size=4, epochs=2, checkpoint=name, progress=False, **how)
        assert (result["step"], result["best_step"], trainer.step_count) == (6, 2, 2)
        return Path(name, "checkpoint.safetensors").read_bytes(), Path(f"{name}.html").read_text()

    with pytest.raises(KeyboardInterrupt):
        run("broken", stop_at=4)
    assert run("broken") == run("whole")


PEAK = """
import atexit, re, suture.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
suture.cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
def test_ten_times_the_data_takes_no_more_memory(suffix):
    import pyarrow.csv
    import pyarrow.parquet

    def peak_megabytes(count):
        path = f"{count}.{suffix}"
        records = [{"text": f"{'good film ' * 20}{n}", "label": n % 2} for n in range(count)]
        table = pyarrow.Table.from_pylist(records)
        names = ("input_ids", "attention_mask", "token_type_ids")
        {
            "csv": lambda: pyarrow.csv.write_csv(table, path),
            "jsonl": lambda: write_json_lines(path, records),
            "parquet": lambda: pyarrow.parquet.write_table(table, path),
            "npz": lambda: np.savez(
                path, **dict.fromkeys(names, np.ones((count, 43), int)), labels=np.arange(count) % 2
            ),
        }[suffix]()
        line = f"train {save(encoder())} --data {path} --tokenizer {save_tokenizer('words')} --head -o a.onnx"
        command = [sys.executable, "-c", PEAK, *line.split(), "--max-steps=3", "--batch-size=4", "--epochs=1"]
        return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]) / 1024

    small, large = peak_megabytes(10_000), peak_megabytes(100_000)
    print(f"{suffix}: {small:.0f} MB, then {large:.0f} MB")
    assert large < small + 15  # the further examples are 90 MB as arrays


@pytest.mark.parametrize(
    ("labels", "classes"), [(["b", "a", "b"], "ab"), ([b"b", b"a", b"b"], "ab"), ([2.0, 1, 2], "12")]
)
def test_an_array_of_labels_may_hold_words(labels, classes):
    np.savez("a.npz", x=X["x"][:3], labels=labels)
    reader = Reader(models.classifier(), head=True)
    with pytest.warns(UserWarning, match="only one example"):
        assert (reader.read("a.npz")[:][1].tolist(), reader.classes) == ([1, 0, 1], [*classes])
