"""Counts of n-grams of integer tokens."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array
from .features import find
from .numerics import chosen


def _match(grams: np.ndarray, tokens: Sequence[Array]) -> Array:
    """Which row of `grams` each n-gram is, or -1. It narrows the candidates down one token at a time."""
    prefixes, found = np.zeros(len(grams), np.int64), jnp.zeros(tokens[0].shape, np.int64)
    for column, token in zip(grams.T, tokens):
        vocabulary, ids = np.unique(column, return_inverse=True)
        longer, prefixes = np.unique(prefixes * len(vocabulary) + ids, return_inverse=True)
        token_id = find(vocabulary, token)
        found = find(longer, jnp.where(token_id < 0, -1, found * len(vocabulary) + token_id))
    return find(prefixes, found)


@lowers("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    weights: list[float] | None = None,
) -> Array:
    rows = jnp.atleast_2d(x).astype(np.int64)
    counts, first = jnp.zeros((len(rows), len(ngram_indexes)), np.float32), 0
    for n, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, n)
        for gap in range(1, 2 if n == 1 else min(max_skip_count + 2, rows.shape[1])):
            starts = rows.shape[1] - (n - 1) * gap
            if grams.size and starts > 0 and min_gram_length <= n <= max_gram_length:
                found = _match(grams, [rows[:, k * gap : k * gap + starts] for k in range(n)])
                counts = counts.at[jnp.arange(len(rows))[:, None], first + found].add((found >= 0).astype(np.float32))
        first += len(grams)
    columns = np.array(ngram_indexes)
    counts = jnp.zeros((len(rows), columns.max() + 1), np.float32).at[:, columns].add(counts)
    weight = np.array(weights or 1, np.float32)
    scores = chosen("mode", mode, {"TF": counts, "IDF": jnp.minimum(counts, 1) * weight, "TFIDF": counts * weight})
    return scores if x.ndim == 2 else scores[0]
