import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import suture
from suture.graph.weights.memory import aligned_bytes
from suture.runtime.cache import Cache
from suture.runtime.compile.compiler import MAX_EXECUTABLES
from tests.lowering.tracing.support import compare
from tests.support import normal, parse

PASSING = parse("g (float[n, m] x) => (float[n, m] y, float[n, m] same) { y = Relu(x) same = Identity(x) }")
BASE = normal(4, 6)
LAYOUTS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1::2, 1:4],
    "stride 0": lambda x: np.broadcast_to(x[0], (3, 6)),
    "reversed": lambda x: x[::-1, ::-1],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "empty": lambda x: x[:0],
    "list": lambda x: x.tolist(),
    "jax": jnp.asarray,
    "jax, transposed by DLPack": lambda x: jax.dlpack.from_dlpack(x.T),
}


@pytest.mark.parametrize("earlier", [np.asarray, jnp.asarray], ids=["after NumPy", "after JAX"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_equals_its_contiguous_copy(layout, earlier):
    memory = aligned_bytes(BASE.nbytes).view(BASE.dtype).reshape(BASE.shape)  # so that JAX does not copy it
    memory[:] = BASE
    x = LAYOUTS[layout](memory)
    copy = np.array(x, np.float32, order="C")
    session = suture.compile(PASSING)
    session({"x": earlier(copy)})
    found = session({"x": x})
    np.testing.assert_array_equal(memory, BASE)
    memory[:] = 7  # no output may be a view of the caller's memory
    np.testing.assert_array_equal(found["y"], np.maximum(copy, 0), strict=True)
    np.testing.assert_array_equal(found["same"], copy, strict=True)


@pytest.mark.slow
def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    base = torch.from_numpy(BASE)
    for x in (base.T, base[:, ::2], base.clone().requires_grad_(), torch.complex(base, base).conj().imag):
        np.testing.assert_array_equal(suture.compile(PASSING)({"x": x})["y"], x.relu().detach().numpy())
    half = base.bfloat16().T
    session = suture.compile(parse("g (bfloat16[n, m] x) => (float[n, m] y) { y = Cast<to = 1>(x) }"))
    np.testing.assert_array_equal(session({"x": half})["y"], half.float().numpy())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([2**40], "out of bounds for int32"),
        ([0.5], "expected int32, found float64"),
        (np.array([1]), "expected int32, found int64"),
        (["1"], "expected int32, found string"),
        ([[1], [1, 2]], "inhomogeneous"),
        (None, "found NoneType"),
        ([1, 2], r"expected the shape \[1\], found \[2\]"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(value, message):
    with pytest.raises(suture.SutureError, match=f"input 'x': .*{message}"):
        suture.compile(parse("g (int32[1] x) => (int32[1] y) { y = Neg(x) }"))({"x": value})


def test_64_bit_types_hold_and_jax_is_left_alone():
    model = parse(
        """g (int64[3] n, double[2, 2] x) => (int64[k] tail, double[2, 2] y) {
            far = Add(n, big)
            tail = Slice(far, one, last)
            y = MatMul(x, x)
        }""",
        big=np.int64(2**32),
        one=np.array([1]),
        last=np.array([2**63 - 1]),
    )
    x = normal(2, 2, dtype=np.float64)
    tail, y = suture.compile(model).run(None, {"n": np.arange(3), "x": x})
    np.testing.assert_array_equal(tail, np.array([2**32 + 1, 2**32 + 2]), strict=True)
    np.testing.assert_allclose(y, x @ x, 1e-14, strict=True)
    assert not jax.config.jax_enable_x64
    assert jnp.arange(2).dtype == np.int32


def test_nodes_out_of_order():
    compare(parse("g (float[2] x) => (float[2] y) { y = Neg(z) z = Exp(x) }"), {"x": normal(2)})


@pytest.mark.parametrize("lengths", [MAX_EXECUTABLES + 16, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_many_lengths_keep_a_bounded_number_of_executables(lengths, caplog):
    session = suture.compile(parse(f"g{lengths} (float[n] x) => (float[n] y) {{ y = Neg(x) }}"))
    client = jax.devices()[0].client
    gc.collect()
    before = len(client.live_executables())
    with caplog.at_level(logging.INFO, "suture"):
        for length in range(1, lengths + 1):
            assert session.run(None, {"x": np.ones(length, np.float32)})[0].sum() == -length
    gc.collect()
    assert len(client.live_executables()) - before <= MAX_EXECUTABLES
    assert session.compile_count == lengths == sum("compiled" in message for message in caplog.messages)


@pytest.mark.parametrize(("tail", "pieces"), [("y = Relu(z)", 1), ("y = Compress<axis = 0>(z, keep)", 2)])
def test_eight_threads_share_one_compile(tail, pieces):
    w = normal(16, 21 + pieces)
    model = parse(f"g (float[4, 16] x, bool[4] keep) => (float[n, m] y) {{ z = MatMul(x, w) {tail} }}", w=w)
    session, barrier = suture.compile(model), Barrier(8)

    def work(seed):
        x, keep = normal(4, 16, seed=seed), np.arange(4) != seed % 4
        barrier.wait()
        for _ in range(20):
            expected = np.maximum(x @ w, 0) if pieces == 1 else (x @ w)[keep]
            np.testing.assert_allclose(session({"x": x, "keep": keep})["y"], expected, 1e-4, 1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert session.compile_count == pieces
    assert len({a.unsafe_buffer_pointer() for a in jax.live_arrays() if a.shape == w.shape}) == 1


def test_the_cache_drops_what_was_used_longest_ago():
    class Item:
        pass

    cache = Cache(2)
    first, second = (weakref.ref(cache.get(key, Item)) for key in "ab")
    cache.get("a", Item)
    cache.get("c", Item)
    assert first() is not None
    assert second() is None
