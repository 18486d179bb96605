"""Calls NVIDIA's libdevice, which has the functions that Mosaic GPU doesn't lower."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from . import mosaic
from .access import from_registers

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor "
    "lgamma log log1p nextafter pow round rsqrt sin sinh sqrt tan tanh"
)
# Each C name, and the same function in JAX, for the interpreter.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    "erfinv": lax.erf_inv,
    "fmod": lax.rem,
    "rint": jnp.rint,
}


def call(name: str, *vectors: Array, run: int) -> Array:
    """The C function `name`, on each element of float32 or float64 vectors."""
    if mosaic.interpreting():
        return FUNCTIONS[name](*vectors)
    shape, dtype = vectors[0].shape, vectors[0].dtype
    symbol = f"__nv_{name}{'f' if dtype == jnp.float32 else ''}"
    layout = mosaic.layout(vectors[0].size, run)
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(vectors), return_type=result)
    def emit(context: Any, *arrays: Any) -> Any:
        scalar = arrays[0].mlir_dtype
        if symbol not in ir.SymbolTable(context.module.operation):
            parameters = ", ".join([str(scalar)] * len(arrays))
            signature = ir.Type.parse(f"!llvm.func<{scalar} ({parameters})>")
            with ir.InsertionPoint.at_block_begin(context.module.body):
                llvm.LLVMFuncOp(symbol, ir.TypeAttr.get(signature))

        def on_run(*registers: Any) -> Any:
            lanes = ([vector.extract(x, [], [lane]) for x in registers] for lane in range(run))
            results = [llvm.call(scalar, lane, [], [], callee=symbol) for lane in lanes]
            return vector.from_elements(registers[0].type, results)

        return from_registers(list(map(on_run, *(x.registers for x in arrays))), arrays[0], dtype)

    return emit(*vectors)
