"""`LazyLogits` that are made by hand, in each loss, against plain JAX on the array."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from pallas_ops import (
    LazyLogits,
    cross_entropy,
    distillation_loss,
    lazy_logits,
    linear_cross_entropy,
    log_probs,
    token_loss,
)
from tests.support.closeness import assert_close, within
from tests.support.tiers import implementations, sweep

from .heads import QUANTISED, B, H, T, V, as_users_write, operands, plain_log_probs, plain_loss

P = operands()
LOGITS = LazyLogits(P["h"], P["w"], bias=P["bias"], low_rank=[(P["h"] @ P["a"], P["b"].T)])
ARRAY = P["h"] @ (P["w"].T + P["a"] @ P["b"]) + P["bias"]


def full_head(rows, vocab, layout, stored):
    """Operands with every kind of term, and how they become lazy and plain logits."""
    rng = np.random.default_rng(0)
    shapes = {"h": (rows, H), "x": (rows, 2), "b": (vocab, 2), "bias": (vocab,), "scales": (vocab,)}
    params = {name: np.float32(0.5 * rng.normal(size=shape)) for name, shape in shapes.items()}
    weight = jnp.asarray(rng.integers(-2, 3, (vocab, H)), stored)
    params |= {"w": weight} if stored == "float32" else {}
    orient = jnp.transpose if layout == "hv" else jnp.asarray

    def lazy(p, **options):
        terms = {"low_rank": [(p["x"], orient(p["b"]))], "weight_scale": p["scales"]}
        w = orient(p.get("w", weight))
        return LazyLogits(p["h"], w, layout=layout, bias=p["bias"], **terms, **options)

    @as_users_write
    def plain(p):
        w = p.get("w", weight).astype(jnp.float32) * p["scales"][:, None]
        return p["h"] @ w.T + p["x"] @ p["b"].T + p["bias"]

    labels, mask = rng.integers(vocab, size=rows), rng.random(rows) < 0.8
    return params, lazy, plain, labels, mask


def entropy_of(logits):
    return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)


def plain_divergence(student, teacher, beta):
    log_q, log_p = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
    if not beta:
        return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)
    log_m = jnp.logaddexp(log_p + np.log(beta).item(), log_q + np.log(1 - beta).item())
    kl_p, kl_q = ((jnp.exp(x) * (x - log_m)).sum(-1) for x in (log_p, log_q))
    return beta * kl_p + (1 - beta) * kl_q


# Ours and the plain one, of the logits, the teacher's, the labels and the mask.
LOSSES = {
    "mean": (
        lambda z, t, y, m: cross_entropy(z, y, mask=m, logit_scale=0.5, temperature=0.8),
        lambda z, t, y, m: -plain_log_probs(z * 0.5 / 0.8, y).mean(where=m),
    ),
    "log_probs": (
        lambda z, t, y, m: jnp.sin(log_probs(z, y, mask=m)).mean(),
        lambda z, t, y, m: jnp.sin(jnp.where(m, plain_log_probs(z, y), 0)).mean(),
    ),
    "token": (
        lambda z, t, y, m: token_loss(lambda x: x.log_prob * x.entropy / len(y), z, y, mask=m),
        lambda z, t, y, m: (plain_log_probs(z, y) * entropy_of(z)).sum(where=m) / len(y),
    ),
    "KL": (
        lambda z, t, y, m: distillation_loss(z, t, labels=y, mask=m, temperature=2),
        lambda z, t, y, m: (plain_divergence(z / 2, t / 2, 0) - plain_log_probs(z, y)).mean(
            where=m
        ),
    ),
    "JSD": (
        lambda z, t, y, m: distillation_loss(z, t, beta=0.3, mask=m),
        lambda z, t, y, m: plain_divergence(z, t, 0.3).mean(where=m),
    ),
}
# Rows, classes and a chunk: no loop, a GPU's loops, and a CPU's.
SIZES = {"whole": (6, 40, None), "chunks": (22, 40, 4), "blocks": (150, 6100, 64)}


def check_loss(loss, size, layout, stored, softcap):
    *shape, chunk_size = size
    params, lazy, plain, labels, mask = full_head(*shape, layout, stored)

    def cap(z):
        return z if softcap is None else softcap * jnp.tanh(z / softcap)

    def ours(p):
        # What a dropped row holds reaches no gradient.
        spoilt = p | {x: jnp.where(mask[:, None], p[x], jnp.nan) for x in ("h", "x")}
        student = lazy(spoilt, scale=0.7, softcap=softcap, chunk_size=chunk_size)
        return loss[0](student, lazy(p, scale=0.4, softcap=softcap), labels, mask)

    def theirs(p):
        teacher = jax.lax.stop_gradient(cap(0.4 * plain(p)))
        return loss[1](cap(0.7 * plain(p)), teacher, labels, mask)

    got, want = (jax.jit(jax.value_and_grad(f))(params) for f in (ours, theirs))
    assert_close(got, want, within(2e-4, 2e-6))


@sweep(
    loss=LOSSES,
    size=SIZES,
    layout=["vh", "hv"],
    stored=["float32", "int8"],
    softcap=[None, 3.0],
    quick={"loss": "mean", "size": "chunks", "layout": "hv", "stored": "int8", "softcap": 3.0},
    slow=[
        "loss",
        {"loss": "mean", "size": "blocks", "layout": "hv", "stored": "float32", "softcap": None},
    ],
)
@pytest.mark.every_jax
def test_every_term_has_its_gradient(loss, size, layout, stored, softcap):
    check_loss(loss, size, layout, stored, softcap)


@pytest.mark.slow
@implementations("mosaic_gpu")
def test_the_kernels_distil_logits_of_different_scales(implementation):
    check_loss(LOSSES["KL"], SIZES["whole"], "vh", "float8_e4m3fn", 3.0)


@pytest.mark.slow
def test_token_loss_takes_an_array():
    ours, plain = LOSSES["token"]
    labels = np.arange(B * T).reshape(B, T)
    rest = None, labels, labels != 3
    got, want = (
        jax.jit(jax.value_and_grad(lambda z, f=f: f(z, *rest)))(ARRAY) for f in (ours, plain)
    )
    assert_close(got, want)


@pytest.mark.slow
def test_only_the_adapter_is_trained():
    """Each row's gradient is then not its own to scale, though the weight is frozen."""
    params, lazy, plain, labels, mask = full_head(6, 40, "vh", "int8")

    def gradient(loss, logits):
        return jax.jit(jax.grad(lambda b: loss(logits(params | {"b": b}), None, labels, mask)))

    pairs = zip(LOSSES["log_probs"], (lazy, plain), strict=True)
    assert_close(*(gradient(*pair)(params["b"]) for pair in pairs))


@pytest.mark.slow
def test_second_derivatives():
    params, lazy, plain, labels, mask = full_head(6, 40, "hv", "int8")

    def curvature(loss, logits):
        gradient = jax.grad(lambda p: loss(logits(p), None, labels, mask))
        return jax.jit(lambda p: jax.jvp(gradient, [p], [p])[1])(params)

    assert_close(*map(curvature, LOSSES["mean"], (lazy, plain)), 1e-4)


@sweep(dtype=["bfloat16", "float16"], stored=["int8", "float8_e4m3fn"], slow="dtype")
def test_a_quantised_head_in_16_bits_is_as_exact_as_plain_jax(dtype, stored):
    """Unscaled, these logits are too large for float16, and scaled, their gradients too small."""
    hidden, weight = jnp.asarray(300 * P["h"], dtype), jnp.asarray(QUANTISED).astype(stored)
    scales, labels = abs(P["by_class"]) / 3e4, np.arange(B * T).reshape(B, T)

    @as_users_write
    def model(hidden):
        return hidden @ (weight.astype(jnp.float32) * scales[:, None]).astype(hidden.dtype).T

    def results(loss, model, hidden):
        value, gradient = jax.jit(jax.value_and_grad(lambda h: loss(model(h), labels)))(hidden)
        return value, gradient.astype(jnp.float32) * 300

    exact = results(plain_loss, model, hidden.astype(jnp.float32))
    assert_close(
        results(cross_entropy, lazy_logits(model), hidden), exact, 2 * jnp.finfo(dtype).eps
    )


@sweep(shape=[(), (V,), (V, 1), (1, H), (V, 2), (3, 4)], layout=["vh", "hv"], slow="shape")
def test_each_shape_of_scales(shape, layout):
    scales = np.random.default_rng(0).random(shape, np.float32)
    matrix = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    weight = QUANTISED * np.kron(matrix, np.ones((V // matrix.shape[0], H // matrix.shape[1])))
    orient = np.transpose if layout == "hv" else np.asarray
    logits = LazyLogits(P["h"], orient(QUANTISED), layout=layout, weight_scale=orient(scales))
    assert_close(logits.to_array(), P["h"] @ weight.T, 1e-4)


@pytest.mark.slow
def test_a_plain_head_gives_the_bits_of_the_linear_form():
    hidden, labels = jnp.asarray(P["h"], jnp.bfloat16), np.ones((B, T), int)

    def model(h, w):
        return (3 * jnp.tanh(h @ w.astype(h.dtype).T / 3)).astype(jnp.float32)

    losses = (
        lambda h, w: cross_entropy(lazy_logits(model)(h, w), labels),
        lambda h, w: linear_cross_entropy(h, w, labels, softcap=3),
    )
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, P["w"]) for f in losses), 0)


def test_logits_that_the_matmul_widens_stay_wide():
    hidden, kernel = (jnp.asarray(8 * P[x], jnp.bfloat16) for x in ("h", "kernel"))
    labels = np.ones((B, T), int)

    def model(hidden):
        return jnp.matmul(hidden, kernel, preferred_element_type=jnp.float32)

    got = cross_entropy(lazy_logits(model)(hidden), labels)
    assert_close(got, plain_loss(model(hidden), labels))


INDICES = [
    1,
    np.s_[:, :-1],
    np.s_[:, -3:-1, :],
    np.s_[..., ::2, :],
    np.s_[None, ..., 2:9],
    np.s_[1, 2],
    np.s_[...],
    np.s_[0, 1, :, ...],
    np.s_[np.array([1, 0]), np.array([0, 3])],
    np.s_[np.array([1, 0]), None, np.array([0, 3])],
    np.s_[ARRAY[..., 0] > 0, :5],
]


@pytest.mark.every_jax
def test_it_acts_as_the_array():
    uses = [lambda x, index=index: x[index] for index in INDICES]
    uses += [lambda x: x.reshape(-1, V), lambda x: x.reshape((T, 1, B, -1))]
    uses += [lambda x: np.float32(2) * x / -3, lambda x: jnp.float32(0.5) * x, lambda x: x * 0]
    got = jax.jit(lambda logits: [use(logits).to_array() for use in uses])(LOGITS)
    assert_close(got, [use(ARRAY) for use in uses])
    assert [use(LOGITS).shape for use in uses[:7]] == [x.shape for x in got[:7]]
    assert (LOGITS.ndim, LOGITS.size, len(LOGITS)) == (3, ARRAY.size, B)
    assert LOGITS.astype("bfloat16").to_array().dtype == jnp.bfloat16
    assert_close(pickle.loads(pickle.dumps(LOGITS)).to_array(), ARRAY)


LABELS = np.zeros((B, T), int)
CAPPED = LazyLogits(P["h"], P["w"], softcap=3)
MISUSES = {
    "numpy": (np.asarray, "not an array"),
    "asarray": (jnp.asarray, "not an array"),
    "softmax": (jax.nn.softmax, "LazyLogits"),
    "argmax": (lambda x: jnp.argmax(x, -1), "LazyLogits"),
    "method": (lambda x: x.sum(), "no attribute 'sum'.*to_array"),
    "sum": (lambda x: x + 1, "not an array"),
    "product": (lambda x: x * x, "not an array"),
    "equality": (lambda x: x == 0, "not an array"),
    "unpacking": (lambda x: [*x], "not an array"),
    "factors": (lambda x: x * P["bias"], "must be a scalar"),
    "a class": (lambda x: x[..., 0], "classes must stay"),
    "an axis after": (lambda x: x[..., None], "classes must stay"),
    "mask of classes": (lambda x: x[ARRAY > 0], "classes must stay"),
    "too many": (lambda x: x[0, 0, :, :], "too many indices"),
    "flatten": (lambda x: x.reshape(-1), "classes must stay"),
    "integers": (lambda x: x.astype(int), "dtype is"),
    "gradient": (lambda x: pallas_ops.cross_entropy_and_grad(x, LABELS), "not LazyLogits"),
    "as hidden": (lambda x: linear_cross_entropy(x, P["w"], LABELS), "not an array"),
    "soft labels": (lambda x: cross_entropy(x, ARRAY), "LazyLogits need integers"),
    "labels": (lambda x: cross_entropy(x[:, 1:], LABELS), r"logits \(2, 3, 12\) needs"),
    "two caps": (lambda _: log_probs(CAPPED, LABELS, softcap=3), "own soft cap"),
    "one lazy": (lambda x: distillation_loss(x, ARRAY), "only one of"),
    "shapes": (lambda x: distillation_loss(x, x[..., 1:]), "must agree"),
    "traced cap": (lambda x: distillation_loss(x, CAPPED * jnp.float32(2)), "takes a constant"),
    "chunks": (lambda x: x.with_options(chunk_size=0), "chunk_size is 0"),
    "layout": (lambda _: LazyLogits(P["h"], P["kernel"]), r"needs \(V, 8\)"),
    "no layout": (lambda _: LazyLogits(P["h"], P["w"], layout="t"), "layout is 't'"),
    "bias": (lambda _: LazyLogits(P["h"], P["w"], bias=P["a"]), "bias has shape"),
    "pair": (lambda _: LazyLogits(P["h"], P["w"], low_rank=(P["h"], P["b"])), "must be a pair"),
    "factor": (lambda _: LazyLogits(P["h"], P["w"], low_rank=[(P["h"], P["b"])]), "needs"),
    "blocks": (lambda _: LazyLogits(P["h"], P["w"], weight_scale=P["a"]), "divide the weight's"),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("case", MISUSES)
def test_any_other_use_is_an_error(case):
    use, message = MISUSES[case]
    for run in lambda f, x: f(x), jax.eval_shape:
        with pytest.raises((TypeError, ValueError, IndexError, AttributeError), match=message):
            run(use, LOGITS)
