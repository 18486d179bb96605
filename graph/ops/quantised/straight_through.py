"""Gradients through integer codes, which JAX gives no tangents."""

import jax

from ...op import Array, Value


@jax.custom_jvp
def with_gradient_of(value: Array, smooth: Array) -> Array:
    """`value`, with the tangent of `smooth`, which XLA drops if no gradient is taken."""
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> Value:
    return with_gradient_of(*inputs), tangents[1].astype(inputs[0].dtype)
