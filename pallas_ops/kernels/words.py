"""Moves the bits of any type, bool included, without looking at them.

In registers an element is a *word*: an int32, or an int64 if it needs one. Each function here emits
MLIR, and has a plain twin for the interpreter. A `start` comes from `mosaic.offset`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from . import inline, mosaic
from .mosaic import ACCESS_BYTES, LANES, READ_ONLY_REF, Ref
from .threads import WARP

WARPS = LANES // WARP


def word_type(dtype: DTypeLike) -> Any:
    return jnp.int64 if jnp.dtype(dtype).itemsize == 8 else jnp.int32


def _unsigned(dtype: Any) -> Any:
    return bool if dtype == jnp.bool else jnp.dtype(f"uint{8 * dtype.itemsize}")


def _to_words(values: Array) -> Array:
    return values.view(_unsigned(values.dtype)).astype(word_type(values.dtype))


def _from_words(words: Array, dtype: Any) -> Array:
    return words.astype(_unsigned(dtype)).view(dtype)


def _int32(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


class _Pointer:
    """An element's address. MLIR would take a bool ref for packed bits; XLA stores bytes."""

    def __init__(self, memory: Any, dtype: Any, start: Any = None) -> None:
        self._bytes = dtype.itemsize
        self._stored = ir.IntegerType.get_signless(8 * self._bytes)
        self._word = ir.IntegerType.get_signless(max(8 * self._bytes, 32))
        self._base = mgpu.utils.memref_ptr(memory)
        if start is not None:
            self._base = self._at(start.registers.item())

    def _at(self, index: Any) -> Any:
        return mgpu.utils.getelementptr(self._base, [index], self._stored)

    def load(self, index: Any, count: int = 1) -> list[Any]:
        """`count` words in one aligned access."""
        kind, alignment = ir.VectorType.get((count,), self._stored), count * self._bytes
        stored = inline.elements(
            llvm.load(kind, self._at(index), alignment=min(alignment, ACCESS_BYTES))
        )
        return stored if self._bytes >= 4 else [arith.extui(self._word, x) for x in stored]

    def store(self, index: Any, words: Sequence[Any]) -> None:
        stored = words if self._bytes >= 4 else [arith.trunci(self._stored, x) for x in words]
        alignment = min(len(words) * self._bytes, ACCESS_BYTES)
        llvm.store(inline.pack(stored), self._at(index), alignment=alignment)


def _run_starts(size: int, run: int) -> list[Any]:
    """Where each run of the executing thread starts in its vector."""
    first = arith.muli(arith.andi(mgpu.thread_idx(), _int32(LANES - 1)), _int32(run))
    return [arith.addi(first, _int32(step)) for step in range(0, size, LANES * run)]


def load(ref: Ref, start: Array, size: int, run: int) -> Array:
    """`ref[start:start + size]`, where `start` is a multiple of `run`."""
    if mosaic.interpreting():
        return _to_words(ref[pl.ds(start, size)])

    def emit(memory: Any, start: Any) -> list[Any]:
        pointer = _Pointer(memory, ref.dtype, start)
        return [word for at in _run_starts(size, run) for word in pointer.load(at, run)]

    return inline.compute(
        emit, [(ref, READ_ONLY_REF), (start, inline.SCALAR)], size, run, word_type(ref.dtype)
    )


def gather(ref: Ref, start: Array, positions: Array, run: int) -> Array:
    """`ref[start + positions]`."""
    if mosaic.interpreting():
        return _to_words(ref[...])[start + positions]

    def emit(memory: Any, start: Any, positions: Any) -> list[Any]:
        pointer = _Pointer(memory, ref.dtype, start)
        return [word for at in inline.own(positions) for word in pointer.load(at)]

    arguments = [(ref, READ_ONLY_REF), (start, inline.SCALAR), inline.laid_out(positions, run)]
    return inline.compute(emit, arguments, positions.size, run, word_type(ref.dtype))


def store(ref: Ref, start: Array, words: Array, run: int) -> None:
    """Writes `words` from `start` on, which is a multiple of `run`."""
    if mosaic.interpreting():
        ref[pl.ds(start, words.size)] = _from_words(words, ref.dtype)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), inline.SCALAR, mosaic.layout(words.size, run)))
    def emit(_: Any, memory: Any, start: Any, vector: Any) -> None:
        pointer, own = _Pointer(memory, ref.dtype, start), inline.own(vector)
        for i, at in enumerate(_run_starts(words.size, run)):
            pointer.store(at, own[i * run : (i + 1) * run])

    emit(ref, start, words)


def store_prefix(ref: Ref, start: Array, words: Array, run: int, count: Array) -> None:
    """Writes `words[:count]` from any `start` on, and touches nothing beyond."""
    if mosaic.interpreting():
        values, piece = _from_words(words, ref.dtype), min(WARP, ref.size)

        def write(at: Array, length: int) -> None:
            ref[pl.ds(start + at, length)] = lax.dynamic_slice(values, [at], [length])

        mosaic.loop(0, count // piece, lambda i: write(i * piece, piece))
        mosaic.loop(count - count % piece, count, lambda at: write(at, 1))
        return
    kinds = plgpu.RefType(), inline.SCALAR, mosaic.layout(words.size, run), inline.SCALAR

    @plgpu.inline_mgpu(arg_types=kinds)
    def emit(_: Any, memory: Any, start: Any, vector: Any, count: Any) -> None:
        pointer = _Pointer(memory, ref.dtype, start)
        places = itertools.product(_run_starts(words.size, run), range(run))
        for (first, step), word in zip(places, inline.own(vector), strict=True):
            at = arith.addi(first, _int32(step))
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.slt, at, count.registers.item())):
                pointer.store(at, [word])

    emit(ref, start, words, count)


def permute(words: Array, positions: Array, run: int, scratch: Ref) -> Array:
    """The vector that has `words[i]` at `positions[i]`, in runs of 1. `scratch` is like `words`."""
    if mosaic.interpreting():
        return jnp.zeros_like(words).at[positions].set(words)

    def emit(memory: Any, vector: Any, positions: Any) -> list[Any]:
        pointer = _Pointer(memory, words.dtype)
        for at, word in zip(inline.own(positions), inline.own(vector), strict=True):
            pointer.store(at, [word])
        gpu.barrier()
        return [word for at in _run_starts(words.size, 1) for word in pointer.load(at)]

    arguments = [
        (scratch, plgpu.RefType()),
        inline.laid_out(words, run),
        inline.laid_out(positions, run),
    ]
    return inline.compute(emit, arguments, words.size, 1, words.dtype)


def sum_scratch(size: int, run: int) -> Any:
    """The shared memory for one `exclusive_sum`: a total for each warp and each of its runs."""
    return plgpu.SMEM((size // (WARP * run),), jnp.int32)


def _sum_across_warp(value: Any) -> Any:
    """The inclusive prefix sum across a warp, in five doublings."""
    for distance in 1, 2, 4, 8, 16:
        lower, exists = gpu.shuffle(value, _int32(distance), _int32(WARP), gpu.ShuffleMode.UP)
        value = arith.select(exists, arith.addi(value, lower), value)
    return value


def exclusive_sum(values: Array, run: int, scratch: Ref) -> Array:
    """For each element of an int32 vector, the sum of those before it in its warpgroup."""
    if mosaic.interpreting():
        return lax.cumsum(values) - values

    def emit(memory: Any, vector: Any) -> list[Any]:
        totals, own, thread = _Pointer(memory, values.dtype), inline.own(vector), mgpu.thread_idx()
        lane, warp = arith.remui(thread, _int32(WARP)), arith.divui(thread, _int32(WARP))
        within_warp = []
        for i in range(len(own) // run):
            running = list(itertools.accumulate(own[i * run : (i + 1) * run], arith.addi))
            through = _sum_across_warp(running[-1])
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.eq, lane, _int32(WARP - 1))):
                totals.store(arith.addi(warp, _int32(i * WARPS)), [through])
            before = arith.subi(through, running[-1])
            within_warp.append([before, *(arith.addi(before, x) for x in running[:-1])])
        gpu.barrier()
        result, carried = [], _int32(0)
        for i, sums in enumerate(within_warp):
            before = carried
            for other, total in enumerate(totals.load(_int32(i * WARPS), WARPS)):
                carried = arith.addi(carried, total)
                is_earlier = arith.cmpi(arith.CmpIPredicate.ult, _int32(other), warp)
                before = arith.select(is_earlier, carried, before)
            result += [arith.addi(before, x) for x in sums]
        return result

    arguments = [(scratch, plgpu.RefType()), inline.laid_out(values, run)]
    return inline.compute(emit, arguments, values.size, run, values.dtype)
