"""Where each weight goes on a mesh, and making it there."""

import math
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec, Sharding

from ..ir import Graph
from ..op.values import narrow
from ..passes.naming import compile_pattern, listing

Rules = Mapping[str | re.Pattern[str], PartitionSpec]
Axes = str | Sequence[str]


def weight_specs(
    graph: Graph, mesh: Mesh, rules: Rules, fsdp: Axes | None
) -> dict[str, PartitionSpec]:
    """How each weight of `graph` is split: see `Model.shardings`."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"shardings: mesh must be a jax.sharding.Mesh, got {mesh!r}.")
    if not isinstance(rules, Mapping):
        raise TypeError(f"shardings: rules must map patterns to PartitionSpecs, got {rules!r}.")
    if fsdp is None:
        fsdp = "fsdp" if "fsdp" in mesh.axis_names else mesh.axis_names[:1]
    _require_axes("fsdp", mesh, default := _axes(fsdp))
    patterns = {compile_pattern("shardings: a rule's key", x): spec for x, spec in rules.items()}
    for pattern, spec in patterns.items():
        rule = f"the rule {pattern.pattern!r}"
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"shardings: {rule} must give a PartitionSpec, got {spec!r}.")
        _require_axes(rule, mesh, [axis for entry in spec for axis in _axes(entry)])
    specs, unused, paths = {}, dict(patterns), _paths(graph)
    for name, weight in graph.weights().items():
        found = [x for x in patterns if any(map(x.search, paths[name]))]
        for pattern in found:
            unused.pop(pattern, None)
        if found:
            specs[name] = patterns[found[0]]
            _require_fit(name, weight.shape, found[0], specs[name], mesh)
        else:
            specs[name] = _fsdp_spec(weight.shape, default, mesh)
    for pattern in unused:
        names = listing(", ".join(x) for x in paths.values())
        raise ValueError(f"shardings: {pattern.pattern!r} matches no weight. The weights:{names}")
    return specs


def _paths(graph: Graph) -> dict[str, list[str]]:
    """Each weight's name. An exporter may have lost it, so a matrix also goes by its module's."""
    paths = {name: [name] for name in graph.weights()}
    for node in graph.nodes:
        if node.module and (linear := node.op.linear_map()) and isinstance(linear.weight, int):
            edge = node.inputs[linear.weight]
            for name in graph.nodes[edge.node].weight_names.values() if edge else ():
                if not name.endswith(".weight"):
                    paths[name].append(f"{node.module}.weight")
    return paths


def _axes(entry: Axes | None) -> tuple[str, ...]:
    return (
        tuple(entry) if isinstance(entry, tuple | list) else () if entry is None else (str(entry),)
    )


def _devices(mesh: Mesh, entry: Axes | None) -> int:
    return math.prod(mesh.shape[axis] for axis in _axes(entry))


def _require_axes(subject: str, mesh: Mesh, axes: Sequence[str]) -> None:
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"shardings: {subject} names the axis {axis!r}, but the mesh has {mesh.axis_names}."
            )
        if axes.count(axis) > 1:
            raise ValueError(f"shardings: {subject} names the axis {axis!r} twice.")


def _require_fit(
    name: str, shape: tuple[int, ...], pattern: re.Pattern[str], spec: PartitionSpec, mesh: Mesh
) -> None:
    subject = f"shardings: the rule {pattern.pattern!r} gives {spec} to {name}, of shape {shape}"
    if len(spec) > len(shape):
        raise ValueError(f"{subject}, which has too few axes.")
    for size, entry in zip(shape, spec, strict=False):
        if size % (devices := _devices(mesh, entry)):
            raise ValueError(f"{subject}, but {devices} devices can't share a size of {size}.")


def _fsdp_spec(shape: tuple[int, ...], axes: tuple[str, ...], mesh: Mesh) -> PartitionSpec:
    """Splits the longest axis that divides. A vector is too small to be worth a collective."""
    fitting = [i for i, size in enumerate(shape) if size % _devices(mesh, axes) == 0]
    if not axes or not fitting or sum(size > 1 for size in shape) < 2:
        return PartitionSpec()
    return PartitionSpec(*[None] * max(fitting, key=shape.__getitem__), axes)


def placed(value: Array | np.ndarray, sharding: Sharding) -> Array:
    """`value`, of which every process has the same, with each device given only its own part."""
    if isinstance(value, Array):
        is_traced = isinstance(value, jax.core.Tracer)
        if is_traced or sharding.is_fully_addressable or not value.is_fully_addressable:
            return jax.device_put(value, sharding)
    array = np.asarray(value)
    # A copy, since a CPU device would share the memory of a checkpoint that may change.
    return jax.make_array_from_callback(array.shape, sharding, lambda i: narrow(np.array(array[i])))
