"""A Llama-style decoder built from the Op IR, with the weight names of Hugging Face checkpoints."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.flax import load_file, save_file
from tokenizers import Tokenizer

from graph import Graph, Tensor, ops


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of a `config.json` that shape the model. The defaults train in a minute."""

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


def decoder(config: Config, tokens: Tensor, dtype: str = "float32") -> tuple[Tensor, Tensor]:
    """The hidden states for `tokens` `[batch, length]`, and the LM head's weight."""
    g, shape = tokens.graph, (config.vocab_size, config.hidden_size)
    table = g.parameter("model.embed_tokens.weight", shape)
    x = ops.Embedding(*shape)(tokens, weights={"weight": table}).astype(dtype)

    positions = ops.Range()(0, ops.ShapeOf()(tokens)[1], 1).astype("float32")
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = positions[:, None] * frequencies.astype(np.float32)
    rotation = ops.Cos()(angles), ops.Sin()(angles)

    norm = ops.RmsNorm(config.hidden_size, eps=config.rms_norm_eps)
    for layer in range(config.num_hidden_layers):
        with g.name_scope(f"model.layers.{layer}"):
            x += _attention(config, norm(x, name="input_layernorm"), rotation)
            x += _mlp(config, norm(x, name="post_attention_layernorm"))
    head = table if config.tie_word_embeddings else g.parameter("lm_head.weight", shape)
    return norm(x, name="model.norm"), head


def _linear(x: Tensor, features: int, name: str) -> Tensor:
    return ops.Linear(x.shape[-1], features, bias=False)(x, name=name)


def _attention(config: Config, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    heads, shared_heads = config.num_attention_heads, config.num_key_value_heads
    query = _linear(x, heads * config.head_dim, "self_attn.q_proj")
    key = _linear(x, shared_heads * config.head_dim, "self_attn.k_proj")
    value = _linear(x, shared_heads * config.head_dim, "self_attn.v_proj")
    query = ops.RotaryEmbedding(num_heads=heads)(query, *rotation)
    key = ops.RotaryEmbedding(num_heads=shared_heads)(key, *rotation)
    mixed = ops.MultiHeadAttention(heads, shared_heads, is_causal=True)(query, key, value)
    return _linear(mixed, config.hidden_size, "self_attn.o_proj")


def _mlp(config: Config, x: Tensor) -> Tensor:
    gate = _linear(x, config.intermediate_size, "mlp.gate_proj")
    up = _linear(x, config.intermediate_size, "mlp.up_proj")
    return _linear(ops.SiluGate()(gate, up), config.hidden_size, "mlp.down_proj")


def loss_graph(config: Config, dtype: str = "float32") -> Graph:
    """The summed loss of `labels`, each the token after its position, over `denominator`."""
    g = Graph()
    tokens = g.input("int32", ("batch", "length"), name="tokens")
    labels = g.input("int32", ("batch", "length"), name="labels")
    denominator = g.input("float32", (), name="denominator")
    hidden, head = decoder(config, tokens, dtype)
    g.output(ops.LinearCrossEntropy()(hidden, head, labels, denominator=denominator))
    return g


def next_token_graph(config: Config, dtype: str = "float32") -> Graph:
    """The logits of the token after `position`. It takes the same weights as `loss_graph`."""
    g = Graph()
    hidden, head = decoder(config, g.input("int32", ("batch", "length"), name="tokens"), dtype)
    g.output(hidden[:, g.input("int32", (), name="position")] @ head.T)
    return g


def load(model: str) -> tuple[Config, Tokenizer, dict[str, jax.Array]]:
    """A checkpoint in float32, from a folder or by its name on the Hugging Face hub."""
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        files = ["config.json", "tokenizer.json", "model*.safetensors"]
        folder = Path(snapshot_download(model, allow_patterns=files))
    shards = sorted(folder.glob("model*.safetensors"))
    if not shards or not (folder / "tokenizer.json").exists():
        raise ValueError(f"{model} needs a model.safetensors and a tokenizer.json.")
    config = _read(folder / "config.json", _read_config)
    weights = {
        name: weight.astype(jnp.float32)
        for shard in shards
        for name, weight in _read(shard, load_file).items()
        if not (config.tie_word_embeddings and name == "lm_head.weight")
    }
    tokenizer = _read(folder / "tokenizer.json", Tokenizer.from_file)
    tokenizer.no_padding()  # The file may ask for these, which would silently alter the data.
    tokenizer.no_truncation()
    return config, tokenizer, weights


def _read(path: Path, reader: Callable[[str], Any]) -> Any:
    try:
        return reader(str(path))
    except KeyError as error:
        raise ValueError(f"{path}: {error} is missing.") from None
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ValueError(f"{path}: {error}") from None


def _read_config(path: str) -> Config:
    given = json.loads(Path(path).read_text("utf-8-sig"))
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    found = {
        "model_type": (given.get("model_type"), "llama"),
        "hidden_act": (given.get("hidden_act", "silu"), "silu"),
        "rope_type": (rope.get("rope_type", rope.get("type", "default")), "default"),
    }
    for name, (value, supported) in found.items():
        if value != supported:
            raise ValueError(f"{name} is {value!r}; this example needs {supported!r}.")
    heads = given["num_attention_heads"]
    settings = {  # Hugging Face's defaults, for what a file may leave out.
        "num_key_value_heads": heads,
        "head_dim": given["hidden_size"] // heads,
        "rms_norm_eps": 1e-6,
        "rope_theta": rope.get("rope_theta", 10000.0),
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    } | {name: value for name, value in given.items() if value is not None}
    settings["eos_token_id"] = int(np.ravel(settings["eos_token_id"])[0])
    return Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})


def save(folder: Path, config: Config, tokenizer: Tokenizer, params: dict[str, jax.Array]) -> None:
    """Writes a folder that `load` and transformers both read."""
    partial = folder / "partial.safetensors"  # An interrupted save keeps the last checkpoint.
    save_file(dict(params), partial, metadata={"format": "pt"})
    partial.replace(folder / "model.safetensors")
    header = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(header | dataclasses.asdict(config), indent=2))
    tokenizer.save(str(folder / "tokenizer.json"))
