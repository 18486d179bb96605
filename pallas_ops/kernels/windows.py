"""Loads and stores of vectors that may reach past their row, which Pallas has no masks for.

A window says where each run of a vector lies in a flat ref, and whether it exists. It says so
twice: as MLIR for one thread, and as slices for the interpreter.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf, vector

from . import inline, mosaic, threads
from .mosaic import LANES, Index, Ref

_If: Any = scf.IfOp  # Its stubs describe the generated base class.
# The executing thread's runs in groups: whether a group exists, and where its runs start.
_Groups: TypeAlias = list[tuple[Any, list[Any]]]


def _plus(value: Any, constant: int) -> Any:
    return arith.addi(value, mgpu.c(constant, value.type))


def _times(value: Any, constant: int) -> Any:
    return arith.muli(value, mgpu.c(constant, value.type))


def _wide(value: Any) -> Any:
    return arith.extui(ir.IntegerType.get_signless(64), value)


def _less(value: Any, limit: Any) -> Any:
    limit = mgpu.c(limit, value.type) if isinstance(limit, int) else limit
    return arith.cmpi(arith.CmpIPredicate.slt, value, limit)


def _thread() -> Any:
    thread = mgpu.thread_idx()
    return arith.andi(thread, mgpu.c(LANES - 1, thread.type))


class Tile(NamedTuple):
    """`size` elements from `row * stride + column` on, dealt to a warpgroup in runs of `run`.

    If `runs` is given, only that many leading runs exist. `aligned` promises that the start is a
    multiple of the largest power of two that divides `run`.
    """

    row: Index
    stride: int
    column: Index
    size: int
    run: int
    runs: Index | None = None
    aligned: bool = True

    def start(self, ref: Ref) -> Array:
        return mosaic.offset(self.row, self.stride, self.column, _access_length(ref, self))

    def scalars(self) -> tuple[Any, ...]:
        return self.row, self.column, self.runs

    def emit_groups(self, ref: Ref, row: Any, column: Any, runs: Any) -> _Groups:
        thread = _thread()
        within = arith.addi(column, _times(thread, self.run))
        first = arith.addi(_times(_wide(row), self.stride), _wide(within))
        first = arith.andi(first, mgpu.c(-_access_length(ref, self), first.type))  # As a proof.
        return [
            (_less(_plus(thread, before), runs), [_plus(first, before * self.run)])
            for before in range(0, self.size // self.run, LANES)
        ]

    def read(self, ref: Ref, fill: float) -> Array:
        def move(values: Array, source: Any, offset: Index, _: int) -> Array:
            return lax.dynamic_update_slice(values, ref[source], [offset])

        return self._cover(ref, move, jnp.full(self.size, fill, ref.dtype))

    def write(self, ref: Ref, values: Array) -> None:
        def move(_: None, target: Any, offset: Index, length: int) -> None:
            ref[target] = lax.dynamic_slice(values, [offset], [length])

        self._cover(ref, move, None)

    def _cover(self, ref: Ref, move: Callable[..., Any], carry: Any) -> Any:
        """Folds `move(carry, slice of ref, offset in the vector, length)` over the runs."""
        start, run, runs = self.start(ref), self.run, self.runs

        def leading(length: int, carry: Any) -> Any:
            return move(carry, pl.ds(start, length), 0, length)

        def one_by_one(carry: Any) -> Any:
            def step(i: Array, carry: Any) -> Any:
                return move(carry, pl.ds(start + i * run, run), i * run, run)

            return lax.fori_loop(jnp.int32(0), jnp.int32(runs), step, carry)

        if runs is None or isinstance(runs, int):
            return leading(self.size if runs is None else runs * run, carry)
        if ref.size < self.size:
            return one_by_one(carry)
        whole = functools.partial(leading, self.size)
        return lax.cond(runs * run >= self.size, whole, one_by_one, carry)


class Rows(NamedTuple):
    """A block's share of `[rows, length]`. Each row is dealt to `team` threads in runs of `run`.

    A row's last runs may not exist, nor may the last block's last rows. A row of one element goes
    to every thread of its team. If `repeated`, the ref holds one row that stands for them all.
    """

    block: Array
    rows: int
    length: int
    team: int
    run: int
    repeated: bool = False

    @property
    def teams(self) -> int:
        return LANES // self.team

    @property
    def size(self) -> int:
        return LANES * self.run * pl.cdiv(self.length, self.team * self.run)

    def scalars(self) -> tuple[Any, ...]:
        return (self.block,)

    def columns(self) -> tuple[Array, Array]:
        """Each element's column, as a thread vector plus constants that the compiler can fold."""
        own = [
            start + i
            for start in range(0, self.length, self.team * self.run)
            for i in range(self.run)
        ]
        if mosaic.interpreting():
            first = mosaic.iota(LANES, 1) % self.team * self.run
        else:
            first = inline.compute(lambda: [self._emit_first_column()], [], LANES, 1, jnp.int32)
        return first, threads.constants(own, self.run)

    def _emit_first_column(self) -> Any:
        thread = _thread()
        place_in_team = arith.remui(thread, mgpu.c(self.team, thread.type))
        return _times(place_in_team, self.run if self.length > 1 else 0)

    def emit_groups(self, ref: Ref, block: Any) -> _Groups:
        thread, step = _thread(), self.team * self.run
        team = arith.divui(thread, mgpu.c(self.team, thread.type))
        row, column = arith.addi(_times(block, self.teams), team), self._emit_first_column()
        first = arith.addi(_times(_wide(row), 0 if self.repeated else self.length), _wide(column))
        exists, whole = _less(row, self.rows), self.length // step * step
        groups = [(exists, [_plus(first, i) for i in range(0, whole, step)])] if whole else []
        if whole < self.length:
            in_row = _less(column, self.length - whole)
            groups.append((arith.andi(exists, in_row), [_plus(first, whole)]))
        return groups

    def read(self, ref: Ref, fill: float) -> Array:
        flat = jnp.tile(ref[...], self.teams) if self.repeated else self._as_tile().read(ref, fill)
        if self.length == 1:
            return flat.repeat(self.team)
        padding = (0, 0), (0, self.size // self.teams - self.length)
        matrix = jnp.pad(flat.reshape(self.teams, self.length), padding, constant_values=fill)
        return matrix.reshape(self.teams, -1, self.team * self.run).swapaxes(0, 1).reshape(-1)

    def write(self, ref: Ref, values: Array) -> None:
        by_team = values.reshape(-1, self.teams, self.team * self.run).swapaxes(0, 1)
        self._as_tile().write(ref, by_team.reshape(self.teams, -1)[:, : self.length].reshape(-1))

    def _as_tile(self) -> Tile:
        """The same elements in the order of memory, a row to a run."""
        size = self.teams * self.length
        present: Index = min(self.rows, self.teams)
        if self.rows > self.teams and self.rows % self.teams:
            present = jnp.minimum(self.rows - self.block * self.teams, self.teams)
        return Tile(self.block, size, 0, size, self.length, present)


Window: TypeAlias = Tile | Rows


def _access_length(ref: Ref, window: Window) -> int:
    aligned = isinstance(window, Rows) or window.aligned
    return math.gcd(window.run, mosaic.run_length(ref.dtype)) if aligned else 1


def _scalars(window: Window) -> list[tuple[Array, Any]]:
    return [(jnp.asarray(x, jnp.int32), inline.SCALAR) for x in window.scalars()]


def _emit_accesses(ref: Ref, window: Window, scalars: Any) -> _Groups:
    """The window's groups, with an index for each access."""
    length = _access_length(ref, window)

    def index(start: Any, step: int) -> Any:
        return arith.index_cast(ir.IndexType.get(), _plus(start, step))

    groups = window.emit_groups(ref, *(x.registers.item() for x in scalars))
    steps = range(0, window.run, length)
    return [(exists, [index(x, i) for x in starts for i in steps]) for exists, starts in groups]


def load(ref: Ref, window: Window, fill: float = 0, wanted: Array | None = None) -> Array:
    """Reads a window. Missing runs, and those of a thread whose `wanted` is 0, read as `fill`."""
    size, run, dtype = window.size, window.run, ref.dtype
    if isinstance(window, Tile) and window.runs is None:
        return mosaic.load(ref, window.start(ref), size, run)
    if mosaic.interpreting():
        values, blank = window.read(ref, fill), jnp.asarray(fill, dtype)
        return (
            values
            if wanted is None
            else jnp.where(threads.spread(wanted, size, run), values, blank)
        )
    masks = [] if wanted is None else [inline.laid_out(wanted, 1)]

    def emit(memory: Any, *operands: Any) -> list[Any]:
        element, own = memory.type.element_type, []
        access = ir.VectorType.get((_access_length(ref, window),), element)
        for exists, starts in _emit_accesses(ref, window, operands[len(masks) :]):
            for flag in (inline.own(x)[0] for x in operands[: len(masks)]):
                is_set = arith.cmpi(arith.CmpIPredicate.ne, flag, mgpu.c(0, flag.type))
                exists = arith.andi(exists, is_set)
            branch = _If(exists, [access] * len(starts), has_else=True)
            with ir.InsertionPoint(branch.then_block):
                scf.yield_([vector.load(access, memory, [start]) for start in starts])
            with ir.InsertionPoint(branch.else_block):
                scf.yield_([vector.broadcast(access, mgpu.c(fill, element))] * len(starts))
            own += [x for result in branch.results for x in inline.elements(result)]
        return own

    arguments = [(ref, mosaic.READ_ONLY_REF), *masks, *_scalars(window)]
    return inline.compute(emit, arguments, size, run, dtype)


def store(ref: Ref, window: Window, values: Array) -> None:
    """Writes the runs of a window that exist."""
    if isinstance(window, Tile) and window.runs is None:
        mosaic.store(ref, window.start(ref), values)
        return
    if mosaic.interpreting():
        window.write(ref, values)
        return
    arguments = [(ref, plgpu.RefType()), inline.laid_out(values, window.run), *_scalars(window)]

    @plgpu.inline_mgpu(arg_types=tuple(kind for _, kind in arguments))
    def emit(_: Any, memory: Any, values: Any, *scalars: Any) -> None:
        own, length = iter(inline.own(values)), _access_length(ref, window)
        for exists, starts in _emit_accesses(ref, window, scalars):
            with mgpu.when(exists):
                for start in starts:
                    vector.store(inline.pack([next(own) for _ in range(length)]), memory, [start])

    emit(*(value for value, _ in arguments))
