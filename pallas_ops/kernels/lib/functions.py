"""Functions that Mosaic GPU doesn't lower: NVIDIA's libdevice, and fast approximations."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from . import inline, mosaic, threads

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor fma "
    "lgamma log log1p log2 nextafter pow rint round rsqrt sin sinh sqrt tan tanh"
)
# The C name of each JAX function.
LIBDEVICE = {name: name for name in _SAME_NAME.split()} | {"erf_inv": "erfinv", "rem": "fmod"}


def libdevice(name: str, *vectors: Array, vec_size: int) -> Array:
    """JAX's function `name`, on each element of float32 or float64 vectors."""
    if mosaic.interpreting():
        return getattr(lax if hasattr(lax, name) else jnp, name)(*vectors)
    symbol = f"__nv_{LIBDEVICE[name]}{'f' if vectors[0].dtype == jnp.float32 else ''}"

    def emit(*operands: list[Any]) -> list[Any]:
        scalar = operands[0][0].type
        _declare(symbol, f"{scalar} ({', '.join([str(scalar)] * len(operands))})")
        calls = zip(*operands, strict=True)
        return [llvm.call(scalar, list(arguments), [], [], callee=symbol) for arguments in calls]

    return inline.call(emit, *vectors, vec_size=vec_size, result=vectors[0])


def _declare(symbol: str, signature: str) -> None:
    module = ir.InsertionPoint.current.block.owner.operation
    while module.name != "builtin.module":
        module = module.parent
    if symbol not in ir.SymbolTable(module):
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(symbol, ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{signature}>")))


def widen(values: Array, dtype: Any, vec_size: int) -> Array:
    """`values.astype(dtype)`. A bfloat16 pair takes a shift and a mask, where `cvt` needs more."""
    in_pairs = (values.dtype, dtype, vec_size % 2) == (jnp.bfloat16, jnp.float32, 0)
    if mosaic.interpreting() or not in_pairs:
        return values.astype(dtype)

    def emit(own: list[Any]) -> list[Any]:
        shift, mask, halves = threads.int32(16), threads.int32(-1 << 16), []
        for pair in zip(own[::2], own[1::2], strict=True):
            bits = llvm.bitcast(mask.type, inline.pack(pair))
            halves += [arith.shli(bits, shift), arith.andi(bits, mask)]
        return [arith.bitcast(ir.F32Type.get(), x) for x in halves]

    like = ShapeDtypeStruct(values.shape, dtype)
    return inline.call(emit, values, vec_size=vec_size, result=like)


def _approximate(instruction: str, values: Array, vec_size: int) -> Array:
    text = f"{instruction}.approx.ftz.f32 $0, $1;"
    return inline.call(
        lambda own: [llvm.inline_asm(x.type, [x], text, "=f,f") for x in own],
        values,
        vec_size=vec_size,
        result=values,
    )


def exp(values: Array, scale: float, vec_size: int) -> Array:
    """exp(scale · values). In float32 it is two instructions, and flushes subnormals to zero.

    Mosaic GPU's `approx_math` would do the same, but would also cut `tanh` to 11 bits.
    """
    exponents = values * (scale * math.log2(math.e))
    if mosaic.interpreting() or values.dtype != jnp.float32:
        return lax.exp2(exponents)
    return _approximate("ex2", exponents, vec_size)


def fast_tanh(values: Array, scale: float, vec_size: int) -> Array:
    """tanh(scale · values). In float32 it is five instructions, with an absolute error of 3e-7."""
    if values.dtype != jnp.float32:
        return lax.tanh(values * scale)
    divisor = 1 + exp(values, 2 * scale, vec_size)
    reciprocal = 1 / divisor if mosaic.interpreting() else _approximate("rcp", divisor, vec_size)
    return reciprocal * -2 + 1


def fast_log(values: Array, vec_size: int) -> Array:
    """log(values). In float32 it is two instructions, with an absolute error of 2e-7 near 1."""
    if mosaic.interpreting() or values.dtype != jnp.float32:
        return lax.log(values)
    return _approximate("lg2", values, vec_size) * math.log(2)
