"""What single CUDA threads do, which Pallas's whole-vector operations can't say.

A vector is dealt to the 128 threads of a warpgroup in *vecs* of `vec_size` adjacent elements. A
*thread vector* has 128 elements, one for each thread. The interpreter can't run MLIR, so each
function here has a plain branch for it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, vector

from . import inline, mosaic
from .mosaic import LANES, WARP, Ref

WARPS = LANES // WARP


def int32(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def iota(size: int, vec_size: int = 1) -> Array:
    """0, 1, ..., size - 1 as int32."""
    if mosaic.interpreting():
        return lax.broadcasted_iota(jnp.int32, (size,), 0)
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=inline.layout((size,), vec_size))


def full(size: int, vec_size: int, value: Array | float, dtype: DTypeLike) -> Array:
    """A vector that holds `value` throughout."""
    values, layout = jnp.full((size,), value, dtype), inline.layout((size,), vec_size)
    return values if mosaic.interpreting() else plgpu.layout_cast(values, layout)


def constants(own: Sequence[int], vec_size: int) -> Array:
    """A vector in which every thread holds these int32 values, which the compiler can fold."""
    if mosaic.interpreting():
        vecs = jnp.stack([jnp.int32(x) for x in own]).reshape(-1, 1, vec_size)
        return jnp.tile(vecs, (1, LANES, 1)).reshape(-1)
    like = ShapeDtypeStruct((LANES * len(own),), jnp.int32)
    return inline.call(lambda: list(map(int32, own)), vec_size=vec_size, result=like)


def broadcast(values: Array, size: int, vec_size: int) -> Array:
    """A vector of `size` in which each thread repeats its element of a thread vector."""
    if mosaic.interpreting():
        return jnp.tile(values.repeat(vec_size), size // (LANES * vec_size))
    like = ShapeDtypeStruct((size,), values.dtype)
    return inline.call(lambda own: own * (size // LANES), values, vec_size=vec_size, result=like)


def to_scalar(values: Array) -> Array:
    """The one value of a thread vector that is the same in every thread."""
    if mosaic.interpreting():
        return values[0]
    return inline.call(lambda own: own, values, result=ShapeDtypeStruct((), values.dtype))


def _tree(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Combines pairwise, for a short chain of dependent instructions and little rounding."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(_tree(combine, items[:half]), _tree(combine, items[half:]))


def identity(op: str, dtype: DTypeLike) -> float:
    """The value that `reduce` can be padded with."""
    bound = jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else math.inf
    return {"max": -bound, "min": bound, "sum": 0}[op]


def reduce(op: str, values: Array, vec_size: int = 1, threads: int = 1) -> Array:
    """The "max", "min" or "sum" over each group of adjacent `threads`, as a thread vector.

    A group is a power of two, and at most a warp. On a GPU, "max" and "min" pass over NaN.
    """
    if mosaic.interpreting():
        groups = values.reshape(-1, LANES // threads, threads * vec_size)
        return getattr(jnp, op)(groups, axis=(0, 2)).repeat(threads).astype(values.dtype)
    combine: Any = {"max": llvm.intr_maxnum, "min": llvm.intr_minnum, "sum": arith.addf}[op]
    if jnp.issubdtype(values.dtype, jnp.integer):
        combine = {"max": arith.maxsi, "min": arith.minsi, "sum": arith.addi}[op]

    def emit(own: list[Any]) -> list[Any]:
        value, distance = _tree(combine, own), threads
        bits = ir.IntegerType.get_signless(8 * values.dtype.itemsize)
        while distance := distance // 2:
            other = mgpu.utils.shfl_bfly(arith.bitcast(bits, value), distance)
            value = combine(value, arith.bitcast(value.type, other))
        return [value]

    like = ShapeDtypeStruct((LANES,), values.dtype)
    return inline.call(emit, values, vec_size=vec_size, result=like)


def select(mask: Array, values: Array, vec_size: int) -> Array:
    """Each thread's element where `mask` is true, or 0, as a thread vector. It has at most one."""
    if mosaic.interpreting():
        return reduce("sum", jnp.where(mask, values, 0), vec_size)

    def emit(flags: list[Any], own: list[Any]) -> list[Any]:
        value = mgpu.c(0, own[0].type)
        for flag, x in zip(flags, own, strict=True):
            value = arith.select(flag, x, value)
        return [value]

    like = ShapeDtypeStruct((LANES,), values.dtype)
    return inline.call(emit, mask, values, vec_size=vec_size, result=like)


def zero_unless(keep: Array, values: Array, vec_size: int) -> Array:
    """`values`, or zeros in each thread whose element of the thread vector `keep` is false."""
    if mosaic.interpreting():
        return jnp.where(broadcast(keep, values.size, vec_size), values, jnp.zeros_like(values))
    step = math.gcd(vec_size, max(4 // values.dtype.itemsize, 1))  # What one register holds.

    def emit(flag: list[Any], own: list[Any]) -> list[Any]:
        word, result = ir.IntegerType.get_signless(8 * values.dtype.itemsize * step), []
        for i in range(0, len(own), step):
            packed = inline.pack(own[i : i + step])
            bits = arith.select(flag[0], llvm.bitcast(word, packed), mgpu.c(0, word))
            result += inline.unpack(llvm.bitcast(packed.type, bits))
        return result

    return inline.call(emit, keep, values, vec_size=vec_size, result=values)


def barrier(*interpreted: Ref) -> None:
    """Waits for the whole block, and orders its memory accesses.

    The interpreter needs a `plgpu.Barrier` for that, if there are several warpgroups.
    """
    if not mosaic.interpreting():
        inline.call(gpu.barrier)
    for ref in interpreted:
        plgpu.barrier_arrive(ref)
        plgpu.barrier_wait(ref)


def exclusive_sum(values: Array, vec_size: int, scratch: Ref) -> Array:
    """For each element of an int32 vector, the sum of those before it in a block of one warpgroup.

    `scratch` holds an int32 for every 32 vecs.
    """
    if mosaic.interpreting():
        return lax.cumsum(values) - values

    def scan_warp(value: Any) -> Any:
        for distance in 1, 2, 4, 8, 16:
            lower, exists = gpu.shuffle(value, int32(distance), int32(WARP), gpu.ShuffleMode.UP)
            value = arith.select(exists, arith.addi(value, lower), value)
        return value

    def emit(totals: Any, own: list[Any]) -> list[Any]:
        thread, index = mgpu.thread_idx(), ir.IndexType.get()
        lane, warp = arith.remui(thread, int32(WARP)), arith.divui(thread, int32(WARP))
        within_warp = []
        for i in range(len(own) // vec_size):
            running = list(itertools.accumulate(own[i * vec_size : (i + 1) * vec_size], arith.addi))
            inclusive = scan_warp(running[-1])
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.eq, lane, int32(WARP - 1))):
                slot = arith.index_cast(index, arith.addi(warp, int32(i * WARPS)))
                memref.store(inclusive, totals, [slot])
            before = arith.subi(inclusive, running[-1])
            within_warp.append([before, *(arith.addi(before, x) for x in running[:-1])])
        gpu.barrier()
        result, carried = [], int32(0)
        for i, sums in enumerate(within_warp):
            before, kind = carried, ir.VectorType.get((WARPS,), carried.type)
            warp_totals = inline.unpack(vector.load(kind, totals, [mgpu.c(i * WARPS, index)]))
            for other, total in enumerate(warp_totals):
                carried = arith.addi(carried, total)
                is_earlier = arith.cmpi(arith.CmpIPredicate.ult, int32(other), warp)
                before = arith.select(is_earlier, carried, before)
            result += [arith.addi(before, x) for x in sums]
        return result

    return inline.call(emit, values, vec_size=vec_size, result=values, writes=scratch)
