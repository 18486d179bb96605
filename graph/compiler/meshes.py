"""Traces a model on a mesh, and leaves it to XLA's partitioner to split what each op computes.

Under explicit axes JAX wants to be told where the result of each gather, reshape or contraction
goes, which a graph doesn't say. So inside a model every axis is automatic.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from .. import ops
from ..ir import Node
from ..op.values import Value

Tree = TypeVar("Tree")


class ModelMesh:
    """The mesh that is set, or else that of some arrays. It is empty on one device."""

    def __init__(self, arrays: object) -> None:
        meshes = (jax.typeof(x).sharding.mesh for x in _arrays(arrays))
        current = jax.sharding.get_abstract_mesh()
        self.outer: AbstractMesh = next((x for x in (current, *meshes) if not x.empty), current)
        #: The axes to make automatic. Inside a `shard_map` JAX couldn't differentiate that.
        self.explicit_axes = () if self.outer.manual_axes else self.outer.explicit_axes
        automatic = dict.fromkeys(self.explicit_axes, AxisType.Auto)
        self.inner = self.outer.update_axis_types(automatic) if automatic else self.outer

    @property
    def hides_shardings(self) -> bool:
        """Whether only the partitioner knows how a weight is split. In `shard_map` it won't say."""
        return bool(self.outer.auto_axes) and not self.outer.manual_axes and self.outer.size > 1

    @contextlib.contextmanager
    def automatic(self, operands: Tree) -> Iterator[Tree]:
        """A block in which no axis is explicit, and the operands as they are typed there."""
        if self.inner.empty:
            yield operands
            return
        with jax.sharding.use_abstract_mesh(self.inner):
            yield self._typed(operands, self.inner, PartitionSpec())

    def like(self, value: Array, original: Array) -> Array:
        """A value from the automatic block, split as an array outside it is."""
        return self._typed(value, self.outer, jax.typeof(original).sharding.spec)

    def result(self, value: Value, producer: Node, inputs: Sequence[Value]) -> Value:
        """A value from the automatic block, with explicit axes again.

        It is split as its constraint says, or else as the input whose leading sizes it shares.
        """

        def spec_of(x: Array) -> PartitionSpec:
            if isinstance(producer.op, ops.ShardingConstraint):
                return producer.op.over(self.explicit_axes)
            shared = [_shared_axes(x, other) for other in _arrays(inputs)]
            return PartitionSpec(*max(shared, key=lambda x: (any(x), len(x)), default=()))

        if not self.explicit_axes:
            return value
        return jax.tree.map(
            lambda x: self._typed(x, self.outer, spec_of(x)) if isinstance(x, Array) else x, value
        )

    def _typed(self, tree: Tree, mesh: AbstractMesh, spec: PartitionSpec) -> Tree:
        if not self.explicit_axes:
            return tree
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: jax.reshard(x, sharding) if isinstance(x, Array) else x, tree)


def _arrays(tree: object) -> Iterable[Array]:
    return (x for x in jax.tree.leaves(tree) if isinstance(x, Array))


def _shared_axes(x: Array, other: Array) -> list[str | tuple[str, ...] | None]:
    """How `other` is split along the leading axes whose sizes `x` has too."""
    axes = zip(x.shape, other.shape, jax.typeof(other).sharding.spec, strict=False)
    return [entry for _, _, entry in itertools.takewhile(lambda axis: axis[0] == axis[1], axes)]
