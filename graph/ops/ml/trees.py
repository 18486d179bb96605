"""The tree ensembles that exporters write, which name a node by its tree and its number there."""

import functools
import re
from typing import ClassVar, Literal

import numpy as np

from ...op import Array, OnnxNode, Op, Value
from ..common import position_of
from .base import TRANSFORMS, Classifier, MlOp, PostTransform, as_rows, find, with_first_class
from .forest import MEMBER, Forest, require_lengths

_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
_LEAF = MEMBER + 1


class _Trees(MlOp, differentiable=False):
    nodes_treeids: np.ndarray
    nodes_nodeids: np.ndarray
    nodes_featureids: np.ndarray
    nodes_modes: np.ndarray
    nodes_values: np.ndarray
    nodes_truenodeids: np.ndarray
    nodes_falsenodeids: np.ndarray
    vote_treeids: np.ndarray
    vote_nodeids: np.ndarray
    vote_ids: np.ndarray
    vote_weights: np.ndarray
    nodes_missing_value_tracks_true: np.ndarray | None = None
    base_values: tuple[float, ...] = ()
    post_transform: PostTransform = "NONE"

    onnx_renames: ClassVar = {"nodes_hitrates": None}

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        renamed = {
            re.sub("^(target|class)_", "vote_", name.removesuffix("_as_tensor")): value
            for name, value in node.attributes.items()
            if np.isscalar(value) or len(value)  # Exporters write empty lists for unused tables.
        }
        numbers = {mode: number for number, mode in enumerate(_MODES)} | {"LEAF": _LEAF}
        if unknown := set(renamed.get("nodes_modes", ())) - numbers.keys():
            raise ValueError(f"the mode {min(unknown)!r} is not supported")
        renamed["nodes_modes"] = [numbers[mode] for mode in renamed.get("nodes_modes", ())]
        node.attributes = renamed
        return super().from_onnx(node)

    def forest(self, targets: int, vote_ids: np.ndarray, aggregate: str = "SUM") -> Forest:
        require_lengths(self.settings(), nodes=len(self.nodes_modes), vote=len(self.vote_weights))
        if ((vote_ids < 0) | (vote_ids >= targets)).any() or (self.nodes_featureids < 0).any():
            raise ValueError("a class, a target or a feature is out of range.")
        is_leaf = self.nodes_modes == _LEAF

        def positions(trees: np.ndarray, nodes: np.ndarray) -> np.ndarray:
            keys = (self.nodes_treeids.astype(np.int64) << 32) + self.nodes_nodeids
            found = find(keys, (trees.astype(np.int64) << 32) + nodes)
            if (absent := np.flatnonzero(found < 0)).size:
                raise ValueError(f"tree {trees[absent[0]]} has no node {nodes[absent[0]]}.")
            return found

        children = [
            positions(self.nodes_treeids, np.where(is_leaf, self.nodes_nodeids, nodes))
            for nodes in (self.nodes_falsenodeids, self.nodes_truenodeids)
        ]
        missing = self.nodes_missing_value_tracks_true
        return Forest(
            roots=np.unique(self.nodes_treeids, return_index=True)[1],
            children=np.stack(children, axis=1),
            features=self.nodes_featureids,
            modes=self.nodes_modes,
            splits=self.nodes_values,
            missing_is_true=np.zeros_like(is_leaf) if missing is None else missing != 0,
            is_leaf=is_leaf,
            votes=(positions(self.vote_treeids, self.vote_nodeids), vote_ids, self.vote_weights),
            targets=targets,
            aggregate=aggregate,
        )


class TreeEnsembleRegressor(_Trees):
    """The trees' votes for each target, aggregated, plus `base_values`, in float32.

    The fields are ONNX's, with `vote_` for its `target_` and `class_` tables. A mode is a number:
    0 to 5 as in `TreeEnsemble`, and 7 for a leaf.
    """

    n_targets: int = 1
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM"

    def validate(self) -> None:
        _ = self._forest
        if len(self.base_values) not in (0, self.n_targets):
            raise ValueError(f"base_values must have {self.n_targets} values.")

    @functools.cached_property
    def _forest(self) -> Forest:
        return self.forest(self.n_targets, self.vote_ids, self.aggregate_function)

    def apply(self, x: Array) -> Array:
        scores = self._forest.scores(as_rows(x))
        scores += np.array(self.base_values or 0, scores.dtype)
        return TRANSFORMS[self.post_transform](scores).astype(np.float32)


class TreeEnsembleClassifier(_Trees, Classifier):
    """The label with the greatest sum of votes and `base_values`, and the sums.

    If there are two classes and all votes go to one id, their sum scores the second class: as a
    probability if no vote is negative and the transform is none or the probit, else as a margin.
    """

    onnx_merges: ClassVar = {"labels": ("classlabels_int64s", "classlabels_strings")}

    def validate(self) -> None:
        _ = self._forest
        if len(self.base_values) not in (0, len(self.labels), self._forest.targets):
            raise ValueError(f"base_values must have {len(self.labels)} values.")

    @functools.cached_property
    def _forest(self) -> Forest:
        if len(self.labels) == 2 and len(np.unique(self.vote_ids)) == 1:
            return self.forest(1, np.zeros_like(self.vote_ids))
        return self.forest(len(self.labels), self.vote_ids)

    def classify(self, x: Value) -> tuple[Array, Array]:
        scores = self._forest.scores(as_rows(x))
        scores += np.array(self.base_values[: self._forest.targets] or 0, scores.dtype)
        if self._forest.targets == len(self.labels):
            return position_of("max", scores, 1), TRANSFORMS[self.post_transform](scores)
        is_probability = self.post_transform in ("NONE", "PROBIT") and self.vote_weights.min() >= 0
        chosen = scores[:, 0] > (0.5 if is_probability else 0)
        return chosen.astype(int), with_first_class(scores, self.post_transform, is_probability)
