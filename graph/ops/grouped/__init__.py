"""Matmuls in which each row has the matrix of its group, as a token has its expert's.

`jax.lax.ragged_dot` multiplies every row by every matrix, on a CPU and on a GPU alike.
"""

from .primitive import grouped_linear

__all__ = ["grouped_linear"]
