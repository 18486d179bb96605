"""What onnxruntime's dynamic quantiser writes: 8-bit weights between float values."""

from typing import Any

from ...ir.widths import with_gradient_of
from ...op import Array, Context, Fixed, Value
from ..common import widened
from ..nn.recurrent import Activation, Lstm, States
from ..quantised.linear import DynamicQuantizeLinear, MatMulInteger, less_zero_point
from .attention import ProjectedAttention
from .base import MicrosoftOp, biased, required
from .norms import EmbedLayerNormalization


def _dequantised(codes: Array, scale: Array, zero_point: Array | None) -> Array:
    return less_zero_point(codes, zero_point) * scale


def _rounded(x: Array) -> Array:
    """`x` at the nearest of 256 levels over its range. The gradient passes straight through."""
    return with_gradient_of(_dequantised(*DynamicQuantizeLinear().apply(x)).astype(x.dtype), x)


class MatMulIntegerToFloat(MicrosoftOp):
    """`MatMulInteger`, times both scales, plus `bias`."""

    def apply(
        self,
        a: Array,
        b: Array,
        a_scale: Fixed,
        b_scale: Fixed,
        a_zero_point: Fixed | None = None,
        b_zero_point: Fixed | None = None,
        bias: Array | None = None,
    ) -> Array:
        if a_scale.ndim == 1 and a_scale.size != 1:
            raise ValueError("a_scale must be one number, or broadcast to a column of a")
        sums = widened(MatMulInteger().apply(a, b, a_zero_point, b_zero_point))
        return biased(sums * (widened(a_scale) * widened(b_scale)), bias).astype(a_scale.dtype)


class DynamicQuantizeMatMul(MicrosoftOp):
    """`MatMulIntegerToFloat` of `DynamicQuantizeLinear(x)`, with a straight-through gradient."""

    def apply(
        self,
        x: Array,
        b: Array,
        b_scale: Fixed,
        b_zero_point: Fixed | None = None,
        bias: Array | None = None,
    ) -> Array:
        a, a_scale, a_zero_point = DynamicQuantizeLinear().apply(x)
        exact = MatMulIntegerToFloat().apply(a, b, a_scale, b_scale, a_zero_point, b_zero_point)
        smooth = _rounded(x) @ _dequantised(b, b_scale, b_zero_point)
        return biased(with_gradient_of(exact, smooth), bias)


class QAttention(ProjectedAttention):
    """`MicrosoftAttention`, whose input and weight are quantised."""

    def apply(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        x_scale: Fixed,
        weight_scale: Fixed,
        mask_index: Array | None = None,
        x_zero_point: Fixed | None = None,
        weight_zero_point: Fixed | None = None,
        past: Array | None = None,
        *,
        context: Context,
    ) -> Value:
        projected = MatMulIntegerToFloat().apply(
            x, weight, x_scale, weight_scale, x_zero_point, weight_zero_point, bias
        )
        return self.attend_to_self(context, projected, past, mask_index, None)


class QEmbedLayerNormalization(MicrosoftOp, max_outputs=2):
    """`EmbedLayerNormalization`, whose three tables, `gamma` and `beta` are quantised.

    After `mask` come those five tensors' scales, and then their zero points.
    """

    epsilon: float = 1e-12
    num_outputs: int = 1

    differentiable = False

    def apply(self, input_ids: Array, *others: Fixed) -> Value:
        if len(others) != 17:
            raise ValueError(f"takes 18 inputs, got {1 + len(others)}")
        segment_ids, codes, mask = others[0], others[1:6], others[6]
        tables: list[Any] = [
            None if x is None else _dequantised(x, required(scale=scale)[0], zero_point)
            for x, scale, zero_point in zip(codes, others[7:12], others[12:], strict=True)
        ]
        embed = EmbedLayerNormalization(self.epsilon, num_outputs=self.num_outputs)
        return embed.apply(input_ids, segment_ids, *[*tables, mask])


class DynamicQuantizeLSTM(MicrosoftOp, Lstm, max_outputs=3):
    """`Lstm` with transposed, quantised weights, which quantises its input and each hidden state.

    The gradient passes straight through that rounding.
    """

    def apply(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        p: Array | None = None,
        w_scale: Fixed | None = None,
        w_zero_point: Fixed | None = None,
        r_scale: Fixed | None = None,
        r_zero_point: Fixed | None = None,
    ) -> tuple[Array, ...]:
        def weight(codes: Array, *parameters: Array) -> Array:
            return _dequantised(codes.mT, *(x.reshape(len(x), -1, 1) for x in parameters))

        w = weight(w, *required(w_scale=w_scale, w_zero_point=w_zero_point))
        r = weight(r, *required(r_scale=r_scale, r_zero_point=r_zero_point))
        return super().apply(_rounded(x), w, r, b, sequence_lens, initial_h, initial_c, p)

    def step(self, functions: list[Activation], states: States, x: Array, *weights: Any) -> States:
        return super().step(functions, (_rounded(states[0]), states[1]), x, *weights)
