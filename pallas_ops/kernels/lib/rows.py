"""The traversal of `[rows, length]` arrays that every row-wise kernel shares.

A kernel's body is written for one `Row`, as passes over its `Tile`s. A long row gets a block, and
a short one a few threads of a warp. Neither touches an element that isn't its own, so rows of any
length work in place with no padding.
"""

import abc
import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...core import device
from ...core.operands import compute_type
from ...core.reducer import Reducer
from ...core.tuning import Tuning
from . import functions, memory, mosaic, threads
from .memory import Window
from .mosaic import LANES, WARP, Index, Ref
from .threads import WARPS

# A thread's setup and merging take some 150 instructions, which this many elements dilute.
ELEMENTS_PER_THREAD = 112
FEW_ROWS = 264  # Two for each multiprocessor of an H100. Below this, latency counts, not work.
# The shared memory that a block can have, less 3 KB for the reductions.
MAX_HELD_BYTES = {80: 160 << 10, 90: 224 << 10, 100: 224 << 10, 103: 224 << 10}
DEFAULT_HELD_BYTES = 96 << 10
REDUCTION_SLOTS = 8

Step: TypeAlias = Callable[["Tile", Any], Any]


class Launch(TypedDict):
    """What `Forms` tells a kernel, for it to pass on to `launch`."""

    interpret: bool
    tuning: Tuning


class _Vectors(Reducer):
    """Operations on vectors that are laid out like `window`."""

    window: Window
    dtype: Any

    def full(self, value: float, dtype: Any = None) -> Array:
        return threads.full(self.window.size, self.window.vec_size, value, dtype or self.dtype)

    def broadcast(self, number: Array) -> Array:
        return threads.broadcast(number, self.window.size, self.window.vec_size)

    def exp(self, values: Array, scale: float = 1.0) -> Array:
        return functions.exp(values, scale, self.window.vec_size)

    def fast_tanh(self, values: Array, scale: float = 1.0) -> Array:
        return functions.fast_tanh(values, scale, self.window.vec_size)

    def fast_log(self, values: Array) -> Array:
        return functions.fast_log(values, self.window.vec_size)


class Tile(_Vectors):
    """Some of a row's elements, as a vector."""

    def __init__(self, row: "Row", window: Window, first: Index = 0, held: Window | None = None):
        self.row, self.window, self.dtype, self._first = row, window, row.dtype, first
        self.held = held  # Its place in shared memory, if it waits there between passes.

    @property
    def columns(self) -> Array:
        return self._first + self.window.each_position()

    def load(self, ref: Ref, fill: float = 0) -> Array:
        """This part of a `[rows, length]` or `[length]` operand, with `fill` past the row's end."""
        window, row = self.window, self.row
        if ref.size == row.rows * row.length:
            return functions.widen(row._load(self, ref, fill), self.dtype, window.vec_size)
        width = math.gcd(row.length, window.vec_size)
        window = window._replace(start=self._first, threads_per_row=None, active=None, width=width)
        return memory.load(ref, window, fill).astype(self.dtype)

    def mask(self, values: Array, fill: float) -> Array:
        """`values`, with `fill` past the row's end."""
        if (window := self.window).limit is None:
            return values
        inside = window.each_position() & -window.vec_size < window.limit  # One test for each vec.
        return jnp.where(inside, values, jnp.asarray(fill, values.dtype))

    def reduce(self, op: str, values: Array) -> Array:
        """The "max", "min" or "sum" of a short row, or of each thread's share of a long one."""
        return threads.reduce(op, values, self.window.vec_size, self.row.threads_per_tile)


class Row(_Vectors, abc.ABC):
    """One row of every operand. It has `length` elements, which are computed in `dtype`.

    Its *numbers*, such as a label or a sum, are thread vectors. `jax.numpy` computes with them as
    with scalars, and `Tile.broadcast` repeats one at each element.
    """

    threads_per_tile = 1

    def __init__(self, like: Array) -> None:
        (self.rows, self.length), self.dtype = like.shape, compute_type(like.dtype)
        self._loaded: dict[int, Any] = {}  # What earlier passes left, by the `id` of the ref.

    def load(self, ref: Ref) -> Array:
        """This row's number in a `[rows]` operand."""
        return memory.load(ref, self.window)

    def reduce(self, op: str, parts: Array) -> Array:
        """The "max", "min" or "sum" of the parts that `fold` merges. A short row has only one."""
        return parts

    def sum(self, compute: Callable[[Tile], Array]) -> Array:
        """A pass that adds up `compute(tile)`."""
        return self._reduce_elements("sum", jnp.add, compute)

    def max(self, compute: Callable[[Tile], Array]) -> Array:
        """A pass that finds the largest of `compute(tile)`, and may overlook a NaN."""
        return self._reduce_elements("max", jnp.maximum, compute)

    def _reduce_elements(self, op: str, combine: Any, compute: Callable[[Tile], Array]) -> Array:
        identity = threads.identity(op, self.dtype)

        def step(tile: Tile, earlier: Array | None) -> Array:
            part = tile.reduce(op, tile.mask(compute(tile), identity))
            return part if earlier is None else combine(earlier, part)

        return self.fold(step, self.full(identity), lambda row, parts: row.reduce(op, parts))

    def _branch(self) -> Any:
        """A copy for conditional code, whose loads the code after it can't count on."""
        row = copy.copy(self)
        row._loaded = dict(self._loaded)
        return row

    @abc.abstractmethod
    def fold(self, step: Step, initial: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """A pass that reduces the row to a pytree of numbers.

        Each thread of a long row folds `step(tile, carry)` from `initial`, and `merge(row, carry)`
        joins them with `row.reduce`. A short row is one tile, and gives `step(tile, None)`.
        """

    @abc.abstractmethod
    def map(self, ref: Ref, compute: Callable[[Tile], Array]) -> None:
        """A pass that rounds `compute(tile)` into a `[rows, length]` result."""

    @abc.abstractmethod
    def store(self, ref: Ref, number: Array) -> None:
        """Writes this row's number to a `[rows]` result."""

    @abc.abstractmethod
    def pick(self, ref: Ref, column: Array) -> Array:
        """The element in `column` of a `[rows, length]` or `[length]` operand; 0 if negative."""

    @abc.abstractmethod
    def when(self, condition: Array, body: Callable[["Row"], Any], zeroed: Ref = None) -> None:
        """Runs `body(row)` if `condition` holds. If not, no element is read and nothing written.

        The exception is `zeroed`, a result that `body` maps into, whose row then gets zeros.
        """

    @abc.abstractmethod
    def _load(self, tile: Tile, ref: Ref, fill: float) -> Array: ...


class ShortRow(Row):
    """A row in the registers of a few adjacent threads. A block has several of them."""

    def __init__(self, like: Array, threads_per_row: int) -> None:
        super().__init__(like)
        self.threads_per_tile, per_block = threads_per_row, LANES // threads_per_row
        block, thread, length = mosaic.block_index(), threads.iota(LANES), self.length
        exists = None
        if rest := self.rows % per_block:
            is_whole = block < self.rows // per_block
            exists = thread < jnp.where(is_whole, LANES, jnp.int32(rest * threads_per_row))
        zeros, start = threads.constants([0], 1), memory.offset(block, per_block)
        self.window = Window(start, LANES, 1, 1, zeros, threads_per_row, exists)
        # An element's column is its thread's first, plus a constant that costs no register.
        vec_size = math.gcd(length, memory.vec_size_of(like.dtype))
        vecs = range(0, length, threads_per_row * vec_size)
        self._first = (thread & (threads_per_row - 1)) * vec_size
        self._steps = threads.constants([x + i for x in vecs for i in range(vec_size)], vec_size)
        columns = threads.broadcast(self._first, self._steps.size, vec_size) + self._steps
        start = memory.offset(block, per_block * length)
        window = Window(start, columns.size, vec_size, length, columns, threads_per_row, exists)
        self._tile, self._zeroed = Tile(self, window), dict[int, Array | None]()

    def is_column(self, column: Array) -> Array:
        """`tile.columns == tile.broadcast(column)`, as comparisons with constants."""
        return self._steps == self._tile.broadcast(column - self._first)

    def fold(self, step: Step, initial: Any, merge: Callable[[Any, Any], Any]) -> Any:
        return step(self._tile, None)

    def map(self, ref: Ref, compute: Callable[[Tile], Array]) -> None:
        window, values = self._tile.window, compute(self._tile).astype(ref.dtype)
        # A second, conditional store of zeros would take more registers.
        if window.active is not None and id(ref) in self._zeroed:
            values = threads.zero_unless(window.active, values, window.vec_size)
            window = window._replace(active=self._zeroed[id(ref)])
        memory.store(ref, window, values)

    def store(self, ref: Ref, number: Array) -> None:
        window = self.window._replace(active=self._tile.window.active)
        memory.store(ref, window, number.astype(ref.dtype))

    def pick(self, ref: Ref, column: Array) -> Array:
        values = self._tile.load(ref)
        own = threads.select(self.is_column(column), values, self._tile.window.vec_size)
        return threads.reduce("sum", own, threads=self.threads_per_tile)

    def when(self, condition: Array, body: Callable[[Row], Any], zeroed: Ref = None) -> None:
        row, window = self._branch(), self._tile.window
        row._zeroed = {id(zeroed): window.active} | self._zeroed
        active = condition if window.active is None else condition & window.active
        row._tile = Tile(row, window._replace(active=active))
        body(row)

    def _load(self, tile: Tile, ref: Ref, fill: float) -> Array:
        if id(ref) not in self._loaded:
            self._loaded[id(ref)] = memory.load(ref, tile.window, fill), fill
        values, first_fill = self._loaded[id(ref)]
        return values if fill == first_fill else tile.mask(values, fill)


class _Plan(NamedTuple):
    """How a block covers a long row.

    The *interior* starts at the row's first 16-byte boundary and has a fixed length, in tiles that
    the warpgroups take in turn. The few elements before and after it are the *edges*.
    """

    vec_size: int
    tile_size: int
    warpgroups: int
    interior: int
    held: int  # How much of the interior waits in shared memory: all of it, or whole tiles.

    @classmethod
    def choose(cls, like: Array, held: Sequence[Array], most: int, tuning: Tuning) -> "_Plan":
        (rows, length), vec_size = like.shape, memory.vec_size_of(like.dtype)
        size = LANES * vec_size * tuning.row_loads_per_thread
        share = size if rows < FEW_ROWS else LANES * ELEMENTS_PER_THREAD
        warpgroups = tuning.row_warpgroups or min(max(length // share, 1), most)
        longest_head = vec_size - math.gcd(length, vec_size)
        interior = (length - longest_head) // vec_size * vec_size
        room = MAX_HELD_BYTES.get(device.architecture(), DEFAULT_HELD_BYTES)
        room = room if tuning.row_held_bytes is None else min(room, tuning.row_held_bytes)
        fits = room // sum(x.dtype.itemsize for x in held) if held else 0
        fits = interior if interior <= fits else fits // size * size
        return cls(vec_size, size, warpgroups, interior, fits)


class LongRow(Row):
    """A row that has a block to itself."""

    def __init__(self, like: Array, plan: _Plan, held: Sequence[Ref], scratch: Sequence[Ref]):
        super().__init__(like)
        self.window = Window(mosaic.block_index(), LANES, 1, 1, threads.constants([0], 1))
        self._plan, self._index, self._passes = plan, self.window.start, 0
        self._warpgroup = mosaic.warpgroup_index() if plan.warpgroups > 1 else 0
        self._copies = dict(zip(map(id, held), scratch, strict=False))
        self._floats, self._integers, *self._barrier = scratch[len(held) :]
        self._reductions, self._picked = itertools.count(), False

    def fold(self, step: Step, initial: Any, merge: Callable[[Any, Any], Any]) -> Any:
        return merge(self, self._visit(step, initial))

    def reduce(self, op: str, parts: Array) -> Array:
        """The "max", "min" or "sum" over the block. `jnp.sum` would race between warpgroups."""
        scratch = self._integers if parts.dtype == jnp.int32 else self._floats
        warps, thread = self._plan.warpgroups * WARPS, threads.iota(LANES)
        if (turn := next(self._reductions)) >= REDUCTION_SLOTS:  # Its slot may still be read.
            self._synchronise()
        slot, group = turn % REDUCTION_SLOTS * warps, pl.next_power_of_2(warps)
        own = Window(
            slot + self._warpgroup * WARPS, LANES, 1, WARPS, lax.div(thread, jnp.int32(WARP))
        )
        memory.store(scratch, own, threads.reduce(op, parts, threads=WARP))
        self._synchronise()
        everyone = Window(slot, LANES, 1, warps, thread & (group - 1))
        parts = memory.load(scratch, everyone, threads.identity(op, parts.dtype))
        return threads.reduce(op, parts, threads=group)

    def map(self, ref: Ref, compute: Callable[[Tile], Array]) -> None:
        if self._picked:  # In place, this could overwrite the element before all have read it.
            self._synchronise()
        self._visit(lambda tile, _: memory.store(ref, tile.window, compute(tile).astype(ref.dtype)))

    def patch(self, ref: Ref, column: Array, number: Array) -> None:
        """Replaces an element after `map`, which then needs no test. Skips a negative `column`."""
        self._synchronise()
        self.when(column >= 0, lambda _: self._store(ref, self._element(ref, column), number))

    def store(self, ref: Ref, number: Array) -> None:
        self._store(ref, self.window, number)

    def _store(self, ref: Ref, window: Window, number: Array) -> None:
        self._in_warpgroup(0, lambda _: memory.store(ref, window, number.astype(ref.dtype)))

    def pick(self, ref: Ref, column: Array) -> Array:
        self._picked = True
        value = memory.load(ref, self._element(ref, jnp.maximum(column, 0))).astype(self.dtype)
        return jnp.where(column >= 0, value, self.full(0))

    def when(self, condition: Array, body: Callable[[Row], Any], zeroed: Ref = None) -> None:
        row = self._branch()

        def then() -> None:
            body(row)

        def otherwise() -> None:
            if zeroed is not None:
                self._branch().map(zeroed, lambda tile: tile.full(0))

        lax.cond(threads.to_scalar(condition), then, otherwise)
        self._picked |= row._picked

    def _element(self, ref: Ref, column: Array) -> Window:
        stride = 0 if ref.size == self.length else self.length
        start = memory.offset(self._index, stride, threads.to_scalar(column))
        return self.window._replace(start=start)

    def _load(self, tile: Tile, ref: Ref, fill: float) -> Array:
        if tile.held is None or id(ref) not in self._copies:
            return memory.load(ref, tile.window, fill)
        if self._loaded.setdefault(id(ref), self._passes) < self._passes:
            return memory.load(self._copies[id(ref)], tile.held, fill)
        values = memory.load(ref, tile.window, fill)
        memory.store(self._copies[id(ref)], tile.held, values)
        return values

    def _synchronise(self) -> None:
        threads.barrier(*self._barrier)
        self._picked = False

    def _in_warpgroup(self, owner: int, work: Callable[[Any], Any], carry: Any = None) -> Any:
        if (warpgroups := self._plan.warpgroups) == 1:
            return work(carry)
        return lax.cond(self._warpgroup == owner % warpgroups, work, lambda carry: carry, carry)

    def _visit(self, step: Step, carry: Any = None) -> Any:
        """Folds `step` over this warpgroup's tiles.

        A thread has the same elements in every pass, so a held tile needs no barrier. Passes
        alternate in direction, since what was read last is likeliest to be in the L2 cache.
        """
        vec_size, size, warpgroups, interior, held = self._plan
        skew, (tiles, rest) = self.length % vec_size, divmod(interior, size)
        head = -(self._index * skew) & (vec_size - 1) if skew else 0
        backwards, self._passes = self._passes % 2, self._passes + 1

        def visit(carry: Any, column: Index, *shape: Any, is_held: bool = False) -> Any:
            window = Window(memory.offset(self._index, self.length, column), *shape)
            place = window._replace(start=column - head) if is_held else None
            return step(Tile(self, window, column, place), carry)

        def whole_tiles(carry: Any, start: int, stop: int, is_held: bool) -> Any:
            first = start + self._warpgroup
            if start % warpgroups:  # Tile t belongs to warpgroup t % warpgroups.
                first = start + lax.rem(
                    self._warpgroup + -start % warpgroups, jnp.int32(warpgroups)
                )
            turns = jnp.int32(jnp.uint32(stop + warpgroups - 1 - first) // warpgroups)

            def turn(i: Array, carry: Any) -> Any:
                number = first + (turns - 1 - i if backwards else i) * warpgroups
                return visit(carry, head + number * size, size, vec_size, is_held=is_held)

            return lax.fori_loop(jnp.int32(0), turns, turn, carry)

        def last_tile(carry: Any) -> Any:
            padded = pl.cdiv(rest, LANES * vec_size) * LANES * vec_size
            shape = padded, vec_size, None if padded == rest else rest
            return visit(carry, head + tiles * size, *shape, is_held=held == interior)

        def edges(carry: Any) -> Any:
            carry, end = visit(carry, 0, LANES, 1, head), head + interior
            return visit(carry, end, LANES, 1, self.length - end)

        segments = [(0, held // size, True), (held // size, tiles, False)]
        for start, stop, is_held in segments[:: -1 if backwards else 1]:
            carry = whole_tiles(carry, start, stop, is_held) if start < stop else carry
        carry = self._in_warpgroup(tiles, last_tile, carry) if rest else carry
        return self._in_warpgroup(tiles + 1, edges, carry) if skew else carry


def launch(
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Any,
    *,
    interpret: bool,
    tuning: Tuning,
    hold: int = 0,
    in_place: bool = False,
    elements_per_thread: int = 32,
    max_warpgroups: int = 4,
) -> Any:
    """Runs `body(row, *inputs, outputs)` on every `Row`, with a ref in place of each array.

    Args:
        inputs: Pytrees. The first array is `[rows, length]`, and each other is that too, or
            `[length]` for all rows alike, or `[rows]`. None is empty.
        outputs: A pytree with the shapes and dtypes of the results, which are returned like it.
        hold: How many leading arrays are read in several passes. What fits of them stays on chip.
        in_place: Whether the last result overwrites the first input, in the body's last pass.
        elements_per_thread: The most of a short row that a thread has registers for, in float32.
        max_warpgroups: Four leave a thread 128 registers, and three 168.
    """
    arrays, structure = jax.tree.flatten((*inputs, outputs))
    shapes, like = jax.tree.leaves(outputs), arrays[0]
    (rows, length), wide = like.shape, compute_type(like.dtype)
    if odd := {x.shape for x in arrays} - {(rows, length), (length,), (rows,)}:
        raise ValueError(f"{body.__name__}: shape {odd.pop()} doesn't go with {like.shape}.")
    threads_per_row = pl.next_power_of_2(pl.cdiv(length * wide.itemsize, elements_per_thread * 4))
    plan, scratch = None, list[Any]()
    if threads_per_row > WARP:
        # With several warpgroups, JAX 0.10's interpreter is slow, and hangs on few cores.
        plan = _Plan.choose(like, arrays[:hold], 1 if interpret else max_warpgroups, tuning)
        hold, slots = hold if plan.held else 0, REDUCTION_SLOTS * plan.warpgroups * WARPS
        scratch += [plgpu.SMEM((plan.held,), x.dtype) for x in arrays[:hold]]
        scratch += [plgpu.SMEM((slots,), wide), plgpu.SMEM((slots,), jnp.int32)]
        if interpret and plan.warpgroups > 1:
            scratch.append(plgpu.Barrier(num_arrivals=plan.warpgroups))

    def kernel(*refs: Ref) -> None:
        refs, shared = refs[: len(arrays)], refs[len(arrays) :]
        row = LongRow(like, plan, refs[:hold], shared) if plan else ShortRow(like, threads_per_row)
        body(row, *jax.tree.unflatten(structure, refs))

    kernel.__name__ = body.__name__
    results = mosaic.launch(
        kernel,
        [x.reshape(-1) for x in jax.tree.leaves(inputs)],
        outputs=[jax.ShapeDtypeStruct((x.size,), x.dtype) for x in shapes],
        aliases={0: len(shapes) - 1} if in_place else {},
        blocks=rows if plan else pl.cdiv(rows * threads_per_row, LANES),
        warpgroups=plan.warpgroups if plan else 1,
        scratch=scratch,
        interpret=interpret,
        unsafe_no_auto_barriers=True,  # `LongRow` places its own.
        reduction_scratch_bytes=0,
    )
    shaped = [x.reshape(shape.shape) for x, shape in zip(results, shapes, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(outputs), shaped)
