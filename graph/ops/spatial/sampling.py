"""Reading an image between its pixels."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from ...op import Array, OnnxNode, OnnxOp, Op, Static
from ..common import require_shape, widened
from .base import cast_back, require_layout
from .padding import source_positions


class Taps(NamedTuple):
    """The pixels that points read along one axis, and their weights: each `[*points, taps]`."""

    pixels: Array
    weights: Array


def cubic_kernel(distance: Any, a: float = -0.75) -> Any:
    """Keys's cubic convolution kernel, at non-negative distances."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return near * (distance <= 1) + far * ((distance > 1) & (distance < 2))


def nearest_taps(positions: Array) -> Taps:
    return Taps(jnp.round(positions)[..., None], jnp.ones_like(positions)[..., None])


def linear_taps(positions: Array) -> Taps:
    below = jnp.floor(positions)
    fraction = positions - below
    return Taps(jnp.stack([below, below + 1], -1), jnp.stack([1 - fraction, fraction], -1))


def cubic_taps(positions: Array) -> Taps:
    below, fraction = jnp.floor(positions), positions - jnp.floor(positions)
    distances = jnp.stack([1 + fraction, fraction, 1 - fraction, 2 - fraction], -1)
    return Taps(below[..., None] + jnp.arange(-1, 3), cubic_kernel(distances))


@jax.vmap
def interpolate(image: Array, taps: Sequence[Taps]) -> Array:
    """Samples `[N, C, *spatial]` to `[N, C, *points]`. Pixels outside the image are zeros."""
    axes = range(-len(taps), 0)
    pixels, weights = [], []
    for axis, tap in zip(axes, taps, strict=True):
        others = [other for other in axes if other != axis]
        pixels.append(jnp.expand_dims(tap.pixels.astype(int), others))
        weights.append(jnp.expand_dims(tap.weights, others))
    values = image.at[:, *pixels].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.sum(values * functools.reduce(operator.mul, weights), tuple(axes))


class GridSample(OnnxOp):
    """Samples `x` at the points of `grid`, `[N, *output, rank]`: in [-1, 1], last axis first."""

    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        # Before opset 20 the modes were "bilinear" and "bicubic".
        node.attributes["mode"] = node.attributes.get("mode", "linear").removeprefix("bi")
        return super().from_onnx(node)

    def apply(self, x: Array, grid: Array) -> Array:
        require_layout(x, grid.ndim - 2)
        require_shape("grid", grid, (x.shape[0], *grid.shape[1:-1], x.ndim - 2))
        sizes = enumerate(x.shape[2:])
        taps = [self._taps(widened(grid[..., -1 - axis]), size) for axis, size in sizes]
        return cast_back(interpolate(x, taps), x.dtype)

    def _taps(self, coordinates: Array, size: Any) -> Taps:
        if self.padding_mode != "reflection":
            # From here on every tap is outside even the smallest image. Infinity has no fraction.
            coordinates = jnp.clip(coordinates, -8, 8)
        positions = ((coordinates + 1) * (size - self.align_corners) - (not self.align_corners)) / 2
        taps_at = {"linear": linear_taps, "nearest": nearest_taps, "cubic": cubic_taps}[self.mode]
        pixels, weights = taps_at(positions)
        if self.padding_mode == "border":
            pixels = source_positions(pixels, size, "edge")
        elif self.padding_mode == "reflection":
            pixels = source_positions(
                pixels, size, "reflect" if self.align_corners else "symmetric"
            )
        return Taps(pixels, weights)


class AffineGrid(OnnxOp):
    """The grid for `GridSample` that applies the affine maps `theta` to an image of `size`."""

    align_corners: bool = False

    def apply(self, theta: Array, size: Static) -> Array:
        batch, _, *sizes = size.tolist()
        require_shape("theta", theta, (batch, len(sizes), len(sizes) + 1))
        maps = widened(theta)
        centres = [self._centres(count, maps.dtype) for count in sizes]
        points = jnp.stack(jnp.meshgrid(*centres, indexing="ij")[::-1], -1)
        points = jnp.concatenate([points, jnp.ones_like(points[..., :1])], -1)
        # TF32 would move the points of a large image by whole pixels.
        return jnp.einsum("nij,...j->n...i", maps, points, precision="highest").astype(theta.dtype)

    def _centres(self, count: Any, dtype: Any) -> Array:
        steps = 2 * jnp.arange(count, dtype=dtype)
        if self.align_corners:
            return steps / jnp.maximum(count - 1, 1) - 1
        return (steps + 1) / count - 1
