"""Every load and store of a vector, in global or shared memory.

Pallas can't mask an access or index by a vector, makes an access narrow unless it can prove its
alignment, and takes bool for packed bits where XLA keeps bytes. So these are emitted as MLIR. For
the interpreter they are slices that touch the same elements.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from . import inline, mosaic, threads
from .mosaic import LANES, WARP, Index, Ref

ACCESS_BYTES = 16  # The widest load or store of one thread.
_If: Any = scf.IfOp  # Its stubs describe the generated base class.


def vec_size_of(dtype: DTypeLike) -> int:
    """How many elements a thread moves in its widest access."""
    return ACCESS_BYTES // jnp.dtype(dtype).itemsize


def word_type(dtype: DTypeLike) -> Any:
    """The integer type that carries the bits of `dtype` in registers."""
    return jnp.int64 if jnp.dtype(dtype).itemsize == 8 else jnp.int32


def offset(index: Index, stride: int, plus: Index = 0) -> Array:
    """`index * stride + plus` in 64 bits, whatever `jax_enable_x64` is."""
    if mosaic.interpreting():
        return jnp.asarray(index * stride + plus)
    with jax.enable_x64(True):
        return jnp.int64(index) * stride + jnp.int64(plus)


class Window(NamedTuple):
    """Where a vector of `size` lies in a flat ref: element `i` is at `start + positions[i]`.

    Attributes:
        start: A scalar. Form it with `offset`, unless it is sure to be small.
        limit: Positions from this one up are masked. By default none is.
        positions: Not negative, and by default 0, 1, 2, ...
        threads_per_row: If given, the window is a matrix of rows of `limit`, a Python integer, and
            each group of this many threads has the next row.
        active: A thread vector, false for threads that are masked altogether. It needs `positions`.
        width: How many elements one access moves; by default a vec. They must be adjacent, start
            at a multiple of `width`, and be masked alike.
    """

    start: Index
    size: int
    vec_size: int
    limit: Index | None = None
    positions: Array | None = None
    threads_per_row: int | None = None
    active: Array | None = None
    width: int | None = None

    def each_position(self) -> Array:
        return threads.iota(self.size, self.vec_size) if self.positions is None else self.positions

    def row_starts(self) -> Array | None:
        if self.threads_per_row is None or self.limit is None:
            return None
        return lax.div(threads.iota(LANES), jnp.int32(self.threads_per_row)) * self.limit


def load(ref: Ref, window: Window, fill: float = 0, *, as_words: bool = False) -> Array:
    """Reads a window, with `fill` where it is masked. `as_words` gives bits, in `word_type`."""
    dtype = word_type(ref.dtype) if as_words else ref.dtype
    if mosaic.interpreting():
        if window.limit is None and window.positions is not None:
            words = _to_words(ref[...])[window.start + window.positions]
        else:
            blank = _to_words(jnp.full(1, fill, dtype))
            words = jnp.concatenate([_read(ref, window), blank])[_places(window)]
        return words if as_words else _from_words(words, dtype)

    def emit(memory: Any, *operands: Any) -> list[Any]:
        kind, alignment, active, accesses = _accesses(memory, ref.dtype, dtype, window, *operands)
        blank = inline.pack([mgpu.c(fill, kind.element_type)] * kind.shape[0])

        def read(inside: Any, pointer: Any) -> Any:
            return _if(inside, lambda: [llvm.load(kind, pointer, alignment=alignment)], [blank])[0]

        loaded = _if(active, lambda: [read(*x) for x in accesses], [blank] * len(accesses))
        own = [x for register in loaded for x in inline.unpack(register)]
        if dtype == jnp.bool:
            return [arith.cmpi(arith.CmpIPredicate.ne, x, mgpu.c(0, x.type)) for x in own]
        return [_resize(x, dtype) for x in own] if as_words else own

    like = jax.ShapeDtypeStruct((window.size,), dtype)
    return inline.call(emit, *_operands(window), vec_size=window.vec_size, result=like, reads=ref)


def store(ref: Ref, window: Window, values: Array) -> None:
    """Writes values of the ref's dtype, or its words. The window may span at most its `size`."""
    if mosaic.interpreting():
        words = _to_words(values)
        if window.positions is not None:
            words = _read(ref, window).at[_places(window)].set(words, mode="drop")

        def write(_: None, piece: Any, at: Index, length: int) -> None:
            ref[piece] = _from_words(lax.dynamic_slice(words, [at], [length]), ref.dtype)

        return _in_pieces(ref, window, write, None)

    def emit(memory: Any, own: list[Any], *operands: Any) -> None:
        dtype = values.dtype
        kind, alignment, active, accesses = _accesses(memory, ref.dtype, dtype, window, *operands)
        if dtype != ref.dtype or dtype == jnp.bool:
            own = [_resize(x, ref.dtype) for x in own]

        def write(i: int, inside: Any, pointer: Any) -> Any:
            register = inline.pack(own[i * kind.shape[0] : (i + 1) * kind.shape[0]])
            return _if(inside, lambda: llvm.store(register, pointer, alignment=alignment), [])

        _if(active, lambda: [write(i, *x) for i, x in enumerate(accesses)], [])

    return inline.call(emit, values, *_operands(window), vec_size=window.vec_size, writes=ref)


def _operands(window: Window) -> list[Array | None]:
    start = window.start if isinstance(window.start, Array) else offset(window.start, 1)
    limit = None if window.limit is None else jnp.int32(window.limit)
    if (positions := window.positions) is None:
        positions = threads.iota(LANES) * window.vec_size  # Each thread's first.
    return [start, limit, positions, window.row_starts(), window.active]


def _resize(integer: Any, dtype: DTypeLike) -> Any:
    """An unsigned MLIR integer, in as many bytes as `dtype` has."""
    kind = ir.IntegerType.get_signless(8 * jnp.dtype(dtype).itemsize)
    if kind.width == integer.type.width:
        return integer
    return (arith.extui if kind.width > integer.type.width else arith.trunci)(kind, integer)


def _accesses(memory: Any, stored: Any, dtype: Any, window: Window, *operands: Any) -> Any:
    """The type and alignment of an access, whether this thread makes any, and each of them.

    An access is its condition and its pointer. A condition of None always holds.
    """
    [start], limit, positions, row_start, active = operands
    element = mgpu.utils.dtype_to_ir_type(stored)
    if stored != dtype or stored == jnp.bool:
        element = ir.IntegerType.get_signless(8 * stored.itemsize)

    def advance(pointer: Any, distance: Any) -> Any:
        return mgpu.utils.getelementptr(pointer, [_resize(distance, jnp.int64)], element)

    if row_start:
        start = arith.addi(*(_resize(x, jnp.int64) for x in (start, *row_start)))
    base = advance(mgpu.utils.memref_ptr(memory), start)
    width, vec_size = window.width or window.vec_size, window.vec_size
    if window.positions is None:  # Of the ways to form these pointers, this takes fewest registers.
        steps = [i for i in range(0, window.size, width) if i % (LANES * vec_size) < vec_size]
        [first], constants = positions, map(threads.int32, steps)
        places = [(arith.addi(first, i), advance(advance(base, i), first)) for i in constants]
    else:
        places = [(i, advance(base, i)) for i in positions[::width]]
    accesses = [(limit and arith.cmpi(arith.CmpIPredicate.slt, i, *limit), at) for i, at in places]
    alignment = min(width * stored.itemsize, ACCESS_BYTES)
    return ir.VectorType.get((width,), element), alignment, active and active[0], accesses


def _if(condition: Any, then: Callable[[], Any], otherwise: list[Any]) -> list[Any]:
    """Emits `then()` under `condition`. It has as many results as `otherwise`."""
    if condition is None:
        return then()
    branch = _If(condition, [x.type for x in otherwise], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        results = then()
        scf.yield_(results if otherwise else [])
    with ir.InsertionPoint(branch.else_block):
        scf.yield_(otherwise)
    return list(branch.results)


# The rest is for the interpreter, whose refs take only slices of a static length. It moves words,
# since XLA would change the bits of a bfloat16 NaN.


def _unsigned(dtype: Any) -> Any:
    return bool if dtype == jnp.bool else jnp.dtype(f"uint{8 * dtype.itemsize}")


def _to_words(values: Array) -> Array:
    return values.view(_unsigned(values.dtype)).astype(word_type(values.dtype))


def _from_words(words: Array, dtype: Any) -> Array:
    return words.astype(_unsigned(dtype)).view(dtype)


def _places(window: Window) -> Array:
    """Each element's distance from the start, or `size` if it is masked."""
    spread = functools.partial(threads.broadcast, size=window.size, vec_size=window.vec_size)
    places = window.each_position()
    inside = places < (window.size if window.limit is None else window.limit)
    inside &= True if window.active is None else spread(window.active)
    places += 0 if (starts := window.row_starts()) is None else spread(starts)
    return jnp.where(inside, places, window.size)


def _read(ref: Ref, window: Window) -> Array:
    def read(values: Array, piece: Any, at: Index, _: int) -> Array:
        return lax.dynamic_update_slice(values, _to_words(ref[piece]), [at])

    return _in_pieces(ref, window, read, jnp.zeros(window.size, word_type(ref.dtype)))


def _in_pieces(ref: Ref, window: Window, move: Callable[..., Any], carry: Any) -> Any:
    """Folds `move(carry, slice of the ref, its distance from the start, length)` over a window."""

    def piece(length: int, carry: Any, at: Index = 0) -> Any:
        return move(carry, pl.ds(window.start + at, length), at, length)

    span = window.size if window.limit is None else window.limit
    if not isinstance(span, int):
        length, zero = min(WARP, ref.size), jnp.int32(0)
        carry = lax.fori_loop(
            zero, span // length, lambda i, x: piece(length, x, i * length), carry
        )
        return lax.fori_loop(span // length * length, span, lambda i, x: piece(1, x, i), carry)
    if window.threads_per_row:  # The last block has fewer rows.
        span = min(span * LANES // window.threads_per_row, ref.size)
        if rest := ref.size % span:
            whole, last = functools.partial(piece, span), functools.partial(piece, rest)
            return lax.cond(window.start + span <= ref.size, whole, last, carry)
    return piece(span, carry)
