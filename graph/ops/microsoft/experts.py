"""A mixture of experts."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import lax

from ...op import Array, PositiveInt
from ..common import require_shape, widened
from .base import MicrosoftOp, required

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": jax.nn.gelu,
    "geglu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "identity": lambda x: x,
}


class MoE(MicrosoftOp, product_inputs=(0, 2, 4, 6)):
    """A mixture of experts: each token's top `k`, weighted by the softmax of `router_logits`.

    An expert is `fc2(activation(fc1(x)) · fc3(x))`, with weights `[experts, out, in]`; `fc3` is
    optional. With `swiglu_fusion` it is part of `fc1`: its odd rows for 1, or its second half for
    2. Every expert sees every token, which keeps the op a few dense matmuls under any transform.
    """

    k: PositiveInt = 1
    activation_type: Literal["relu", "relu2", "gelu", "geglu", "silu", "swiglu", "identity"] = (
        "relu"
    )
    normalize_routing_weights: bool = False
    swiglu_fusion: Literal[0, 1, 2] = 0
    swiglu_limit: float = math.inf
    activation_alpha: float = 1.0
    activation_beta: float = 0.0

    unsupported_attributes: ClassVar = {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0}

    def apply(
        self,
        x: Array,
        router_logits: Array,
        fc1_weights: Array,
        fc1_bias: Array | None = None,
        fc2_weights: Array | None = None,
        fc2_bias: Array | None = None,
        fc3_weights: Array | None = None,
        fc3_bias: Array | None = None,
    ) -> Array:
        (down,) = required(fc2_weights=fc2_weights)
        tokens = lax.collapse(x, 0, x.ndim - 1)
        require_shape("router_logits", router_logits, (tokens.shape[0], len(fc1_weights)))

        def up(weights: Array, bias: Array | None) -> Array:
            require_shape("a bias", bias, weights.shape[:2])
            y = jnp.einsum("th,eih->tei", tokens, weights)
            return y if bias is None else y + bias.astype(y.dtype)

        linear = None if fc3_weights is None else up(fc3_weights, fc3_bias)
        hidden = self._activated(up(fc1_weights, fc1_bias), linear)
        shares = self._routing_weights(router_logits).astype(x.dtype)[..., None]
        # An expert that isn't chosen adds nothing, even if it overflows.
        y = jnp.einsum("tei,ehi->th", jnp.where(shares > 0, hidden, 0) * shares, down)
        if fc2_bias is not None:
            y += shares[..., 0] @ fc2_bias.astype(y.dtype)
        return y.reshape(x.shape)

    def _routing_weights(self, logits: Array) -> Array:
        """`[tokens, experts]`: the weight of each expert, which is 0 unless it is chosen."""
        chosen = jax.nn.one_hot(lax.top_k(logits, self.k)[1], logits.shape[1], dtype=bool).any(1)
        among = chosen if self.normalize_routing_weights else None
        return jnp.where(chosen, jax.nn.softmax(widened(logits), where=among), 0)

    def _activated(self, gate: Array, linear: Array | None) -> Array:
        if self.activation_type in ("swiglu", "geglu"):
            if bool(self.swiglu_fusion) == (linear is not None):
                raise ValueError(f"{self.activation_type} needs either swiglu_fusion or fc3")
            if self.swiglu_fusion == 1:
                gate, linear = gate[..., ::2], gate[..., 1::2]
            elif self.swiglu_fusion == 2:
                gate, linear = jnp.split(gate, 2, axis=-1)
        if self.activation_type != "swiglu" or linear is None:
            opened = _ACTIVATIONS[self.activation_type](gate)
            return opened if linear is None else opened * linear
        gate = jnp.minimum(gate, self.swiglu_limit)
        linear = jnp.clip(linear, -self.swiglu_limit, self.swiglu_limit) + self.activation_beta
        return gate * jax.nn.sigmoid(self.activation_alpha * gate) * linear
