"""A session repeats its last call without choosing again, which must check and notice all that the long way does."""

import jax.numpy as jnp
import numpy as np
import pytest

import suture
from tests.support import normal, parse

TABLE, W = normal(6, 4), normal(4, 3)
IDS = np.array([[0, 5], [2, 3]])


@pytest.fixture
def session():
    text = """g (int64[?, ?] ids, float[?] s) => (float[?, ?, ?] y) {
        e = Gather(table, ids) h = MatMul(e, w) y = Mul(h, s)
    }"""
    session = suture.compile(parse(text, table=TABLE, w=W))
    session({"ids": IDS, "s": np.ones(3, "f")})
    return session


@pytest.mark.parametrize(
    "ids", [IDS + 0, IDS.T, IDS[::-1], np.broadcast_to(1, (2, 2)), IDS.astype(">i8"), IDS.tolist(), IDS[:1]]
)
def test_other_values_and_layouts_give_their_own_results(session, ids):
    for scale in (np.full(3, 2, "f"), jnp.full(3, 2, "f"), jnp.full(3, 2.0)):
        for _ in range(2):
            found = session({"s": scale, "ids": ids})["y"]
            np.testing.assert_allclose(found, 2 * TABLE[np.asarray(ids)] @ W, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"ids": IDS + 1, "s": np.ones(3, "f")}, "index 6 is out of range"),
        ({"ids": IDS, "s": np.ones(3)}, "expected float32, found float64"),
        ({"ids": IDS}, "missing inputs"),
        ({"ids": IDS, "s": np.ones(3, "f"), "t": IDS}, "no input 't'"),
        ([IDS], "expected a dict"),
    ],
)
def test_bad_inputs_are_still_refused(session, feed, message):
    with pytest.raises(suture.SutureError, match=message):
        session(feed)


def test_a_swap_takes_effect_at_once(session):
    session.update_initializers({"w": 3 * W})
    found = session({"ids": IDS, "s": np.ones(3, "f")})["y"]
    np.testing.assert_allclose(found, 3 * TABLE[IDS] @ W, rtol=1e-5, atol=1e-5)


def test_a_call_that_was_cut_is_not_repeated():
    session = suture.compile(parse("g (bool[3] x) => (int64[1, ?] y) { y = NonZero(x) }"))
    for mask in ([1, 0, 1], [0, 1, 0], [0, 1, 1]):
        np.testing.assert_array_equal(session({"x": np.array(mask, bool)})["y"], np.nonzero(mask))
