"""The numeric feature transforms and linear models of classical machine learning."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array, require
from .indexing import require_within
from .numerics import chosen, first_extreme, root

POST_TRANSFORMS = {
    "NONE": lambda scores: scores,
    "SOFTMAX": jax.nn.softmax,
    "LOGISTIC": jax.nn.sigmoid,
    "SOFTMAX_ZERO": lambda scores: jax.nn.softmax(scores, where=scores != 0),
    "PROBIT": jax.scipy.special.ndtri,
}
_LISTED_TYPES = {"floats": np.float32, "int64s": np.int64}


def post_transformed(scores: Array, name: str) -> Array:
    return chosen("post_transform", name, POST_TRANSFORMS)(scores)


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
    return post_transformed(scores, post_transform)


def classify(scores: Array, labels: Sequence[int], post_transform: str) -> tuple[Array, Array]:
    """The best label of each example, and the transformed scores."""
    return jnp.array(labels, np.int64)[first_extreme("argmax", scores, 1)], post_transformed(scores, post_transform)


@lowers("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Array, *, classlabels_ints: Sequence[int], intercepts: Sequence[float], multi_class: int = 0, **attrs: Any
) -> tuple[Array, Array]:
    post_transform = attrs.pop("post_transform", "NONE")
    scores = linear_regressor(x, intercepts=intercepts, targets=len(intercepts), **attrs)
    if len(intercepts) == 1:  # the margin of the second class
        scores = jnp.concatenate([-scores, scores], 1)
    return classify(scores, classlabels_ints, post_transform)


@lowers("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(x: Array, *, cats_int64s: Sequence[int], zeros: int = 1) -> Array:
    categories = x.astype(np.int64).ravel()
    found = find(np.array(cats_int64s), categories)
    if not zeros and x.size:
        require((found >= 0).all(), "{} is not one of the categories", categories[first_extreme("argmin", found, 0)])
    return jax.nn.one_hot(found.reshape(x.shape), len(cats_int64s), dtype=np.float32)


@lowers("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*features: Array, inputdimensions: Sequence[int]) -> Array:
    rows = [jax.lax.collapse(jnp.atleast_2d(x), 1).astype(np.float32) for x in features]
    fitted = [jnp.pad(x, [(0, 0), (0, width)])[:, :width] for x, width in zip(rows, inputdimensions, strict=True)]
    return jnp.concatenate(fitted, 1)
