"""The decoder of Llama, Qwen2 and Qwen3, built from the Op IR, with Hugging Face's weight names."""

import dataclasses
from typing import Any

import numpy as np

from graph import Graph, Tensor, ops

#: Finds the scope of each layer.
LAYERS = r"layers\.\d+"


@dataclasses.dataclass(frozen=True)
class Config:
    """What shapes the model, mostly as `config.json` names it. The defaults train in a minute."""

    vocab_size: int = 257
    hidden_size: int = 128
    intermediate_size: int = 256
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int = 32
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = True
    eos_token_id: int = 256
    pad_token_id: int | None = None
    rope_scaling: dict[str, Any] | None = dataclasses.field(default=None, hash=False)  # Llama 3's.
    biased: tuple[str, ...] = ()  # The linear maps that have a bias, such as "q_proj".
    qk_norm: bool = False  # Qwen3 normalises each head of the queries and keys.
    # For each layer that has a sliding window, how many keys a query sees.
    windows: dict[int, int] = dataclasses.field(default_factory=dict, hash=False)


class Cache:
    """Keys and values in buffers of a fixed size, each an input and an output of the graph."""

    def __init__(self, start: Tensor, length: Tensor) -> None:
        self.start, self.end, self.buffers = start, start + length, list[Tensor]()

    def extend(self, x: Tensor) -> Tensor:
        shape, name = ("batch", "size", x.shape[-1]), f"cache_{len(self.buffers)}"
        past = x.graph.input(x.dtype, shape, name=name)
        self.buffers.append(ops.TensorScatter()(past, x, self.start))
        return self.buffers[-1]


def loss_graph(
    config: Config,
    dtype: str = "float32",
    packed: bool = False,
    grad_tolerance: float | None = None,
) -> Graph:
    """The summed loss of `labels`, each the token after its position, over `denominator`.

    If `packed`, a row holds several sequences, which `segments` tells apart.
    """
    g = Graph()
    tokens = g.input("int32", ("batch", "length"), name="tokens")
    labels = g.input("int32", ("batch", "length"), name="labels")
    denominator = g.input("float32", (), name="denominator")
    segments = g.input("int32", ("batch", "length"), name="segments") if packed else None
    hidden, head = decoder(config, tokens, dtype, segments=segments)
    loss = ops.LinearCrossEntropy(grad_tolerance=grad_tolerance)
    g.output(loss(hidden, head, labels, denominator=denominator))
    return g


def cached_graph(config: Config, dtype: str = "float32") -> Graph:
    """The logits after `tokens`, which stand from position `start`, and the cache with them in it.

    It takes the same weights as `loss_graph`, and two buffers for each layer.
    """
    g = Graph()
    tokens = g.input("int32", ("batch", "length"), name="tokens")
    cache = Cache(g.input("int32", ("batch",), name="start"), ops.ShapeOf()(tokens)[1])
    hidden, head = decoder(config, tokens, dtype, cache=cache)
    g.output(ops.Linear(*head.shape[::-1], bias=False)(hidden[:, -1], weights={"weight": head}))
    g.output(*cache.buffers)
    return g


def decoder(
    config: Config,
    tokens: Tensor,
    dtype: str = "float32",
    segments: Tensor | None = None,
    cache: Cache | None = None,
) -> tuple[Tensor, Tensor]:
    """The hidden states for `tokens` `[batch, length]`, and the LM head's weight."""
    g, shape = tokens.graph, (config.vocab_size, config.hidden_size)
    table = g.parameter("model.embed_tokens.weight", shape)
    x = ops.Embedding(*shape, config.pad_token_id)(tokens, weights={"weight": table}).astype(dtype)

    # Scores depend only on distances, so packed sequences needn't start again at position 0.
    positions = ops.Range()(0, ops.ShapeOf()(tokens)[1], 1)
    positions = positions + cache.start[:, None] if cache else positions
    angles = positions.astype("float32")[..., None] * _frequencies(config)
    rotation = ops.Cos()(angles), ops.Sin()(angles)

    norm = ops.RmsNorm(config.hidden_size, eps=config.rms_norm_eps)
    for layer in range(config.num_hidden_layers):
        with g.name_scope(f"model.layers.{layer}"):
            normed = norm(x, name="input_layernorm")
            x += _attention(config, normed, rotation, config.windows.get(layer), segments, cache)
            x += _mlp(config, norm(x, name="post_attention_layernorm"))
    head = table if config.tie_word_embeddings else g.parameter("lm_head.weight", shape)
    return norm(x, name="model.norm"), head


def _frequencies(config: Config) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        # Pairs that turn few times within the first context are slowed, and fast ones are not.
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        ramp = scaling["low_freq_factor"], scaling["high_freq_factor"]
        frequencies *= np.interp(turns, ramp, (1 / scaling["factor"], 1))
    return frequencies.astype(np.float32)


def _linear(config: Config, x: Tensor, features: int, name: str) -> Tensor:
    return ops.Linear(x.shape[-1], features, bias=name.endswith(config.biased))(x, name=name)


def _attention(
    config: Config,
    x: Tensor,
    rotation: tuple[Tensor, Tensor],
    window: int | None,
    segments: Tensor | None,
    cache: Cache | None,
) -> Tensor:
    heads, key_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim

    def rotated(name: str, heads: int) -> Tensor:
        y = _linear(config, x, heads * size, f"self_attn.{name}_proj")
        if config.qk_norm:
            norm = ops.RmsNorm(size, eps=config.rms_norm_eps)
            y = norm(y.reshape(0, 0, heads, size), name=f"self_attn.{name}_norm")
            y = y.reshape(0, 0, heads * size)
        return ops.RotaryEmbedding(num_heads=heads)(y, *rotation)

    query, key = rotated("q", heads), rotated("k", key_heads)
    value = _linear(config, x, key_heads * size, "self_attn.v_proj")
    before = window - 1 if window else -1  # A window counts the query's own position.
    attend = ops.MultiHeadAttention(heads, key_heads, is_causal=True, left_window_size=before)
    if cache:
        mixed = attend(query, cache.extend(key), cache.extend(value), nonpad_kv_seqlen=cache.end)
    else:
        mixed = attend(query, key, value, segment_ids=segments)
    return _linear(config, mixed, config.hidden_size, "self_attn.o_proj")


def _mlp(config: Config, x: Tensor) -> Tensor:
    gate = _linear(config, x, config.intermediate_size, "mlp.gate_proj")
    up = _linear(config, x, config.intermediate_size, "mlp.up_proj")
    return _linear(config, ops.SiluGate()(gate, up), config.hidden_size, "mlp.down_proj")
