"""The loops that take one device's hidden states through a head, without holding all the logits.

They move logits between the products and a function that they are given, and know no loss.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.dispatch import Backend
from ...core.operands import common_type, compute_type, is_symbolic
from ...core.partition import Shard, vary_over, varying_axes
from ..objectives.interface import Targets
from ..objectives.softmax import DROPPED
from ..objectives.softmax_objective import fill_dropped
from . import chunks
from .chunks import Machine, Problem

SYMBOLIC_CHUNK_SIZE = 1024  # The cost model needs real sizes.


class Head(NamedTuple):
    """The operands of `hidden @ weight.T + bias`. Also their gradients, or those's dtypes."""

    hidden: Any = None
    weight: Any = None
    bias: Any = None


class Products(NamedTuple):
    """How a head's matrix products are done."""

    compute_dtype: Any
    logits_dtype: Any
    precision: Any
    # "vh" or "hv". XLA copies a transposed array that enters a loop, so a weight is kept, and its
    # gradient summed, in the order that it has in memory.
    weight_dims: str

    @property
    def class_axis(self) -> int:
        return self.weight_dims.index("v")

    @property
    def sum_dtype(self) -> Any:
        return compute_type(common_type(self.compute_dtype, self.logits_dtype))

    def contract(self, equation: str, left: Array, right: Array, dtype: Any) -> Array:
        left, right = left.astype(self.compute_dtype), right.astype(self.compute_dtype)
        wide = common_type(dtype, self.compute_dtype)
        return jnp.einsum(
            equation, left, right, precision=self.precision, preferred_element_type=wide
        ).astype(dtype)

    def logits(self, head: Head) -> Array:
        equation, dtype = f"nh,{self.weight_dims}->nv", self.logits_dtype
        logits = self.contract(equation, head.hidden, head.weight, dtype)
        if head.bias is None:
            return logits
        wide = common_type(dtype, head.bias)
        return (logits.astype(wide) + head.bias.astype(wide)[None]).astype(dtype)

    def gradients(self, head: Head, d_logits: Array, dtypes: Head) -> Head:
        """The gradient of each operand that has a dtype in `dtypes`."""
        dims = self.weight_dims
        formulas = Head(
            functools.partial(self.contract, f"nv,{dims}->nh", d_logits, head.weight),
            functools.partial(self.contract, f"nv,nh->{dims}", d_logits, head.hidden),
            lambda dtype: d_logits.sum(axis=0, dtype=self.sum_dtype).astype(dtype),
        )
        return Head(*(None if t is None else f(t) for f, t in zip(formulas, dtypes, strict=True)))

    def classes(self, head: Head, start: Any, size: int) -> Head:
        """The head of `size` classes."""
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        bias = jax.tree.map(take, head.bias)
        return Head(head.hidden, take(head.weight, axis=self.class_axis), bias)

    def put_classes(self, whole: Head, part: Head, start: Any) -> Head:
        """`whole`, with `part`'s weight and bias from class `start` on."""
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start)
        weight = jax.tree.map(
            functools.partial(put, axis=self.class_axis), whole.weight, part.weight
        )
        bias = jax.tree.map(functools.partial(put, axis=0), whole.bias, part.bias)
        return Head(whole.hidden, weight, bias)


class Loop(NamedTuple):
    """The static part of a loop. The first head gets the gradients that `dtypes` asks for."""

    backend: Backend
    products: tuple[Products, ...]
    chunk_size: int | None
    dtypes: Head
    shard: Shard

    def by_rows(
        self, step: Callable[..., Any], heads: Sequence[Head], targets: Targets
    ) -> tuple[Any, Head]:
        """Takes chunks of the kept rows, and returns each row's statistics and the gradients.

        `step(backend, logits, targets)` gives a chunk's statistics, and its logits' gradient.
        """
        loop, heads = self._oriented(heads)
        stats, gradients = loop._for_each_platform(_by_rows, step, heads, targets)
        return stats, gradients if loop is self else _transposed(gradients)

    def by_classes(self, step: Callable[..., Any], heads: Sequence[Head], targets: Targets) -> Head:
        """Takes blocks of classes, and writes each slice of the weight's gradient once.

        `step(backend, logits, targets, first_class)` gives the gradient of a block's logits.
        """
        loop, heads = self._oriented(heads)
        gradients = loop._for_each_platform(_by_classes, step, heads, targets)
        return gradients if loop is self else _transposed(gradients)

    def _oriented(self, heads: Sequence[Head]) -> tuple["Loop", Sequence[Head]]:
        """Collectives lay a weight out with its split axis first. Any other order costs copies."""
        products, *others = self.products
        if (products.weight_dims, 1) not in self.shard.scattered:
            return self, heads
        products = products._replace(weight_dims=products.weight_dims[::-1])
        return self._replace(products=(products, *others)), (_transposed(heads[0]), *heads[1:])

    def _for_each_platform(self, loop: Any, step: Any, heads: Any, targets: Targets) -> Any:
        heads = tuple(
            head._replace(weight=head.weight.astype(products.compute_dtype))  # Not in each chunk.
            for products, head in zip(self.products, heads, strict=True)
        )
        problem = self.problem(heads)
        if is_symbolic(heads) or self.backend.name == "reference" or not problem.rows:
            return loop(self, None, step, heads, targets)
        on_cpu = self
        if self.backend.name == "by_platform":
            on_cpu = self._replace(backend=self.backend._replace(name="xla"))
        accelerated = functools.partial(loop, self, chunks.ACCELERATOR, step)
        if problem.rows <= chunks.CPU.flops_per_byte and problem.vocab <= 512:  # The same plan.
            return accelerated(heads, targets)
        cpu = functools.partial(loop, on_cpu, chunks.CPU, step)
        return lax.platform_dependent(heads, targets, cpu=cpu, default=accelerated)

    def problem(self, heads: Sequence[Head]) -> Problem:
        products, (rows, features) = self.products[0], heads[0].hidden.shape
        gradient = 0 if self.dtypes.weight is None else self.dtypes.weight.itemsize
        return Problem(
            rows,
            heads[0].weight.shape[products.class_axis],
            features,
            logit_bytes=sum(x.logits_dtype.itemsize for x in self.products),
            gradient_bytes=gradient,
            sum_bytes=wide if 0 < gradient < (wide := products.sum_dtype.itemsize) else 0,
            devices=self.shard.row_devices,
        )

    def logits(self, heads: Sequence[Head]) -> list[Array]:
        return [products.logits(head) for products, head in zip(self.products, heads, strict=True)]


def _transposed(head: Head) -> Head:
    return head._replace(weight=head.weight.T)


class _KeptRows:
    """The kept rows, moved to the front. Past them come rows of zeros that count as dropped."""

    def __init__(self, loop: Loop, heads: Sequence[Head], targets: Targets, padding: int) -> None:
        self.heads, self.targets = heads, targets
        self.rows, kept = targets.labels.shape[0], targets.labels != DROPPED
        opaque = lax.optimization_barrier(kept)  # XLA takes seconds to fold a constant's `nonzero`.
        [self.order] = jnp.nonzero(opaque, size=self.rows + padding, fill_value=self.rows)
        self.count = kept.sum(dtype=jnp.int32)
        if loop.backend.name == "interpret" and jax.sharding.get_abstract_mesh().manual_axes:
            self.count = jnp.int32(self.rows)  # The interpreter's devices must launch together.

    def indices(self, start: Any, size: int) -> Array:
        return lax.dynamic_slice_in_dim(self.order, start, size)

    def take(self, indices: Array) -> tuple[list[Head], Targets]:
        def take(x: Array, fill: int = 0) -> Array:
            return x.at[indices].get(mode="fill", fill_value=fill, indices_are_sorted=True)

        labels, by_row = take(self.targets.labels, DROPPED), jax.tree.map(take, self.targets.by_row)
        heads = [head._replace(hidden=take(head.hidden)) for head in self.heads]
        return heads, self.targets._replace(labels=labels, by_row=by_row)

    def put(self, indices: Array, parts: Any, wholes: Any = None) -> Any:
        """Writes rows back to their places in `wholes`, which by default are zeros."""

        def put(part: Array, whole: Array) -> Array:
            return whole.at[indices].set(part, mode="drop", indices_are_sorted=True)

        if wholes is None:
            wholes = jax.tree.map(lambda x: jnp.zeros((self.rows, *x.shape[1:]), x.dtype), parts)
        return jax.tree.map(put, parts, wholes)


def _in_place(heads: Sequence[Head], targets: Targets) -> list[Head]:
    """For work that skips no row. A dropped one may hold NaN, which a product would spread."""
    return [head._replace(hidden=fill_dropped(targets.labels, head.hidden, 0)) for head in heads]


def _shortest(sizes: Sequence[int], count: Array, work: Callable[[int], Any]) -> Any:
    """`work(size)` for the first of `sizes` that holds `count` rows."""
    index = (count > jnp.array(sizes[:-1], jnp.int32)).sum(dtype=jnp.int32)
    return lax.switch(index, [functools.partial(work, size) for size in sizes])


def _by_rows(
    loop: Loop, machine: Machine | None, step: Any, heads: Sequence[Head], targets: Targets
) -> tuple[Any, Head]:
    products, problem = loop.products[0], loop.problem(heads)
    size, sizes, is_whole = problem.rows, [problem.rows], True
    if machine is not None:
        size = min(loop.chunk_size or chunks.rows_in_a_chunk(machine, problem), problem.rows)
        sizes = chunks.partial_sizes(machine, problem, size, chunks.MAX_PARTIAL_SIZES)
        sizes = sorted({*sizes, problem.rows % size or size})  # No waste if every row is kept.
        is_whole = size == problem.rows
    elif loop.backend.name != "reference" and is_symbolic(heads):
        sizes, is_whole = [size := loop.chunk_size or SYMBOLIC_CHUNK_SIZE], False
    dtypes = loop.dtypes
    if not is_whole:  # Sums over chunks are wide, and rounded once.
        dtypes = Head(dtypes.hidden, *jax.tree.map(lambda _: products.sum_dtype, dtypes[1:]))

    if is_whole and len(sizes) == 1:
        heads = _in_place(heads, targets)
        stats, d_logits = step(loop.backend, loop.logits(heads), targets)
        return stats, products.gradients(heads[0], d_logits, dtypes)

    kept = _KeptRows(loop, heads, targets, padding=size)
    step = jax.jit(step, static_argnums=0)  # A full chunk is in the loop and before it.

    def chunk(start: Any, size: int, totals: Any = None) -> tuple[Any, Head]:
        indices = kept.indices(start, size)
        heads, targets = kept.take(indices)
        stats, d_logits = step(loop.backend, loop.logits(heads), targets)
        block = None if is_whole or machine is None else machine.class_block
        if totals is None and block is None:
            gradients = products.gradients(heads[0], d_logits, dtypes)
            return kept.put(indices, (stats, gradients.hidden)), gradients._replace(hidden=None)
        # A CPU is faster in blocks of classes, even if they add to zeros.
        by_row, sums = totals or (None, _zeros(heads, dtypes._replace(hidden=None)))
        d_hidden = products.gradients(heads[0], d_logits, Head(dtypes.hidden)).hidden
        sums = _accumulate(products, heads[0], d_logits, sums, block)
        return kept.put(indices, (stats, d_hidden), by_row), sums

    def full_chunks(totals: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), full, lambda i, x: chunk(i * size, size, x), totals)

    # The partly filled chunk goes first, so that on a GPU it writes sums that need no zeros.
    full = 0 if is_whole else jnp.maximum(kept.count - 1, 0) // size
    totals = _shortest(sizes, kept.count - full * size, functools.partial(chunk, full * size))
    if not is_whole and machine is chunks.CPU:
        # Without this branch, the loop and the first chunk each hold a widened 16-bit weight.
        totals = lax.cond(full > 0, full_chunks, lambda x: x, totals)
    elif not is_whole:
        totals = full_chunks(totals)
    (stats, d_hidden), sums = totals
    gradients = jax.tree.map(jnp.astype, sums._replace(hidden=d_hidden), loop.dtypes)
    return fill_dropped(targets.labels, stats, 1), gradients


def _zeros(heads: Sequence[Head], dtypes: Head) -> Head:
    """Sums to start from, for the first head's gradients."""
    pairs = zip(heads[0], dtypes, strict=True)
    zeros = Head(*(None if t is None else jnp.zeros(x.shape, t) for x, t in pairs))
    return vary_over(varying_axes(heads), zeros)


def _each_block(vocab: int, size: int, work: Callable[[Any, int, Any], Any], carry: Any) -> Any:
    """Folds `work(first class, size, carry)` over blocks of classes. The last may be shorter."""
    blocks, rest = divmod(vocab, size)
    carry = lax.fori_loop(0, blocks, lambda i, x: work(jnp.int32(i) * size, size, x), carry)
    return work(blocks * size, rest, carry) if rest else carry


def _accumulate(
    products: Products, head: Head, d_logits: Array, sums: Head, block: int | None
) -> Head:
    """Adds a chunk's gradients of the weight and the bias to `sums`."""
    dtypes = jax.tree.map(lambda x: x.dtype, sums)

    def add(d_logits: Array, sums: Head) -> Head:
        return jax.tree.map(jnp.add, sums, products.gradients(head, d_logits, dtypes))

    if block is None or sums.weight is None or (vocab := d_logits.shape[1]) <= block:
        return add(d_logits, sums)
    blocks = -(-vocab // block)
    size = -(-vocab // blocks)

    # The last block overlaps. XLA would compute a shorter one again from the logits, and keep them.
    def add_block(i: Array, sums: Head) -> Head:
        start = jnp.minimum(i * size, vocab - size)
        is_new = start + jnp.arange(size, dtype=jnp.int32)[None] >= i * size
        part = jnp.where(is_new, lax.dynamic_slice_in_dim(d_logits, start, size, 1), 0)
        return products.put_classes(sums, add(part, products.classes(sums, start, size)), start)

    return lax.fori_loop(jnp.int32(0), jnp.int32(blocks), add_block, sums)


def _by_classes(
    loop: Loop, machine: Machine | None, step: Any, heads: Sequence[Head], targets: Targets
) -> Head:
    products, problem = loop.products[0], loop.problem(heads)
    block, sizes = problem.vocab, [problem.rows]
    if machine is not None:
        block = chunks.classes_in_a_block(machine, problem)
        if loop.chunk_size:  # As many logits as a chunk of rows has.
            block = min(max(problem.vocab * loop.chunk_size // problem.rows, 1), problem.vocab)
        # One choice covers all the rows here, so it needs finer steps than a last chunk does.
        sizes = chunks.partial_sizes(machine, problem, problem.rows, 2 * chunks.MAX_PARTIAL_SIZES)
    elif loop.backend.name != "reference" and is_symbolic(heads):
        block = min(block, 4 * SYMBOLIC_CHUNK_SIZE)

    def all_blocks(heads: Sequence[Head], targets: Targets) -> Head:
        if block == problem.vocab:
            d_logits = step(loop.backend, loop.logits(heads), targets, 0)
            return products.gradients(heads[0], d_logits, loop.dtypes)
        dtypes = loop.dtypes._replace(
            hidden=None if loop.dtypes.hidden is None else products.sum_dtype
        )

        def one_block(start: Any, size: int, sums: Head) -> Head:
            parts = [p.classes(x, start, size) for p, x in zip(loop.products, heads, strict=True)]
            take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
            own = targets._replace(by_class=jax.tree.map(take, targets.by_class))
            d_logits = step(loop.backend, loop.logits(parts), own, start)
            gradients = products.gradients(parts[0], d_logits, dtypes)
            sums = sums._replace(hidden=jax.tree.map(jnp.add, sums.hidden, gradients.hidden))
            return products.put_classes(sums, gradients, start)

        sums = _each_block(problem.vocab, block, one_block, _zeros(heads, dtypes))
        return jax.tree.map(jnp.astype, sums, loop.dtypes)

    if len(sizes) == 1:
        return all_blocks(_in_place(heads, targets), targets)
    kept = _KeptRows(loop, heads, targets, padding=0)

    def on_first(size: int) -> Head:
        gradients = all_blocks(*kept.take(kept.indices(0, size)))
        return gradients._replace(hidden=kept.put(kept.indices(0, size), gradients.hidden))

    return _shortest(sizes, kept.count, on_first)
