"""Names the shardings that XLA's partitioner gives a function's operands.

After a reshape, one mesh axis can split two dimensions, or only half split one. No `PartitionSpec`
says that, so such an axis is factored into *sub-axes*, as Shardy calls them.
"""

from collections.abc import Sequence

import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def with_named_shardings(
    mesh: Mesh, operands: Sequence[ShapeDtypeStruct]
) -> tuple[Mesh, list[ShapeDtypeStruct]]:
    """A mesh of the same devices, and the operands on it. A split with no name is left out."""
    if mesh.empty:  # The program names no mesh.
        mesh = Mesh(sorted(operands[0].sharding.device_set, key=lambda d: d.id), ("all",))
    offsets = [_offsets(mesh, x) for x in operands]
    sizes: dict[str, int] = {}
    for axis, (name, size) in enumerate(mesh.shape.items()):
        if all(_stride(x, axis) is not None for x in offsets):
            sizes[name] = size
        else:
            sizes |= {f"{name}:{i}": factor for i, factor in enumerate(_prime_factors(size))}
    mesh = Mesh(mesh.devices.reshape(*sizes.values()), tuple(sizes))
    shardings = (NamedSharding(mesh, _spec(mesh, x)) for x in operands)
    return mesh, [x.update(sharding=s) for x, s in zip(operands, shardings, strict=True)]


def _offsets(mesh: Mesh, x: ShapeDtypeStruct) -> np.ndarray:
    """`[*mesh, x.ndim]`: where each device's part starts, in an array that splits evenly."""
    parts = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    starts = [[index.start or 0 for index in parts[device]] for device in mesh.devices.flat]
    return np.reshape(starts, (*mesh.devices.shape, x.ndim))


def _stride(offsets: np.ndarray, axis: int) -> np.ndarray | None:
    """How far a step along a mesh axis moves, if it always moves alike and in one dimension."""
    steps = np.diff(offsets, axis=axis)
    if not steps.size:
        return np.zeros(offsets.shape[-1], int)
    first = steps.reshape(-1, offsets.shape[-1])[0]
    return first if (steps == first).all() and np.count_nonzero(first) <= 1 else None


def _spec(mesh: Mesh, x: ShapeDtypeStruct) -> PartitionSpec:
    offsets = _offsets(mesh, x)
    strides = {name: _stride(offsets, axis) for axis, name in enumerate(mesh.axis_names)}

    def major_to_minor(dimension: int) -> tuple[str, ...] | None:
        along = {name: s[dimension] for name, s in strides.items() if s is not None}
        return tuple(sorted(filter(along.get, along), key=lambda name: -along[name])) or None

    return PartitionSpec(*map(major_to_minor, range(x.ndim)))


def _prime_factors(n: int) -> list[int]:
    factor = next((k for k in range(2, n + 1) if n % k == 0), None)
    return [] if factor is None else [factor, *_prime_factors(n // factor)]
