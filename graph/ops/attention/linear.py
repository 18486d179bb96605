"""Attention as a recurrence, with no softmax."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from ...op import Array, OnnxOp, PositiveInt, Value
from ..common import first, require_shape, widened
from .heads import check_heads, grouped_matmul, join_heads, split_heads


class LinearAttention(OnnxOp, counts_outputs=True):
    """Recurrent attention on `[batch, length, heads * size]`, with a matrix of state for each head.

    For each token a gated rule multiplies the state `S` by `exp(decay)`, and a delta rule replaces
    `v` by `beta * (v - k @ S)`. Then `S += outer(k, v)`, and the output is `scale * q @ S`.
    `scale=0` means `size ** -0.5`. The results are the output, the last state and, with
    `num_outputs=3`, the state after every token.
    """

    q_num_heads: int
    kv_num_heads: int
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta"
    scale: float = 0.0
    v_num_heads: int = 0
    chunk_size: PositiveInt = 64
    num_outputs: int = 2

    def validate(self) -> None:
        heads = self.q_num_heads, self.kv_num_heads, self.v_num_heads
        if min(heads[:2]) < 1 or heads[2] < 0 or heads[0] % heads[1] or heads[2] % heads[1]:
            raise ValueError(f"the head counts {heads} must be multiples of kv_num_heads.")
        if self.v_num_heads and self.q_num_heads != self.kv_num_heads:
            raise ValueError("v_num_heads needs q_num_heads to equal kv_num_heads.")

    def apply(
        self,
        query: Array,
        key: Array,
        value: Array,
        past_state: Array | None = None,
        decay: Array | None = None,
        beta: Array | None = None,
    ) -> Value:
        for name, given, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
            if (given is not None) != (word in self.update_rule):
                verb = "needs" if given is None else "takes no"
                raise ValueError(f"update_rule={self.update_rule!r} {verb} {name}")
        heads = self.v_num_heads or self.kv_num_heads
        q = split_heads(query, self.q_num_heads, "q_num_heads")
        k = split_heads(key, self.kv_num_heads, "kv_num_heads")
        v = split_heads(value, heads, "the number of value heads")
        q, k = (jnp.repeat(x, heads // self.kv_num_heads, axis=1) for x in (q, k))
        check_heads(q, k, v)
        decay = None if decay is None else split_heads(decay, heads, "the number of value heads")
        beta = None if beta is None else beta.mT[..., None]

        shape = (*k.shape[:2], k.shape[3], v.shape[3])
        require_shape("past_state", past_state, shape)
        past_state = jnp.zeros(shape, query.dtype) if past_state is None else past_state

        def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Any]:
            q, k, v, decay, beta = token
            if decay is not None:
                state *= jnp.exp(decay)[..., None]
            if beta is not None:
                v = beta * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
            state += k[..., None] * v[..., None, :]
            y = grouped_matmul(q[:, :, None], state, "bglk,bgkv->bglv", state.dtype)
            return state, (y[:, :, 0], state if self.num_outputs > 2 else None)

        tokens = jax.tree.map(lambda x: jnp.moveaxis(widened(x), 2, 0), (q, k, v, decay, beta))
        state, (ys, states) = _scan(step, widened(past_state), tokens, self.chunk_size)
        y = join_heads(jnp.moveaxis(ys, 0, 2)) * (self.scale or q.shape[3] ** -0.5)
        states = None if states is None else states.swapaxes(0, 1).astype(past_state.dtype)
        results = y.astype(query.dtype), state.astype(past_state.dtype), states
        return first(results, self.num_outputs)


def _scan(step: Any, state: Array, tokens: tuple[Any, ...], chunk: int) -> tuple[Array, Any]:
    """`lax.scan`, whose backward pass keeps one state a chunk of tokens and not one a token."""
    length = tokens[0].shape[0]
    if not isinstance(length, int) or length < 2 * chunk:
        return lax.scan(step, state, tokens)
    whole = length - length % chunk
    chunks = jax.tree.map(lambda x: x[:whole].reshape(whole // chunk, chunk, *x.shape[1:]), tokens)
    state, head = lax.scan(jax.checkpoint(lambda *xs: lax.scan(step, *xs)), state, chunks)
    state, tail = lax.scan(step, state, jax.tree.map(lambda x: x[whole:], tokens))
    return state, jax.tree.map(lambda a, b: jnp.concatenate([lax.collapse(a, 0, 2), b]), head, tail)
