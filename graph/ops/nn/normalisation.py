"""Normalisation. Statistics are taken in float32 or wider, and the result has the input's dtype."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jax import lax

from ...op import Array, Context, DType, OnnxNode, OnnxOp, Op, PositiveInt, Statistic, Weight
from ...op.values import TensorType, canonical
from ..common import first, magnitude, require_float, require_positive, require_shape, widened
from ..spatial.base import Sizes, along_channels, is_known, require_layout, root


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the biased variance, in two passes so that a large mean costs no precision."""
    require_float(x)
    mean = jnp.mean(widened(x), axes, keepdims=True)
    return mean, jnp.mean(jnp.square(widened(x) - mean), axes, keepdims=True)


def _standardise(x: Array, mean: Array, variance: Array, eps: float) -> Array:
    return (widened(x) - mean) * lax.rsqrt(variance + eps)


def _affine(y: Array, scale: Array | None, bias: Array | None, dtype: Any) -> Array:
    if scale is not None:
        y *= jnp.broadcast_to(scale.astype(y.dtype), y.shape)
    if bias is not None:
        y += jnp.broadcast_to(bias.astype(y.dtype), y.shape)
    return y.astype(dtype)


def _channel_affine(y: Array, scale: Array | None, bias: Array | None, dtype: Any) -> Array:
    return _affine(y, along_channels(scale, y), along_channels(bias, y), dtype)


def _affine_weights(shape: tuple[int, ...], scale: bool, bias: bool) -> dict[str, Weight]:
    weights = {"weight": Weight(shape, 1.0)} if scale else {}
    return weights | ({"bias": Weight(shape, 0.0)} if scale and bias else {})


def _axes_from(axis: int, x: Array) -> tuple[int, ...]:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for {x.ndim} axes")
    return tuple(range(axis % x.ndim, x.ndim))


class _OverTrailingAxes(Op):
    normalized_shape: Sizes
    eps: float = 1e-5
    elementwise_affine: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.normalized_shape
        return (shape,) if isinstance(shape, int) else shape

    def validate(self) -> None:
        require_positive(normalized_shape=min(self.shape, default=0))

    def first_axis(self, x: Any) -> int:
        axis = -len(self.shape)
        pairs = zip(x.shape[axis:], self.shape, strict=True)
        if len(x.shape) < -axis or any(is_known(size) and size != needed for size, needed in pairs):
            raise ValueError(f"needs an input whose shape ends with {self.shape}")
        return axis

    def infer(self, x: Any) -> Any:
        if x.shape is None or all(map(is_known, x.shape[self.first_axis(x) :])):
            return NotImplemented
        return TensorType((*x.shape[: self.first_axis(x)], *self.shape), x.dtype)


class LayerNorm(_OverTrailingAxes):
    """Standardises the trailing axes, which have `normalized_shape`, then scales and shifts."""

    bias: bool = True

    def weights(self) -> dict[str, Weight]:
        return _affine_weights(self.shape, self.elementwise_affine, self.bias)

    def apply(self, x: Array, *, context: Context) -> Array:
        norm = LayerNormalization(self.first_axis(x), self.eps)
        return norm.apply(x, context.weight("weight"), context.weight("bias"))


class RmsNorm(_OverTrailingAxes):
    """`weight · x / sqrt(mean(x²) + eps)` over the trailing axes, which have `normalized_shape`."""

    def weights(self) -> dict[str, Weight]:
        return _affine_weights(self.shape, self.elementwise_affine, bias=False)

    def apply(self, x: Array, *, context: Context) -> Array:
        y = widened(x) * inverse_rms(x, self.first_axis(x), self.eps)
        return _affine(y, context.weight("weight"), None, x.dtype)


def inverse_rms(x: Array, axis: int, eps: float) -> Array:
    """`1 / sqrt(mean(x²) + eps)` over the axes from `axis` on."""
    require_float(x)
    return lax.rsqrt(jnp.mean(jnp.square(widened(x)), _axes_from(axis, x), keepdims=True) + eps)


class RMSNormalization(OnnxOp):
    """`scale · x / sqrt(mean(x²) + epsilon)` over the axes from `axis` on, in `scale`'s dtype."""

    axis: int = -1
    epsilon: float = 1e-5
    stash_type: DType = "float32"

    def apply(self, x: Array, scale: Array) -> Array:
        y = widened(x) * inverse_rms(x, self.axis, self.epsilon)
        return _affine(y, scale, None, scale.dtype)


class LayerNormalization(OnnxOp, counts_outputs=True):
    """Standardises the axes from `axis` on, then scales and shifts.

    The second and third outputs are the mean and the inverse standard deviation, as `stash_type`.
    """

    axis: int = -1
    epsilon: float = 1e-5
    stash_type: DType = "float32"
    num_outputs: int = 1

    def apply(self, x: Array, scale: Array | None = None, bias: Array | None = None) -> Any:
        mean, variance = _moments(x, _axes_from(self.axis, x))
        y = _affine(_standardise(x, mean, variance, self.epsilon), scale, bias, x.dtype)
        statistics = mean, lax.rsqrt(variance + self.epsilon)
        stashed = (statistic.astype(canonical(self.stash_type)) for statistic in statistics)
        return first((y, *stashed), self.num_outputs)


def _standardise_groups(x: Array, groups: int, eps: float) -> Array:
    if x.shape[1] % groups:
        raise ValueError(f"cannot split {x.shape[1]} channels into {groups} groups")
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return _standardise(grouped, *_moments(grouped, _axes_from(2, grouped)), eps).reshape(x.shape)


class GroupNorm(Op):
    """Standardises each sample's groups of channels, then scales and shifts each channel."""

    num_groups: PositiveInt
    num_channels: PositiveInt
    eps: float = 1e-5
    affine: bool = True
    bias: bool = True

    def validate(self) -> None:
        if self.num_channels % self.num_groups:
            raise ValueError(
                f"num_groups ({self.num_groups}) must divide num_channels ({self.num_channels})."
            )

    def weights(self) -> dict[str, Weight]:
        return _affine_weights((self.num_channels,), self.affine, self.bias)

    def apply(self, x: Array, *, context: Context) -> Array:
        require_layout(x, channels=self.num_channels)
        y = _standardise_groups(x, self.num_groups, self.eps)
        return _channel_affine(y, context.weight("weight"), context.weight("bias"), x.dtype)


class GroupNormalization(OnnxOp):
    """`GroupNorm` with its scale and bias as inputs: one for each channel, or for each group."""

    num_groups: PositiveInt
    epsilon: float = 1e-5
    stash_type: DType = "float32"

    def apply(self, x: Array, scale: Array, bias: Array) -> Array:
        require_layout(x)
        y = _standardise_groups(x, self.num_groups, self.epsilon)
        require_shape("bias", bias, scale.shape)
        if scale.shape == (self.num_groups,):  # As in opset 18.
            scale, bias = (jnp.repeat(v, x.shape[1] // self.num_groups) for v in (scale, bias))
        require_shape("scale", scale, x.shape[1:2])
        return _channel_affine(y, scale, bias, x.dtype)


class InstanceNormalization(OnnxOp):
    """Standardises each channel of each sample, then scales and shifts it."""

    epsilon: float = 1e-5

    def apply(self, x: Array, scale: Array, bias: Array) -> Array:
        require_layout(x, channels=scale.size)
        y = _standardise(x, *_moments(x, _axes_from(2, x)), self.epsilon)
        return _channel_affine(y, scale, bias, x.dtype)


class BatchNormalization(OnnxOp):
    """Standardises each channel by the given statistics, then scales and shifts it.

    In `training_mode` it uses the batch's statistics, and the updated running mean and variance
    follow the result. `return_statistics` adds the batch's mean and inverse standard deviation, the
    last two outputs before opset 14. Without `spatial`, each position has its own statistics.
    `training_mode=None` follows the model's `training`. With `unbiased` the running variance
    follows the batch's unbiased variance, as in PyTorch.
    """

    epsilon: float = 1e-5
    momentum: float = 0.9
    training_mode: bool | None = False
    spatial: bool = True
    return_statistics: bool = False
    unbiased: bool = False

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        if node.version < 14 and node.num_outputs > 1:
            node.attributes |= {"training_mode": True, "return_statistics": True}
        return super().from_onnx(node)

    def apply(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        mean: Statistic,
        var: Statistic,
        *,
        context: Context | None = None,
    ) -> Any:
        follows = self.training_mode is None
        training = context and context.training if follows else self.training_mode
        channels = x[:, None] if x.ndim == 1 else x
        shape = channels.shape[1:2] if self.spatial else channels.shape[1:]
        for name, values in {"scale": scale, "bias": bias, "mean": mean, "var": var}.items():
            require_shape(name, values, shape)
        if training:
            moments = _moments(channels, (0, *range(1 + len(shape), x.ndim)))
        else:
            moments = along_channels(widened(mean), x), along_channels(widened(var), x)
        y = _standardise(channels, *moments, self.epsilon)
        y = _channel_affine(y, scale, bias, x.dtype).reshape(x.shape)
        if not (training or follows):
            return y
        batch_mean, batch_var = (moment.reshape(shape) for moment in moments)
        statistics = [mean, var]
        if training:
            count = math.prod((x.shape[0], *x.shape[1 + len(shape) :]))
            correction = count / jnp.maximum(count - 1, 1) if self.unbiased else 1
            statistics = [
                self.momentum * widened(old) + (1 - self.momentum) * new
                for old, new in ((mean, batch_mean), (var, batch_var * correction))
            ]
        if self.return_statistics:
            statistics += [batch_mean, lax.rsqrt(batch_var + self.epsilon)]
        return y, *(statistic.astype(mean.dtype) for statistic in statistics)


class _RunningNorm(Op):
    """A per-channel norm that can keep running statistics, and use them when not training."""

    num_features: PositiveInt
    eps: float = 1e-5
    momentum: float | None = 0.1
    affine: bool = True
    track_running_stats: bool = True
    bias: bool = True

    rank: ClassVar[int]
    across_batch: ClassVar[bool] = True

    def weights(self) -> dict[str, Weight]:
        shape = (self.num_features,)
        weights = _affine_weights(shape, self.affine, self.bias)
        if self.track_running_stats:
            weights["running_mean"] = Weight(shape, 0.0, trainable=False)
            weights["running_var"] = Weight(shape, 1.0, trainable=False)
            if self.momentum is None:
                weights["num_batches_tracked"] = Weight((), 0, trainable=False, dtype="int32")
        return weights

    def apply(self, x: Array, *, context: Context) -> Array:
        is_flat = self.across_batch and self.rank == 1 and x.ndim == 2
        require_layout(x, 0 if is_flat else self.rank, self.num_features)
        require_float(x)
        if self.track_running_stats and not context.training:
            mean = along_channels(widened(context.weight("running_mean")), x)
            variance = along_channels(widened(context.weight("running_var")), x)
        else:
            axes = (0,) * self.across_batch + tuple(range(2, x.ndim))
            count = math.prod(x.shape[axis] for axis in axes)
            if count == 1:
                raise ValueError("needs more than one value for each channel to take statistics")
            mean, variance = _moments(x, axes)
            if self.track_running_stats and x.size:
                self._track(context, running_mean=mean, running_var=variance * count / (count - 1))
        y = _standardise(x, mean, variance, self.eps)
        return _channel_affine(y, context.weight("weight"), context.weight("bias"), x.dtype)

    def _track(self, context: Context, **statistics: Array) -> None:
        momentum: Any = self.momentum
        if momentum is None:  # The plain average of all batches so far.
            batches = context.weight("num_batches_tracked") + 1
            context.update("num_batches_tracked", batches)
            momentum = 1 / batches
        for name, statistic in statistics.items():
            old, new = widened(context.weight(name)), statistic.mean(0).ravel()
            context.update(name, ((1 - momentum) * old + momentum * new).astype(old.dtype))


class BatchNorm1d(_RunningNorm, rank=1):
    """PyTorch's batch norm of `[N, C]` or `[N, C, L]`. Running statistics are in `state`."""


class BatchNorm2d(_RunningNorm, rank=2):
    """PyTorch's batch norm of `[N, C, H, W]`. Running statistics are in `state`."""


class BatchNorm3d(_RunningNorm, rank=3):
    """PyTorch's batch norm of `[N, C, D, H, W]`. Running statistics are in `state`."""


class _InstanceNorm(_RunningNorm):
    momentum: float = 0.1
    affine: bool = False
    track_running_stats: bool = False

    across_batch = False


class InstanceNorm1d(_InstanceNorm, rank=1):
    """PyTorch's instance norm: standardises each channel of each sample of `[N, C, L]`."""


class InstanceNorm2d(_InstanceNorm, rank=2):
    """PyTorch's instance norm: standardises each channel of each sample of `[N, C, H, W]`."""


class InstanceNorm3d(_InstanceNorm, rank=3):
    """PyTorch's instance norm: standardises each channel of each sample of `[N, C, D, H, W]`."""


class LpNormalization(OnnxOp):
    """Divides by the L1 or L2 norm along `axis`. Zeros stay zeros."""

    axis: int = -1
    p: Literal[1, 2] = 2

    def apply(self, x: Array) -> Array:
        # Dividing by the largest magnitude first changes no result, and no square can overflow.
        x_max = lax.stop_gradient(jnp.max(jnp.abs(widened(x)), self.axis, keepdims=True, initial=0))
        scaled = widened(x) / jnp.where((x_max > 0) & jnp.isfinite(x_max), x_max, 1)
        norm = root(jnp.sum(magnitude(scaled) ** self.p, self.axis, keepdims=True), self.p)
        return (scaled / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


class MeanVarianceNormalization(OnnxOp):
    """`(x − mean) / (standard deviation + epsilon)` over `axes`; over all if that is empty."""

    axes: tuple[int, ...] = (0, 2, 3)
    epsilon: float = 1e-9

    def apply(self, x: Array) -> Array:
        mean, variance = _moments(x, self.axes or tuple(range(x.ndim)))
        return ((widened(x) - mean) / (root(variance, 2) + self.epsilon)).astype(x.dtype)


class LRN(OnnxOp):
    """`x / (bias + alpha · mean(x²)) ** beta`, with the mean over `size` neighbouring channels."""

    size: PositiveInt
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def apply(self, x: Array) -> Array:
        require_layout(x)
        window, strides = (1, self.size) + (1,) * (x.ndim - 2), (1,) * x.ndim
        squares = lax.reduce_window(jnp.square(widened(x)), 0.0, lax.add, window, strides, "SAME")
        divisor = (self.bias + self.alpha / self.size * squares) ** self.beta
        return (widened(x) / divisor).astype(x.dtype)
