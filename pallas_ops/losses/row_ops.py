"""The two sources of logits, an array or a head, each with the three passes of a loss.

These are the row-wise ops: they take whole arrays, under any sharding and `vmap`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.dispatch import Backend
from ..core.partition import MeshAxes, Shard
from ..core.rowwise import RowOp
from .head.loops import Head, Loop, Products
from .objectives.interface import Objective, Targets
from .objectives.softmax_objective import first_class


class Loss(NamedTuple):
    """The static part of a call."""

    objective: Objective
    backend: Backend
    axis_name: MeshAxes  # The axes of the caller's `shard_map` that split the vocabulary.

    def run(self, function: Callable[..., Any], dims: Any, results: Any, *operands: Any) -> Any:
        """`function(backend, inputs, targets, *by_row, shard)` on each device."""

        def local(backend: Backend, *operands: Any, shard: Shard) -> Any:
            shard = shard._replace(axis_name=self.axis_name + shard.axis_name)
            return function(backend, *operands, shard)

        _, targets, *by_row = operands
        by_class = jax.tree.map(lambda x: "v" if x.ndim == 1 else "nv", targets.by_class)
        op = RowOp(local, (dims, Targets("n", "n", by_class, ""), *["n"] * len(by_row)), results)
        return op(self.backend, *operands, rank=targets.labels.ndim)


def _across(step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda backend, logits, targets, shard: step(backend, logits, targets, shard.axis_name)


@dataclasses.dataclass(frozen=True)
class Logits:
    """The inputs are logits, `[..., V]`, for each model."""

    def forward(self, loss: Loss, logits: Sequence[Array], targets: Targets) -> Any:
        return loss.run(_across(loss.objective.forward), "nv", "n", logits, targets)

    def backward(
        self, loss: Loss, logits: Sequence[Array], targets: Targets, *stats: Any, dtypes: Any
    ) -> Array:
        def local(backend: Backend, logits: Sequence[Array], *rest: Any) -> Array:
            targets, stats, d_stats, shard = rest
            first = first_class(logits[0].shape[1], shard.axis_name)
            return loss.objective.backward(backend, logits, targets, stats, d_stats, first)

        return loss.run(local, "nv", "nv", logits, targets, *stats)

    def fused(self, loss: Loss, logits: Sequence[Array], targets: Targets) -> tuple[Any, Array]:
        return loss.run(_across(loss.objective.fused), "nv", ("n", "nv"), logits, targets)


@dataclasses.dataclass(frozen=True)
class Heads:
    """The inputs are a `Head` for each model. `dtypes` says which gradients are wanted."""

    products: tuple[Products, ...]
    chunk_size: int | None

    def has_float16(self, head: Head) -> bool:
        products = self.products[0]
        return jnp.float16 in (head.hidden.dtype, products.compute_dtype, products.logits_dtype)

    def forward(self, loss: Loss, heads: Sequence[Head], targets: Targets) -> Any:
        def no_gradient(*arguments: Any) -> tuple[Any, None]:
            return loss.objective.forward(*arguments), None

        return self._by_rows(loss, no_gradient, heads, targets, Head())[0]

    def fused(
        self, loss: Loss, heads: Sequence[Head], targets: Targets, dtypes: Head
    ) -> tuple[Any, Head]:
        return self._by_rows(loss, loss.objective.fused, heads, targets, dtypes)

    def backward(
        self, loss: Loss, heads: Sequence[Head], targets: Targets, *stats: Any, dtypes: Head
    ) -> Head:
        def local(backend: Backend, heads: Any, targets: Targets, *rest: Any) -> Head:
            *stats, shard = rest
            first = first_class(heads[0].weight.shape[self.products[0].class_axis], shard.axis_name)

            def step(backend: Backend, logits: Any, targets: Targets, start: Any) -> Array:
                own, stats, d_stats = targets.by_row
                targets = targets._replace(by_row=own)
                return loss.objective.backward(
                    backend, logits, targets, stats, d_stats, first + start
                )

            loop = Loop(backend, self.products, self.chunk_size, dtypes, shard)
            return loop.by_classes(step, heads, targets._replace(by_row=(targets.by_row, *stats)))

        return loss.run(local, self._dims, self._gradient_dims(dtypes), heads, targets, *stats)

    def _by_rows(self, loss: Loss, step: Any, heads: Any, targets: Targets, dtypes: Head) -> Any:
        def local(backend: Backend, heads: Any, targets: Targets, shard: Shard) -> Any:
            loop = Loop(backend, self.products, self.chunk_size, dtypes, shard)
            return loop.by_rows(lambda *xs: step(*xs, shard.axis_name), heads, targets)

        return loss.run(local, self._dims, ("n", self._gradient_dims(dtypes)), heads, targets)

    @property
    def _dims(self) -> tuple[Head, ...]:
        """Each model has a width of its own, and so a letter for it."""
        pairs = zip(self.products, "hij", strict=False)
        return tuple(Head(f"n{h}", x.weight_dims.replace("h", h), "v") for x, h in pairs)

    def _gradient_dims(self, dtypes: Head) -> Head:
        pairs = zip(dtypes, self._dims[0], strict=True)
        return Head(*(None if dtype is None else f"+{dims}" for dtype, dims in pairs))
