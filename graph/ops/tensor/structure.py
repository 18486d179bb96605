"""Ops that rearrange a tensor, or read its shape. All of them fold."""

import itertools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...op import Array, ShapeOnly, Static, TensorType, Value
from ...op.limits import MAX_SEQUENCE_LENGTH, require_at_most, require_shape_fits
from ..common import given_axes, integers, require_positive
from ..folding import FoldingOp, dimensions, fold

# Exporters write "to the end" as the largest int32 or int64.
_FAR = 2**31 - 1


def _symbolic_part(sizes: list[Any]) -> Any:
    """A `size` for `fold` that keeps NumPy away from symbolic shapes and bounds."""
    return next(filter(jax.export.is_symbolic_dim, sizes), 0)


class Identity(FoldingOp):
    """Its input: a tensor, a sequence or an optional."""

    def apply(self, x: Value = None) -> Value:
        return x


class ShapeOf(FoldingOp):
    """`x.shape[start:end]`, known at trace time."""

    start: int = 0
    end: int | None = None

    onnx_name = "Shape"
    differentiable = False

    def apply(self, x: ShapeOnly) -> np.ndarray:
        return dimensions(np.shape(x)[self.start : self.end])


class SizeOf(FoldingOp):
    """The number of elements in `x`, known at trace time."""

    onnx_name = "Size"
    differentiable = False

    def apply(self, x: ShapeOnly) -> np.ndarray:
        return dimensions(math.prod(np.shape(x)))


class Reshape(FoldingOp):
    """`x` in another shape. One size may be -1; 0 copies the input's size unless `allowzero`."""

    allowzero: bool = False

    def apply(self, x: Array, shape: Static) -> Array:
        sizes = integers(shape, "shape")
        for axis, size in enumerate(sizes):
            if isinstance(size, int) and size < -1:
                raise ValueError(f"shape {sizes} has a size below -1")
            if size == 0 and not self.allowzero:
                if axis >= np.ndim(x):
                    raise ValueError(f"the 0 in shape {sizes} copies an axis that x doesn't have")
                sizes[axis] = x.shape[axis]
        if -1 in sizes and 0 in sizes:
            raise ValueError(f"shape {sizes} is empty, so its -1 could be anything")
        return fold(lambda xp, x: xp.reshape(x, sizes), x, size=_symbolic_part(sizes))


class Transpose(FoldingOp):
    """`x` with its axes in the order `perm`; by default, reversed."""

    perm: tuple[int, ...] | None = None

    def apply(self, x: Array) -> Array:
        return fold(lambda xp, x: xp.transpose(x, self.perm), x)


class Squeeze(FoldingOp):
    """Removes `axes`, which have size 1; by default, every such axis."""

    axes: int | tuple[int, ...] | None = None

    def infer(self, x: TensorType, axes: TensorType | None = None) -> Any:
        unknown = not all(isinstance(size, int) for size in x.shape or ())
        if unknown and self.axes is None and axes is None:
            return TensorType(None, x.dtype)  # An unknown size may be 1, so the rank is unknown.
        return NotImplemented

    def apply(self, x: Array, axes: Static | None = None) -> Array:
        chosen = given_axes(self.axes, axes)
        if not chosen:
            chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
        return fold(lambda xp, x: xp.squeeze(x, tuple(chosen)), x)


class Unsqueeze(FoldingOp):
    """Inserts axes of size 1, at the positions `axes` of the result."""

    axes: int | tuple[int, ...] | None = None

    def apply(self, x: Array, axes: Static | None = None) -> Array:
        chosen = given_axes(self.axes, axes)
        if chosen is None:
            raise ValueError("needs axes")
        return fold(lambda xp, x: xp.expand_dims(x, tuple(chosen)), x)


class Concat(FoldingOp):
    """Joins any number of tensors along `axis`."""

    axis: int = 0

    def apply(self, x: Array, *others: Array) -> Array:
        return fold(lambda xp, *xs: xp.concatenate(xs, self.axis), x, *others)


class Split(FoldingOp, counts_outputs=True):
    """Cuts `x` along `axis`: into the sizes `split`, or into `num_outputs` parts.

    The parts are equal, except that the last may be smaller.
    """

    axis: int = 0
    num_outputs: int | None = None

    onnx_inputs: ClassVar = {"split": np.int64}

    def validate(self) -> None:
        if self.num_outputs is not None:
            require_positive(num_outputs=self.num_outputs)
            require_at_most(MAX_SEQUENCE_LENGTH, self.num_outputs, "makes {} parts")

    def apply(self, x: Array, split: Static | None = None) -> Value:
        axis = normalize_axis_index(self.axis, x.ndim)
        sizes = self._sizes(x.shape[axis], split)
        ends = list(itertools.accumulate(sizes))
        parts = fold(
            lambda xp, x: tuple(xp.split(x, ends[:-1], axis)), x, size=_symbolic_part(sizes)
        )
        return parts if len(parts) > 1 else parts[0]

    def _sizes(self, length: int, split: np.ndarray | None) -> list[int]:
        if split is not None and split.size:
            sizes = integers(split, "split")
        elif self.num_outputs is not None:
            part = -(-length // self.num_outputs)
            sizes = [part] * (self.num_outputs - 1) + [length - part * (self.num_outputs - 1)]
        else:
            raise ValueError("needs either split or num_outputs")
        if self.num_outputs not in (None, len(sizes)):
            raise ValueError(f"split {sizes} does not have num_outputs={self.num_outputs} parts")
        rest = length - sum(sizes)
        if any(size < 0 for size in sizes) or (rest != 0 and not jax.export.is_symbolic_dim(rest)):
            raise ValueError(f"can't cut a length of {length} into parts of {sizes}")
        return sizes


class Slice(FoldingOp):
    """`x[start:end:step]` along each of `axes`; by default, along the first few."""

    onnx_inputs: ClassVar = dict.fromkeys(("starts", "ends", "axes"), np.int64)

    def apply(
        self,
        x: Array,
        starts: Static,
        ends: Static,
        axes: Static | None = None,
        steps: Static | None = None,
    ) -> Array:
        lows, highs = integers(starts, "starts"), integers(ends, "ends")
        chosen = range(len(lows)) if axes is None else integers(axes, "axes")
        strides = [1] * len(lows) if steps is None else integers(steps, "steps")
        if not len(lows) == len(highs) == len(chosen) == len(strides) or 0 in strides:
            raise ValueError(
                f"starts {lows}, ends {highs}, axes {list(chosen)} and steps {strides} must be of "
                "one length, and no step 0"
            )
        index = [slice(None)] * x.ndim
        for axis, *bounds in zip(
            normalize_axis_tuple(chosen, x.ndim, "axes"), lows, highs, strides, strict=True
        ):
            index[axis] = _slice(x.shape[axis], *bounds)
        return fold(lambda xp, x: x[tuple(index)], x, size=_symbolic_part(lows + highs + strides))


def _slice(length: Any, start: Any, end: Any, step: int) -> slice:
    direction = 1 if step > 0 else -1
    if direction < 0 and start < -1:
        # Going back from before the start, ONNX takes the first element and Python nothing.
        start = jax.core.max_dim(start, -length)
    if direction < 0 and isinstance(end, int) and end in (_FAR, 2**63 - 1):
        end = -end - 1  # As in onnxruntime, it means "to the end" in either direction.
    if all(isinstance(number, int) for number in (length, start, end, step)):
        return slice(start, end, direction * min(abs(step), length + 1))

    def unless_far(bound: Any, side: int) -> Any:
        return None if isinstance(bound, int) and bound * side >= _FAR else bound

    return slice(unless_far(start, -direction), unless_far(end, direction), step)


class Tile(FoldingOp):
    """Repeats `x` along each axis, as `numpy.tile`."""

    def apply(self, x: Array, repeats: Static) -> Array:
        counts = integers(repeats, "repeats")
        if len(counts) != np.ndim(x) or any(count < 0 for count in counts):
            raise ValueError(f"repeats needs a count of 0 or more for each axis, got {counts}")
        sizes = [count * size for count, size in zip(counts, np.shape(x), strict=True)]
        require_shape_fits(sizes)  # `jnp.tile` would wrap around.
        if 0 in sizes:  # NumPy would fill the other axes before it came to the empty one.
            return fold(lambda xp, x: xp.zeros_like(x, shape=sizes), x, size=_symbolic_part(sizes))
        return fold(lambda xp, x: xp.tile(x, counts), x, size=math.prod(sizes))


class Expand(FoldingOp):
    """Broadcasts `x` and `shape` against each other."""

    def apply(self, x: Array, shape: Static) -> Array:
        sizes = jnp.broadcast_shapes(np.shape(x), tuple(integers(shape, "shape")))
        return fold(lambda xp, x: xp.broadcast_to(x, sizes), x, size=math.prod(sizes))
