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
CPU_CHUNK_BYTES, CPU_CHUNK_ROWS = 128 << 20, 1024
MIN_CHUNK_ROWS = 128
# On a CPU, XLA stores a product before it adds it to a sum. This many classes of it stay in cache.
CPU_CLASS_BLOCK = 6000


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
    class_block: int | None = None  # The most classes in one product for the weight's gradient.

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

    def add_weight_gradient(self, total: Array, d_logits: Array, hidden: Array) -> Array:
        vocab, axis = d_logits.shape[1], self.weight_axes.index("v")

        def add(total: Array, d_logits: Array) -> Array:
            equation = f"nv,nh->{self.weight_axes}"
            return total + self.contract(equation, d_logits, hidden, total.dtype)

        if self.class_block is None or vocab <= self.class_block:
            return add(total, d_logits)
        blocks = -(-vocab // self.class_block)
        size = -(-vocab // blocks)

        def add_block(i: Array, total: Array) -> Array:
            start = jnp.minimum(i * size, vocab - size)  # The last may overlap the one before.
            is_new = start + jnp.arange(size) >= i * size
            part = jnp.where(is_new[None], lax.dynamic_slice_in_dim(d_logits, start, size, 1), 0)
            new = add(lax.dynamic_slice_in_dim(total, start, size, axis), part)
            return lax.dynamic_update_slice_in_dim(total, new, start, axis)

        return lax.fori_loop(0, blocks, add_block, total)


class Job(NamedTuple):
    """The static part of a sweep."""

    settings: Settings
    products: Products
    wanted: Head  # Which gradients to compute, as bools.

    def zero_gradients(self, head: Head) -> Head:
        """Sums stay wide until their cotangent is applied, so that they are rounded only once."""
        wide = accumulation_dtype(
            jnp.promote_types(self.products.compute_dtype, self.products.logits_dtype)
        )
        split = self.settings.vocab_axis_name is not None  # Then the devices' parts are summed.
        dtypes = wide if split else head.hidden.dtype, wide, wide
        operands = zip(head, dtypes, self.wanted, strict=True)
        return Head(
            *(jnp.zeros(x.shape, dtype) if wanted else None for x, dtype, wanted in operands)
        )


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
    rows, vocab, chosen = len(labels), len(head.weight), job.products.chunk_size
    sizes = rows, vocab * jnp.dtype(job.products.logits_dtype).itemsize

    def loop(max_bytes: int, max_rows: int, class_block: int | None) -> Any:
        products = job.products._replace(class_block=class_block)
        chunk_size = chosen or default_chunk_size(*sizes, max_bytes, max_rows)
        return functools.partial(_loop, job._replace(products=products), min(chunk_size, rows))

    on_cpu = loop(CPU_CHUNK_BYTES, CPU_CHUNK_ROWS, CPU_CLASS_BLOCK)
    elsewhere = loop(ACCELERATOR_CHUNK_BYTES, ACCELERATOR_CHUNK_ROWS, None)
    if vocab <= CPU_CLASS_BLOCK and (chosen or rows <= 4 * CPU_CHUNK_ROWS):  # They are the same.
        return elsewhere(head, labels, table, steer)
    return lax.platform_dependent(head, labels, table, steer, cpu=on_cpu, default=elsewhere)


def plain_sweep(
    job: Job, head: Head, labels: Array, table: Array | None, steer: Pullback | Seed | None
) -> tuple[Summary | None, Head]:
    """The rows' summaries unless `steer` is a `Pullback`, and the wanted gradients."""
    head = head._replace(hidden=jnp.where((labels != DROPPED)[..., None], head.hidden, 0))
    sweep_logits = functools.partial(softmax_rows.sweep, job.settings.formula)
    job = job._replace(products=job.products._replace(weight_axes="vh"))
    return _sweep_chunk(job, sweep_logits, job.zero_gradients(head), head, labels, table, steer)


def _sweep_chunk(
    job: Job,
    sweep_logits: Any,
    sums: Head,
    head: Head,
    labels: Array,
    table: Array | None,
    steer: Any,
) -> tuple[Summary | None, Head]:
    """The chunk's summaries, its own gradient of `hidden`, and `sums` with the others added."""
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

    if wanted.hidden:
        equation = f"nv,{products.weight_axes}->nh"
        sums = sums._replace(
            hidden=products.contract(equation, d_logits, head.weight, sums.hidden.dtype)
        )
    if wanted.weight:
        sums = sums._replace(
            weight=products.add_weight_gradient(sums.weight, d_logits, head.hidden)
        )
    if wanted.bias:
        sums = sums._replace(bias=sums.bias + d_logits.sum(axis=0, dtype=sums.bias.dtype))
    return summary, sums


def _loop(
    job: Job, chunk_size: int, head: Head, labels: Array, table: Array | None, steer: Any
) -> tuple[Summary | None, Head]:
    rows, kept = len(labels), labels != DROPPED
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
        summaries, sums = totals
        summary, gradients = _sweep_chunk(
            job, sweep_logits, sums, *chunk, jax.tree.map(take, steer)
        )
        d_hidden = jax.tree.map(put, sums.hidden, gradients.hidden)
        return jax.tree.map(put, summaries, summary), gradients._replace(hidden=d_hidden)

    summary = None
    if not isinstance(steer, Pullback):
        like = job.settings.formula.summary_like(
            (rows,), job.products.logits_dtype, table is not None
        )
        summary = jax.tree.map(jnp.zeros_like, like)
    start = vary_over(
        varying_axes((head, labels, table, steer)), (summary, job.zero_gradients(head))
    )
    chunks = (kept.sum(dtype=jnp.int32) + chunk_size - 1) // chunk_size
    if job.settings.implementation == "interpret" and jax.sharding.get_abstract_mesh().manual_axes:
        chunks = jnp.int32(len(order) // chunk_size)  # Its devices must all launch together.
    summary, gradients = lax.fori_loop(jnp.int32(0), chunks, step, start)
    return summary, job.products.orient(gradients)
