"""Selection by masks, and Python's indexing."""

import functools
from typing import Any

import numpy as np

from ... import ops
from .writer import Value, Writer, exports

_INT64 = np.iinfo(np.int64)


@exports(ops.MaskedFill)
def _masked_fill(op: ops.MaskedFill, w: Writer, x: Any, mask: Any, value: Any = None) -> Value:
    x = w.value(x)
    return w.Where(w.cast(mask, bool), w.like(op.value if value is None else value, x), x)


def _flattened(w: Writer, x: Any, mask: Any) -> tuple[Value, Value, Value]:
    """`x` and `mask` as vectors, and the shape that they broadcast to."""
    x = w.Expand(x, w.Shape(mask))
    mask = w.Expand(w.cast(mask, bool), shape := w.Shape(x))
    return w.Reshape(x, [-1]), w.Reshape(mask, [-1]), shape


@exports(ops.MaskedSelect)
def _masked_select(op: ops.MaskedSelect, w: Writer, x: Any, mask: Any) -> Value:
    y = w.Compress(*_flattened(w, x, mask)[:2])
    if op.size is None:
        return y
    return w.Slice(w.Concat(y, w.like(np.full(op.size, op.fill_value), y), axis=0), [0], [op.size])


@exports(ops.MaskedScatter)
def _masked_scatter(op: ops.MaskedScatter, w: Writer, x: Any, mask: Any, source: Any) -> Value:
    x, mask, shape = _flattened(w, x, mask)
    places = w.Transpose(w.NonZero(mask))
    updates = w.Slice(w.Reshape(w.like(source, x), [-1]), [0], w.Shape(places, end=1))
    return w.Reshape(w.ScatterND(x, places, updates), shape, allowzero=True)


def _rank(x: Any) -> int:
    return len(x.shape) if isinstance(x, Value) else np.ndim(x)


@exports(ops.Index)
def _index(op: ops.Index, w: Writer, x: Any, *arrays: Any) -> Any:
    supply, parts, index_rank = iter(arrays), list[Any](), 0
    for part in op.key:
        part = next(supply) if part == op.ARRAY else part
        if getattr(part, "dtype", None) == np.bool_:  # A mask stands for the places it marks.
            places = w.NonZero(part)
            parts += [w.Gather(places, axis) for axis in range(_rank(part))]
            index_rank = max(index_rank, 1)
        else:
            parts.append(part)
            index_rank = max(index_rank, _rank(part))
    is_index = [not (p is None or p is ... or isinstance(p, slice)) for p in parts]
    adjacent = bool((np.diff(np.flatnonzero(is_index)) == 1).all())
    rest = [slice(None)] * (_rank(x) - sum(p is not None and p is not ... for p in parts))
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = rest

    if new_axes := [axis for axis, part in enumerate(parts) if part is None]:
        x = w.Unsqueeze(x, new_axes)
    indices = {}
    for axis, part in enumerate(parts):
        if isinstance(part, slice):
            x = x if part == slice(None) else _sliced(w, x, axis, part)
        elif part is not None:
            indices[axis] = w.cast(part, np.int64)
    if len(indices) > 1 and index_rank:
        return _gathered(w, x, len(parts), indices, index_rank, adjacent)
    for axis in reversed(indices):
        x = w.Gather(x, indices[axis], axis=axis)
    return x


def _sliced(w: Writer, x: Any, axis: int, part: slice) -> Value:
    step = part.step or 1
    first, last = (0, _INT64.max) if step > 0 else (-1, _INT64.min)
    start = first if part.start is None else part.start
    stop = last if part.stop is None else part.stop
    return w.Slice(x, [start], [stop], [axis], [step])


def _gathered(
    w: Writer, x: Any, rank: int, indices: dict[int, Value], index_rank: int, adjacent: bool
) -> Value:
    """Indices that broadcast. As in NumPy, their axes go first unless they were adjacent."""
    shape = w.Shape(functools.reduce(w.Add, indices.values()))
    columns = (w.Unsqueeze(w.Expand(index, shape), [-1]) for index in indices.values())
    others = [axis for axis in range(rank) if axis not in indices]
    y = w.GatherND(w.Transpose(x, perm=[*indices, *others]), w.Concat(*columns, axis=-1))
    if not adjacent:
        return y
    after = list(range(index_rank, index_rank + len(others)))
    return w.Transpose(y, perm=[*after[: min(indices)], *range(index_rank), *after[min(indices) :]])
