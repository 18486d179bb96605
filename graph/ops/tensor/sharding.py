"""Telling XLA's partitioner how a value is split."""

from collections.abc import Collection

import jax
from jax import lax
from jax.sharding import PartitionSpec

from ...op import Array, OnnxValue, OnnxWriter, Op, TensorType


class ShardingConstraint(Op):
    """`x`, split over the mesh as the `PartitionSpec` says, and so is its gradient.

    The axes may be explicit or automatic. Those that a `shard_map` has split already are passed
    over, and without a mesh the op does nothing.
    """

    spec: tuple[str | tuple[str, ...] | None, ...] = ()

    def validate(self) -> None:
        if repeated := [axis for axis in self._axes if self._axes.count(axis) > 1]:
            raise ValueError(f"spec names the axis {repeated[0]!r} twice.")

    @property
    def _entries(self) -> list[tuple[str, ...]]:
        return [(entry,) if isinstance(entry, str) else entry or () for entry in self.spec]

    @property
    def _axes(self) -> list[str]:
        return [axis for entry in self._entries for axis in entry]

    def over(self, axes: Collection[str]) -> PartitionSpec:
        """The spec, with only these axes of the mesh."""
        return PartitionSpec(*(tuple(a for a in x if a in axes) or None for x in self._entries))

    def infer(self, x: TensorType) -> TensorType:
        """Recording needs no mesh, and ignores the one that is set."""
        if x.shape is not None:
            self._require_rank(len(x.shape))
        return TensorType(x.shape, x.dtype, weak_type=x.weak_type)

    def apply(self, x: Array) -> Array:
        self._require_rank(x.ndim)
        if (mesh := jax.sharding.get_abstract_mesh()).empty:
            return x
        if unknown := [axis for axis in self._axes if axis not in mesh.axis_names]:
            raise ValueError(f"the mesh has no axis {unknown[0]!r}, only {mesh.axis_names}")
        if mesh.explicit_axes:  # Only inside a `shard_map`: see `compiler.meshes`.
            x = jax.reshard(x, self.over(mesh.explicit_axes))
        return lax.with_sharding_constraint(x, self.over(mesh.auto_axes)) if mesh.auto_axes else x

    def _require_rank(self, rank: int) -> None:
        if len(self.spec) > rank:
            raise ValueError(f"needs at least {len(self.spec)} axes")

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Identity(x)
