"""The adapter of a convolution."""

import jax.numpy as jnp

from ...op import Array, OnnxValue, OnnxWriter, Op
from .convolution import Conv, OnnxConvTranspose


class LowRankConvUpdate(Op):
    """`y + scale · conv(x, b @ a)`, without forming that weight: see `lora`.

    `a` is `[rank, in / groups, *kernel]`, and serves every group. `b` is `[out, rank, 1, ...]`.
    `conv` is a `Conv` or an `OnnxConvTranspose` that states its `kernel_shape`.
    """

    conv: Conv | OnnxConvTranspose
    scale: float = 1.0

    product_inputs = (1,)

    def validate(self) -> None:
        if not self.conv.kernel_shape:
            raise ValueError("conv must state its kernel_shape.")

    @property
    def _axes(self) -> list[int]:
        """Puts `a` in the layout of the weight that `conv` takes."""
        channels = [1, 0] if isinstance(self.conv, OnnxConvTranspose) else [0, 1]
        return [*channels, *range(2, 2 + len(self.conv.kernel_shape))]

    @property
    def _repeats(self) -> list[int]:
        return [self.conv.group] + [1] * (1 + len(self.conv.kernel_shape))

    def apply(self, y: Array, x: Array, a: Array, b: Array) -> Array:
        reduced = self.conv.apply(x, jnp.tile(a.transpose(self._axes), self._repeats))
        return y + Conv(group=self.conv.group).apply(self.scale * reduced, b).astype(y.dtype)

    def to_onnx(self, w: OnnxWriter, y: OnnxValue, x: OnnxValue, *factors: OnnxValue) -> OnnxValue:
        a, b = (w.like(factor, x) for factor in factors)
        reduced = w.call(self.conv, x, w.Tile(w.Transpose(a, perm=self._axes), self._repeats))
        return y + w.like(w.Conv(self.scale * reduced, b, group=self.conv.group), y)
