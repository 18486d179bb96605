"""Unchanged modules of Flax and Equinox under `masked_map`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import errors, nnx

from pallas_ops import masked_map
from tests.pallas_ops.skipping.cases import MASKS, X, assert_same, dense

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]


@pytest.fixture(autouse=True)
def strict_promotion():
    """These libraries need the implicit promotions."""


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(8)(nn.gelu(nn.Dense(12)(nn.LayerNorm()(x))))


class LinenModel(nn.Module):
    """As the manual has it."""

    @nn.compact
    def __call__(self, x, mask):
        block = LinenBlock(name="block")
        if self.is_initializing():
            return block(x)
        block, variables = block.unbind()
        return masked_map(lambda x: block.apply(variables, x), x, mask=mask)


def of_nnx():
    rngs = nnx.Rngs(0)
    layers = nnx.RMSNorm(8, rngs=rngs), nnx.Linear(8, 12, rngs=rngs), nnx.gelu
    block = nnx.Sequential(*layers, nnx.LoRALinear(12, 8, lora_rank=2, rngs=rngs))
    definition, params = nnx.split(block)
    return params, lambda params: nnx.merge(definition, params)


def of_linen():
    return LinenBlock().init(jax.random.key(0), X), lambda p: lambda x: LinenBlock().apply(p, x)


def of_equinox():
    layers = [eqx.nn.LayerNorm(8), eqx.nn.MLP(8, 8, 12, 2, jax.nn.gelu, key=jax.random.key(0))]
    params, static = eqx.partition(eqx.nn.Sequential(layers), eqx.is_array)
    return params, lambda p: jnp.vectorize(eqx.combine(p, static), signature="(d)->(d)")


@pytest.mark.parametrize("make", [of_nnx, of_linen, of_equinox])
def test_values_and_two_orders_of_gradients(make):
    params, bind = make()

    def derivatives(mapped):
        def loss(params, x, mask):
            return jnp.sin(mapped(bind(params), x, mask)).sum()

        def penalty(*arguments):
            first = jax.value_and_grad(loss, (0, 1))(*arguments)
            return sum((x**2).sum() for x in jax.tree.leaves(first[1])), first

        return jax.jit(jax.grad(penalty, (0, 1), has_aux=True))

    def skipping(f, x, mask):
        return masked_map(f, x, mask=mask, chunk_size=5)

    ours, plain = derivatives(skipping), derivatives(dense)
    first_order = jax.jit(jax.grad(lambda p, mask: jnp.sin(skipping(bind(p), X, mask)).sum()))
    for mask in MASKS.values():
        want = plain(params, X, mask)
        assert_same(ours(params, X, mask), want, 1e-4)
        assert_same(first_order(params, mask), want[1][1][0])


def test_inside_a_linen_module():
    mask = MASKS["ragged"]
    params = LinenModel().init(jax.random.key(0), X, mask)

    def plain(params):
        return dense(
            lambda x: LinenBlock().apply({"params": params["params"]["block"]}, x), X, mask
        )

    got = jax.jit(jax.grad(lambda params: jnp.sin(LinenModel().apply(params, X, mask)).sum()))(
        params
    )
    assert_same(got, jax.jit(jax.grad(lambda params: jnp.sin(plain(params)).sum()))(params))


def test_inside_the_transforms_of_nnx():
    block, mask = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), MASKS["left-padded"]
    got = nnx.jit(nnx.grad(lambda block: jnp.sin(masked_map(block, X, mask=mask)).sum()))(block)
    assert_same(got, nnx.grad(lambda block: jnp.sin(dense(block, X, mask)).sum())(block))


@pytest.mark.parametrize(
    "make", [lambda: nnx.BatchNorm(8, rngs=nnx.Rngs(0)), lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0))]
)
def test_a_module_may_not_change_its_state(make):
    module = make()
    before = jax.tree.leaves(nnx.state(module))
    with pytest.raises(errors.TraceContextError) as error:
        masked_map(module, X, mask=MASKS["all"])
    assert "f may change no state" in error.value.__notes__[-1]
    assert all(x is y for x, y in zip(before, jax.tree.leaves(nnx.state(module)), strict=True))
    module.eval()
    assert_same(masked_map(module, X), module(jnp.asarray(X)))


def test_new_statistics_of_linen_are_refused():
    norm = nn.BatchNorm(use_running_average=False)
    variables = norm.init(jax.random.key(0), X)
    with pytest.raises(ValueError, match="mixes rows"):
        masked_map(lambda x: norm.apply(variables, x, mutable=["batch_stats"]), X)
