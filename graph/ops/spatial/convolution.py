"""Convolutions, plain and transposed, as layers and as ONNX ops."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from ...op import Context, Fixed, OnnxOp, Op, PositiveInt, Static, TensorType, Weight, uniform
from ..common import require_float, require_shape, widened
from ..maths.division import exact_quotient
from ..quantised.linear import MatMulInteger, rounds, to_codes
from . import shifted
from .base import (
    Sizes,
    Window,
    WindowOp,
    along_channels,
    has_unknown_sizes,
    per_axis,
    require_layout,
)
from .padding import pad_as_layer
from .sampling import interpolate, linear_taps


def _add_bias(y: Array, bias: Array | None) -> Array:
    require_shape("bias", bias, y.shape[1:2])
    return y if bias is None else y + along_channels(bias.astype(y.dtype), y)


def _check_weight(x: Array, weight: Array, groups: int, channels: int) -> None:
    require_layout(x, weight.ndim - 2, channels)
    if weight.shape[0] % groups:
        raise ValueError(f"cannot split a weight of shape {weight.shape} into {groups} groups")


def _convolve(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`weight` is `[out_channels, in_channels / groups, *kernel]`."""
    require_float(x)
    _check_weight(x, weight, groups, weight.shape[1] * groups)
    window.output_sizes(x.shape[2:])
    general = functools.partial(
        lax.conv_general_dilated,
        window_strides=window.strides,
        padding=window.pads,
        rhs_dilation=window.dilations,
        feature_group_count=groups,
    )
    operands = x, weight.astype(x.dtype)
    if on_cpu := shifted.cpu_form(*operands, window, groups):
        return _add_bias(lax.platform_dependent(*operands, cpu=on_cpu, default=general), bias)
    return _add_bias(general(*operands), bias)


def _convolve_transposed(
    x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    """`weight` is `[in_channels, out_channels / groups, *kernel]`. The window's pads crop."""
    require_float(x)
    _check_weight(x, weight, groups, weight.shape[0])
    grouped = weight.astype(x.dtype).reshape(groups, -1, *weight.shape[1:])
    swapped = grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1], *window.kernel)
    pads = zip(window.pads, window.extents, strict=True)
    y = lax.conv_general_dilated(
        x,
        jnp.flip(swapped, range(2, x.ndim)),
        (1,) * window.rank,
        [(extent - 1 - lo, extent - 1 - hi) for (lo, hi), extent in pads],
        lhs_dilation=window.strides,
        rhs_dilation=window.dilations,
        feature_group_count=groups,
    )
    if 0 in y.shape[2:]:
        raise ValueError("the padding crops the whole output away")
    return _add_bias(y, bias)


def _with_output_padding(window: Window, output_padding: Sizes) -> Window:
    extras = per_axis("output_padding", output_padding, window.rank, minimum=0)
    if any(
        e >= max(s, d) for e, s, d in zip(extras, window.strides, window.dilations, strict=True)
    ):
        raise ValueError(f"output_padding must be below the stride or the dilation, got {extras}.")
    return window.with_pads([(lo, hi - e) for (lo, hi), e in zip(window.pads, extras, strict=True)])


def _contract_patches(patches: Array, weight: Array, groups: int) -> Array:
    """A convolution from the windows' contents, `[batch, channels, *kernel, *output]`."""
    batch, sizes = patches.shape[0], patches.shape[weight.ndim :]
    weight = weight.reshape(groups, weight.shape[0] // groups, -1)
    patches = patches.reshape(batch, groups, weight.shape[2], *sizes)
    y = jnp.einsum("gok,ngk...->ngo...", weight, patches)
    return y.reshape(batch, groups * weight.shape[1], *sizes)


class _ConvLayer(Op):
    in_channels: PositiveInt
    out_channels: PositiveInt
    kernel_size: Sizes

    product_inputs = (0,)

    def check_channels(self, groups: int) -> None:
        for name, count in ("in_channels", self.in_channels), ("out_channels", self.out_channels):
            if count % groups:
                raise ValueError(f"groups ({groups}) must divide {name} ({count}).")

    def weight_and_bias(self, shape: tuple[int, ...], bias: bool) -> dict[str, Weight]:
        init = uniform(math.prod(shape[1:]) ** -0.5)
        weights = {"weight": Weight(shape, init)}
        return weights | ({"bias": Weight((self.out_channels,), init)} if bias else {})


ConvPadding = Sizes | Literal["same", "valid"]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Conv(_ConvLayer):
    stride: Sizes = 1
    padding: ConvPadding = 0
    dilation: Sizes = 1
    groups: PositiveInt = 1
    bias: bool = True
    padding_mode: PaddingMode = "zeros"

    rank: ClassVar[int]

    @property
    def window(self) -> Window:
        padding = 0 if isinstance(self.padding, str) else self.padding
        window = Window.of_layer(self.rank, self.kernel_size, self.stride, padding, self.dilation)
        if self.padding != "same":
            return window
        return window.with_pads([((extent - 1) // 2, extent // 2) for extent in window.extents])

    def validate(self) -> None:
        self.check_channels(self.groups)
        if max(self.window.strides) > 1 and self.padding == "same":
            raise ValueError(f"padding='same' needs a stride of 1, got {self.stride}.")

    def weights(self) -> dict[str, Weight]:
        shape = (self.out_channels, self.in_channels // self.groups, *self.window.kernel)
        return self.weight_and_bias(shape, self.bias)

    def apply(self, x: Array, *, context: Context) -> Array:
        window = self.window
        if self.padding_mode != "zeros":
            x = pad_as_layer(x, window.pads, PAD_MODES[self.padding_mode])
            window = window.with_pads([(0, 0)] * self.rank)
        return _convolve(x, context.weight("weight"), context.weight("bias"), window, self.groups)


class Conv1d(_Conv, rank=1):
    """PyTorch's convolution of `[N, C, L]`. `weight` is `[out, in / groups, *kernel]`."""


class Conv2d(_Conv, rank=2):
    """PyTorch's convolution of `[N, C, H, W]`. `weight` is `[out, in / groups, *kernel]`."""


class Conv3d(_Conv, rank=3):
    """PyTorch's convolution of `[N, C, D, H, W]`. `weight` is `[out, in / groups, *kernel]`."""


class ConvTranspose(_ConvLayer):
    """A transposed convolution over as many axes as `kernel_size` has; two if it is an int."""

    stride: Sizes = 1
    padding: Sizes = 0
    output_padding: Sizes = 0
    groups: PositiveInt = 1
    bias: bool = True
    dilation: Sizes = 1
    padding_mode: Literal["zeros"] = "zeros"

    rank: ClassVar[int | None] = None

    @property
    def window(self) -> Window:
        rank = self.rank or (2 if isinstance(self.kernel_size, int) else len(self.kernel_size))
        window = Window.of_layer(rank, self.kernel_size, self.stride, self.padding, self.dilation)
        return _with_output_padding(window, self.output_padding)

    def validate(self) -> None:
        self.check_channels(self.groups)
        _ = self.window

    def weights(self) -> dict[str, Weight]:
        shape = (self.in_channels, self.out_channels // self.groups, *self.window.kernel)
        return self.weight_and_bias(shape, self.bias)

    def apply(self, x: Array, *, context: Context) -> Array:
        weight, bias = context.weight("weight"), context.weight("bias")
        return _convolve_transposed(x, weight, bias, self.window, self.groups)


class ConvTranspose1d(ConvTranspose, rank=1):
    """A transposed convolution of `[N, C, L]`. `weight` is `[in, out / groups, *kernel]`."""


class ConvTranspose2d(ConvTranspose, rank=2):
    """A transposed convolution of `[N, C, H, W]`. `weight` is `[in, out / groups, *kernel]`."""


class ConvTranspose3d(ConvTranspose, rank=3):
    """A transposed convolution of `[N, C, D, H, W]`. `weight` is `[in, out / groups, *kernel]`."""


class _OnnxConv(WindowOp):
    group: PositiveInt = 1


class Conv(_OnnxConv):
    """A convolution whose weight, `[M, C / group, *kernel]`, and bias are inputs."""

    product_inputs = (0,)

    def apply(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return _convolve(x, weight, bias, self.window(x, weight.shape[2:]), self.group)


class OnnxConvTranspose(_OnnxConv):
    """A transposed convolution whose weight, `[C, M / group, *kernel]`, and bias are inputs."""

    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()

    onnx_name = "ConvTranspose"
    product_inputs = (0,)

    def apply(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        window = self.stated_window(weight.shape[2:])
        require_layout(x, window.rank)
        if self.output_shape or self.pads_to_same:
            window = self._cropped_to_fit(window, x.shape[2:])
        else:
            window = _with_output_padding(window, self.output_padding or 0)
        return _convolve_transposed(x, weight, bias, window, self.group)

    def _cropped_to_fit(self, window: Window, sizes: Sequence[Any]) -> Window:
        extras = per_axis("output_padding", self.output_padding or 0, window.rank, minimum=0)
        targets = [size * stride for size, stride in zip(sizes, window.strides, strict=True)]
        if self.output_shape:  # Some exporters include the batch and the channels.
            targets = list(per_axis("output_shape", self.output_shape[-window.rank :], window.rank))
        pads = []
        for axis, target in enumerate(targets):
            excess = (sizes[axis] - 1) * window.strides[axis] + window.extents[axis] - target
            crop = max_dim(excess + extras[axis], 0)
            before = crop // 2 if self.auto_pad == "SAME_UPPER" else crop - crop // 2
            pads.append((before, excess - before))
        return window.with_pads(pads)


class ConvInteger(_OnnxConv):
    """The int32 convolution of `x` and `weight`, each less its zero point."""

    differentiable = False

    def apply(
        self,
        x: Array,
        weight: Array,
        x_zero_point: Array | None = None,
        weight_zero_point: Array | None = None,
    ) -> Array:
        window = self.window(x, weight.shape[2:])
        _check_weight(x, weight, self.group, weight.shape[1] * self.group)
        is_8_bit = {x.dtype.name, weight.dtype.name} <= {"int8", "uint8"}
        if rounds() and is_8_bit and self.group == 1 and shifted.can_shift(x, window):
            zero = 0 if x_zero_point is None else x_zero_point.reshape(())
            operands = shifted.as_matrices(x, weight, window, fill=zero)
            zeros = (None if z is None else z.ravel() for z in (x_zero_point, weight_zero_point))
            return jnp.moveaxis(MatMulInteger().apply(*operands, *zeros), -1, 1)
        dtype = jnp.int32 if rounds() else jnp.float32
        x, weight = x.astype(dtype), weight.astype(dtype)
        if x_zero_point is not None:
            x -= x_zero_point.reshape(())
        if weight_zero_point is not None:
            weight -= weight_zero_point.reshape(-1, *[1] * (weight.ndim - 1))
        if not rounds():
            return Conv(**self.settings()).apply(x, weight)
        if shifted.is_depthwise(weight, self.group) and shifted.can_shift(x, window):
            return shifted.depthwise(x, weight, window)
        # cuDNN has no int32 convolution, and a float32 one is not exact.
        return _contract_patches(window.patches(x), weight, self.group)


class QLinearConv(_OnnxConv):
    """A convolution from quantised inputs to a quantised result. `bias` is int32."""

    differentiable = False

    def apply(
        self,
        x: Array,
        x_scale: Fixed,
        x_zero_point: Array,
        weight: Array,
        weight_scale: Fixed,
        weight_zero_point: Array,
        y_scale: Fixed,
        y_zero_point: Array,
        bias: Array | None = None,
    ) -> Array:
        sums = ConvInteger(**self.settings()).apply(x, weight, x_zero_point, weight_zero_point)
        scale = along_channels(exact_quotient(x_scale * weight_scale, y_scale).ravel(), sums)
        return to_codes(_add_bias(sums, bias) * scale, y_zero_point)


class DeformConv(_OnnxConv):
    """A convolution that reads each tap at a learned `offset`, and weighs it by `mask`."""

    offset_group: PositiveInt = 1

    product_inputs = (0,)

    def infer(self, x: Any, weight: Any, offset: Any, *others: Any) -> Any:
        if not has_unknown_sizes(x, weight, offset, *others):
            return NotImplemented
        return TensorType((x.shape[0], weight.shape[0], *offset.shape[2:]), x.dtype)

    def apply(
        self,
        x: Array,
        weight: Array,
        offset: Array,
        bias: Array | None = None,
        mask: Array | None = None,
    ) -> Array:
        window = self.window(x, weight.shape[2:])
        _check_weight(x, weight, self.group, weight.shape[1] * self.group)
        batch, channels, *sizes = x.shape
        places = window.output_sizes(sizes)
        taps = self.offset_group * math.prod(window.kernel)
        require_shape("offset", offset, (batch, taps * window.rank, *places))
        require_shape("mask", mask, (batch, taps, *places))

        # Each offset group of each sample is an image of its own.
        images = batch * self.offset_group
        offsets = widened(offset).reshape(images, *window.kernel, window.rank, *places)
        offsets = jnp.moveaxis(offsets, 1 + window.rank, 0)
        points = [linear_taps(tap + offsets[axis]) for axis, tap in enumerate(window.taps(sizes))]
        patches = interpolate(x.reshape(images, channels // self.offset_group, *sizes), points)
        if mask is not None:
            patches *= mask.reshape(images, 1, *window.kernel, *places)
        patches = patches.astype(x.dtype).reshape(batch, channels, *window.kernel, *places)
        return _add_bias(_contract_patches(patches, weight.astype(x.dtype), self.group), bias)


class Col2Im(WindowOp):
    """Sums the columns `[N, C · prod(block_shape), L]` back into `[N, C, *image_shape]`."""

    def infer(self, columns: Any, image_shape: Any, block_shape: Any) -> Any:
        if image_shape.value is None or block_shape.value is None or not has_unknown_sizes(columns):
            return NotImplemented
        channels = columns.shape[1] // math.prod(block_shape.value.tolist())
        return TensorType((columns.shape[0], channels, *image_shape.value.tolist()), columns.dtype)

    def apply(self, columns: Array, image_shape: Static, block_shape: Static) -> Array:
        window, sizes = self.stated_window(tuple(block_shape.tolist())), image_shape.tolist()
        require_layout(columns, 1)
        places, block = window.output_sizes(sizes), math.prod(window.kernel)
        batch, channels = columns.shape[0], columns.shape[1] // block
        require_shape("the input", columns, (batch, channels * block, math.prod(places)))
        blocks = columns.reshape(batch, channels, *window.kernel, *places)
        image = jnp.zeros((batch, channels, *sizes), columns.dtype).at[:, :, *window.taps(sizes)]
        return image.add(blocks, mode="drop", wrap_negative_indices=False)


class CausalConvWithState(OnnxOp):
    """A causal depthwise convolution of `[N, C, L]`, and the history that the next chunk needs."""

    activation: Literal["none", "silu", "swish"] = "none"
    dilation: PositiveInt = 1

    def apply(
        self, x: Array, weight: Array, bias: Array | None = None, past_state: Array | None = None
    ) -> tuple[Array, Array]:
        require_layout(x, 1)
        batch, channels, length = x.shape
        require_shape("weight", weight, (channels, 1, weight.shape[-1]))
        window = Window.of_layer(1, weight.shape[-1], 1, 0, self.dilation)
        history = (batch, channels, window.extents[0] - 1)
        require_shape("past_state", past_state, history)
        past = jnp.zeros(history, x.dtype) if past_state is None else past_state
        if length == 0:
            return x, past
        joined = jnp.concatenate([past, x], axis=2)
        y = _convolve(widened(joined), weight, bias, window, channels)
        y = y if self.activation == "none" else jax.nn.silu(y)
        return y.astype(x.dtype), joined[:, :, length:]
