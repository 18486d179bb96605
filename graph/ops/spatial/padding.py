"""Padding. A negative amount crops."""

from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from ...op import Array, Fixed, OnnxNode, OnnxOp, Op, Static
from .base import Pads, Sizes, is_known, per_axis


def source_positions(positions: Array, size: Any, mode: str) -> Array:
    """Where in `[0, size)` each whole-numbered position reads from, by a mode of `numpy.pad`."""
    if mode == "edge":
        return jnp.clip(positions, 0, size - 1)
    if mode == "wrap":
        return positions % size
    repeats_edge = mode == "symmetric"
    period = 2 * size if repeats_edge else max_dim(2 * size - 2, 1)
    phase = positions % period
    return jnp.minimum(phase, period - repeats_edge - phase)


def pad(x: Array, pads: Pads, mode: str = "constant", value: Any = 0) -> Array:
    """Pads the last `len(pads)` axes, after any cropping. A reflection sees what is cropped."""
    pads = [(0, 0)] * (x.ndim - len(pads)) + list(pads)
    for size, (lo, hi) in zip(x.shape, pads, strict=True):
        if is_known(size + lo + hi) and size + lo + hi < 0:
            raise ValueError(f"cannot crop an axis of size {size} by {(-lo, -hi)}")
    if mode == "constant":
        fill = jnp.asarray(value).astype(x.dtype).reshape(())
        return lax.pad(x, fill, [(lo, hi, 0) for lo, hi in pads])
    for axis, (lo, hi) in enumerate(pads):
        if (lo, hi) == (0, 0):
            continue
        if min(lo, hi) < 0 and mode == "reflect" and x.shape[axis] != 0:
            positions = jnp.arange(x.shape[axis] + lo + hi) - lo
            x = jnp.take(x, source_positions(positions, x.shape[axis], mode), axis, mode="clip")
            continue
        if min(lo, hi) < 0:
            x = lax.slice_in_dim(x, max(-lo, 0), x.shape[axis] + min(hi, 0), axis=axis)
        size = x.shape[axis]
        if size == 0 and max(lo, hi) > 0:
            raise ValueError(f"cannot pad the empty axis {axis} in mode {mode!r}")
        before, after = (
            jnp.take(x, source_positions(positions, size, mode), axis, mode="clip")
            for positions in (jnp.arange(-lo, 0), jnp.arange(max(hi, 0)) + size)
        )
        x = jnp.concatenate([before, x, after], axis)
    return x


def pad_as_layer(x: Array, pads: Pads, mode: str, value: float = 0) -> Array:
    """`pad`, but as in PyTorch a reflection or a wrap may not go round more than once."""
    if x.ndim < len(pads):
        raise ValueError(f"needs an input with at least {len(pads)} axes")
    if mode in ("reflect", "wrap"):
        for size, (lo, hi) in zip(x.shape[-len(pads) :], pads, strict=True):
            limit = size - 1 if mode == "reflect" else size + min(lo, 0) + min(hi, 0)
            if is_known(limit) and max(lo, hi) > limit:
                raise ValueError(f"padding {(lo, hi)} is too much to {mode} an axis of size {size}")
    return pad(x, pads, mode, value)


def chosen_axes(axes: Any, x: Any) -> list[int]:
    """ONNX's optional `axes`, made non-negative. Absent means all."""
    rank = len(x.shape)
    chosen = list(range(rank)) if axes is None else np.ravel(axes).tolist()
    if any(not -rank <= a < rank for a in chosen) or len({a % rank for a in chosen}) < len(chosen):
        raise ValueError(f"axes must be different axes of a rank-{rank} input, got {chosen}")
    return [axis % rank for axis in chosen]


class Pad(OnnxOp):
    """Pads `axes` by `pads`: all the amounts before, then all the amounts after."""

    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        node.attribute_to_input("pads", 1, np.int64)
        node.attribute_to_input("value", 2, np.float32)
        return super().from_onnx(node)

    def apply(
        self,
        x: Array,
        pads: Static,
        constant_value: Fixed | None = None,
        axes: Static | None = None,
    ) -> Array:
        chosen, amounts = chosen_axes(axes, x), pads.ravel().tolist()
        if len(amounts) != 2 * len(chosen):
            raise ValueError(f"pads must have {2 * len(chosen)} values, got {amounts}")
        pairs = [(0, 0)] * x.ndim
        for position, axis in enumerate(chosen):
            pairs[axis] = amounts[position], amounts[position + len(chosen)]
        is_absent = constant_value is None or constant_value.size == 0
        return pad(x, pairs, self.mode, 0 if is_absent else constant_value)


class CenterCropPad(OnnxOp):
    """Crops or zero-pads `axes` about their centres to `shape`. An odd element is at the end."""

    axes: tuple[int, ...] | None = None

    def apply(self, x: Array, shape: Static) -> Array:
        axes, targets = chosen_axes(self.axes, x), shape.tolist()
        if len(targets) != len(axes):
            raise ValueError(f"shape must have {len(axes)} values, got {targets}")
        pairs = [(0, 0)] * x.ndim
        for axis, target in zip(axes, targets, strict=True):
            growth = target - x.shape[axis]
            before = max_dim(growth, 0) // 2 - max_dim(-growth, 0) // 2
            pairs[axis] = before, growth - before
        return pad(x, pairs)


class _PadLayer(Op):
    padding: Sizes

    rank: ClassVar[int]
    mode: ClassVar[str]

    @property
    def pads(self) -> Pads:
        amounts = per_axis("padding", self.padding, 2 * self.rank, minimum=None)
        return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]

    def validate(self) -> None:
        _ = self.pads

    def apply(self, x: Array) -> Array:
        return pad_as_layer(x, self.pads, self.mode, getattr(self, "value", 0))


class _ConstantPad(_PadLayer, mode="constant"):
    value: float = 0.0


class ConstantPad1d(_ConstantPad, rank=1):
    """Pads with `value`. `padding` is an int or `(left, right)`."""


class ConstantPad2d(_ConstantPad, rank=2):
    """Pads with `value`. `padding` is an int or `(left, right, top, bottom)`."""


class ConstantPad3d(_ConstantPad, rank=3):
    """Pads with `value`. `padding` is an int or `(left, right, top, bottom, front, back)`."""


class ReflectionPad1d(_PadLayer, rank=1, mode="reflect"):
    """Pads by reflection. `padding` is an int or `(left, right)`."""


class ReflectionPad2d(_PadLayer, rank=2, mode="reflect"):
    """Pads by reflection. `padding` is an int or `(left, right, top, bottom)`."""


class ReflectionPad3d(_PadLayer, rank=3, mode="reflect"):
    """Pads by reflection. `padding` is an int or `(left, right, top, bottom, front, back)`."""


class ReplicationPad1d(_PadLayer, rank=1, mode="edge"):
    """Pads with the edge. `padding` is an int or `(left, right)`."""


class ReplicationPad2d(_PadLayer, rank=2, mode="edge"):
    """Pads with the edge. `padding` is an int or `(left, right, top, bottom)`."""


class ReplicationPad3d(_PadLayer, rank=3, mode="edge"):
    """Pads with the edge. `padding` is an int or `(left, right, top, bottom, front, back)`."""


class CircularPad1d(_PadLayer, rank=1, mode="wrap"):
    """Pads by wrapping. `padding` is an int or `(left, right)`."""


class CircularPad2d(_PadLayer, rank=2, mode="wrap"):
    """Pads by wrapping. `padding` is an int or `(left, right, top, bottom)`."""


class CircularPad3d(_PadLayer, rank=3, mode="wrap"):
    """Pads by wrapping. `padding` is an int or `(left, right, top, bottom, front, back)`."""
