"""Stream compaction: count a mask, gather the elements that it selects, and put them back."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from ..core import dispatch
from ..core.derivatives import differentiable_as
from ..core.dispatch import Backend, Forms, Implementation, always_jit
from ..core.operands import (
    as_mask,
    check,
    common_type,
    compute_type,
    is_float,
    is_symbolic,
    typed_number,
)
from ..core.partition import vary_alike
from ..core.rowwise import RowOp
from ..xla import compaction as xla

MAX_INT32_LENGTH = 2**31 - 2**16  # A tile may reach past the end of its row.


def count_true(mask: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """How many elements of `mask` are nonzero, in JAX's default integer type."""
    backend = dispatch.resolve("count_true", implementation)
    mask, dtype = as_mask("count_true", "mask", mask), jax.dtypes.canonicalize_dtype(int)
    if not is_symbolic(mask) and np.size(mask) > jnp.iinfo(dtype).max:
        raise ValueError(
            f"count_true: mask has {np.size(mask)} elements, too many to count in {dtype}. "
            "Turn on jax_enable_x64."
        )
    return _count(mask, backend)


def masked_select(
    x: ArrayLike,
    mask: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    implementation: Implementation | None = None,
) -> Array:
    """The elements of `x` where `mask` is nonzero, as a vector in row-major order.

    `x` and `mask` broadcast. With `size`, the result is cut to that length or padded with the
    scalar `fill_value`. Without it the count is read from the device, so `mask` can't be traced.

    >>> masked_select(jnp.arange(4), jnp.array([0, 1, 0, 1]), size=3, fill_value=-1).tolist()
    [1, 3, -1]
    """
    op = "masked_select"
    backend, mask = dispatch.resolve(op, implementation), as_mask(op, "mask", mask)
    check(op, {"x": x, "mask": mask})
    check(op, {"fill_value": fill_value})
    if np.ndim(fill_value):
        raise ValueError(
            f"{op}: fill_value has shape {np.shape(fill_value)}, but must be a scalar."
        )
    dtype = jnp.result_type(x)
    x = typed_number(op, "x", x, dtype)
    fill_value = typed_number(op, "fill_value", fill_value, dtype)
    if size is None:
        if isinstance(mask, jax.core.Tracer):
            raise ValueError(
                f"{op}: mask is traced, so the length of the result isn't known. Pass size."
            )
        size = _count_now(mask, jnp.broadcast_shapes(np.shape(x), np.shape(mask)), backend)
    try:
        size = cast(int, size) if jax.export.is_symbolic_dim(size) else operator.index(size)
    except TypeError:
        raise TypeError(f"{op}: size is {size!r}, but must be a static integer.") from None
    if size < 0:
        raise ValueError(f"{op}: size is {size}, but can't be negative.")
    return _masked_select(x, mask, fill_value, size, backend)


def masked_scatter(
    x: ArrayLike,
    mask: ArrayLike,
    source: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`x` with its k-th position where `mask` is nonzero set to the k-th element of `source`.

    `x` and `mask` broadcast, and `x` and `source` promote. Too short a `source` is an error,
    unless `mask` is traced: then the leftover positions keep `x`.

    >>> masked_scatter(0, jnp.array([0, 1, 0, 1]), jnp.array([7, 8])).tolist()
    [0, 7, 0, 8]
    """
    op = "masked_scatter"
    backend, mask = dispatch.resolve(op, implementation), as_mask(op, "mask", mask)
    check(op, {"x": x, "mask": mask})
    check(op, {"source": source})
    dtype = common_type(x, source)
    x, source = typed_number(op, "x", x, dtype), typed_number(op, "source", source, dtype)
    shape = jnp.broadcast_shapes(np.shape(x), np.shape(mask))
    is_known = not isinstance(mask, jax.core.Tracer) and not is_symbolic((x, source))
    may_run_out = is_known and np.size(source) < math.prod(shape)
    if may_run_out and (needed := _count_now(mask, shape, backend)) > np.size(source):
        raise ValueError(
            f"{op}: source has {np.size(source)} elements, but mask selects {needed} positions."
        )
    return _masked_scatter(x, mask, source, backend)


@contextlib.contextmanager
def _index_type(*lengths: int) -> Iterator[Any]:
    """A type for positions in rows of these lengths, usable inside whatever `jax_enable_x64` is."""
    if jax.export.is_symbolic_dim(total := sum(lengths)) or total <= MAX_INT32_LENGTH:
        yield jnp.int32
    else:
        with jax.enable_x64(True):
            yield jnp.int64


def _count_now(mask: Any, shape: tuple[int, ...], backend: Backend) -> int:
    """The true elements of a concrete mask broadcast to `shape`, even while something is traced."""
    if not isinstance(mask, jax.Array):
        count = int(np.count_nonzero(mask))
    else:
        with jax.core.eval_context(), _index_type(mask.size):
            count = int(_count(mask, backend))
    return count and count * math.prod(shape) // np.size(mask)


@functools.partial(always_jit, static_argnums=1)
def _count(mask: Array, backend: Backend) -> Array:
    def plain(masks: Array) -> Array:
        return jnp.count_nonzero(masks, tuple(range(masks.ndim - mask.ndim, masks.ndim)))

    def in_kernel(masks: Array, **options: Any) -> Array:
        batch = masks.shape[: masks.ndim - mask.ndim]
        count_tiles = dispatch.kernel("compaction", "count_tiles")
        counts = count_tiles(masks.reshape(math.prod(batch), -1), **options)
        return counts.sum(axis=1, dtype=int).reshape(batch)

    if backend.name == "xla":
        return plain(mask)
    op = RowOp(Forms(reference=plain, kernel=in_kernel), ("n",), "+", flatten=False)
    return op(backend, mask.astype(bool), rank=mask.ndim)


def _as_row(x: Array, shape: tuple[int, ...] | None = None) -> Array:
    """`x` broadcast to `shape` and flattened, whole on every device: order spans the shards."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        x = jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))
    return jnp.broadcast_to(x, x.shape if shape is None else shape).reshape(-1)


@functools.partial(always_jit, static_argnums=(3, 4))
def _masked_select(x: Array, mask: Array, fill: Array, size: int, backend: Backend) -> Array:
    shape = jnp.broadcast_shapes(x.shape, mask.shape)
    rows = _as_row(x, shape), _as_row(mask.astype(bool), shape), _as_row(fill.astype(x.dtype))
    if backend.name == "reference" or 0 in (size, *shape):
        return _plain(functools.partial(_reference_select, size=size), rows)
    return _select(backend, size, *vary_alike(rows))


@functools.partial(always_jit, static_argnums=3)
def _masked_scatter(x: Array, mask: Array, source: Array, backend: Backend) -> Array:
    shape, dtype = jnp.broadcast_shapes(x.shape, mask.shape), common_type(x, source)
    rows = (
        _as_row(x.astype(dtype), None if x.size == 1 else shape),  # A scalar is never expanded.
        _as_row(mask.astype(bool), shape),
        _as_row(source.astype(dtype)),
    )
    if backend.name == "reference" or 0 in (source.size, *shape):
        result = _plain(_reference_scatter, rows).reshape(shape)
    else:
        result = _scatter(backend, *vary_alike(rows)).reshape(shape)
    sharding = jax.typeof(x).sharding
    return jax.reshard(result, sharding) if x.shape == shape and any(sharding.spec) else result


# From here on every operand is a row. The references pad what they index, which may be empty.


def _on_bits(function: Callable[..., Array]) -> Callable[..., Array]:
    """Moves floats as integers.

    XLA's CPU backend widens half types, which drops NaN payloads, and automatic sharding gathers
    by adding up the shards, which drops the sign of zero.
    """

    def moving_bits(x: Array, mask: Array, other: Array) -> Array:
        if not is_float(x.dtype):
            return function(x, mask, other)
        bits = jnp.dtype(f"u{x.dtype.itemsize}")
        return function(x.view(bits), mask, other.view(bits)).view(x.dtype)

    return moving_bits


def _plain(reference: Callable[..., Array], rows: tuple[Array, Array, Array]) -> Array:
    return differentiable_as(reference, _on_bits(reference))(*rows)


def _reference_select(x: Array, mask: Array, fill: Array, *, size: int) -> Array:
    with _index_type(x.size, size) as index_type:
        origins = jnp.sort(jnp.where(mask, jnp.arange(x.size, dtype=index_type), x.size))[:size]
        padded = jnp.pad(origins, (0, size - origins.size), constant_values=x.size)
        return jnp.where(padded < x.size, jnp.pad(x, (0, 1))[padded], fill)


def _reference_scatter(x: Array, mask: Array, source: Array) -> Array:
    with _index_type(mask.size, source.size) as index_type:
        ranks = jnp.cumsum(mask, dtype=index_type) - 1
        return jnp.where(mask & (ranks < source.size), jnp.pad(source, (0, 1))[ranks], x)


def _declare(name: str, reference: Callable[..., Array], one_row: Callable[..., Array]) -> RowOp:
    """An op on matrices of rows, from its kernel's name and two functions of one row."""

    def indexed(form: Callable[..., Array]) -> Callable[..., Array]:
        def run(*rows: Array, **options: Any) -> Array:
            with _index_type(*(x.shape[1] for x in rows[1:]), options.get("size", 0)) as dtype:
                return _on_bits(functools.partial(form, index_type=dtype, **options))(*rows)

        return run

    def each_row(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *rows, **options: jax.vmap(functools.partial(function, **options))(*rows)

    kernel = indexed(dispatch.kernel("compaction", name))
    forms = Forms(reference=each_row(reference), kernel=kernel, xla=indexed(each_row(one_row)))
    return RowOp(forms, operands=("n", "n", "n"), results="n")


_SELECT = _declare("select", _reference_select, xla.select)
_SCATTER = _declare("scatter", _reference_scatter, xla.scatter)


def _run_select(backend: Backend, size: int, x: Array, mask: Array, fill: Array) -> Array:
    return _SELECT(backend, x, mask, fill, rank=0, size=size)


def _run_scatter(backend: Backend, x: Array, mask: Array, source: Array) -> Array:
    return _SCATTER(backend, x, mask, source, rank=0)


def _total(x: Array) -> Array:
    return x.sum(keepdims=True, dtype=compute_type(x.dtype)).astype(x.dtype)


def _select_forward(
    backend: Backend, size: int, x: Array, mask: Array, fill: Array
) -> tuple[Array, Array]:
    return _run_select(backend, size, x, mask, fill), mask


def _select_backward(
    backend: Backend, size: int, mask: Array, cotangent: Array
) -> tuple[Array, None, Array]:
    zero = jnp.zeros_like(cotangent, shape=1)
    with _index_type(mask.size, size) as index_type:
        is_padding = jnp.arange(size, dtype=index_type) >= mask.sum(dtype=index_type)
    to_fill = _total(jnp.where(is_padding, cotangent, zero))
    return _run_scatter(backend, zero, mask, cotangent), None, to_fill


def _scatter_forward(
    backend: Backend, x: Array, mask: Array, source: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    lengths = jnp.empty((x.size, 0)), jnp.empty((source.size, 0))  # Shapes, with no data to keep.
    return _run_scatter(backend, x, mask, source), (mask, *lengths)


def _scatter_backward(
    backend: Backend, saved: tuple[Array, Array, Array], cotangent: Array
) -> tuple[Array, None, Array]:
    mask, like_x, like_source = saved
    zeros = jnp.zeros_like(cotangent, shape=like_source.shape[0])
    to_x = _run_scatter(backend, cotangent, mask, zeros)
    to_source = _run_select(backend, like_source.shape[0], cotangent, mask, zeros[:1])
    return _total(to_x) if like_x.shape[0] == 1 else to_x, None, to_source


_select = jax.custom_vjp(_run_select, nondiff_argnums=(0, 1))
_select.defvjp(_select_forward, _select_backward)
_scatter = jax.custom_vjp(_run_scatter, nondiff_argnums=(0,))
_scatter.defvjp(_scatter_forward, _scatter_backward)
