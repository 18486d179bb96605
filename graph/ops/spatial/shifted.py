"""Convolutions as sums over shifted slices, with the channels last.

XLA's own grouped convolution is slow on a CPU, and it has no fast one for integers anywhere.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..common import widened
from .base import Window, is_known

# Each tap is a term of the program, so a larger window takes too long to compile.
_MAX_TAPS = 49


def can_shift(x: Array, window: Window) -> bool:
    return math.prod(window.kernel) <= _MAX_TAPS and all(map(is_known, x.shape)) and x.size > 0


def is_depthwise(weight: Array, groups: int) -> bool:
    return groups > 1 and weight.shape[1] == 1


def shifted_slices(x: Array, window: Window, fill: Any = 0) -> list[Array]:
    """What each tap reads of `[batch, channels, *spatial]`, as `[batch, *output, channels]`."""
    places = window.output_sizes(x.shape[2:])
    pads = [(0, 0, 0), *((lo, hi, 0) for lo, hi in window.pads), (0, 0, 0)]
    padded = lax.pad(jnp.moveaxis(x, 1, -1), jnp.asarray(fill, x.dtype), pads)
    spans = [(n - 1) * s + 1 for n, s in zip(places, window.strides, strict=True)]
    offsets = (range(0, e, d) for e, d in zip(window.extents, window.dilations, strict=True))

    def tap(starts: tuple[int, ...]) -> Array:
        stops = x.shape[0], *map(operator.add, starts, spans), x.shape[1]
        return lax.slice(padded, (0, *starts, 0), stops, (1, *window.strides, 1))

    return list(map(tap, itertools.product(*offsets)))


def depthwise(x: Array, weight: Array, window: Window) -> Array:
    """`weight` is `[channels · multiplier, 1, *kernel]`."""
    x = x if len(weight) == x.shape[1] else x.repeat(len(weight) // x.shape[1], axis=1)
    taps = jnp.unstack(weight.reshape(len(weight), -1).T)
    terms = map(operator.mul, shifted_slices(x, window), taps)
    return jnp.moveaxis(functools.reduce(operator.add, terms), -1, 1)


def as_matrices(x: Array, weight: Array, window: Window, fill: Any = 0) -> tuple[Array, Array]:
    """Operands whose matmul is the convolution of one group, `[batch, *output, channels]`."""
    patches = jnp.concatenate(shifted_slices(x, window, fill), axis=-1)
    return patches, jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1).T


def cpu_form(x: Array, weight: Array, window: Window, groups: int) -> Callable[..., Array] | None:
    """A function of `x` and `weight` for a CPU, if this is a depthwise or pointwise convolution.

    For other windows XLA's own convolution is faster than im2col and a matmul.
    """
    if not can_shift(x, window):
        return None
    if is_depthwise(weight, groups):
        return lambda x, w: depthwise(widened(x), widened(w), window).astype(x.dtype)
    if groups == 1 and math.prod(window.kernel) == 1:
        return lambda x, w: jnp.moveaxis(jnp.matmul(*as_matrices(x, w, window)), -1, 1)
    return None
