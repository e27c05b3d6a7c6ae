"""Ensembles of decision trees. Every example walks down every tree at once, one level for each step of a loop."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ..context import Array
from ..registry import lowers
from .features import POST_TRANSFORMS, find
from .numerics import chosen

# In the order of TreeEnsemble's `nodes_modes`. The mode after these tests membership of a set.
_COMPARISONS = (jnp.less_equal, jnp.less, jnp.greater_equal, jnp.greater, jnp.equal, jnp.not_equal)
_MEMBER = len(_COMPARISONS)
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
