"""The weights of scanned layers, which a model holds stacked and a checkpoint holds apart."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from ...op import Weight

Stored = TypeVar("Stored", bound=Array | np.ndarray)


class Stacks:
    """Which weights are held together.

    Attributes:
        members: For the name of each stack, those of its layers' weights.
        places: For each of those, its stack and its position there.
    """

    def __init__(self, columns: Iterable[tuple[str, ...]], weights: Mapping[str, Weight]) -> None:
        self.members: dict[str, tuple[str, ...]] = {}
        self.places: dict[str, tuple[str, int]] = {}
        for names in columns:
            # A dict may lack an optional weight or a tied copy, and then it has no whole stack.
            found = (weights[name] for name in names)
            may_lack = any(not x.separate if x.tie else x.optional for x in found)
            if not may_lack and self.places.keys().isdisjoint(names):
                stack = _stack_name(names[0], names[-1])
                while stack in weights:
                    stack += "_"
                self.members[stack] = names
                self.places |= {name: (stack, i) for i, name in enumerate(names)}

    def declared(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """`weights` as they are held. Of a stack, only the shape, dtype and role mean anything."""
        held = {}
        for name, weight in weights.items():
            if name not in self.places:
                tie = weight.tie
                if tie and tie.name in self.places:
                    weight = dataclasses.replace(
                        weight, tie=tie._replace(name=self.places[tie.name][0])
                    )
                held[name] = weight
            elif (stack := self.places[name][0]) not in held:
                shape = len(self.members[stack]), *weight.shape
                held[stack] = Weight(shape, trainable=weight.trainable, dtype=weight.dtype)
        return held

    def stack(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Empties `arrays` as it goes, so that only one stack at a time is held twice."""
        held = {}
        for name in list(arrays):
            stack = self.places[name][0] if name in self.places else None
            if stack is None:
                held[name] = arrays.pop(name)
            elif stack in arrays or (stack in held and name in arrays):
                raise ValueError(f"{name} is given by itself and in {stack}.")
            elif name in arrays:
                if missing := [x for x in self.members[stack] if x not in arrays]:
                    raise ValueError(f"{missing[0]} is missing, so {stack} can't be stacked.")
                held[stack] = _stacked([arrays.pop(x) for x in self.members[stack]])
        return held

    def updated(self, held: Mapping[str, Array], updates: Mapping[str, Array]) -> dict[str, Array]:
        """The entries of `held` that change with `updates`, which may be single layers'."""
        changed = {name: x for name, x in updates.items() if name not in self.places}
        before = Unstacked(held, self)
        for stack in dict.fromkeys(self.places[x][0] for x in updates if x in self.places):
            layers = [updates[x] if x in updates else before[x] for x in self.members[stack]]
            changed[stack] = _stacked(layers)
        return changed

    def unstack(self, held: Mapping[str, Stored]) -> dict[str, Stored]:
        arrays = {}
        for name, x in held.items():
            if name not in self.members:
                arrays[name] = x
            elif x.shape[:1] != (count := len(self.members[name]),):
                raise ValueError(f"{name} has shape {x.shape}, but must hold {count} layers.")
            else:
                arrays.update(zip(self.members[name], _unstacked(x), strict=True))
        return arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Unstacked(Mapping[str, Array]):
    """Held weights by their layers' names. A stack is sliced only when one of those is read."""

    held: Mapping[str, Array]
    stacks: Stacks

    def __getitem__(self, name: str) -> Array:
        if name not in self.stacks.places:
            return self.held[name]
        stack, position = self.stacks.places[name]
        return lax.index_in_dim(self.held[stack], position, keepdims=False)

    def __contains__(self, name: object) -> bool:
        is_member = isinstance(name, str) and name in self.stacks.places
        return (self.stacks.places[str(name)][0] if is_member else name) in self.held

    def __iter__(self) -> Iterator[str]:
        return (x for name in self.held for x in self.stacks.members.get(name, (name,)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def stack_of(self, names: tuple[str, ...]) -> Array | None:
        """The held array that is just these weights, if there is one."""
        stack, _ = self.stacks.places.get(names[0], ("", 0))
        return self.held[stack] if self.stacks.members.get(stack) == names else None


def _stack_name(first: str, last: str) -> str:
    """`layers.0-31.up.weight`, from the names in the first and the last layer."""
    a, b = (re.split(r"(\d+)", name) for name in (first, last))
    if a[::2] != b[::2]:
        return f"{first}-{last}"
    return "".join(x if x == y else f"{x}-{y}" for x, y in zip(a, b, strict=True))


def _known_sharding(x: Array | np.ndarray) -> NamedSharding | None:
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _stacked(arrays: Sequence[Array]) -> Array:
    if sharding := _known_sharding(arrays[0]):
        whole = sharding.update(spec=PartitionSpec(None, *sharding.spec))
        return _placed(jnp.stack, whole)(arrays)
    return jnp.stack(arrays)


def _unstacked(x: Stored) -> Sequence[Stored]:
    if sharding := _known_sharding(x):
        return _placed(jnp.unstack, sharding.update(spec=PartitionSpec(*sharding.spec[1:])))(x)
    return cast(Sequence[Stored], jnp.unstack(x) if isinstance(x, Array) else list(x))


@functools.cache
def _placed(function: jax.stages.Wrapped, sharding: NamedSharding) -> jax.stages.Wrapped:
    return jax.jit(function, out_shardings=sharding)
