"""Arithmetic, comparisons and `clip`, with NumPy's broadcasting and JAX's promotion."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import Implementation
from ..core.operands import ALL_TYPES, check_dtype, common_type, is_float, promote
from .elementwise import apply
from .formula import Rounded, with_slopes


def _arithmetic(
    op: str,
    function: Callable[..., Array],
    implementation: Implementation | None,
    *,
    divides: bool = False,
    **operands: ArrayLike,
) -> Array:
    arrays, dtype = promote(op, operands, to_float=divides)
    return apply(op, Rounded(function, dtype), *arrays, implementation=implementation)


def add(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`a + b`."""
    return _arithmetic("add", lax.add, implementation, a=a, b=b)


def sub(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`a - b`."""
    return _arithmetic("sub", lax.sub, implementation, a=a, b=b)


def mul(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`a * b`."""
    return _arithmetic("mul", lax.mul, implementation, a=a, b=b)


# JAX's own slope in `b` goes through `b * b`, which leaves float32's range long before it need.
_div = with_slopes(lax.div, lambda a, b: 1 / b, lambda a, b: -(a / b) / b)


def div(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`a / b`. Integers give a float."""
    return _arithmetic("div", _div, implementation, divides=True, a=a, b=b)


# The substitutes for `a` keep `0 * inf` out of the slopes.
_pow = with_slopes(
    jnp.power,
    lambda a, b: b * jnp.where((b == 0) & (abs(a) < jnp.finfo(a.dtype).tiny), 1, a) ** (b - 1),
    lambda a, b: jnp.log(jnp.where(a == 0, 1, a)) * a**b,
)


def _pow_of_integers(a: Array, b: Array) -> Array:
    """By squaring, over every bit of `b`. `jnp.power` reads six, and so has `0 ** 64` as 1."""
    power = jnp.where((b < 0) & (abs(a) != 1), jnp.zeros_like(a), jnp.ones_like(a))
    for _ in range(jnp.iinfo(b.dtype).max.bit_length()):
        power, a, b = jnp.where(b & 1 != 0, power * a, power), a * a, b >> 1
    return power


def pow(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`a ** b`, as `jnp.power`. A Python `int` exponent is computed by multiplication."""
    (base, exponent), dtype = promote("pow", {"a": a, "b": b})
    if type(b) is not int:
        if not is_float(jnp.result_type(b)):
            exponent = b  # Promotion to a half type would round a weak 257 to an even 256.
        formula = Rounded(_pow if is_float(dtype) else _pow_of_integers, dtype)
        return apply("pow", formula, base, exponent, implementation=implementation)
    if b < 0 and not is_float(dtype):
        raise ValueError(f"pow: b is {b}, but a has dtype {dtype}, which has no negative powers.")
    return apply("pow", Rounded(lax.integer_pow, dtype, (b,)), base, implementation=implementation)


def _remainder(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Takes the quotient in the slope from the remainder: `a / b` can round up to an integer."""
    return with_slopes(
        function, lambda a, b: jnp.ones_like(b), lambda a, b: jnp.round((function(a, b) - a) / b)
    )


@_remainder
def _mod(a: Array, b: Array) -> Array:
    remainder = jnp.mod(a, b)
    # A zero takes the sign of `b` as well, which `jnp.mod` doesn't see to.
    return jnp.copysign(remainder, b) if is_float(a.dtype) else remainder


_fmod = _remainder(jnp.fmod)


def mod(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """The exact remainder with the sign of `b`, as Python's `%`."""
    return _arithmetic("mod", _mod, implementation, a=a, b=b)


def fmod(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """The exact remainder with the sign of `a`, as C's `fmod`."""
    return _arithmetic("fmod", _fmod, implementation, a=a, b=b)


def _minimum(a: Array, b: Array) -> Array:
    return jnp.where((a <= b) | (a != a), a, b)


def _maximum(a: Array, b: Array) -> Array:
    return jnp.where((a >= b) | (a != a), a, b)


def minimum(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """The smaller of `a` and `b`. NaN propagates, and on a tie the gradient goes to `a`."""
    return _arithmetic("minimum", _minimum, implementation, a=a, b=b)


def maximum(a: ArrayLike, b: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """The larger of `a` and `b`. NaN propagates, and on a tie the gradient goes to `a`."""
    return _arithmetic("maximum", _maximum, implementation, a=a, b=b)


def _clip(x: Array, low: Array, high: Array) -> Array:
    return _minimum(_maximum(x, low), high)


def clip(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`x`, limited to `[min, max]`; `max` wins where the bounds cross.

    The gradient goes to `x` on the closed interval, and otherwise to the bound that was taken.
    """
    if min is not None and max is not None:
        return _arithmetic("clip", _clip, implementation, x=x, min=min, max=max)
    if min is not None:
        return _arithmetic("clip", _maximum, implementation, x=x, min=min)
    if max is not None:
        return _arithmetic("clip", _minimum, implementation, x=x, max=max)
    return _arithmetic("clip", _sum, implementation, x=x)


def _sum(*xs: Array) -> Array:
    return functools.reduce(operator.add, xs)


def _mean(*xs: Array) -> Array:
    return _sum(*xs) / len(xs)


def _terms(op: str, xs: Sequence[ArrayLike]) -> dict[str, ArrayLike]:
    if not xs:
        raise TypeError(f"{op}: xs is empty, but needs at least one operand.")
    return {f"xs[{i}]": x for i, x in enumerate(xs)}


def elem_sum(*xs: ArrayLike, implementation: Implementation | None = None) -> Array:
    """The sum of the operands, added from the left."""
    return _arithmetic("elem_sum", _sum, implementation, divides=False, **_terms("elem_sum", xs))


def elem_mean(*xs: ArrayLike, implementation: Implementation | None = None) -> Array:
    """The mean of the operands. Integers give a float."""
    return _arithmetic("elem_mean", _mean, implementation, divides=True, **_terms("elem_mean", xs))


@functools.cache
def _indicator(test: Callable[[Array, Array], Array], dtype: np.dtype) -> Callable[..., Array]:
    def indicator(a: Array, b: Array) -> Array:
        return test(a.astype(common_type(a, b)), b.astype(common_type(a, b))).astype(dtype)

    return indicator


def _comparison(test: Callable[[Array, Array], Array], op: str, sign: str) -> Callable[..., Array]:
    def compare(
        a: ArrayLike,
        b: ArrayLike,
        *,
        dtype: DTypeLike = bool,
        implementation: Implementation | None = None,
    ) -> Array:
        arrays, _ = promote(op, {"a": a, "b": b}, ALL_TYPES)
        try:
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        except TypeError:
            raise TypeError(f"{op}: dtype is {dtype!r}, which is not a dtype.") from None
        check_dtype(op, "the result", dtype, ALL_TYPES)
        formula = _indicator(test, dtype)
        return apply(op, formula, *lax.stop_gradient(arrays), implementation=implementation)

    compare.__name__ = compare.__qualname__ = op
    compare.__doc__ = f"`a {sign} b`, as bool, or as 0 or 1 in `dtype`. It has no gradient."
    return compare


equal = _comparison(jnp.equal, "equal", "==")
not_equal = _comparison(jnp.not_equal, "not_equal", "!=")
greater = _comparison(jnp.greater, "greater", ">")
greater_equal = _comparison(jnp.greater_equal, "greater_equal", ">=")
less = _comparison(jnp.less, "less", "<")
less_equal = _comparison(jnp.less_equal, "less_equal", "<=")
