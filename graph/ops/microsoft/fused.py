"""Matmuls and convolutions, fused with transposes and activations."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from ...op import Array, Context, LinearMap, Op
from ..maths.matrices import Gemm
from ..spatial.base import root
from ..spatial.convolution import Conv
from .activations import FastGelu, named_activation
from .base import MicrosoftOp, in_layout


class FusedMatMul(MicrosoftOp, product_inputs=(0, 1)):
    """`alpha · a @ b`, where each operand may be transposed first.

    `trans_batch_a` moves the first axis to be the rows, before `trans_a` swaps the last two.
    """

    alpha: float = 1.0
    trans_a: bool = False
    trans_b: bool = False
    trans_batch_a: bool = False
    trans_batch_b: bool = False

    def linear_map(self) -> LinearMap | None:
        is_plain = dataclasses.replace(self, trans_b=False) == type(self)()
        return LinearMap(1, transposed=self.trans_b) if is_plain else None

    def apply(self, a: Array, b: Array) -> Array:
        a = _transposed(a, self.trans_batch_a, self.trans_a)
        y = a @ _transposed(b, self.trans_batch_b, self.trans_b)
        return y if self.alpha == 1 else self.alpha * y


def _transposed(x: Array, batch: bool, matrix: bool) -> Array:
    x = jnp.moveaxis(x, 0, -2) if batch else x
    return x.mT if matrix and x.ndim > 1 else x


class TransposeMatMul(FusedMatMul):
    """The older name of `FusedMatMul`."""


class FusedGemm(MicrosoftOp, product_inputs=(0, 1)):
    """`Gemm`, and then the ONNX operator that `activation` names."""

    activation: str
    alpha: float = 1.0
    beta: float = 1.0
    trans_a: bool = False
    trans_b: bool = False
    activation_alpha: float | None = None
    activation_beta: float | None = None
    activation_gamma: float | None = None

    def validate(self) -> None:
        self._activation()

    def _activation(self) -> Op:
        values = {name: getattr(self, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
        values = {name: value for name, value in values.items() if value is not None}
        return named_activation(self.activation, **values)

    def apply(self, a: Array, b: Array, c: Array | None = None, *, context: Context) -> Array:
        y = Gemm(self.alpha, self.beta, self.trans_a, self.trans_b).apply(a, b, c)
        return context.call(self._activation(), y)


class GemmFastGelu(MicrosoftOp, product_inputs=(0, 1)):
    """`FastGelu` of `x @ weight + bias`."""

    def apply(
        self, x: Array, weight: Array, bias: Array | None = None, *, context: Context
    ) -> Array:
        return context.call(FastGelu(), x @ weight, bias)


class FusedConv(MicrosoftOp, Conv):
    """`Conv`, plus `residual`, and then the ONNX operator that `activation` names."""

    activation: str | None = None
    activation_params: tuple[float, ...] = ()

    def validate(self) -> None:
        super().validate()
        if self.activation:
            named_activation(self.activation, *self.activation_params)

    def apply(  # type: ignore[override]
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        residual: Array | None = None,
        *,
        context: Context,
    ) -> Array:
        y = Conv.apply(self, x, weight, bias)
        if residual is not None:
            y += jnp.broadcast_to(residual.astype(y.dtype), y.shape)
        if not self.activation:
            return y
        return context.call(named_activation(self.activation, *self.activation_params), y)


class NhwcConv(MicrosoftOp, Conv):
    """`Conv` with the channels last, in the weight too."""

    def apply(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        weight = jnp.moveaxis(weight, -1, 1)
        return in_layout(lambda x: Conv.apply(self, x, weight, bias), x, channels_last=True)


class CDist(MicrosoftOp):
    """The distance between each row of `a` and each row of `b`."""

    metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"

    def apply(self, a: Array, b: Array) -> Array:
        if a.ndim != 2 or a.shape[1:] != b.shape[1:]:
            raise ValueError("a and b must be matrices with equally long rows")
        squares = jnp.square(a[:, None] - b).sum(-1)
        return root(squares, 2) if self.metric == "euclidean" else squares
