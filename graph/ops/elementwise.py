"""The base class of the ops that apply one function to each element."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

import pallas_ops

from ..op import Array, Context, OnnxOp, Op, Value
from .folding import fold_elementwise

_NO_CONTEXT = Context()


class Elementwise(Op, abstract=True):
    """An op that is a function of `pallas_ops`, or a scalar `formula` that becomes a kernel.

    It folds at trace time if it has a `numpy_name` or its own `on_host`. A class has the field
    `inplace` where PyTorch's has, so that ported code runs. It changes nothing.
    """

    #: The function of `pallas_ops`. Its keywords are the op's fields.
    function: ClassVar[Callable[..., Array] | None] = None
    #: What `numpy` and `jax.numpy` both call the op.
    numpy_name: ClassVar[str] = ""

    elementwise = has_kernel = True

    def __init_subclass__(cls, **attributes: Any) -> None:
        super().__init_subclass__(**attributes)
        has_numpy_form = bool(cls.numpy_name) or cls.on_host is not Elementwise.on_host
        cls.folds = vars(cls).get("folds", has_numpy_form)

    def formula(self, *scalars: Any) -> Array:
        return getattr(jnp, self.numpy_name)(*scalars)

    def on_host(self, *operands: Any) -> Value:
        return getattr(np, self.numpy_name)(*operands)

    def on_device(self, context: Context, *operands: Any) -> Array:
        if function := type(self).function:
            options = {name: x for name, x in self.settings().items() if name != "inplace"}
            return context.elementwise(function, *operands, **options)
        if self.has_kernel:
            return context.elementwise(kernel_of(self), *operands)
        return self.formula(*operands)

    def compute(self, context: Context, *operands: Value) -> Value:
        """`on_host` if the op folds and the operands are static, else `on_device`."""
        if not self.folds:
            return self.on_device(context, *operands)
        return fold_elementwise(self.on_host, functools.partial(self.on_device, context), *operands)

    def apply(self, x: Array, *, context: Context = _NO_CONTEXT) -> Array:
        return self.compute(context, x)


class Binary(Elementwise, OnnxOp, abstract=True):
    """An `Elementwise` ONNX operator of two tensors that broadcast."""

    def apply(self, a: Array, b: Array, *, context: Context = _NO_CONTEXT) -> Array:
        return self.compute(context, a, b)


@functools.lru_cache(maxsize=1024)  # Equal ops share one kernel, and so one trace.
def kernel_of(op: Elementwise) -> Callable[..., Array]:
    return pallas_ops.elementwise(op.formula, name=op.kind.lower())
