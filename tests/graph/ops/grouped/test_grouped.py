"""`GroupedMatMul` and `MoE` multiply a row only by its own matrices, under every transform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from graph import Graph, NodeError, checkpoint, mixed_precision, ops, skip_padding
from tests.graph.helpers import graph_of, normal
from tests.graph.passes.padding.helpers import RIGHT, compare
from tests.support import compile_for_gpu, gpu_mesh
from tests.support.closeness import assert_close
from tests.support.flops import matmul_flops
from tests.support.tiers import full, slow, sweep

X, W, BIAS = normal(24, 6), normal(4, 6, 8, seed=1), normal(4, 8, seed=2)
GROUPS = np.random.default_rng(0).integers(0, 4, (24, 2), np.int32)


def compiled(g):
    model = g.compile()
    return lambda *xs: model.apply({}, {}, *xs)[0]


def grouped(x, w, groups=GROUPS, bias=None):
    return ops.GroupedMatMul().apply(x, w, jnp.asarray(groups), bias)


def gathered(x, w, groups=GROUPS, bias=None):
    y = (x[:, None, :, None] * w[groups]).sum(2)
    return y if bias is None else y + bias[groups]


def with_gradients(f, x, w, groups, bias):
    y, pull_back = jax.vjp(lambda x, w, bias: f(x, w, groups, bias), x, w, bias)
    return y, *pull_back(jnp.cos(y))


def in_numpy(x, w, groups, bias):
    """`with_gradients` in float64."""
    x, w, chosen = np.float64(x), np.float64(w), np.eye(len(w))[groups]
    y = gathered(x, w, groups, bias)
    dx = np.einsum("msn,mskn->mk", np.cos(y), w[groups])
    dw = np.einsum("msg,mk,msn->gkn", chosen, x, np.cos(y))
    return y, dx, dw, np.einsum("msg,msn->gn", chosen, np.cos(y))


@pytest.mark.every_jax
def test_values_and_gradients_for_groups_of_every_length():
    step = jax.jit(functools.partial(with_gradients, grouped))
    for length in range(GROUPS.size + 1):  # Group 1 stays empty.
        rest = np.resize(np.int32([0, 3, 3]), GROUPS.size - length)
        groups = np.random.default_rng(length).permutation([*[2] * length, *rest]).reshape(24, 2)
        assert_close(step(X, W, groups, BIAS), in_numpy(X, W, groups, BIAS), 1e-4)


@pytest.mark.full
def test_a_row_or_a_matrix_that_is_not_finite_spoils_no_other():
    x, w, groups = X.copy(), W.copy(), np.minimum(GROUPS, 1)
    x[0], w[3], groups[0] = np.nan, np.inf, 2
    y, dx, dw, _ = jax.jit(functools.partial(with_gradients, grouped))(x, w, groups, BIAS)
    want = in_numpy(X[1:], W, groups[1:], BIAS)
    assert_close((y[1:], dx[1:], dw[:2], dw[3]), (*want[:2], want[2][:2], 0 * W[3]), 1e-4)


@pytest.mark.parametrize("dtype", [slow(np.int64), full(np.int32), full(np.uint8)])
def test_an_index_outside_the_groups_gives_nan(dtype):
    groups = np.array([[0, 4], [-1, 3]]).astype(dtype)
    y = compiled(graph_of(ops.GroupedMatMul(), X[:2], W, groups))(X[:2], W, groups)
    assert_close(y, [np.array([[X[0] @ W[0], [np.nan] * 8], [[np.nan] * 8, X[1] @ W[3]]])])


def loss_of(f):
    return lambda x, w, groups=GROUPS: jnp.sin(f(x, w, groups)).sum()


def penalty_of(f):
    gradients = jax.grad(loss_of(f), (0, 1))
    return lambda x, w: sum((g**2).sum() for g in gradients(x, w))


def in_scan(f):
    def twice(x, w):
        return jax.lax.scan(lambda x, _: (f(x, w)[:, 0, :6] / 4, None), x, length=2)[0].sum()

    return jax.grad(lambda x, w: (jax.grad(jax.checkpoint(twice))(x, w) ** 2).sum(), 1)


XS, WS, MANY = np.stack([X, -X / 2], 1), np.stack([W, W[::-1]]), np.stack([GROUPS, 3 - GROUPS])
TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, (X, W), (X[::-1], W[::-1])),
    "second order": lambda f: jax.grad(penalty_of(f), (0, 1))(X / 2, W / 2),
    "linear_transpose": lambda f: jax.linear_transpose(lambda w: f(X, w), W)(normal(24, 2, 8)),
    "hessian": lambda f: jax.hessian(lambda w: loss_of(f)(X, w))(W),
    "second order in a scan": lambda f: in_scan(f)(X, W),
    "vmap of rows": lambda f: jax.vmap(f, (1, None, 0))(XS, W, MANY),
    "vmap of weights": lambda f: jax.vmap(f, (None, 0))(X, WS),
    "vmap of groups": lambda f: jax.vmap(f, (None, None, 0))(X, W, MANY),
    "nested vmap": lambda f: jax.vmap(jax.vmap(f, (None, 0)), (1, None))(XS, WS),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss_of(f), (0, 1)), (1, None, 0))(XS, W, MANY),
    "grad of vmap": lambda f: jax.grad(lambda w: jax.vmap(loss_of(f), (1, None))(XS, w).sum())(W),
    "no rows": lambda f: with_gradients(f, X[:0], W, GROUPS[:0], BIAS),
    "one row": lambda f: with_gradients(f, X[:1], W, GROUPS[:1], BIAS),
}


@sweep(transform=TRANSFORMS, slow={"transform": "second order"})
def test_transforms_match_those_of_a_gather(transform):
    def plain(x, w, groups=GROUPS, bias=None):
        return gathered(*jax.tree.map(jnp.asarray, (x, w, groups, bias)))

    got, want = (jax.jit(functools.partial(transform, f))() for f in (grouped, plain))
    assert_close(got, want, 3e-4)


@pytest.mark.full
def test_it_runs_outside_jit():
    with jax.disable_jit():
        assert_close(
            with_gradients(grouped, X, W, GROUPS, BIAS), in_numpy(X, W, GROUPS, BIAS), 1e-4
        )


@pytest.mark.full
def test_a_bfloat16_gradient_is_summed_in_float32():
    x, w = jnp.ones((1030, 1), jnp.bfloat16), jnp.ones((512, 1, 1), jnp.bfloat16)
    groups = np.zeros((1030, 1), np.int32)  # Hundreds of small tiles.
    gradient = jax.jit(jax.grad(lambda w: grouped(x, w, groups).sum()))(w)
    assert gradient.dtype == jnp.bfloat16 and gradient[0, 0, 0] == jnp.bfloat16(1030)


# `MoE`

UP, DOWN = normal(4, 8, 6, seed=3) / 2, normal(4, 6, 8, seed=4) / 2
EXPERTS = X, normal(24, 4, seed=5), UP, BIAS, DOWN, normal(4, 6, seed=6)
MOE = ops.MoE(k=2, activation_type="silu")


def dense_experts(x, logits, up, up_bias, down, down_bias):
    hidden = jax.nn.silu(jnp.einsum("th,eih->tei", x, up) + up_bias)
    shares = jnp.where(logits >= jnp.sort(logits)[:, -2:-1], jax.nn.softmax(logits), 0)
    return (shares[..., None] * (jnp.einsum("tei,ehi->teh", hidden, down) + down_bias)).sum(1)


def step_of(f):
    return jax.value_and_grad(lambda *xs: jnp.sin(f(*xs)).sum(), range(6))


@functools.cache
def expected_step():
    return jax.jit(step_of(dense_experts))(*EXPERTS)


def routings(tokens, experts):
    logits = normal(tokens, experts)
    return {"even": logits, "skewed": logits + normal(experts, seed=1), "same": 0 * logits}


@sweep(
    tokens=[1, 100, 256],
    routing=["even", "skewed", "same"],
    slow={"tokens": 256, "routing": "skewed"},
)
def test_8_of_128_experts_take_little_more_than_the_routed_flops(tokens, routing):
    arrays = normal(tokens, 4), routings(tokens, 128)[routing], normal(128, 2, 4), normal(128, 4, 2)

    def loss(x, logits, up, down):
        return jnp.sin(ops.MoE(k=8).apply(x, logits, up, None, down)).sum()

    routed = 6 * 2 * tokens * 8 * 4 * 2  # Two matmuls forward, and four backward.
    assert routed <= matmul_flops(jax.grad(loss, range(4)), *arrays) <= 1.25 * routed


AXES = {
    "explicit": (AxisType.Explicit,) * 2,
    "automatic": (AxisType.Auto,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
#: The specs of the tokens, of the first weight and of the second.
LAYOUTS = {
    "tokens": (jax.P("data"), jax.P(), jax.P()),
    "experts": (jax.P("data"), jax.P("model"), jax.P("model")),
    "fsdp": (jax.P(("data", "model")), jax.P("data"), jax.P(None, "data")),
    "tensor": (jax.P("data"), jax.P(None, "model"), jax.P(None, None, "model")),
}


def shardings(mesh, layout):
    rows, up, down = layout
    return [jax.NamedSharding(mesh, x) for x in (rows, rows, up, jax.P(), down, jax.P())]


@sweep(
    axes=AXES,
    layout=LAYOUTS,
    slow=[{"axes": "explicit", "layout": "experts"}, {"axes": "automatic", "layout": "fsdp"}],
)
def test_a_mesh_gives_the_values_and_gradients_of_one_device(axes, layout):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axes)
    step, want = jax.jit(step_of(compiled(graph_of(MOE, *EXPERTS)))), expected_step()
    with jax.set_mesh(mesh):
        arrays = jax.device_put(list(EXPERTS), shardings(mesh, layout))
        loss, gradients = step(*arrays)
    assert_close((loss, gradients), want, 1e-4)
    for i in 2, 4:
        assert gradients[i].sharding.is_equivalent_to(arrays[i].sharding, 3)


@pytest.mark.full
def test_inside_shard_map():
    mesh, rows = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), jax.P("data")
    specs = rows, rows, *[jax.P()] * 4
    sharded = jax.shard_map(MOE.apply, mesh=mesh, in_specs=specs, out_specs=rows)
    assert_close(jax.jit(step_of(sharded))(*EXPERTS), expected_step(), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("axes", AXES.values(), ids=AXES)
def test_vmap_over_an_axis_that_is_split(axes):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axes)
    xs, each = XS.swapaxes(0, 1), jax.grad(loss_of(grouped), (0, 1))
    want = jax.vmap(jax.grad(loss_of(gathered), (0, 1)), (0, None))(xs, W)
    with jax.set_mesh(mesh):
        got = jax.jit(jax.vmap(each, (0, None)))(jax.device_put(xs, jax.P("data")), W)
    assert_close(got, want, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("axes", ["explicit", "automatic"])
def test_gpus_that_split_tokens_and_experts_gather_neither(axes):
    mesh = gpu_mesh(AXES[axes][0], data=2, model=2)
    shapes = (512, 64), (512, 16), (16, 32, 64), (16, 32), (16, 64, 32), (16, 64)
    arrays = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
        for shape, sharding in zip(shapes, shardings(mesh, LAYOUTS["experts"]), strict=True)
    ]
    hlo = compile_for_gpu(step_of(MOE.apply), *arrays).hlo
    assert "bf16[8,32,64]" in hlo and "[16,32,64]" not in hlo and "[512,2,64]" not in hlo


@pytest.mark.full
def test_the_number_of_tokens_may_be_symbolic():
    (tokens,) = jax.export.symbolic_shape("tokens")
    types = [jax.ShapeDtypeStruct((tokens, x.shape[1]), x.dtype) for x in EXPERTS[:2]]
    exported = jax.export.export(jax.jit(step_of(MOE.apply)))(*types, *EXPERTS[2:])
    assert_close(exported.call(*EXPERTS), expected_step(), 1e-4)


@pytest.mark.full
def test_checkpoint_and_mixed_precision():
    g = graph_of(MOE, *EXPERTS)
    step = jax.jit(step_of(compiled(checkpoint(g, "moe"))))
    assert_close(step(*EXPERTS), expected_step(), 1e-4)
    narrow = jax.jit(step_of(compiled(mixed_precision(g, "bfloat16"))))
    assert_close(narrow(*EXPERTS), expected_step(), 0.1)
    matmuls = [x for x in narrow.lower(*EXPERTS).as_text().splitlines() if "dot_general" in x]
    assert matmuls and all(x.count("xbf16>") >= 2 for x in matmuls)


@pytest.mark.full
def test_skip_padding_runs_experts_on_the_kept_tokens():
    g = Graph()
    x, mask = g.input("float32", (4, 7, 6)), g.input("bool", (4, 7), name="mask")
    logits = ops.Linear(6, 4)(x).reshape(28, 4)
    y = MOE(x, logits, g.parameter("up", UP.shape), None, g.parameter("down", DOWN.shape))
    g.output(ops.Linear(6, 6)(y))
    (kept,) = compare(g, skip_padding(g, mask), (normal(4, 7, 6), RIGHT), RIGHT)[:1]
    assert kept.sum() == RIGHT.sum()


@pytest.mark.parametrize(
    ("op", "arrays", "cause"),
    [
        (ops.GroupedMatMul(), (X, UP, GROUPS), r"\(4, 8, 6\), but need \[groups, 6, out\]"),
        (ops.GroupedMatMul(), (X, W[0], GROUPS), "a stack of matrices"),
        (ops.GroupedMatMul(), (X, W, X), "must be integers"),
        (MOE, (*EXPERTS[:4], DOWN[:3]), "differ in their number of experts"),
    ],
)
def test_bad_operands(op, arrays, cause):
    with pytest.raises(NodeError, match=cause):
        graph_of(op, *arrays)
