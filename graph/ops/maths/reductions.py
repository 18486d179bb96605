"""Reductions, and running reductions along an axis. Half types accumulate in float32."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...op import Array, OnnxOp, Static, Value
from ..common import given_axes, is_float, keeping_nan, magnitude, scalar, widened
from ..folding import FoldingOp, fold

Axes = tuple[int, ...]


def _accumulate(function: Callable[[Any, Value], Value], x: Value) -> Value:
    """`function(xp, x)` in at least float32, and its result in the dtype of `x`."""

    def run(xp: Any, x: Value) -> Value:
        x = xp.asarray(x)
        return xp.asarray(function(xp, widened(x) if is_float(x) else x), x.dtype)

    return fold(run, x)


class Reduce(FoldingOp, abstract=True):
    """A reduction over `axes`, which are a field in old opsets and an input in new ones."""

    axes: int | tuple[int, ...] | None = None
    keepdims: bool = True
    noop_with_empty_axes: bool = False

    function: ClassVar[str]

    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        return getattr(x, self.function)(axes)

    def apply(self, x: Array, axes: Static | None = None) -> Array:
        rank = np.ndim(x)
        default = range(0 if self.noop_with_empty_axes else rank)
        chosen = normalize_axis_tuple(given_axes(self.axes, axes) or default, rank, "axes")
        kept = chosen if self.keepdims else ()
        return _accumulate(lambda xp, x: xp.expand_dims(self.reduce(xp, x, chosen), kept), x)


class ReduceSum(Reduce, function="sum"):
    """The sum over `axes`: all if there are none, unless `noop_with_empty_axes`."""


class ReduceProd(Reduce, function="prod"):
    """The product over `axes`: all if there are none, unless `noop_with_empty_axes`."""


class ReduceMean(Reduce):
    """The mean over `axes`, which are read as in `ReduceSum`. For integers it rounds toward 0."""

    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        count = math.prod(x.shape[axis] for axis in axes)
        if is_float(x):
            return x.sum(axes) / count
        if xp is jnp and isinstance(count, int):
            return _integer_mean(x, axes, count)
        total = x.sum(axes)
        return xp.sign(total) * (xp.abs(total) // count)


def _integer_mean(x: Array, axes: Axes, count: int) -> Array:
    """Adds quotients and remainders by `count`, because the plain sum could overflow."""
    x = x.astype(x.dtype if x.dtype.itemsize >= 4 else np.int32)
    zero, divisor = x.dtype.type(0), x.dtype.type(count)

    def add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        carries = a[1] >= divisor - b[1]
        return a[0] + b[0] + carries, a[1] + b[1] - carries * divisor

    whole, rest = lax.reduce(divmod(x, divisor), (zero, zero), add, axes)
    return whole + ((whole < 0) & (rest > 0))


class _Extreme(Reduce):
    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        initial = self._identity(x) if 0 in x.shape else None
        return keeping_nan(getattr(xp, self.function)(x, axes, initial=initial), x, axes)

    def _identity(self, x: Value) -> Value:
        """What an empty reduction gives: the dtype's least value for a maximum."""
        if x.dtype == bool:
            return self.function == "min"
        low, high = (-np.inf, np.inf) if is_float(x) else ((i := jnp.iinfo(x.dtype)).min, i.max)
        return x.dtype.type(high if self.function == "min" else low)


class ReduceMax(_Extreme, function="max"):
    """The maximum over `axes`: all if there are none, unless `noop_with_empty_axes`."""


class ReduceMin(_Extreme, function="min"):
    """The minimum over `axes`: all if there are none, unless `noop_with_empty_axes`."""


class ReduceL1(Reduce):
    """The sum of absolute values over `axes`, which are read as in `ReduceSum`."""

    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        return magnitude(x).sum(axes)


class ReduceSumSquare(Reduce):
    """The sum of squares over `axes`, which are read as in `ReduceSum`."""

    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        return xp.square(x).sum(axes)


class ReduceL2(Reduce):
    """The Euclidean norm over `axes`, which are read as in `ReduceSum`. Its gradient at 0 is 0."""

    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        total = xp.square(x if is_float(x) else x.astype(float)).sum(axes)
        return xp.where(total == 0, 0, xp.sqrt(xp.where(total == 0, 1, total)))


class ReduceLogSum(Reduce):
    """The logarithm of the sum over `axes`, which are read as in `ReduceSum`."""

    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        return xp.log(x.sum(axes))


class ReduceLogSumExp(Reduce):
    """`log(sum(exp(x)))` over `axes`, which are read as in `ReduceSum`, without overflow."""

    folds = False

    def reduce(self, xp: Any, x: Value, axes: Axes) -> Value:
        return jax.nn.logsumexp(widened(x), axes)


class Cumulative(FoldingOp, abstract=True):
    """A running reduction along an axis."""

    exclusive: bool = False
    reverse: bool = False

    function: ClassVar[str]
    identity: ClassVar[int]

    def apply(self, x: Array, axis: Static | None = None) -> Array:
        dim = normalize_axis_index(0 if axis is None else scalar(axis, "axis"), np.ndim(x))

        def accumulate(xp: Any, x: Value) -> Value:
            y = getattr(xp, self.function)(xp.flip(x, dim) if self.reverse else x, dim)
            if self.exclusive:
                shape = (*y.shape[:dim], 1, *y.shape[dim + 1 :])
                y = xp.concatenate([xp.full_like(y, self.identity, shape=shape), y], dim)
                y = y[*[slice(None)] * dim, :-1]
            return xp.flip(y, dim) if self.reverse else y

        return _accumulate(accumulate, x)


class CumSum(Cumulative, function="cumsum", identity=0):
    """The cumulative sum along `axis`, by default 0.

    `exclusive` leaves each element out of its own result, and `reverse` runs from the end.
    """


class CumProd(Cumulative, function="cumprod", identity=1):
    """The cumulative product along `axis`, by default 0, with the options of `CumSum`."""


class LogCumSumExp(OnnxOp):
    """`log(cumsum(exp(x)))` along `axis`, without overflow."""

    axis: int = 0

    def apply(self, x: Array) -> Array:
        axis = normalize_axis_index(self.axis, x.ndim)
        return lax.cumlogsumexp(widened(x), axis).astype(x.dtype)
