"""Arithmetic, logic, reductions, linear algebra and Fourier transforms."""

# ruff: noqa: F403
from .arithmetic import *
from .functions import *
from .logic import *
from .matrices import *
from .reductions import *
from .spectral import *
