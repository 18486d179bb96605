"""Runs a function on each device's part of its operands, under any kind of mesh axis.

JAX can't see into a kernel or a hand-blocked loop, and would all-gather their operands.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from .cache_key import keyed_by
from .sub_axes import with_named_shardings

Tree = TypeVar("Tree")
PyTree: TypeAlias = Any  # Of arrays, with a structure that depends on the call.
MeshAxes: TypeAlias = tuple[str, ...]


class Signature(NamedTuple):
    """Names the dimensions of a function's arrays, with a string for each array or whole pytree.

    "n" comes first, and stands for the `rank` axes of rows, which may be split at will. "v" is the
    vocabulary, which may be split too. Other letters, and further dimensions, are gathered. A
    result that starts with "+" is a partial sum, to be added up over the devices that split what
    it lacks. A result ends up sharded like the operand that has the same letters.
    """

    operands: tuple[Any, ...]
    results: Any
    rank: int
    mapped: int = 0  # Axes that `vmap` has put in front of every array.

    def names(self, dims: str) -> list[str]:
        """A name for each axis."""
        dims = dims.lstrip("+")
        leading = self.mapped + self.rank * ("n" in dims)
        letters = [x if x == "v" else f"{dims}_{x}" for x in dims.lstrip("n")]
        return [f"n{i}" for i in range(leading)] + letters

    @property
    def has_vocab(self) -> bool:
        return any("v" in dims for dims in jax.tree.leaves(self.operands))


class Shard(NamedTuple):
    """What a function of the vocabulary is told about its device's part."""

    axis_name: MeshAxes = ()  # The mesh axes that split the vocabulary.
    row_devices: int = 1  # How many devices split the rows.
    # For the letters of each sum, the first dimension along which it is reduce-scattered.
    scattered: tuple[tuple[str, int], ...] = ()


def dims_of(prefix: Any, arrays: Any) -> Any:
    """A signature's string for each of `arrays`."""
    return jax.tree.broadcast(prefix, arrays)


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


def sharded_as(operand: Array, x: Array) -> Array:
    """Under explicit axes, `x` split as `operand` is, as a `custom_vjp`'s gradient must be."""
    wanted, given = jax.typeof(operand).sharding, jax.typeof(x).sharding
    mesh = given.mesh if wanted.mesh.empty else wanted.mesh
    if not mesh.explicit_axes or given.spec == wanted.spec:
        return x
    return jax.reshard(x, NamedSharding(mesh, wanted.spec))


class _Layout:
    """One way to split the rows and the vocabulary over a mesh, chosen from the operands' own."""

    def __init__(self, mesh: Any, signature: Signature, operands: Any) -> None:
        self.mesh, self.signature = mesh, signature
        self.sizes: dict[str, int] = {}
        self.given: dict[str, MeshAxes] = {}  # How each dimension arrives.
        self.split: dict[str, MeshAxes] = {}  # How the function has it.
        dims = dims_of(signature.operands, operands)
        # Rows come before a weight's classes, and a large operand before a small one.
        pairs = zip(jax.tree.leaves(dims), jax.tree.leaves(operands), strict=True)
        for letters, x in sorted(pairs, key=lambda x: ("n" not in x[0], -math.prod(x[1].shape))):
            spec = itertools.chain(getattr(x.sharding, "spec", ()), itertools.repeat(None))
            for name, size, entry in zip(signature.names(letters), x.shape, spec, strict=False):
                self.sizes[name] = max(size, self.sizes.get(name, 1))
                axes = tuple(axis for axis in mesh_axes(entry) if mesh.shape[axis] > 1)
                self.given[name] = self.given.get(name) or mesh_axes(entry)
                if "_" not in name and not self.split.get(name):
                    self._try_to_split(name, axes)
        # An axis that splits only what has to be gathered would leave its devices doing the same.
        rows = signature.names("n")[signature.mapped :]
        for name, axes in self.given.items():
            for axis, target in itertools.product(axes, ["v", *rows]):
                if name not in rows and target in self.sizes and mesh.shape[axis] > 1:
                    self._try_to_split(target, (axis,))

        self.operand_specs = jax.tree.map(self._operand_spec, dims, operands)
        self.result_specs = jax.tree.map(self._result_spec, signature.results)

    def _devices(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _divides(self, name: str, axes: MeshAxes) -> bool:
        return self.sizes[name] % self._devices(axes) == 0

    def _try_to_split(self, name: str, axes: MeshAxes) -> None:
        wider = self.split.get(name, ()) + axes
        is_free = set(axes).isdisjoint(itertools.chain(*self.split.values()))
        if is_free and self._divides(name, wider):
            self.split[name] = wider

    def _operand_spec(self, dims: str, x: Any) -> PartitionSpec:
        pairs = zip(self.signature.names(dims), x.shape, strict=False)
        return _spec([self.split.get(name, ()) if size != 1 else () for name, size in pairs])

    def _summed(self, dims: str) -> MeshAxes:
        own = self.signature.names(dims)
        lacking = [axes for name, axes in self.split.items() if name not in own]
        return tuple(itertools.chain(*lacking)) if "+" in dims else ()

    def _scattered(self, dims: str) -> list[MeshAxes]:
        """For each dimension of a sum, the axes over which it is reduce-scattered."""
        summed, result = list(self._summed(dims)), []
        for name in self.signature.names(dims):
            axes = tuple(axis for axis in self.given.get(name, ()) if axis in summed)
            fits = axes and self._divides(name, self.split.get(name, ()) + axes)
            result.append(axes if fits else ())
            summed = [axis for axis in summed if axis not in result[-1]]
        return result

    def _result_spec(self, dims: str) -> PartitionSpec:
        pairs = zip(self.signature.names(dims), self._scattered(dims), strict=True)
        return _spec([self.split.get(name, ()) + scattered for name, scattered in pairs])

    def final_sharding(self, dims: str) -> NamedSharding:
        """Where explicit axes leave a result."""
        entries: list[MeshAxes] = []
        for name in self.signature.names(dims):
            taken = set(itertools.chain(*entries))
            entries.append(tuple(axis for axis in self.given.get(name, ()) if axis not in taken))
        return NamedSharding(self.mesh, _spec(entries))

    def _shard(self) -> Shard:
        mapped, scattered = self.signature.mapped, []
        for dims in jax.tree.leaves(self.signature.results):
            along = [i for i, axes in enumerate(self._scattered(dims)[mapped:]) if axes]
            scattered += [(dims.lstrip("+"), i) for i in along[:1]]
        rows = [
            axis for name in self.signature.names("n")[mapped:] for axis in self.split.get(name, ())
        ]
        return Shard(self.split.get("v", ()), self._devices(rows), tuple(scattered))

    def run(self, function: Callable[..., Any], *operands: Any) -> Any:
        def add_up(dims: str, x: Array) -> Array:
            scattered = self._scattered(dims)
            for dimension, axes in enumerate(scattered):
                if axes:
                    x = lax.psum_scatter(x, axes, scatter_dimension=dimension, tiled=True)
            rest = tuple(a for a in self._summed(dims) if a not in itertools.chain(*scattered))
            return lax.psum(x, rest) if rest else x

        options = {"shard": self._shard()} if self.signature.has_vocab else {}
        results = function(*operands, **options)
        return jax.tree.map(add_up, dims_of(self.signature.results, results), results)


def _spec(entries: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in entries))


def partition(
    function: Callable[..., Any], signature: Signature, operands: Any, *, automatic: bool
) -> Any:
    """`function(*operands)` for the whole arrays, computed from each device's parts.

    Explicit axes show in the types. With `automatic`, the compiler asks how to split the others.
    """
    types = jax.tree.map(jax.typeof, operands)
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in jax.tree.leaves(types))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    whole: Any = functools.partial(function, **{"shard": Shard()} if signature.has_vocab else {})
    # Inside `shard_map` the compiler doesn't say how the remaining axes split an operand.
    automatic = automatic and (mesh.empty or mesh.auto_axes) and not mesh.manual_axes
    if automatic:
        whole = _partitioned_by_the_compiler(function, whole, signature)
    if not mesh.explicit_axes:
        return whole(*operands)

    layout = _Layout(mesh, signature, types)
    if automatic:  # Only the compiler knows about both kinds of axis.
        all_auto = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(all_auto):
            results = whole(*jax.reshard(operands, PartitionSpec()))
    else:
        results = _shard_map(layout, function, operands)
    return jax.tree.map(
        lambda dims, x: jax.reshard(x, layout.final_sharding(dims)),
        dims_of(signature.results, results),
        results,
    )


def _shard_map(layout: _Layout, function: Callable[..., Any], operands: Any) -> Any:
    mesh, run = layout.mesh, functools.partial(layout.run, function)
    # Naming no axis means all of them, less any that an enclosing `vmap` is sharded over.
    whole_mesh = len(mesh.explicit_axes) == len(mesh.axis_names)
    used = set(itertools.chain(*layout.split.values()))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), layout.operand_specs)
    operands = jax.reshard(operands, shardings)
    if not whole_mesh and not used:
        return run(*operands)
    results = jax.shard_map(
        run,
        mesh=mesh,
        axis_names=set() if whole_mesh else used,
        in_specs=layout.operand_specs,
        out_specs=layout.result_specs,
        check_vma=False,
    )(*operands)
    return vary_over(varying_axes(operands), results)


def _partitioned_by_the_compiler(
    function: Callable[..., Any], whole: Callable[..., Any], signature: Signature
) -> Callable[..., Any]:
    flat_dims: list[list[str]] = []

    @custom_partitioning
    def call(operands: Any) -> Any:
        results = jax.jit(whole)(*operands)  # `custom_partitioning` itself takes no constants.
        pairs = (signature.operands, operands), (signature.results, results)
        flat_dims[:] = [jax.tree.leaves(dims_of(*pair)) for pair in pairs]
        return results

    def rule(mesh: Any, *types: Any) -> str:
        """Einsum notation, along which the compiler propagates shardings."""
        unique = (f"own{i}" for i in itertools.count())

        def factors(dims: str, x: Any) -> str:
            pairs = itertools.zip_longest(signature.names(dims), x.shape)
            return " ".join(name if name and size != 1 else next(unique) for name, size in pairs)

        sides = zip(flat_dims, types, strict=True)
        return " -> ".join(", ".join(map(factors, *side)) for side in sides)

    def split(mesh: Any, operands: Any, results: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands[0])
        mesh, leaves = with_named_shardings(mesh, leaves)
        layout = _Layout(mesh, signature, jax.tree.unflatten(tree, leaves))

        def run(operands: Any) -> Any:
            # This is traced while compiling. The caller's mesh would put shardings in its types.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return layout.run(function, *operands)

        specs = dims_of(layout.result_specs, results), (layout.operand_specs,)
        return mesh, run, *jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    call.def_partition(partition=split, sharding_rule=rule, decode_shardings=False)
    return lambda *operands: call(keyed_by(lambda xs: jax.jit(whole)(*xs), operands))
