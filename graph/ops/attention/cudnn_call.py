"""cuDNN's flash attention under every transform and sharding that the XLA form takes.

JAX's binding takes few of them. So it only ever sees one device's plain arrays: each pass is a
`RowOp` whose rows are the samples and key heads, and whose reference is the XLA form.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops import Implementation
from pallas_ops.core.rowwise import Backend, RowOp, resolve

from .primitives import Function, library_call, linear_call
from .scores import Scoring


class Problem(NamedTuple):
    """The static part of a call. Its methods take `[batch, heads, length, size]`."""

    xla_form: Callable[[Array, Array, Array, Scoring], Array]
    scale: float | None
    is_causal: bool
    left_window: int | None
    has_lengths: bool
    is_required: bool = False  # Whether to fail where cuDNN can't run, and not take `xla_form`.

    def by_xla(self, lengths: Array, query: Array, key: Array, value: Array) -> Array:
        scoring = Scoring(
            scale=self.scale,
            is_causal=self.is_causal,
            left_window=self.left_window,
            key_lengths=lengths if self.has_lengths else None,
        )
        return self.xla_form(query, key, value, scoring)

    def by_cudnn(self, lengths: Array, *operands: Array) -> tuple[Array, Callable[..., Array]]:
        """The output and the pullback, which both have the length before the heads."""
        attend = functools.partial(
            jax.nn.dot_product_attention,
            scale=self.scale,
            is_causal=self.is_causal,
            key_value_seq_lengths=lengths if self.has_lengths else None,
            local_window_size=None if self.left_window is None else (self.left_window, 0),
            implementation="cudnn",
        )
        return jax.vjp(attend, *operands)


def cudnn_attention(
    problem: Problem, query: Array, key: Array, value: Array, lengths: Array | None
) -> Array:
    """Keys and values past `lengths` must be zeros, with no use for their gradients."""
    (batch, heads, queries, size), (_, groups, keys, _) = query.shape, key.shape
    # With no key, a sample sees one whose value is zero, so cuDNN never meets an empty softmax.
    lengths = jnp.clip(keys if lengths is None else lengths, 1, keys).astype(jnp.int32)
    lengths = jnp.broadcast_to(lengths.reshape(-1, 1), (batch, 1))
    grouped = query.reshape(batch, groups, heads // groups, queries, size)
    return lax.collapse(_attend(problem, lengths, grouped, key, value), 1, 3)


def _xla_forward(problem: Problem, lengths: Array, *operands: Array) -> list[Array]:
    y = problem.by_xla(lengths, *operands)
    return [y, jnp.zeros(y.shape[:3], jnp.float32)]


def _xla_backward(problem: Problem, lengths: Array, *operands: Array) -> Sequence[Array]:
    query, key, value, _, _, dy = operands
    return jax.vjp(functools.partial(problem.by_xla, lengths), query, key, value)[1](dy)


def _swapped(arrays: Sequence[Array]) -> list[Array]:
    return [x.swapaxes(1, 2) for x in arrays]


def _is_logsumexp(residual: Array) -> bool:
    return residual.dtype == jnp.float32


def _cudnn_forward(problem: Problem, lengths: Array, *operands: Array) -> list[Array]:
    y, pullback = problem.by_cudnn(lengths, *_swapped(operands))
    # `return_residual` would round it to the operands' type.
    [logsumexp] = filter(_is_logsumexp, jax.tree.leaves(pullback))
    return [y.swapaxes(1, 2), logsumexp]


def _cudnn_backward(problem: Problem, lengths: Array, *operands: Array) -> list[Array]:
    """The pullback gets the saved results, which leaves the forward call here unused."""
    *inputs, y, logsumexp, dy = operands
    *inputs, y, dy = _swapped([*inputs, y, dy])

    def saved(residual: Array) -> Array:
        if _is_logsumexp(residual):
            return logsumexp
        is_output = residual.shape == y.shape and not any(residual is x for x in inputs)
        return y if is_output else residual

    return _swapped(jax.tree.map(saved, problem.by_cudnn(lengths, *inputs)[1])(dy))


# Samples and key heads are the rows, "n". "g" is a key head's query heads.
_QUERIES, _KEYS, _LOGSUMEXP = "ngqd", "nkd", "ngq"


def _row_op(by_cudnn: Function, by_xla: Function, dims: Sequence[str], results: list[str]) -> RowOp:
    def local(backend: Backend, lengths: Array, *operands: Array, problem: Problem) -> list[Array]:
        rank = lengths.ndim  # With the axes of `vmap`, which all become samples.
        *samples, groups = jnp.broadcast_shapes(*(x.shape[:rank] for x in operands), lengths.shape)
        batch, group_size = math.prod(samples), operands[0].shape[rank]

        def merged(x: Array, names: str) -> Array:
            x = jnp.broadcast_to(x, (*samples, groups, *x.shape[rank:]))
            x = lax.collapse(x, 0, rank - 1)
            return lax.collapse(x, 1, 3) if "g" in names else x

        def apart(x: Array, names: str) -> Array:
            return x.reshape(*samples, groups, *[group_size] * ("g" in names), *x.shape[2:])

        lengths = jnp.broadcast_to(lengths, (*samples, 1)).reshape(batch)
        flat = lengths, *map(merged, operands, dims)
        cudnn, xla = (functools.partial(form, problem) for form in (by_cudnn, by_xla))
        if backend.name == "reference":
            found = xla(*flat)
        else:
            found = cudnn(*flat) if problem.is_required else library_call(cudnn, xla, *flat)
        return list(map(apart, found, results))

    return RowOp(local, ("n", *dims), results, flatten=False)


_INPUTS, _SAVED = [_QUERIES, _KEYS, _KEYS], [_QUERIES, _LOGSUMEXP]
_FORWARD = _row_op(_cudnn_forward, _xla_forward, _INPUTS, _SAVED)
_BACKWARD = _row_op(_cudnn_backward, _xla_backward, [*_INPUTS, *_SAVED, _QUERIES], _INPUTS)


@jax.jit(static_argnums=(0, 1, 2))
def _run(is_forward: bool, problem: Problem, form: Implementation, *operands: Array) -> list[Array]:
    op, backend = _FORWARD if is_forward else _BACKWARD, resolve("attention", form)
    return op(backend, *operands, rank=2, problem=problem)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(problem: Problem, *operands: Array) -> Array:
    return _run(True, problem, "xla", *operands)[0]


@_attend.defjvp
def _attend_jvp(
    problem: Problem, operands: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    def push_forward(y: Array, logsumexp: Array, lengths: Array, *rest: Array) -> Array:
        def attend(*inputs: Array) -> Array:
            return _run(True, problem, "reference", lengths, *inputs)[0]

        return jax.jvp(attend, rest[:3], rest[3:])[1]

    def pull_back(y: Array, logsumexp: Array, *rest: Array) -> list[Array]:
        *operands, dy = rest
        return _run(False, problem, "xla", *operands, y, logsumexp, dy)

    y, logsumexp = _run(True, problem, "xla", *operands)
    return y, linear_call(push_forward, pull_back, (y, logsumexp, *operands), tangents[1:])
