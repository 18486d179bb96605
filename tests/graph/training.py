"""One training step of a graph, scanned or not, on one device or on a mesh."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.graph.helpers import KEY

AXIS_TYPES = {
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "automatic": (AxisType.Auto, AxisType.Auto),
    "mixed": (AxisType.Explicit, AxisType.Auto),
    "mixed_reversed": (AxisType.Auto, AxisType.Explicit),
}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), AXIS_TYPES[kind])


def by_rows(mesh, *inputs):
    return [jax.device_put(x, NamedSharding(mesh, P(*["data"][: x.ndim]))) for x in inputs]


def assert_split_alike(got, want):
    for name, x in want.items():
        assert got[name].sharding.is_equivalent_to(x.sharding, x.ndim), name


def results(g, checkpoint, inputs, mesh=None, rules=None, sets_mesh=True):
    """The outputs, the next state and the gradients, by the names in `checkpoint`.

    A scan that falls back is an error, as is a gradient or a statistic that is split otherwise
    than its weight.
    """
    model = g.compile()
    params, state = model.load(checkpoint, KEY, shardings=mesh and model.shardings(mesh, rules))

    def loss(params, state, inputs):
        outputs, state = model.apply(params, state, *inputs, training=True, key=KEY)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(outputs)), (outputs, state)

    context = jax.set_mesh(mesh) if mesh and sets_mesh else contextlib.nullcontext()
    with context, warnings.catch_warnings():
        warnings.filterwarnings("error", "scan_layers")
        inputs = by_rows(mesh, *inputs) if mesh else inputs
        step = jax.jit(jax.grad(loss, has_aux=True))
        gradients, (outputs, following) = step(params, state, inputs)
    if mesh:
        assert_split_alike(gradients | following, params | state)
    following, gradients = jax.device_get((following, gradients))
    return jax.device_get(outputs), model.unstack(following), model.unstack(gradients)
