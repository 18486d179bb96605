"""Attention in XLA, one tile of scores at a time, as FlashAttention (Dao et al., 2022) does it.

Only the forward derivative is written out. It is linear in the tangents and recomputes each tile,
so JAX transposes it into FlashAttention's backward pass, and derivatives of every order exist.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ...op import canonical, zeros_like_type
from .heads import grouped_matmul
from .scores import Masks, Scoring, cap, mask_scores, scaled_dots, weighted_values

Tree = TypeVar("Tree")
Result = TypeVar("Result")

FEW_BLOCKS = 4

# Loops already keep XLA from merging a recomputation with the original.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


class _Scorer(NamedTuple):
    scale: float
    softcap: float
    dtype: Any  # Of the softmax and the running sums.

    def capped(self, query: Array, key: Array) -> Array:
        return cap(scaled_dots(query, key, self.scale), self.softcap).astype(self.dtype)


def blockwise_attention(
    query: Array, key: Array, value: Array, scoring: Scoring, block_q: int, block_k: int
) -> Array:
    """Attention whose tiles have at most `block_q` queries and `block_k` keys."""
    queries, keys = query.shape[2], key.shape[2]
    rows, columns = _Blocks.even(queries, block_q), _Blocks.even(keys, block_k)
    masks, bias = scoring.operands(query, key)
    if columns.padded > keys:
        last = jnp.full((1, 1, 1, 1), keys - 1)
        masks = masks._replace(
            position=jnp.arange(columns.padded)[None, None, None],
            highest=last if masks.highest is None else jnp.minimum(masks.highest, last),
        )
    tiles = jax.tree.map(lambda x: rows.split(columns.split(x, 3), 3), (masks, bias))
    asked = "float32" if scoring.softmax_dtype is None else canonical(scoring.softmax_dtype)
    scorer = _Scorer(
        query.shape[3] ** -0.5 if scoring.scale is None else scoring.scale,
        scoring.softcap,
        jnp.promote_types(jnp.promote_types(query.dtype, "float32"), asked),
    )
    blocks = rows.split(query, 2), columns.split(key, 2), columns.split(value, 2)
    y, _, _ = _attend(scorer, *blocks, *tiles)
    return lax.collapse(jnp.moveaxis(y, 0, 2), 2, 4)[:, :, :queries]


class _Blocks(NamedTuple):
    number: int
    size: int

    @classmethod
    def even(cls, length: int, limit: int) -> "_Blocks":
        """The fewest equal blocks, rounded up to a multiple of 16 for tensor cores."""
        number = -(-length // limit)
        return cls(number, min(limit, length, 16 * -(-length // (16 * number))))

    @property
    def padded(self) -> int:
        return self.number * self.size

    def split(self, x: Array, axis: int) -> Array:
        """The blocks of `axis`, along a new first axis. An axis of size 1 goes on broadcasting."""
        if x.shape[axis] == 1:
            return jnp.broadcast_to(x, (self.number, *x.shape))
        if missing := self.padded - x.shape[axis]:
            # Padding repeats the last row, so that a tile that is wholly masked stays so.
            last = lax.index_in_dim(x, -1, axis)
            x = jnp.concatenate([x, jnp.repeat(last, missing, axis)], axis)
        return jnp.moveaxis(x.reshape(*x.shape[:axis], *self, *x.shape[axis + 1 :]), axis, 0)


def _fold_tiles(add_tile: Callable[..., Any], start: Any, masks: Masks, bias: Any, *xs: Any) -> Any:
    """Folds `add_tile(sums, visible, bias, *xs)` over a row, skipping wholly masked tiles."""

    def step(sums: Any, tile: Any) -> tuple[Any, None]:
        masks, bias, *xs = tile
        unmasked = masks.visible()
        if bias is not None and jnp.issubdtype(bias.dtype, jnp.floating):
            unmasked = ~jnp.isneginf(bias) & (True if unmasked is None else unmasked)
        add = _recomputed(lambda sums: add_tile(sums, masks.visible(), bias, *xs))
        if unmasked is None:
            return add(sums), None
        return lax.cond(unmasked.any(), add, lambda x: x, sums), None

    # Inside `shard_map`, the sums must start with the varying axes that they will end with.
    varying = frozenset().union(
        *(jax.typeof(x).mat.varying for x in jax.tree.leaves((start, masks, bias, xs)))
    )
    start = jax.tree.map(
        lambda x: lax.pcast(x, tuple(varying - jax.typeof(x).mat.varying), to="varying"), start
    )
    return lax.scan(_recomputed(step), start, (masks, bias, *xs))[0]


def _map_rows(row: Callable[[Tree], Result], blocks: Tree) -> Result:
    """`lax.map`, whose results are allocated only when it runs.

    XLA merges the equal zeros that all the layers' loops start from, and then makes every layer's
    copy at once. It can't merge those in a branch, and can't tell that this one is always taken.
    But at a branch, automatic axes may stop splitting the batch.
    """
    query = jax.tree.leaves(blocks)[0]
    (count, batch, *_), mesh = query.shape, jax.typeof(query).sharding.mesh
    may_be_automatic = jax.device_count() > 1 if mesh.empty else bool(mesh.auto_axes)
    if count <= FEW_BLOCKS or (batch != 1 and may_be_automatic):
        return lax.map(row, blocks)
    mapped = jax.jit(functools.partial(lax.map, row))
    program, types = jax.make_jaxpr(mapped, return_shape=True)(blocks)
    tree = jax.tree.structure(types)

    def zeros(_: Tree) -> Result:
        return jax.tree.unflatten(tree, map(zeros_like_type, program.out_avals))

    return lax.cond(lax.optimization_barrier(jnp.bool(True)), mapped, zeros, blocks)


def _zeros(query: Array, width: int, dtype: Any) -> Array:
    """`width` zeros for each query, sharded as the queries are."""
    return jnp.zeros_like(query, dtype).sum(-1, keepdims=True) + jnp.zeros((1, 1, 1, width), dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(
    scorer: _Scorer, query: Array, key: Array, value: Array, masks: Masks, bias: Array | None
) -> tuple[Array, Array, Array]:
    """The output, and for each query its greatest score and the sum of `exp(score - row_max)`.

    They stay apart, because under a mask such as -1e30 a log-sum-exp would round the sum away. The
    first axis of each operand indexes blocks. `masks` and `bias` have two: queries, then keys.
    """

    def row(operands: Any) -> tuple[Array, Array, Array]:
        q, masks, bias = operands

        def add_tile(sums: Any, visible: Any, bias: Any, k: Array, v: Array) -> Any:
            y, old_max, sum_exp = sums
            scores = mask_scores(scorer.capped(q, k), bias, visible)
            row_max = lax.stop_gradient(jnp.maximum(old_max, scores.max(-1, keepdims=True)))
            weights, decay = jnp.exp(scores - row_max), jnp.exp(old_max - row_max)
            y = y * decay + weighted_values(weights, v, scorer.dtype)
            return y, row_max, sum_exp * decay + weights.sum(-1, keepdims=True)

        zero = _zeros(q, 1, scorer.dtype)
        # The maximum starts finite, so that a row with no key yet makes no NaN.
        start = _zeros(q, value.shape[-1], scorer.dtype), zero + jnp.finfo(zero.dtype).min, zero
        y, row_max, sum_exp = _fold_tiles(add_tile, start, masks, bias, key, value)
        sum_exp = jnp.where(sum_exp == 0, 1, sum_exp)
        return (y / sum_exp).astype(q.dtype), row_max, sum_exp

    return _map_rows(row, (query, masks, bias))


@functools.partial(_attend.defjvp, symbolic_zeros=True)
def _attend_jvp(scorer: _Scorer, operands: Any, tangents: Any) -> tuple[Any, Any]:
    query, key, value, masks, bias = operands
    _, row_max, _ = results = _attend(scorer, *operands)
    dtype = scorer.dtype
    # Widened here and narrowed in each tile, so that the backward pass sums tiles in `dtype`.
    d_query, d_key, d_value, d_bias = (
        None if x is None or isinstance(x, SymbolicZero) else x.astype(dtype)
        for x in (*tangents[:3], tangents[4])
    )

    def row(operands: Any) -> tuple[Array, Array]:
        q, masks, bias, y, row_max, sum_exp, dq, d_bias = operands

        def add_tile(
            sums: Any, visible: Any, bias: Any, k: Array, v: Array, dk: Any, dv: Any, d_bias: Any
        ) -> Any:
            dy, mean = sums
            capped = scorer.capped(q, k)
            p = jnp.exp(mask_scores(capped, bias, visible) - row_max) * (1 / sum_exp)
            slope = scorer.scale * (1 - (capped / scorer.softcap) ** 2 if scorer.softcap else 1)
            pairs = [(a, b) for a, b in ((dq, k), (q, dk)) if a is not None and b is not None]
            terms = [slope * _narrow_dots(a, b, q.dtype).astype(dtype) for a, b in pairs]
            terms += [] if d_bias is None else [d_bias]
            if terms:
                weighted = p * sum(terms[1:], terms[0])
                dy += weighted_values(weighted, v).astype(dtype)
                mean += weighted.sum(-1, keepdims=True)
            if dv is not None:
                dy += weighted_values(p, dv.astype(v.dtype)).astype(dtype)
            return dy, mean

        start = _zeros(q, y.shape[-1], dtype), _zeros(q, 1, dtype)
        dy, mean = _fold_tiles(add_tile, start, masks, bias, key, value, d_key, d_value, d_bias)
        return (dy - mean * y.astype(dtype)).astype(y.dtype), mean * sum_exp

    dy, d_sum_exp = _map_rows(_recomputed(row), (query, masks, bias, *results, d_query, d_bias))
    return results, (dy, SymbolicZero(jax.typeof(row_max).to_tangent_aval()), d_sum_exp)


def _narrow_dots(query: Array, key: Array, dtype: Any) -> Array:
    """Dot products with operands and result in `dtype`, so that their transposes are in it too."""
    return grouped_matmul(query.astype(dtype), key.astype(dtype), "bgld,bgsd->bgls", dtype)
