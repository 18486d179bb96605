"""`masked_map` gives what plain JAX does on every row, and computes only the kept ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import pallas_ops
from pallas_ops import masked_map
from tests import support
from tests.pallas_ops.skipping.cases import (
    MASKS,
    WEIGHTS,
    X,
    assert_same,
    dense,
    expected,
    mlp,
    with_gradients,
)
from tests.support.tiers import implementations, slow

pytestmark = pytest.mark.usefixtures("unoptimised")
MASK = MASKS["scattered"]


def skipping(weights, x, mask, chunk_size=5, **options):
    f = functools.partial(mlp, weights, **options)
    return masked_map(f, x, mask=mask, chunk_size=chunk_size)


@pytest.mark.every_jax
@pytest.mark.parametrize("chunk_size", [5, slow(None), slow(1), slow(24), slow(1000)])
def test_one_program_serves_every_mask_and_dropped_rows_may_hold_nan(chunk_size):
    step = with_gradients(functools.partial(skipping, chunk_size=chunk_size))
    program = step.lower(WEIGHTS, X, MASK).compile()
    for mask in MASKS.values():
        poisoned = np.where(mask[..., None], X, np.nan)
        assert_same(program(WEIGHTS, poisoned, mask), expected(WEIGHTS, X, mask))


@implementations("reference", slow("xla"), slow("interpret"), slow("mosaic_gpu"))
def test_our_own_ops_run_inside(implementation):
    step = with_gradients(functools.partial(skipping, gate=pallas_ops.silu_gate, chunk_size=8))
    poisoned = np.where(MASK[..., None], X, np.nan)
    assert_same(step(WEIGHTS, poisoned, MASK), expected(WEIGHTS, X, MASK))


def test_dropped_rows_are_not_computed():
    seen = []

    def f(x):
        jax.debug.callback(lambda x: seen.append(len(x)), x)
        return x @ WEIGHTS[0]

    run = jax.jit(lambda mask: masked_map(f, X, mask=mask, chunk_size=4))
    for name, chunks in ("none", 0), ("ragged", 3), ("all", 6):
        seen.clear()
        jax.block_until_ready(run(MASKS[name]))
        jax.effects_barrier()
        assert seen == [4] * chunks


def test_pytrees_of_any_types_go_in_and_come_out():
    def f(batch, scale):
        y = batch["x"] * scale[..., None] + table[batch["ids"]]
        return {"y": (y, y.argmax(-1)), "positive": y > 0, "ones": jnp.ones(len(y), "bfloat16")}

    table, ids = jnp.asarray(WEIGHTS[2]), np.arange(24).reshape(4, 6) % 12
    got = masked_map(f, {"x": X, "ids": ids}, X[..., 0], mask=MASK.astype("int8") * 2, chunk_size=7)
    y = (X * X[..., :1] + WEIGHTS[2][ids]) * MASK[..., None]
    ones = MASK.astype(jnp.bfloat16)
    assert_same(got, {"y": (y, y.argmax(-1).astype("int32")), "positive": y > 0, "ones": ones})


def test_without_a_mask_the_rows_are_the_axes_that_xs_share():
    assert_same(masked_map(functools.partial(mlp, WEIGHTS), X, chunk_size=5), mlp(WEIGHTS, X))
    assert_same(
        masked_map(lambda x, s: x.sum((1, 2)) * s, X, X[:, 0, 0]), X.sum((1, 2)) * X[:, 0, 0]
    )
    assert_same(masked_map(jnp.exp, X[0, 0]), np.exp(X[0, 0]))


def test_a_layer_that_spells_out_three_axes_gets_them():
    def layer(weights, x):
        return jnp.tanh(jnp.einsum("btd,df->btf", x, weights[0]))

    ours = with_gradients(
        lambda w, x, m: masked_map(lambda x: layer(w, x), x, mask=m, chunk_size=5)
    )
    plain = with_gradients(lambda w, x, m: dense(lambda x: layer(w, x), x, m))
    assert_same(ours(WEIGHTS, X, MASK), plain(WEIGHTS, X, MASK))


def test_no_rows():
    assert_same(
        with_gradients(skipping)(WEIGHTS, X[:0], MASK[:0]), expected(WEIGHTS, X[:0], MASK[:0])
    )


def test_gradients_are_summed_in_float32():
    """In bfloat16 the sum would stop at 256."""
    x = jnp.ones((2048, 1), jnp.bfloat16)
    gradient = jax.grad(lambda w: masked_map(lambda x: x * w, x, chunk_size=1).sum())
    assert_same(gradient(jnp.bfloat16(1)), jnp.bfloat16(2048), 0)


def test_a_frozen_weight_costs_no_matmul_and_casts_are_not_in_the_loop():
    def loss(w, x):
        return jnp.sin(masked_map(lambda x: x @ w.astype(x.dtype), x, mask=MASK)).sum()

    def compiled(argnums):
        step = jax.jit(jax.grad(loss, argnums))
        return step.lower(WEIGHTS[0].astype("int8" if argnums == 1 else "float32"), X).compile()

    texts = [compiled(argnums).as_text() for argnums in (1, (0, 1))]
    assert [text.count(" dot(") for text in texts] == [2, 3]
    assert not any("s8[" in line for line in texts[0].splitlines() if " while(" in line)


@pytest.mark.slow
@pytest.mark.every_jax
def test_second_derivatives():
    def loss(function, w, x):
        return jnp.sin(function(w, x, MASK)).sum()

    def second(function):
        def penalty(w, x):
            gradients = jax.grad(functools.partial(loss, function), (0, 1))(w, x)
            return sum((g**2).sum() for g in jax.tree.leaves(gradients))

        hessian = jax.hessian(lambda row: loss(function, WEIGHTS, jnp.asarray(X).at[:, 0].set(row)))
        return jax.jit(jax.grad(penalty, (0, 1)))(WEIGHTS, X), jax.jit(hessian)(X[0, 0])

    assert_same(second(skipping), second(lambda w, x, m: dense(lambda x: mlp(w, x), x, m)), 1e-4)


@pytest.mark.slow
def test_the_reference_has_forward_mode(x64):
    def f(w, x):
        return masked_map(lambda x: jnp.tanh(x @ w), x, mask=MASK, implementation="reference")

    check_grads(jax.jit(f), (WEIGHTS[0].astype(float), X.astype(float)), order=2)


@pytest.mark.slow
def test_a_custom_derivative_inside_holds_at_both_orders():
    def straight_through(x):
        return x + lax.stop_gradient(jnp.round(x) - x)

    @jax.custom_jvp
    def reversed_gradient(x):
        return x

    reversed_gradient.defjvp(lambda x, t: (reversed_gradient(*x), -t[0]))

    def orders(mapped):
        def loss(w):
            return mapped(lambda x: straight_through(reversed_gradient(x @ w)) ** 3, X, MASK).sum()

        return jax.jit(jax.value_and_grad(lambda w: (jax.grad(loss)(w) ** 2).sum()))(WEIGHTS[0])

    assert_same(orders(lambda f, x, mask: masked_map(f, x, mask=mask, chunk_size=5)), orders(dense))


TRANSFORMS = {
    "vmap over rows": lambda f: lambda w, x, m: jax.vmap(f, (None, 0, 0))(w, x, m),
    "vmap over masks": lambda f: (
        lambda w, x, m: jax.vmap(f, (None, None, 0))(w, x, jnp.stack([m, ~m]))
    ),
    "vmap over weights": lambda f: (
        lambda w, x, m: jax.vmap(f, (0, None, None))([jnp.stack([a, -a]) for a in w], x, m)
    ),
    "scan": lambda f: lambda w, x, m: lax.scan(lambda x, _: (x + f(w, x, m), None), x, length=2)[0],
    "checkpoint": jax.checkpoint,
}


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    plain = TRANSFORMS[name](lambda w, x, m: dense(lambda x: mlp(w, x), x, m))
    got = with_gradients(TRANSFORMS[name](skipping))(WEIGHTS, X, MASK)
    assert_same(got, with_gradients(plain)(WEIGHTS, X, MASK), 1e-4)


@pytest.mark.slow
def test_each_examples_gradient():
    def gradients(function):
        one = jax.grad(lambda w, x, m: jnp.sin(function(w, x, m)).sum())
        return jax.jit(jax.vmap(one, (None, 0, 0)))(WEIGHTS, X, MASK)

    assert_same(gradients(skipping), gradients(lambda w, x, m: dense(lambda x: mlp(w, x), x, m)))


@pytest.mark.slow
def test_symbolic_sizes():
    shape = jax.export.symbolic_shape("batch, length")
    types = jax.ShapeDtypeStruct((*shape, 8), "float32"), jax.ShapeDtypeStruct(shape, bool)
    exported = jax.export.export(with_gradients(skipping))(WEIGHTS, *types)
    assert_same(exported.call(WEIGHTS, X, MASK), expected(WEIGHTS, X, MASK))


@pytest.mark.slow
def test_eagerly_and_with_checks_for_nan():
    with jax.debug_nans(True), jax.disable_jit():
        got = jax.grad(lambda w: jnp.sin(skipping(w, X, MASK)).sum())(WEIGHTS)
    assert_same(got, expected(WEIGHTS, X, MASK)[0][0])


@pytest.mark.every_jax
def test_dropout_takes_a_key_for_each_row():
    def dropout(key, row):
        return jnp.where(jax.random.bernoulli(key, 0.5, row.shape), 2 * row, 0)

    keys = jax.random.split(jax.random.key(0), MASK.shape)
    ours = with_gradients(
        lambda w, x, m: masked_map(
            lambda k, x: jax.vmap(dropout)(k, mlp(w, x)), keys, x, mask=m, chunk_size=5
        )
    )
    plain = with_gradients(
        lambda w, x, m: dense(lambda x: jax.vmap(jax.vmap(dropout))(keys, mlp(w, x)), x, m)
    )
    assert_same(ours(WEIGHTS, X, MASK), plain(WEIGHTS, X, MASK))


KEY = jax.random.key(0)
FAULTY = {
    "mixes rows, in reduce_sum": lambda x: x - x.mean(0, keepdims=True),
    "mixes rows, in cumsum": lambda x: x.cumsum(-2),
    "mixes rows, in dot_general": lambda x: x @ (x.T @ x),
    "mixes rows, in rev": lambda x: x[::-1],
    "mixes rows, in slice": lambda x: jnp.roll(x, 1, 0),
    "mixes rows, in sort": lambda x: pallas_ops.silu_gate(x, x).sort(0),
    "mixes rows, in gather": lambda x: x[np.zeros(len(x), int)],
    "mixes rows, in reduce_max": lambda x: lax.fori_loop(0, 2, lambda _, x: x / x.max(), x),
    "mixes rows, in reshape": lambda x: x.reshape(x.shape[::-1]).T,
    "position in its chunk": lambda x: x + jnp.arange(len(x), dtype=x.dtype)[:, None],
    "draws random numbers": lambda x: jnp.where(jax.random.bernoulli(KEY, 0.5, x.shape), x, 0),
    "must begin with the axes of its rows": lambda x: (x, jnp.zeros(())),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("message", FAULTY)
def test_a_function_that_is_not_row_wise_is_refused(message):
    with pytest.raises(ValueError, match=message):
        masked_map(FAULTY[message], X, mask=MASK)


def test_state_and_bad_arguments_are_refused():
    counter = jax.new_ref(jnp.zeros(()))

    def counting(x):
        counter[...] += 1
        return x

    with pytest.raises(ValueError, match="may change no state"):
        masked_map(counting, X)
    with pytest.raises(ValueError, match=r"xs\[1\]\['w'\] has shape \(8, 12\), but must begin"):
        masked_map(jnp.dot, X, {"w": WEIGHTS[0]}, mask=MASK)
    with pytest.raises(TypeError, match="broadcast") as error:
        masked_map(lambda x: x * X[0], X[0])
    assert "Pass what differs by row among xs" in error.value.__notes__[-1]
    for size in 0, 2.5, True:
        with pytest.raises(ValueError, match="chunk_size must be a positive integer"):
            masked_map(jnp.exp, X, chunk_size=size)
    with pytest.raises(TypeError, match="at least one array"):
        masked_map(jnp.exp, mask=MASK)
    with pytest.raises(TypeError, match="f must be a function"):
        masked_map(X, X)
    with pytest.raises(ValueError, match="the rows need an axis"):
        masked_map(jnp.exp, X, mask=True)


@pytest.mark.slow
def test_only_a_chunk_of_activations_is_held_on_a_gpu():
    shaped = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    weights = [shaped(shape) for shape in ((1024, 8192), (1024, 8192), (8192, 1024))]
    x = shaped((65536, 1024))

    def loss(w, x):
        return masked_map(functools.partial(mlp, w), x, implementation="mosaic_gpu").sum()

    program = support.compile_for_gpu(jax.value_and_grad(loss, (0, 1)), weights, x)
    one_activation = 65536 * 8192 * 2
    assert program.memory.temp_size_in_bytes < 0.6 * one_activation
