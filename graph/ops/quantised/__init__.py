"""Quantisation, and weights that are packed in a few bits."""

# ruff: noqa: F403
from .linear import *
from .packing import *
