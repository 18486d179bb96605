"""Ops that read or write a tensor by index.

An index may count from the end. One that is out of range is an error where it is known at trace
time. Otherwise, as in JAX, reading gives NaN (for integers, an extreme) and writing does nothing.
"""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ...op import Array, MaybeStatic, OnnxOp, OnnxValue, OnnxWriter, Value, array_module, to_device
from ...op.values import is_symbolic
from ..common import is_float, is_integer, require_shape, widened
from ..folding import FoldingOp, fold

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
Indices = tuple[Any, ...]


def _checked(indices: Value, length: Any) -> Value:
    if not is_integer(indices):
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    if isinstance(length, int) and isinstance(indices, np.ndarray):
        outside = indices[(indices < -length) | (indices >= length)]
        if outside.size:
            raise ValueError(f"index {outside[0]} is out of range for a length of {length}")
    return indices


def _positions(like: Value, shape: tuple[int, ...], axis: int) -> Value:
    """Each element's position along `axis`, to broadcast to `shape`; static if `like` is."""
    positions = array_module(like).arange(shape[axis])
    return positions.reshape(shape[axis], *[1] * (len(shape) - axis - 1))


def _element_index(data: Value, indices: Value, axis: int) -> Indices:
    axis = normalize_axis_index(axis, data.ndim)
    others = [other for other in range(data.ndim) if other != axis]
    if indices.ndim != data.ndim or any(indices.shape[i] > data.shape[i] for i in others):
        raise ValueError(f"indices must have data's rank, and be no larger except on axis {axis}")
    index = [_positions(indices, indices.shape, other) for other in others]
    return (*index[:axis], _checked(indices, data.shape[axis]), *index[axis:])


def _tuple_index(data: Value, indices: Value, batch_dims: int = 0) -> Indices:
    if not 0 <= batch_dims < indices.ndim or indices.shape[-1] > data.ndim - batch_dims:
        raise ValueError(
            f"the last axis of indices must index data's axes after batch_dims={batch_dims}"
        )
    if indices.shape[:batch_dims] != data.shape[:batch_dims]:
        raise ValueError(f"data and indices must agree in their first {batch_dims} axes")
    batch = [_positions(indices, indices.shape[:-1], axis) for axis in range(batch_dims)]
    lengths = data.shape[batch_dims:]
    return (*batch, *(_checked(indices[..., i], lengths[i]) for i in range(indices.shape[-1])))


def _read(xp: Any, data: Value, *index: Value) -> Value:
    return data[index] if xp is np else data.at[index].get(mode="fill")


class Gather(FoldingOp):
    """The slices of `data` along `axis` that `indices` names, as `numpy.take`.

    The slice at `padding_idx` gets no gradient, as in an embedding.
    """

    axis: int = 0
    padding_idx: int | None = None

    def apply(self, data: Array, indices: MaybeStatic) -> Array:
        axis = normalize_axis_index(self.axis, np.ndim(data))
        _checked(indices, data.shape[axis])
        size = math.prod([*data.shape[:axis], *np.shape(indices), *data.shape[axis + 1 :]])
        taken = fold(lambda xp, *inputs: xp.take(*inputs, axis), data, indices, size=size)
        if self.padding_idx is None or not isinstance(taken, jax.Array) or not data.size:
            return taken
        length = data.shape[axis]
        is_padding = to_device(indices).astype(int) % length == self.padding_idx % length
        is_padding = is_padding.reshape(*is_padding.shape, *[1] * (data.ndim - axis - 1))
        return jnp.where(jnp.broadcast_to(is_padding, taken.shape), lax.stop_gradient(taken), taken)


class GatherElements(FoldingOp):
    """For each of `indices`, the element of `data` at that place along `axis`: `torch.gather`."""

    axis: int = 0

    def apply(self, data: Array, indices: MaybeStatic) -> Array:
        return fold(_read, data, *_element_index(data, indices, self.axis))


class GatherND(FoldingOp):
    """The slices of `data` that the tuples along the last axis of `indices` name."""

    batch_dims: int = 0

    def apply(self, data: Array, indices: MaybeStatic) -> Array:
        return fold(_read, data, *_tuple_index(data, indices, self.batch_dims))


class ScatterElements(FoldingOp):
    """`data` with `updates` written where `GatherElements` would read, or combined with it."""

    axis: int = 0
    reduction: Reduction = "none"

    def apply(self, data: Array, indices: MaybeStatic, updates: Array) -> Array:
        index = _element_index(data, indices, self.axis)
        require_shape("updates", updates, indices.shape)
        return _write(data, index, updates, self.reduction)


class Scatter(ScatterElements):
    """The name of `ScatterElements` before opset 11."""

    def to_onnx(self, w: OnnxWriter, *inputs: Any) -> OnnxValue:
        return w.ScatterElements(*inputs, **self.settings())


class ScatterND(FoldingOp):
    """`data` with `updates` written where `GatherND` would read, or combined with it."""

    reduction: Reduction = "none"

    def apply(self, data: Array, indices: MaybeStatic, updates: Array) -> Array:
        index = _tuple_index(data, indices)
        require_shape("updates", updates, indices.shape[:-1] + data.shape[len(index) :])
        if index:
            return _write(data, index, updates, self.reduction)
        whole = (jnp.zeros(indices.shape[:-1], int),)  # An empty tuple names all of `data`.
        return _write(data[None], whole, updates, self.reduction)[0]


def _write(data: Value, index: Indices, updates: Value, reduction: Reduction) -> Value:
    def replace(xp: Any, data: Value, updates: Value, *index: Value) -> Value:
        if xp is jnp:
            return data.at[index].set(updates.astype(data.dtype))
        data = data.astype(object if is_symbolic(updates) else data.dtype)
        data[index] = updates
        return data

    if reduction == "none":
        return fold(replace, data, updates, *index)
    data, updates, index = jax.tree.map(to_device, (data, updates, index))
    updates = updates.astype(data.dtype)
    if data.dtype == bool:
        reduction = "min" if reduction in ("mul", "min") else "max"
    if reduction == "mul":
        return _multiply_at(data, updates, index)
    if reduction == "mean":
        return _average_at(data, updates, index)
    return getattr(data.at[index], reduction)(updates)


def _average_at(data: Array, updates: Array, index: Indices) -> Array:
    counts = jnp.ones(data.shape, jnp.int32).at[index].add(1)
    if is_float(data):
        return (widened(data).at[index].add(widened(updates)) / counts).astype(data.dtype)
    # Quotients and remainders are summed apart, because the plain sum could overflow.
    counts = counts.astype(data.dtype if data.dtype.itemsize >= 4 else jnp.int32)
    (whole, rest), (wholes, rests) = divmod(data, counts), divmod(updates, counts[index])
    return (whole.at[index].add(wholes) + rest.at[index].add(rests) // counts).astype(data.dtype)


@jax.custom_jvp
def _multiply_at(data: Array, updates: Array, index: Indices) -> Array:
    return data.at[index].multiply(updates)


@_multiply_at.defjvp
def _multiply_at_jvp(inputs: tuple, tangents: tuple) -> tuple[Array, Array]:
    """JAX can't differentiate this for repeated indices, so each run of them is one factor."""
    data, updates, index = inputs
    targets = jnp.arange(data.size).reshape(data.shape).at[index]
    places = targets.get(mode="fill", fill_value=data.size).ravel()
    order = jnp.argsort(places)
    places = places[order]
    ends_of_runs = jnp.where(jnp.diff(places, append=-1) != 0, places, data.size)

    def extend(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where(a[0] == b[0], a[1] * b[1], b[1])

    def multiply(data: Array, updates: Array) -> Array:
        _, products = lax.associative_scan(extend, (places, updates.ravel()[order]))
        factors = jnp.ones(data.size, data.dtype).at[ends_of_runs].set(products)
        return data * factors.reshape(data.shape)

    return jax.jvp(multiply, (data, updates), tangents[:2])


class TensorScatter(OnnxOp):
    """A key or value cache with `update` written along `axis`, from each sample's write index."""

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    def apply(self, cache: Array, update: Array, write_indices: Array | None = None) -> Array:
        axis = normalize_axis_index(self.axis, cache.ndim)
        if axis == 0:
            raise ValueError("axis can't be 0, the batch axis")
        before, after = cache.shape[:axis], cache.shape[axis + 1 :]
        if (update.shape[:axis], update.shape[axis + 1 :]) != (before, after):
            raise ValueError(f"update must have the cache's shape except on axis {axis}")
        if update.shape[axis] > cache.shape[axis]:
            raise ValueError(f"update is longer than the cache on axis {axis}")
        starts = jnp.zeros(before[0], int) if write_indices is None else write_indices
        require_shape("write_indices", starts, before[:1])
        places = starts[:, None] + jnp.arange(update.shape[axis])
        if self.mode == "circular":
            places %= cache.shape[axis]

        def write(cache: Array, update: Array, places: Array) -> Array:
            return cache.at[*[slice(None)] * (axis - 1), places].set(update)

        return jax.vmap(write)(cache, update.astype(cache.dtype), places)


class ReverseSequence(OnnxOp):
    """Reverses the first `sequence_lens[i]` steps of each sample `i`."""

    batch_axis: Literal[0, 1] = 1
    time_axis: Literal[0, 1] = 0

    def validate(self) -> None:
        if self.batch_axis == self.time_axis:
            raise ValueError(f"batch_axis and time_axis are both {self.time_axis}.")

    def apply(self, x: Array, sequence_lens: Array) -> Array:
        if x.ndim < 2 or sequence_lens.shape != (x.shape[self.batch_axis],):
            raise ValueError("x needs two axes, and sequence_lens one length for each sample")

        def reverse(xp: Any, x: Value, lengths: Value) -> Value:
            steps = _positions(x, x.shape, self.time_axis)
            lengths = lengths[_positions(x, x.shape, self.batch_axis)]
            sources = xp.where(steps < lengths, lengths - 1 - steps, steps)
            return xp.take_along_axis(x, sources, self.time_axis)

        return fold(reverse, x, sequence_lens)
