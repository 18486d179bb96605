"""Calls NVIDIA's libdevice, which has the functions that Mosaic GPU doesn't lower."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from . import inline, mosaic

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor fma "
    "lgamma log log1p log2 nextafter pow rint round rsqrt sin sinh sqrt tan tanh"
)
# The C name of each JAX function.
NAMES = {name: name for name in _SAME_NAME.split()} | {"erf_inv": "erfinv", "rem": "fmod"}


def call(name: str, *vectors: Array, run: int) -> Array:
    """JAX's function `name`, on each element of float32 or float64 vectors."""
    if mosaic.interpreting():
        return getattr(lax if hasattr(lax, name) else jnp, name)(*vectors)
    size, dtype = vectors[0].size, vectors[0].dtype
    symbol = f"__nv_{NAMES[name]}{'f' if dtype == jnp.float32 else ''}"

    def emit(*arrays: Any) -> list[Any]:
        scalar = arrays[0].mlir_dtype
        _declare(symbol, f"{scalar} ({', '.join([str(scalar)] * len(arrays))})")
        lanes = zip(*map(inline.own, arrays), strict=True)
        return [llvm.call(scalar, list(arguments), [], [], callee=symbol) for arguments in lanes]

    return inline.compute(emit, [inline.laid_out(x, run) for x in vectors], size, run, dtype)


def _declare(symbol: str, signature: str) -> None:
    module = ir.InsertionPoint.current.block.owner.operation
    while module.name != "builtin.module":
        module = module.parent
    if symbol not in ir.SymbolTable(module):
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(symbol, ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{signature}>")))
