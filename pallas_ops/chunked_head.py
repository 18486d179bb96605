"""The loop behind `linear_cross_entropy`: from hidden state to gradient, a chunk at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import loss_rows, softmax_rows
from .loss_options import Settings
from .partition import vary_over, varying_axes
from .softmax_rows import DROPPED, Pullback, Seed, Summary, accumulation_dtype

# A chunk reads the weight twice and updates its float32 gradient: 12 bytes for each of its
# elements, against 6 flops a row. An H100 does some 300 flops a byte, so it takes thousands of rows
# to hide that traffic, and a CPU a few hundred.
ACCELERATOR_CHUNK_BYTES, ACCELERATOR_CHUNK_ROWS = 1 << 30, 4096
CPU_CHUNK_BYTES, CPU_CHUNK_ROWS = 64 << 20, 1024
MIN_CHUNK_ROWS = 128


class Head(NamedTuple):
    """The operands that get gradients, or anything that there is one of for each."""

    hidden: Any
    weight: Any
    bias: Any


class Products(NamedTuple):
    """How the matrix products are done."""

    compute_dtype: Any
    logits_dtype: Any
    precision: Any
    chunk_size: int | None
    # The order of the weight's axes in memory, "vh" or "hv". XLA copies a transposed array that
    # enters a loop, so the loop takes the weight, and sums its gradient, in that order.
    weight_axes: str

    def orient(self, head: Head) -> Head:
        """From a weight of [V, H] to its order in memory, or back."""
        as_it_is = self.weight_axes == "vh" or head.weight is None
        return head if as_it_is else head._replace(weight=head.weight.T)

    def contract(self, equation: str, left: Array, right: Array, dtype: Any) -> Array:
        left, right = left.astype(self.compute_dtype), right.astype(self.compute_dtype)
        wide = jnp.promote_types(dtype, self.compute_dtype)
        return jnp.einsum(
            equation, left, right, precision=self.precision, preferred_element_type=wide
        ).astype(dtype)

    def logits(self, head: Head) -> Array:
        logits = self.contract(
            f"nh,{self.weight_axes}->nv", head.hidden, head.weight, self.logits_dtype
        )
        return logits if head.bias is None else (logits + head.bias).astype(self.logits_dtype)


class Job(NamedTuple):
    """The static part of a sweep."""

    settings: Settings
    products: Products
    wanted: Head  # Which gradients to compute, as bools.

    def gradient_dtypes(self, head: Head) -> Head:
        """Sums stay wide until their cotangent is applied, so that they are rounded only once."""
        wide = accumulation_dtype(
            jnp.promote_types(self.products.compute_dtype, self.products.logits_dtype)
        )
        split = self.settings.vocab_axis_name is not None  # Then the devices' parts are summed.
        dtypes = wide if split else head.hidden.dtype, wide, wide
        return Head(*(x if wanted else None for x, wanted in zip(dtypes, self.wanted, strict=True)))


def default_chunk_size(rows: int, row_bytes: int, max_bytes: int, max_rows: int) -> int:
    """The largest power of two within the limits that leaves at least four chunks.

    Dropped rows save work in whole chunks, so a single chunk would save none.
    """
    limit = max(min(max_bytes // row_bytes, max_rows, rows // 4), MIN_CHUNK_ROWS)
    return 1 << limit.bit_length() - 1


def sweep(
    job: Job, head: Head, labels: Array, table: Array | None, steer: Pullback | Seed | None
) -> tuple[Summary | None, Head]:
    """`plain_sweep` for `hidden` of `[rows, H]`, without ever holding all of the logits."""
    loop = functools.partial(_loop, job)
    if job.products.chunk_size is not None:
        return loop(job.products.chunk_size, head, labels, table, steer)
    sizes = len(labels), len(head.weight) * jnp.dtype(job.products.logits_dtype).itemsize
    on_cpu = default_chunk_size(*sizes, CPU_CHUNK_BYTES, CPU_CHUNK_ROWS)
    elsewhere = default_chunk_size(*sizes, ACCELERATOR_CHUNK_BYTES, ACCELERATOR_CHUNK_ROWS)
    if on_cpu == elsewhere:
        return loop(on_cpu, head, labels, table, steer)
    return lax.platform_dependent(
        head,
        labels,
        table,
        steer,
        cpu=functools.partial(loop, on_cpu),
        default=functools.partial(loop, elsewhere),
    )


def plain_sweep(
    job: Job, head: Head, labels: Array, table: Array | None, steer: Pullback | Seed | None
) -> tuple[Summary | None, Head]:
    """The rows' summaries unless `steer` is a `Pullback`, and the wanted gradients."""
    head = head._replace(hidden=jnp.where((labels != DROPPED)[..., None], head.hidden, 0))
    sweep_logits = functools.partial(softmax_rows.sweep, job.settings.formula)
    job = job._replace(products=job.products._replace(weight_axes="vh"))
    return _sweep_chunk(job, sweep_logits, head, labels, table, steer)


def _sweep_chunk(
    job: Job, sweep_logits: Any, head: Head, labels: Array, table: Array | None, steer: Any
) -> tuple[Summary | None, Head]:
    settings, products, wanted = job
    logits = products.logits(head)
    if isinstance(steer, Seed) and settings.vocab_axis_name is not None:
        # The devices must exchange their summaries between the two passes.
        summary, _ = sweep_logits(logits, labels, table, None)
        whole = loss_rows.merge_shards(
            settings, loss_rows.blank_dropped(summary, labels), logits.shape[1]
        )
        pullback = vary_over(varying_axes(logits), settings.formula.pullback(whole, steer))
        _, d_logits = sweep_logits(logits, labels, table, pullback)
    else:
        summary, d_logits = sweep_logits(logits, labels, table, steer)

    axes, dtypes = products.weight_axes, job.gradient_dtypes(head)
    gradients = Head(None, None, None)
    if wanted.hidden:
        d_hidden = products.contract(f"nv,{axes}->nh", d_logits, head.weight, dtypes.hidden)
        gradients = gradients._replace(hidden=d_hidden)
    if wanted.weight:
        d_weight = products.contract(f"nv,nh->{axes}", d_logits, head.hidden, dtypes.weight)
        gradients = gradients._replace(weight=d_weight)
    if wanted.bias:
        gradients = gradients._replace(bias=d_logits.sum(axis=0, dtype=dtypes.bias))
    return summary, gradients


def _loop(
    job: Job, chunk_size: int, head: Head, labels: Array, table: Array | None, steer: Any
) -> tuple[Summary | None, Head]:
    rows, kept = len(labels), labels != DROPPED
    chunk_size = min(chunk_size, rows)
    # Past the kept rows come indices that are out of range: they read fillers and write nothing.
    [order] = jnp.nonzero(kept, size=rows + -rows % chunk_size, fill_value=rows)
    head = job.products.orient(head)
    head = head._replace(weight=head.weight.astype(job.products.compute_dtype))  # Only once.
    sweep_logits = functools.partial(loss_rows.sweep_matrix, job.settings)

    def step(i: Array, totals: tuple[Any, Head]) -> tuple[Any, Head]:
        chosen = lax.dynamic_slice_in_dim(order, i * chunk_size, chunk_size)

        def take(x: Array, fill: int = 0) -> Array:
            return x.at[chosen].get(mode="fill", fill_value=fill, indices_are_sorted=True)

        def put(x: Array, part: Array) -> Array:
            return x.at[chosen].set(part, mode="drop", indices_are_sorted=True)

        chunk = head._replace(hidden=take(head.hidden)), take(labels, DROPPED), table
        summary, gradients = _sweep_chunk(job, sweep_logits, *chunk, jax.tree.map(take, steer))
        summaries, (d_hidden, *sums) = totals
        d_hidden = jax.tree.map(put, d_hidden, gradients.hidden)
        sums = jax.tree.map(jnp.add, sums, [gradients.weight, gradients.bias])
        return jax.tree.map(put, summaries, summary), Head(d_hidden, *sums)

    summary = None
    if not isinstance(steer, Pullback):
        like = job.settings.formula.summary_like(
            (rows,), job.products.logits_dtype, table is not None
        )
        summary = jax.tree.map(jnp.zeros_like, like)
    pairs = zip(head, job.gradient_dtypes(head), strict=True)
    gradients = Head(*(None if dtype is None else jnp.zeros(x.shape, dtype) for x, dtype in pairs))
    start = vary_over(varying_axes((head, labels, table, steer)), (summary, gradients))
    chunks = (kept.sum(dtype=jnp.int32) + chunk_size - 1) // chunk_size
    if job.settings.implementation == "interpret" and jax.sharding.get_abstract_mesh().manual_axes:
        chunks = jnp.int32(len(order) // chunk_size)  # Its devices must all launch together.
    summary, gradients = lax.fori_loop(jnp.int32(0), chunks, step, start)
    return summary, job.products.orient(gradients)
