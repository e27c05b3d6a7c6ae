"""Text to speech, whose output length is predicted from the input: first call and steady time beside onnxruntime."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import suture

Feed = dict[str, np.ndarray]


def piper_path() -> str:
    return hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def kokoro_path() -> str:
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")


def piper_feed(length: int) -> Feed:
    """Random phonemes, with both noise scales at zero."""
    phonemes = np.random.default_rng(length).integers(14, 60, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def kokoro_feed(length: int) -> Feed:
    """Random phonemes in a random voice."""
    rng = np.random.default_rng(length)
    ids = np.pad(rng.integers(43, 69, (1, length - 2)), [(0, 0), (1, 1)])
    return {"input_ids": ids, "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32), "speed": np.float32([1])}


def first_and_steady(make_session: Callable[[str], Any], path: str, feed: Feed) -> tuple[Any, float, float]:
    """The session, the seconds from the file to the first result, and the best of three later calls."""
    started = time.perf_counter()
    session = make_session(path)
    times = []
    for _ in range(4):
        session.run(None, feed)
        times.append(time.perf_counter() - started)
        started = time.perf_counter()
    return session, times[0], min(times[1:])


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    print(
        f"{'model':18} {'first s':>8} {'steady ms':>10} {'compiles':>9} | onnxruntime {'first s':>8} {'steady ms':>10}"
    )
    for name, path, feed in (
        ("Piper, 64 ids", piper_path(), piper_feed(64)),
        ("Kokoro, 16 ids", kokoro_path(), kokoro_feed(16)),
    ):
        session, first, steady = first_and_steady(suture.compile, path, feed)
        _, peer_first, peer_steady = first_and_steady(onnxruntime.InferenceSession, path, feed)
        ours = f"{first:8.1f} {steady * 1e3:10.0f} {session.compile_count:9}"
        print(f"{name:18} {ours} | {'':11} {peer_first:8.1f} {peer_steady * 1e3:10.0f}")


if __name__ == "__main__":
    main()
