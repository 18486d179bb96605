"""Sizes that are not known while recording.

JAX's symbolic dimensions nest without bound along a chain of convolutions, and each new one misses
every cache. So between nodes a size is only a product of symbols, and anything more complicated
becomes a new symbol. JAX sees one node at a time, with that node's symbols renamed `d0`, `d1`, ...
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..op.limits import MAX_RANK, MAX_TENSOR_SIZE
from ..op.values import TensorType, is_symbolic

Shape = tuple[int | str | None, ...]
#: An int, or a symbolic dimension of JAX, whose class is private.
Dimension = Any
#: For each input or result of a node: a `TensorType`, a list of them for a sequence, or `None`.
Types = Sequence[Any]
Results = tuple[Any, ...]

#: Starts the name of a symbol that the user did not name. Alone, it asks for a new symbol.
ANONYMOUS = "?"

_SCOPE = jax.export.SymbolicScope()
_PRODUCT = re.compile(r"(?:(\d+)\*)?(d\d+(?:\^\d+)?(?:\*d\d+(?:\^\d+)?)*)")


@dataclasses.dataclass(frozen=True)
class Size:
    """`factor` times the product of `symbols`."""

    symbols: tuple[str, ...]
    factor: int = 1

    def renamed(self, rename: Callable[[str], str]) -> "Size":
        return Size(tuple(sorted(map(rename, self.symbols))), self.factor)

    def to_jax(self) -> Dimension:
        return math.prod(map(_jax_symbol, self.symbols), start=self.factor)

    @property
    def name(self) -> str | None:
        is_named = self.factor == len(self.symbols) == 1 and self.symbols[0][:1] != ANONYMOUS
        return self.symbols[0] if is_named else None


@functools.cache
def _jax_symbol(name: str) -> Dimension:
    return jax.export.symbolic_shape(name, scope=_SCOPE)[0]


def from_jax(dimension: Dimension) -> Size:
    """A symbolic dimension as a product, or else as an anonymous symbol that spells it."""
    if dimension is None:
        return Size((ANONYMOUS,))
    if not jax.export.is_symbolic_dim(dimension):
        raise TypeError(f"{dimension!r} is not a size")
    if not (match := _PRODUCT.fullmatch(str(dimension))):
        return Size((f"{ANONYMOUS}{dimension}",))
    terms = (term.partition("^") for term in match[2].split("*"))
    powers, factor = {symbol: int(power or 1) for symbol, _, power in terms}, int(match[1] or 1)
    if sum(powers.values()) > MAX_RANK or factor > MAX_TENSOR_SIZE:  # Each node could square it.
        return Size((ANONYMOUS,))
    return Size(tuple(sorted(collections.Counter(powers).elements())), factor)


def map_sizes(function: Callable[[Any], Any], types: Any) -> Any:
    """`types`, or any nest of them, with `function` applied to each size that is not an int."""
    if isinstance(types, list | tuple):
        return type(types)(map_sizes(function, item) for item in types)
    if types is None or types.shape is None:
        return types

    def mapped(size: Size | Dimension) -> Size | Dimension:
        return int(size) if isinstance(size, int | np.integer) else function(size)

    shape, value = tuple(map(mapped, types.shape)), types.value
    if is_symbolic(value):
        sizes = [mapped(size) for size in value.flat]
        dtype = np.int64 if all(isinstance(size, int) for size in sizes) else object
        value = np.fromiter(sizes, dtype, len(sizes)).reshape(value.shape)
    return TensorType(shape, types.dtype, value, types.weak_type)


def readable_shape(shape: tuple[Size | int, ...] | None) -> Shape | None:
    return None if shape is None else tuple(n.name if isinstance(n, Size) else n for n in shape)
