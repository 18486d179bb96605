"""Lazy logits on four devices, under automatic, explicit and manual axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_ops import cross_entropy, lazy_logits, log_probs
from tests.support.closeness import assert_close
from tests.support.tiers import sweep

from .heads import QUANTISED, B, T, V, of_namespace, operands, plain_log_probs, plain_loss

LOGITS = P("data", None, "model")
SPECS = {
    "h": P("data", None, "model"),
    "w": P("model", "data"),
    "q": P("model", "data"),
    "b": P(None, "model"),
    "bias": P("model"),
    "by_class": P("model"),
}
LABELS = np.random.default_rng(0).integers(V, size=(B, T))


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)


def placed(params, mesh):
    return {k: jax.device_put(x, NamedSharding(mesh, SPECS.get(k, P()))) for k, x in params.items()}


def head(p, kind, explicit=False):
    def matmul(x, y, spec=LOGITS):
        return jnp.matmul(x, y, out_sharding=spec if explicit else None)

    weight = p.q.astype(jnp.float32) * p.by_class[:, None] / 200 if kind == "int8" else p.w
    logits = matmul(p.h, weight.T)
    if kind != "plain":
        logits += p.bias + 2 * matmul(matmul(p.h, p.a, P("data")), p.b)
    if kind == "capped":
        logits = p.s * jnp.tanh(logits / p.s)
    if explicit:
        logits = jax.reshard(logits.reshape(-1, V), P("data", "model")).reshape(B, T, V)
    elif not jax.sharding.get_abstract_mesh().empty:
        logits = lax.with_sharding_constraint(logits, LOGITS)
    return logits


def gradients(loss, params):
    weights = {"q": params.pop("q")}
    return jax.jit(jax.value_and_grad(lambda p, fixed: loss(p | fixed)))(params, weights)


LOSSES = {
    "mean": (cross_entropy, plain_loss),
    "by row": tuple(lambda z, y, f=f: jnp.sin(f(z, y)).sum() for f in (log_probs, plain_log_probs)),
}


@sweep(
    axes={"automatic": AxisType.Auto, "explicit": AxisType.Explicit},
    kind=["int8", "capped", "plain"],
    loss=LOSSES,
    slow="axes",
)
@pytest.mark.every_jax
def test_a_mesh_gives_the_values_of_one_device(axes, kind, loss):
    params, mesh = operands() | {"q": QUANTISED}, mesh_of(axes)
    model = of_namespace(lambda p: head(p, kind))
    want = gradients(lambda p: loss[1](model(p)[:, :-1], LABELS[:, 1:]), dict(params))
    lazy = lazy_logits(of_namespace(lambda p: head(p, kind, axes == AxisType.Explicit)))
    with jax.set_mesh(mesh):
        got = gradients(lambda p: loss[0](lazy(p)[:, :-1], LABELS[:, 1:]), placed(params, mesh))
        array = jax.jit(lambda p: lazy(p).to_array())(placed(params, mesh))
    assert_close((got, array), (want, model(params)), 3e-5)


@pytest.mark.every_jax
@pytest.mark.parametrize("run", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("spelling", ["constraint", "out_shardings"])
def test_a_constraint_on_the_logits_splits_the_rows_and_the_classes(run, spelling):
    sharding, p = NamedSharding(mesh_of(AxisType.Auto), LOGITS), operands()

    def model(h, kernel):
        if spelling == "constraint":
            return lax.with_sharding_constraint(jnp.matmul(h, kernel), sharding)
        return jax.jit(jnp.matmul, out_shardings=sharding)(h, kernel)

    hidden, kernel = jax.tree.leaves(run(lazy_logits(model))(p["h"], p["kernel"]))
    assert hidden.addressable_shards[0].data.shape[0] == B // 2
    assert kernel.addressable_shards[0].data.shape[1] == V // 2


@pytest.mark.slow
def test_inside_shard_map():
    model = of_namespace(lambda p: (p.h @ p.w.T + p.h @ p.a @ p.b + p.bias) * p.s)
    specs = dict.fromkeys(operands(), P()) | {"h": P("data"), "w": P("model")}
    specs |= {"b": P(None, "model"), "bias": P("model")}

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=(specs, P("data")), out_specs=P())
    def loss(params, labels):
        logits = lazy_logits(model)(params)
        return lax.pmean(cross_entropy(logits, labels, vocab_axis_name="model"), "data")

    losses = loss, lambda p, labels: plain_loss(model(p), labels)
    assert_close(*(jax.jit(jax.value_and_grad(f))(operands(), LABELS) for f in losses), 3e-5)
