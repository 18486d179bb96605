"""A model's folder, as transformers reads and writes it. PyTorch is not needed."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It advises installing PyTorch.

import jax
import numpy as np
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.flax import save_file
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerFast

from . import llama
from .data import byte_tokenizer
from .folder import save as save_folder

T = TypeVar("T")
Weights = Mapping[str, jax.Array | np.ndarray]
QKV, MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclasses.dataclass
class Adapter:
    """The weights that `graph.lora` added, with no `alpha`, to the model at `base`."""

    weights: Weights
    base: str | None

    def write(self, folder: Path) -> None:
        """In PEFT's format."""
        factors = {name: x for name, x in self.weights.items() if name.endswith(".lora_A.weight")}
        [rank] = {len(x) for x in factors.values()}
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": rank,
            "lora_alpha": rank,
            "target_modules": sorted(name.removesuffix(".lora_A.weight") for name in factors),
        }
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
        weights = {f"base_model.model.{name}": x for name, x in self.weights.items()}
        save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})


@dataclasses.dataclass
class Pretrained:
    """All of a model but its weights. Training changes none of it."""

    settings: PreTrainedConfig
    tokenizer: PreTrainedTokenizerFast
    generation: GenerationConfig | None = None

    def __post_init__(self) -> None:
        owners = self.settings, self.generation, self.tokenizer
        ends = (getattr(owner, "eos_token_id", None) for owner in owners)
        #: The tokens that end a text or a turn.
        self.ends = [int(token) for x in ends if x is not None for token in np.ravel(x)]
        if not self.ends:
            raise ValueError("the model has no eos_token_id.")
        self.config = _shape(self.settings, self.ends[0])
        # A tokenizer's file may ask for these, which would silently alter the data.
        self.tokenizer.backend_tokenizer.no_padding()
        self.tokenizer.backend_tokenizer.no_truncation()

    def save(
        self, folder: Path, weights: Weights, adapter: Adapter | None = None, overwrite: bool = True
    ) -> None:
        """Whenever it stops, `folder` holds the model that it held, or this one."""

        def write(staged: Path) -> None:
            try:
                self._write(staged, weights)
                if adapter:
                    adapter.write(staged / "adapter")
            except Exception as error:  # On a full disk, each library raises its own.
                raise OSError(error) from error

        save_folder(Path(folder), write, overwrite)

    def _write(self, folder: Path, weights: Weights) -> None:
        save_file(dict(weights), folder / "model.safetensors", metadata={"format": "pt"})
        self.settings.dtype = "float32"  # Rounding to a half type would undo small updates.
        self.settings.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.generation:  # Its `save_pretrained` refuses settings that published models have.
            self.generation.to_json_file(folder / "generation_config.json")


def untrained(config: llama.Config) -> Pretrained:
    """A plain Llama of that shape, with a token for each byte."""
    tokenizer = byte_tokenizer()
    ours = "rope_scaling", "biased", "qk_norm", "windows"
    if given := [name for name in ours if getattr(config, name)]:
        raise ValueError(f"a plain Llama has no {given[0]}; load such a model from its folder.")
    fields = {name: value for name, value in vars(config).items() if name not in ours}
    end = tokenizer.id_to_token(config.eos_token_id)
    return Pretrained(
        transformers.LlamaConfig(architectures=["LlamaForCausalLM"], bos_token_id=None, **fields),
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end),
    )


@dataclasses.dataclass
class StoredWeights(Mapping[str, np.ndarray]):
    """Reads a weight, in float32, each time that it is asked for. So no host holds them all."""

    #: Each weight's file, and its name there.
    places: dict[str, tuple[Path, str]]

    def __getitem__(self, name: str) -> np.ndarray:
        path, stored_name = self.places[name]

        def read(path: Path) -> np.ndarray:
            with safe_open(path, "numpy") as file:
                return file.get_tensor(stored_name).astype("float32", copy=False)

        return _read(path, read)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def load(model: str) -> tuple[Pretrained, dict[str, np.ndarray]]:
    """`open_model`, with all the weights in memory."""
    pretrained, weights = open_model(model)
    return pretrained, dict(weights)


def open_model(model: str) -> tuple[Pretrained, StoredWeights]:
    """A model in float32, from a folder or by its name on the Hugging Face hub."""
    folder = Path(model) if Path(model).is_dir() else _download(model)
    shards = _shards(folder)
    if not shards or not all((folder / x).exists() for x in ("config.json", "tokenizer.json")):
        raise ValueError(f"{model} needs a config.json, a model.safetensors and a tokenizer.json.")
    if (folder / "adapter_config.json").exists():
        print(f"warning: the adapter in {model} is not applied; merge it first.", file=sys.stderr)

    def read(name: str, kind: Any) -> Any:
        reader = kind.from_pretrained
        return _read(folder / name, lambda _: reader(folder, trust_remote_code=False))

    # Without a tokenizer_config.json, AutoTokenizer would guess a class and rebuild the tokenizer.
    is_described = (folder / "tokenizer_config.json").exists()
    has_generation = (folder / "generation_config.json").exists()
    parts = (
        read("config.json", transformers.AutoConfig),
        read("tokenizer*", transformers.AutoTokenizer if is_described else PreTrainedTokenizerFast),
        _read(folder / "generation_config.json", _generation) if has_generation else None,
    )
    pretrained = _read(folder / "config.json", lambda _: Pretrained(*parts))
    places = {
        name: (folder / shard, name)
        for shard, names in shards.items()
        for name in _read(folder / shard, _names_in)
        # Older checkpoints store the rotary frequencies, which transformers also computes anew.
        if (names is None or name in names) and not name.endswith("rotary_emb.inv_freq")
    }
    weights = StoredWeights(places)
    if pretrained.config.tie_word_embeddings and HEAD in weights:
        places.setdefault(EMBEDDING, places[HEAD])
        if np.array_equal(weights[EMBEDDING], weights[HEAD]):
            del places[HEAD]
        else:  # As transformers does.
            print(f"warning: {model}'s head differs from its embedding: untied.", file=sys.stderr)
            pretrained.settings.tie_word_embeddings = False
            pretrained = dataclasses.replace(pretrained)
    return pretrained, weights


def _names_in(path: Path) -> list[str]:
    with safe_open(path, "numpy") as file:
        return file.keys()


def _download(model: str) -> Path:
    """Only the weights that will be read: a repository may have them in several forms."""
    try:
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", WHOLE]))
        if shards := list(_shards(folder)):
            snapshot_download(model, revision=folder.name, allow_patterns=shards)
    except (OSError, ValueError) as error:
        raise ValueError(f"{model} is not a folder, and the hub can't give it: {error}") from None
    return folder


def _shards(folder: Path) -> dict[str, set[str] | None]:
    """The files that transformers would read, each with the weights that an index assigns it."""

    def named(path: Path) -> str:
        return PreTrainedConfig.get_config_dict(path)[0].get("transformers_weights") or ""

    def indexed(path: Path) -> dict[str, set[str] | None]:
        if not isinstance(files := json.loads(path.read_bytes()).get("weight_map"), dict):
            raise ValueError('it has no "weight_map".')
        return {file: {x for x in files if files[x] == file} for file in sorted({*files.values()})}

    if (folder / "config.json").exists() and (name := _read(folder / "config.json", named)):
        return _read(folder / name, indexed) if name.endswith(".json") else {name: None}
    if (folder / WHOLE).exists():
        return {WHOLE: None}
    if (folder / INDEX).exists():
        return _read(folder / INDEX, indexed)
    return {x.name: None for x in sorted(folder.glob("model-*-of-*[0-9].safetensors"))}


def _generation(path: Path) -> GenerationConfig:
    return GenerationConfig.from_pretrained(path.parent)


def _read(path: Path, reader: Callable[[Path], T]) -> T:
    try:
        return reader(path)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ValueError(f"{path}: {error}") from None


def _shape(settings: Any, end: int) -> llama.Config:
    """Refuses what `llama.decoder` would compute otherwise than transformers does."""

    def require(name: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise ValueError(f"{name} is {value!r}; this example needs {choices}.")

    require("model_type", family := settings.model_type, "llama", "qwen2", "qwen3")
    given, rope = settings.to_dict(), settings.rope_parameters
    require("rope_type", rope["rope_type"], "default", "llama3")
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    require("hidden_act", settings.hidden_act, "silu")
    require("attention_dropout", settings.attention_dropout or 0, 0)
    require("quantization_config", given.get("quantization_config"), None)
    biased = QKV if family == "qwen2" else (*QKV, "o_proj") * settings.attention_bias
    layers = enumerate(settings.layer_types if family != "llama" else ())
    given |= {
        "head_dim": given.get("head_dim") or settings.hidden_size // settings.num_attention_heads,
        "eos_token_id": end,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": rope if rope["rope_type"] == "llama3" else None,
        "biased": biased + MLP * (family == "llama" and settings.mlp_bias),
        "qk_norm": family == "qwen3",
        "windows": {i: settings.sliding_window for i, kind in layers if kind != "full_attention"},
    }
    return llama.Config(**{x.name: given[x.name] for x in dataclasses.fields(llama.Config)})
