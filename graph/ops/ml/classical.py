"""Classical machine learning: lookups, n-gram counts and tree ensembles."""

import functools
import itertools
from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np

from ...op import Array, MaybeStatic, OnnxNode, OnnxOp, Op
from ...op.limits import MAX_UNROLLED_STEPS, current_budget, require_at_most, require_table_fits
from ...op.values import STRING, TensorType, Value, array_module, concrete, to_device
from ..common import widened
from .base import TRANSFORMS, MlOp, as_table, find
from .forest import AGGREGATES, MEMBER, Forest, require_lengths


class Binarizer(MlOp):
    """1 where `x` exceeds `threshold`, else 0."""

    threshold: float = 0.0

    differentiable = False

    def apply(self, x: Array) -> Array:
        return (x > self.threshold).astype(x.dtype)


class ArrayFeatureExtractor(MlOp):
    """The features `indices` of the last axis. A vector is taken as a batch of one."""

    def apply(self, x: MaybeStatic, indices: MaybeStatic) -> Value:
        if x.dtype == STRING or isinstance(indices, np.ndarray):
            indices = concrete(indices)
            if any(not 0 <= index < x.shape[-1] for index in indices.ravel().tolist()):
                raise ValueError(f"indices {indices.tolist()} are not all in [0, {x.shape[-1]})")
        if x.dtype == STRING:
            current_budget().spend_on_strings(elements=x[..., :1].size * indices.size)
        xp = np if x.dtype == STRING else jnp
        return xp.take(xp.atleast_2d(to_device(x)), indices.ravel(), axis=-1)


class LabelEncoder(MlOp):
    """Replaces each element that is among `keys` by that one of `values`, and others by `default`.

    `default` is -1, -0.0 or `"_Unused"` unless given. A NaN key matches every NaN.
    """

    keys: np.ndarray
    values: np.ndarray
    default: np.ndarray | None = None

    differentiable = False

    def validate(self) -> None:
        if self.keys.ndim != 1 or self.keys.shape != self.values.shape:
            raise ValueError(
                f"keys {self.keys.shape} and values {self.values.shape} must be equally long lists."
            )

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        given = dict(node.attributes)
        if "classes_strings" in given:  # Version 1 maps by position, in either direction.
            classes = given.pop("classes_strings")
            decodes = "default_string" in given and "default_int64" not in given
            if node.inputs[0].dtype is not None:
                decodes = node.inputs[0].dtype != STRING
            given["values_strings" if decodes else "keys_strings"] = classes
            given["keys_int64s" if decodes else "values_int64s"] = range(len(classes))
        dtypes = {"tensor": None, "strings": STRING, "int64s": np.int64, "floats": np.float32}
        tables = {}
        for side in ("keys", "values"):
            suffixes = [suffix for suffix in dtypes if f"{side}_{suffix}" in given]
            if len(suffixes) != 1:
                raise ValueError(f"LabelEncoder: exactly one {side}_* attribute must be set.")
            tables[side] = np.asarray(given[f"{side}_{suffixes[0]}"], dtypes[suffixes[0]])
        suffix = {"O": "string", "f": "float"}.get(tables["values"].dtype.kind, "int64")
        return cls(**tables, default=given.get("default_tensor", given.get(f"default_{suffix}")))

    @property
    def runs_on_host(self) -> bool:
        return STRING in (as_table(self.keys).dtype, as_table(self.values).dtype)

    def apply(self, x: Value) -> Value:
        values = as_table(self.values)
        default = self.default
        if default is None:
            default = np.asarray({"O": "_Unused", "f": -0.0}.get(values.dtype.kind, -1))
        table = np.append(values, default.astype(values.dtype))
        positions = find(as_table(self.keys), x)
        if self.runs_on_host:
            return np.asarray(table[positions], table.dtype)
        return to_device(table)[positions]

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, as_table(self.values).dtype)


class TfIdfVectorizer(OnnxOp):
    """Counts the pool's n-grams in each row of tokens, `[C]` or `[N, C]`.

    The pool lists its 1-grams, then its 2-grams and so on, from the offsets `ngram_counts`. The
    tokens of an n-gram may be evenly spaced, up to `max_skip_count` apart. Its count goes to the
    column in `ngram_indexes`, capped at 1 for `"IDF"` and times `ngram_weights` unless for `"TF"`.
    """

    mode: Literal["TF", "IDF", "TFIDF"]
    min_gram_length: int
    max_gram_length: int
    max_skip_count: int
    ngram_counts: tuple[int, ...]
    ngram_indexes: tuple[int, ...]
    pool_int64s: tuple[int, ...] = ()
    pool_strings: tuple[str, ...] = ()
    ngram_weights: tuple[float, ...] = ()

    onnx_renames: ClassVar = {"weights": "ngram_weights"}
    differentiable = False

    def validate(self) -> None:
        if bool(self.pool_int64s) == bool(self.pool_strings):
            raise ValueError("exactly one of pool_int64s and pool_strings must be set.")
        if (count := sum(len(grams) for grams in self._grams)) != len(self.ngram_indexes):
            raise ValueError(f"ngram_indexes must have an entry for each of the {count} n-grams.")
        require_table_fits(max(self.ngram_indexes, default=0), stored=count)

    @property
    def runs_on_host(self) -> bool:
        return bool(self.pool_strings)

    @functools.cached_property
    def _grams(self) -> list[np.ndarray]:
        """For each n from 1, the pool's n-grams as rows."""
        pool = np.array(self.pool_strings or self.pool_int64s, STRING if self.pool_strings else int)
        parts = np.split(pool, self.ngram_counts)[1:]
        return [part.reshape(len(part) // n, n) for n, part in enumerate(parts, 1)]

    def apply(self, x: Value) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError(f"x must have shape [C] or [N, C], got {x.shape}")
        vocabulary = np.unique(np.concatenate([grams.ravel() for grams in self._grams]))
        xp = array_module(x)  # For strings NumPy does it all, so a new length compiles nothing.
        tokens = xp.atleast_2d(find(vocabulary, x))
        counts = [
            self._count(tokens, np.searchsorted(vocabulary, grams), len(vocabulary))
            for grams in self._grams
        ]
        scores = xp.concatenate(counts, axis=1)
        if self.mode == "IDF":
            scores = xp.minimum(scores, 1)
        if self.mode != "TF" and self.ngram_weights:
            scores *= np.array(self.ngram_weights, np.float32)
        result = xp.zeros((tokens.shape[0], max(self.ngram_indexes) + 1), np.float32)
        result = _add_at(result, np.array(self.ngram_indexes), scores)
        return result if x.ndim == 2 else result[0]

    def _count(self, tokens: Value, grams: np.ndarray, vocabulary_size: int) -> Array:
        """How often each row of `grams` occurs in each row of `tokens`. Both hold token numbers."""
        (rows, length), (number, n) = tokens.shape, grams.shape
        xp = array_module(tokens)
        counts = xp.zeros((rows, number + 1), np.float32)  # The last column is for no match.
        if not number or not self.min_gram_length <= n <= self.max_gram_length:
            return counts[:, :-1]
        # A trie, a level at a time: a prefix's number and the next token make the next key.
        levels, prefixes = [], np.zeros(number, np.int64)
        for column in grams.T:
            keys = prefixes * vocabulary_size + column
            level, prefixes = np.unique(keys, return_inverse=True)
            levels.append(level)
        strides = range(1, 2 if n == 1 else min(self.max_skip_count + 2, length))
        require_at_most(MAX_UNROLLED_STEPS, len(strides) * n, "its skips unroll to {} steps")
        for stride in strides:
            starts = max(length - (n - 1) * stride, 0)
            found = xp.zeros((rows, starts), int)
            for offset, level in zip(itertools.count(0, stride), levels):
                token = tokens[:, offset : offset + starts]
                key = xp.where((found < 0) | (token < 0), -1, found * vocabulary_size + token)
                found = find(level, key)
            counts = _add_at(counts, found, 1)
        return counts[:, prefixes]

    def infer(self, *inputs: TensorType) -> TensorType:
        shape, columns = inputs[0].shape, max(self.ngram_indexes) + 1
        return TensorType(None if shape is None else (*shape[:-1], columns), np.dtype(np.float32))


def _add_at(table: Value, columns: Value, values: Value) -> Value:
    """Adds `values` to `columns` of each row. A NumPy `table` changes in place."""
    index = array_module(table).arange(table.shape[0])[:, None], columns
    if isinstance(table, Array):
        return table.at[index].add(values)
    np.add.at(table, index, values)
    return table


class TreeEnsemble(MlOp):
    """Scores `[N, features]` with decision trees, giving `[N, n_targets]`.

    The fields are ONNX's. `nodes_modes` is 0 to 6 for `<=`, `<`, `>=`, `>`, `==`, `!=` and
    membership; `aggregate_function` is 0 to 3 for the mean, sum, minimum and maximum; and
    `post_transform` is 0 to 4 for none, softmax, logistic, softmax over non-zeros and probit.
    """

    n_targets: int
    tree_roots: np.ndarray
    nodes_featureids: np.ndarray
    nodes_modes: np.ndarray
    nodes_splits: np.ndarray
    nodes_truenodeids: np.ndarray
    nodes_trueleafs: np.ndarray
    nodes_falsenodeids: np.ndarray
    nodes_falseleafs: np.ndarray
    leaf_targetids: np.ndarray
    leaf_weights: np.ndarray
    nodes_missing_value_tracks_true: np.ndarray | None = None
    membership_values: np.ndarray | None = None
    aggregate_function: Literal[0, 1, 2, 3] = 1
    post_transform: Literal[0, 1, 2, 3, 4] = 0

    onnx_renames: ClassVar = {"nodes_hitrates": None}
    differentiable = False

    def validate(self) -> None:
        nodes, leaves = len(self.nodes_modes), len(self.leaf_weights)
        require_lengths(self.settings(), nodes=nodes, leaf=leaves)
        for name, bound in {
            "tree_roots": nodes,
            "nodes_modes": MEMBER + 1,
            "leaf_targetids": self.n_targets,
            "nodes_truenodeids": np.where(self.nodes_trueleafs, leaves, nodes),
            "nodes_falsenodeids": np.where(self.nodes_falseleafs, leaves, nodes),
        }.items():
            if (((table := getattr(self, name)) < 0) | (table >= bound)).any():
                raise ValueError(f"{name} has an entry that is out of range.")
        if len(self._sets) != np.count_nonzero(self.nodes_modes == MEMBER):
            raise ValueError("membership_values must have a set for each membership node.")
        _ = self._forest

    @functools.cached_property
    def _sets(self) -> np.ndarray:
        """The set of each membership node as a row, filled out with NaN."""
        values = np.zeros(0) if self.membership_values is None else self.membership_values
        sets = np.split(values, np.flatnonzero(np.isnan(values[:-1])) + 1) if values.size else []
        width = max(map(len, sets), default=0)
        require_table_fits(len(sets) * width, stored=values.size)
        table = np.full((len(sets), width), np.nan)
        for row, members in zip(table, sets, strict=True):
            row[: len(members)] = members
        return table

    @functools.cached_property
    def _forest(self) -> Forest:
        """The leaves are numbered after the nodes."""
        nodes, count = len(self.nodes_modes), len(self.leaf_weights)
        leaves = nodes + np.arange(count)
        children = np.stack([self.nodes_falsenodeids, self.nodes_truenodeids], axis=1)
        children += nodes * (np.stack([self.nodes_falseleafs, self.nodes_trueleafs], axis=1) != 0)
        missing = self.nodes_missing_value_tracks_true
        tracks_true = np.zeros(nodes, bool) if missing is None else missing != 0
        features, modes, splits, missing_is_true = (
            np.pad(table, (0, count))
            for table in (self.nodes_featureids, self.nodes_modes, self.nodes_splits, tracks_true)
        )
        return Forest(
            roots=self.tree_roots,
            children=np.concatenate([children, np.stack([leaves, leaves], axis=1)]),
            features=features,
            modes=modes,
            splits=splits,
            missing_is_true=missing_is_true,
            is_leaf=np.arange(nodes + count) >= nodes,
            votes=(leaves, self.leaf_targetids, self.leaf_weights),
            targets=self.n_targets,
            aggregate=AGGREGATES[self.aggregate_function],
            sets=self._sets,
        )

    def apply(self, x: Array) -> Array:
        transform = list(TRANSFORMS.values())[self.post_transform]
        return transform(self._forest.scores(widened(x))).astype(jnp.result_type(x, float))
