"""The same work as our ops do, written as well as we know how in optax and in plain JAX."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

if TYPE_CHECKING:
    from examples.lm.llama import Config

IGNORE = -100


def optax_cross_entropy(logits: Array, labels: Array) -> Array:
    """The usual training loss: upcast logits, and a mean over the rows that are kept."""
    kept = labels != IGNORE
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), jnp.where(kept, labels, 0)
    )
    return jnp.where(kept, losses, 0).sum() / kept.sum()


def optax_linear_cross_entropy(hidden: Array, weight: Array, labels: Array) -> Array:
    return optax_cross_entropy(hidden @ weight.T, labels)


def _summed_loss(hidden: Array, weight: Array, labels: Array) -> Array:
    logits = (hidden @ weight.T).astype(jnp.float32)
    target = (logits * jax.nn.one_hot(labels, len(weight), dtype=jnp.float32)).sum(axis=1)
    return jnp.where(labels != IGNORE, jax.nn.logsumexp(logits, axis=1) - target, 0).sum()


def plain_linear_cross_entropy(hidden: Array, weight: Array, labels: Array) -> Array:
    """All the logits at once. A one-hot multiply fuses and shards better than a gather does."""
    return _summed_loss(hidden, weight, labels) / (labels != IGNORE).sum(dtype=jnp.float32)


def chunked_linear_cross_entropy(
    hidden: Array, weight: Array, labels: Array, chunk_size: int = 1024
) -> Array:
    """A scan over chunks of rows whose logits are recomputed, as Tunix and MaxText do."""
    chunk_size = min(chunk_size, len(labels))
    padding = -len(labels) % chunk_size
    chunks = (
        jnp.pad(hidden, ((0, padding), (0, 0))).reshape(-1, chunk_size, hidden.shape[1]),
        jnp.pad(labels, (0, padding), constant_values=IGNORE).reshape(-1, chunk_size),
    )

    @jax.checkpoint
    def add_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        return total + _summed_loss(chunk[0], weight, chunk[1]), None

    total, _ = lax.scan(add_chunk, jnp.float32(0), chunks)
    return total / (labels != IGNORE).sum(dtype=jnp.float32)


@jax.custom_vjp
def three_matmul_cross_entropy(hidden: Array, weight: Array, labels: Array) -> Array:
    """The strongest plain JAX: four chunks, whose gradients are computed along with their loss."""
    return _in_four_chunks(hidden, weight, labels)[0]


def _in_four_chunks(hidden: Array, weight: Array, labels: Array) -> tuple[Array, tuple]:
    count, parts = (labels != IGNORE).sum(dtype=jnp.float32), math.gcd(4, len(labels))
    mean = jax.value_and_grad(lambda *xs: _summed_loss(*xs) / count, (0, 1))

    def add_chunk(d_weight: Array, chunk: tuple[Array, Array]) -> tuple[Array, tuple]:
        loss, gradients = mean(chunk[0], weight, chunk[1])
        return d_weight + gradients[1], (loss, gradients[0])

    chunks = hidden.reshape(parts, -1, hidden.shape[1]), labels.reshape(parts, -1)
    d_weight, (losses, d_hidden) = lax.scan(add_chunk, jnp.zeros_like(weight), chunks)
    return losses.sum(), (d_hidden.reshape(hidden.shape), d_weight)


three_matmul_cross_entropy.defvjp(
    _in_four_chunks, lambda gradients, g: (*((g * x).astype(x.dtype) for x in gradients), None)
)


def grpo(log_prob: Array, entropy: Array, advantage: Array, old: Array) -> Array:
    """A token's clipped ratio, with a KL term and an entropy bonus."""
    ratio, log_ratio = jnp.exp(log_prob - old), old - log_prob
    surrogate = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    return 0.04 * (jnp.expm1(log_ratio) - log_ratio) - surrogate - 0.01 * entropy


def chunked_grpo(hidden: Array, weight: Array, *by_row: Array, chunk_size: int = 512) -> Array:
    """The sum of `grpo` over chunks whose logits are recomputed. `by_row` has the labels first."""

    @jax.checkpoint
    def one(hidden: Array, labels: Array, *extras: Array) -> Array:
        log_p = jax.nn.log_softmax(jnp.dot(hidden, weight.T, preferred_element_type=jnp.float32))
        chosen = jnp.take_along_axis(log_p, jnp.maximum(labels, 0)[:, None], axis=1)[:, 0]
        losses = grpo(chosen, -(jnp.exp(log_p) * log_p).sum(axis=1), *extras)
        return jnp.where(labels != IGNORE, losses, 0).sum()

    size = math.gcd(chunk_size, len(hidden))
    chunks = [x.reshape(-1, size, *x.shape[1:]) for x in (hidden, *by_row)]
    return lax.map(lambda chunk: one(*chunk), chunks).sum()


def cross_entropy_and_grad(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The mean loss and a handwritten gradient, so that XLA keeps no float32 copy of the logits."""
    wide = logits.astype(jnp.float32)
    log_sum = jax.nn.logsumexp(wide, axis=1, keepdims=True)
    target = jnp.take_along_axis(logits, labels[:, None], axis=1).astype(jnp.float32)
    is_label = jnp.arange(logits.shape[1]) == labels[:, None]
    gradient = (jnp.exp(wide - log_sum) - is_label) / len(labels)
    return (log_sum - target).mean(), gradient.astype(logits.dtype)


def distillation(logits: Array, teacher_logits: Array, beta: float = 0.0) -> Array:
    """KL(p‖q) at `beta` 0, or below 1 the generalised Jensen-Shannon divergence."""
    log_q, log_p = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (logits, teacher_logits))
    if not beta:
        return (jnp.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()
    log_m = jnp.logaddexp(log_p + jnp.log(beta), log_q + jnp.log1p(-beta))
    terms = beta * jnp.exp(log_p) * (log_p - log_m) + (1 - beta) * jnp.exp(log_q) * (log_q - log_m)
    return terms.sum(axis=1).mean()


def linear_distillation(
    hidden: Array, weight: Array, teacher_hidden: Array, teacher_weight: Array, beta: float = 0.0
) -> Array:
    return distillation(hidden @ weight.T, teacher_hidden @ teacher_weight.T, beta)


def silu_gate(a: Array, b: Array) -> Array:
    return jax.nn.silu(a) * b


def masked_fill(x: Array, mask: Array, value: float) -> Array:
    return jnp.where(mask, value, x)


def select_by_nonzero(x: Array, mask: Array) -> Array:
    return x[jnp.nonzero(mask, size=x.size)[0]]


def select_by_scatter(x: Array, mask: Array) -> Array:
    targets = jnp.where(mask, jnp.cumsum(mask) - 1, x.size)
    return jnp.zeros_like(x).at[targets].set(x, mode="drop")


def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    return jnp.where(mask, source[jnp.cumsum(mask) - 1], x)


def mlp(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return silu_gate(x @ gate, x @ up) @ down


def llama_loss(
    config: "Config", wrap: Callable, params: dict[str, Array], tokens: Array, labels: Array
) -> Array:
    """The example's decoder, with `wrap`, such as `jax.checkpoint`, around each layer."""
    size, positions = config.head_dim, jnp.arange(tokens.shape[1])[:, None, None]
    angles = positions * config.rope_theta ** -(jnp.arange(0, size, 2) / size)

    def norm(x: Array, weight: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.rms_norm_eps) * weight

    def rotated(x: Array) -> Array:
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x: Array, w: dict[str, Array]) -> Array:
        normed = norm(x, w["input_layernorm"])
        q, k, v = ((normed @ w[f"{n}_proj"].T).reshape(*tokens.shape, -1, size) for n in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += mixed.reshape(*tokens.shape, -1) @ w["o_proj"].T
        weights = (w[f"{name}_proj"].T for name in ("gate", "up", "down"))
        return x + mlp(norm(x, w["post_attention_layernorm"]), *weights)

    table = params["model.embed_tokens.weight"]
    x = table[tokens]
    for index in range(config.num_hidden_layers):
        own = {name.split(".")[-2]: w for name, w in params.items() if f"layers.{index}." in name}
        x = wrap(layer)(x, own)
    hidden = norm(x, params["model.norm.weight"]).reshape(-1, config.hidden_size)
    return plain_linear_cross_entropy(hidden, table, labels.ravel())
