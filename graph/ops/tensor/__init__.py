"""Ops that create, convert, index and rearrange tensors, and those on sequences and strings."""

# ruff: noqa: F403
from .casts import *
from .creation import *
from .gathering import *
from .masked import *
from .randomness import *
from .searching import *
from .sequences import *
from .strings import *
from .structure import *
