"""The manual's commands at their defaults, on tiny models. onnxruntime runs each export."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import suture
from suture.cli import app, main
from suture.runtime.devices import choose_device
from suture.runtime.training.journal import Journal
from suture.runtime.weights.adapters import with_adapter
from tests.runtime.data import samples
from tests.runtime.data.samples import REVIEWS, ids, save, save_tokenizer, write, write_json_lines
from tests.runtime.training import decoders, models
from tests.support import normal, parse, run_onnxruntime


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["suture", *line.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        assert caught.value.code == status
        return capsys.readouterr().err if status else capsys.readouterr().out

    return run


def encoded(*texts):
    rows = np.array([ids(f"[CLS] {text} [SEP]") for text in texts])
    return {"input_ids": rows, "attention_mask": np.ones_like(rows), "token_type_ids": np.zeros_like(rows)}


def metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def test_an_encoder_and_a_table_make_a_classifier(command):
    save(samples.encoder()), save_tokenizer("words")
    write_json_lines("<b>.jsonl", [{"Text": text, "Label": label} for text, label in REVIEWS * 4])
    write("dev.csv", "text,label\ngood film,pos\nfine day,pos\nawful day,neg\ngood film,neg\nfine day,neg\n")
    line = "train model.onnx --data <b>.jsonl --eval-data dev.csv --tokenizer words --head -o tuned.onnx --json"
    result = json.loads(command(line))
    logits = run_onnxruntime("tuned.onnx", encoded("good film", "fine day", "awful day"))["logits"]
    assert (logits.argmax(1).tolist(), metadata("tuned.onnx")["class_names"]) == ([1, 1, 0], ["neg", "pos"])
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    expected = [-np.log(chances[[0, 1, 2, 0, 1], [1, 1, 0, 0, 0]]).mean(), 3 / 5, 2 / 3]
    np.testing.assert_allclose([result[f"eval_{name}"] for name in ("loss", "accuracy", "f1")], expected, rtol=1e-4)
    page = Path("tuned.report.html").read_text()
    assert (page.count("<polyline"), "Training on &lt;b&gt;.jsonl" in page) == (4, True)

    write("new.txt", "awful day\n\ngood film\nfine day\n")
    printed = command("run tuned.onnx --inputs new.txt --tokenizer words --batch-size 2")
    rows = zip(("line 1\tneg", "line 3\tpos", "line 4\tpos"), chances.max(1)[[2, 0, 1]])
    assert printed == "".join(f"{answer}\t{chance:.4f}\n" for answer, chance in rows)


def test_pairs_make_an_embedding_model(command):
    save(samples.encoder()), save_tokenizer(".")
    pairs = [("sun", "hot"), ("rain", "wet"), ("good", "fine"), ("bad", "awful")]
    write("pairs.csv", "anchor,positive\n" + "".join(f"{first},{second}\n" for first, second in pairs))
    command("train model.onnx --data pairs.csv --head -o tuned.onnx")
    first, second = (run_onnxruntime("tuned.onnx", encoded(*side))["embedding"] for side in zip(*pairs))
    assert (first @ second.T).argmax(1).tolist() == [0, 1, 2, 3]


def test_a_folder_of_pictures_makes_a_classifier(command):
    save(samples.convolutional()), samples.save_pictures("photos")
    command("train model.onnx --data photos/ --head -o tuned.onnx")
    pure = 4 * np.eye(3, dtype=np.float32)[:, :, None, None] * np.ones((8, 8), np.float32) * 0.7 - 1.3
    found = run_onnxruntime("tuned.onnx", {"pixels": pure})["logits"].argmax(1)
    assert [metadata("tuned.onnx")["class_names"][number] for number in found] == ["red", "green", "blue"]
    rows = [line.split("\t") for line in command("run tuned.onnx --inputs photos").splitlines()]
    assert len(rows) == 12
    assert all(place.startswith(f"{name}/") for place, name, _ in rows)


def test_chats_teach_a_decoder_its_answers(command):
    save(samples.decoder()), save_tokenizer("words", is_encoder=False)
    turns = [{"role": "user", "content": "sun"}, {"role": "assistant", "content": "it is hot"}]
    write_json_lines("chats.jsonl", [{"messages": turns}] * 4)
    command("train model.onnx --data chats.jsonl --tokenizer words --lora q_proj -o tuned.onnx")
    rows = np.array([ids("<assistant> it is hot")])
    logits = run_onnxruntime("tuned.onnx", {"input_ids": rows, "attention_mask": np.ones_like(rows)})["logits"]
    assert logits[0].argmax(1).tolist() == ids("it is hot <end>")


@pytest.mark.slow
def test_a_genai_folder_gives_another_and_an_adapter(command):
    save_tokenizer("built", is_encoder=False)
    save(model := decoders.built(packed=True, words=len(samples.WORDS)), "built/model.onnx")
    write("built/genai_config.json", json.dumps({"model": {"type": "llama", "decoder": {"filename": "model.onnx"}}}))
    turns = [{"role": "user", "content": "sun"}, {"role": "assistant", "content": "it is hot"}]
    write_json_lines("chats.jsonl", [{"messages": turns}] * 4)
    line = "train built/model.onnx --data chats.jsonl"
    command(f"{line} --lora v_proj --lora o_proj -o tuned/new.onnx --save-adapter tuned/adapter")
    assert {"genai_config.json", "tokenizer.json", "adapter"} < {path.name for path in Path("tuned").iterdir()}
    rows = np.array([ids("<user> sun <end> <assistant> it is hot")])
    for tuned in ("tuned/new.onnx", with_adapter(model, "tuned/adapter").to_proto()):
        logits = decoders.logits(tuned, {"input_ids": rows, "attention_mask": np.ones_like(rows)})
        assert logits[-4:].argmax(1).tolist() == ids("it is hot <end>")
    for options, message in (
        ("--adapter tuned/adapter --save-adapter tuned/adapter", "one of this run's other files"),
        ("--save-adapter other", "no adapter to save"),
    ):
        with pytest.raises(suture.SutureError, match=message):
            app(f"{line} {options}".split(), standalone_mode=False)


def test_the_best_evaluation_is_exported(command):
    save(models.classifier())
    x = models.batch(size=9)[0]["x"]
    for name, shift in (("train", 0), ("dev", 1)):  # the better it learns, the worse it evaluates
        rows = (",".join(map(str, [*row, "abc"[(k + shift) % 3]])) for k, row in enumerate(x))
        write(f"{name}.csv", "\n".join(["p,q,r,s,label", *rows]))
    line = "train model.onnx --data train.csv --eval-data dev.csv --epochs 20 --lr 0.1 --metrics log -o tuned.onnx"
    result = json.loads(command(f"{line} --keep-best --best-by loss --json"))
    records = [each for each in map(json.loads, Path("log").read_text().splitlines()) if "eval_loss" in each]
    best = min(records, key=lambda each: each["eval_loss"])
    assert result["best_step"] == best["step"] < result["step"]
    logits = run_onnxruntime("tuned.onnx", {"x": x})["logits"]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(9), (np.arange(9) + 1) % 3]
    np.testing.assert_allclose([losses.mean(), result["eval_loss"]], best["eval_loss"], rtol=1e-5)
    assert json.loads(command("run tuned.onnx --inputs dev.csv --json"))["class"] == [
        "abc"[k] for k in logits.argmax(1)
    ]


def test_ctrl_c_without_a_checkpoint_keeps_the_work(command, monkeypatch):
    def interrupt(self, report, add_step=Journal.add_step):
        add_step(self, report)
        if report.step == 2:
            signal.raise_signal(signal.SIGINT)

    save(models.classifier())
    inputs, labels = models.batch(size=32)
    np.savez("a.npz", **inputs, labels=labels)
    line = "train model.onnx --data a.npz --lr 0.1 --no-progress"
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add_step", interrupt)
        patch.setattr(suture.cli.interrupts, "_exit", lambda flush=True: None)
        step = 2 + (choose_device(None).platform == "gpu")  # there the next step has begun when one is recorded
        saved = f"saved at step {step}, and goes on from the checkpoint a.onnx.checkpoint"
        assert saved in command(f"{line} -o a.onnx", 130)
    command(f"{line} -o a.onnx --checkpoint a.onnx.checkpoint"), command(f"{line} -o whole.onnx")
    assert Path("a.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def write_rows(path, labels):
    x = models.batch(size=len(labels))[0]["x"]
    write(path, "\n".join(["p,q,r,s,label", *(",".join(map(str, [*row, label])) for row, label in zip(x, labels))]))


def test_several_labels_at_once_are_not_printed_as_one_class(command):
    save(models.classifier()), write_rows("a.csv", ['"[1,0,1]"', '"[1,1,0]"'])
    command("train model.onnx --data a.csv --head --loss binary_cross_entropy --max-steps 1 -o tuned.onnx")
    assert list(json.loads(command("run tuned.onnx --inputs a.csv --json"))) == ["logits"]


def test_a_new_head_takes_its_teachers_order_of_classes(command):
    save(models.classifier()), write_rows("a.csv", ["no", "yes"])
    suture.save(suture.passes.Pipeline([suture.passes.Head(["yes", "no"])]).run("model.onnx"), "teacher.onnx")
    command("train model.onnx --data a.csv --head --teacher teacher.onnx --max-steps 1 -o tuned.onnx")
    assert metadata("tuned.onnx")["class_names"] == ["yes", "no"]


def test_the_current_folder_is_no_file_to_export_to(command):
    save(models.classifier()), write_rows("a.csv", [0, 1])
    command("train model.onnx --data a.csv -o .", "error: cannot write .: it is a folder")


@pytest.mark.parametrize("labels", [{}, {"labels": np.array([[-100, 2, 3]])}])
def test_a_decoders_arrays_teach_the_next_token(command, labels):
    save(model := decoders.built())
    tokens = {"input_ids": np.array([[1, 2, 3]]), "attention_mask": np.ones((1, 3), np.int64)}
    np.savez("a.npz", **tokens, **labels)
    result = json.loads(command("train model.onnx --data a.npz --lora v_proj --max-steps 1 --save-adapter . --json"))
    np.testing.assert_allclose(result["loss"], decoders.next_token_loss(model, tokens), rtol=1e-4)
    assert Path("adapter_config.json").exists()


def test_a_head_pools_for_one_label_whatever_the_tensors_are_named(command):
    text = "g (int64[n, t] x) => (float[n, t, 6] y) { words = Gather(table, x) y = MatMul(words, w) }"
    save(parse(text, table=normal(len(samples.WORDS), 6), w=normal(6, 6))), save_tokenizer(".")
    write("a.csv", "text,label\ngood day,1\nbad,2\n")
    command("train model.onnx --data a.csv --tokenizer . --head --max-length 4 -o tuned.onnx")
    assert json.loads(command("run tuned.onnx --inputs a.csv --json"))["class"] == ["1", "2"]
