"""Ensembles of decision trees. Every example walks down every tree at once, one level for each step of a loop."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array
from .features import POST_TRANSFORMS, classify, find, post_transformed
from .numerics import chosen

# In the order of TreeEnsemble's `nodes_modes`. The mode after these tests membership of a set.
_COMPARISONS = (jnp.less_equal, jnp.less, jnp.greater_equal, jnp.greater, jnp.equal, jnp.not_equal)
_MEMBER = len(_COMPARISONS)
_NAMED_MODES = {f"BRANCH_{name}": mode for mode, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_AGGREGATES = {0: "average", 1: "add", 2: "min", 3: "max"}


@dataclass(frozen=True)
class _Branches:
    """The inner nodes of all trees. Among `children`, as [false, true], the leaf `k` is `~k`."""

    features: np.ndarray
    modes: np.ndarray
    splits: np.ndarray
    missing_is_true: np.ndarray
    children: np.ndarray
    members: np.ndarray

    def depth(self, roots: np.ndarray) -> int:
        level = roots
        for depth in range(len(self.modes) + 1):
            if not (level >= 0).any():
                return depth
            level = np.unique(self.children[level[level >= 0]])
        raise ValueError("a tree has a cycle")

    def is_member(self, node: Array, value: Array) -> Array:
        """`members` lists each set in turn, and ends it with NaN."""
        is_end = np.isnan(self.members)
        owners = np.flatnonzero(self.modes == _MEMBER)[np.cumsum(is_end)[~is_end]]
        values, ids = np.unique(self.members[~is_end], return_inverse=True)
        value_id = find(values, value)
        return (value_id >= 0) & (find(owners * len(values) + ids, node * len(values) + value_id) >= 0)

    def leaves(self, x: Array, roots: np.ndarray) -> Array:
        """The leaf that each example reaches in each tree."""

        def descend(_: Array, position: Array) -> Array:
            node = jnp.maximum(position, 0)
            feature, mode, split, missing_is_true = (
                jnp.asarray(table)[node] for table in (self.features, self.modes, self.splits, self.missing_is_true)
            )
            value = jnp.take_along_axis(x, feature, 1)
            holds = jnp.isnan(value) & missing_is_true
            for used in np.unique(self.modes):
                passes = self.is_member(node, value) if used == _MEMBER else _COMPARISONS[used](value, split)
                holds |= (mode == used) & passes
            return jnp.where(position < 0, position, jnp.asarray(self.children)[node, holds.astype(np.int32)])

        if self.features.max() >= x.shape[1]:
            raise ValueError(f"the trees read feature {self.features.max()}")
        return ~jax.lax.fori_loop(0, self.depth(roots), descend, jnp.broadcast_to(roots, (len(x), len(roots))))


@lowers("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Array,
    *,
    leaf_targetids: list[int],
    leaf_weights: np.ndarray,
    nodes_falseleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: list[int],
    nodes_truenodeids: list[int],
    tree_roots: list[int],
    aggregate_function: int = 1,
    membership_values: np.ndarray | None = None,
    n_targets: int | None = None,
    nodes_hitrates: np.ndarray | None = None,
    nodes_missing_value_tracks_true: list[int] | None = None,
    post_transform: int = 0,
) -> Array:
    ids = np.array([nodes_falsenodeids, nodes_truenodeids])
    branches = _Branches(
        np.array(nodes_featureids),
        nodes_modes,
        nodes_splits,
        np.array(nodes_missing_value_tracks_true or [0] * len(nodes_modes), bool),
        np.where([nodes_falseleafs, nodes_trueleafs], ~ids, ids).T,
        np.zeros(0, x.dtype) if membership_values is None else membership_values,
    )
    leaves = branches.leaves(jax.lax.stop_gradient(x), np.array(tree_roots))
    weights, index = jnp.asarray(leaf_weights)[leaves], (jnp.arange(len(x))[:, None], jnp.array(leaf_targetids)[leaves])
    scores = jnp.zeros((len(x), n_targets or max(leaf_targetids) + 1), weights.dtype)
    aggregate = chosen("aggregate_function", aggregate_function, _AGGREGATES)
    if aggregate in ("min", "max"):  # a target that no leaf votes for stays zero
        scores = getattr(scores.at[index].set(weights).at[index], aggregate)(weights)
    else:
        scores = scores.at[index].add(weights) / (len(tree_roots) if aggregate == "average" else 1)
    return chosen("post_transform", post_transform, dict(enumerate(POST_TRANSFORMS.values())))(scores).astype(x.dtype)


def _numbers(attrs: dict[str, Any], name: str) -> np.ndarray:
    return attrs.get(f"{name}_as_tensor", np.array(attrs.get(name, ()), np.float32))


def _votes(x: Array, prefix: str, targets: int, attrs: dict[str, Any]) -> Array:
    """The vote of each tree, as [example, tree, target], for the older ops, which list leaves among the nodes."""
    trees = attrs["nodes_treeids"]
    rows = {key: row for row, key in enumerate(zip(trees, attrs["nodes_nodeids"]))}
    is_leaf = np.array(attrs["nodes_modes"]) == "LEAF"
    references = np.where(is_leaf, ~np.arange(len(trees)), np.arange(len(trees)))
    sides = (zip(trees, attrs[f"nodes_{side}nodeids"], is_leaf) for side in ("false", "true"))
    children = [[0 if leaf else rows[tree, child] for tree, child, leaf in side] for side in sides]
    branches = _Branches(
        np.where(is_leaf, 0, attrs["nodes_featureids"]),
        np.array([chosen("nodes_modes", mode, {**_NAMED_MODES, "LEAF": 0}) for mode in attrs["nodes_modes"]]),
        _numbers(attrs, "nodes_values"),
        np.array(attrs.get("nodes_missing_value_tracks_true") or [0] * len(trees), bool),
        references[np.transpose(children)],
        np.zeros(0),
    )
    weights = np.zeros((len(trees), targets), np.promote_types(x.dtype, np.float32))
    voters = [rows[key] for key in zip(attrs[f"{prefix}_treeids"], attrs[f"{prefix}_nodeids"])]
    np.add.at(weights, (voters, attrs[f"{prefix}_ids"]), _numbers(attrs, f"{prefix}_weights"))
    roots = references[np.unique(trees, return_index=True)[1]]
    return jnp.asarray(weights)[branches.leaves(jax.lax.stop_gradient(jnp.atleast_2d(x)), roots)]


def _plus_base(scores: Array, attrs: dict[str, Any]) -> Array:
    base = _numbers(attrs, "base_values")
    return (scores + base if base.size else scores).astype(np.float32)


@lowers("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Array, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **attrs: Any
) -> Array:
    aggregates = {"AVERAGE": jnp.mean, "SUM": jnp.sum, "MIN": jnp.min, "MAX": jnp.max}
    scores = chosen("aggregate_function", aggregate_function, aggregates)(_votes(x, "target", n_targets, attrs), 1)
    return post_transformed(_plus_base(scores, attrs), post_transform)


@lowers("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Array, *, classlabels_int64s: list[int], post_transform: str = "NONE", **attrs: Any
) -> tuple[Array, Array]:
    scores = _plus_base(_votes(x, "class", len(classlabels_int64s), attrs).sum(1), attrs)
    if len(classlabels_int64s) == 2 and len(set(attrs["class_ids"])) == 1:
        # One score stands for the second class: a probability, or else a margin.
        second = scores[:, attrs["class_ids"][0]]
        is_probability = post_transform == "NONE" and (_numbers(attrs, "class_weights") >= 0).all()
        scores = jnp.stack([1 - second if is_probability else -second, second], 1)
    return classify(scores, classlabels_int64s, post_transform)
