"""What single CUDA threads do, which Pallas's whole-vector operations can't say.

A vector is dealt to the 128 threads of a warpgroup in runs. A *thread vector* has 128 elements,
one for each thread. Each function here emits MLIR, and has a plain twin for the interpreter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, vector

from . import inline, mosaic
from .mosaic import LANES, Ref

WARP = 32
_PLAIN = {"max": jnp.maximum, "min": jnp.minimum, "sum": jnp.add}


def _instruction(op: str, dtype: DTypeLike) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return {"max": arith.maxsi, "min": arith.minsi, "sum": arith.addi}[op]
    # These pass over NaN. Those in `arith` are expanded to four instructions each.
    return {"max": llvm.intr_maxnum, "min": llvm.intr_minnum, "sum": arith.addf}[op]


def _butterfly(combine: Callable[[Any, Any], Any], value: Any, team: int) -> Any:
    """Combines the values of `team` adjacent threads of a warp. Each of them gets the result."""
    integer = ir.IntegerType.get_signless(mgpu.utils.bitwidth(value.type))
    while team := team // 2:
        other = mgpu.utils.shfl_bfly(arith.bitcast(integer, value), team)
        value = combine(value, arith.bitcast(value.type, other))
    return value


def _tree(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Combines pairwise, for a short chain of dependent instructions and little rounding."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(_tree(combine, items[:half]), _tree(combine, items[half:]))


def fold(op: str, values: Array, run: int, team: int = 1) -> Array:
    """The "max", "min" or "sum" of the elements of each `team` of threads, as a thread vector."""
    if mosaic.interpreting():
        by_team = values.reshape(-1, LANES // team, team * run)
        return getattr(jnp, op)(by_team, axis=(0, 2)).repeat(team)
    combine = _instruction(op, values.dtype)
    return inline.compute(
        lambda x: [_butterfly(combine, _tree(combine, inline.own(x)), team)],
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


def constants(own: Sequence[int], run: int) -> Array:
    """A vector in which every thread holds these int32 values, as the compiler can see."""
    size = LANES * len(own)
    if mosaic.interpreting():
        runs = jnp.stack([jnp.int32(x) for x in own]).reshape(-1, 1, run)
        return jnp.tile(runs, (1, LANES, 1)).reshape(size)

    def emit() -> list[Any]:
        return [mgpu.c(x, ir.IntegerType.get_signless(32)) for x in own]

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
            value = _butterfly(combine, value, WARP)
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
