"""Small models for the passes to work on, and ways to look at what they compile to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from examples.lm import llama
from graph import Graph, ops
from tests.graph.helpers import KEY, normal
from tests.support.layers import conv_norm, random_checkpoint


@functools.cache
def decoder(layers=2):
    """A graph, and inputs for it."""
    config = llama.Config(32, 16, 32, layers, 2, 1, 8)
    tokens = np.random.default_rng(0).integers(0, 32, (2, 2, 6), np.int32)
    return llama.loss_graph(config), (*tokens, np.float32(12))


@functools.cache
def resnet():
    """With dropout and running statistics, of which one pair is updated in each block."""
    g = Graph()
    x = g.input("float32", ("batch", 4, 5, 5))
    shared = {
        name: g.parameter(name, (4,), init=1.0, trainable=False)
        for name in ("running_mean", "running_var")
    }
    for block in range(3):
        with g.name_scope(f"layer{block}"):
            y = ops.Dropout(0.3)(ops.Relu()(conv_norm(x, 4, 4, 3)))
            x = x + ops.BatchNorm2d(4)(y, weights=shared)
    g.output(ops.Linear(4, 3)(ops.Flatten()(ops.AdaptiveAvgPool2d(1)(x)), name="fc"))
    return g, (normal(3, 4, 5, 5),)


def loss_of(g, inputs, weights=None):
    """A function from `params` to a number and the next state, and `params` for it."""
    model = g.compile()
    weights = random_checkpoint(model) if weights is None else weights
    params = {name: x for name, x in weights.items() if model.weights[name].trainable}
    state = {name: x for name, x in weights.items() if name not in params}

    def loss(params):
        outputs, following = model.apply(params, state, *inputs, training=True, key=KEY)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(outputs)), following

    return loss, params


def step(g, inputs, weights=None):
    """`((loss, state), gradients)`."""
    loss, params = loss_of(g, inputs, weights)
    return jax.device_get(jax.jit(jax.value_and_grad(loss, has_aux=True))(params))


def equations(g, inputs, weights=None):
    """Every equation of the forward and the backward pass."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    loss, params = loss_of(g, inputs, weights)
    return list(walk(jax.make_jaxpr(jax.grad(loss, has_aux=True))(params).jaxpr))


def operand_types(found, *primitives):
    chosen = [e for e in found if e.primitive.name in primitives]
    return {x.aval.dtype.name for e in chosen for x in e.invars}


def product_types(found):
    return operand_types(found, "dot_general", "conv_general_dilated")


def kept_bytes(g, inputs, weights=None):
    """What the forward pass leaves for the backward pass, other than the weights."""
    loss, params = loss_of(g, inputs, weights)
    residuals = jax.eval_shape(lambda params: jax.vjp(loss, params, has_aux=True)[1], params)
    weights = {x.shape for x in params.values()}
    return sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(residuals) if x.shape not in weights
    )
