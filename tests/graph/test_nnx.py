"""A compiled model as a Flax NNX module."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import graph
from graph import Sequential, ops
from tests.support.closeness import assert_close

from .helpers import graph_of, normal

pytestmark = pytest.mark.usefixtures("unoptimised")

X = normal(16, 3)
MODEL = graph_of(Sequential(ops.BatchNorm1d(3), ops.Dropout(0.2), ops.Linear(3, 1)), X).compile()


def test_it_trains_with_flaxs_optimiser_and_then_evaluates():
    module, target = graph.nnx.Module(MODEL, rngs=nnx.Rngs(0)), X[:, :1] + 2
    optimiser = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimiser):
        loss, gradients = nnx.value_and_grad(lambda m: ((m(X) - target) ** 2).mean())(module)
        optimiser.update(module, gradients)
        return loss

    losses = [float(step(module, optimiser)) for _ in range(20)]
    assert losses[-1] < losses[0] / 5
    params, state = module.weights()
    assert_close(state["0.running_mean"], (1 - 0.9**20) * X.mean(0))
    expected = MODEL.apply(params, state, X)[0]
    assert_close(nnx.view(module, deterministic=True)(X), expected)
    module.eval()
    assert_close((module(X), module.weights()), (expected, (params, state)))
    module.train()
    assert not np.allclose(module(X), module(X))


def test_it_starts_from_a_checkpoint():
    checkpoint = {name: np.full(weight.shape, 0.5) for name, weight in MODEL.weights.items()}
    module = graph.nnx.Module(MODEL, checkpoint=checkpoint)
    module.eval()
    assert_close(module(X), MODEL.apply(*MODEL.load(checkpoint), X)[0])
    with pytest.raises(TypeError, match=r"expected the result of g\.compile"):
        graph.nnx.Module(MODEL.graph)


def test_adapters_that_the_checkpoint_lacks_start_from_rngs():
    checkpoint = {"linear_0.weight": normal(2, 3), "linear_0.bias": normal(2)}
    model = graph.lora(graph_of(ops.Linear(3, 2), X), "linear", rank=1).compile()
    module = graph.nnx.Module(model, rngs=nnx.Rngs(0), checkpoint=checkpoint)
    assert list(module.params) == ["linear_0.lora_A.weight", "linear_0.lora_B.weight"]
    assert_close(module(X), X @ normal(2, 3).T + normal(2))


def test_in_evaluation_it_is_a_pure_function():
    module = graph.nnx.Module(MODEL, rngs=nnx.Rngs(0))
    module.eval()
    assert_close(jax.jit(module)(X), MODEL.apply(*module.weights(), X)[0])


def test_an_op_that_is_always_random_gets_new_keys_in_evaluation():
    model = graph_of(ops.Dropout(training_mode=True), X).compile()
    module = graph.nnx.Module(model, rngs=nnx.Rngs(0))
    module.eval()
    assert not np.allclose(module(X), module(X))
    with pytest.raises(TypeError, match=r"rngs must be like nnx\.Rngs\(0\), got 0"):
        graph.nnx.Module(model, rngs=0)
