"""Puts MLIR in a kernel, written as the scalar code of one CUDA thread."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from ...core import jax_private
from .mosaic import LANES, READ_ONLY_REF, Ref


def layout(shape: tuple[int, ...], vec_size: int) -> Any:
    """How a vector is spread over threads. A scalar or a thread vector has only one way."""
    if not shape:
        return plgpu.Layout.WG_SPLAT(())
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1 if shape == (LANES,) else vec_size)


def unpack(register: Any) -> list[Any]:
    return [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def pack(scalars: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), scalars)


def call(
    emit: Callable[..., Any],
    *operands: Array | None,
    vec_size: int = 1,
    result: Any = None,
    reads: Ref = None,
    writes: Ref = None,
) -> Any:
    """Inlines `emit(*operands)`, with the ref that it `reads` or `writes` as a first argument.

    `emit` sees each operand as the list of elements that its thread holds, and returns such a list
    for a value that has the shape and dtype of `result`. An operand of None stays None.
    """
    refs = [x for x in ((reads, READ_ONLY_REF), (writes, plgpu.RefType())) if x[0] is not None]
    vectors = [(x, layout(x.shape, vec_size)) for x in operands if x is not None]
    # Without the cast, a vector that folds to a constant reaches `emit` in another layout.
    arguments = refs + [(plgpu.layout_cast(x, to) if x.ndim else x, to) for x, to in vectors]
    like = None
    if result is not None:
        shape, dtype = result.shape, np.dtype(result.dtype)
        like = plgpu.ShapeDtypeStruct(shape, dtype, layout=layout(shape, vec_size))

    def elements(array: Any) -> list[Any]:
        registers = list(array.registers.flat)
        return [x for register in registers for x in unpack(register)] if array.shape else registers

    @plgpu.inline_mgpu(arg_types=tuple(arg_type for _, arg_type in arguments), return_type=like)
    def inlined(_: Any, *values: Any) -> Any:
        arrays = map(elements, values[len(refs) :])
        own = emit(*values[: len(refs)], *(None if x is None else next(arrays) for x in operands))
        if like is None:
            return None
        fragments = like.layout.to_mgpu()
        registers = np.empty(fragments.registers_shape(like.shape), object)
        step = len(own) // registers.size
        for i in range(registers.size):
            registers.flat[i] = pack(own[i * step : (i + 1) * step]) if like.shape else own[0]
        return jax_private.fragmented_array(registers, fragments, mgpu.utils.is_signed(like.dtype))

    return inlined(*(value for value, _ in arguments))
