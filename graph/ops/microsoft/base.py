"""What the op classes of `com.microsoft` share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp

from ...op import Array, OnnxNode, OnnxOp, Op
from ..common import require_shape


class MicrosoftOp(OnnxOp, counts_outputs=True, abstract=True):
    """ONNX has no schema for these operators, so each class says what it does not support."""

    onnx_domain = "com.microsoft"

    #: Attributes that have no field, each with its default, which is the only value that loads.
    unsupported_attributes: ClassVar[Mapping[str, Any]] = {}
    #: Names by position. `apply` leaves them out, so its later inputs move up.
    unsupported_inputs: ClassVar[Mapping[int, str]] = {}
    max_outputs: ClassVar[int] = 1

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        for name, default in cls.unsupported_attributes.items():
            if (value := node.attributes.pop(name, default)) != default:
                raise ValueError(f"{name}={value!r} is not supported")
        for position, name in cls.unsupported_inputs.items():
            if position < len(node.inputs) and node.inputs[position] is not None:
                raise ValueError(f"the input {name} is not supported")
        node.inputs = [x for i, x in enumerate(node.inputs) if i not in cls.unsupported_inputs]
        if node.num_outputs > cls.max_outputs:
            raise ValueError(f"it has {node.num_outputs} outputs; {cls.max_outputs} are supported")
        return super().from_onnx(node)


def required(**inputs: Any) -> list[Any]:
    """Checks inputs that `apply` must default to `None`, since an optional one comes first."""
    for name, value in inputs.items():
        if value is None:
            raise ValueError(f"needs the input {name}")
    return list(inputs.values())


def biased(x: Array, bias: Array | None) -> Array:
    """`x` plus a vector along its last axis."""
    require_shape("bias", bias, x.shape[-1:])
    return x if bias is None else x + bias.astype(x.dtype)


def in_layout(function: Callable[[Array], Array], x: Array, channels_last: bool) -> Array:
    """Applies a function of channels-first arrays."""
    if not channels_last:
        return function(x)
    return jnp.moveaxis(function(jnp.moveaxis(x, -1, 1)), 1, -1)
