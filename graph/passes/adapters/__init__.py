"""Low-rank adapters (Hu et al. 2021, "LoRA: Low-Rank Adaptation of Large Language Models")."""

from .adding import lora
from .merging import merge_lora
from .names import adapter_names, former_names, renamed

__all__ = ["adapter_names", "former_names", "lora", "merge_lora", "renamed"]
