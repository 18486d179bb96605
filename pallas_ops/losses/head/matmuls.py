"""A head's operands, and its matmuls: one for the logits, and two for their gradients."""

import functools
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...core.operands import common_type, compute_type

T = TypeVar("T", covariant=True)
U = TypeVar("U")

Layout: TypeAlias = Literal["vh", "hv"]  # A weight's axes: the vocabulary and the hidden features.


_IN_ORDER: dict = {"mode": "promise_in_bounds", "indices_are_sorted": True, "unique_indices": True}


class Head(NamedTuple, Generic[T]):
    """Something for each operand of these logits:

    (hidden @ weight.T) · weight_scale + adapter_hidden @ adapter_weight.T + bias
    """

    hidden: T
    weight: T
    bias: T | None = None
    weight_scale: T | None = None  # `[V]`
    adapter_hidden: T | None = None
    adapter_weight: T | None = None  # `[V, rank]`

    def of_rows(self) -> "Head[T | None]":
        """The operands that have an entry a row, and None for the others."""
        return Head(self.hidden, None, adapter_hidden=self.adapter_hidden)

    def of_classes(self) -> "Head[T | None]":
        """The operands that have an entry a class, and None for the others."""
        return self.with_rows(Head(None, None))

    def with_rows(self, other: "Head[U]") -> "Head[U]":
        """These classes, and the rows of `other`."""
        head = cast(Head[U], self)
        return head._replace(hidden=other.hidden, adapter_hidden=other.adapter_hidden)

    def map_rows(self, function: Callable[[Array], Array]) -> "Head[T]":
        return self.with_rows(jax.tree.map(function, self.of_rows()))


Gradients: TypeAlias = Head[Array | None]
DTypes: TypeAlias = Head[np.dtype | None]  # Of the gradients that are wanted.


def is_quantised(dtype: np.dtype) -> bool:
    """Whether numbers of this type have 8 bits or fewer."""
    return dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.number)


class Matmuls(NamedTuple):
    """How a head's matmuls are done."""

    compute_dtype: np.dtype
    logits_dtype: np.dtype
    precision: lax.PrecisionLike
    # XLA copies a transposed array that enters a loop, so a weight is kept, and its gradient
    # summed, in the order that it has in memory.
    weight_dims: Layout

    @property
    def class_axis(self) -> int:
        return self.weight_dims.index("v")

    @property
    def class_axes(self) -> Head[int | None]:
        return Head(None, self.class_axis, bias=0, weight_scale=0, adapter_weight=0)

    @property
    def sum_dtype(self) -> np.dtype:
        return compute_type(common_type(self.compute_dtype, self.logits_dtype))

    def transposed(self) -> "Matmuls":
        return self._replace(weight_dims="hv" if self.weight_dims == "vh" else "vh")

    def _einsum(self, equation: str, left: Array, right: Array, dtype: np.dtype) -> Array:
        left, right = left.astype(self.compute_dtype), right.astype(self.compute_dtype)
        wide = self.sum_dtype if is_quantised(dtype) else common_type(dtype, self.compute_dtype)
        return jnp.einsum(
            equation, left, right, precision=self.precision, preferred_element_type=wide
        ).astype(dtype)

    def _unscaled(self, head: Head[Array]) -> Array:
        """`hidden @ weight.T`, which before a quantised weight's scales may overflow float16."""
        is_narrow = head.weight_scale is not None and self.logits_dtype == jnp.float16
        dtype = self.sum_dtype if is_narrow else self.logits_dtype
        return self._einsum(f"nh,{self.weight_dims}->nv", head.hidden, head.weight, dtype)

    def _by_class(self, logits: Array, factors: Array) -> Array:
        return logits.astype(self.sum_dtype) * factors.astype(self.sum_dtype)[None]

    def adapter_logits(self, head: Head[Array]) -> Array | None:
        if head.adapter_hidden is None or head.adapter_weight is None:
            return None
        return self._einsum(
            "nr,vr->nv", head.adapter_hidden, head.adapter_weight, self.logits_dtype
        )

    def logits(self, head: Head[Array], adapter_logits: Array | None = None) -> Array:
        """`adapter_logits` are those of `head`, if the caller has them already."""
        logits, dtype = self._unscaled(head), self.logits_dtype
        if head.weight_scale is not None:  # XLA would make a scaled copy of the weight.
            logits = self._by_class(logits, head.weight_scale).astype(dtype)
        if adapter_logits is None:
            adapter_logits = self.adapter_logits(head)
        if adapter_logits is not None:
            logits += adapter_logits
        if head.bias is None:
            return logits
        wide = common_type(dtype, head.bias)
        return (logits.astype(wide) + head.bias.astype(wide)[None]).astype(dtype)

    def gradients(self, head: Head[Array], d_logits: Array, dtypes: DTypes) -> Gradients:
        def of_weight_matmul(equation: str, operand: Array, dtype: np.dtype) -> Array:
            if head.weight_scale is None:
                return self._einsum(equation, d_logits, operand, dtype)
            # Small scales times small gradients would underflow float16.
            scale = head.weight_scale.astype(self.sum_dtype)
            largest = jnp.maximum(abs(scale).max(), jnp.finfo(scale.dtype).tiny)
            d_unscaled = self._by_class(d_logits, scale / largest)
            return (self._einsum(equation, d_unscaled, operand, scale.dtype) * largest).astype(
                dtype
            )

        def of_adapter(equation: str, operand: Array | None, dtype: np.dtype) -> Array:
            assert operand is not None
            return self._einsum(equation, d_logits, operand, dtype)

        def d_bias(dtype: np.dtype) -> Array:
            return d_logits.sum(axis=0, dtype=self.sum_dtype).astype(dtype)

        def d_weight_scale(dtype: np.dtype) -> Array:
            terms = d_logits.astype(self.sum_dtype) * self._unscaled(head).astype(self.sum_dtype)
            return terms.sum(axis=0).astype(dtype)

        formulas: tuple[Callable[[np.dtype], Array], ...] = (
            functools.partial(of_weight_matmul, f"nv,{self.weight_dims}->nh", head.weight),
            functools.partial(of_weight_matmul, f"nv,nh->{self.weight_dims}", head.hidden),
            d_bias,
            d_weight_scale,
            functools.partial(of_adapter, "nv,vr->nr", head.adapter_weight),
            functools.partial(of_adapter, "nv,nr->vr", head.adapter_hidden),
        )
        return Head(*(None if t is None else f(t) for f, t in zip(formulas, dtypes, strict=True)))

    def classes(self, head: Head[T], start: Array | int, size: int) -> Head[T]:
        """The head of `size` classes."""

        def take(x: Array | None, axis: int | None) -> Array | None:
            if x is None or axis is None:
                return x
            return lax.dynamic_slice_in_dim(x, start, size, axis)

        return Head._make(map(take, head, self.class_axes))  # type: ignore[arg-type]

    def put_classes(self, whole: Gradients, part: Gradients, start: Array | int) -> Gradients:
        """`whole`, with `part`'s classes from `start` on."""

        def put(x: Array | None, update: Array | None, axis: int | None) -> Array | None:
            if x is None or update is None or axis is None:
                return x
            return lax.dynamic_update_slice_in_dim(x, update, start, axis)

        return Head._make(map(put, whole, part, self.class_axes))

    def take_classes(self, head: Head[Array], classes: Array) -> Head[Array]:
        """The head of these classes, which are in order and in range."""

        def take(x: Array | None, axis: int | None) -> Array | None:
            if x is None or axis is None:
                return x
            return x.at[(slice(None),) * axis + (classes,)].get(**_IN_ORDER)

        return Head._make(map(take, head, self.class_axes))

    def add_classes(self, whole: Gradients, part: Gradients, classes: Array) -> Gradients:
        """`whole`, with `part` added to those classes."""

        def add(x: Array | None, update: Array | None, axis: int | None) -> Array | None:
            if x is None or update is None or axis is None:
                return x
            return x.at[(slice(None),) * axis + (classes,)].add(update, **_IN_ORDER)

        return Head._make(map(add, whole, part, self.class_axes))
