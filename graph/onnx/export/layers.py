"""PyTorch's layers as ONNX operators, in evaluation mode."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...ops.spatial.base import Pads, Window
from ...ops.spatial.convolution import PAD_MODES
from .writer import Value, Writer, exports


def _ranks(*stems: str) -> list[Any]:
    return [getattr(ops, f"{stem}{rank}d") for stem in stems for rank in (1, 2, 3)]


# Windows and padding


def _flat(pads: Pads) -> list[int]:
    return [lo for lo, _ in pads] + [hi for _, hi in pads]


def _attributes(window: Window) -> dict[str, Any]:
    sizes = {"kernel_shape": window.kernel, "strides": window.strides, "pads": _flat(window.pads)}
    return sizes | {"dilations": window.dilations}


def _pad(w: Writer, x: Value, pads: Pads, mode: str = "constant", value: Any = None) -> Value:
    """As `ops.spatial.padding.pad`, which crops after a reflection and before any other padding."""
    amounts, axes = np.array(_flat(pads)), np.arange(-len(pads), 0)

    def cropped(x: Value) -> Value:
        return w.Pad(x, np.minimum(amounts, 0), None, axes) if amounts.min() < 0 else x

    x = x if mode == "reflect" else cropped(x)
    y = w.Pad(x, np.maximum(amounts, 0), w.like(value, x), axes, mode=mode)
    return cropped(y) if mode == "reflect" else y


@exports(*_ranks("ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad"))
def _pad_layer(op: Any, w: Writer, x: Value) -> Value:
    return _pad(w, x, op.pads, op.mode, getattr(op, "value", None))


@exports(*_ranks("Conv"))
def _conv(op: ops.Conv2d, w: Writer, x: Value) -> Value:
    window = op.window
    if op.padding_mode != "zeros":
        x = _pad(w, x, window.pads, PAD_MODES[op.padding_mode])
        window = window.with_pads([(0, 0)] * op.rank)
    weights = w.weight("weight", x), w.weight("bias", x)
    return w.Conv(x, *weights, **_attributes(window), group=op.groups)


@exports(ops.ConvTranspose, *_ranks("ConvTranspose"))
def _conv_transpose(op: ops.ConvTranspose, w: Writer, x: Value) -> Value:
    extra = [lo - hi for lo, hi in op.window.pads]
    attributes = _attributes(op.window.with_pads([(lo, lo) for lo, _ in op.window.pads]))
    weights = w.weight("weight", x), w.weight("bias", x)
    return w.ConvTranspose(x, *weights, **attributes, output_padding=extra, group=op.groups)


@exports(*_ranks("MaxPool"))
def _max_pool(op: ops.MaxPool2d, w: Writer, x: Value) -> Any:
    attributes = _attributes(op.window) | {"ceil_mode": op.ceil_mode}
    if not op.return_indices:
        return w.MaxPool(x, **attributes)
    y, indices = w.MaxPool(x, **attributes, outputs=2)  # ONNX counts through the whole batch.
    return y, w.Mod(indices, w.ReduceProd(w.Shape(x, start=2)))


@exports(*_ranks("AvgPool"))
def _avg_pool(op: ops.AvgPool2d, w: Writer, x: Value) -> Value:
    if op.divisor_override is None:
        options = {"ceil_mode": op.ceil_mode, "count_include_pad": op.count_include_pad}
        return w.AveragePool(x, **_attributes(op.window), **options)
    window = op.window.rounded_up() if op.ceil_mode else op.window
    means = w.AveragePool(x, **_attributes(window), count_include_pad=True)
    return means * (math.prod(window.kernel) / op.divisor_override)


@exports(*_ranks("LpPool"))
def _lp_pool(op: ops.LpPool2d, w: Writer, x: Value) -> Value:
    attributes = _attributes(op.window) | {"ceil_mode": op.ceil_mode}
    if op.norm_type == math.inf:
        return w.MaxPool(w.Abs(x), **attributes)
    means = w.AveragePool(w.Pow(w.widened(x), op.norm_type), **attributes)
    return w.like(w.Pow(means * math.prod(op.window.kernel), 1 / op.norm_type), x)


@exports(*_ranks("AdaptiveAvgPool"))
def _adaptive_avg_pool(op: ops.AdaptiveAvgPool2d, w: Writer, x: Value) -> Value:
    sizes = (op.output_size,) * op.rank if isinstance(op.output_size, int) else op.output_size
    if set(sizes) == {1}:
        return w.GlobalAveragePool(x)
    for axis, bins in enumerate(sizes, 2):
        if bins is not None:  # A matrix of the elements that each bin overlaps.
            size = w.size(x, axis)
            starts, edges = w.Unsqueeze(w.Range(0, size, 1), [1]) * bins, np.arange(bins) * size
            overlaps = w.like((starts + bins > edges) & (starts < edges + size), x)
            swap = list(range(op.rank + 2))
            swap[axis], swap[-1] = swap[-1], swap[axis]
            means = w.Transpose(x, perm=swap) @ (overlaps / w.ReduceSum(overlaps, [0]))
            x = w.Transpose(means, perm=swap)
    return x


@exports(ops.UpsampleNearest2d)
def _upsample_nearest(op: ops.UpsampleNearest2d, w: Writer, x: Value) -> Value:
    amounts = np.broadcast_to(op.scale_factor or op.size or 1, 2)
    if op.scale_factor and not np.any(amounts % 1):
        mode = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return w.Resize(x, None, np.array([1, 1, *amounts], np.float32), **mode)
    # `Resize` rounds otherwise than PyTorch where a position is nearly whole.
    for axis, amount in enumerate(amounts.astype(np.float64), 2):
        old = w.cast(w.size(x, axis), np.float64)
        new, step = (amount, old / amount) if op.size else (w.Floor(old * amount), 1 / amount)
        pixels = w.Range(0.0, w.cast(new, np.float32), 1.0) * w.cast(step, np.float32)
        x = w.Gather(x, w.Min(w.cast(pixels, np.int64), w.size(x, axis) - 1), axis=axis)
    return x


# Normalisation


def _affine(w: Writer, x: Value, shape: Any) -> tuple[Value, Value]:
    return w.weight("weight", x, np.ones(shape)), w.weight("bias", x, np.zeros(shape))


@exports(ops.LayerNorm)
def _layer_norm(op: ops.LayerNorm, w: Writer, x: Value) -> Value:
    return w.LayerNormalization(x, *_affine(w, x, op.shape), axis=-len(op.shape), epsilon=op.eps)


@exports(ops.RmsNorm)
def _rms_norm(op: ops.RmsNorm, w: Writer, x: Value) -> Value:
    wide = w.widened(x)
    y = wide / w.Sqrt(w.ReduceMean(wide * wide, np.arange(-len(op.shape), 0)) + op.eps)
    return w.like(y * w.weight("weight", y) if op.elementwise_affine else y, x)


@exports(ops.GroupNorm)
def _group_norm(op: ops.GroupNorm, w: Writer, x: Value) -> Value:
    affine = _affine(w, x, op.num_channels)
    return w.GroupNormalization(x, *affine, num_groups=op.num_groups, epsilon=op.eps)


@exports(*_ranks("BatchNorm", "InstanceNorm"))
def _running_norm(op: ops.BatchNorm2d, w: Writer, x: Value) -> Value:
    affine = _affine(w, x, op.num_features)
    if op.track_running_stats:
        mean, variance = w.weight("running_mean", x), w.weight("running_var", x)
    elif op.across_batch:
        axes = [0, *range(2, len(x.shape))]
        deviations = x - w.ReduceMean(x, axes)
        mean = w.ReduceMean(x, axes, keepdims=False)
        variance = w.ReduceMean(deviations * deviations, axes, keepdims=False)
    else:
        return w.InstanceNormalization(x, *affine, epsilon=op.eps)
    momentum = None if op.momentum is None else 1 - op.momentum
    y = w.BatchNormalization(x, *affine, mean, variance, epsilon=op.eps, momentum=momentum)
    if op.across_batch:
        w.record(unbiased=True)
    else:  # An instance norm must not train as a batch norm.
        w.record(training_mode=False)
    return y
