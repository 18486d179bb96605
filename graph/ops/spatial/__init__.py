"""Ops on channels-first data: convolutions, pooling, resizing and detection."""

# ruff: noqa: F403
from .convolution import *
from .detection import *
from .images import *
from .padding import *
from .pooling import *
from .pooling_layers import *
from .resizing import *
from .sampling import *
