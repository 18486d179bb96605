"""The GELU family, and the activations that fused matmuls name in an attribute."""

from collections.abc import Callable

import jax.numpy as jnp

import pallas_ops

from ...op import Array, Context, Op
from ..elementwise import Elementwise
from ..nn import activations as standard
from .base import MicrosoftOp, biased

# Each takes ONNX's attributes, with their names, order and defaults.
_BY_NAME: dict[str, Callable[..., Op]] = {
    "Clip": lambda low, high: standard.Hardtanh(low, high),
    "Elu": lambda alpha=1.0: standard.Elu(alpha),
    "HardSigmoid": lambda alpha=0.2, beta=0.5: standard.Hardsigmoid(alpha=alpha, beta=beta),
    "HardSwish": lambda: standard.Hardswish(),
    "LeakyRelu": lambda alpha=0.01: standard.LeakyRelu(alpha),
    "Relu": lambda: standard.Relu(),
    "Selu": lambda alpha=standard.Selu.alpha, gamma=standard.Selu.gamma: standard.Selu(
        alpha=alpha, gamma=gamma
    ),
    "Sigmoid": standard.Sigmoid,
    "Softplus": lambda: standard.Softplus(),
    "Softsign": standard.Softsign,
    "Tanh": standard.Tanh,
    "ThresholdedRelu": standard.ThresholdedRelu,
}


def named_activation(name: str, /, *values: float, **named_values: float) -> Op:
    """The op for the ONNX activation `name`, with these values for its attributes."""
    if name not in _BY_NAME:
        raise ValueError(f"activation must be one of {', '.join(_BY_NAME)}, got {name!r}.")
    try:
        return _BY_NAME[name](*values, **named_values)
    except TypeError:
        raise ValueError(f"the activation {name} can't take {values or named_values}.") from None


class MicrosoftGelu(MicrosoftOp, Elementwise, onnx_name="Gelu", function=pallas_ops.gelu):
    """`com.microsoft`'s `Gelu`, which is the exact one."""


class BiasGelu(MicrosoftOp, has_kernel=True):
    """`gelu(x + bias)`."""

    def apply(self, x: Array, bias: Array, *, context: Context) -> Array:
        return context.call(standard.Gelu(), biased(x, bias))


class FastGelu(MicrosoftOp, has_kernel=True):
    """`gelu(x + bias)`, through `tanh`."""

    def apply(self, x: Array, bias: Array | None = None, *, context: Context) -> Array:
        return context.call(standard.Gelu("tanh"), biased(x, bias))


class QuickGelu(MicrosoftOp, standard.Swish):
    """`x · sigmoid(alpha · x)`."""

    alpha: float = 1.702


class BiasSplitGelu(MicrosoftOp, has_kernel=True):
    """The first half of `x + bias`, times the GELU of its second half."""

    def apply(self, x: Array, bias: Array, *, context: Context) -> Array:
        value, gate = jnp.split(biased(x, bias), 2, axis=-1)
        return value * context.call(standard.Gelu(), gate)


class BiasAdd(MicrosoftOp):
    """`x + bias + skip`."""

    def apply(self, x: Array, bias: Array, skip: Array) -> Array:
        return biased(x, bias) + jnp.broadcast_to(skip, x.shape)
