"""Pooling over windows and over whole images: the shared bodies, and the ONNX ops."""

import functools
import math
import operator
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...op import Array, OnnxOp, PositiveInt, Static, canonical
from ..common import is_float, keeping_nan, magnitude, require_float, require_shape, widened
from .base import Window, WindowOp, is_known, require_layout, root


def _reduce(x: Array, window: Window, identity: Any, combine: Any) -> Array:
    require_layout(x, window.rank)
    window.output_sizes(x.shape[2:])
    return lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        combine,
        (1, 1, *window.kernel),
        (1, 1, *window.strides),
        ((0, 0), (0, 0), *window.pads),
        window_dilation=(1, 1, *window.dilations),
    )


def sum_pool(x: Array, window: Window, ceil_mode: bool) -> Array:
    require_float(x)
    return _reduce(widened(x), window.rounded_up() if ceil_mode else window, 0, lax.add)


def average_pool(x: Array, window: Window, ceil_mode: bool, include_pad: bool) -> Array:
    """What `ceil_mode` adds beyond the padding is never counted."""
    sums, sizes = sum_pool(x, window, ceil_mode), x.shape[2:]
    taps = (window.rounded_up() if ceil_mode else window).taps(sizes)
    counts = []
    for tap, size, (_, after) in zip(taps, sizes, window.pads, strict=True):
        counted = tap < size + after if include_pad else (tap >= 0) & (tap < size)
        counts.append(counted.sum(tuple(range(window.rank))))
    return sums / functools.reduce(operator.mul, counts)


def _tiles(x: Array, window: Window) -> bool:
    axes = zip(window.kernel, window.strides, x.shape[2:], strict=True)
    return all(kernel in (stride, size) for kernel, stride, size in axes)


def max_pool(x: Array, window: Window, ceil_mode: bool, return_indices: bool) -> Any:
    """The maxima and, if asked, where each first occurs in its flattened channel."""
    window = window.rounded_up() if ceil_mode else window
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    # JAX can't differentiate a dilated `reduce_window`, so dilation also takes the path below.
    if not return_indices and max(window.dilations) == 1:
        y = _reduce(x, window, lowest, lax.max)
        if not is_float(x) or not _tiles(x, window):
            return y
        # XLA turns windows that tile the input into a reduction, which drops NaNs.
        return jnp.where(_reduce(jnp.isnan(x), window, False, lax.bitwise_or), jnp.nan, y)

    require_layout(x, window.rank)
    sizes, kernel_axes = x.shape[2:], range(2, 2 + window.rank)
    nowhere = np.iinfo(np.int32).max
    positions = window.patches(jnp.arange(math.prod(sizes)).reshape(1, 1, *sizes), nowhere)
    patches = window.patches(x, lowest)
    is_max = (patches == patches.max(kernel_axes, keepdims=True)) | jnp.isnan(patches)
    indices = jnp.where(is_max, positions, nowhere).min(kernel_axes, keepdims=True)
    y = jnp.where(positions == indices, patches, lowest).max(kernel_axes)
    return (y, indices.squeeze(kernel_axes)) if return_indices else y


def _spatial_axes(x: Array) -> tuple[int, ...]:
    require_layout(x)
    return tuple(range(2, x.ndim))


class _OnnxPool(WindowOp):
    ceil_mode: bool = False

    @property
    def rounds_up(self) -> bool:
        return self.ceil_mode and not self.pads_to_same

    def validate(self) -> None:
        if not self.kernel_shape:
            raise ValueError("kernel_shape is required.")
        self.stated_window(self.kernel_shape)


class MaxPool(_OnnxPool, counts_outputs=True):
    """The maximum of each window.

    The second output is their positions in the flattened input. With `storage_order`, each channel
    is flattened in column-major order.
    """

    storage_order: bool = False
    num_outputs: Literal[1, 2] = 1

    def apply(self, x: Array) -> Any:
        pooled = max_pool(
            x, self.window(x, self.kernel_shape), self.rounds_up, self.num_outputs == 2
        )
        if self.num_outputs == 1:
            return pooled
        if is_known(x.size) and x.size > np.iinfo(canonical(np.int64)).max:
            raise ValueError("the indices do not fit in int32; turn on jax_enable_x64")
        (y, indices), sizes = pooled, x.shape[2:]
        if self.storage_order:
            indices = jnp.arange(math.prod(sizes)).reshape(sizes[::-1]).T.ravel()[indices]
        channels = jnp.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(sizes))
        return y, channels * math.prod(sizes) + indices


class AveragePool(_OnnxPool):
    """The mean of each window."""

    count_include_pad: bool = False

    def apply(self, x: Array) -> Array:
        window = self.window(x, self.kernel_shape)
        return average_pool(x, window, self.rounds_up, self.count_include_pad).astype(x.dtype)


class LpPool(_OnnxPool):
    """The `p`-norm of each window."""

    p: PositiveInt = 2

    def apply(self, x: Array) -> Array:
        window = self.window(x, self.kernel_shape)
        sums = sum_pool(magnitude(widened(x)) ** self.p, window, self.rounds_up)
        return root(sums, self.p).astype(x.dtype)


class MaxUnpool(WindowOp):
    """Puts `x` at the flat `indices` that `MaxPool` gave, among zeros."""

    def apply(self, x: Array, indices: Array, output_shape: Static | None = None) -> Array:
        window = self.window(x, self.kernel_shape)
        require_shape("indices", indices, x.shape)
        axes = zip(x.shape[2:], window.strides, window.extents, window.pads, strict=True)
        shape = [*x.shape[:2], *((n - 1) * s + extent - sum(pads) for n, s, extent, pads in axes)]
        shape = shape if output_shape is None else output_shape.tolist()
        flat = jnp.zeros(math.prod(shape), x.dtype)
        return flat.at[indices.ravel()].set(x.ravel()).reshape(shape)


class GlobalAvgPool(OnnxOp):
    """The mean of each channel, with the spatial axes kept at size 1."""

    onnx_name = "GlobalAveragePool"

    def apply(self, x: Array) -> Array:
        return jnp.mean(x, _spatial_axes(x), keepdims=True)


class GlobalMaxPool(OnnxOp):
    """The maximum of each channel, with the spatial axes kept at size 1."""

    def apply(self, x: Array) -> Array:
        return keeping_nan(jnp.max(x, _spatial_axes(x), keepdims=True), x, _spatial_axes(x))


class GlobalLpPool(OnnxOp):
    """The `p`-norm of each channel, with the spatial axes kept at size 1."""

    p: PositiveInt = 2

    def apply(self, x: Array) -> Array:
        sums = jnp.sum(magnitude(widened(x)) ** self.p, _spatial_axes(x), keepdims=True)
        return root(sums, self.p).astype(x.dtype)
