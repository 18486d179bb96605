"""Stream compaction: count a mask, gather the elements that it selects, and put them back."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from . import dispatch
from .dispatch import Implementation, Resolved
from .kernels import compaction as kernels
from .operands import as_mask, check, compute_type, constant, is_float, is_python_number
from .partition import by_rows, vary_alike
from .xla import compaction as xla


def count_true(mask: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """How many elements of `mask` are nonzero, in JAX's default integer type."""
    resolved = dispatch.resolve("count_true", implementation)
    mask, dtype = as_mask("count_true", "mask", mask), jax.dtypes.canonicalize_dtype(int)
    if np.size(mask) > jnp.iinfo(dtype).max:
        raise ValueError(
            f"count_true: mask has {np.size(mask)} elements, too many to count in {dtype}. "
            "Turn on jax_enable_x64."
        )
    return _count(mask, resolved)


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
    resolved, mask = dispatch.resolve(op, implementation), as_mask(op, "mask", mask)
    check(op, {"x": x, "mask": mask})
    check(op, {"fill_value": fill_value})
    if np.ndim(fill_value):
        raise ValueError(
            f"{op}: fill_value has shape {np.shape(fill_value)}, but must be a scalar."
        )
    dtype = jnp.result_type(x)
    x, fill_value = _settle(op, "x", x, dtype), _settle(op, "fill_value", fill_value, dtype)
    if size is None:
        if isinstance(mask, jax.core.Tracer):
            raise ValueError(
                f"{op}: mask is traced, so the length of the result isn't known. Pass size."
            )
        size = _count_now(mask, jnp.broadcast_shapes(np.shape(x), np.shape(mask)), resolved)
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(f"{op}: size is {size!r}, but must be a static integer.") from None
    if size < 0:
        raise ValueError(f"{op}: size is {size}, but can't be negative.")
    return _masked_select(x, mask, fill_value, size, resolved)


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
    resolved, mask = dispatch.resolve(op, implementation), as_mask(op, "mask", mask)
    check(op, {"x": x, "mask": mask})
    check(op, {"source": source})
    dtype = jnp.result_type(x, source)
    x, source = _settle(op, "x", x, dtype), _settle(op, "source", source, dtype)
    shape = jnp.broadcast_shapes(np.shape(x), np.shape(mask))
    may_run_out = np.size(source) < math.prod(shape) and not isinstance(mask, jax.core.Tracer)
    if may_run_out and (needed := _count_now(mask, shape, resolved)) > np.size(source):
        raise ValueError(
            f"{op}: source has {np.size(source)} elements, but mask selects {needed} positions."
        )
    return _masked_scatter(x, mask, source, resolved)


def _settle(op: str, name: str, x: Any, dtype: np.dtype) -> Any:
    return constant(op, name, x, dtype) if is_python_number(x) else x


@contextlib.contextmanager
def _index_type(*lengths: int) -> Iterator[Any]:
    """A type for positions in rows of these lengths, usable inside whatever `jax_enable_x64` is."""
    if sum(lengths) < 2**31 - kernels.TILE:
        yield jnp.int32
    else:
        with jax.enable_x64(True):
            yield jnp.int64


def _count_now(mask: Any, shape: tuple[int, ...], resolved: Resolved) -> int:
    """The true elements of a concrete mask broadcast to `shape`, even while something is traced."""
    if not isinstance(mask, jax.Array):
        count = int(np.count_nonzero(mask))
    else:
        with jax.core.eval_context(), _index_type(mask.size):
            count = int(_count(mask, resolved))
    return count and count * math.prod(shape) // np.size(mask)


@functools.partial(jax.jit, static_argnames="resolved")
def _count(mask: Array, resolved: Resolved) -> Array:
    def count_rows(masks: Array, interpret: bool) -> tuple[None, Array]:
        batch = masks.shape[: masks.ndim - mask.ndim]
        if not masks.size:
            return None, jnp.zeros(batch, int)
        counts = kernels.count_tiles(masks.reshape(math.prod(batch), -1), interpret=interpret)
        return None, counts.sum(axis=1, dtype=int).reshape(batch)

    def kernel(mask: Array, interpret: bool) -> Array:
        local = functools.partial(count_rows, interpret=interpret)
        return by_rows(local, [mask], mask.ndim, interpret=interpret, sums=True)[1]

    return dispatch.select(resolved, mask.astype(bool), kernel=kernel, xla=jnp.count_nonzero)


def _as_row(x: Array, shape: tuple[int, ...] | None = None) -> Array:
    """`x` broadcast to `shape` and flattened, whole on every device: order spans the shards."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        x = jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))
    return jnp.broadcast_to(x, x.shape if shape is None else shape).reshape(-1)


@functools.partial(jax.jit, static_argnames=("size", "resolved"))
def _masked_select(x: Array, mask: Array, fill: Array, size: int, resolved: Resolved) -> Array:
    shape = jnp.broadcast_shapes(x.shape, mask.shape)
    rows = _as_row(x, shape), _as_row(mask.astype(bool), shape), _as_row(fill.astype(x.dtype))
    if resolved == "reference" or 0 in (size, *shape):
        return _plain(functools.partial(_reference_select, size=size), rows)
    return _select(resolved, size, *vary_alike(rows))


@functools.partial(jax.jit, static_argnames="resolved")
def _masked_scatter(x: Array, mask: Array, source: Array, resolved: Resolved) -> Array:
    shape, dtype = jnp.broadcast_shapes(x.shape, mask.shape), jnp.result_type(x, source)
    rows = (
        _as_row(x.astype(dtype), None if x.size == 1 else shape),  # A scalar is never expanded.
        _as_row(mask.astype(bool), shape),
        _as_row(source.astype(dtype)),
    )
    if resolved == "reference" or 0 in (source.size, *shape):
        result = _plain(_reference_scatter, rows).reshape(shape)
    else:
        result = _scatter(resolved, *vary_alike(rows)).reshape(shape)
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
    return dispatch.differentiable_as(reference, _on_bits(reference))(*rows)


def _reference_select(x: Array, mask: Array, fill: Array, *, size: int) -> Array:
    with _index_type(x.size, size) as index_type:
        origins = jnp.sort(jnp.where(mask, jnp.arange(x.size, dtype=index_type), x.size))[:size]
        padded = jnp.pad(origins, (0, size - origins.size), constant_values=x.size)
        return jnp.where(padded < x.size, jnp.pad(x, (0, 1))[padded], fill)


def _reference_scatter(x: Array, mask: Array, source: Array) -> Array:
    with _index_type(mask.size, source.size) as index_type:
        ranks = jnp.cumsum(mask, dtype=index_type) - 1
        return jnp.where(mask & (ranks < source.size), jnp.pad(source, (0, 1))[ranks], x)


def _run(
    resolved: Resolved,
    rows: tuple[Array, Array, Array],
    reference: Callable[..., Array],
    kernel: Callable[..., Array],
    one_row: Callable[..., Array],
    **static: int,
) -> Array:
    """Runs `kernel`, which takes matrices of rows, or the XLA form `one_row`."""

    def on_rows(function: Callable[..., Array], *rows: Array, **mode: bool) -> Array:
        def stacked(*arrays: Array) -> Array:
            batch = jnp.broadcast_shapes(*(x.shape[:-1] for x in arrays))
            lengths = [x.shape[-1] for x in arrays]
            if 0 in batch:
                return jnp.zeros((*batch, static.get("size", lengths[1])), arrays[0].dtype)
            matrices = [
                jnp.broadcast_to(x, (*batch, length)).reshape(-1, length)
                for x, length in zip(arrays, lengths, strict=True)
            ]
            with _index_type(*lengths[1:], *static.values()) as index_type:
                result = function(*matrices, index_type=index_type, **static, **mode)
            return result.reshape(*batch, result.shape[1])

        return by_rows(stacked, rows, 0, **mode)

    def each_row(*matrices: Array, **options: Any) -> Array:
        return jax.vmap(functools.partial(one_row, **options))(*matrices)

    chosen = functools.partial(
        dispatch.select,
        resolved,
        kernel=functools.partial(on_rows, kernel),
        xla=functools.partial(on_rows, each_row),
    )
    return dispatch.differentiable_as(functools.partial(reference, **static), _on_bits(chosen))(
        *rows
    )


def _run_select(resolved: Resolved, size: int, x: Array, mask: Array, fill: Array) -> Array:
    return _run(resolved, (x, mask, fill), _reference_select, kernels.select, xla.select, size=size)


def _run_scatter(resolved: Resolved, x: Array, mask: Array, source: Array) -> Array:
    return _run(resolved, (x, mask, source), _reference_scatter, kernels.scatter, xla.scatter)


def _total(x: Array) -> Array:
    return x.sum(keepdims=True, dtype=compute_type(x.dtype)).astype(x.dtype)


def _select_forward(
    resolved: Resolved, size: int, x: Array, mask: Array, fill: Array
) -> tuple[Array, Array]:
    return _run_select(resolved, size, x, mask, fill), mask


def _select_backward(
    resolved: Resolved, size: int, mask: Array, cotangent: Array
) -> tuple[Array, None, Array]:
    zero = jnp.zeros_like(cotangent, shape=1)
    with _index_type(mask.size, size) as index_type:
        is_padding = jnp.arange(size, dtype=index_type) >= mask.sum(dtype=index_type)
    to_fill = _total(jnp.where(is_padding, cotangent, zero))
    return _run_scatter(resolved, zero, mask, cotangent), None, to_fill


def _scatter_forward(
    resolved: Resolved, x: Array, mask: Array, source: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    lengths = jnp.empty((x.size, 0)), jnp.empty((source.size, 0))  # Shapes, with no data to keep.
    return _run_scatter(resolved, x, mask, source), (mask, *lengths)


def _scatter_backward(
    resolved: Resolved, saved: tuple[Array, Array, Array], cotangent: Array
) -> tuple[Array, None, Array]:
    mask, like_x, like_source = saved
    zeros = jnp.zeros_like(cotangent, shape=len(like_source))
    to_x = _run_scatter(resolved, cotangent, mask, zeros)
    to_source = _run_select(resolved, len(like_source), cotangent, mask, zeros[:1])
    return _total(to_x) if len(like_x) == 1 else to_x, None, to_source


_select = jax.custom_vjp(_run_select, nondiff_argnums=(0, 1))
_select.defvjp(_select_forward, _select_backward)
_scatter = jax.custom_vjp(_run_scatter, nondiff_argnums=(0,))
_scatter.defvjp(_scatter_forward, _scatter_backward)
