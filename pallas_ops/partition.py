"""`vmap` and sharding for a call whose rows are independent.

JAX can't see inside a kernel or a hand-blocked loop: left alone, it batches one badly and
all-gathers its operands. `by_rows` tells it that the leading axes may be split at will.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")
MeshAxes: TypeAlias = tuple[str, ...]
# Flat operands to two lists of results: those with a value for each row, and the sums over rows.
_Local: TypeAlias = Callable[..., tuple[list[Array], list[Array]]]


def mesh_axes(entry: Any) -> MeshAxes:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def varying_axes(tree: Any) -> frozenset[str]:
    """Inside `shard_map`, the mesh axes along which any array in `tree` differs."""
    return frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(tree)))


def vary_over(axes: frozenset[str], tree: Tree) -> Tree:
    """`tree`, with each array typed as differing along `axes`."""

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - jax.typeof(x).mat.varying))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def vary_alike(tree: Tree) -> Tree:
    """Gives the operands of a `custom_vjp` one type inside `shard_map`.

    JAX then sums the gradient of an operand that was replicated, as it does for its own ops.
    """
    return vary_over(varying_axes(tree), tree)


def by_rows(
    function: Callable[..., Any],
    operands: Sequence[Any],
    rank: int,
    *,
    interpret: bool = False,
    sums: bool = False,
) -> Any:
    """`function(*operands)`, run on each device's own rows, and once for a whole `vmap`.

    Args:
        function: Accepts any number of leading axes, since `vmap` adds some in front, and closes
            over no array. Every array that it returns has all of the leading axes at full size.
        operands: Pytrees of arrays. The first `rank` axes of each index rows and broadcast where
            they have size 1; the other axes are never split.
        rank: The number of leading axes.
        interpret: Whether `function` runs the interpreter, which automatic sharding can't split.
        sums: If true, `function` returns a pair. The second part holds sums over the `rank` row
            axes, which it lacks, and is added up across devices.
    """
    leaves, structure = jax.tree.flatten(tuple(operands))
    result_structures: list[Any] = []

    def local(*arrays: Array) -> tuple[list[Array], list[Array]]:
        result = function(*jax.tree.unflatten(structure, arrays))
        flat = [jax.tree.flatten(part) for part in (result if sums else (result, None))]
        result_structures[:] = [tree for _, tree in flat]
        return vary_over(varying_axes(arrays), (flat[0][0], flat[1][0]))

    def batchable(mapped: int) -> Any:
        call = custom_vmap(lambda *xs: _shard(local, xs, mapped + rank, mapped, interpret))

        @call.def_vmap
        def _(size: int, batched: list[bool], *arrays: Array) -> Any:
            lifted = [x if has else x[None] for x, has in zip(arrays, batched, strict=True)]
            results = batchable(mapped + 1)(*lifted)
            return results, jax.tree.map(lambda _: True, results)

        return call

    parts = zip(batchable(0)(*leaves), result_structures, strict=True)
    rows, totals = (tree.unflatten(part) for part, tree in parts)
    return (rows, totals) if sums else rows


class _RowSplit:
    """One way to split the leading axes over a mesh: that of the largest operand that has one."""

    def __init__(self, mesh: Any, operands: Sequence[Any], rank: int, mapped: int) -> None:
        self.mapped = mapped
        self.axes: list[MeshAxes] = [()] * rank
        for x in sorted(operands, key=lambda x: -math.prod(x.shape)):
            for axis, entry in zip(range(rank), getattr(x.sharding, "spec", ()), strict=False):
                names = mesh_axes(entry)
                free = not self.axes[axis] and set(names).isdisjoint(itertools.chain(*self.axes))
                if free and x.shape[axis] % math.prod(mesh.shape[name] for name in names) == 0:
                    self.axes[axis] = names
        self.operand_specs = tuple(self._spec(x.shape[:rank]) for x in operands)
        self.row_spec = PartitionSpec(*(names or None for names in self.axes))
        self.sum_spec = PartitionSpec(*self.row_spec[:mapped])

    def _spec(self, shape: Sequence[int]) -> PartitionSpec:
        pairs = zip(self.axes, shape, strict=True)
        return PartitionSpec(*(names if names and size != 1 else None for names, size in pairs))

    def run(self, local: _Local, *arrays: Array) -> tuple[list[Array], list[Array]]:
        rows, totals = local(*arrays)
        summed = tuple(itertools.chain(*self.axes[self.mapped :]))
        return rows, lax.psum(totals, summed) if summed else totals


def _shard(local: _Local, arrays: Sequence[Array], rank: int, mapped: int, interpret: bool) -> Any:
    """Splits over explicit axes, which the types show, and leaves the others to the compiler."""
    types = [jax.typeof(x) for x in arrays]
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if not interpret and (mesh.empty or mesh.auto_axes):
        local = _shard_automatically(local, rank, mapped)
    if not mesh.explicit_axes:
        return local(*arrays)
    split = _RowSplit(mesh, types, rank, mapped)
    run = functools.partial(split.run, local)
    results = split.row_spec, split.sum_spec
    return on_each_device(run, arrays, mesh, split.operand_specs, results)


def on_each_device(
    function: Callable[..., Any], operands: Sequence[Any], mesh: Any, in_specs: Any, out_specs: Any
) -> Any:
    """`shard_map` over the explicit axes of `mesh`, after moving the operands to `in_specs`."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), tuple(in_specs))
    used = {name for spec in jax.tree.leaves(in_specs) for x in spec for name in mesh_axes(x)}
    # Naming no axis means all of them, less any that an enclosing `vmap` is sharded over.
    whole_mesh = len(mesh.explicit_axes) == len(mesh.axis_names)
    if not whole_mesh and not used:
        return function(*operands)
    return jax.shard_map(
        function,
        mesh=mesh,
        axis_names=set() if whole_mesh else used,
        in_specs=tuple(in_specs),
        out_specs=out_specs,
    )(*jax.reshard(tuple(operands), shardings))


def _shard_automatically(local: _Local, rank: int, mapped: int) -> _Local:
    row_results = 0

    @custom_partitioning
    def call(*arrays: Array) -> tuple[list[Array], list[Array]]:
        nonlocal row_results
        rows, totals = local(*arrays)
        row_results = len(rows)
        return rows, totals

    def rule(mesh: Any, operand_types: Any, result_types: Any) -> str:
        """Einsum notation in which only the row axes are shared."""
        unique = (f"own{i}" for i in itertools.count())

        def factors(shape: Sequence[int], shared: int) -> str:
            return " ".join(
                f"row{axis}" if axis < shared and size != 1 else next(unique)
                for axis, size in enumerate(shape)
            )

        operands = [factors(x.shape, rank) for x in operand_types]
        results = [
            factors(x.shape, rank if i < row_results else mapped)
            for i, x in enumerate(result_types)
        ]
        return f"{', '.join(operands)} -> {', '.join(results)}"

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        if mesh.empty:  # The program names no mesh, so there are no axes to split or sum over.
            mesh = jax.sharding.Mesh(
                sorted(operands[0].sharding.device_set, key=lambda d: d.id), ("all",)
            )
        split = _RowSplit(mesh, operands, rank, mapped)
        rows, totals = results

        def run(*arrays: Array) -> tuple[list[Array], list[Array]]:
            # This is traced while compiling. The caller's mesh would put shardings in its types.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return split.run(local, *arrays)

        return (
            mesh,
            run,
            (
                [NamedSharding(mesh, split.row_spec)] * len(rows),
                [NamedSharding(mesh, split.sum_spec)] * len(totals),
            ),
            tuple(NamedSharding(mesh, spec) for spec in split.operand_specs),
        )

    call.def_partition(partition=partition, sharding_rule=rule)
    return call
