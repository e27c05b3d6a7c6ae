import concurrent.futures
import gc
import resource

import numpy as np

import suture
from suture.runtime.compile import workspace
from tests.passes.cpu.processors import needs_kernels
from tests.support import normal, parse, relative_error

pytestmark = needs_kernels
UP, DOWN = normal(16, 4096), normal(4096, 8)


def wide_in_the_middle():
    text = "g (float[m, 16] x) => (float[m, 8] y) { p = MatMul(x, up) r = Relu(p) y = MatMul(r, down) }"
    return suture.compile(parse(text, up=UP, down=DOWN), device="cpu")


def test_a_call_faults_no_large_temporary_in_and_the_memory_goes_with_the_session():
    session, feed = wide_in_the_middle(), {"x": normal(2500, 16)}  # 10,000 pages in the middle
    session.prepare(feed)
    session(feed)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    session(feed)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000 and session.compile_count == 1
    key = session.device, 64 << 20
    assert key in workspace._by_size
    del session
    gc.collect()
    assert key not in workspace._by_size


def test_threads_and_sessions_never_share_a_buffer_in_use():
    sessions, batches = [wide_in_the_middle() for _ in range(2)], [normal(200, 16, seed=seed) for seed in range(24)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda session, x: session({"x": x})["y"], sessions * 12, batches))
    assert max(relative_error(y, np.maximum(x @ UP, 0) @ DOWN) for x, y in zip(batches, found)) < 1e-6


def test_results_of_any_type_and_size():
    text = """g (float[m, 16] x) => (int4[m, 4096] codes, bool[m, 4096] signs, float[0, 4096] none, float[m, 16] same) {
        p = MatMul(x, up) codes = Cast<to=22>(p) signs = Cast<to=9>(p) none = Slice(p, zero, zero) same = Identity(x)
    }"""
    x, up = np.float32(normal(200, 16) > 1.5), np.float32(UP > 1.5)
    codes, signs, none, same = suture.compile(parse(text, up=up, zero=np.zeros(1, int)), device="cpu").run(
        None, {"x": x}
    )
    assert (codes.astype(int) == x @ up).all() and (signs == (x @ up > 0)).all() and not none.size and (same == x).all()
