"""Changing an image's resolution, by interpolation or by trading channels for pixels."""

import functools
import math
import operator
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...op import Array, OnnxNode, OnnxOp, Op, PositiveInt, Static, TensorType
from ...op.limits import require_table_fits
from ..common import require_positive, widened
from .base import Sizes, cast_back, is_known, per_axis, require_layout
from .padding import chosen_axes
from .sampling import cubic_kernel

# XLA fuses a sum of separate gathers far better than a sum over one. But antialiasing can take
# thousands of taps, which would be slow to compile one by one.
_MOST_UNROLLED_TAPS = 32


class _Scaling(NamedTuple):
    """How one axis is resized. `size` is `None` if it is not known while recording."""

    size: Any
    scale: Any
    start: float = 0.0
    end: float = 1.0


def _scaled(size: Any, scale: Any) -> Any:
    """`floor(size · scale)` in the precision of `scale`, or `None` if that needs a known size."""
    if is_known(size):
        return math.floor(size * scale)
    numerator, denominator = float(scale).as_integer_ratio()
    return size * numerator // denominator if denominator <= 256 else None


def _pick(x: Array, axis: int, pixels: np.ndarray) -> Array:
    """`x` at `pixels`, clamped. Whole repeats are a broadcast, whose gradient needs no scatter."""
    size = x.shape[axis]
    pixels = np.clip(pixels, 0, size - 1).astype(int)
    repeats = len(pixels) // max(size, 1)
    if repeats and np.array_equal(pixels, np.arange(size).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, pixels, axis, mode="clip")


class Resize(OnnxOp):
    """Resizes `axes` by `scales` or to `sizes`, one axis after another.

    The nearest mode `"simple"` is that of opset 10: down when enlarging, and up when shrinking.
    """

    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ] = "half_pixel"
    antialias: bool = False
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"] = (
        "round_prefer_floor"
    )
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0
    axes: tuple[int, ...] | None = None
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch"

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        return Upsample.from_onnx(node) if node.version < 11 else super().from_onnx(node)

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def infer(self, x: Any, *amounts: Any) -> Any:
        # `apply` computes its weights in NumPy, so it can't run on symbolic sizes.
        if x.shape is None:
            return TensorType(None, x.dtype)
        if any(amount is not None and amount.value is None for amount in amounts[1:]):
            axes = chosen_axes(self.axes, x)
            return TensorType(
                tuple(None if a in axes else n for a, n in enumerate(x.shape)), x.dtype
            )
        plan = self._plan(x, *(amount and amount.value for amount in amounts[1:]))
        shape = tuple(plan[a].size if a in plan else n for a, n in enumerate(x.shape))
        return TensorType(shape, x.dtype)

    def apply(
        self,
        x: Array,
        roi: Static | None = None,
        scales: Static | None = None,
        sizes: Static | None = None,
    ) -> Array:
        plan = self._plan(x, scales, sizes)
        if self.crops:
            if roi is None or roi.size != 2 * len(plan):
                raise ValueError(f"tf_crop_and_resize needs a roi of {2 * len(plan)} values")
            for axis, (start, end) in zip(list(plan), roi.reshape(2, -1).T.tolist(), strict=True):
                plan[axis] = plan[axis]._replace(start=start, end=end)

        y = x if self.mode == "nearest" else widened(x)
        outside: Any = False
        for axis, scaling in plan.items():
            size = x.shape[axis]
            if scaling == (size, 1, 0, 1):
                continue
            positions = self._positions(size, scaling)
            if self.mode == "nearest":
                y = _pick(y, axis, self._nearest(positions, scaling.scale))
            else:
                y = self._blend(y, axis, positions, scaling.scale)
            if self.crops:
                beyond = (positions < 0) | (positions > size - 1)
                outside |= jnp.expand_dims(beyond, range(1, x.ndim - axis))
        if self.crops:
            y = jnp.where(outside, self.extrapolation_value, y)
        return y if y.dtype == x.dtype else cast_back(y, x.dtype)

    def _plan(self, x: Any, scales: Any = None, sizes: Any = None) -> dict[int, _Scaling]:
        axes = chosen_axes(self.axes, x)
        scales, sizes = ([] if values is None else values.tolist() for values in (scales, sizes))
        if sorted((len(scales), len(sizes))) != [0, len(axes)]:
            raise ValueError(f"needs either {len(axes)} scales or as many sizes: {scales}, {sizes}")
        if min(scales, default=1) <= 0 or any(is_known(size) and size < 0 for size in sizes):
            raise ValueError(f"cannot resize by or to {scales or sizes}")
        old = [x.shape[axis] for axis in axes]
        if scales:
            sizes = [_scaled(n, np.float32(scale)) for n, scale in zip(old, scales, strict=True)]
        else:
            scales = list(map(_ratio, sizes, old))
            if self.keep_aspect_ratio_policy != "stretch":
                choose = min if self.keep_aspect_ratio_policy == "not_larger" else max
                scale = None if None in scales else choose(scales)
                sizes = [None if scale is None else int(n * scale + 0.5) for n in old]
                scales = [scale] * len(axes)
        return dict(zip(axes, map(_Scaling, sizes, scales), strict=True))

    def _positions(self, size: int, scaling: _Scaling) -> np.ndarray:
        """Where each output pixel lies in the input."""
        count, scale, start, end = scaling
        require_table_fits(count)
        # In float32, as scales are: 3 / 0.6 must not round down to pixel 4.
        pixels = np.arange(count, dtype=np.float32 if self.mode == "nearest" else np.float64)
        last = max(count - 1, 1)
        match self.coordinate_transformation_mode:
            case "asymmetric":
                return pixels / scale
            case "align_corners":
                return pixels * (size - 1) / last
            case "tf_half_pixel_for_nn":
                return (pixels + 0.5) / scale
            case "tf_crop_and_resize":
                steps = pixels if count > 1 else pixels + 0.5
                return start * (size - 1) + steps * (end - start) * (size - 1) / last
            case "pytorch_half_pixel" if count == 1:
                return pixels
            case "half_pixel_symmetric" if count:
                return (pixels + 0.5) / scale - 0.5 + (size - count / scale) / 2
        return (pixels + 0.5) / scale - 0.5

    def _nearest(self, positions: np.ndarray, scale: float) -> np.ndarray:
        half = np.float64(0.5 + 1e-6)  # Allows for float32's error in a position at a tie.
        match self.nearest_mode:
            case "round_prefer_floor":
                return np.ceil(positions - half)
            case "round_prefer_ceil":
                return np.floor(positions + half)
        rounds_up = self.nearest_mode == "ceil" or (self.nearest_mode == "simple" and scale < 1)
        return np.ceil(positions) if rounds_up else np.floor(positions)

    def _blend(self, x: Array, axis: int, positions: np.ndarray, scale: float) -> Array:
        """Each output pixel as the weighted sum of the input pixels near its position."""
        sharpness = scale if self.antialias and 0 < scale < 1 else 1.0
        reach = math.ceil((1 if self.mode == "linear" else 2) / sharpness)
        require_table_fits(2 * reach * max(len(positions), 1))
        pixels = np.floor(positions)[:, None] + np.arange(1 - reach, 1 + reach)
        distances = np.abs(pixels - positions[:, None]) * sharpness
        if self.mode == "linear":
            weights = np.maximum(1 - distances, 0)
        else:
            weights = cubic_kernel(distances, self.cubic_coeff_a)
        if self.exclude_outside:
            weights *= (pixels >= 0) & (pixels < x.shape[axis])
        totals = weights.sum(1, keepdims=True)
        weights = (weights / np.where(totals == 0, 1, totals)).astype(x.dtype)
        weights = weights.T.reshape(weights.T.shape + (1,) * (x.ndim - 1 - axis))
        if len(weights) > _MOST_UNROLLED_TAPS:
            return jnp.sum(_pick(x, axis, pixels.T) * weights, axis)
        taps = zip(pixels.T, weights, strict=True)
        return functools.reduce(operator.add, (_pick(x, axis, tap) * w for tap, w in taps))


def _ratio(new: Any, old: Any) -> float | None:
    if not (is_known(new) and is_known(old)):
        return None
    if old == 0 < new:
        raise ValueError(f"cannot resize an empty axis to {new}")
    return new / old if old else 1.0


class Upsample(OnnxOp):
    """`Resize` as it was up to opset 10: by `scales`, with pixel `i` at `i / scale`."""

    mode: Literal["nearest", "linear"] = "nearest"

    onnx_inputs: ClassVar = {"scales": np.float32}

    @property
    def resize(self) -> Resize:
        return Resize(self.mode, "asymmetric", nearest_mode="simple")

    def infer(self, x: Any, scales: Any) -> Any:
        return self.resize.infer(x, None, scales)

    def apply(self, x: Array, scales: Static) -> Array:
        return self.resize.apply(x, scales=scales)


class UpsampleNearest2d(Op):
    """Resizes `[N, C, H, W]` to `size` or by `scale_factor`, taking the pixel at or before."""

    size: Sizes | None = None
    scale_factor: float | tuple[float, float] | None = None

    def validate(self) -> None:
        if (self.size is None) == (self.scale_factor is None):
            raise ValueError("give either size or scale_factor.")
        if self.size is None:
            require_positive(scale_factor=np.min(self.scale_factor or 0))
        else:
            per_axis("size", self.size, 2)

    def _plan(self, x: Any) -> list[_Scaling]:
        require_layout(x, 2)
        if self.size is not None:
            pairs = zip(x.shape[2:], per_axis("size", self.size, 2), strict=True)
            return [_Scaling(new, _ratio(new, old)) for old, new in pairs]
        scales = np.broadcast_to(self.scale_factor or 1, 2).tolist()
        return [_Scaling(_scaled(n, s), s) for n, s in zip(x.shape[2:], scales, strict=True)]

    def infer(self, x: Any) -> Any:
        if x.shape is None:
            return NotImplemented
        return TensorType((*x.shape[:2], *(scaling.size for scaling in self._plan(x))), x.dtype)

    def apply(self, x: Array) -> Array:
        for axis, (size, scale, *_) in enumerate(self._plan(x), 2):
            require_table_fits(size)
            # In float32, to pick the same pixels as PyTorch where a position is nearly whole.
            x = _pick(x, axis, np.floor(np.arange(size, dtype=np.float32) * np.float32(1 / scale)))
        return x


class _BlockShuffle(OnnxOp):
    """In mode `"DCR"` the channel varies fastest along the depth, and in `"CRD"` slowest."""

    blocksize: PositiveInt
    mode: Literal["DCR", "CRD"] = "DCR"


class SpaceToDepth(_BlockShuffle):
    """Moves each square of `blocksize` pixels into the channels, as `DepthToSpace`'s inverse."""

    def apply(self, x: Array) -> Array:
        require_layout(x, 2)
        (n, c, h, w), b = x.shape, self.blocksize
        if h % b or w % b:
            raise ValueError(f"blocksize {b} must divide the height and the width")
        order = (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)
        blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
        return blocks.reshape(n, c * b * b, h // b, w // b)


class DepthToSpace(_BlockShuffle):
    """Moves channels into squares of `blocksize` pixels. `"CRD"` is PyTorch's pixel shuffle."""

    def apply(self, x: Array) -> Array:
        require_layout(x, 2)
        (n, depth, h, w), b = x.shape, self.blocksize
        if depth % (b * b):
            raise ValueError(f"the square of blocksize {b} must divide the channels")
        c = depth // (b * b)
        if self.mode == "DCR":
            blocks = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
        else:
            blocks = x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
        return blocks.reshape(n, c, h * b, w * b)
