"""Loads and stores that Pallas has no spelling for, emitted as MLIR.

Pallas can't index by a vector, mask a store, or address bool, which it takes for packed bits
where XLA keeps a byte for each element. The interpreter can't run MLIR, but needs none of this.
"""

import contextlib
import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from . import inline, mosaic
from .mosaic import Ref


class Runs(enum.Enum):
    """What is known of the indices in each of a thread's runs."""

    CONSECUTIVE = enum.auto()  # And the first is a multiple of the run's length: one wide load.
    EQUAL = enum.auto()  # One load, repeated.
    SCATTERED = enum.auto()  # A load for each element.


class _Memory:
    """A one-dimensional ref, addressed by unsigned indices."""

    def __init__(self, ref: Any, dtype: np.dtype, run: int) -> None:
        self.base = mgpu.utils.memref_ptr(ref)
        self.element = mgpu.utils.dtype_to_ir_type(jnp.uint8 if dtype == jnp.bool else dtype)
        self.run_type = ir.VectorType.get((run,), self.element)
        self.alignment = min(run * dtype.itemsize, mosaic.ACCESS_BYTES)

    def pointer(self, index: Any) -> Any:
        if index.type.width < 64:
            index = arith.extui(ir.IntegerType.get_signless(64), index)
        return mgpu.utils.getelementptr(self.base, [index], self.element)


def gather(ref: Ref, index: Array, run: int, runs: Runs) -> Array:
    """`ref[index]`, for a vector of unsigned indices that are all in bounds."""
    if mosaic.interpreting():
        return ref[...][index]
    dtype = ref.dtype

    def emit(ref: Any, index: Any) -> list[Any]:
        memory = _Memory(ref, dtype, run)

        def load_run(indices: list[Any]) -> list[Any]:
            if runs is Runs.CONSECUTIVE:
                pointer = memory.pointer(indices[0])
                return inline.elements(
                    llvm.load(memory.run_type, pointer, alignment=memory.alignment)
                )
            if runs is Runs.EQUAL:
                return [llvm.load(memory.element, memory.pointer(indices[0]))] * run
            return [llvm.load(memory.element, memory.pointer(i)) for i in indices]

        own = [x for register in index.registers for x in load_run(inline.elements(register))]
        if dtype == jnp.bool:
            return [arith.cmpi(arith.CmpIPredicate.ne, x, mgpu.c(0, x.type)) for x in own]
        return own

    return inline.compute(
        emit, [(ref, mosaic.READ_ONLY_REF), inline.laid_out(index, run)], index.size, run, dtype
    )


def store_within(ref: Ref, start: Array, index: Array, values: Array, run: int) -> None:
    """Writes `values` from `start` on, leaving out those that would pass the end of `ref`.

    `start` is a multiple of the vector's length, and `index` is `start, start + 1, ...`, unsigned.
    No run may straddle the end.
    """
    [size], dtype, layout = ref.shape, ref.dtype, mosaic.layout(values.size, run)
    overhang = size % values.size
    if mosaic.interpreting():
        if size >= values.size:
            pl.when(start < size - overhang)(lambda: mosaic.store(ref, start, values))
        if overhang:
            pl.when(start == size - overhang)(lambda: mosaic.store(ref, start, values[:overhang]))
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def emit(_: Any, ref: Any, index: Any, values: Any) -> None:
        memory = _Memory(ref, dtype, run)
        for indices, register in zip(index.registers, values.registers, strict=True):
            if dtype == jnp.bool:
                register = arith.extui(memory.run_type, register)
            first = vector.extract(indices, [], [0])
            inside = arith.cmpi(arith.CmpIPredicate.ult, first, mgpu.c(size, first.type))
            with mgpu.when(inside) if overhang else contextlib.nullcontext():
                llvm.store(register, memory.pointer(first), alignment=memory.alignment)

    emit(ref, index, values)
