"""Explicit mesh axes, which make JAX refuse operands that are not split alike."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from ...core.partition import mesh_axes


def spec_of(x: Array) -> tuple[object, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def explicit_mesh(*arrays: Array) -> jax.sharding.AbstractMesh | None:
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def split_like(model: Array, x: Array, axes: int | None = None) -> Array:
    """Under explicit mesh axes, `x` with its first `axes` split as those of `model` are."""
    if mesh := explicit_mesh(model, x):
        return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*spec_of(model)[:axes])))
    return x


def unless_taken(entries: Sequence[object], others: Sequence[object]) -> list[object]:
    """Entries of a `PartitionSpec`, without the mesh axes that `others` use."""
    taken = {axis for entry in others for axis in mesh_axes(entry)}
    return [tuple(x for x in mesh_axes(entry) if x not in taken) or None for entry in entries]
