"""One device's grouped matmuls, as loops over tiles of rows that share a group.

The tiles' sizes are static, and their number depends on the groups. A group without rows costs
nothing, and neither does a row whose group is on another device.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.core.rowwise import Shard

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


def _each_tile(
    step: Callable[[Array, Array, Array], Array],
    carry: Array,
    groups: Array,
    weights: Array,
    shard: Shard,
) -> Array:
    """`carry = step(carry, group, rows)` for each tile. Spare places index past the end."""
    num_rows, num_groups = groups.shape[0], weights.shape[0]
    mean = num_rows // (num_groups * math.prod(map(lax.axis_size, shard.axis_name)))
    unit = max((mean if isinstance(mean, int) else _TYPICAL_GROUP) // _UNITS_IN_MEAN, 1)
    if shard.axis_name:
        groups -= lax.axis_index(shard.axis_name) * num_groups
    groups = jnp.where(groups < 0, num_groups, groups)  # Rows without a group here go last.
    _, order = lax.sort_key_val(groups, lax.iota(jnp.int32, num_rows))
    lengths = jnp.zeros(num_groups, jnp.int32).at[groups].add(1, mode="drop")
    stops = jnp.cumsum(lengths, dtype=jnp.int32)

    def tile(size: int, firsts: Array, ends: Array, i: Array, carry: Array) -> Array:
        group = jnp.sum(ends <= i, dtype=jnp.int32)
        places = firsts[group] + i * size + lax.iota(jnp.int32, size)
        rows = jnp.where(places < stops[group], order.at[places].get(mode="clip"), num_rows)
        return step(carry, group, rows)

    starts, units = stops - lengths, (lengths + unit - 1) // unit
    for multiple in _TILES:
        size, counts, units = multiple * unit, units // multiple, units % multiple
        ends = jnp.cumsum(counts, dtype=jnp.int32)
        body = functools.partial(tile, size, starts - (ends - counts) * size, ends)
        with jax.named_scope(f"groups_by_{size}"):
            carry = lax.fori_loop(jnp.int32(0), ends[-1], body, carry)
        starts += counts * size
    return carry
