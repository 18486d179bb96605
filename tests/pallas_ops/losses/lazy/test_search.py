"""`lazy_logits` on each way to write a head, against the same function in plain JAX."""

import collections
import inspect
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_ops import LazyLogits, cross_entropy, lazy_logits
from tests.support.closeness import assert_close
from tests.support.tiers import sweep

from .heads import QUANTISED, B, H, T, V, compare, labels_for, of_namespace, operands, plain_loss


def z(p):
    return p.h @ p.kernel


def q():
    return jnp.asarray(QUANTISED).astype(jnp.float32)


def capped(x, cap=2.0):
    return cap * jnp.tanh(x / cap)


MATMULS = {
    "table": lambda p: p.h @ p.w.T,
    "kernel": z,
    "inner": lambda p: jnp.inner(p.h, p.w),
    "einsum": lambda p: jnp.einsum("vd,btd->tbv", p.w, p.h),
    "classes first": lambda p: (p.w @ p.h.reshape(-1, H).T).T,
    "two axes": lambda p: jnp.einsum(
        "btnd,dnv->btv", p.h.reshape(B, T, 2, 4), p.w.reshape(4, 2, V)
    ),
    "classes between": lambda p: jnp.einsum(
        "btnd,nvd->btv", p.h.reshape(B, T, 2, 4), p.w.reshape(2, V, 4)
    ),
    "batch of one": lambda p: p.h[:1] @ p.kernel[None],
    "vmap of rows": lambda p: jax.vmap(jax.vmap(lambda x: p.w @ x + p.bias))(p.h),
    "vmap of classes": lambda p: jax.vmap(lambda row: p.h @ row, out_axes=-1)(p.w),
    "vecdot": lambda p: jnp.vecdot(p.h[:, :, None], p.w),
    "one row": lambda p: p.by_class * (p.w @ p.h[0, 0] + p.h[0, 0] @ p.a @ p.b) + p.bias,
    "scaled weight": lambda p: p.h @ (p.s * p.w / 3).T,
    "frozen weight": lambda p: p.h @ lax.stop_gradient(p.s * p.w.T + p.a @ p.b),
    "factorised": lambda p: p.h @ (p.a @ p.b),
    "merged adapter": lambda p: p.h @ (p.w + 2 * (p.b.T @ p.a.T)).T,
    "two weights": lambda p: p.h @ (p.kernel + p.w.T),
    "normalised weight": lambda p: p.h @ (p.kernel / jnp.linalg.norm(p.kernel, axis=0)),
    "rounded weight": lambda p: p.h @ p.kernel.astype(jnp.bfloat16).astype(jnp.float32),
    "int8 by class": lambda p: p.h @ (q() * (p.by_class[:, None] / 200)).T,
    "int8 by tensor": lambda p: p.h @ (q().T / (200 * p.s)),
    "int8 by feature": lambda p: p.h @ (q() * (p.a[:, 0] / 200)).T,
    "int8 afterwards": lambda p: p.h @ q().T * (p.by_class / 200),
    "int8 in groups": lambda p: (
        p.h @ (q().reshape(V, 2, 4) * (p.b.T / 99)[..., None]).reshape(V, H).T
    ),
    "int8 interleaved": lambda p: (
        p.h @ (q().reshape(V, 4, 2) * (p.b.T / 99)[:, None]).reshape(V, H).T
    ),
    "int8 repeated": lambda p: p.h @ (q().T * jnp.repeat(p.b / 99, 4, axis=0)),
    "int8 in blocks": lambda p: jnp.inner(
        p.h, (q().reshape(4, 3, 2, 4) * (p.by_row.T / 200)[:, None, :, None]).reshape(V, H)
    ),
    "int8 that wraps": lambda p: p.h @ (jnp.asarray(QUANTISED) * 3).astype(jnp.float32).T / 200,
}
HEADS = {
    "bias": lambda p: p.bias + z(p),
    "copies": lambda p: jnp.array(jnp.asarray(z(p)), copy=True),
    "constant scale": lambda p: (z(p) + p.bias) * 0.3 - p.by_class,
    "negative scale": lambda p: 1 - z(p) / -2,
    "zero scale": lambda p: z(p) * 0 + p.bias,
    "traced scale": lambda p: (z(p) + p.bias) * jnp.exp(p.s),
    "scale by row": lambda p: (z(p) + p.bias) / p.by_row[..., None],
    "cap": lambda p: capped(z(p) + p.bias) / 0.7,
    "traced cap": lambda p: capped(z(p) + p.bias, p.s),
    "cap times zero": lambda p: capped(z(p)) * (p.s - lax.stop_gradient(p.s)),
    "cap by row": lambda p: (capped(z(p)) * p.by_row[..., None])[:, 1:],
    "cap of absent classes": lambda p: capped(z(p) + np.where(np.arange(V) % 3, 0, -np.inf)),
    "adapter": lambda p: z(p) + 2 * (p.h @ p.a @ p.b),
    "adapter first": lambda p: capped((p.h @ p.a @ p.b + p.bias) * p.s - z(p) / 3),
    "two adapters": lambda p: z(p) + p.h @ p.a @ p.b + jnp.sin(p.h @ p.a) @ p.b**2,
    "adapter by sequence": lambda p: z(p) + (p.h[:, 0] @ p.a @ p.b)[:, None],
    "two heads": lambda p: (z(p) + jnp.cos(p.h) @ p.w.T) / 2,
    "frozen base": lambda p: lax.stop_gradient(z(p) + p.bias) + p.h @ p.a @ p.b,
    "padded vocabulary": lambda p: (z(p) + p.bias + p.h @ p.a @ p.b)[..., :9],
    "slices": lambda p: z(p)[::-1, 1::2][None, 0],
    "split": lambda p: jnp.unstack(jnp.split(z(p), [1], axis=1)[1], axis=1)[2],
    "dynamic slice": lambda p: lax.dynamic_slice_in_dim(z(p), (p.s != 0).astype(int), 2, axis=1),
    "gather": lambda p: z(p)[np.array([1, 0, 1]), np.array([3, 0, 2])],
    "take along": lambda p: jnp.take_along_axis(z(p), np.array([[[1]], [[3]]]), axis=1),
    "jit": lambda p: jax.jit(lambda x: capped(x) * p.s)(jax.jit(lambda: z(p) + p.bias)()),
    "checkpoint": lambda p: jax.checkpoint(
        lambda h: capped(checkpoint_name(jnp.sin(h) @ p.w.T, "z"))
    )(p.h),
    "one jit twice": lambda p: (f := jax.jit(jnp.matmul))(p.h, p.kernel) + f(jnp.sin(p.h), p.w.T),
    "vmap of a scale": lambda p: jax.vmap(lambda h, s: capped(h @ p.kernel + p.bias, s), 1, 1)(
        p.h, p.by_row[:1]
    ),
}


@sweep(
    model=MATMULS | HEADS,
    slow=[{"model": x} for x in ("adapter first", "traced cap", "cap of absent classes")],
)
def test_loss_and_gradients(model):
    compare(model)


@pytest.mark.every_jax
def test_values_and_gradients_of_every_head():
    """The formula alone, without the loss, which takes most of the time to compile."""
    models = [*map(of_namespace, (MATMULS | HEADS).values())]

    def results(transform, params):
        found = [jax.vjp(transform(model), params) for model in models]
        return [(logits, pullback(jnp.cos(logits))) for logits, pullback in found]

    def lazily(model):
        return lambda params: lazy_logits(model)(params).to_array()

    got, want = (jax.jit(results, static_argnums=0)(f, operands()) for f in (lazily, lambda f: f))
    for name, ours, plain in zip(MATMULS | HEADS, got, want, strict=True):
        assert_close(ours, plain, 3e-5, what=name)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

REFUSED = {
    "exp": lambda p: jnp.exp(z(p)),
    "custom_jvp_call": lambda p: jax.nn.relu(z(p)),
    "custom_vjp_call": lambda p: reversed_gradient(z(p)),
    "min": lambda p: jnp.clip(z(p), -1, 1),
    "select_n": lambda p: jnp.where(p.bias > 0, z(p), 0),
    "reduce_max": lambda p: (x := z(p)) / x.max(),
    "sub": lambda p: jax.nn.log_softmax(z(p)),
    "add": lambda p: capped(z(p)) + p.bias,
    "add of noise": lambda p: z(p) + jax.random.normal(jax.random.key(0), (B, T, V)),
    "add of a row's number": lambda p: z(p) + p.by_row[..., None],
    "mul": lambda p: z(p) * z(p),
    "mul after a cap": lambda p: capped(z(p)) * p.by_class,
    "div": lambda p: 1 / z(p),
    "tanh": lambda p: jnp.tanh(2 * jnp.tanh(z(p))),
    "reshape": lambda p: z(p).reshape(B, -1),
    "gather": lambda p: z(p)[..., np.array([1, 0])],
    "gather that fills": lambda p: z(p).at[np.array([7])].get(mode="fill", fill_value=0),
    "concatenate": lambda p: jnp.concatenate([z(p), z(p)]),
    "convert_element_type": lambda p: z(p).astype(jnp.float8_e4m3fn).astype(jnp.float32),
    "dot_general": lambda p: p.h @ jnp.stack([p.kernel, p.w.T]),
    "dot_general of the logits": lambda p: (x := z(p)) + x @ p.b.T @ p.b,
    "scan": lambda p: lax.map(lambda h: h @ p.kernel, p.h),
    "cond": lambda p: lax.cond(p.s > 0, lambda: z(p), lambda: -z(p)),
    "argmax": lambda p: (x := z(p), x.argmax(-1)),
    "debug_callback": lambda p: (x := z(p), jax.debug.callback(print, x)),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("case", REFUSED)
def test_an_error_names_the_primitive_and_its_line(case):
    model, primitive = REFUSED[case], case.split()[0]
    with pytest.raises(ValueError, match=f"lazy_logits: .*`{primitive}`") as error:
        jax.eval_shape(lazy_logits(of_namespace(model)), operands())
    line = model.__code__.co_firstlineno
    assert re.search(rf"test_search.py:{line}\b", str(error.value))


def test_logits_that_are_not_computed_by_the_function_are_an_error():
    for run in lambda f, x: f(x), jax.eval_shape:
        with pytest.raises(ValueError, match="not computed by the function"):
            run(lazy_logits(lambda x: x), jnp.ones((2, 3)))


def test_a_model_without_a_head_is_refused_in_linear_time():
    def residual_stream(x):
        for _ in range(60):
            x = x + jnp.sin(x) @ jnp.eye(H)
        return x

    with pytest.raises(ValueError, match="can't follow the logits back through `add`"):
        jax.eval_shape(lazy_logits(residual_stream), operands()["h"])


# Random heads. A step takes logits with their classes last, and may or may not be followed.


def _per_row(x, p):
    return jnp.resize(p.by_row, (*x.shape[:-1], 1))


def _per_class(x, values):
    return values[..., : x.shape[-1]]


def _adapter(x, p):
    return jnp.resize(jnp.cos(p.h), (*x.shape[:-1], H)) @ p.a @ _per_class(x, p.b)


STEPS = {
    "bias": lambda x, p: x + _per_class(x, p.bias),
    "from a bias": lambda x, p: _per_class(x, p.bias) - x,
    "shift": lambda x, p: x + p.s,
    "constant": lambda x, p: x * 0.6,
    "negative": lambda x, p: x / -1.5,
    "traced": lambda x, p: p.s * x,
    "by row": lambda x, p: x / _per_row(x, p),
    "by class": lambda x, p: x * _per_class(x, p.by_class),
    "cap": lambda x, p: capped(x),
    "traced cap": lambda x, p: capped(x, p.s),
    "adapter": lambda x, p: x + 0.5 * _adapter(x, p),
    "less an adapter": lambda x, p: p.s * _adapter(x, p) - x,
    "frozen": lambda x, p: lax.stop_gradient(x) + _adapter(x, p),
    "flatten": lambda x, p: x.reshape(-1, x.shape[-1]),
    "new axis": lambda x, p: x[..., None, :],
    "repeat": lambda x, p: jnp.stack([x, x]) if x.ndim > 3 else jnp.broadcast_to(x, (2, *x.shape)),
    "swap": lambda x, p: jnp.moveaxis(x[None], 0, -2).swapaxes(0, -2),
    "shift rows": lambda x, p: x[(slice(int(x.shape[0] > 1), None),) * (x.ndim > 1)],
    "first row": lambda x, p: x[0] if x.ndim > 1 else x,
    "gather": lambda x, p: x[np.array([-1, 0, 0])],
    "fewer classes": lambda x, p: x[..., 1:] if x.shape[-1] > 4 else x,
    "reverse": lambda x, p: jnp.flip(x),
    "classes first": lambda x, p: (
        (x.T * _per_class(x, p.by_class).reshape(-1, *[1] * (x.ndim - 1))).T
    ),
    "square": lambda x, p: x * x / 9,
    "centre": lambda x, p: x - x.mean(-1, keepdims=True),
    "reversed gradient": lambda x, p: reversed_gradient(x),
}
NEVER_FOLLOWED = {"square", "centre", "reversed gradient"}
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(x) if x.ndim > 1 else f(x),
}


def random_head(seed):
    """A matmul and some steps, each of which may be inside a transform with those before it."""
    rng = random.Random(seed)
    matmul = rng.choice([x for x in MATMULS if x != "rounded weight"])
    weights = [0.3 if name in NEVER_FOLLOWED else 1 for name in STEPS]
    steps = rng.choices([*STEPS], weights, k=rng.randint(2, 6))
    wrappers = rng.choices([*WRAPPERS], [4, 1, 1, 1], k=len(steps))
    outer = rng.choices([lambda f: f, jax.jit, jax.checkpoint], [4, 1, 1], k=len(steps))

    def logits(p, count=len(steps)):  # noqa: B008
        if not count:
            return MATMULS[matmul](p)
        step = WRAPPERS[wrappers[count - 1]](lambda x: STEPS[steps[count - 1]](x, p))
        return outer[count - 1](lambda: step(logits(p, count - 1)))()

    return logits, steps


@sweep(
    seed=range(200),
    quick=[{"seed": seed} for seed in range(1)],
    slow=[{"seed": seed} for seed in range(1, 12)],
)
def test_random_steps_match_plain_jax_or_are_refused(seed):
    model, steps = random_head(seed)
    refusal = None
    try:
        compare(model, operands(seed), tolerance=2e-4)
    except ValueError as error:
        refusal = str(error)
    if NEVER_FOLLOWED & set(steps):
        assert refusal
    if refusal:
        assert re.match(r"lazy_logits: .*`\w+`.* at .*test_search.py:\d+", refusal)
        may_be_refused = NEVER_FOLLOWED | {"cap", "traced cap", "repeat", "gather"}
        assert may_be_refused & set(steps), refusal


# Which results are the logits, and what happens to the others.

Output = collections.namedtuple("Output", "hidden logits")


@pytest.mark.parametrize(
    ("pack", "where", "unpack"),
    [
        (lambda x, h: (x, h), None, lambda y: y),
        (lambda x, h: [(x, None, "text"), h], None, lambda y: (y[0][0], y[1])),
        (lambda x, h: {"hidden": h, "logits": x}, None, lambda y: (y["logits"], y["hidden"])),
        (lambda x, h: Output(h, x), None, lambda y: y[::-1]),
        (lambda x, h: (h, x), lambda y: y[1], lambda y: y[::-1]),
    ],
    ids=["first", "nested", "key", "attribute", "where"],
)
def test_how_the_logits_are_picked(pack, where, unpack):
    h, kernel = jnp.ones((3, 4)), jnp.ones((4, 5))

    def model(x, *, double):
        x = 2 * x if double else x
        return pack(x @ kernel, x)

    logits, hidden = unpack(lazy_logits(model, where=where)(h, double=True))
    assert isinstance(logits, LazyLogits) and logits.shape == (3, 5)
    assert_close(hidden, 2 * h)


def test_several_logits_and_logits_that_are_lazy_already():
    h, kernel = jnp.ones((3, 4)), jnp.ones((4, 5))
    twice = lazy_logits(lambda x: (x @ kernel, 2 * x @ kernel), where=lambda results: results)
    first, second = lazy_logits(twice)(h)
    assert_close([first.to_array(), second.to_array()], [np.full((3, 5), 4), np.full((3, 5), 8)])


@pytest.mark.parametrize(
    ("results", "where", "message"),
    [
        (lambda x: {"scores": x}, None, "can't tell which part of a dict"),
        (lambda x: (x.sum(), x), None, "must be an array with a last axis of classes"),
        (lambda x: x, lambda x: x[:-1], "may only pick them"),
        (lambda x: x, lambda x: None, "no logits"),
        (lambda x: (x, x[-1]), None, "`slice` at .* reads the result of `dot_general`"),
        (lambda x: (2 * x, x), None, "also returns the result of `dot_general`"),
    ],
)
def test_results_that_leave_no_lazy_logits(results, where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lazy_logits(lambda x: results(x @ x), where=where)(np.eye(3, dtype="f") + jnp.zeros((3, 3)))


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"]
)
def test_the_body_and_its_effects_run_once(wrap):
    traces, runs, counter = [], [], jax.new_ref(0)

    def model(h, kernel):
        traces.append(h)
        jax.debug.callback(runs.append, h.sum())
        return jnp.sin(h) @ kernel

    def counted(*args):
        counter[...] += 1
        return wrap(model)(*args)

    p = operands()
    logits = lazy_logits(counted)(p["h"], p["kernel"])
    jax.effects_barrier()
    assert (len(traces), len(runs), counter[...]) == (1, 1, 1)
    assert_close(logits.to_array(), np.sin(p["h"]) @ p["kernel"])


@pytest.mark.every_jax
@pytest.mark.parametrize(("saved", "runs"), [((), 2), (("body",), 1)], ids=["nothing", "the body"])
def test_a_checkpoint_keeps_its_policy(saved, runs):
    policy = jax.checkpoint_policies.save_only_these_names(*saved)

    def model(p):
        return jnp.sin(checkpoint_name(jnp.cumsum(p.h, axis=1), "body")) @ p.kernel

    model = jax.checkpoint(of_namespace(model), policy=policy)

    def forward_runs(loss, model):
        gradient = jax.grad(lambda p: loss(x := model(p), labels_for(x)))
        text = str(jax.make_jaxpr(gradient)(operands()))
        return len(re.findall(r"f32\[2,4,8\] = jit\[\s*name=cumsum", text)) - 1  # Its transpose.

    assert forward_runs(cross_entropy, lazy_logits(model)) == runs
    assert forward_runs(plain_loss, model) == runs


def test_no_tracer_leaks_and_the_signature_is_kept():
    def model(h, kernel):
        return jax.checkpoint(lambda h: jnp.sin(h) @ kernel)(h)

    assert inspect.signature(lazy_logits(model)) == inspect.signature(model)
    with jax.checking_leaks():
        logits = jax.eval_shape(lazy_logits(model), operands()["h"], operands()["kernel"])
    assert logits.shape == (B, T, V)


def test_vmap_outside_says_to_put_it_inside():
    p = operands()
    logits = jax.vmap(lazy_logits(lambda h: h @ p["kernel"]))(p["h"])
    with pytest.raises(ValueError, match=r"Write lazy_logits\(jax.vmap\(f\)\)"):
        cross_entropy(logits, np.zeros((B, T), int))


@pytest.mark.slow
def test_export_with_a_symbolic_batch():
    p, labels = operands(), np.ones((B, T), np.int32)

    def model(h):
        return capped(h @ p["kernel"] + h @ p["a"] @ p["b"] + p["bias"][None, None])

    loss = jax.jit(lambda h, labels: cross_entropy(lazy_logits(model)(h), labels))
    types = jax.export.symbolic_args_specs((p["h"], labels), "b, ...")
    got = jax.export.export(loss)(*types).call(p["h"], labels)
    assert_close(got, plain_loss(model(p["h"]), labels))


@pytest.mark.slow
def test_gradients_outside_jit():
    model, labels = of_namespace(HEADS["adapter first"]), np.ones((B, T), int)
    got = jax.grad(lambda p: cross_entropy(lazy_logits(model)(p), labels))(operands())
    assert_close(got, jax.jit(jax.grad(lambda p: plain_loss(model(p), labels)))(operands()))


@pytest.mark.slow
def test_vmap_round_the_loss_maps_over_heads():
    p, labels = operands(), np.ones((B, T), int)
    kernels = np.stack([p["kernel"], p["w"].T])

    def gradients(loss, transform):
        model = transform(lambda kernel: capped(p["h"] @ kernel))
        return jax.jit(jax.vmap(jax.value_and_grad(lambda x: loss(model(x), labels))))(kernels)

    assert_close(gradients(cross_entropy, lazy_logits), gradients(plain_loss, lambda f: f))
