"""What an op can ask of the run that it is part of."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_ops import Implementation, get_default_implementation

from .application import apply_op
from .values import Value

if TYPE_CHECKING:
    from ..ir import Graph, Node
    from .base import Op

_KERNEL_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def key_for(key: Array, name: str) -> Array:
    """A key that depends only on `key` and `name`."""
    return functools.reduce(jax.random.fold_in, _checksums(name), key)


def _checksums(name: str) -> np.ndarray:
    """Two, because one collides among some tens of thousands of names."""
    return np.array([zlib.crc32(text.encode()) for text in (name, name[::-1])], np.uint32)


@dataclasses.dataclass(frozen=True)
class Context:
    """Passed to an `apply` that has a keyword-only `context` parameter."""

    training: bool = False
    #: What was given to `compile`: `None`, or an implementation of `pallas_ops`.
    implementation: Implementation | None = None
    name: str = ""
    model_key: Array | None = None
    weights: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    updates: dict[str, Array] = dataclasses.field(default_factory=dict)
    captured: Mapping["Graph", list[Value]] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    #: What was given to `mixed_precision`. An op's `product_inputs` arrive in this type.
    compute_dtype: np.dtype | None = None
    #: The nodes that `mixed_precision` leaves alone.
    full_precision: frozenset["Node"] = frozenset()
    #: The bodies of the loops whose steps `checkpoint` computes again.
    recomputed: frozenset["Graph"] = frozenset()
    #: In the body of `scan_layers`, which layer is running, and what each layer has for a `name`.
    layer: Array | None = None
    names_by_layer: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @property
    def can_recompute(self) -> bool:
        """Pallas's interpreter has side effects, which `jax.checkpoint` refuses."""
        return (self.implementation or get_default_implementation()) != "interpret"

    @property
    def key(self) -> Array:
        """This node's random key. Reading it is an error if the model was given none."""
        if self.model_key is None:
            raise ValueError("is random, so model.apply needs key=")
        if names := self.names_by_layer.get(self.name):
            table = jnp.asarray(np.stack([_checksums(f"{name}.{self.prefix}") for name in names]))
            return functools.reduce(jax.random.fold_in, table[self.layer], self.model_key)
        return key_for(self.model_key, f"{self.name}.{self.prefix}")

    def weight(self, name: str, dtype: Any = None) -> Any:
        """One of the op's weights, cast to `dtype`; `None` if the op declares no such weight."""
        weight = self.weights.get(self.prefix + name)
        return weight if weight is None or dtype is None else weight.astype(dtype)

    def update(self, name: str, value: Array) -> None:
        """Sets the next value of a weight that is not trainable."""
        self.updates[self.prefix + name] = jax.lax.stop_gradient(value)

    def call(self, op: "Op", *inputs: Value, scope: str | None = None) -> Any:
        """Applies another op. Its weights are those under `scope`: see `nested_weights`."""
        prefix = f"{self.prefix}{scope}." if scope else self.prefix
        return apply_op(op, inputs, dataclasses.replace(self, prefix=prefix))

    def stands_for(self, op: "Op", *inputs: Value, more_rows: Sequence[Array] = ()) -> None:
        """Tells `skip_padding` that a loss reads the rows that `op` would, in `more_rows` too."""

    def run(self, subgraph: "Graph", *inputs: Value, step: Any = 0) -> tuple[Value, ...]:
        """Evaluates a subgraph held in one of the op's fields, with the values that it captured.

        Static inputs fold, so results may be static too: see `to_device`. A loop passes its `step`,
        which may be traced, to get new random numbers each time. If the subgraph needs the value of
        a traced array, this raises `NotConcreteError`.
        """
        key = None if self.model_key is None else jax.random.fold_in(self.key, step)
        context = dataclasses.replace(
            self,
            name="",
            model_key=key,
            weights={},
            updates={},
            captured={},
            prefix="",
            names_by_layer={},
        )
        return subgraph.evaluate(inputs, self.captured.get(subgraph, []), context)

    def elementwise(self, function: Callable[..., Array], *operands: Any, **options: Any) -> Array:
        """Calls an elementwise function of `pallas_ops` in the form that suits one node.

        This is the reference form, which XLA fuses into its neighbours, unless the model names an
        implementation and there is a kernel for the operands' dtype.
        """
        named = self.implementation if self.suits_kernels(*operands) else None
        return function(*operands, **options, implementation=named or "reference")

    @staticmethod
    def suits_kernels(*operands: Any) -> bool:
        """Whether the arithmetic kernels take the dtype that `operands` promote to."""
        return jnp.result_type(*(x for x in operands if x is not None)).name in _KERNEL_DTYPES
