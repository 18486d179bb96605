"""The loops that take one device's hidden states through a head, without holding all the logits.

They move logits between the matmuls and a function that they are given, and know no loss.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.dispatch import Backend
from ...core.operands import is_symbolic
from ...core.partition import PyTree, Shard, Tree, vary_over, varying_axes
from ...skipping import chunks
from ...skipping.chunks import SYMBOLIC_CHUNK_SIZE, Machine, Problem
from ...skipping.kept_rows import KeptRows
from ..objectives.targets import DROPPED, Targets, fill_dropped
from .dense import Dense, zeros
from .matmuls import DTypes, Gradients, Head, Matmuls, is_quantised
from .sparse import Sparse

Heads: TypeAlias = Sequence[Head[Array]]  # One for each model.
AdapterLogits: TypeAlias = Sequence[Array | None]  # Likewise.
Step: TypeAlias = Callable[..., PyTree]
ByRows: TypeAlias = tuple[PyTree, Gradients, Array | None]

MAX_NARROW_CHUNKS = 4  # A sum of so few in bfloat16 errs less than bfloat16 logits do.


class Loop(NamedTuple):
    """The static part of a loop. The first head gets the gradients that `dtypes` asks for."""

    backend: Backend
    matmuls: tuple[Matmuls, ...]
    chunk_size: int | None
    dtypes: DTypes
    shard: Shard
    tolerance: float | None = None

    def by_rows(self, step: Step, heads: Heads, targets: Targets) -> ByRows:
        """Takes chunks of the kept rows, and returns each row's statistics and the gradients.

        `step(backend, logits, targets)` gives a chunk's statistics, and its logits' gradient. With
        a tolerance, the last result is the share of the classes that were exact for each row.
        """
        loop, heads = self._oriented(heads)
        stats, gradients, shares = loop._for_each_platform(_by_rows, step, heads, targets)
        if self.tolerance and shares is None:
            shares = jnp.ones_like(targets.labels, self.matmuls[0].sum_dtype)
        return stats, gradients if loop is self else _transposed(gradients), shares

    def by_classes(self, step: Step, heads: Heads, targets: Targets) -> Gradients:
        """Takes blocks of classes, and writes each slice of the weight's gradient once.

        `step(backend, logits, targets, first_class)` gives the gradient of a block's logits.
        """
        loop, heads = self._oriented(heads)
        gradients = loop._for_each_platform(_by_classes, step, heads, targets)
        return gradients if loop is self else _transposed(gradients)

    def _oriented(self, heads: Heads) -> tuple["Loop", Heads]:
        """Collectives lay a weight out with its split axis first. Any other order costs copies."""
        matmuls, *others = self.matmuls
        if (matmuls.weight_dims, 1) not in self.shard.scattered:
            return self, heads
        loop = self._replace(matmuls=(matmuls.transposed(), *others))
        return loop, (_transposed(heads[0]), *heads[1:])

    def _for_each_platform(
        self, loop: Callable[..., Tree], step: Step, heads: Heads, targets: Targets
    ) -> Tree:
        heads = tuple(map(_with_cast_weight, self.matmuls, heads))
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

    def problem(self, heads: Heads) -> Problem:
        matmuls, (rows, features) = self.matmuls[0], heads[0].hidden.shape
        gradient = 0 if self.dtypes.weight is None else self.dtypes.weight.itemsize
        return Problem(
            rows,
            heads[0].weight.shape[matmuls.class_axis],
            features,
            logit_bytes=sum(map(_logit_bytes, self.matmuls, heads)),
            gradient_bytes=gradient,
            sum_bytes=wide if 0 < gradient < (wide := matmuls.sum_dtype.itemsize) else 0,
            devices=self.shard.row_devices,
            is_gathered=self.dtypes.weight is not None
            and self.dtypes.weight == heads[0].weight.dtype
            and any(set(dims) == set("vh") for dims, _ in self.shard.scattered),
        )

    def logits(self, heads: Heads, adapter_logits: AdapterLogits | None = None) -> list[Array]:
        return [*map(Matmuls.logits, self.matmuls, heads, adapter_logits or [None] * len(heads))]

    def adapter_logits(self, heads: Heads) -> AdapterLogits:
        return [*map(Matmuls.adapter_logits, self.matmuls, heads)]


def _logit_bytes(matmuls: Matmuls, head: Head[Array]) -> int:
    """An adapter's logits are held beside the others."""
    return matmuls.logits_dtype.itemsize * (1 if head.adapter_weight is None else 2)


def _with_cast_weight(matmuls: Matmuls, head: Head[Array]) -> Head[Array]:
    """Casts once and not in each chunk. The matmuls read a quantised weight as it is stored."""
    if is_quantised(head.weight.dtype):
        return head
    return head._replace(weight=head.weight.astype(matmuls.compute_dtype))


def _transposed(head: Head[Tree]) -> Head[Tree]:
    return head._replace(weight=jax.tree.map(jnp.transpose, head.weight))


def _take(indices: Array, heads: Heads, targets: Targets) -> tuple[Heads, Targets]:
    """Some of the kept rows. Past them come rows of zeros that count as dropped."""
    take = functools.partial(KeptRows.take, indices)
    inverse = jax.tree.map(lambda x: take(x, 1), targets.inverse_temperature)
    targets = targets.map_rows(take)._replace(labels=take(targets.labels, DROPPED))
    heads = [head.map_rows(take) for head in heads]
    return heads, targets._replace(inverse_temperature=inverse)


def _in_place(heads: Heads, targets: Targets) -> Heads:
    """For work that skips no row. A dropped one may hold NaN, which a matmul would spread."""
    return [head.map_rows(lambda x: fill_dropped(targets.labels, x, 0)) for head in heads]


def _shortest(sizes: Sequence[int], count: Array, work: Callable[[int], Tree]) -> Tree:
    """`work(size)` for the first of `sizes` that holds `count` rows."""
    index = (count > jnp.array(sizes[:-1], jnp.int32)).sum(dtype=jnp.int32)
    branches = [jax.named_scope(f"rows_{n}")(functools.partial(work, n)) for n in sizes]
    return lax.switch(index, branches)


def _shortest_in_place(
    sizes: Sequence[int], count: Array, work: Callable[[int, Tree], Tree], carry: Tree
) -> Tree:
    """Likewise, as loops of one trip or none. XLA would keep a branch's operands until it ends."""
    for least, size in itertools.pairwise([-1, *sizes]):
        trips = ((least < count) & (count <= size)).astype(jnp.int32)
        with jax.named_scope(f"rows_{size}"):
            carry = lax.fori_loop(jnp.int32(0), trips, lambda _, x, n=size: work(n, x), carry)
    return carry


def _backend(loop: Loop, is_full: bool) -> Backend:
    """A kernel takes seconds to compile for each shape, so only the full size gets one."""
    is_xla = not is_full and loop.backend.name != "reference"
    return loop.backend._replace(name="xla") if is_xla else loop.backend


def _backward_matmuls(
    loop: Loop, machine: Machine | None, count: int | None, shorter: Sequence[int]
) -> Dense | Sparse:
    """For at most `count` full chunks, or a symbolic number, and the `shorter` sizes of one."""
    matmuls, is_cpu = loop.matmuls[0], machine is chunks.CPU
    block = None if machine is None else machine.class_block
    # Sums over chunks are wide, and rounded once.
    sums = jax.tree.map(lambda _: matmuls.sum_dtype, loop.dtypes).with_rows(loop.dtypes)
    if not loop.tolerance or machine is None or count is None:
        return Dense(matmuls, loop.dtypes, None) if count == 1 else Dense(matmuls, sums, block)
    if not is_cpu and count <= MAX_NARROW_CHUNKS:  # The blocks of classes need that memory.
        sums = jax.tree.map(lambda x, wide: x if x == jnp.bfloat16 else wide, loop.dtypes, sums)
    count += len(shorter[1:]) if count > 1 else 0
    return Sparse(Dense(matmuls, sums, block), loop.tolerance, count, loop.shard.axis_name, is_cpu)


def _by_rows(
    loop: Loop, machine: Machine | None, step: Step, heads: Heads, targets: Targets
) -> ByRows:
    problem = loop.problem(heads)
    size, shorter, count = problem.rows, list[int](), cast(int | None, 1)
    if machine is not None:
        size = min(loop.chunk_size or chunks.rows_in_a_chunk(machine, problem), problem.rows)
        *shorter, _ = chunks.partial_sizes(machine, problem, size, chunks.MAX_PARTIAL_SIZES)
        count = -(-problem.rows // size)
    elif loop.backend.name != "reference" and is_symbolic(heads):
        size, count = loop.chunk_size or SYMBOLIC_CHUNK_SIZE, None
    backward = _backward_matmuls(loop, machine, count, shorter)

    if count == 1 and not shorter:
        zeroed = _in_place(heads, targets)
        stats, d_logits = step(loop.backend, loop.logits(zeroed), targets)
        by_row, sums = backward.add(zeroed[0], d_logits, targets, None)
    else:
        kept = KeptRows(loop.backend, targets.labels != DROPPED, padding=size)
        step = jax.jit(step, static_argnums=0)  # A full chunk is traced for its types too.
        work = _Chunks(loop, step, backward, heads, targets, kept, size, shorter)
        if count != 1:
            totals = work.several(on_accelerator=machine is chunks.ACCELERATOR)
        elif problem.is_gathered and isinstance(backward, Dense):
            totals = work.one_over_the_weight()
        else:  # With nothing to add up, the weight's gradient needs no wide sum.
            totals = _shortest([*shorter, size], kept.count, work.first)
        (stats, by_row), sums = totals
        stats = fill_dropped(targets.labels, stats, 1)
    gradients, shares = backward.finish(heads[0], targets, by_row, sums)
    return stats, jax.tree.map(jnp.astype, gradients, loop.dtypes), shares


class _Chunks(NamedTuple):
    """The ways to take the kept rows. Their totals are what has an entry a row, and the sums."""

    loop: Loop
    step: Step
    backward: Dense | Sparse
    heads: Heads
    targets: Targets
    kept: KeptRows
    size: int
    shorter: Sequence[int]  # The multiples of a part of `size`.

    def first(self, rows: int) -> PyTree:
        return self._add(self.kept.indices(0, rows), (None, None))

    def several(self, *, on_accelerator: bool) -> PyTree:
        """Full chunks, and then in parts the rows that would leave much of a last one empty."""
        kept, size, totals = self.kept, self.size, self._zeros()
        trips = (kept.count + size - 1 - max(self.shorter, default=0)) // size
        with jax.named_scope(f"chunks_of_{size}"):
            if on_accelerator and any(x.adapter_weight is not None for x in self.heads):
                totals = self._with_adapters_ahead(trips, totals)
            else:
                totals = kept.fold(trips, size, self._add, totals)
        if not self.shorter:
            return totals
        rest, part = kept.count - trips * size, self.shorter[0]
        with jax.named_scope(f"rest_by_{part}"):
            return kept.fold(-(-rest // part), part, self._add, totals, start=trips * size)

    def one_over_the_weight(self) -> PyTree:
        """The totals start with the weight in the place of its gradient."""
        loop, matmuls = self.loop, self.loop.matmuls[0]

        def work(rows: int, totals: PyTree) -> PyTree:
            (head, *others), targets = self._take(indices := self.kept.indices(0, rows))
            head, backend = (
                head._replace(weight=totals[1].weight),
                _backend(loop, rows == self.size),
            )
            stats, d_logits = self.step(backend, loop.logits([head, *others]), targets)
            early = matmuls.gradients(head, d_logits, loop.dtypes._replace(weight=None))
            early, d_logits = lax.optimization_barrier((early, d_logits))  # The weight's last use.
            d_weight = matmuls.gradients(head, d_logits, Head(None, loop.dtypes.weight)).weight
            by_row = self.kept.put(indices, (stats, early.of_rows()), totals[0])
            return self._typed((by_row, early.of_classes()._replace(weight=d_weight)))

        by_row, sums = self._zeros()
        totals = by_row, sums._replace(weight=self.heads[0].weight)
        return _shortest_in_place([*self.shorter, self.size], self.kept.count, work, totals)

    def _take(self, indices: Array) -> tuple[Heads, Targets]:
        return _take(indices, self.heads, self.targets)

    def _typed(self, totals: Tree) -> Tree:
        return vary_over(varying_axes(self.heads), totals)

    def _zeros(self) -> PyTree:
        types = jax.eval_shape(lambda: self.first(self.size))
        return self._typed(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types))

    def _add(self, indices: Array, totals: PyTree, adapters: AdapterLogits | None = None) -> PyTree:
        (heads, targets), (by_row, sums) = self._take(indices), totals
        backend = _backend(self.loop, is_full=indices.shape == (self.size,))
        stats, d_logits = self.step(backend, self.loop.logits(heads, adapters), targets)
        d_rows, sums = self.backward.add(heads[0], d_logits, targets, sums)
        return self._typed((self.kept.put(indices, (stats, d_rows), by_row), sums))

    def _with_adapters_ahead(self, trips: Array, totals: Tree) -> Tree:
        """Each trip computes the adapters' logits of the next.

        A GPU's matmul adds a term for free, but XLA lets it only if the term enters the body.
        """

        def indices(i: Array) -> Array:
            return self.kept.indices(i * self.size, self.size)

        def adapter_logits(i: Array) -> AdapterLogits:
            return self.loop.adapter_logits(self._take(indices(i))[0])

        def trip(i: Array, carry: tuple[Tree, AdapterLogits]) -> tuple[Tree, AdapterLogits]:
            totals, i = lax.optimization_barrier((self._add(indices(i), *carry), i))  # No copy.
            return totals, adapter_logits(i + 1)

        totals, first = lax.optimization_barrier((totals, jnp.int32(0)))
        return lax.fori_loop(jnp.int32(0), trips, trip, (totals, adapter_logits(first)))[0]


def _each_block(vocab: int, size: int, work: Callable[..., Tree], carry: Tree) -> Tree:
    """Folds `work(first class, size, carry)` over blocks of classes. The last may be shorter."""
    blocks, rest = divmod(vocab, size)
    carry = lax.fori_loop(0, blocks, lambda i, x: work(jnp.int32(i) * size, size, x), carry)
    return work(blocks * size, rest, carry) if rest else carry


def _by_classes(
    loop: Loop, machine: Machine | None, step: Step, heads: Heads, targets: Targets
) -> Gradients:
    matmuls, problem = loop.matmuls[0], loop.problem(heads)
    block, sizes = problem.vocab, [problem.rows]
    if machine is not None:
        block = chunks.classes_in_a_block(machine, problem)
        if loop.chunk_size:  # As many logits as a chunk of rows has.
            block = min(max(problem.vocab * loop.chunk_size // problem.rows, 1), problem.vocab)
        # One choice covers all the rows here, so it needs finer steps than a last chunk does.
        sizes = chunks.partial_sizes(machine, problem, problem.rows, 2 * chunks.MAX_PARTIAL_SIZES)
    elif loop.backend.name != "reference" and is_symbolic(heads):
        block = min(block, 4 * SYMBOLIC_CHUNK_SIZE)

    def all_blocks(heads: Heads, targets: Targets) -> Gradients:
        has_every_row = targets.labels.shape == (problem.rows,)
        if block == problem.vocab:
            d_logits = step(_backend(loop, has_every_row), loop.logits(heads), targets, 0)
            return matmuls.gradients(heads[0], d_logits, loop.dtypes)
        dtypes = loop.dtypes.with_rows(jax.tree.map(lambda _: matmuls.sum_dtype, loop.dtypes))

        def one_block(start: Array | int, size: int, sums: Gradients) -> Gradients:
            parts = [p.classes(x, start, size) for p, x in zip(loop.matmuls, heads, strict=True)]
            take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
            own = targets._replace(class_weights=jax.tree.map(take, targets.class_weights))
            backend = _backend(loop, is_full=has_every_row and size == block)
            d_logits = step(backend, loop.logits(parts), own, start)
            gradients = matmuls.gradients(parts[0], d_logits, dtypes)
            sums = sums.with_rows(jax.tree.map(jnp.add, sums.of_rows(), gradients.of_rows()))
            return matmuls.put_classes(sums, gradients, start)

        sums = _each_block(problem.vocab, block, one_block, zeros(heads[0], dtypes))
        return jax.tree.map(jnp.astype, sums, loop.dtypes)

    if len(sizes) == 1:
        return all_blocks(_in_place(heads, targets), targets)
    kept = KeptRows(loop.backend, targets.labels != DROPPED, padding=0)

    def on_first(size: int) -> Gradients:
        gradients = all_blocks(*_take(kept.indices(0, size), heads, targets))
        return gradients.with_rows(kept.put(kept.indices(0, size), gradients.of_rows()))

    return _shortest(sizes, kept.count, on_first)
