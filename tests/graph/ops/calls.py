"""Calling ops on symbolic tensors, and running what was recorded."""

import functools

import jax

from graph import Tensor
from tests.graph.helpers import graph_of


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
