"""A head's operands, and its matmuls: one for the logits, and two for their gradients."""

import functools
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...core.operands import common_type, compute_type

T = TypeVar("T", covariant=True)


class Head(NamedTuple, Generic[T]):
    """Something for each operand of `hidden @ weight.T + bias`."""

    hidden: T
    weight: T
    bias: T | None = None


Gradients: TypeAlias = Head[Array | None]
DTypes: TypeAlias = Head[np.dtype | None]  # Of the gradients that are wanted.


class Matmuls(NamedTuple):
    """How a head's matmuls are done."""

    compute_dtype: np.dtype
    logits_dtype: np.dtype
    precision: lax.PrecisionLike
    # XLA copies a transposed array that enters a loop, so a weight is kept, and its gradient
    # summed, in the order that it has in memory.
    weight_dims: Literal["vh", "hv"]

    @property
    def class_axis(self) -> int:
        return self.weight_dims.index("v")

    @property
    def sum_dtype(self) -> np.dtype:
        return compute_type(common_type(self.compute_dtype, self.logits_dtype))

    def transposed(self) -> "Matmuls":
        return self._replace(weight_dims="hv" if self.weight_dims == "vh" else "vh")

    def _einsum(self, equation: str, left: Array, right: Array, dtype: np.dtype) -> Array:
        left, right = left.astype(self.compute_dtype), right.astype(self.compute_dtype)
        wide = common_type(dtype, self.compute_dtype)
        return jnp.einsum(
            equation, left, right, precision=self.precision, preferred_element_type=wide
        ).astype(dtype)

    def logits(self, head: Head[Array]) -> Array:
        equation, dtype = f"nh,{self.weight_dims}->nv", self.logits_dtype
        logits = self._einsum(equation, head.hidden, head.weight, dtype)
        if head.bias is None:
            return logits
        wide = common_type(dtype, head.bias)
        return (logits.astype(wide) + head.bias.astype(wide)[None]).astype(dtype)

    def gradients(self, head: Head[Array], d_logits: Array, dtypes: DTypes) -> Gradients:
        dims = self.weight_dims
        formulas: tuple[Callable[[np.dtype], Array], ...] = (
            functools.partial(self._einsum, f"nv,{dims}->nh", d_logits, head.weight),
            functools.partial(self._einsum, f"nv,nh->{dims}", d_logits, head.hidden),
            lambda dtype: d_logits.sum(axis=0, dtype=self.sum_dtype).astype(dtype),
        )
        return Head(*(None if t is None else f(t) for f, t in zip(formulas, dtypes, strict=True)))

    def classes(self, head: Head[T], start: Array | int, size: int) -> Head[T]:
        """The head of `size` classes."""
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        weight = jax.tree.map(functools.partial(take, axis=self.class_axis), head.weight)
        return Head(head.hidden, weight, jax.tree.map(take, head.bias))

    def put_classes(self, whole: Gradients, part: Gradients, start: Array | int) -> Gradients:
        """`whole`, with `part`'s weight and bias from class `start` on."""
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start)
        weight = jax.tree.map(
            functools.partial(put, axis=self.class_axis), whole.weight, part.weight
        )
        bias = jax.tree.map(functools.partial(put, axis=0), whole.bias, part.bias)
        return Head(whole.hidden, weight, bias)
