"""An op's inputs and their roles, read from the signature of its `apply`."""

import enum
import inspect
import typing
from typing import Annotated, Any, NamedTuple

import numpy as np
from jax import Array

from .fields import alternatives


class Role(enum.Enum):
    """What an input is to its op. The annotation in `apply` says which."""

    DATA = enum.auto()
    STATIC = enum.auto()
    MAYBE_STATIC = enum.auto()
    SHAPE_ONLY = enum.auto()
    FIXED = enum.auto()
    STATISTIC = enum.auto()


#: Needed at trace time (a shape, axes, pads). Arrives as a NumPy array, with all its 64 bits.
Static = Annotated[np.ndarray, Role.STATIC]
#: Arrives as a NumPy array if it is known at trace time, else as a JAX array.
MaybeStatic = Annotated[Any, Role.MAYBE_STATIC]
#: Only its shape and dtype are read, so the result can be static although this input is not.
ShapeOnly = Annotated[Array, Role.SHAPE_ONLY]
#: An ordinary array, but a loaded initializer here is a constant (a quantisation scale).
Fixed = Annotated[Array, Role.FIXED]
#: An ordinary array, but a loaded initializer here goes in `state` (a running mean). The op's
#: results after the first, if any, are the next values of these inputs.
Statistic = Annotated[Array, Role.STATISTIC]


class Schema(NamedTuple):
    """The signature of an op's `apply`."""

    names: tuple[str, ...]
    roles: tuple[Role, ...]
    required: int
    variadic: bool
    takes_context: bool

    def role(self, position: int) -> Role:
        return self.roles[min(position, len(self.roles) - 1)]


def type_hints(owner: Any) -> dict[str, Any]:
    """Annotations, in which a name that exists only for type checkers stands for anything."""
    missing: dict[str, Any] = {}
    while True:
        try:
            return typing.get_type_hints(owner, localns=missing, include_extras=True)
        except NameError as error:
            missing[str(error.name)] = Any


def schema_of(op_class: type) -> Schema:
    if not hasattr(op_class, "apply"):
        raise TypeError(f"{op_class.__name__} has no apply method.")
    hints = type_hints(op_class.apply)
    parameters = list(inspect.signature(op_class.apply).parameters.values())[1:]
    inputs = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in inputs)
    return Schema(
        names=tuple(p.name for p in inputs),
        roles=tuple(_role(hints.get(p.name)) for p in inputs),
        required=sum(p.default is p.empty for p in inputs) - variadic,
        variadic=variadic,
        takes_context=any(p.name == "context" and p.kind is p.KEYWORD_ONLY for p in parameters),
    )


def _role(annotation: Any) -> Role:
    marks = (m for a in alternatives(annotation) for m in getattr(a, "__metadata__", ()))
    return next((mark for mark in marks if isinstance(mark, Role)), Role.DATA)
