"""Object detection: pooling regions of an image, and choosing among overlapping boxes."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...op import Array, Fixed, OnnxNode, OnnxOp, Op, PositiveInt, Static, TensorType, canonical
from ..common import require_positive, require_shape, widened
from ..maths.division import exact_quotient
from ..tensor.searching import DataSized
from .base import require_layout
from .sampling import Taps, linear_taps


class RoiAlign(OnnxOp):
    """Pools each region `(x1, y1, x2, y2)` to a fixed size, from bilinear samples.

    A bin takes `sampling_ratio` samples along each axis, or one for each pixel if that is 0.
    """

    output_height: PositiveInt = 1
    output_width: PositiveInt = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0
    mode: Literal["avg", "max"] = "avg"
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        if node.version < 16:
            node.attributes["coordinate_transformation_mode"] = "output_half_pixel"
        return super().from_onnx(node)

    def apply(self, x: Array, rois: Array, batch_indices: Array) -> Array:
        require_layout(x, 2)
        require_shape("rois", rois, (batch_indices.size, 4))

        @jax.checkpoint  # Otherwise the gradient keeps a copy of the image for each region.
        def pool(region: tuple[Array, Array]) -> Array:
            (x1, y1, x2, y2), index = region
            rows = self._pool_rows(widened(x[index]), y1, y2, self.output_height)
            return self._pool_rows(rows.mT, x1, x2, self.output_width).mT.astype(x.dtype)

        return lax.map(pool, (widened(rois) * self.spatial_scale, batch_indices))

    def _pool_rows(self, image: Array, start: Array, end: Array, bins: int) -> Array:
        """`[C, size, W]` to `[C, bins, W]`. Both modes are separable, as no weight is negative."""
        size = image.shape[1]
        pixels, weights = self._taps(start, end, bins, size)
        if self.mode == "avg" and self.sampling_ratio <= 0:
            matrix = jnp.zeros((bins, size), weights.dtype)
            matrix = matrix.at[jnp.arange(bins)[:, None, None], pixels].add(weights)
            return jnp.matmul(matrix, image, precision="highest")  # Not TF32: it interpolates.
        terms = image[:, pixels] * weights[..., None]
        return terms.sum((2, 3)) if self.mode == "avg" else terms.max((2, 3))

    def _taps(self, start: Array, end: Array, bins: int, size: int) -> Taps:
        """What each bin reads along one axis, as `[bins, samples, 2]`."""
        if self.coordinate_transformation_mode == "half_pixel":
            start, width = start - 0.5, exact_quotient(end - start, bins)
        else:
            width = exact_quotient(jnp.maximum(end - start, 1), bins)
        edges = start + jnp.arange(bins)[:, None] * width
        if self.sampling_ratio > 0:
            count: Any = self.sampling_ratio
            samples = jnp.arange(count)
        else:
            # The count depends on the data. But samples are over half a pixel apart, so a fixed
            # number covers all that fall on the image, and one beyond each end.
            count = jnp.ceil(width)
            first = jnp.floor((-1 - edges) * count / jnp.where(width > 0, width, 1) - 1)
            samples = jnp.maximum(jnp.minimum(first, count - 1), 0) + jnp.arange(2 * size + 6)
        divisor = jnp.maximum(count, 1)
        positions = edges + exact_quotient((jnp.minimum(samples, count - 1) + 0.5) * width, divisor)
        counts = (positions >= -1) & (positions <= size) & (count > 0)
        share = counts * (samples < count) / divisor if self.mode == "avg" else counts
        pixels, weights = linear_taps(jnp.clip(positions, 0, size - 1))
        return Taps(jnp.minimum(pixels.astype(int), size - 1), weights * share[..., None])


class MaxRoiPool(OnnxOp):
    """Max-pools each region `(batch index, x1, y1, x2, y2)`, rounded to pixels, to a fixed size."""

    pooled_shape: tuple[int, int]
    spatial_scale: float = 1.0

    def validate(self) -> None:
        require_positive(pooled_shape=min(self.pooled_shape))

    def apply(self, x: Array, rois: Fixed) -> Array:
        require_layout(x, 2)
        require_shape("rois", rois, (*rois.shape[:1], 5))

        @jax.checkpoint
        def pool(roi: Array) -> Array:
            x1, y1, x2, y2 = lax.round(widened(roi[1:]) * self.spatial_scale).astype(int)
            rows = _bin_members(y1, y2, self.pooled_shape[0], x.shape[2])
            columns = _bin_members(x1, x2, self.pooled_shape[1], x.shape[3])
            y = jnp.where(rows[..., None], x[roi[0].astype(int), :, None], -jnp.inf).max(2)
            y = jnp.where(columns, y[:, :, None], -jnp.inf).max(3)
            return jnp.where(rows.any(1)[:, None] & columns.any(1), y, 0)

        return lax.map(pool, rois)


def _bin_members(first: Array, last: Array, bins: int, size: int) -> Array:
    """`[bins, size]`: whether each pixel overlaps each equal part of `first` to `last`."""
    length = jnp.maximum(last - first + 1, 1)
    starts, edges = (jnp.arange(size) - first) * bins, jnp.arange(bins)[:, None] * length
    return (starts + bins > edges) & (starts < edges + length)


class NonMaxSuppression(DataSized):
    """Rows of `(batch, class, box)`: the best boxes that overlap no better one of their class.

    Boxes are `(y1, x1, y2, x2)`, or `(x, y, width, height)` with `center_point_box`. With `size`
    the result has that many rows, cut short or ending in `fill_value`, and can be jitted.
    """

    center_point_box: bool = False
    fill_value: int = dataclasses.field(default=-1, kw_only=True)

    differentiable = False

    def infer(self, *inputs: Any) -> TensorType:
        return TensorType((self.size, 3), canonical(np.int64))

    def apply(
        self,
        boxes: Array,
        scores: Array,
        max_output_boxes_per_class: Static | None = None,
        iou_threshold: Fixed | None = None,
        score_threshold: Fixed | None = None,
    ) -> Any:
        require_layout(scores, 1)
        require_shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4))
        limit = min(max(int(_scalar(max_output_boxes_per_class, 0)), 0), scores.shape[2])
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            first, second = first - second / 2, first + second / 2
        eligible = scores > _scalar(score_threshold, -np.inf)
        picks = _select(first, second, scores, eligible, _scalar(iou_threshold, 0.0), limit)
        xp: Any = np if self.size is None else jnp
        rows = xp.stack([*xp.indices(picks.shape)[:2], picks], -1).reshape(picks.size, 3)
        if self.size is None:
            return rows[rows[:, 2] >= 0]
        chosen = jnp.flatnonzero(picks >= 0, size=self.size, fill_value=picks.size)
        return jnp.concatenate([rows, jnp.full((1, 3), self.fill_value)])[chosen]


def _scalar(value: Any, default: float) -> Any:
    return default if value is None or value.size == 0 else value.reshape(())


@jax.jit(static_argnames="limit")
def _select(
    first: Array, second: Array, scores: Array, eligible: Array, threshold: Any, limit: int
) -> Array:
    """For each batch and class, the chosen boxes in order and then -1s, from opposite corners."""

    def select(low: Array, high: Array, scores: Array, eligible: Array) -> Array:
        areas = jnp.prod(high - low, -1)

        def take_best(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, picks, left = carry
            best = jnp.argmax(jnp.where(left, scores, -jnp.inf))
            sides = jnp.minimum(high, high[best]) - jnp.maximum(low, low[best])
            shared = jnp.prod(jnp.maximum(sides, 0), -1)
            overlaps = exact_quotient(shared, areas + areas[best] - shared) > threshold
            return count + 1, picks.at[count].set(best), (left & ~overlaps).at[best].set(False)

        start = jnp.array(0), jnp.full(limit, -1), eligible
        if limit == 0:
            return start[1]
        return lax.while_loop(lambda c: (c[0] < limit) & c[2].any(), take_best, start)[1]

    each_class = jax.vmap(select, in_axes=(None, None, 0, 0))
    corners = jnp.minimum(first, second), jnp.maximum(first, second)
    return jax.vmap(each_class)(*corners, scores, eligible)
