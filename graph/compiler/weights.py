"""Making a model's weights: from their initializers or from a checkpoint, on one device or many."""

import functools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from ..ir.signature import defaults, unknown_weights, weight_problems
from ..op import Weight
from ..op.context import key_for
from ..op.fields import bits
from ..op.values import canonical, to_device
from ..passes.naming import listing
from ..passes.scanning import Stacks
from .placement import placed

Shardings = Mapping[str, NamedSharding]


class WeightMaker:
    """Makes one weight at a time, each where it belongs, so that nothing holds them all."""

    def __init__(
        self, declared: Mapping[str, Weight], stacks: Stacks, shardings: Shardings | None
    ) -> None:
        self.declared, self.stacks = declared, stacks
        self.shardings = {} if shardings is None else self._by_layer(shardings)
        self._programs: dict[Hashable, jax.stages.Wrapped] = {}

    def _by_layer(self, shardings: Shardings) -> dict[str, Sharding]:
        is_dict = isinstance(shardings, Mapping)
        if not (is_dict and all(isinstance(x, NamedSharding) for x in shardings.values())):
            raise TypeError(
                "shardings must map each weight's name to a NamedSharding, as the result of "
                f"model.shardings(mesh, rules) does; got {shardings!r}."
            )
        held = self.stacks.declared(self.declared)
        problems = [f"{name} is missing" for name in held if name not in shardings]
        problems += [
            f"{name} is not a weight of the model" for name in shardings if name not in held
        ]
        found: dict[str, Sharding] = {}
        for name, sharding in shardings.items():
            if name not in self.stacks.members:
                found[name] = sharding
            elif any(sharding.spec[:1]):
                problems.append(f"{name} is split along its layers, which a scan takes in turn")
            else:
                layer = sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
                found |= dict.fromkeys(self.stacks.members[name], layer)
        if problems:
            raise ValueError(f"The shardings do not fit the model:{listing(problems)}")
        return found

    def initial(self, name: str, key: Array | None) -> Array:
        weight, sharding = self.declared[name], self.shardings.get(name)
        if not callable(weight.init):
            value = np.asarray(weight.init, weight.dtype)
            if sharding is None:
                return to_device(np.broadcast_to(value, weight.shape))
            return placed(np.broadcast_to(value, weight.shape), sharding)
        if key is None:
            raise ValueError(f"init: {name} is drawn at random, so init needs a key.")
        if sharding is None:
            return _drawn(name, weight, key_for(key, name))
        # Layers share a program. JAX draws the same numbers however the result is split.
        alike = bits(weight.init), weight.shape, weight.dtype, sharding
        if alike not in self._programs:
            draw = functools.partial(_drawn, name, weight)
            self._programs[alike] = jax.jit(draw, out_shardings=sharding)
        try:
            return self._programs[alike](key_for(key, name))
        except jax.errors.JAXTypeError:  # An initializer in NumPy, which can't be traced.
            return placed(_drawn(name, weight, key_for(key, name)), sharding)

    def loaded(
        self, checkpoint: Mapping[str, ArrayLike], key: Array | None, adapters: set[str]
    ) -> dict[str, Array]:
        """Every weight under its layer's name. With a `key`, absent `adapters` are drawn."""
        stacked = {name: checkpoint[name] for name in self.stacks.members if name in checkpoint}
        layers = self.stacks.unstack({name: _readable(x) for name, x in stacked.items()})
        problems = [
            f"{name} is given by itself and in a stack" for name in layers if name in checkpoint
        ]
        arrays = {
            name: self._copy(name, layers.pop(name) if name in layers else checkpoint[name])
            for name in self.declared
            if name in layers or name in checkpoint
        }
        if key is not None:
            arrays |= {name: self.initial(name, key) for name in sorted(adapters - arrays.keys())}
        problems += weight_problems(self.declared, arrays)
        problems += unknown_weights(checkpoint, self.declared, self.stacks.members)
        if problems:
            raise ValueError("\n  ".join(["The checkpoint does not fit the model:", *problems]))
        for name in defaults(self.declared).keys() - arrays.keys():
            arrays[name] = self.initial(name, None)
        for name, weight in self.declared.items():
            if not (weight.tie and weight.tie.name in arrays):
                continue
            if not (weight.separate or name in arrays):
                continue
            original = self._copy(name, weight.tie.read(arrays))
            if weight.separate:
                arrays.setdefault(name, jnp.array(original))
            # A checkpoint may hold both copies. They stay apart only if they differ.
            elif jnp.array_equal(arrays[name], original):
                del arrays[name]
        return arrays

    def _copy(self, name: str, value: ArrayLike) -> Array:
        """A copy of a checkpoint's entry, so that training its source further doesn't change it."""
        array, sharding = _readable(value), self.shardings.get(name)
        if sharding is not None and array.shape == self.declared[name].shape:
            return placed(array, sharding)
        return array if isinstance(array, Array) else to_device(np.array(array))


def _drawn(name: str, weight: Weight, key: Array) -> Array:
    assert callable(weight.init)
    dtype = canonical(weight.dtype)
    value = jnp.asarray(weight.init(key, weight.shape, dtype), dtype)
    if value.shape != weight.shape:
        raise ValueError(f"init: {name} was made with shape {value.shape}, not {weight.shape}.")
    return value


def _readable(value: ArrayLike) -> Array | np.ndarray:
    """A JAX array as it is, and anything else as a NumPy view."""
    if hasattr(value, "detach"):  # A PyTorch tensor: NumPy can't read it in bfloat16.
        return np.asarray(jnp.from_dlpack(value.detach().cpu().contiguous()))
    return value if isinstance(value, Array) else np.asarray(value)
