"""Attention over sequences, and rotary position embeddings.

An op of any layout reaches softmax attention through `dispatch.attention`, with a `Scoring`.
"""
