"""Every kind of op under JAX's transforms and its debugging modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as ops
from tests.support.closeness import assert_close
from tests.support.losses import expected_head
from tests.support.tiers import full, implementations, slow, sweep

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("unoptimised")]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6)).astype(np.float32)
WEIGHT, LABELS = RNG.normal(size=(5, 6)).astype(np.float32), np.int32([1, -100, 4, 0])
CLASS_WEIGHTS = RNG.uniform(1, 2, 6).astype(np.float32)


def plain_rows(logits, labels):
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(labels, 0)[:, None], 1)
    return jnp.where(labels >= 0, -chosen[:, 0], 0)


def halves(function):
    return lambda x, y: function(x.astype(jnp.bfloat16)).astype(x.dtype)


def head(x, y, **options):
    return ops.linear_cross_entropy(x, WEIGHT * x[:1], y, chunk_size=2, **options)


def plain_head(x, y):
    return plain_rows(x @ (WEIGHT * x[:1]).T, y)


# Functions of rows and their labels: ours, and the same in plain JAX.
CASES = {
    "silu": (lambda x, y: ops.silu(x), lambda x, y: jax.nn.silu(x)),
    "div": (lambda x, y: ops.div(x, 2 + x[0] ** 2), lambda x, y: x / (2 + x[:1] ** 2)),
    "where": (halves(lambda x: ops.where(x > 0, x, 0)), halves(lambda x: jnp.where(x > 0, x, 0))),
    "masked_select": (
        lambda x, y: ops.masked_select(x, x > 0, size=x.size).sum(),
        lambda x, y: jnp.where(x > 0, x, 0).sum(),
    ),
    "masked_scatter": (
        lambda x, y: ops.masked_scatter(x, x > 0, ops.masked_select(3 * x, x > 0, size=x.size)),
        lambda x, y: jnp.where(x > 0, 3 * x, x),
    ),
    "count_true": (
        lambda x, y: x * ops.count_true(x > 0).astype(x.dtype),
        lambda x, y: x * (x > 0).sum().astype(x.dtype),
    ),
    "cross_entropy": (functools.partial(ops.cross_entropy, reduction="none"), plain_rows),
    "cross_entropy_and_grad": (
        lambda x, y: lax.stop_gradient(ops.cross_entropy_and_grad(x, y)[1]) * x,
        lambda x, y: lax.stop_gradient(jax.grad(lambda x: plain_rows(x, y).sum())(x)) * x,
    ),
    "log_probs": (
        lambda x, y: ops.log_probs(x, y, temperature=2 + x[:, 0] ** 2),
        lambda x, y: -plain_rows(x / (2 + x[:, :1] ** 2), y),
    ),
    "token_loss": (
        lambda x, y: ops.linear_token_loss(
            lambda token, a: a * token.log_prob * x[0, 1], x, WEIGHT, y, x[:, 0], chunk_size=2
        ),
        lambda x, y: -(x[:, 0] * plain_rows(x @ WEIGHT.T, y) * x[0, 1]).sum(),
    ),
    "head": (functools.partial(head, reduction="sum"), lambda x, y: plain_head(x, y).sum()),
    "head_by_row": (functools.partial(head, reduction="none"), plain_head),
    "frozen_head": (
        lambda x, y: ops.linear_cross_entropy(x, WEIGHT, y, reduction="none", chunk_size=2),
        lambda x, y: plain_rows(x @ WEIGHT.T, y),
    ),
}


def squared(function):
    return lambda x, y=LABELS: jnp.square(function(x, y)).sum()


def tolerance(name):
    return 1e-2 if name == "where" else 1e-4


@functools.cache
def plain_step(name):
    return jax.jit(jax.value_and_grad(squared(CASES[name][1])))(X)


def each_case(*others):
    """Every case in XLA, quickly for one of each mechanism, and a case in each of `others`."""
    quick = {(name, "xla") for name in ("div", "masked_scatter", "cross_entropy", "head")}
    later = {*zip(["head_by_row", "masked_select", "log_probs"], others, strict=False)}

    def row(*pair):
        if pair in quick:
            return pair
        return slow(*pair) if pair[1] == "xla" or pair in later else full(*pair)

    rows = [row(name, implementation) for name in CASES for implementation in ("xla", *others)]
    return pytest.mark.parametrize(("name", "implementation"), rows, indirect=["implementation"])


@each_case("reference", "interpret", "mosaic_gpu")
def test_a_second_derivative_through_scan(name, implementation):
    def along_ones(function):
        def scanned(xs):
            return lax.scan(lambda total, x: (total + function(x), None), 0.0, xs)[0]

        xs = np.stack([X, -X])
        return jax.jit(lambda xs: jax.jvp(jax.grad(scanned), [xs], [jnp.ones_like(xs)]))(xs)

    assert_close(*(along_ones(squared(function)) for function in CASES[name]), tolerance(name))


@implementations("xla", slow("reference"), slow("interpret"), slow("mosaic_gpu"))
def test_the_curvature_of_selected_squares(implementation):
    def total(x):
        def step(total, _):
            return total + jnp.square(ops.masked_select(x, x > 0, size=3)).sum(), None

        return lax.scan(step, 0.0, length=1)[0]

    _, curvature = jax.jvp(jax.grad(total), [np.float32([1, -2, 3])], [np.ones(3, np.float32)])
    assert curvature.tolist() == [2, 0, 2]


@each_case("reference", "mosaic_gpu")
def test_debug_nans_without_jit(name, implementation):
    with jax.debug_nans(True), jax.disable_jit():
        got = jax.value_and_grad(squared(CASES[name][0]))(X)
    assert_close(got, plain_step(name), tolerance(name))


@pytest.mark.slow
def test_debug_nans_stops_only_at_a_nan_that_counts():
    logits = np.where(LABELS[:, None] < 0, -np.inf, X)
    options = {"class_weights": CLASS_WEIGHTS, "label_smoothing": 0.1, "return_stats": True}
    with jax.debug_nans(True), jax.disable_jit():
        gradient, _ = jax.grad(ops.cross_entropy, has_aux=True)(logits, LABELS, **options)
        assert np.isfinite(gradient).all()
        with pytest.raises(FloatingPointError):
            ops.cross_entropy(logits, abs(LABELS) % 6)


@each_case()
def test_export_with_a_symbolic_batch(name, implementation):
    [batch] = jax.export.symbolic_shape("batch")
    types = jax.ShapeDtypeStruct((batch, 6), X.dtype), jax.ShapeDtypeStruct((batch,), LABELS.dtype)
    exported = jax.export.export(jax.jit(jax.value_and_grad(squared(CASES[name][0]))))(*types)
    assert_close(exported.call(X, LABELS), plain_step(name), tolerance(name))


@pytest.mark.slow
def test_export_with_a_symbolic_window_and_many_classes():
    weight = RNG.normal(size=(5000, 6)).astype(np.float32)
    shape = jax.export.symbolic_shape("batch, length")
    types = jax.ShapeDtypeStruct((*shape, 6), X.dtype), jax.ShapeDtypeStruct(shape, LABELS.dtype)

    def rows(x, y, weight):
        options = {"loss_start": 1, "ignore_index": None, "reduction": "none"}
        return ops.linear_cross_entropy(x, weight, y, **options).sum()

    exported = jax.export.export(jax.jit(jax.grad(rows, (0, 2))))(*types, weight)
    got = exported.call(X[None], abs(LABELS)[None], weight)
    kept = np.int32([-100, *abs(LABELS[1:])])
    assert_close(got, expected_head((X[None], weight, 0), kept[None], "sum")[1][:2], 1e-4)


@pytest.mark.parametrize("name", ["silu", "masked_select", "cross_entropy", "head"])
def test_a_symbolic_size_is_an_error_where_a_kernel_is_asked_for(name):
    [batch] = jax.export.symbolic_shape("batch")
    types = jax.ShapeDtypeStruct((batch, 6), X.dtype), jax.ShapeDtypeStruct((batch,), LABELS.dtype)
    with ops.default_implementation("interpret"), pytest.raises(ValueError, match="symbolic dim"):
        jax.eval_shape(CASES[name][0], *types)


@each_case("interpret")
def test_vmap_over_an_empty_batch(name, implementation):
    step = jax.vmap(jax.value_and_grad(squared(CASES[name][0])))
    losses, gradients = jax.jit(step)(np.zeros((0, *X.shape), X.dtype), np.zeros((0, 4), np.int32))
    assert (losses.shape, gradients.shape) == ((0,), (0, *X.shape))


@pytest.mark.parametrize(
    ("op", "plain"),
    [
        (ops.leaky_relu, jax.nn.leaky_relu),
        slow(ops.elu, jax.nn.elu),
        slow(ops.softplus, lambda x, beta: jax.nn.softplus(x * beta) / beta),
    ],
)
def test_a_new_option_compiles_nothing_in_an_eager_call(op, plain, caplog):
    def run(value):
        return op(X, value), jax.grad(lambda x: op(x, value).sum())(X)

    run(0.1)
    with jax.log_compiles():
        got = run(0.3)
    assert not caplog.records
    want = jax.jit(lambda x: (plain(x, 0.3), jax.grad(lambda x: plain(x, 0.3).sum())(x)))(X)
    assert_close(got, want)


@sweep(
    name=["mul", "head"],
    implementation=["xla", "mosaic_gpu"],
    quick={"implementation": "xla"},
    slow="name implementation",
)
def test_one_jitted_call_differentiated_in_several_ways(name, implementation):
    ours, plain = {
        "mul": (lambda x, w: ops.mul(x, w[:4]).sum(), lambda x, w: (x * w[:4]).sum()),
        "head": (
            lambda x, w: ops.linear_cross_entropy(x, w, LABELS, reduction="sum"),
            lambda x, w: plain_rows(x @ w.T, LABELS).sum(),
        ),
    }[name]
    for argnum in 0, 1:
        jax.eval_shape(jax.grad(ours, argnum), X, WEIGHT)
    # A new transform makes JAX pair the first forward rule with the tree that it saw last.
    batched = jax.grad(lambda xs: jax.vmap(ours, (0, None))(xs, WEIGHT).sum())
    assert_close(jax.jit(batched)(X[None])[0], jax.jit(jax.grad(plain))(X, WEIGHT), 1e-4)
