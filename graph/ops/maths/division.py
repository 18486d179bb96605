"""Division for results that are then rounded or compared, where the last bit decides."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def exact_quotient(x: Array, divisor: ArrayLike) -> Array:
    """`x / divisor` in the type of `x`, correctly rounded on a CPU or a GPU."""
    return _quotient(*jnp.broadcast_arrays(x, jnp.asarray(divisor, x.dtype)))


@jax.custom_jvp
def _quotient(x: Array, divisor: Array) -> Array:
    # XLA multiplies by the reciprocal of a divisor that is constant or broadcast, as by `vmap`.
    divisor = jnp.where(jnp.isnan(x), x, divisor)
    return lax.platform_dependent(x, divisor, cuda=_in_float64, default=lax.div)


def _in_float64(x: Array, divisor: Array) -> Array:
    """XLA's float32 division on a GPU is good to 2 ulp. Rounding twice loses nothing here."""
    if x.dtype == jnp.float64:
        return x / divisor
    with jax.enable_x64(True):  # Without the factors, LLVM would narrow it to float32 again.
        return ((2 * x.astype(jnp.float64)) / (2 * divisor.astype(jnp.float64))).astype(x.dtype)


_quotient.defjvps(
    lambda tangent, quotient, x, divisor: tangent / divisor,
    lambda tangent, quotient, x, divisor: -tangent * quotient / divisor,
)
