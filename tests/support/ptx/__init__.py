"""Executes a compiled kernel's PTX on the CPU, many blocks at once, as NumPy vectors.

Unlike the Pallas interpreter it sees layouts, inline MLIR, libdevice and 32-bit overflow. It checks
bounds, alignment and races, and counts bytes and instructions. Approximate instructions such as
`ex2.approx` are computed exactly, and `div.full` by a reciprocal, so a GPU's errors can be larger.
It has no TMA, `wgmma`, atomics or clusters. A missing arithmetic instruction goes in
`arithmetic.py`.
"""

from .counts import Counts
from .machine import execute
from .races import Fault

__all__ = ["Counts", "Fault", "execute"]
