"""The backward matmuls on the classes that matter, with the others as two outer products.

A trained model gives most classes almost no probability in any row of a chunk. Those columns of the
logits' gradient are its tail. It is replaced by a matrix of rank 2 with the same row and column
sums, which is of rank 1 if the tail has one sign.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.partition import MeshAxes, PyTree, vary_over, varying_axes
from ...skipping.chunks import ALIGNMENT
from ..objectives.targets import Targets, fill_dropped, first_class, local_labels
from .dense import Dense, zeros
from .matmuls import Gradients, Head

# Adam scales a rare class's gradient up to the size of any other's, and so its error too. These two
# keep training from the cliff that `benchmarks.grad_tolerance` shows.
MAX_TOLERANCE = 5e-3
MIN_SHARE = 1 / 8

MAX_SHARE = 3 / 4  # Beyond this, moving the columns costs more than the matmuls save.
BLOCKS = 32  # The exact classes are a whole number of these parts of the vocabulary.
STRIPS = 16

_logger = jax.make_user_context(None)  # It is part of the key of every jit cache.


def log_kept_share(callback: Callable[[float], object]) -> AbstractContextManager[None]:
    """Reports how many classes `grad_tolerance` keeps exact, inside a `with` block.

    A jitted function is traced again for each callback, so make it once.

    Args:
        callback: It is called on the host each time a loss's gradients are computed, with the share
            of the classes, averaged over the kept rows. `jax.effects_barrier()` waits for it.

    Examples:
        >>> from pallas_ops import linear_cross_entropy
        >>> hidden, weight, shares = jnp.ones((1, 8)), jnp.zeros((64, 8)), []
        >>> with log_kept_share(shares.append):
        ...     _ = jax.grad(linear_cross_entropy)(hidden, weight, [0], grad_tolerance=1e-3)
        >>> jax.effects_barrier()
        >>> shares
        [1.0]
    """
    if not callable(callback):
        raise TypeError(f"log_kept_share: callback must be a function, but is {callback!r:.60}.")
    return _logger(callback)


class Tolerance(NamedTuple):
    """What a caller asks of the backward matmuls."""

    share_of_norm: float
    callback: Callable[[float], object] | None

    @classmethod
    def logged(cls, share_of_norm: float) -> "Tolerance":
        """With the callback of now: a backward rule may be traced after its block has ended."""
        return cls(share_of_norm, _logger.value)

    def report(self, shares: Array, is_kept: Array) -> None:
        if callback := self.callback:
            mean = _ratio(jnp.where(is_kept, shares, 0).sum(), is_kept.sum(dtype=shares.dtype))
            jax.debug.callback(
                functools.partial(_call_with_float, callback), lax.stop_gradient(mean)
            )


def _call_with_float(callback: Callable[[float], object], x: Array) -> None:
    callback(float(x))


class ByRow(NamedTuple):
    gradients: Gradients  # From the exact classes.
    tails: Array  # `[rows, chunks, 2]`: a row's factors, under its own chunk.
    shares: Array


class Sums(NamedTuple):
    gradients: Gradients
    tails: Array  # `[chunks, 2, V]`
    chunks: Array  # So far.


@dataclasses.dataclass(frozen=True)
class Sparse:
    """As `Dense`. The tails wait until the end, and then take one pass over the weight."""

    dense: Dense
    tolerance: float
    chunks: int  # At most.
    axis_name: MeshAxes
    is_cpu: bool

    def add(
        self, head: Head[Array], d_logits: Array, targets: Targets, sums: Sums | None
    ) -> tuple[ByRow, Sums]:
        (rows, vocab), dtype = d_logits.shape, self.dense.matmuls.sum_dtype
        if sums is None:
            gradients = zeros(head, self.dense.dtypes.of_classes())
            sums = Sums(gradients, jnp.zeros((self.chunks, 2, vocab), dtype), jnp.int32(0))
        # Without the barrier, XLA would read the logits again to add up the energies.
        totals, energies = lax.optimization_barrier(
            _column_sums(d_logits, dtype, in_strips=self.is_cpu)
        )
        classes, blocks, is_sparse = self._choose(energies, targets, block := block_size(vocab))
        is_tail = jnp.full(vocab, is_sparse).at[classes].set(False, mode="drop")
        tail = _factors(d_logits, *(jnp.where(is_tail, x, 0) for x in (totals, energies)))
        left, right = (jnp.where(is_sparse, x, 0) for x in tail)

        exact = self._add_blocks(
            head, d_logits, classes, jnp.where(is_sparse, blocks, 0), sums.gradients
        )

        # A loop of one trip or none, because around a `cond` XLA would copy the sums.
        def every_class(trip: Array, exact: tuple[Gradients, Gradients]) -> PyTree:
            unhoisted, _ = lax.optimization_barrier((d_logits, trip))
            return self.dense.add(head, unhoisted, targets, exact[1])

        with jax.named_scope(f"all_classes_{vocab}"):
            trips = (~is_sparse).astype(jnp.int32)
            d_rows, gradients = lax.fori_loop(jnp.int32(0), trips, every_class, exact)
        if (bias := sums.gradients.bias) is not None:
            gradients = gradients._replace(bias=(bias.astype(dtype) + totals).astype(bias.dtype))
        is_own = jnp.arange(self.chunks)[None, :, None] == sums.chunks
        share = jnp.where(is_sparse, (blocks * block).astype(dtype) / vocab, 1)
        return (
            ByRow(d_rows, jnp.where(is_own, left[:, None], 0), jnp.broadcast_to(share, rows)),
            Sums(gradients, sums.tails.at[sums.chunks].set(right), sums.chunks + 1),
        )

    def finish(
        self, head: Head[Array], targets: Targets, by_row: ByRow, sums: Sums
    ) -> tuple[Gradients, Array]:
        """Each outer product acts as one more row, whose logits have the gradient `right`."""
        matmuls, dtypes = self.dense.matmuls, self.dense.dtypes
        left, right = by_row.tails.reshape(-1, 2 * self.chunks), jnp.concatenate(sums.tails)
        product = functools.partial(jnp.matmul, precision=matmuls.precision)
        mixed = head.map_rows(
            lambda x: product(left.T, fill_dropped(targets.labels, x, 0).astype(left.dtype))
        )
        wide = dtypes.with_rows(jax.tree.map(lambda _: left.dtype, dtypes))._replace(bias=None)
        tails = matmuls.gradients(mixed, right, wide).map_rows(lambda x: product(left, x))
        pairs = zip(sums.gradients.with_rows(by_row.gradients), tails, strict=True)
        both = [x if x is None or y is None else x.astype(y.dtype) + y for x, y in pairs]
        return Head._make(both), by_row.shares

    def _choose(self, energies: Array, targets: Targets, block: int) -> tuple[Array, Array, Array]:
        """The exact classes in order, then V; how many blocks they fill; and whether that pays."""
        vocab, labels = energies.size, targets.labels
        labels = labels if targets.k_labels is None else targets.k_labels
        columns = local_labels(labels, first_class(vocab, self.axis_name), vocab)
        ranked = energies.at[columns].set(jnp.inf, mode="drop", wrap_negative_indices=False)
        ranked, order = lax.sort_key_val(-ranked, jnp.arange(vocab, dtype=jnp.int32))
        by_block = -jnp.pad(ranked, (0, -vocab % block)).reshape(-1, block).sum(axis=1)
        # Devices that split the vocabulary wait for one another, so they take as many blocks.
        tails, total = lax.psum(
            (lax.cumsum(by_block, reverse=True), energies.sum()), self.axis_name
        )
        allowed = self.tolerance**2 * total
        blocks = (tails > allowed).sum(dtype=jnp.int32).clip(math.ceil(MIN_SHARE * vocab / block))
        # Squares that underflow, or aren't finite, bound nothing.
        is_sound = (allowed > 2**40 * jnp.finfo(total.dtype).tiny) & (total < jnp.inf)
        is_sparse = is_sound & (blocks <= math.floor(MAX_SHARE * vocab / block))
        classes = jnp.sort(jnp.where(jnp.arange(vocab) < blocks * block, order, vocab))
        return vary_over(varying_axes(energies), (classes, blocks, is_sparse))

    def _add_blocks(
        self, head: Head[Array], d_logits: Array, classes: Array, blocks: Array, sums: Gradients
    ) -> tuple[Gradients, Gradients]:
        matmuls, dtypes, size = self.dense.matmuls, self.dense.dtypes, block_size(classes.size)
        wide = dtypes.with_rows(jax.tree.map(lambda _: matmuls.sum_dtype, dtypes))

        def add_block(i: Array, sums: Gradients) -> Gradients:
            own = lax.dynamic_slice_in_dim(classes, i * size, size)
            part = _columns(d_logits, own, by_element=self.is_cpu)
            gradients = matmuls.gradients(matmuls.take_classes(head, own), part, wide)
            sums = sums.with_rows(jax.tree.map(jnp.add, sums.of_rows(), gradients.of_rows()))
            return matmuls.add_classes(sums, gradients, own)

        sums = sums.with_rows(zeros(head, wide.of_rows()))
        with jax.named_scope(f"classes_by_{size}"):
            sums = lax.fori_loop(jnp.int32(0), blocks, add_block, sums)
        return jax.tree.map(jnp.astype, sums.of_rows(), dtypes.of_rows()), sums.of_classes()


def block_size(vocab: int) -> int:
    size = -(-vocab // BLOCKS)
    return size if size < 8 * ALIGNMENT else round(size / ALIGNMENT) * ALIGNMENT


def _column_sums(x: Array, dtype: jnp.dtype, *, in_strips: bool) -> tuple[Array, Array]:
    """Of `x` and of its squares. XLA's own reduction is one pass on a GPU, and slow on a CPU."""
    if not in_strips:
        return x.sum(axis=0, dtype=dtype), jnp.square(x.astype(dtype)).sum(axis=0)
    height, rest = divmod(len(x), STRIPS)
    groups = [jnp.split(x[rest:], STRIPS)] * bool(height) + [[x[:rest]]] * bool(rest)

    def total(power: int) -> Array:
        sums = [sum(strip.astype(dtype) ** power for strip in group) for group in groups]
        return jnp.ones(height + rest, dtype) @ jnp.concatenate(sums)

    return total(1), total(2)


def _columns(x: Array, columns: Array, *, by_element: bool) -> Array:
    """XLA's gather on a CPU would walk down each column, and miss the cache at every step."""
    rows = jnp.arange(len(x), dtype=jnp.int32)[:, None] if by_element else slice(None)
    return x.at[rows, columns].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _shares(x: Array) -> Array:
    return _ratio(x, x.sum())


def _ratio(x: Array, y: Array) -> Array:
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0)


def _factors(d_logits: Array, totals: Array, energies: Array) -> tuple[Array, Array]:
    """`[rows, 2]` and `[2, V]`, whose product stands for the tail.

    `totals` and `energies` are the sums of its columns and of their squares, and 0 outside it. One
    term spreads each row's sum over the classes, and the other mends the columns' sums.
    """
    dtype, spread = totals.dtype, _shares(jnp.sqrt(energies))
    right = jnp.stack([spread, totals - totals.sum() * spread])
    scales = abs(right).max(axis=1)  # The matmuls may be in float16.
    right = _ratio(right, scales[:, None])
    probes = jnp.concatenate([(energies > 0).astype(dtype)[None], right]).astype(d_logits.dtype)
    sums = jnp.einsum("nv,kv->nk", d_logits, probes, preferred_element_type=dtype)
    left = jnp.stack([sums[:, 0], _shares(abs(sums[:, 0]))], axis=1) * scales[None]
    # Shrunk, if need be, until it is no further from the tail than 0 is.
    overlap, energy = (left * sums[:, 1:]).sum(), ((left.T @ left) * (right @ right.T)).sum()
    return left * _ratio(2 * overlap, energy).clip(0, 1), right
