"""How a formula over the columns of a row reduces them, so that one formula runs everywhere."""

import jax.numpy as jnp
from jax import Array, lax

from .partition import MeshAxes


def times(factor: Array | float | None, values: Array) -> Array:
    """`factor * values`, which costs nothing where `factor` is None or a constant 1."""
    if factor is None or (isinstance(factor, float) and factor == 1):
        return values
    return factor * values


class Reducer:
    """Here the columns are the last axis of an array. A kernel's `Tile` and `Row` are others."""

    def reduce(self, op: str, values: Array, /) -> Array:
        """The "max", "min" or "sum" of each row. Only a sum has a derivative."""
        # No loss depends on the max that the logits are shifted by.
        return getattr(jnp, op)(values if op == "sum" else lax.stop_gradient(values), axis=-1)

    def broadcast(self, values: Array, /) -> Array:
        """One value a row, made to broadcast against the columns."""
        return values[..., None]

    def exp(self, values: Array, scale: float = 1.0) -> Array:
        """exp(scale · values)"""
        return jnp.exp(times(scale, values))

    def fast_tanh(self, values: Array, scale: float = 1.0) -> Array:
        """tanh(scale · values), which needs only a small absolute error."""
        return jnp.tanh(values * scale)

    def fast_log(self, values: Array) -> Array:
        """log(values), which near 1 needs only a small absolute error."""
        return jnp.log(values)


class AcrossDevices(Reducer):
    """Reduces over the devices that each hold a part of the vocabulary."""

    def __init__(self, axis_name: MeshAxes) -> None:
        self.axis_name = axis_name

    def reduce(self, op: str, values: Array) -> Array:
        if op == "sum":
            return lax.psum(values, self.axis_name)
        return getattr(lax, f"p{op}")(lax.stop_gradient(values), self.axis_name)
