"""Decision trees as flat tables. All rows descend a batch of trees together, a level at a time."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...op.limits import MAX_UNROLLED_STEPS, require_at_most, require_table_fits
from ..common import require_shape

#: A node's mode is a position here, or `MEMBER`.
COMPARISONS = (lax.le, lax.lt, lax.ge, lax.gt, lax.eq, lax.ne)
MEMBER = len(COMPARISONS)
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")

# Rows times trees in a batch. A CPU wants their nodes and tables in its cache.
_CPU_WALKS, _ACCELERATOR_WALKS = 2**17, 2**24


def require_lengths(tables: Mapping[str, Any], **lengths: int) -> None:
    """Checks the tables whose names start with each keyword, such as `nodes_modes` for `nodes`."""
    for name, table in tables.items():
        if (prefix := name.partition("_")[0]) in lengths:
            require_shape(name, table, (lengths[prefix],))


@dataclasses.dataclass(frozen=True, eq=False)
class Forest:
    """Each table has an entry for each node of each tree. A leaf is its own child."""

    roots: np.ndarray
    #: `[nodes, 2]`: where to go if the test is false, and if it is true.
    children: np.ndarray
    features: np.ndarray
    modes: np.ndarray
    splits: np.ndarray
    missing_is_true: np.ndarray
    is_leaf: np.ndarray
    #: The leaf, the target and the weight of each vote.
    votes: tuple[np.ndarray, np.ndarray, np.ndarray]
    targets: int
    aggregate: str = "SUM"
    #: The set of each `MEMBER` node as a row, filled out with NaN.
    sets: np.ndarray | None = None

    def __post_init__(self) -> None:
        nodes = len(self.is_leaf)
        require_table_fits(nodes * self.targets, stored=nodes + len(self.votes[0]))
        _ = self.depths

    @functools.cached_property
    def depths(self) -> np.ndarray:
        """The most tests on a path through each tree. A cycle is a `ValueError`."""
        heights, pending = np.where(self.is_leaf, 0, -1), np.flatnonzero(~self.is_leaf)
        while pending.size:
            below = heights[self.children[pending]]
            if not (is_ready := below.min(1) >= 0).any():
                raise ValueError(f"the nodes below node {pending[0]} form a cycle.")
            heights[pending[is_ready]] = below[is_ready].max(1) + 1
            require_at_most(MAX_UNROLLED_STEPS, heights[pending].max(), "a tree is {} deep")
            pending = pending[~is_ready]
        return heights[self.roots]

    def scores(self, x: Array) -> Array:
        """`[N, targets]`, aggregated over the trees. A target that gets no vote is 0."""
        needed = int(self.features[~self.is_leaf].max(initial=0)) + 1
        if x.ndim != 2 or x.shape[1] < needed:
            raise ValueError(f"x must be [N, features], with at least {needed} features")
        return self._compiled(lax.stop_gradient(x))

    @functools.cached_property
    def _compiled(self) -> Any:
        """Kept, because a classifier with strings for labels runs outside the model's `jit`."""
        return jax.jit(self._scores)

    def _scores(self, x: Array) -> Array:
        is_extreme = self.aggregate in ("MIN", "MAX")
        sign = -1 if self.aggregate == "MIN" else 1  # A minimum is the maximum of negated votes.
        no_vote = -np.inf if is_extreme else 0
        leaves, targets, weights = self.votes
        table = np.full((len(self.is_leaf), self.targets), no_vote, x.dtype)
        (np.maximum if is_extreme else np.add).at(table, (leaves, targets), sign * weights)
        table = lax.optimization_barrier(jnp.asarray(table))

        def add_trees(total: Array, trees: Any) -> tuple[Array, None]:
            roots, depth, is_real = trees
            start = jnp.broadcast_to(roots[:, None], (len(roots), x.shape[0]))
            reached = lax.fori_loop(0, depth, lambda _, nodes: step(nodes), start)
            votes = jnp.where(is_real[:, None, None], _at(table, reached), no_vote)
            return (jnp.maximum(total, votes.max(0)) if is_extreme else total + votes.sum(0)), None

        step = self._stepper(x)
        total = jnp.full_like(x, no_vote, shape=(x.shape[0], self.targets))
        total, _ = lax.scan(add_trees, total, self._batches(x.shape[0]))
        if is_extreme:
            return jnp.where(total == no_vote, 0, sign * total)
        return total / len(self.roots) if self.aggregate == "AVERAGE" else total

    def _batches(self, rows: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Equal batches of trees of like depth: the roots, that depth, and which aren't padding."""
        walks = _CPU_WALKS if jax.default_backend() == "cpu" else _ACCELERATOR_WALKS
        most = max(walks // max(rows, 1), 1) if isinstance(rows, int) else len(self.roots)
        count = -(-len(self.roots) // most)
        slots = np.arange(count * -(-len(self.roots) // count)).reshape(count, -1)
        trees = np.argsort(self.depths, kind="stable").take(slots, mode="clip")
        roots, depths = self.roots[trees], self.depths[trees].max(1)
        return roots.astype(np.int32), depths.astype(np.int32), slots < len(self.roots)

    def _stepper(self, x: Array) -> Any:
        """A function from nodes, `[trees, N]`, to the next ones."""

        def reader(table: np.ndarray, dtype: Any) -> Any:
            """Most forests have one mode and one rule for missing values, which need no lookup."""
            used = table[~self.is_leaf]
            if used.size and (used == used[0]).all():
                return lambda nodes: jnp.asarray(used[0], dtype)
            return functools.partial(_at, jnp.asarray(np.where(self.is_leaf, 0, table), dtype))

        modes = np.unique(self.modes[~self.is_leaf])
        feature, split = reader(self.features, np.int32), reader(self.splits, x.dtype)
        mode = reader(np.searchsorted(modes, self.modes), np.int32)
        missing_is_true = reader(self.missing_is_true, bool)
        set_number = reader(np.maximum(np.cumsum(self.modes == MEMBER) - 1, 0), np.int32)
        children = jnp.asarray(self.children.ravel(), np.int32)
        values, starts = x.ravel(), jnp.arange(x.shape[0], dtype=np.int32) * x.shape[1]

        def test(mode: int, nodes: Array, value: Array) -> Array:
            if mode != MEMBER:
                return COMPARISONS[mode](value, jnp.broadcast_to(split(nodes), value.shape))
            members = jnp.asarray(self.sets, x.dtype)[set_number(nodes)]
            return (members == value[..., None]).any(-1)

        def step(nodes: Array) -> Array:
            value = _at(values, jnp.broadcast_to(starts + feature(nodes), nodes.shape))
            tests = [test(mode, nodes, value) for mode in modes.tolist() or [0]]
            passes = tests[0] if len(tests) == 1 else lax.select_n(mode(nodes), *tests)
            passes = jnp.where(jnp.isnan(value), missing_is_true(nodes), passes)
            return _at(children, 2 * nodes + passes)

        return step


def _at(table: Array, positions: Array) -> Array:
    return table.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
