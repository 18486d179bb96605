"""What an op is: an immutable configuration, and one method that gives its meaning.

    class Tile(OnnxOp):
        '''Repeats `x` along each axis.'''

        def apply(self, x: Array, repeats: Static) -> Array:
            return jnp.tile(x, repeats.tolist())

This package exports everything that an op's definition needs. `values` says what flows along edges,
and `Context` what an op can ask of the run that it is part of.
"""

from jax import Array

from .base import (
    LinearMap,
    OnnxNode,
    OnnxOp,
    OnnxValue,
    OnnxWriter,
    Op,
    Tie,
    Weight,
    nested_weights,
    normal,
    uniform,
)
from .context import Context
from .fields import DType, PositiveInt
from .pickling import publish
from .schema import Fixed, MaybeStatic, Role, ShapeOnly, Static, Statistic
from .values import (
    STRING,
    NotConcreteError,
    TensorType,
    Value,
    array_module,
    canonical,
    concrete,
    is_static,
    to_device,
    zeros_like_type,
)

__all__ = [
    "STRING",
    "Array",
    "Context",
    "DType",
    "Fixed",
    "LinearMap",
    "MaybeStatic",
    "NotConcreteError",
    "OnnxNode",
    "OnnxOp",
    "OnnxValue",
    "OnnxWriter",
    "Op",
    "PositiveInt",
    "Role",
    "ShapeOnly",
    "Static",
    "Statistic",
    "TensorType",
    "Tie",
    "Value",
    "Weight",
    "array_module",
    "canonical",
    "concrete",
    "is_static",
    "nested_weights",
    "normal",
    "to_device",
    "uniform",
    "zeros_like_type",
]
publish(globals())
