"""Softmax and its relatives."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_index

from ...op import Array, OnnxNode, OnnxOp, Op
from ..common import position_of, require_float, widened


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(x: Array, axis: int) -> Array:
    return jax.nn.softmax(x, axis)


@_softmax.defjvp
def _softmax_jvp(axis: int, inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A row of `-inf` gives NaN, which exporters replace with `Where`, but has a gradient of 0."""
    (x,), (tangent,) = inputs, tangents
    y = _softmax(x, axis)
    p = jnp.where(jnp.isneginf(x).all(axis, keepdims=True), 0, y)
    return y, p * (tangent - (p * tangent).sum(axis, keepdims=True))


def log_softmax(x: Array, axis: int) -> Array:
    """As `jax.nn.log_softmax`, but with `log1p`, so that a result near 0 keeps its digits."""
    if x.size == 0:
        return x
    shifted = x - jax.lax.stop_gradient(x.max(axis, keepdims=True))
    rest = jnp.where(_is_first_maximum(x, axis), jnp.expm1(shifted), jnp.exp(shifted))
    return shifted - jnp.log1p(rest.sum(axis, keepdims=True))


def _is_first_maximum(x: Array, axis: int) -> Array:
    return jax.nn.one_hot(position_of("max", x, axis), x.shape[axis], dtype=bool, axis=axis)


def _apply_on_axis(function: Callable[..., Array], x: Array, axis: int, flatten: bool) -> Array:
    """`function` in at least float32 along `axis`, or with `flatten` over all axes from it on."""
    require_float(x)
    axis = normalize_axis_index(axis, x.ndim)
    if x.size == 0:
        return x
    rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])) if flatten else x
    return function(widened(rows), axis).astype(x.dtype).reshape(x.shape)


class _OnAxis(Op):
    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        if node.version < 13:
            node.attributes = {"axis": 1, "flatten": True} | node.attributes
        return super().from_onnx(node)


class Softmax(_OnAxis, OnnxOp):
    """`exp(x) / Σ exp(x)` along `dim`; with `flatten`, as in old ONNX, over all axes from it on."""

    dim: int = -1
    flatten: bool = False

    onnx_renames: ClassVar = {"axis": "dim"}

    def apply(self, x: Array) -> Array:
        return _apply_on_axis(_softmax, x, self.dim, self.flatten)


class LogSoftmax(_OnAxis, OnnxOp):
    """The logarithm of `Softmax` along `axis`, computed stably."""

    axis: int = -1
    flatten: bool = False

    def apply(self, x: Array) -> Array:
        return _apply_on_axis(log_softmax, x, self.axis, self.flatten)


class Hardmax(_OnAxis, OnnxOp):
    """1 at the first maximum along `axis`, and 0 elsewhere."""

    axis: int = -1
    flatten: bool = False

    differentiable = False

    def apply(self, x: Array) -> Array:
        return _apply_on_axis(_is_first_maximum, x, self.axis, self.flatten)
