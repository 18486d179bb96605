"""Calling ops on symbolic tensors, and running what was recorded."""

import jax
import numpy as np

from graph import Graph


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([7, *shape]).normal(size=shape).astype(dtype)


def recorded(build, *arrays, **options):
    """`build`, recorded for inputs like `arrays`, as a function of such inputs."""
    g = Graph()
    results = build(*(g.input(x.dtype, x.shape) for x in arrays))
    g.output(*(results if isinstance(results, tuple) else [results]))
    model = g.compile(**options)

    def function(*inputs, **settings):
        return model.apply({}, {}, *inputs, **settings)[0]

    return function, results


def run(build, *arrays, **settings):
    """The results of `build` on `arrays`, which must be of the types that were recorded."""
    function, tensors = recorded(build, *arrays)
    results = function(*arrays, **settings)
    for tensor, result in zip(jax.tree.leaves(tensors), jax.tree.leaves(results), strict=True):
        assert tensor.dtype == result.dtype
        assert all(a in (None, b) for a, b in zip(tensor.shape, result.shape, strict=True))
    return results
