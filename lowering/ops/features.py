"""The numeric feature transforms and linear models of classical machine learning."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..context import Array
from ..registry import lowers
from .indexing import require_within
from .numerics import chosen, root

POST_TRANSFORMS = {
    "NONE": lambda scores: scores,
    "SOFTMAX": jax.nn.softmax,
    "LOGISTIC": jax.nn.sigmoid,
    "SOFTMAX_ZERO": lambda scores: jax.nn.softmax(scores, where=scores != 0),
    "PROBIT": jax.scipy.special.ndtri,
}
_LISTED_TYPES = {"floats": np.float32, "int64s": np.int64}


def find(keys: np.ndarray, values: Array) -> Array:
    """The position of each value among `keys`, the last if it is repeated, or -1. NaN finds NaN."""
    if not keys.size:
        return jnp.full(values.shape, -1, np.int64)
    order = np.argsort(keys, kind="stable")
    ordered = jnp.asarray(keys[order])
    place = jnp.searchsorted(ordered, values, side="right", method="compare_all" if len(keys) < 32 else "scan") - 1
    is_found = (ordered[place] == values) | (jnp.isnan(ordered[place]) & jnp.isnan(values))
    return jnp.where(is_found, jnp.asarray(order)[place], -1)


def _table(attrs: dict[str, Any], name: str) -> np.ndarray:
    for suffix, dtype in _LISTED_TYPES.items():
        if f"{name}_{suffix}" in attrs:
            return np.array(attrs[f"{name}_{suffix}"], dtype)
    return attrs[f"{name}_tensor"]


@lowers("ai.onnx.ml.LabelEncoder")
def label_encoder(x: Array, *, default_float: float = -0.0, default_int64: int = -1, **attrs: Any) -> Array:
    values = _table(attrs, "values")
    default = attrs.get("default_tensor", default_float if values.dtype.kind == "f" else default_int64)
    return jnp.asarray(np.append(values, np.asarray(default, values.dtype)))[find(_table(attrs, "keys"), x)]


@lowers("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Array, indices: Array) -> Array:
    require_within(indices, 0, x.shape[-1], f"index {{}} is out of range for {x.shape[-1]} features")
    return jnp.take(jnp.atleast_2d(x), indices.ravel(), -1)


@lowers("ai.onnx.ml.Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@lowers("ai.onnx.ml.Scaler")
def scaler(x: Array, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Array:
    return ((x - np.array(offset, np.float32)) * np.array(scale, np.float32)).astype(np.float32)


@lowers("ai.onnx.ml.Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    missing = jnp.isnan(x) if np.isnan(replaced) else x == replaced
    return jnp.where(missing, np.array(imputed_value_floats or imputed_value_int64s, x.dtype), x)


@lowers("ai.onnx.ml.Normalizer")
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    x = x.astype(np.float32)
    norms = {"MAX": lambda: x.max(-1), "L1": lambda: jnp.abs(x).sum(-1), "L2": lambda: root((x * x).sum(-1), 2)}
    divisor = chosen("norm", norm, norms)()[..., None]
    return x / jnp.where(divisor == 0, 1, divisor)


@lowers("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0.0,),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Array:
    weights = np.array(coefficients, np.float32).reshape(targets, -1)
    scores = jnp.atleast_2d(x).astype(np.float32) @ weights.T + np.array(intercepts, np.float32)
    return chosen("post_transform", post_transform, POST_TRANSFORMS)(scores)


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
        for gap in range(1, 2 if n == 1 else max_skip_count + 2):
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
