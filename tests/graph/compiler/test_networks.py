"""Whole convolutional networks, built from the IR."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from examples.train_cnn import lenet5
from graph import Graph, Sequential, ops
from tests.graph.helpers import normal
from tests.support.layers import conv_norm, random_checkpoint, resnet18


def test_lenet5_records_exact_shapes():
    assert [(node.op.kind, node.shape) for node in lenet5().nodes] == [
        ("Input", (None, 1, 28, 28)),
        ("Conv2d", (None, 6, 28, 28)),
        ("Relu", (None, 6, 28, 28)),
        ("AvgPool2d", (None, 6, 14, 14)),
        ("Conv2d", (None, 16, 10, 10)),
        ("Relu", (None, 16, 10, 10)),
        ("AvgPool2d", (None, 16, 5, 5)),
        ("Flatten", (None, 400)),
        ("Linear", (None, 120)),
        ("Relu", (None, 120)),
        ("Linear", (None, 84)),
        ("Relu", (None, 84)),
        ("Linear", (None, 10)),
        ("LogSoftmax", (None, 10)),
    ]


def unet(shape):
    g = Graph()
    top = ops.Relu()(ops.Conv2d(1, 4, 3, padding=1)(g.input("float32", shape)))
    with g.name_scope("down"):
        middle = Sequential(ops.MaxPool2d(2), ops.Conv2d(4, 8, 3, padding=1), ops.Relu())(top)
    bottom = ops.Conv2d(8, 8, 3, stride=2, padding=1)(middle)
    up = ops.ChannelCat(12)(ops.ConvTranspose(8, 4, 2, stride=2)(bottom), middle)
    up = ops.ChannelCat(16)(ops.UpsampleNearest2d(scale_factor=2)(up), top)
    g.output(ops.Conv2d(16, 2, 1)(up))
    return g


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_one_unet_serves_every_size():
    g = unet((None, 1, None, None))
    assert g.nodes[-1].shape == (None, 2, None, None)
    model = g.compile()
    params = random_checkpoint(model)
    for batch, height, width in [(2, 8, 12), (1, 20, 4)]:
        x = normal(batch, 1, height, width)
        y, _ = model.apply(params, {}, x)
        assert y.shape == (batch, 2, height, width)
        np.testing.assert_array_equal(y, unet(x.shape).compile().apply(params, {}, x)[0])
    with pytest.raises((ValueError, TypeError), match="channelcat_1"):
        model.apply(params, {}, normal(1, 1, 9, 8))


def yolo_block():
    g = Graph()

    def conv(x, name, *settings):
        with g.name_scope(name):
            return ops.Silu()(conv_norm(x, *settings))

    x = conv(g.input("float32", (None, 3, None, None)), "stem", 3, 16, 3, 2)
    kept, attended = ops.ChannelChunk(16, 8, 0)(x), ops.ChannelChunk(16, 8, 8)(x)
    x = ops.ChannelCat(16)(kept, ops.Attention(8, 2, 2)(attended, name="attn"))
    x = conv(ops.UpsampleNearest2d(scale_factor=2)(x), "mix", 16, 8, 1)
    g.output(ops.Conv2d(8, 1, 1)(x, name="head"))
    return g


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_yolo_block_trains_and_optimise_keeps_its_output():
    g = yolo_block()
    model, optimiser = g.compile(), optax.adam(2e-2)
    x = normal(4, 3, 8, 12)
    target = x[:, :1, ::2, ::2].repeat(2, 2).repeat(2, 3)

    def loss(params, state):
        y, state = model.apply(params, state, x, training=True)
        return jnp.mean((y - target) ** 2), state

    def step(carry, _):
        params, state, moments = carry
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(params, state)
        updates, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(params, updates), state, moments), value

    @jax.jit
    def train(params, state):
        return jax.lax.scan(step, (params, state, optimiser.init(params)), length=80)

    first, first_state = jax.device_get(model.load(random_checkpoint(model)))
    (params, state, _), losses = jax.device_get(train(first, first_state))
    assert losses[-1] < 0.05 * losses[0]
    checkpoint = params | state
    assert all((checkpoint[name] != old).any() for name, old in (first | first_state).items())

    optimised = g.optimise()
    kinds = [node.op.kind for node in optimised.nodes]
    assert kinds.count("Conv2dBnSilu") == 2 and "BatchNorm2d" not in kinds
    fused = optimised.compile()
    expected, _ = model.apply(params, state, x)
    np.testing.assert_allclose(fused.apply(*fused.load(checkpoint), x)[0], expected, atol=1e-5)


def test_resnet18_has_the_published_parameter_count():
    g = resnet18()
    params, _ = jax.eval_shape(g.compile().init, jax.random.key(0))
    assert sum(weight.size for weight in params.values()) == 11_689_512
    assert g.nodes[-1].shape == ("batch", 1000)


def test_yolo_block_keeps_an_explicitly_sharded_batch_sharded():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    model = yolo_block().compile()
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(4, 3, 8, 12), jax.P("data"))
        y, _ = jax.eval_shape(model.apply, *jax.eval_shape(model.init, jax.random.key(0)), x)
    assert y.sharding.spec == jax.P("data", None, None, None)
