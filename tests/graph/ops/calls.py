"""Calling ops on symbolic tensors, and running what was recorded."""

import functools

import jax
import numpy as np

from graph import Tensor
from tests.graph.helpers import graph_of, normal


def as_function(g, **options):
    apply = functools.partial(g.compile(**options).apply, {}, {})
    return lambda *inputs, **settings: apply(*inputs, **settings)[0]


def recorded(build, *arrays, **options):
    """`build`, recorded for inputs like `arrays`, as a function of such inputs."""
    return as_function(graph_of(build, *arrays), **options)


def run(build, *arrays, **settings):
    """The results of `build` on `arrays`, which must be of the types that were recorded."""
    g = graph_of(build, *arrays)
    results = as_function(g)(*arrays, **settings)
    for edge, result in zip(g.outputs, jax.tree.leaves(results), strict=True):
        tensor = Tensor(g, edge)
        assert (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
    return results


def check_gradient(function, inputs, step, tolerance):
    """Reverse mode against a central difference, as `check_grads` does, but from one program.

    `function` maps a list of arrays to another.
    """

    def like(arrays, seed):
        return [normal(*x.shape, seed=seed + i, dtype=x.dtype) for i, x in enumerate(arrays)]

    def inner(xs, ys):
        return sum(np.vdot(np.float64(x), y) for x, y in zip(xs, ys, strict=True))

    @jax.jit
    def both(inputs):
        outputs, pull_back = jax.vjp(function, inputs)
        return outputs, *pull_back(like(outputs, seed=100))

    def moved(distance):
        outputs, _ = both([x + distance * d for x, d in zip(inputs, direction, strict=True)])
        return inner(outputs, like(outputs, seed=100))

    direction = like(inputs, seed=200)
    slope = (moved(step) - moved(-step)) / (2 * step)
    np.testing.assert_allclose(inner(both(inputs)[1], direction), slope, tolerance, tolerance)
