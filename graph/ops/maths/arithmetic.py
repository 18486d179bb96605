"""Arithmetic on tensors that broadcast. Each op has a kernel in `pallas_ops`."""

import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops

from ...op import Array, Context, OnnxNode, OnnxOp, Op, Value
from ...op.values import is_symbolic
from ..common import is_float, is_integer
from ..elementwise import Binary, Elementwise
from ..folding import dtype_of, fold_elementwise


class Add(Binary, function=pallas_ops.add, numpy_name="add"):
    """`a + b`."""


class Sub(Binary, function=pallas_ops.sub, numpy_name="subtract"):
    """`a - b`."""


class Mul(Binary, function=pallas_ops.mul, numpy_name="multiply"):
    """`a * b`."""


class Div(Binary):
    """`a / b`. The quotient of two integers is an integer, rounded toward zero."""

    function, numpy_name = pallas_ops.div, "divide"

    def compute(self, context: Context, *operands: Value) -> Value:
        if any(map(is_float, operands)):
            return super().compute(context, *operands)
        return fold_elementwise(_truncating_divide, _truncating_divide_on_device, *operands)


def _truncating_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if np.any(np.equal(b, 0)):
        raise ValueError("divides an integer by zero")
    if is_symbolic(a) or is_symbolic(b):
        if np.any(a < 0) or np.any(b < 0):
            raise TypeError("only sizes are divided symbolically")
        return a // b
    return (a - np.fmod(a, b)) // b


def _truncating_divide_on_device(a: Array, b: Array) -> Array:
    dtype = jnp.result_type(a, b)
    return lax.div(*jnp.broadcast_arrays(a.astype(dtype), b.astype(dtype)))


class Pow(Elementwise, OnnxOp):
    """`base ** exponent`, in the dtype of `base`. A Python number promotes as it does in JAX."""

    def on_host(self, base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
        if is_float(base) or is_float(exponent):
            return np.asarray(np.power(base, exponent), dtype_of(base))
        return np.asarray(_integer_power(np, np.power, base, exponent), base.dtype)

    def on_device(self, context: Context, base: Array, exponent: Array) -> Array:
        power = functools.partial(context.elementwise, pallas_ops.pow)
        if is_integer(base) and is_integer(exponent):
            result = _integer_power(jnp, power, base, exponent)
        else:
            result = power(base, exponent)
        if jax.typeof(base).weak_type or jax.typeof(exponent).weak_type:
            return result
        if is_integer(base) and is_float(exponent):  # A float would round a large whole power.
            exact = _integer_power(jnp, power, base, exponent.astype(int))
            result = jnp.where(exponent % 1 == 0, exact, result.astype(exact.dtype))
        return result.astype(base.dtype)

    def apply(self, base: Array, exponent: Array, *, context: Context) -> Array:
        on_device = functools.partial(self.on_device, context)
        return fold_elementwise(self.on_host, on_device, base, exponent, mixed=True)


def _integer_power(xp: ModuleType, power: Callable, base: Value, exponent: Value) -> Value:
    """A negative exponent gives a fraction, which is cut to 0 unless the base is 1 or -1."""
    result = power(base, xp.abs(exponent))
    return xp.where((exponent < 0) & (xp.abs(base) > 1), xp.zeros_like(result), result)


class Mod(Binary):
    """The remainder, with the sign of `b` as in Python, or with `fmod` that of `a` as in C."""

    fmod: bool = False

    def on_host(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.fmod(a, b) if self.fmod else np.mod(a, b)

    def on_device(self, context: Context, a: Array, b: Array) -> Array:
        return context.elementwise(pallas_ops.fmod if self.fmod else pallas_ops.mod, a, b)


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    symbolic = is_symbolic(a) or is_symbolic(b)
    return (np.frompyfunc(jax.core.min_dim, 2, 1) if symbolic else np.minimum)(a, b)


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    symbolic = is_symbolic(a) or is_symbolic(b)
    return (np.frompyfunc(jax.core.max_dim, 2, 1) if symbolic else np.maximum)(a, b)


class _Variadic(Elementwise):
    def apply(self, x: Array, *others: Array, context: Context) -> Array:
        return self.compute(context, x, *others)


class _Pairwise(Elementwise):
    def apply(self, x: Array, *others: Array, context: Context) -> Array:
        return functools.reduce(functools.partial(self.compute, context), others, x)


class ElemMin(_Pairwise, onnx_name="Min", function=pallas_ops.minimum):
    """The least of any number of tensors, element by element."""

    on_host = staticmethod(_minimum)


class ElemMax(_Pairwise, onnx_name="Max", function=pallas_ops.maximum):
    """The greatest of any number of tensors, element by element."""

    on_host = staticmethod(_maximum)


class ElemSum(_Variadic, onnx_name="Sum", function=pallas_ops.elem_sum):
    """The sum of any number of tensors."""

    on_host = staticmethod(lambda *xs: sum(xs))


class ElemMean(_Variadic, onnx_name="Mean", function=pallas_ops.elem_mean):
    """The mean of any number of tensors."""


class Clip(Elementwise, OnnxOp):
    """`x` limited to `[min, max]`. Either bound may be absent, and `max` wins where they cross."""

    function = pallas_ops.clip

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        # Before opset 11 the bounds are attributes. As Python floats they take the type of `x`.
        if node.version < 11:
            node.inputs += [node.attributes.pop(bound, None) for bound in ("min", "max")]
        return super().from_onnx(node)

    def apply(
        self, x: Array, min: Array | None = None, max: Array | None = None, *, context: Context
    ) -> Array:
        return x if min is None and max is None else self.compute(context, x, min, max)

    def on_host(self, x: np.ndarray, low: np.ndarray | None, high: np.ndarray | None) -> Value:
        x = x if low is None else np.asarray(_maximum(x, low))
        return x if high is None else _minimum(x, high)
