"""Gated activations: an activation of `gate`, times a `value` of the same shape."""

from typing import Literal

import jax

import pallas_ops

from ...op import Array, Context, OnnxOp, OnnxValue, OnnxWriter
from ..common import widened


def _check_shapes(gate: Array, value: Array) -> None:
    if gate.shape != value.shape:
        raise ValueError("gate and value must have the same shape")


class SwiGLU(OnnxOp):
    """`gate * sigmoid(alpha * gate) * value`."""

    alpha: float = 1.0

    elementwise = has_kernel = True
    product_inputs = (0, 1)

    def apply(self, gate: Array, value: Array, *, context: Context) -> Array:
        _check_shapes(gate, value)
        if self.alpha == 1:
            return pallas_ops.silu_gate(gate, value, implementation=context.implementation)
        wide = widened(gate)
        return (wide * jax.nn.sigmoid(self.alpha * wide) * value).astype(gate.dtype)

    def to_onnx(self, w: OnnxWriter, gate: OnnxValue, value: OnnxValue) -> OnnxValue:
        return gate * w.Sigmoid(self.alpha * gate) * value


class GeGLU(OnnxOp):
    """`gelu(gate) * value`."""

    approximate: Literal["none", "tanh"] = "none"

    elementwise = has_kernel = True
    product_inputs = (0, 1)

    def apply(self, gate: Array, value: Array, *, context: Context) -> Array:
        _check_shapes(gate, value)
        opened = context.elementwise(pallas_ops.gelu, widened(gate), approximate=self.approximate)
        return (opened * value).astype(gate.dtype)

    def to_onnx(self, w: OnnxWriter, gate: OnnxValue, value: OnnxValue) -> OnnxValue:
        return w.Gelu(gate, approximate=self.approximate) * value
