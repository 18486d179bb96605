"""Matmuls and determinants."""

import jax.numpy as jnp

from ...op import Array, LinearMap, OnnxOp
from ..common import is_float, is_integer, widened
from ..grouped import grouped_linear


class MatMul(OnnxOp):
    """`a @ b`, as in NumPy."""

    product_inputs = (0, 1)

    def linear_map(self) -> LinearMap:
        return LinearMap(1)

    def apply(self, a: Array, b: Array) -> Array:
        return a @ b


class Gemm(OnnxOp):
    """`alpha * a @ b + beta * c`, where `b` is a matrix. `a` and `b` may be transposed first."""

    alpha: float = 1.0
    beta: float = 1.0
    trans_a: bool | int = False
    trans_b: bool | int = False

    product_inputs = (0, 1)

    def linear_map(self) -> LinearMap | None:
        is_plain = self.alpha == 1 and not self.trans_a
        return LinearMap(1, transposed=bool(self.trans_b)) if is_plain else None

    def apply(self, a: Array, b: Array, c: Array | None = None) -> Array:
        if b.ndim != 2:
            raise ValueError("b must be a matrix")
        product = (a.mT if self.trans_a and a.ndim > 1 else a) @ (b.T if self.trans_b else b)
        y = _times(self.alpha, product)
        if c is not None and self.beta != 0:
            y += jnp.broadcast_to(_times(self.beta, c), y.shape)
        return y.astype(product.dtype)


def _times(factor: float, x: Array) -> Array:
    return x if factor == 1 else factor * x  # Multiplying by 1.0 would round large integers.


class GroupedMatMul(OnnxOp):
    """Each row of `x` `[M, K]` times the matrices of `weights` `[G, K, N]` that it selects.

    `group_indices` is `[M, S]`, `bias` is `[G, N]`, and the result is `[M, S, N]`. A row is
    multiplied only by the matrices that it selects. An index outside `[0, G)` gives NaN.
    """

    trans_b: bool | int = False

    product_inputs = (0, 1)

    def apply(
        self, x: Array, weights: Array, group_indices: Array, bias: Array | None = None
    ) -> Array:
        if group_indices.ndim != 2 or group_indices.shape[:1] != x.shape[:1]:
            raise ValueError("group_indices must have a row for each row of x")
        if x.ndim != 2 or weights.ndim != 3:
            raise ValueError("x must be a matrix, and weights a stack of matrices")
        if not is_integer(group_indices):
            raise TypeError(f"group_indices must be integers, got {group_indices.dtype}")
        if bias is not None:
            bias = jnp.broadcast_to(bias, (weights.shape[0], weights.shape[2 - bool(self.trans_b)]))
        indices = group_indices.astype(jnp.promote_types(group_indices.dtype, jnp.int32))
        is_valid = (indices >= 0) & (indices < weights.shape[0])
        groups = jnp.where(is_valid, indices, -1).astype(jnp.int32)
        y = grouped_linear(x[:, None], weights, bias, groups, transposed=bool(self.trans_b))
        return jnp.where(is_valid[..., None], y, jnp.nan) if is_float(y) else y


class Einsum(OnnxOp):
    """The sum of products that `equation` describes, as `numpy.einsum`."""

    equation: str

    @property
    def product_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        commas = self.equation.count(",")
        return tuple(range(commas + 1)) if commas else ()  # One operand is only summed.

    def apply(self, x: Array, *others: Array) -> Array:
        return jnp.einsum(self.equation.replace(" ", ""), x, *others)


class Det(OnnxOp):
    """The determinant of each matrix."""

    def apply(self, x: Array) -> Array:
        return jnp.linalg.det(widened(x)).astype(x.dtype)
