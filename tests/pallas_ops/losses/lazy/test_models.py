"""Unchanged models of Flax NNX, Linen and Equinox take the steps that they take with optax."""

import functools
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pallas_ops import cross_entropy, lazy_logits
from tests.support.closeness import assert_close
from tests.support.tiers import slow

from .heads import H, V

pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow")  # Tunix does.
TOKENS = np.random.default_rng(0).integers(V, size=(2, 5))


@pytest.fixture(autouse=True)
def strict_promotion():
    """These libraries promote implicitly."""


def plain(model):
    return model


def loss_of(logits):
    if isinstance(logits, jax.Array):
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()
    return cross_entropy(logits[:, :-1], TOKENS[:, 1:])


class Model(nnx.Module):
    def __init__(self, sown="hidden"):
        rngs, self.sown = nnx.Rngs(0), sown
        self.embed = nnx.Embed(V, H, rngs=rngs)
        self.norm = nnx.BatchNorm(H, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.LoRALinear(
            H, V, lora_rank=2, b_initializer=nnx.initializers.normal(1), rngs=rngs
        )

    def __call__(self, tokens, rngs=None):
        hidden = self.dropout(self.norm(self.embed(tokens)), rngs=rngs)
        logits = self.head(hidden)
        if self.sown:
            self.sow(nnx.Intermediate, "seen", {"hidden": hidden, "logits": logits}[self.sown])
        return logits


def numbers(*objects):
    def of(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(of, nnx.state(objects))


GLOBAL = types.SimpleNamespace()


def through_a_global(lazy, model):
    GLOBAL.model = model
    return lazy(lambda: GLOBAL.model(TOKENS))()


CALLS = {
    "itself": lambda lazy, model, rngs: lazy(model)(TOKENS),
    "with rngs": lambda lazy, model, rngs: lazy(model)(TOKENS, rngs=rngs),
    "passed": lambda lazy, model, rngs: lazy(lambda x: x["model"](TOKENS))({"model": model}),
    "closed over": lambda lazy, model, rngs: lazy(lambda: (lambda: model(TOKENS, rngs))())(),
    "method": lambda lazy, model, rngs: lazy(functools.partial(model.__call__, TOKENS))(),
    "global": lambda lazy, model, rngs: through_a_global(lazy, model),
    "nnx.jit": lambda lazy, model, rngs: lazy(nnx.jit(Model.__call__))(model, TOKENS),
    "nnx.remat": lambda lazy, model, rngs: lazy(nnx.remat(Model.__call__))(model, TOKENS),
}


@pytest.mark.parametrize("call", [x if x == "closed over" else slow(x) for x in CALLS])
def test_nnx_state_advances_as_in_a_plain_call(call):
    def two_calls(lazy):
        model, rngs = Model(), nnx.Rngs(dropout=1)
        logits = [CALLS[call](lazy, model, rngs) for _ in range(2)]
        model.eval()  # It can still be changed.
        return logits, numbers(model, rngs)

    (lazy, ours), (logits, theirs) = two_calls(lazy_logits), two_calls(plain)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_close(([x.to_array() for x in lazy], ours), (logits, theirs))


@pytest.mark.slow
@pytest.mark.parametrize("trained", [nnx.Param, nnx.LoRAParam])
def test_nnx_training(trained):
    def train(lazy):
        model = Model(sown=None)
        optimiser = nnx.Optimizer(model, optax.sgd(0.3), wrt=trained)

        @nnx.jit
        def step(model, optimiser):
            def loss(model):
                return loss_of(lazy(model)(TOKENS))

            value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, trained))(model)
            optimiser.update(model, gradients)
            return value

        return [step(model, optimiser) for _ in range(3)], numbers(model)

    assert_close(train(lazy_logits), train(plain))


def test_an_nnx_model_of_an_outer_trace_may_be_read_but_not_changed():
    model = Model(sown=None)
    run = jax.jit(lambda tokens: lazy_logits(model)(tokens).to_array())
    with pytest.raises(Exception, match="different trace level"):
        run(TOKENS)
    model.eval()
    assert_close(run(TOKENS), model(TOKENS))


def test_an_error_leaves_an_nnx_model_as_it_was():
    model, fresh = Model(sown=None), Model(sown=None)
    with pytest.raises(ValueError, match="`exp`"):
        lazy_logits(lambda: jnp.exp(model(TOKENS)))()
    with pytest.raises(ZeroDivisionError):
        lazy_logits(lambda: (model(TOKENS), 1 / 0))()
    assert_close(model(TOKENS), fresh(TOKENS))
    with pytest.raises(ValueError, match="keeps its logits in a variable"):
        lazy_logits(Model(sown="logits"))(TOKENS)


class Linen(nn.Module):
    tied: bool

    @nn.compact
    def __call__(self, tokens, train):
        embed = nn.Embed(V, H)
        hidden = nn.BatchNorm(not train)(nn.Dropout(0.3)(embed(tokens), not train))
        return embed.attend(hidden) / H**0.5 if self.tied else nn.remat(nn.Dense)(V)(hidden)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_linen(tied):
    model, key = Linen(tied), jax.random.key(0)
    variables = jax.jit(lambda: model.init(key, TOKENS, False))()

    def loss(params, lazy):
        options = {"train": True, "rngs": {"dropout": key}, "mutable": "batch_stats"}
        logits, state = lazy(model.apply)(variables | {"params": params}, TOKENS, **options)
        return loss_of(logits), state

    step = jax.jit(jax.value_and_grad(loss, has_aux=True), static_argnums=1)
    assert_close(step(variables["params"], lazy_logits), step(variables["params"], plain))


@pytest.mark.slow
def test_equinox():
    class Equinox(eqx.Module):
        embed: eqx.nn.Embedding
        dropout: eqx.nn.Dropout
        head: eqx.nn.Linear
        scale: jax.Array

        def __call__(self, tokens, key):
            hidden = self.dropout(jax.vmap(self.embed)(tokens), key=key)
            return jax.vmap(self.head)(hidden) * jnp.exp(self.scale)

    keys = jax.random.split(jax.random.key(0))
    layers = (
        eqx.nn.Embedding(V, H, key=keys[0]),
        eqx.nn.Dropout(0.3),
        eqx.nn.Linear(H, V, key=keys[1]),
    )

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def step(model, lazy):
        return loss_of(lazy(jax.vmap(eqx.filter_checkpoint(eqx.filter_jit(model))))(TOKENS, keys))

    model = Equinox(*layers, jnp.float32(0.2))
    assert_close(step(model, lazy_logits), step(model, plain))
