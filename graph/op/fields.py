"""Coercing an op's fields to their annotated types, and comparing them by their bits."""

import dataclasses
import operator
import struct
import types
import typing
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .values import STRING

if TYPE_CHECKING:
    DType = Any
else:
    DType = np.dtype

#: A size or a count, which the op's constructor checks.
PositiveInt = Annotated[int, "positive"]


def as_dtype(dtype: Any) -> np.dtype:
    if dtype is None:  # NumPy would read it as float64.
        raise TypeError("None is not a dtype")
    return STRING if dtype is str or str(dtype) in ("str", "string") else jnp.dtype(dtype)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def coerce(value: Any, annotation: Any) -> Any:
    """`value` as the first alternative of `annotation` that holds it without loss."""
    for alternative in alternatives(annotation):
        try:
            return _coerce_to(value, alternative)
        except (TypeError, ValueError):
            continue
    raise TypeError(annotation)


def _coerce_to(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    is_text = isinstance(value, str | bytes)
    if annotation is bool and np.ndim(value) == 0 and value in (0, 1):
        return bool(value)
    if annotation is int:
        return operator.index(value)
    if annotation is float and not is_text and np.ndim(value) == 0:
        return float(value)
    if annotation is np.dtype:
        return as_dtype(value)
    if np.ndarray in (annotation, origin) and value is not None:
        array = np.array(value)
        array.flags.writeable = False
        return array
    if origin is Literal:
        return arguments[arguments.index(value)]
    if origin in (tuple, Sequence) and not is_text:
        items = tuple(value)
        if origin is Sequence or arguments[-1] is ...:
            arguments = arguments[:1] * len(items)
        return tuple(coerce(*pair) for pair in zip(items, arguments, strict=True))
    if annotation is Any or isinstance(value, origin or annotation):
        return value
    raise TypeError(annotation)


def describe(annotation: Any) -> str:
    """An annotation as an error message spells it."""
    words: list[str] = []
    for alternative in alternatives(annotation):
        if typing.get_origin(alternative) is Literal:
            words += map(repr, typing.get_args(alternative))
        elif alternative is type(None):
            words.append("None")
        else:
            words.append(str(alternative) if typing.get_args(alternative) else alternative.__name__)
    return " or ".join(words)


def bits(value: Any) -> Any:
    """A key that tells `1` from `1.0` and `0.0` from `-0.0`, and holds NaN equal to itself."""
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        content = tuple(array.flat) if array.dtype == object else array.tobytes()
        return array.dtype, array.shape, content
    if isinstance(value, tuple | list):
        return type(value), *map(bits, value)
    if isinstance(value, slice):
        return slice, bits((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return dict, bits(list(value.items()))
    if dataclasses.is_dataclass(value) and type(value).__hash__ is None:
        return type(value), bits(vars(value))
    return type(value), value if isinstance(value, Hashable) else id(value)
