"""What a graph may make Python do, so that a small file can't take all memory or time.

Arrays on the device aren't limited: their size is the model's own business.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from .values import NodeError, Value, is_string

MAX_UNROLLED_STEPS = MAX_SEQUENCE_LENGTH = 10_000
# In all, over nested loops and branches.
MAX_SUBGRAPH_RUNS = 20_000
MAX_TRACED_NODES = 100_000
# Outside `jit` each new shape compiles a program, which JAX keeps: about a megabyte.
MAX_COMPILING_RUNS = 512
# A model may make this much text, plus a multiple of its inputs' size.
MAX_STRING_BYTES, STRING_GROWTH = 2**28, 1000
# A table that an op computes from its settings: this many numbers, or a multiple of those stored.
MAX_TABLE_SIZE, TABLE_GROWTH = 2**24, 4096
MAX_STATIC_SIZE = 2**16
# Regular expressions backtrack, which can take exponential time. More text earns more time.
MATCHING_SECONDS, MATCHING_BYTES_PER_SECOND = 5, 2**20
MAX_RANK = 64  # NumPy's.
MAX_TENSOR_SIZE = 2**48  # XLA aborts the process when a count of bytes overflows.

_POINTER_BYTES, _STRING_OBJECT_BYTES, _CHARACTER_BYTES = 8, 56, 4


class LimitError(NodeError):
    """A node passed a limit. Unlike after other errors, no other way of running it is tried."""


def require_at_most(limit: int, count: int, subject: str) -> None:
    """`subject` has a `{}` for the count, which passes if it is symbolic."""
    if isinstance(count, int | np.integer) and count > limit:
        raise LimitError(f"{subject.format(count)}, past the limit of {limit}")


def require_table_fits(size: int, stored: int = 0) -> None:
    """Call it before NumPy makes a table of `size` numbers from `stored` ones."""
    require_at_most(max(MAX_TABLE_SIZE, TABLE_GROWTH * stored), size, "needs a table of {} numbers")


def require_shape_fits(shape: Sequence[int]) -> None:
    require_at_most(MAX_RANK, len(shape), "makes a tensor with {} axes")
    require_at_most(MAX_TENSOR_SIZE, extent(shape), "makes a tensor whose sizes multiply to {}")


def require_static_fits(shape: Sequence[int]) -> None:
    require_at_most(MAX_STATIC_SIZE, extent(shape), "an input that gives sizes has {} elements")


def extent(shape: Sequence[int]) -> int:
    """The product of the known sizes other than 0: what reducing an empty axis leaves."""
    return math.prod(size for size in shape if isinstance(size, int) and size)


def string_bytes(value: Value) -> int:
    """The most memory that the strings in `value` could take, if none were shared."""
    return sum(
        x.size * _STRING_OBJECT_BYTES + _CHARACTER_BYTES * sum(map(len, x.flat))
        for x in jax.tree.leaves(value)
        if is_string(x)
    )


@dataclasses.dataclass
class Budget:
    """What one call of a model has spent, over all its segments and subgraphs."""

    inputs: Sequence[Value] = ()
    string_bytes: int = 0
    subgraph_runs: int = 0
    traced_nodes: int = 0
    compiling_runs: int = 0
    seen_shapes: frozenset[tuple[int, ...]] = frozenset()
    matching_seconds_left: float = MATCHING_SECONDS

    @functools.cached_property
    def _max_string_bytes(self) -> int:
        # A number counts as a byte, because a model may turn each into a string.
        numbers = sum(extent(np.shape(x)) for x in jax.tree.leaves(self.inputs))
        return MAX_STRING_BYTES + STRING_GROWTH * (numbers + string_bytes(self.inputs))

    def spend_on_strings(self, *, elements: int = 0, new: int = 0, size: int = 0) -> None:
        """For an array of `elements`, for `new` strings, and for `size` more bytes."""
        self.string_bytes += elements * _POINTER_BYTES + new * _STRING_OBJECT_BYTES + size
        require_at_most(
            self._max_string_bytes, self.string_bytes, "the model's strings need {} bytes"
        )

    def spend_on_subgraphs(self, *, runs: int = 0, nodes: int = 0) -> None:
        self.subgraph_runs += runs
        self.traced_nodes += nodes
        self.require_room_for(runs=0, nodes=0)

    def spend_on_compiling(self, shapes: set[tuple[int, ...]]) -> None:
        """For a run of a subgraph whose nodes made these shapes outside `jit`."""
        if not shapes <= self.seen_shapes:
            self.seen_shapes |= shapes
            self.compiling_runs += 1
            subject = "unrolling outside jit compiles for new shapes in {} steps"
            require_at_most(MAX_COMPILING_RUNS, self.compiling_runs, subject)

    def require_room_for(self, *, runs: int, nodes: int) -> None:
        runs, nodes = self.subgraph_runs + runs, self.traced_nodes + nodes
        require_at_most(MAX_SUBGRAPH_RUNS, runs, "unrolling runs subgraphs {} times")
        require_at_most(MAX_TRACED_NODES, nodes, "unrolling makes {} nodes")


_current = contextvars.ContextVar[Budget | None]("budget", default=None)


def current_budget() -> Budget:
    """That of the model which is running, or else a new one."""
    return _current.get() or Budget()


@contextlib.contextmanager
def spending(budget: Budget) -> Iterator[None]:
    """Ops inside spend from `budget`."""
    token = _current.set(budget)
    try:
        yield
    finally:
        _current.reset(token)
