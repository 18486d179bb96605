"""The pieces of YOLO-style networks that PyTorch has no layer for."""

import math

import jax
import jax.numpy as jnp

import pallas_ops

from ...op import Array, Context, OnnxValue, OnnxWriter, Op, PositiveInt, Weight, nested_weights
from ..common import require_float, widened
from ..maths.matrices import Einsum
from ..spatial.base import Sizes, along_channels, require_layout
from ..spatial.convolution import Conv2d, ConvPadding, PaddingMode
from .activations import Silu
from .normalisation import BatchNorm2d


class ChannelChunk(Op):
    """Channels `[chunk_offset, chunk_offset + chunk_c)` of an input that has `c_total`."""

    c_total: int
    chunk_c: int
    chunk_offset: int

    def validate(self) -> None:
        start, end = self.chunk_offset, self.chunk_offset + self.chunk_c
        if not 0 <= start < end <= self.c_total:
            raise ValueError(f"channels [{start}, {end}) are no chunk of {self.c_total}.")

    def apply(self, x: Array) -> Array:
        require_layout(x, channels=self.c_total)
        return x[:, self.chunk_offset : self.chunk_offset + self.chunk_c]

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Slice(x, [self.chunk_offset], [self.chunk_offset + self.chunk_c], [1])


class ChannelCat(Op):
    """Joins any number of inputs, with `c_total` channels between them, on axis 1."""

    c_total: int

    def apply(self, *xs: Array) -> Array:
        y = jnp.concatenate(xs, axis=1)
        require_layout(y, channels=self.c_total)
        return y

    def to_onnx(self, w: OnnxWriter, *xs: OnnxValue) -> OnnxValue:
        return w.Concat(*xs, axis=1)


class ChannelBiasAdd(Op):
    """Adds its own `bias`, of shape `[c]` and zero at first, along axis 1."""

    c: PositiveInt

    def weights(self) -> dict[str, Weight]:
        return {"bias": Weight((self.c,))}

    def apply(self, x: Array, *, context: Context) -> Array:
        require_layout(x, channels=self.c)
        require_float(x)
        return x + along_channels(context.weight("bias", x.dtype), x)

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return x + w.Reshape(w.weight("bias", x), [self.c] + [1] * (len(x.shape) - 2))


class _ConvNorm(Op):
    conv: Conv2d
    bn: BatchNorm2d

    def weights(self) -> dict[str, Weight]:
        return nested_weights(self.settings())

    def apply(self, x: Array, *, context: Context) -> Array:
        return context.call(self.bn, context.call(self.conv, x, scope="conv"), scope="bn")

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.call(self.bn, w.call(self.conv, x, scope="conv"), scope="bn")


class Conv2dBnSilu(Op):
    """`silu(scale · conv(x) + shift)`, from a batch norm's running statistics. For inference.

    It owns `conv.weight` and `bn.*`.
    """

    in_channels: int
    out_channels: int
    kernel_size: Sizes
    stride: Sizes = 1
    padding: ConvPadding = 0
    dilation: Sizes = 1
    groups: int = 1
    bn_eps: float = 1e-5
    bn_affine: bool = True
    bn_bias: bool = True
    padding_mode: PaddingMode = "zeros"

    @classmethod
    def of(cls, conv: Conv2d, bn: BatchNorm2d) -> "Conv2dBnSilu":
        """The fusion of a convolution without bias and a norm with running statistics."""
        settings = {name: value for name, value in conv.settings().items() if name != "bias"}
        return cls(**settings, bn_eps=bn.eps, bn_affine=bn.affine, bn_bias=bn.bias)

    @property
    def members(self) -> _ConvNorm:
        settings = {name: value for name, value in self.settings().items() if name[:3] != "bn_"}
        bn = BatchNorm2d(self.out_channels, self.bn_eps, affine=self.bn_affine, bias=self.bn_bias)
        return _ConvNorm(Conv2d(**settings, bias=False), bn)

    def validate(self) -> None:
        _ = self.members

    def weights(self) -> dict[str, Weight]:
        return self.members.weights()

    def apply(self, x: Array, *, context: Context) -> Array:
        if context.training:
            raise ValueError("is for inference; train the graph as it was before optimise()")
        return context.elementwise(pallas_ops.silu, context.call(self.members, x))

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.call(Silu(), w.call(self.members, x))


class Attention(Op):
    """YOLO's position-sensitive attention over the `H · W` positions of `[N, c, H, W]`.

    With `q, k, v = qkv(x)` for each head, it is `x + proj(softmax(q·k / √key_dim)·v + pe(v))`.
    Each of `qkv`, `pe` and `proj` is a convolution and a batch norm, named like `qkv.conv.weight`
    and `qkv.bn.running_mean`. ONNX's `Attention` is `MultiHeadAttention`.
    """

    c: PositiveInt
    num_heads: PositiveInt
    key_dim: PositiveInt

    def validate(self) -> None:
        if self.c % self.num_heads:
            raise ValueError(f"num_heads ({self.num_heads}) must divide c ({self.c}).")

    @property
    def members(self) -> dict[str, Op]:
        convs = {
            "qkv": Conv2d(self.c, self.c + 2 * self.num_heads * self.key_dim, 1, bias=False),
            "proj": Conv2d(self.c, self.c, 1, bias=False),
            "pe": Conv2d(self.c, self.c, 3, padding=1, groups=self.c, bias=False),
        }
        return {name: _ConvNorm(c, BatchNorm2d(c.out_channels, 1e-3)) for name, c in convs.items()}

    def weights(self) -> dict[str, Weight]:
        return nested_weights(self.members)

    def apply(self, x: Array, *, context: Context) -> Array:
        require_layout(x, 2, self.c)
        members = self.members

        def member(name: str, y: Array) -> Array:
            return context.call(members[name], y, scope=name)

        def regrouped(y: Array, channels: tuple[int, ...], positions: tuple[int, ...]) -> Array:
            # In two steps, because explicit sharding can't follow a split and a merge at once.
            y = y.reshape(batch, math.prod(channels), height * width)
            return y.reshape(batch, *channels, *positions)

        batch, _, height, width = x.shape
        per_head = 2 * self.key_dim + self.c // self.num_heads
        heads = regrouped(member("qkv", x), (self.num_heads, per_head), (height * width,))
        q, k, v = jnp.split(heads, [self.key_dim, 2 * self.key_dim], axis=2)
        # Not `jax.nn.dot_product_attention`, which needs values as wide as the keys.
        scores = context.call(Einsum("nhdq,nhdk->nhqk"), widened(q), widened(k))
        weights = jax.nn.softmax(scores * self.key_dim**-0.5).astype(x.dtype)
        mixed = context.call(Einsum("nhdk,nhqk->nhdq"), v, weights)
        mixed, v = (regrouped(y, (self.c,), (height, width)) for y in (mixed, v))
        return x + member("proj", mixed + member("pe", v))

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        def member(name: str, y: OnnxValue) -> OnnxValue:
            return w.call(self.members[name], y, scope=name)

        sizes = [self.key_dim, self.key_dim, self.c // self.num_heads]
        heads = w.Reshape(member("qkv", x), [0, self.num_heads, sum(sizes), -1])
        q, k, v = w.Split(heads, sizes, axis=2, outputs=3)
        scores = w.Transpose(k, perm=[0, 1, 3, 2]) @ q * self.key_dim**-0.5
        mixed, v = (w.Reshape(y, w.Shape(x)) for y in (v @ w.Softmax(scores, axis=2), v))
        return x + member("proj", mixed + member("pe", v))
