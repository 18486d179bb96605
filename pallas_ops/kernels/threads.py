"""What single CUDA threads do, which Pallas's whole-vector operations can't say.

A vector is dealt to the 128 threads of a warpgroup in runs. A *thread vector* has 128 elements,
one for each thread. Each function here emits MLIR, and has a plain twin for the interpreter.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, scf, vector

from . import inline, mosaic
from .mosaic import LANES, Index, Ref

WARP = 32
_If: Any = scf.IfOp  # Its stubs describe the generated base class.
_PLAIN = {"max": jnp.maximum, "min": jnp.minimum, "sum": jnp.add}


def _instruction(op: str, dtype: DTypeLike) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return {"max": arith.maxsi, "min": arith.minsi, "sum": arith.addi}[op]
    # These pass over NaN. Those in `arith` are expanded to four instructions each.
    return {"max": llvm.intr_maxnum, "min": llvm.intr_minnum, "sum": arith.addf}[op]


def _exchange(value: Any, distance: int) -> Any:
    """The value of the lane whose index differs in the bit `distance`."""
    bits = arith.bitcast(ir.IntegerType.get_signless(mgpu.utils.bitwidth(value.type)), value)
    return arith.bitcast(value.type, mgpu.utils.shfl_bfly(bits, distance))


def _tree(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Combines pairwise, for a short chain of dependent instructions and little rounding."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(_tree(combine, items[:half]), _tree(combine, items[half:]))


def fold(op: str, values: Array, run: int) -> Array:
    """The "max", "min" or "sum" of each thread's own elements, as a thread vector."""
    if mosaic.interpreting():
        return getattr(jnp, op)(values.reshape(-1, LANES, run), axis=(0, 2))
    combine = _instruction(op, values.dtype)
    return inline.compute(
        lambda x: [_tree(combine, inline.own(x))],
        [inline.laid_out(values, run)],
        LANES,
        1,
        values.dtype,
    )


def spread(values: Array, size: int, run: int) -> Array:
    """A vector of `size` in which each thread repeats its element of a thread vector."""
    if mosaic.interpreting():
        return jnp.broadcast_to(values[:, None], (size // (LANES * run), LANES, run)).reshape(size)
    return inline.compute(
        lambda x: inline.own(x) * (size // LANES),
        [inline.laid_out(values, 1)],
        size,
        run,
        values.dtype,
    )


def own_positions(size: int, run: int) -> Array:
    """Each element's position within its run, as int32 constants that the compiler can fold."""
    if mosaic.interpreting():
        return mosaic.iota(size, run) % run

    def emit() -> list[Any]:
        return [mgpu.c(i % run, ir.IntegerType.get_signless(32)) for i in range(size // LANES)]

    return inline.compute(emit, [], size, run, jnp.int32)


def exp2(values: Array, run: int) -> Array:
    """2 ** values; for float32 a single instruction, good to 2 ulp, that flushes subnormals.

    `approx_math` would do this too, but would also cut `tanh` to 11 bits.
    """
    if mosaic.interpreting() or values.dtype != jnp.float32 or not values.ndim:
        return lax.exp2(values)

    def emit(x: Any) -> list[Any]:
        return [
            llvm.inline_asm(e.type, [e], "ex2.approx.ftz.f32 $0, $1;", "=f,f")
            for e in inline.own(x)
        ]

    return inline.compute(emit, [inline.laid_out(values, run)], values.size, run, values.dtype)


class Window(NamedTuple):
    """`size` elements of a flat ref from `row * stride + column` on, dealt in runs of `run`.

    If `runs` is given, only that many leading runs exist, and nothing beyond them is touched.
    `aligned` promises that the start is a multiple of the largest power of two that divides `run`.
    """

    row: Index
    stride: int
    column: Index
    size: int
    run: int
    runs: Index | None = None
    aligned: bool = True

    def access_length(self, ref: Ref) -> int:
        return math.gcd(self.run, mosaic.run_length(ref.dtype)) if self.aligned else 1

    def start(self, ref: Ref) -> Array:
        return mosaic.offset(self.row, self.stride, self.column, self.access_length(ref))

    def scalars(self) -> list[tuple[Array, Any]]:
        runs = self.size // self.run if self.runs is None else self.runs
        return [(jnp.asarray(x, jnp.int32), inline.SCALAR) for x in (self.row, self.column, runs)]

    def emit_runs(self, ref: Ref, *scalars: Any) -> list[tuple[Any, list[Any]]]:
        """For each run of the executing thread: whether it exists, and where its accesses start."""
        row, column, runs = (x.registers.item() for x in scalars)
        i64, length = ir.IntegerType.get_signless(64), self.access_length(ref)
        thread = arith.andi(mgpu.thread_idx(), mgpu.c(LANES - 1, runs.type))
        within = arith.addi(column, arith.muli(thread, mgpu.c(self.run, runs.type)))
        first = arith.muli(arith.extui(i64, row), mgpu.c(self.stride, i64))
        first = arith.andi(arith.addi(first, arith.extui(i64, within)), mgpu.c(-length, i64))
        found = []
        for before in range(0, self.size // self.run, LANES):
            position = arith.addi(thread, mgpu.c(before, runs.type))
            steps = range(before * self.run, (before + 1) * self.run, length)
            starts = [arith.addi(first, mgpu.c(step, i64)) for step in steps]
            found.append((
                arith.cmpi(arith.CmpIPredicate.slt, position, runs),
                [arith.index_cast(ir.IndexType.get(), start) for start in starts],
            ))  # fmt: skip
        return found


def _interpret_runs(ref: Ref, window: Window, move: Callable[..., Any], carry: Any) -> Any:
    """Calls `move(carry, slice of ref, offset in the vector, length)` to cover a window's runs."""
    start, run, runs = window.start(ref), window.run, window.runs

    def leading(length: int, carry: Any) -> Any:
        return move(carry, pl.ds(start, length), 0, length)

    def one_by_one(carry: Any) -> Any:
        def step(i: Array, carry: Any) -> Any:
            return move(carry, pl.ds(start + i * run, run), i * run, run)

        return lax.fori_loop(jnp.int32(0), jnp.int32(runs), step, carry)

    if runs is None or isinstance(runs, int):
        return leading(window.size if runs is None else runs * run, carry)
    if ref.size < window.size:
        return one_by_one(carry)
    whole = functools.partial(leading, window.size)
    return lax.cond(runs * run >= window.size, whole, one_by_one, carry)


def load(ref: Ref, window: Window, fill: float = 0, wanted: Array | None = None) -> Array:
    """Reads a window. Missing runs, and those of a thread whose `wanted` is 0, read as `fill`."""
    size, run, dtype = window.size, window.run, ref.dtype
    if window.runs is None and wanted is None:
        return mosaic.load(ref, window.start(ref), size, run)
    if mosaic.interpreting():

        def read(values: Array, source: Any, offset: Index, _: int) -> Array:
            return lax.dynamic_update_slice(values, ref[source], [offset])

        blank = jnp.full(size, fill, dtype)
        values = _interpret_runs(ref, window, read, blank)
        return values if wanted is None else jnp.where(spread(wanted, size, run), values, blank)

    def emit(memory: Any, row: Any, column: Any, runs: Any, *mask: Any) -> list[Any]:
        element = memory.type.element_type
        access = ir.VectorType.get((window.access_length(ref),), element)
        own = []
        for exists, starts in window.emit_runs(ref, row, column, runs):
            for flag in (inline.own(x)[0] for x in mask):
                is_set = arith.cmpi(arith.CmpIPredicate.ne, flag, mgpu.c(0, flag.type))
                exists = arith.andi(exists, is_set)
            branch = _If(exists, [access] * len(starts), has_else=True)
            with ir.InsertionPoint(branch.then_block):
                scf.yield_([vector.load(access, memory, [start]) for start in starts])
            with ir.InsertionPoint(branch.else_block):
                scf.yield_([vector.broadcast(access, mgpu.c(fill, element))] * len(starts))
            own += [x for result in branch.results for x in inline.elements(result)]
        return own

    masks = [] if wanted is None else [inline.laid_out(wanted, 1)]
    return inline.compute(
        emit, [(ref, mosaic.READ_ONLY_REF), *window.scalars(), *masks], size, run, dtype
    )


def store(ref: Ref, window: Window, values: Array) -> None:
    """Writes the runs of a window that exist."""
    if window.runs is None:
        mosaic.store(ref, window.start(ref), values)
        return
    if mosaic.interpreting():

        def write(_: None, target: Any, offset: Index, length: int) -> None:
            ref[target] = lax.dynamic_slice(values, [offset], [length])

        _interpret_runs(ref, window, write, None)
        return
    arguments = [(ref, plgpu.RefType()), inline.laid_out(values, window.run), *window.scalars()]

    @plgpu.inline_mgpu(arg_types=tuple(kind for _, kind in arguments))
    def emit(_: Any, memory: Any, values: Any, *scalars: Any) -> None:
        own, length = iter(inline.own(values)), window.access_length(ref)
        for exists, starts in window.emit_runs(ref, *scalars):
            with mgpu.when(exists):
                for start in starts:
                    vector.store(inline.pack([next(own) for _ in range(length)]), memory, [start])

    emit(*(value for value, _ in arguments))


class Block:
    """Synchronises and reduces across all the threads of a block.

    `jnp.sum` won't do: with several warpgroups it compiles to a race on their common scratch.
    """

    MAX_REDUCTIONS = 8  # Each has scratch of its own, which saves a second barrier.

    def __init__(self, warpgroups: int, floats: Ref, integers: Ref, *barrier: Ref) -> None:
        self._warpgroups, self._floats, self._integers = warpgroups, floats, integers
        self._barrier = barrier
        self._slots = iter(range(self.MAX_REDUCTIONS))

    @classmethod
    def scratch(cls, warpgroups: int, dtype: DTypeLike, interpret: bool) -> list[Any]:
        """The shared memory whose refs the constructor takes."""
        shape = (cls.MAX_REDUCTIONS * warpgroups * LANES // WARP,)
        barrier = [plgpu.Barrier(num_arrivals=warpgroups)] if interpret and warpgroups > 1 else []
        return [plgpu.SMEM(shape, dtype), plgpu.SMEM(shape, jnp.int32), *barrier]

    def synchronise(self) -> None:
        """Waits for every thread, and orders the memory accesses before it and after it."""
        if not mosaic.interpreting():

            @plgpu.inline_mgpu()
            def emit(_: Any) -> None:
                gpu.barrier()

            emit()
        for barrier in self._barrier:
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)

    def reduce(self, op: str, values: Array) -> Array:
        """The "max", "min" or "sum" of every warpgroup's thread vector, as a scalar."""
        partials = self._integers if values.dtype == jnp.int32 else self._floats
        warps = self._warpgroups * LANES // WARP
        first = next(self._slots) * warps
        if mosaic.interpreting():
            partials[first + mosaic.warpgroup_index()] = getattr(jnp, op)(values)
            self.synchronise()
            return _tree(_PLAIN[op], list(partials[pl.ds(first, self._warpgroups)]))
        combine = _instruction(op, values.dtype)

        def emit(memory: Any, values: Any) -> list[Any]:
            [value], index = inline.own(values), ir.IndexType.get()
            for distance in 16, 8, 4, 2, 1:
                value = combine(value, _exchange(value, distance))
            warp = arith.index_cast(index, mgpu.warp_idx(sync=False))
            # Every lane now holds the warp's value, so it doesn't matter which store lands.
            memref.store(value, memory, [arith.addi(warp, mgpu.c(first, index))])
            gpu.barrier()
            everyone = ir.VectorType.get((warps,), value.type)
            return [
                _tree(
                    combine, inline.elements(vector.load(everyone, memory, [mgpu.c(first, index)]))
                )
            ]

        return inline.compute(
            emit, [(partials, plgpu.RefType()), inline.laid_out(values, 1)], None, 1, values.dtype
        )
