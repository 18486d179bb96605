"""Puts MLIR in a kernel, written as the scalar code of one CUDA thread."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from . import mosaic

SCALAR = plgpu.Layout.WG_SPLAT(())


def elements(register: Any) -> list[Any]:
    return [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def pack(scalars: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), scalars)


def own(values: Any) -> list[Any]:
    """The elements of a vector that the executing thread holds."""
    return [x for register in values.registers.flat for x in elements(register)]


def compute(
    emit: Callable[..., Sequence[Any]],
    arguments: Sequence[tuple[Any, Any]],
    size: int | None,
    run: int,
    dtype: DTypeLike,
) -> Array:
    """Inlines `emit`, which returns a thread's own elements of a vector, or of a scalar.

    `arguments` pairs each value with its layout. A `size` of None stands for a scalar.
    """
    layout = SCALAR if size is None else mosaic.layout(size, run)
    result = plgpu.ShapeDtypeStruct(() if size is None else (size,), np.dtype(dtype), layout=layout)

    @plgpu.inline_mgpu(arg_types=tuple(kind for _, kind in arguments), return_type=result)
    def inlined(_: Any, *values: Any) -> Any:
        held = emit(*values)
        registers = np.empty(() if size is None else len(held) // run, object)
        for i, index in enumerate(np.ndindex(registers.shape)):
            registers[index] = held[0] if size is None else pack(held[i * run : (i + 1) * run])
        return mgpu.FragmentedArray(
            _registers=registers, _layout=layout.to_mgpu(), _is_signed=mgpu.utils.is_signed(dtype)
        )

    return inlined(*(value for value, _ in arguments))


def laid_out(values: Array, run: int) -> tuple[Array, Any]:
    """A vector as an argument of `compute`."""
    return values, mosaic.layout(values.size, run)
