"""One pass of `masked_map`, forward or backward: a chunk's jaxpr on each device's kept rows."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from ..core import jaxprs
from ..core.derivatives import differentiable_as
from ..core.dispatch import Backend
from ..core.operands import compute_type
from ..core.partition import vary_over, varying_axes
from ..core.rowwise import RowOp
from .kept_rows import KeptRows

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr

T = TypeVar("T")
Arrays: TypeAlias = list[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """Runs a chunk's jaxpr of `(weights, xs, cotangents)` on all the kept rows.

    Its first results are the gradients of the weights at the positions `summed`, which are added
    up over the chunks. The others have the chunk's rows.
    """

    backend: Backend
    jaxpr: ClosedJaxpr
    rows: tuple[int, ...]
    summed: tuple[int, ...] = ()

    def __call__(self, weights: Arrays, xs: Arrays, cotangents: Arrays, mask: Array) -> Arrays:
        operands = list(map(_bits, weights)), list(map(_bits, xs)), cotangents, mask
        if self.backend.name == "reference" or 0 in mask.shape:
            return self._reference(*operands)
        return differentiable_as(self._reference, self._on_each_device)(*operands)

    def _on_each_device(
        self, weights: Arrays, xs: Arrays, cotangents: Arrays, mask: Array
    ) -> Arrays:
        mesh = jax.sharding.get_abstract_mesh()
        is_explicit = any(jax.typeof(x).sharding.mesh.explicit_axes for x in (*weights, *xs))
        # In the caller's `shard_map` the rows are one device's already, and `f` may communicate.
        if (mesh.manual_axes or self.jaxpr.effects) and not (mesh.explicit_axes or is_explicit):
            rank = mask.ndim
            flat = jax.tree.map(lambda x: _merged(x, rank), (xs, cotangents, mask))
            sums, by_row = self._split(self._loop(jaxprs.replay, self.backend, weights, *flat))
            return sums + [x.reshape(*mask.shape, *x.shape[1:]) for x in by_row]
        letters = map(chr, itertools.count(0x4E00))  # An alphabet with a letter for every axis.
        dims = ["".join(itertools.islice(letters, x.ndim)) for x in weights]
        results = [f"+{dims[i]}" for i in self.summed]
        results += ["n"] * (len(self.jaxpr.out_avals) - len(results))
        op = RowOp(functools.partial(self._loop, jaxprs.unsharded), (dims, "n", "n", "n"), results)
        found = op(self.backend, weights, xs, cotangents, mask, rank=mask.ndim)
        return self._placed(found, xs, mask)

    def _split(self, results: list[T]) -> tuple[list[T], list[T]]:
        """The sums, and the results that have rows."""
        return results[: len(self.summed)], results[len(self.summed) :]

    def _loop(
        self,
        rule: Callable[..., Arrays],
        backend: Backend,
        weights: Arrays,
        xs: Arrays,
        cotangents: Arrays,
        mask: Array,
    ) -> Arrays:
        """One device's work, on one axis of rows."""
        size, count = math.prod(self.rows), len(self.summed)
        kept = KeptRows(backend, mask, padding=size)
        chunks = -(-kept.count // size)
        if shared := self._shared_axes():  # Devices that share a collective must all reach it.
            chunks = lax.pmax(chunks, shared)

        def step(indices: Array, totals: Arrays) -> Arrays:
            # A spare place repeats a kept row. Zeros could make NaN, which a cotangent of 0 keeps.
            sources = jnp.where(indices < kept.rows, indices, kept.order[0])
            chunk = [x.at[sources].get(mode="clip") for x in xs]
            if shared or backend.name == "interpret":  # The device may keep no row at all.
                chunk = [jnp.where(mask.any(), x, jnp.ones_like(x)) for x in chunk]
            results = self._chunk(rule, weights, chunk, [kept.take(indices, x) for x in cotangents])
            sums = [x + y.astype(x.dtype) for x, y in zip(totals[:count], results, strict=False)]
            return sums + kept.put(indices, results[count:], totals[count:])

        with jax.named_scope(f"masked_map_by_{size}"):
            sums, by_row = self._split(self._zeros(kept.rows, mask))
            by_row = [_made_after([*xs, *cotangents], kept.count < 0, x) for x in by_row]
            totals = kept.fold(chunks, size, step, sums + by_row)
        return [x.astype(y.dtype) for x, y in zip(totals, self.jaxpr.out_avals, strict=True)]

    def _shared_axes(self) -> tuple[str, ...]:
        """The mesh axes of the collectives in the loop."""
        named = {getattr(effect, "name", None) for effect in self.jaxpr.effects}
        return tuple(x for x in jax.sharding.get_abstract_mesh().manual_axes if x in named)

    def _zeros(self, rows: int, mask: Array) -> Arrays:
        def zeros(position: int, like: ShapedArray) -> Array:
            if position < len(self.summed):
                return vary_over(like.mat.varying, jnp.zeros(like.shape, compute_type(like.dtype)))
            whole = jnp.zeros((rows, *like.shape[len(self.rows) :]), like.dtype)
            return vary_over(like.mat.varying | varying_axes(mask), whole)

        return list(itertools.starmap(zeros, enumerate(self.jaxpr.out_avals)))

    def _chunk(
        self, rule: Callable[..., Arrays], weights: Arrays, xs: Arrays, cotangents: Arrays
    ) -> Arrays:
        """The jaxpr, on arrays that have one axis of rows."""
        operands = [*weights, *(x.reshape(*self.rows, *x.shape[1:]) for x in (*xs, *cotangents))]
        typed = map(_as_type, operands, self.jaxpr.in_avals)
        if rule is jaxprs.replay:
            typed = map(_resharded, typed, (x.sharding.spec for x in self.jaxpr.in_avals))
        results = [_resharded(x, ()) for x in jaxprs.interpret(self.jaxpr, typed, rule)]
        sums, by_row = self._split(results)
        return sums + [_merged(x, len(self.rows)) for x in by_row]

    def _reference(self, weights: Arrays, xs: Arrays, cotangents: Arrays, mask: Array) -> Arrays:
        """The same from every row, in a `scan` that JAX can differentiate."""
        size, count, rows = math.prod(self.rows), len(self.summed), math.prod(mask.shape)

        def flat(x: Array) -> Array:  # With a last row that stands in where nothing is kept.
            x = _merged(_resharded(x, ()), mask.ndim)
            return jnp.concatenate([x, jnp.ones_like(x, shape=(1, *x.shape[1:]))])

        kept, flat_xs, flat_cotangents = jax.tree.map(flat, (mask, xs, cotangents))

        def step(sums: Arrays, indices: Array) -> tuple[Arrays, Arrays]:
            is_kept = (indices < rows) & kept.at[indices].get(mode="clip")
            sources = jnp.where(is_kept, indices, kept.argmax().astype(indices.dtype))

            def only_kept(x: Array) -> Array:
                return jnp.where(jnp.expand_dims(is_kept, range(1, x.ndim)), x, jnp.zeros_like(x))

            chunks = [x[sources] for x in flat_xs], [only_kept(x[sources]) for x in flat_cotangents]
            results = self._chunk(jaxprs.replay, weights, *chunks)
            sums = [x + y.astype(x.dtype) for x, y in zip(sums, results, strict=False)]
            return sums, list(map(only_kept, results[count:]))

        chunks = (rows + size - 1) // size
        indices = jnp.arange(chunks * size).reshape(chunks, size)
        sums, by_row = lax.scan(step, self._zeros(0, mask)[:count], indices)
        results = [x.astype(y.dtype) for x, y in zip(sums, self.jaxpr.out_avals, strict=False)]
        for x in by_row:
            whole = _merged(x, 2)[jnp.arange(rows)]
            results.append(whole.reshape(*mask.shape, *x.shape[2:]))
        return self._placed(results, xs, mask)

    def _placed(self, results: Arrays, xs: Arrays, mask: Array) -> Arrays:
        """Under explicit axes, results are split as the rows are, and otherwise as in the jaxpr."""
        rows = max((jax.typeof(x).sharding.spec[: mask.ndim] for x in xs), key=any)
        sums, by_row = self._split([tuple(x.sharding.spec) for x in self.jaxpr.out_avals])
        specs = sums + [(*rows, *spec[len(self.rows) :]) for spec in by_row]
        return list(map(_resharded, results, specs))


def _made_after(operands: Arrays, never: Array, zeros: Array) -> Array:
    """`zeros`, as a function of `operands`. Else XLA allocates those of every layer at the start.

    An optimisation barrier doesn't do: on a CPU it is removed before the schedule is made.
    """
    for x in operands:
        if varying_axes(x) <= varying_axes(zeros):
            never &= x.ravel()[:1].any()
    return jnp.where(never, jnp.ones_like(zeros), zeros)


def _merged(x: Array, rank: int) -> Array:
    """With its first `rank` axes as one."""
    return x.reshape(math.prod(x.shape[:rank]), *x.shape[rank:])


def _resharded(x: Array, spec: Sequence[object]) -> Array:
    given = jax.typeof(x).sharding
    if not any(spec) and not any(given.spec):
        return x
    mesh = jax.sharding.get_abstract_mesh() if given.mesh.empty else given.mesh
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P(*spec)))


def _bits(x: Array) -> Array:
    """Random keys as integers, which every collective and gather takes."""
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _as_type(x: Array, like: ShapedArray) -> Array:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, dtype=like.dtype)
    return x
