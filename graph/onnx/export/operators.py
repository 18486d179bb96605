"""Ops that are ONNX's own operators, with rules where their fields go beyond its attributes."""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from ... import ops
from ...op import Op
from ...op.fields import bits
from ...op.values import is_float
from ..schemas import newest_opset
from .writer import NeedsOpset, Value, Writer, exports, promoted

# Fields that change no result.
_HINTS = ("inplace", "cudnn")


def as_operator(op: Op, w: Writer, *inputs: Any, **changes: Any) -> Any:
    """Writes `op` as the operator that loads as it. A field changed to `None` is dropped."""
    schema = w.schema(op.onnx_name or op.kind, op.onnx_domain)
    settings = op.settings() | changes
    names = {op.onnx_field(attribute): attribute for attribute in schema.attributes}
    if "num_outputs" not in names:  # The node's own outputs say how many.
        settings.pop("num_outputs", None)
    defaults = {field.name: bits(field.default) for field in dataclasses.fields(op)}
    attributes = {}
    for field, value in settings.items():
        if value is None or field in _HINTS or (isinstance(value, tuple | str) and not value):
            continue
        if field in names:
            attributes[names[field]] = value
        elif bits(value) != defaults[field]:
            w.require_attribute(schema, lambda name: op.onnx_field(name) == field)  # noqa: B023
            raise ValueError(f"ONNX's {schema.name} has nothing like {field}={value!r}")
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":
        attributes.pop("pads", None)
    count = max(w.num_outputs, schema.min_output)
    return w.add(schema.name, *inputs, outputs=count, domain=schema.domain, **attributes)


@exports(
    *(getattr(ops, name) for name in ops.__all__ if name.startswith("Reduce")),
    ops.Squeeze,
    ops.Unsqueeze,
)
def _with_axes(op: Any, w: Writer, x: Value, axes: Any = None) -> Value:
    if op.axes not in (None, ()):
        axes = np.ravel(op.axes)
    elif axes is not None and not isinstance(axes, Value):
        axes = np.ravel(axes)
    return as_operator(op, w, x, axes, axes=None)


@exports(ops.CumSum, ops.CumProd)
def _cumulative(op: Op, w: Writer, x: Value, axis: Any = 0) -> Value:
    return as_operator(op, w, x, axis)


@exports(ops.Range)
def _range(op: Op, w: Writer, start: Any, limit: Any, delta: Any = 1) -> Value:
    return w.Range(start, limit, delta)


@exports(ops.Split)
def _split(op: ops.Split, w: Writer, x: Value, split: Any = None) -> Any:
    if split is None or (not isinstance(split, Value) and not np.size(split)):
        return as_operator(op, w, x)
    return as_operator(op, w, x, split, num_outputs=None)


@exports(ops.Mod)
def _mod(op: ops.Mod, w: Writer, a: Any, b: Any) -> Value:
    is_known = all(getattr(x, "dtype", True) is not None for x in (a, b))
    if op.fmod or not (is_known and is_float(promoted(a, b))):
        return as_operator(op, w, a, b)
    rest = w.Mod(a, b, fmod=True)  # The only form for floats.
    return w.Where(w.Sign(rest) * w.Sign(w.like(b, rest)) < 0, rest + b, rest)


@exports(ops.Pow)
def _pow(op: Op, w: Writer, base: Any, exponent: Any) -> Value:
    has_number = type(base) in (int, float) or type(exponent) in (int, float)
    if has_number and all(getattr(x, "dtype", True) is not None for x in (base, exponent)):
        dtype = promoted(base, exponent)
        base, exponent = w.cast(base, dtype), w.cast(exponent, dtype)
    return w.Pow(base, exponent)


@exports(ops.Gemm)
def _gemm(op: ops.Gemm, w: Writer, a: Any, b: Any, c: Any = None) -> Value:
    if not isinstance(a, Value) or a.source is None or a.source.ndim in (2, None):
        return as_operator(op, w, a, b, c)
    if op.trans_a and (rank := len(a.shape)) > 1:
        a = w.Transpose(a, perm=[*range(rank - 2), rank - 1, rank - 2])
    y = op.alpha * (a @ (w.Transpose(b) if op.trans_b else b))
    return y if c is None else y + op.beta * w.like(c, y)


@exports(ops.ConstantOfShape)
def _constant_of_shape(op: ops.ConstantOfShape, w: Writer, shape: Any) -> Value:
    value = np.array(0 if op.value is None else op.value, op.dtype)
    return w.ConstantOfShape(shape, value=value.reshape(1))


@exports(ops.Softmax, ops.LogSoftmax, ops.Hardmax)
def _on_axis(op: Any, w: Writer, x: Value) -> Value:
    axis = op.dim if isinstance(op, ops.Softmax) else op.axis
    if not op.flatten:
        return w.add(op.kind, x, axis=axis)
    return w.Reshape(w.add(op.kind, w.Flatten(x, axis=axis), axis=1), w.Shape(x), allowzero=True)


@exports(ops.Dropout)
def _dropout(op: ops.Dropout, w: Writer, x: Value, ratio: Any = None, mode: Any = None) -> Any:
    mode = np.bool_(op.training_mode) if mode is None else mode
    if not isinstance(mode, Value) and not mode and not op.return_mask:
        return x
    results = w.Dropout(x, op.p if ratio is None else ratio, mode, outputs=w.num_outputs)
    if not isinstance(mode, Value) and mode:
        w.record(training_mode=True)
    return results


@exports(ops.StopGradient)
def _stop_gradient(op: ops.StopGradient, w: Writer, x: Value) -> Value:
    y = w.Identity(x)
    w.record(stop_gradient=True)
    return y


@exports(ops.Assign)
def _assign(op: ops.Assign, w: Writer, x: Value, *buffers_and_values: Value) -> Value:
    return x


@exports(ops.Gather)
def _gather(op: ops.Gather, w: Writer, data: Value, indices: Value) -> Value:
    taken = as_operator(op, w, data, indices, padding_idx=None)
    if op.padding_idx is not None:
        w.record(padding_idx=op.padding_idx)
    return taken


@exports(ops.BatchNormalization)
def _batch_normalization(op: ops.BatchNormalization, w: Writer, *inputs: Any) -> Any:
    if not op.spatial or w.num_outputs > (1 if op.training_mode is False else 3):
        raise ValueError("today's BatchNormalization has no such form")
    options = {"epsilon": op.epsilon, "momentum": op.momentum, "training_mode": op.training_mode}
    results = w.BatchNormalization(*inputs, **options, outputs=3 if op.training_mode else 1)
    mode = {} if op.training_mode is None else {"training_mode": op.training_mode}
    w.record(unbiased=op.unbiased, **mode)
    # In evaluation the next statistics are the present ones.
    return results if op.training_mode else (results, *inputs[3:])


@exports(ops.LayerNormalization)
def _layer_normalization(op: Any, w: Writer, x: Value, scale: Any = None, bias: Any = None) -> Any:
    scale = w.Expand(1.0, w.Shape(x, start=op.axis)) if scale is None else scale
    return as_operator(op, w, x, w.like(scale, x), w.like(bias, x))


@exports(ops.GroupNormalization)
def _group_normalization(op: Op, w: Writer, x: Value, *affine: Any) -> Value:
    def for_each_channel(vector: Value) -> Value:  # Opset 18 had one for each group.
        repeats = w.Unsqueeze(w.size(x, 1) / w.size(vector, 0), [0])
        return w.Reshape(w.Expand(w.Unsqueeze(vector, [1]), repeats), [-1])

    return as_operator(op, w, x, *(for_each_channel(w.like(vector, x)) for vector in affine))


@exports(ops.Upsample)
def _upsample(op: ops.Upsample, w: Writer, x: Value, scales: Any) -> Value:
    if op.mode == "nearest" and not isinstance(scales, Value) and np.min(scales) < 1:
        raise ValueError("today's Resize doesn't round as that of opset 10 did when it shrinks")
    return as_operator(op.resize, w, x, None, scales, nearest_mode="floor")


@exports(ops.Resize)
def _resize(op: ops.Resize, w: Writer, *inputs: Any) -> Value:
    if op.nearest_mode == "simple" or op.coordinate_transformation_mode == "tf_half_pixel_for_nn":
        raise ValueError("today's Resize no longer has this mode")
    x, *amounts = inputs  # Old files give an empty tensor for an absent input.
    amounts = [a if isinstance(a, Value) or np.size(a) else None for a in amounts]
    return as_operator(op, w, x, *amounts)


@exports(ops.HammingWindow)
def _hamming_window(op: ops.HammingWindow, w: Writer, size: Any) -> Value:
    if "alpha" in w.schema(op.kind).attributes:
        return as_operator(op, w, size)
    if (op.alpha, op.beta) != (25 / 46, 21 / 46):
        raise NeedsOpset("", newest_opset(""))
    return as_operator(op, w, size, alpha=None, beta=None)


@exports(ops.LabelEncoder)
def _label_encoder(op: ops.LabelEncoder, w: Writer, x: Value) -> Value:
    domain = op.onnx_domain
    w.require_attribute(w.schema(op.kind, domain), "keys_tensor".__eq__)
    keys = op.keys.astype(np.int64) if op.keys.dtype.kind in "iu" else op.keys  # For onnxruntime.
    tables = {"keys_tensor": keys, "values_tensor": op.values}
    default = None if op.default is None else np.array(op.default, op.values.dtype).reshape(1)
    return w.LabelEncoder(w.cast(x, keys.dtype), domain=domain, default_tensor=default, **tables)


@exports(ops.MatMulNBits)
def _matmul_n_bits(op: ops.MatMulNBits, w: Writer, x: Value, *stored: Any) -> Value:
    """It stays onnxruntime's own operator, so that adapters on 4-bit weights can be shipped."""
    w.opsets[op.onnx_domain] = 1
    inputs = [x, *(None if y is None else w.value(y) for y in stored)]
    attributes = [
        ir.AttrInt64(name.upper() if name in ("k", "n") else name, value)
        for name, value in op.settings().items()
    ]
    (y,) = w.append(op.kind, inputs, attributes, domain=op.onnx_domain)
    y.raw.type = x.raw.type
    return y
