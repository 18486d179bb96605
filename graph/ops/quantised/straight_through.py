"""Gradients through integer codes, which JAX gives no tangents."""

import jax
import jax.numpy as jnp

from ...op import Array, Context, MaybeStatic, Op, Value, to_device
from ..common import is_float
from .linear import without_rounding


class StraightThrough(Op):
    """Float surrogates for the results of `op`, with the gradients that it has without rounding.

    Only the compiler records it. The inputs are the `count` results of `op`, and then its inputs,
    with such surrogates for any codes.
    """

    op: Op
    count: int

    def apply(self, *values: MaybeStatic, context: Context) -> Value:
        with without_rounding():
            smooth = context.call(self.op, *values[self.count :])
        pairs = zip(
            values[: self.count], smooth if isinstance(smooth, tuple) else [smooth], strict=False
        )
        return tuple(with_gradient_of(_as_float(x), _as_float(y)) for x, y in pairs)


def _as_float(x: Value) -> Array:
    x = to_device(x)
    return x if is_float(x) and x.dtype.itemsize > 1 else x.astype(jnp.float32)


@jax.custom_jvp
def with_gradient_of(value: Array, smooth: Array) -> Array:
    """`value`, with the tangent of `smooth`, which XLA drops if no gradient is taken."""
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> Value:
    return with_gradient_of(*inputs), tangents[1].astype(inputs[0].dtype)
