"""Activations, with PyTorch's names and defaults, and the ONNX operators that mean the same."""

import dataclasses
import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

import pallas_ops

from ...op import Array, Context, OnnxOp, OnnxValue, OnnxWriter, Op
from ..common import widened
from ..elementwise import Elementwise


class _InPlace(Elementwise):
    inplace: bool = False


class Relu(_InPlace, OnnxOp, function=pallas_ops.relu):
    """`max(x, 0)`."""


class Relu6(_InPlace, function=pallas_ops.relu6):
    """`x` clipped to `[0, 6]`."""

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Clip(x, 0, 6)


class LeakyRelu(Elementwise, OnnxOp):
    """`x` where it is positive, else `negative_slope · x`."""

    negative_slope: float = 0.01
    inplace: bool = False

    function = pallas_ops.leaky_relu
    onnx_renames: ClassVar = {"alpha": "negative_slope"}


class PRelu(OnnxOp):
    """`x` where it is positive, else `slope · x`. `slope` broadcasts to `x`."""

    elementwise = True

    def apply(self, x: Array, slope: Array) -> Array:
        return jnp.where(x > 0, x, x * jnp.broadcast_to(slope, x.shape).astype(x.dtype))


class Threshold(Elementwise):
    """`x` where it is above `threshold`, else `value`."""

    threshold: float
    value: float
    inplace: bool = False

    function = pallas_ops.threshold

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Where(x <= self.threshold, self.value, x)


class ThresholdedRelu(Elementwise, OnnxOp):
    """`x` where it is above `alpha`, else 0."""

    alpha: float = 1.0

    def on_device(self, context: Context, x: Array) -> Array:
        return context.call(Threshold(self.alpha, 0), x)


class Hardtanh(Elementwise):
    """`x` clipped to `[min_val, max_val]`."""

    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False

    function = pallas_ops.hardtanh

    def validate(self) -> None:
        if self.min_val > self.max_val:
            raise ValueError(f"min_val is {self.min_val}, which is above max_val, {self.max_val}.")

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Clip(x, self.min_val, self.max_val)


class Hardsigmoid(_InPlace):
    """`alpha · x + beta` clipped to `[0, 1]`. The default slope is PyTorch's; ONNX's is 0.2."""

    _: dataclasses.KW_ONLY
    alpha: float = 1 / 6
    beta: float = 0.5

    onnx_name = "HardSigmoid"
    onnx_defaults: ClassVar = {"alpha": 0.2}

    def formula(self, x: Array) -> Array:
        if self == Hardsigmoid(self.inplace):  # Its kinks are at exactly ±3.
            return pallas_ops.hardsigmoid(x, implementation="reference")
        return pallas_ops.hardtanh(self.alpha * x + self.beta, 0, 1, implementation="reference")


class Hardswish(_InPlace, function=pallas_ops.hardswish, onnx_name="HardSwish"):
    """`x · hardsigmoid(x)`."""


class Hardshrink(Elementwise):
    """0 on `[-lambd, lambd]`, else `x`."""

    lambd: float = 0.5

    function = pallas_ops.hardshrink

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Shrink(x, lambd=self.lambd)


class Softshrink(Elementwise):
    """0 on `[-lambd, lambd]`, else `x` moved towards 0 by `lambd`."""

    lambd: float = 0.5

    function = pallas_ops.softshrink

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Shrink(x, lambd=self.lambd, bias=self.lambd)


class Shrink(Elementwise, OnnxOp):
    """0 on `[-lambd, lambd]`, else `x` moved towards 0 by `bias`."""

    lambd: float = 0.5
    bias: float = 0.0

    def formula(self, x: Array) -> Array:
        above = jnp.where(x > self.lambd, x - self.bias, 0)
        return jnp.where(x < -self.lambd, x + self.bias, above).astype(x.dtype)


class Elu(Elementwise, OnnxOp):
    """`x` where it is positive, else `alpha · (exp(x) − 1)`."""

    alpha: float = 1.0
    inplace: bool = False

    function = pallas_ops.elu


class Selu(_InPlace, OnnxOp):
    """`gamma · elu(x, alpha)`."""

    _: dataclasses.KW_ONLY
    alpha: float = 1.6732632423543772
    gamma: float = 1.0507009873554805

    def formula(self, x: Array) -> Array:
        return self.gamma * pallas_ops.elu(x, self.alpha, implementation="reference")


class Celu(Elementwise, OnnxOp):
    """`x` where it is positive, else `alpha · (exp(x / alpha) − 1)`."""

    alpha: float = 1.0
    inplace: bool = False

    function = pallas_ops.celu


class Gelu(Elementwise, OnnxOp):
    """`x · Φ(x)`, where `Φ` is the normal CDF. `approximate="tanh"` uses the tanh approximation."""

    approximate: bool | Literal["none", "tanh"] = "none"

    function = pallas_ops.gelu

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Gelu(x, approximate="tanh" if self.approximate in (True, "tanh") else "none")


class Mish(_InPlace, OnnxOp, function=pallas_ops.mish):
    """`x · tanh(softplus(x))`."""


class Sigmoid(Elementwise, OnnxOp, function=pallas_ops.sigmoid):
    """`1 / (1 + exp(−x))`."""


class Logsigmoid(Elementwise, function=pallas_ops.logsigmoid):
    """`log(sigmoid(x))`."""

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return -w.Softplus(-x)


class Silu(_InPlace, function=pallas_ops.silu):
    """`x · sigmoid(x)`."""

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return x * w.Sigmoid(x)


class Swish(Elementwise, OnnxOp):
    """`x · sigmoid(alpha · x)`."""

    alpha: float = 1.0

    def formula(self, x: Array) -> Array:
        return x * pallas_ops.sigmoid(self.alpha * x, implementation="reference")

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return x * w.Sigmoid(self.alpha * x)  # Few runtimes read the opset that has `Swish`.


class Softplus(Elementwise, OnnxOp):
    """`log(1 + exp(beta · x)) / beta`, and `x` where `beta · x` is above `threshold`."""

    beta: float = 1.0
    threshold: float = 20.0

    function = pallas_ops.softplus
    onnx_defaults: ClassVar = {"threshold": math.inf}

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        scaled = x if self.beta == 1 else self.beta * x
        y = w.Softplus(scaled) if self.beta == 1 else w.Softplus(scaled) / self.beta
        return y if self.threshold == math.inf else w.Where(scaled > self.threshold, x, y)


class Softsign(Elementwise, OnnxOp, function=pallas_ops.softsign):
    """`x / (1 + |x|)`."""


class Tanh(Elementwise, OnnxOp, function=pallas_ops.tanh):
    """The hyperbolic tangent."""


class Tanhshrink(Elementwise, function=pallas_ops.tanhshrink):
    """`x − tanh(x)`."""

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return x - w.Tanh(x)


# Gates: an activation of one input, times another.


class SiluGate(Op):
    """`silu(a) · b`, in one kernel."""

    elementwise = True
    has_kernel = True
    product_inputs = (0, 1)  # Its operands are the widest that a decoder keeps for its gradient.

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        b = b if context.suits_kernels(b) else b.astype(jnp.result_type(a, b))
        return pallas_ops.silu_gate(a, b, implementation=context.implementation)

    def to_onnx(self, w: OnnxWriter, a: OnnxValue, b: OnnxValue) -> OnnxValue:
        return a * w.Sigmoid(a) * b


class _Gate(OnnxOp, elementwise=True, has_kernel=True, product_inputs=(0, 1)):
    def check(self, gate: Array, value: Array) -> None:
        if gate.shape != value.shape:
            raise ValueError("gate and value must have the same shape")


class SwiGLU(_Gate):
    """`gate * sigmoid(alpha * gate) * value`."""

    alpha: float = 1.0

    def apply(self, gate: Array, value: Array, *, context: Context) -> Array:
        self.check(gate, value)
        if self.alpha == 1:
            return pallas_ops.silu_gate(gate, value, implementation=context.implementation)
        wide = widened(gate)
        return (wide * jax.nn.sigmoid(self.alpha * wide) * value).astype(gate.dtype)

    def to_onnx(self, w: OnnxWriter, gate: OnnxValue, value: OnnxValue) -> OnnxValue:
        return gate * w.Sigmoid(self.alpha * gate) * value


class GeGLU(_Gate):
    """`gelu(gate) * value`."""

    approximate: Literal["none", "tanh"] = "none"

    def apply(self, gate: Array, value: Array, *, context: Context) -> Array:
        self.check(gate, value)
        opened = context.elementwise(pallas_ops.gelu, widened(gate), approximate=self.approximate)
        return (opened * value).astype(gate.dtype)

    def to_onnx(self, w: OnnxWriter, gate: OnnxValue, value: OnnxValue) -> OnnxValue:
        return w.Gelu(gate, approximate=self.approximate) * value
