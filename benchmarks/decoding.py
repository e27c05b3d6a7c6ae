"""Greedy decoding of SmolLM2-135M with its key-value cache, by one loop for Suture and onnxruntime."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

import suture

from . import exported

TOKENS = 96
QUESTION = "Tell me a story about a lighthouse."


def decode(session: Any) -> tuple[list[int], list[float]]:
    """The tokens, and the seconds that each took."""
    tokens, stream = [], exported.generate(session, exported.chat_prompt(QUESTION))
    moments = [time.perf_counter()]
    for token in itertools.islice(stream, TOKENS):
        tokens.append(token)
        moments.append(time.perf_counter())
    return tokens, [end - start for start, end in itertools.pairwise(moments)]


def measure(name: str, load: Callable[[str], Any]) -> list[int]:
    path = str(exported.smollm2_with_cache())
    started = time.perf_counter()
    session = load(path)
    loading = time.perf_counter() - started
    tokens, cold = decode(session)
    runs = [decode(session)[1] for _ in range(3)]
    prompt, rate = min(run[0] for run in runs), max(1 / statistics.mean(run[1:]) for run in runs)
    compiles = getattr(session, "compile_count", "")
    print(f"{name:12}{loading:9.1f}{sum(cold):20.1f}{prompt * 1e3:12.0f}{rate:12.1f}{compiles:>10}")
    return tokens


def main() -> None:
    print(f"{'':12}{'load, s':>9}{f'first {TOKENS} tokens, s':>20}{'prompt, ms':>12}{'tokens/s':>12}{'compiles':>10}")
    ours, theirs = measure("suture", suture.compile), measure("onnxruntime", onnxruntime.InferenceSession)
    print("the same tokens" if ours == theirs else "the tokens differ")


if __name__ == "__main__":
    main()
