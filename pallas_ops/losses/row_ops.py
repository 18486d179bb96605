"""The passes of a loss as `RowOp`s, under any sharding and `vmap`, from logits or from a head."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.dispatch import Backend
from ..core.operands import compute_type
from ..core.partition import MeshAxes, PyTree, Shard
from ..core.rowwise import RowOp
from .head.loops import Heads, Loop
from .head.matmuls import DTypes, Gradients, Head, Matmuls
from .head.sparse import Tolerance
from .objectives.interface import Objective
from .objectives.targets import DROPPED, Targets, first_class

Reduction: TypeAlias = Literal["mean", "sum", "none"]


class Loss(NamedTuple):
    """The static part of a call."""

    objective: Objective[PyTree]
    reduction: Reduction
    backend: Backend
    axis_name: MeshAxes  # The axes of the caller's `shard_map` that split the vocabulary.

    def run(
        self, function: Callable[..., PyTree], dims: PyTree, results: PyTree, *operands: PyTree
    ) -> PyTree:
        """`function(backend, shard, models, targets, *by_row)` on each device."""

        def local(backend: Backend, *operands: PyTree, shard: Shard) -> PyTree:
            shard = shard._replace(axis_name=self.axis_name + shard.axis_name)
            return function(backend, shard, *operands)

        _, targets, *by_row = operands
        by_class = jax.tree.map(lambda x: "v" if x.ndim == 1 else "nv", targets.class_weights)
        of_targets = targets.map_rows(lambda _: "n")._replace(class_weights=by_class, shared="")
        op = RowOp(local, (dims, of_targets, *["n"] * len(by_row)), results)
        return op(self.backend, *operands, rank=targets.labels.ndim)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FromLogits:
    """Logits that exist, `[..., V]`, for each model."""

    models: tuple[Array, ...]

    @property
    def array(self) -> Array:
        """The operand that has the rows."""
        return self.models[0]

    @property
    def vocab(self) -> int:
        return self.array.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """That of the loss."""
        return compute_type(self.array.dtype)

    def forward(self, loss: Loss, targets: Targets) -> PyTree:
        return loss.run(_across(loss.objective.forward), "nv", "n", self.models, targets)

    def fused(self, loss: Loss, targets: Targets) -> tuple[PyTree, Array]:
        return loss.run(_across(loss.objective.fused), "nv", ("n", "nv"), self.models, targets)

    def backward(self, loss: Loss, targets: Targets, *stats: PyTree, dtypes: object) -> Array:
        def local(backend: Backend, shard: Shard, *operands: PyTree) -> Array:
            logits, targets, stats, d_stats = operands
            first = first_class(logits[0].shape[1], shard.axis_name)
            return loss.objective.backward(backend, logits, targets, stats, d_stats, first)

        return loss.run(local, "nv", "nv", self.models, targets, *stats)


def _across(step: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return lambda backend, shard, logits, targets: step(backend, logits, targets, shard.axis_name)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FromHeads:
    """Logits that a head computes a chunk at a time, for each model. As `FromLogits`."""

    models: tuple[Head[Array], ...]
    matmuls: tuple[Matmuls, ...] = dataclasses.field(metadata={"static": True})
    chunk_size: int | None = dataclasses.field(metadata={"static": True})
    tolerance: Tolerance | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def array(self) -> Array:
        return self.models[0].hidden

    @property
    def vocab(self) -> int:
        return self.models[0].weight.shape[self.matmuls[0].class_axis]

    @property
    def dtype(self) -> np.dtype:
        return compute_type(self.matmuls[0].logits_dtype)

    @property
    def has_float16(self) -> bool:
        matmuls = self.matmuls[0]
        return jnp.float16 in (self.array.dtype, matmuls.compute_dtype, matmuls.logits_dtype)

    def forward(self, loss: Loss, targets: Targets) -> PyTree:
        def no_gradient(*arguments: PyTree) -> tuple[PyTree, None]:
            return loss.objective.forward(*arguments), None

        return self._by_rows(loss, no_gradient, targets, Head(None, None))[0]

    def fused(self, loss: Loss, targets: Targets, dtypes: DTypes) -> tuple[PyTree, Gradients]:
        return self._by_rows(loss, loss.objective.fused, targets, dtypes)

    def backward(self, loss: Loss, targets: Targets, *stats: PyTree, dtypes: DTypes) -> Gradients:
        def d_logits(
            on: Backend, logits: Sequence[Array], rows: Targets, first: Array | int
        ) -> Array:
            extras, stats, d_stats = rows.extras
            rows = rows._replace(extras=extras)
            return loss.objective.backward(on, logits, rows, stats, d_stats, first)

        def of_chunk(on: Backend, logits: Sequence[Array], rows: Targets, axes: MeshAxes) -> PyTree:
            return None, d_logits(on, logits, rows, first_class(logits[0].shape[1], axes))

        def local(backend: Backend, shard: Shard, heads: Heads, targets: Targets) -> Gradients:
            first = first_class(heads[0].weight.shape[matmuls[0].class_axis], shard.axis_name)
            return Loop(backend, matmuls, size, dtypes, shard).by_classes(
                lambda on, logits, rows, start: d_logits(on, logits, rows, first + start),
                heads,
                targets,
            )

        # As extras, the statistics move with their rows.
        targets = targets._replace(extras=(targets.extras, *stats))
        if self.tolerance:  # Choosing the classes takes whole rows.
            return self._by_rows(loss, of_chunk, targets, dtypes)[1]
        # A rule that outlives a trace holds no array.
        matmuls, size = self.matmuls, self.chunk_size
        return loss.run(local, *self._dims(dtypes), self.models, targets)

    def _by_rows(
        self, loss: Loss, step: Callable[..., PyTree], targets: Targets, dtypes: DTypes
    ) -> tuple[PyTree, Gradients]:
        def local(backend: Backend, shard: Shard, heads: Heads, targets: Targets) -> PyTree:
            loop = Loop(
                backend, matmuls, size, dtypes, shard, tolerance and tolerance.share_of_norm
            )
            return loop.by_rows(lambda *xs: step(*xs, shard.axis_name), heads, targets)

        matmuls, size = self.matmuls, self.chunk_size
        tolerance = self.tolerance if jax.tree.leaves(dtypes) else None
        dims, gradient_dims = self._dims(dtypes)
        results = "n", gradient_dims, "n"
        stats, gradients, shares = loss.run(local, dims, results, self.models, targets)
        if tolerance:
            tolerance.report(shares, targets.labels != DROPPED)
        return stats, gradients

    def _dims(self, dtypes: DTypes) -> tuple[tuple[Head[str], ...], Head[str | None]]:
        """Those of the operands and of the gradients."""

        def of_model(matmuls: Matmuls, width: str, rank: str) -> Head[str]:
            weight = matmuls.weight_dims.replace("h", width)
            return Head(f"n{width}", weight, "v", "v", f"n{rank}", f"v{rank}")

        dims = tuple(map(of_model, self.matmuls, "hi", "rs"))  # Each has sizes of its own.
        wanted = zip(dtypes, dims[0], strict=True)
        return dims, Head(*(None if dtype is None else f"+{own}" for dtype, own in wanted))


Source: TypeAlias = FromLogits | FromHeads
