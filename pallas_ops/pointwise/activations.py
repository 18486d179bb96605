"""Activations, with PyTorch's formulas, defaults and gradients at the kinks.

Each kink is a `where`, so the side that owns the boundary also gives its gradient, and the tests
are ordered so that NaN falls through to a branch that keeps it. Options may be arrays or traced.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..core.dispatch import Implementation
from ..core.operands import (
    check,
    common_type,
    compute_type,
    constant,
    float_type,
    is_float,
    promote,
)
from .elementwise import apply
from .formula import Rounded, with_slopes


def _activation(
    op: str,
    function: Callable[..., Array],
    x: ArrayLike,
    implementation: Implementation | None,
    *,
    keeps_integers: bool = False,
    **options: Any,
) -> Array:
    """`function(x, *options)`. Options never widen a float `x`, and are not rounded to its type."""
    [x], dtype = promote(op, {"x": x})
    check(op, {"x": x, **options})
    values = list(options.values())
    if not is_float(dtype):
        dtype = common_type(x, *values) if keeps_integers else float_type(dtype)
    if not all(isinstance(value, numbers.Real) for value in values):
        return apply(op, Rounded(function, dtype), x, *values, implementation=implementation)
    if is_float(dtype):
        constants = tuple(map(float, values))
    else:
        constants = tuple(constant(op, *option, dtype).item() for option in options.items())
    # Constants fold into a jitted caller, but an eager one would compile again for each value.
    if constants and not isinstance(lax.iota(jnp.int32, 0), jax.core.Tracer):
        operands = [constant(op, "an option", value, compute_type(dtype)) for value in constants]
        return apply(op, Rounded(function, dtype), x, *operands, implementation=implementation)
    return apply(op, Rounded(function, dtype, constants), x, implementation=implementation)


def _require(
    op: str, holds: Callable[..., bool], requirement: str, /, **options: ArrayLike
) -> None:
    """Checks options that are plain numbers."""
    if all(isinstance(x, numbers.Real) for x in options.values()) and not holds(*options.values()):
        given = " and ".join(f"{name} is {value}" for name, value in options.items())
        raise ValueError(f"{op}: {given}, but {requirement}.")


# Piecewise linear.


def _threshold(x: Array, threshold: ArrayLike = 0, value: ArrayLike = 0) -> Array:
    return jnp.where(x <= threshold, value, x)


def _hardtanh(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    return jnp.where(x >= high, high, _threshold(x, low, low))


def _relu6(x: Array) -> Array:
    return _hardtanh(x, 0, 6)


def _leaky_relu(x: Array, slope: ArrayLike) -> Array:
    return jnp.where(x > 0, x, x * slope)


_hardsigmoid = with_slopes(
    lambda x: jnp.clip(x + 3, 0, 6) * (1 / 6),
    lambda x: jnp.where(jnp.abs(x) >= 3, 0, jnp.full_like(x, 1 / 6)),
)


def _hardswish_slope(x: Array) -> Array:
    return jnp.where(x >= 3, 1, jnp.where(x <= -3, 0, (x + 1.5) * (1 / 3)))


_hardswish = with_slopes(lambda x: x * _hardsigmoid(x), _hardswish_slope)


def _hardshrink(x: Array, lambd: ArrayLike) -> Array:
    return jnp.where(jnp.abs(x) <= lambd, 0, x)


def _softshrink(x: Array, lambd: Array | float) -> Array:
    return x - jnp.where(x > lambd, lambd, jnp.where(x < -lambd, -lambd, x))


def relu(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`max(x, 0)`, with a gradient of 0 at 0."""
    return _activation("relu", _threshold, x, implementation, keeps_integers=True)


def relu6(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`min(max(x, 0), 6)`, with a gradient of 0 at both kinks."""
    return _activation("relu6", _relu6, x, implementation, keeps_integers=True)


def leaky_relu(
    x: ArrayLike, negative_slope: ArrayLike = 0.01, *, implementation: Implementation | None = None
) -> Array:
    """`x` where it is positive, else `negative_slope * x`."""
    return _activation("leaky_relu", _leaky_relu, x, implementation, negative_slope=negative_slope)


def threshold(
    x: ArrayLike,
    threshold: ArrayLike,
    value: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`value` where `x <= threshold`, else `x`."""
    options = {"threshold": threshold, "value": value}
    return _activation("threshold", _threshold, x, implementation, keeps_integers=True, **options)


def hardtanh(
    x: ArrayLike,
    min_val: ArrayLike = -1,
    max_val: ArrayLike = 1,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`x`, limited to `[min_val, max_val]`, with a gradient of 0 at both kinks."""
    bounds = {"min_val": min_val, "max_val": max_val}
    _require("hardtanh", lambda low, high: low <= high, "they must be in order", **bounds)
    return _activation("hardtanh", _hardtanh, x, implementation, keeps_integers=True, **bounds)


def hardsigmoid(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`relu6(x + 3) / 6`."""
    return _activation("hardsigmoid", _hardsigmoid, x, implementation)


def hardswish(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`x * hardsigmoid(x)`, with a gradient of 0 at -3 and of 1 at 3."""
    return _activation("hardswish", _hardswish, x, implementation)


def hardshrink(
    x: ArrayLike, lambd: ArrayLike = 0.5, *, implementation: Implementation | None = None
) -> Array:
    """0 where `|x| <= lambd`, else `x`."""
    return _activation("hardshrink", _hardshrink, x, implementation, lambd=lambd)


def softshrink(
    x: ArrayLike, lambd: ArrayLike = 0.5, *, implementation: Implementation | None = None
) -> Array:
    """0 where `|x| <= lambd`, else `x` moved towards 0 by `lambd`."""
    _require("softshrink", lambda value: value >= 0, "must be at least 0", lambd=lambd)
    return _activation("softshrink", _softshrink, x, implementation, lambd=lambd)


# Exponential on the negative side.

_SELU_ALPHA = 1.6732632423543772848170429916717
_SELU_SCALE = 1.0507009873554804934193349852946

_expm1 = with_slopes(jnp.expm1, jnp.exp)


def _elu(x: Array, alpha: ArrayLike) -> Array:
    return jnp.where(x > 0, x, alpha * _expm1(jnp.where(x > 0, 0, x)))


def _selu(x: Array) -> Array:
    return _SELU_SCALE * _elu(x, _SELU_ALPHA)


def _celu(x: Array, alpha: ArrayLike) -> Array:
    return jnp.where(x > 0, x, alpha * _expm1(jnp.where(x > 0, 0, x) / alpha))


def elu(
    x: ArrayLike, alpha: ArrayLike = 1.0, *, implementation: Implementation | None = None
) -> Array:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _activation("elu", _elu, x, implementation, alpha=alpha)


def selu(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`1.0507 * elu(x, 1.6733)`, with the constants that make a network self-normalising."""
    return _activation("selu", _selu, x, implementation)


def celu(
    x: ArrayLike, alpha: ArrayLike = 1.0, *, implementation: Implementation | None = None
) -> Array:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    _require("celu", lambda value: value != 0, "must not be 0", alpha=alpha)
    return _activation("celu", _celu, x, implementation, alpha=alpha)


# Smooth.


def _decay(x: Array) -> Array:
    """`exp(-|x|)`. JAX differentiates `abs` at 0 from the right, so its users test `x < 0`."""
    return jnp.exp(-jnp.abs(x))


def _sigmoids(x: Array) -> tuple[Array, Array]:
    """`sigmoid(x)` and `1 - sigmoid(x)`, each accurate in its tail, for one `exp` and division."""
    decay = _decay(x)
    small = decay / (1 + decay)
    return jnp.where(x < 0, small, 1 - small), jnp.where(x < 0, 1 - small, small)


def _times_sigmoid(x: Array, logit: Array) -> Array:
    decay = _decay(logit)
    return jnp.where(logit < 0, x * decay, x) / (1 + decay)


def _sigmoid_slope(x: Array) -> Array:
    decay = _decay(x)
    return decay / (1 + decay * (2 + decay))


def _silu_slope(x: Array) -> Array:
    sigmoid, complement = _sigmoids(x)
    return sigmoid * (1 + x * complement)


_sigmoid = with_slopes(lax.logistic, _sigmoid_slope)
_silu = with_slopes(lambda x: _times_sigmoid(x, x), _silu_slope)
_tanh = with_slopes(jnp.tanh, lambda x: 4 * _sigmoid_slope(2 * x))
_tanhshrink = with_slopes(lambda x: x - jnp.tanh(x), lambda x: jnp.square(_tanh(x)))
_softsign = with_slopes(lambda x: x / (1 + jnp.abs(x)), lambda x: jnp.square(1 / (1 + jnp.abs(x))))
_log1p_exp = with_slopes(
    lambda x: jnp.maximum(x, 0) + jnp.log1p(_decay(x)), lambda x: _sigmoids(x)[0]
)


def _silu_gate(a: Array, b: Array) -> Array:
    return _silu(a) * b


def _logsigmoid(x: Array) -> Array:
    return -_log1p_exp(-x)


def _softplus(x: Array, beta: ArrayLike, threshold: ArrayLike) -> Array:
    return jnp.where(x * beta > threshold, x, _log1p_exp(x * beta) / beta)


def _mish_terms(x: Array) -> tuple[Array, Array]:
    """`exp(x)`, and the `n` for which `tanh(softplus(x))` is `n / (n + 2)`."""
    growth = jnp.exp(jnp.minimum(x, 21))  # From here on the ratio is 1, even in float64.
    return growth, growth * (growth + 2)


def _mish_value(x: Array) -> Array:
    _, n = _mish_terms(x)
    return x * jnp.minimum(n / (n + 2), 1)  # On a GPU, n / n can be above 1.


def _mish_slope(x: Array) -> Array:
    growth, n = _mish_terms(x)
    return (n + jnp.minimum(x, 21) * (4 * growth * (growth + 1) / (n + 2))) / (n + 2)


def _normal_cdf(x: Array) -> Array:
    return 0.5 * lax.erfc(x * -math.sqrt(0.5))  # `1 + erf` would cancel in the negative tail.


def _gelu_slope(x: Array) -> Array:
    return _normal_cdf(x) + x * (jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


# (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel. These are the coefficients of 2u.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu_logit(x: Array) -> Array:
    return x * (_LINEAR + _CUBIC * x * x)


def _gelu_tanh_slope(x: Array) -> Array:
    x = _hardtanh(x, -30, 30)  # Beyond this the slope is 0 or 1, and the cube could overflow.
    sigmoid, complement = _sigmoids(_gelu_logit(x))
    return sigmoid * (1 + x * (_LINEAR + 3 * _CUBIC * x * x) * complement)


_mish = with_slopes(_mish_value, _mish_slope)
_gelu = with_slopes(lambda x: x * _normal_cdf(x), _gelu_slope)
_gelu_tanh = with_slopes(lambda x: _times_sigmoid(x, _gelu_logit(x)), _gelu_tanh_slope)


def sigmoid(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _activation("sigmoid", _sigmoid, x, implementation)


def logsigmoid(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`log(sigmoid(x))`."""
    return _activation("logsigmoid", _logsigmoid, x, implementation)


def silu(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`x * sigmoid(x)`."""
    return _activation("silu", _silu, x, implementation)


def silu_gate(
    a: ArrayLike, b: ArrayLike, /, *, implementation: Implementation | None = None
) -> Array:
    """`silu(a) * b`, the gate of a SwiGLU layer.

    One backward kernel gives both gradients. It recomputes `silu(a)`, so only `a` and `b` are kept.
    """
    arrays, dtype = promote("silu_gate", {"a": a, "b": b}, to_float=True)
    return apply("silu_gate", Rounded(_silu_gate, dtype), *arrays, implementation=implementation)


def tanh(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """The hyperbolic tangent."""
    return _activation("tanh", _tanh, x, implementation)


def tanhshrink(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`x - tanh(x)`."""
    return _activation("tanhshrink", _tanhshrink, x, implementation)


def softsign(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`x / (1 + |x|)`."""
    return _activation("softsign", _softsign, x, implementation)


def softplus(
    x: ArrayLike,
    beta: ArrayLike = 1.0,
    threshold: ArrayLike = 20.0,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`."""
    _require("softplus", lambda value: value != 0, "must not be 0", beta=beta)
    return _activation("softplus", _softplus, x, implementation, beta=beta, threshold=threshold)


def mish(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`x * tanh(softplus(x))`."""
    return _activation("mish", _mish, x, implementation)


def gelu(
    x: ArrayLike,
    approximate: Literal["none", "tanh"] | bool = "none",
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`x * Φ(x)`, for the normal distribution function `Φ`.

    `approximate="tanh"` or `True` takes `(1 + tanh(√(2/π) * (x + 0.044715 * x³))) / 2` for `Φ`.
    """
    if not isinstance(approximate, str | bool) or approximate not in ("none", "tanh", False, True):
        raise ValueError(
            f'gelu: approximate is {approximate!r}, but must be "none", "tanh" or a bool.'
        )
    function = _gelu_tanh if approximate in ("tanh", True) else _gelu
    return _activation("gelu", function, x, implementation)
