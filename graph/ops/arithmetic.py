"""Arithmetic on tensors that broadcast. Each kind has a kernel in `pallas_ops`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops

from ..op import Array, Context, OnnxNode, OnnxOp, Op, Value
from .common import is_float, is_integer
from .folding import dtype_of, fold_elementwise, is_symbolic

__all__ = [
    "Add",
    "Clip",
    "Div",
    "ElemMax",
    "ElemMean",
    "ElemMin",
    "ElemSum",
    "Mod",
    "Mul",
    "Pow",
    "Sub",
]


class Twinned(OnnxOp):
    """An elementwise op that is a function of `pallas_ops`, and folds with its NumPy twin."""

    elementwise = has_kernel = folds = True

    @staticmethod
    def run(twin: Callable, kernel: Callable, context: Context, *operands: Value) -> Value:
        return fold_elementwise(twin, functools.partial(context.elementwise, kernel), *operands)


class Add(Twinned):
    """`a + b`."""

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        return self.run(np.add, pallas_ops.add, context, a, b)


class Sub(Twinned):
    """`a - b`."""

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        return self.run(np.subtract, pallas_ops.sub, context, a, b)


class Mul(Twinned):
    """`a * b`."""

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        return self.run(np.multiply, pallas_ops.mul, context, a, b)


class Div(Twinned):
    """`a / b`. The quotient of two integers is an integer, rounded toward zero."""

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        if is_float(a) or is_float(b):
            return self.run(np.divide, pallas_ops.div, context, a, b)
        return fold_elementwise(_truncated, lambda a, b: lax.div(*_alike(a, b)), a, b)


def _truncated(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if np.any(np.equal(b, 0)):
        raise ValueError("divides an integer by zero")
    if is_symbolic(a) or is_symbolic(b):
        if np.any(a < 0) or np.any(b < 0):
            raise TypeError("only sizes are divided symbolically")
        return a // b
    return (a - np.fmod(a, b)) // b


def _alike(*operands: Array) -> list[Array]:
    dtype = jnp.result_type(*operands)
    return jnp.broadcast_arrays(*(x.astype(dtype) for x in operands))


class Pow(Twinned):
    """`base ** exponent`, in the dtype of `base`. A Python number promotes as it does in JAX."""

    def apply(self, base: Array, exponent: Array, *, context: Context) -> Array:
        def on_host(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
            if is_float(base) or is_float(exponent):
                return np.asarray(np.power(base, exponent), dtype_of(base))
            return np.asarray(_integer_power(np, np.power, base, exponent), base.dtype)

        def on_device(base: Array, exponent: Array) -> Array:
            power = functools.partial(context.elementwise, pallas_ops.pow)
            if is_integer(base) and is_integer(exponent):
                result = _integer_power(jnp, power, base, exponent)
            else:
                result = power(base, exponent)
            weak = jax.typeof(base).weak_type or jax.typeof(exponent).weak_type
            if weak:
                return result
            if is_integer(base) and is_float(exponent):  # A float would round a large whole power.
                exact = _integer_power(jnp, power, base, exponent.astype(int))
                result = jnp.where(exponent % 1 == 0, exact, result.astype(exact.dtype))
            return result.astype(base.dtype)

        return fold_elementwise(on_host, on_device, base, exponent, mixed=True)


def _integer_power(xp: Any, power: Callable, base: Value, exponent: Value) -> Value:
    """A negative exponent gives a fraction, which is cut to 0 unless the base is 1 or -1."""
    result = power(base, xp.abs(exponent))
    return xp.where((exponent < 0) & (xp.abs(base) > 1), xp.zeros_like(result), result)


class Mod(Twinned):
    """The remainder, with the sign of `b` as in Python, or with `fmod` that of `a` as in C."""

    fmod: bool = False

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        if self.fmod:
            return self.run(np.fmod, pallas_ops.fmod, context, a, b)
        return self.run(np.mod, pallas_ops.mod, context, a, b)


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    symbolic = is_symbolic(a) or is_symbolic(b)
    return (np.frompyfunc(jax.core.min_dim, 2, 1) if symbolic else np.minimum)(a, b)


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    symbolic = is_symbolic(a) or is_symbolic(b)
    return (np.frompyfunc(jax.core.max_dim, 2, 1) if symbolic else np.maximum)(a, b)


class ElemMin(Twinned):
    """The least of any number of tensors, element by element."""

    onnx_name = "Min"

    def apply(self, x: Array, *others: Array, context: Context) -> Array:
        pair = functools.partial(self.run, _minimum, pallas_ops.minimum, context)
        return functools.reduce(pair, others, x)


class ElemMax(Twinned):
    """The greatest of any number of tensors, element by element."""

    onnx_name = "Max"

    def apply(self, x: Array, *others: Array, context: Context) -> Array:
        pair = functools.partial(self.run, _maximum, pallas_ops.maximum, context)
        return functools.reduce(pair, others, x)


class ElemSum(Twinned):
    """The sum of any number of tensors."""

    onnx_name = "Sum"

    def apply(self, x: Array, *others: Array, context: Context) -> Array:
        return self.run(lambda *xs: sum(xs), pallas_ops.elem_sum, context, x, *others)


class ElemMean(Twinned):
    """The mean of any number of tensors."""

    onnx_name = "Mean"
    folds = False

    def apply(self, x: Array, *others: Array, context: Context) -> Array:
        return context.elementwise(pallas_ops.elem_mean, x, *others)


class Clip(Twinned):
    """`x` limited to `[min, max]`. Either bound may be absent, and `max` wins where they cross."""

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        # Before opset 11 the bounds are attributes. As Python floats they take the type of `x`.
        if node.version < 11:
            node.inputs += [node.attributes.pop(bound, None) for bound in ("min", "max")]
        return super().from_onnx(node)

    def apply(
        self, x: Array, min: Array | None = None, max: Array | None = None, *, context: Context
    ) -> Array:
        if min is None and max is None:
            return x
        return self.run(_clip, pallas_ops.clip, context, x, min, max)


def _clip(x: np.ndarray, low: np.ndarray | None, high: np.ndarray | None) -> np.ndarray:
    x = x if low is None else np.asarray(_maximum(x, low))
    return x if high is None else _minimum(x, high)
