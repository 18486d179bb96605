"""Attention over sequences, and rotary position embeddings.

An op of any layout reaches softmax attention through `dispatch.attention`, with a `Scoring`.
"""

from .linear import LinearAttention
from .multi_head import FlexAttention, MultiHeadAttention
from .rotary import RotaryEmbedding

__all__ = ["FlexAttention", "LinearAttention", "MultiHeadAttention", "RotaryEmbedding"]
