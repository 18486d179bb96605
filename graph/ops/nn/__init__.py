"""Activations, norms, and the dense and recurrent layers."""

# ruff: noqa: F403
from .activations import *
from .adapters import *
from .blocks import *
from .dense import *
from .gates import *
from .normalisation import *
from .recurrent import *
from .softmax import *
