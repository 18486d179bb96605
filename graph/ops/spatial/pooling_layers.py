"""PyTorch's pooling layers. `stride` defaults to `kernel_size`."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp

from ...op import Array, Op
from ..common import magnitude, require_float, require_positive, widened
from .base import Sizes, Window, per_axis, require_layout, root
from .pooling import average_pool, max_pool, sum_pool


class _Pool(Op):
    """Each subclass has the fields `kernel_size` and `stride`, in PyTorch's order."""

    rank: ClassVar[int]

    @property
    def window(self) -> Window:
        fields = {"padding": 0, "dilation": 1} | self.settings()
        size, padding = fields["kernel_size"], fields["padding"]
        stride = size if fields["stride"] is None else fields["stride"]
        window = Window.of_layer(self.rank, size, stride, padding, fields["dilation"])
        if any(pad > n // 2 for (pad, _), n in zip(window.pads, window.kernel, strict=True)):
            raise ValueError(f"padding must be at most half of kernel_size, got {padding}.")
        return window

    def validate(self) -> None:
        _ = self.window


class _MaxPool(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def apply(self, x: Array) -> Any:
        return max_pool(x, self.window, self.ceil_mode, self.return_indices)


class _AvgPool(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def validate(self) -> None:
        super().validate()
        if self.divisor_override == 0:
            raise ValueError("divisor_override must not be 0.")

    def apply(self, x: Array) -> Array:
        if self.divisor_override is None:
            y = average_pool(x, self.window, self.ceil_mode, self.count_include_pad)
        else:
            y = sum_pool(x, self.window, self.ceil_mode) / self.divisor_override
        return y.astype(x.dtype)


class _LpPool(_Pool):
    norm_type: float
    kernel_size: Sizes
    stride: Sizes | None = None
    ceil_mode: bool = False

    def validate(self) -> None:
        super().validate()
        require_positive(norm_type=self.norm_type)

    def apply(self, x: Array) -> Array:
        require_float(x)
        window, p = self.window, self.norm_type
        if p == math.inf:
            return max_pool(magnitude(x), window, self.ceil_mode, return_indices=False)
        powers = widened(x) ** (int(p) if p.is_integer() else p)
        means = average_pool(powers, window, self.ceil_mode, include_pad=False)
        return root(means * math.prod(window.kernel), p).astype(x.dtype)


class _AdaptiveAvgPool(Op):
    output_size: int | tuple[int | None, ...]

    rank: ClassVar[int]

    def validate(self) -> None:
        size = self.output_size
        stated = size if isinstance(size, int) else tuple(1 if n is None else n for n in size)
        per_axis("output_size", stated, self.rank)

    def apply(self, x: Array) -> Array:
        require_layout(x, self.rank)
        require_float(x)
        size, y = self.output_size, widened(x)
        for axis, bins in enumerate((size,) * self.rank if isinstance(size, int) else size, 2):
            y = y if bins is None else _average_bins(y, axis, bins)
        return y.astype(x.dtype)


def _average_bins(x: Array, axis: int, bins: int) -> Array:
    size = x.shape[axis]
    if size % bins == 0:
        return x.reshape(*x.shape[:axis], bins, size // bins, *x.shape[axis + 1 :]).mean(axis + 1)
    # Each bin takes every element that it overlaps.
    starts, edges = jnp.arange(size) * bins, jnp.arange(bins)[:, None] * size
    overlaps = (starts + bins > edges) & (starts < edges + size)
    rows = jnp.moveaxis(x, axis, -1)[..., None, :]
    return jnp.moveaxis(jnp.where(overlaps, rows, 0).sum(-1) / overlaps.sum(-1), -1, axis)


class MaxPool1d(_MaxPool, rank=1):
    """PyTorch's max pooling of `[N, C, L]`. `stride` defaults to `kernel_size`.

    With `return_indices`, a second result has each maximum's position in its flattened channel.
    """


class MaxPool2d(_MaxPool, rank=2):
    """`MaxPool1d` for `[N, C, H, W]`."""


class MaxPool3d(_MaxPool, rank=3):
    """`MaxPool1d` for `[N, C, D, H, W]`."""


class AvgPool1d(_AvgPool, rank=1):
    """PyTorch's average pooling of `[N, C, L]`. `stride` defaults to `kernel_size`."""


class AvgPool2d(_AvgPool, rank=2):
    """PyTorch's average pooling of `[N, C, H, W]`. `stride` defaults to `kernel_size`."""


class AvgPool3d(_AvgPool, rank=3):
    """PyTorch's average pooling of `[N, C, D, H, W]`. `stride` defaults to `kernel_size`."""


class LpPool1d(_LpPool, rank=1):
    """PyTorch's `sum(x ** norm_type) ** (1 / norm_type)` for each window of `[N, C, L]`.

    Unlike ONNX's `LpPool`, it keeps the sign of an odd power and scales a partial window up.
    """


class LpPool2d(_LpPool, rank=2):
    """`LpPool1d` for `[N, C, H, W]`."""


class LpPool3d(_LpPool, rank=3):
    """`LpPool1d` for `[N, C, D, H, W]`."""


class AdaptiveAvgPool1d(_AdaptiveAvgPool, rank=1):
    """Average-pools `[N, C, L]` to `output_size`, in which `None` keeps an axis's size."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, rank=2):
    """Average-pools `[N, C, H, W]` to `output_size`, in which `None` keeps an axis's size."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, rank=3):
    """Average-pools `[N, C, D, H, W]` to `output_size`, in which `None` keeps an axis's size."""
