"""Has XLA's partitioner split an array as it splits another, which automatic axes don't show.

JAX's own `shard_alike` puts all the arrays of one shape in one group, and keeps none replicated.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import Mesh, Sharding

from ..op.values import is_float
from ..ops.attention.primitives import linear_call


def splitting_gradients_alike(weights: dict[str, Array]) -> dict[str, Array]:
    """The same weights, whose gradients will be split as they are."""
    return {
        name: _with_gradient_alike(x) if is_float(x.dtype) else x for name, x in weights.items()
    }


@jax.custom_jvp
def _with_gradient_alike(weight: Array) -> Array:
    return weight


@_with_gradient_alike.defjvp
def _weight_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def transpose(weight: Array, cotangent: Array) -> list[Array]:
        return [split_like(cotangent, weight)]

    return primals[0], linear_call(lambda _, tangent: tangent, transpose, primals, tangents)


@jax.custom_jvp
def split_like(x: Array, other: Array) -> Array:
    """`x`, split as `other` is. Its tangents, and a batch of it, are left to the partitioner."""
    return _unless_batched(x, other) if x.ndim else x


@split_like.defjvp
def _split_like_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return split_like(*primals), tangents[0]


@custom_vmap
def _unless_batched(x: Array, other: Array) -> Array:
    return _first(x, other, other)


@_unless_batched.def_vmap
def _batched(size: int, is_batched: Sequence[bool], x: Array, other: Array) -> tuple[Array, bool]:
    return x, is_batched[0]


def _identity(x: Array, source: Array, target: Array) -> Array:
    return x


def _rule(mesh: Mesh, operands: Sequence[mlir.ir.Type], results: object) -> str:
    """`other` reaches what makes `x`, and also the result. `x` itself mustn't reach the result."""
    rank = mlir.ir.ShapedType(operands[0]).rank
    a, b = (" ".join(f"{letter}{axis}" for axis in range(rank)) for letter in "ab")
    return f"{a}, {a}, {b} -> {b}"


def _partition(
    mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], result: object
) -> tuple[Mesh, Callable[..., Array], Sharding, tuple[Sharding, ...]]:
    sharding = operands[2].sharding
    return mesh, _identity, sharding, (sharding,) * 3


_first = custom_partitioning(_identity)
_first.def_partition(partition=_partition, sharding_rule=_rule)
