"""Text that any machine has, and pretrained models' hidden states for it."""

import gettext
import inspect
import pydoc_data.topics
import sysconfig
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 256
LANGUAGES = "de", "fr", "es", "ru", "ja", "zh_CN", "vi", "pl"


class States(NamedTuple):
    hidden: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    labels: np.ndarray


def prose() -> list[str]:
    """Python's language reference."""
    return sorted(set(pydoc_data.topics.topics.values()), key=lambda x: (-len(x), x))


def code() -> list[str]:
    """The top level of its standard library."""
    return [x.read_text("utf-8") for x in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def translations(language: str) -> str:
    """APT's messages, as Debian and Ubuntu install them."""
    catalogue = vars(gettext.translation("apt", "/usr/share/locale", [language]))["_catalog"]
    return "\n".join(text for key, text in catalogue.items() if key)


def mixed() -> list[str]:
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text("utf-8")
    sources = map(inspect.getsource, (gettext.c2py, inspect.Signature))
    return [*prose()[:4], *sources, licence, translations("de")]


def sequences(name: str, texts: list[str], each: int) -> np.ndarray:
    """Up to `each` rows of `LENGTH + 1` tokens from the start of each text."""
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(name), LENGTH + 1
    ids = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    rows = [x[i * size : (i + 1) * size] for x in ids for i in range(min(each, len(x) // size))]
    return np.array(rows)


def _at_the_head(model: torch.nn.Module, ids: np.ndarray, labels: np.ndarray) -> States:
    """The states at the positions that have a label."""
    head, found = model.get_output_embeddings(), []

    def intercept(_: object, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        found.append(inputs[0].numpy())
        return inputs[0][:, :1]

    head.register_forward_pre_hook(intercept)
    with torch.no_grad():
        for batch in torch.tensor(ids).split(8):
            model(batch)
    weight, bias = (x if x is None else x.detach().numpy() for x in (head.weight, head.bias))
    return States(np.concatenate(found)[labels >= 0], weight, bias, np.int32(labels[labels >= 0]))


def next_tokens(name: str, texts: list[str], each: int) -> States:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = sequences(name, texts, each)
    return _at_the_head(model, ids[:, :-1], ids[:, 1:])


def masked_tokens(name: str, texts: list[str], each: int) -> States:
    """Every eighth token is hidden."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids, is_masked = sequences(name, texts, each)[:, 1:], np.arange(LENGTH) % 8 == 4
    ids[:, 0], ids[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    inputs = np.where(is_masked, tokenizer.mask_token_id, ids)
    return _at_the_head(model, inputs, np.where(is_masked, ids, -100))
