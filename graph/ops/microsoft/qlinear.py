"""What onnxruntime's static quantiser writes: float operators between quantised values."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp

from ...op import Array, Context, Fixed, Op
from ..common import widened
from ..nn.activations import LeakyRelu, Sigmoid
from ..nn.softmax import Softmax
from ..quantised.linear import DequantizeLinear, MatMulInteger, QuantizeLinear
from ..spatial.convolution import QLinearConv
from ..spatial.pooling import AveragePool, GlobalAvgPool
from .base import MicrosoftOp, in_layout, required


def _values(codes: Array, scale: Array, zero_point: Array | None) -> Array:
    return DequantizeLinear().apply(codes, widened(scale).reshape(()), zero_point)


def _codes(y: Array, scale: Array | None, zero_point: Array | None, dtype: Any) -> Array:
    (factor,) = required(y_scale=scale)
    return QuantizeLinear(output_dtype=dtype).apply(y, factor.reshape(()), zero_point)


class MicrosoftQuantizeLinear(MicrosoftOp, QuantizeLinear, onnx_name="QuantizeLinear"):
    """`QuantizeLinear`, which files with an old opset use for 16 and 4 bits."""


class MicrosoftDequantizeLinear(MicrosoftOp, DequantizeLinear, onnx_name="DequantizeLinear"):
    """`DequantizeLinear`, which files with an old opset use for 16 and 4 bits."""


class _Unary(MicrosoftOp, differentiable=False):
    def on_floats(self, x: Array, context: Context) -> Array:
        raise NotImplementedError

    def apply(
        self,
        x: Array,
        x_scale: Fixed,
        x_zero_point: Fixed | None = None,
        y_scale: Fixed | None = None,
        y_zero_point: Fixed | None = None,
        *,
        context: Context,
    ) -> Array:
        y = self.on_floats(_values(x, x_scale, x_zero_point), context)
        return _codes(y, y_scale, y_zero_point, x.dtype)


class QLinearSigmoid(_Unary):
    """A quantised `Sigmoid`."""

    def on_floats(self, x: Array, context: Context) -> Array:
        return context.call(Sigmoid(), x)


class QLinearLeakyRelu(_Unary):
    """A quantised `LeakyRelu`."""

    alpha: float = 0.01

    def on_floats(self, x: Array, context: Context) -> Array:
        return context.call(LeakyRelu(self.alpha), x)


class QLinearSoftmax(_Unary):
    """A quantised `Softmax`, as it is in `opset`."""

    opset: int
    axis: int = -1

    def on_floats(self, x: Array, context: Context) -> Array:
        return Softmax(self.axis, flatten=self.opset < 13).apply(x)


class QLinearGlobalAveragePool(_Unary):
    """A quantised `GlobalAvgPool`."""

    channels_last: bool = False

    def on_floats(self, x: Array, context: Context) -> Array:
        return in_layout(GlobalAvgPool().apply, x, self.channels_last)


class QLinearAveragePool(_Unary, AveragePool):  # type: ignore[misc]
    """A quantised `AveragePool`."""

    channels_last: bool = False

    def on_floats(self, x: Array, context: Context) -> Array:
        return in_layout(lambda x: AveragePool.apply(self, x), x, self.channels_last)


class _Binary(MicrosoftOp, differentiable=False):
    function: ClassVar[Callable[[Array, Array], Array]]

    def apply(
        self,
        a: Array,
        a_scale: Fixed,
        a_zero_point: Fixed | None = None,
        b: Array | None = None,
        b_scale: Fixed | None = None,
        b_zero_point: Fixed | None = None,
        y_scale: Fixed | None = None,
        y_zero_point: Fixed | None = None,
    ) -> Array:
        codes, scale = required(b=b, b_scale=b_scale)
        operands = _values(a, a_scale, a_zero_point), _values(codes, scale, b_zero_point)
        return _codes(type(self).function(*operands), y_scale, y_zero_point, a.dtype)


class QLinearAdd(_Binary, function=jnp.add):
    """A quantised `Add`."""


class QLinearMul(_Binary, function=jnp.multiply):
    """A quantised `Mul`."""


class QLinearWhere(MicrosoftOp, differentiable=False):
    """A quantised `Where`."""

    def apply(
        self,
        condition: Array,
        a: Array,
        a_scale: Fixed,
        a_zero_point: Fixed,
        b: Array,
        b_scale: Fixed,
        b_zero_point: Fixed,
        y_scale: Fixed,
        y_zero_point: Fixed,
    ) -> Array:
        choices = _values(a, a_scale, a_zero_point), _values(b, b_scale, b_zero_point)
        return _codes(jnp.where(condition, *choices), y_scale, y_zero_point, a.dtype)


class QLinearConcat(MicrosoftOp, differentiable=False):
    """A quantised `Concat`. Each part comes as its codes, its scale and its zero point."""

    axis: int

    def apply(self, y_scale: Fixed, y_zero_point: Fixed, *parts: Fixed) -> Array:
        if not parts or len(parts) % 3:
            raise ValueError("each part needs its codes, its scale and its zero point")
        values = [_values(*parts[i : i + 3]) for i in range(0, len(parts), 3)]
        return _codes(jnp.concatenate(values, self.axis), y_scale, y_zero_point, parts[0].dtype)


class QGemm(MicrosoftOp, differentiable=False):
    """A quantised `Gemm`, with `c` in int32. Without `y_scale` the result is float32."""

    alpha: float = 1.0
    trans_a: bool = False
    trans_b: bool = False

    def apply(
        self,
        a: Array,
        a_scale: Fixed,
        a_zero_point: Fixed,
        b: Array,
        b_scale: Fixed,
        b_zero_point: Fixed,
        c: Array | None = None,
        y_scale: Fixed | None = None,
        y_zero_point: Fixed | None = None,
    ) -> Array:
        left, right = a.T if self.trans_a else a, b.T if self.trans_b else b
        sums = MatMulInteger().apply(left, right, a_zero_point, b_zero_point)
        sums = sums if c is None else sums + jnp.broadcast_to(c, sums.shape)
        y = widened(sums) * (self.alpha * a_scale * b_scale)
        return y if y_scale is None else _codes(y, y_scale, y_zero_point, a.dtype)


class MicrosoftQLinearConv(MicrosoftOp, QLinearConv):
    """`QLinearConv`, whose input and result may have their channels last."""

    channels_last: bool = False

    onnx_name = "QLinearConv"

    def apply(self, x: Array, *others: Fixed) -> Array:  # type: ignore[override]
        settings = {name: getattr(self, name) for name in QLinearConv.field_types()}
        conv: Op = QLinearConv(**settings)
        return in_layout(lambda x: conv.apply(x, *others), x, self.channels_last)
