"""One device's grouped matmuls, as loops over tiles of rows that share a group.

The tiles' sizes are static, and their number depends on the groups. A group without rows costs
nothing, and neither does a row whose group is on another device.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.core.rowwise import Shard, vary_alike

# A unit is a quarter of the mean group, so padding adds at most a quarter to the flops.
_UNITS_IN_MEAN = 4
# The sizes of tiles, in units. A group near the mean is one tile, and reads its matrix once. Each
# size is one more loop to compile.
_TILES = (5, 4, 2, 1)
# The mean that is assumed if `jax.export` keeps a size symbolic.
_TYPICAL_GROUP = 128


def matmul(x: Array, weights: Array, groups: Array, *, transposed: bool, shard: Shard) -> Array:
    """`x[i] @ weights[groups[i]]` for each row, or zeros if there is no such group."""

    def step(y: Array, group: Array, rows: Array) -> Array:
        matrix = lax.dynamic_index_in_dim(weights, group, keepdims=False)
        return y.at[rows].set(_take(x, rows) @ (matrix.T if transposed else matrix), mode="drop")

    y = jnp.zeros((x.shape[0], weights.shape[1 if transposed else 2]), x.dtype)
    return y if 0 in (*x.shape, *weights.shape) else _each_tile(step, y, groups, weights, shard)


def outer(x: Array, y: Array, groups: Array, weights: Array, *, shard: Shard) -> Array:
    """`x.T @ y` over the rows of each group. `weights` gives only the shape."""
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def step(sums: Array, group: Array, rows: Array) -> Array:
        term = jnp.matmul(_take(x, rows).T, _take(y, rows), preferred_element_type=wide)
        before = lax.dynamic_index_in_dim(sums, group, keepdims=False)
        return lax.dynamic_update_index_in_dim(sums, before + term, group, 0)

    if 0 in (*x.shape, *weights.shape):
        return jnp.zeros(weights.shape, x.dtype)
    return _each_tile(step, jnp.zeros(weights.shape, wide), groups, weights, shard).astype(x.dtype)


def _take(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="fill", fill_value=0)


class _Tiles(NamedTuple):
    """Tiles of one size, with room for as many as there could be."""

    used: Array
    groups: Array
    #: `[tiles, size]`. A spare place holds an index past the end.
    rows: Array


def _each_tile(
    step: Callable[[Array, Array, Array], Array],
    carry: Array,
    groups: Array,
    weights: Array,
    shard: Shard,
) -> Array:
    """`carry = step(carry, group, rows)` for each tile."""
    num_groups = weights.shape[0]
    mean = groups.shape[0] // (num_groups * math.prod(map(lax.axis_size, shard.axis_name)))
    mean = max(mean, 1) if isinstance(mean, int) else _TYPICAL_GROUP
    if shard.axis_name:
        groups -= lax.axis_index(shard.axis_name) * num_groups

    def body(tiles: _Tiles, i: Array, carry: Array) -> Array:
        pick = functools.partial(lax.dynamic_index_in_dim, index=i, keepdims=False)
        return step(carry, pick(tiles.groups), pick(tiles.rows))

    carry, _ = vary_alike((carry, groups))
    for tiles in _plan(groups, num_groups, mean):
        with jax.named_scope(f"groups_by_{tiles.rows.shape[1]}"):
            carry = lax.fori_loop(jnp.int32(0), tiles.used, functools.partial(body, tiles), carry)
    return carry


def _plan(groups: Array, num_groups: int, mean: int) -> Iterator[_Tiles]:
    """Rounds each group up to whole units, and covers it with the largest tiles that fit.

    It depends on the groups alone, so XLA computes it once for all the matmuls of a layer.
    """
    num_rows, unit = groups.shape[0], max(mean // _UNITS_IN_MEAN, 1)
    groups = jnp.where(groups < 0, num_groups, groups)  # Rows without a group here go last.
    _, order = lax.sort_key_val(groups, lax.iota(jnp.int32, num_rows))
    lengths = jnp.zeros(num_groups, jnp.int32).at[groups].add(1, mode="drop")
    stops = jnp.cumsum(lengths, dtype=jnp.int32)
    starts, units = stops - lengths, (lengths + unit - 1) // unit
    for multiple in (x for x in _TILES if x <= mean + 1):  # Short groups need fewer loops.
        size, counts, units = multiple * unit, units // multiple, units % multiple
        room = (num_rows // unit + num_groups) // multiple + 1
        tile, ends = lax.iota(jnp.int32, room), jnp.cumsum(counts, dtype=jnp.int32)
        group = jnp.sum(ends[:-1] <= tile[:, None], 1, jnp.int32)
        first = (starts - (ends - counts) * size)[group] + tile * size
        places = first[:, None] + lax.iota(jnp.int32, size)[None]
        rows = jnp.where(places < stops[group, None], order.at[places].get(mode="clip"), num_rows)
        yield _Tiles(ends[-1], group, rows)
        starts += counts * size
