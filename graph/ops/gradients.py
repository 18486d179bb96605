"""Ops that change only gradients."""

import jax
from jax import lax

from ..op import Op, Value


class StopGradient(Op):
    """Its input, through which no gradient flows: PyTorch's `detach`."""

    folds = True
    differentiable = False

    def apply(self, x: Value) -> Value:
        # Static values stay NumPy arrays, so that they may still decide a shape.
        return jax.tree.map(lambda y: lax.stop_gradient(y) if isinstance(y, jax.Array) else y, x)
