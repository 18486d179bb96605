"""Losses: the fused ones of `pallas_ops`, and ONNX's."""

# ruff: noqa: F403
from .cross_entropy import *
from .distillation import *
from .likelihood import *
from .log_probs import *
