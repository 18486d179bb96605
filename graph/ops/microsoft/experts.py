"""A mixture of experts."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import lax

from ...op import Array, PositiveInt
from ..common import require_shape, widened
from ..grouped import grouped_linear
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
    2. An expert runs only on its own tokens, however many they are.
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
        require_shape("router_logits", router_logits, (tokens.shape[0], fc1_weights.shape[0]))
        shares, experts = self._route(router_logits)

        def project(x: Array, weights: Array, bias: Array | None) -> Array:
            if weights.shape[0] != fc1_weights.shape[0]:
                raise ValueError("the weights differ in their number of experts")
            require_shape("a bias", bias, weights.shape[:2])
            return grouped_linear(x, weights, bias, experts, transposed=True)

        linear = None if fc3_weights is None else project(tokens[:, None], fc3_weights, fc3_bias)
        hidden = self._activated(project(tokens[:, None], fc1_weights, fc1_bias), linear)
        # An expert whose share is 0 adds nothing, even if it overflows.
        shares = shares[..., None]
        y = project(jnp.where(shares > 0, hidden, 0), down, fc2_bias)
        return (widened(y) * shares).sum(1).astype(y.dtype).reshape(x.shape)

    def _route(self, logits: Array) -> tuple[Array, Array]:
        """The weights and the indices of each token's experts, both `[tokens, k]`."""
        logits = widened(logits)
        top, experts = lax.top_k(logits, self.k)
        among = top if self.normalize_routing_weights else logits
        largest = lax.stop_gradient(top[:, :1])
        return jnp.exp(top - largest) / jnp.exp(among - largest).sum(1, keepdims=True), experts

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
