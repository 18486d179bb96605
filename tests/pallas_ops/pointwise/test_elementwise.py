"""The launcher, through `elementwise`: shapes, broadcasts, transforms and sharding."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops
from pallas_ops import elementwise
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from tests import support
from tests.support.closeness import assert_close, ulps
from tests.support.tiers import full, implementations, slow, sweep

from .elementwise_cases import CASES, SILU_GATE, ULPS, with_gradients

BF16 = jnp.bfloat16
KERNELS = ["mosaic_gpu", "interpret"]
COLLECTIVE = re.compile(r" (all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\(")


def gated_formula(x, y, mask):
    return jnp.where(mask, x * y, x - 2 * y)


gated = elementwise(gated_formula)


def whole_numbers(rng, shape, dtype=np.float32):
    """Small enough that every result is exact in bfloat16, and every sum in float32."""
    return rng.integers(-9, 10, shape).astype(dtype)


def sum_to(shape, x):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def check_gated(shapes, dtypes=(BF16, BF16), seed=0):
    rng = np.random.default_rng(seed)
    x, y = (whole_numbers(rng, *pair) for pair in zip(shapes, dtypes, strict=False))
    mask = np.asarray(rng.random(shapes[2]) < 0.5)
    dtype = x.dtype if x.dtype == y.dtype else np.float32
    cotangent = whole_numbers(rng, np.broadcast_shapes(*shapes), dtype)

    @jax.jit
    def run(x, y, mask, cotangent):
        value, pullback = jax.vjp(lambda x, y: gated(x, y, mask), x, y)
        return value, *pullback(cotangent)

    got = run(x, y, mask, cotangent)
    a, b, g = (np.asarray(z, float) for z in (x, y, cotangent))
    want = [
        np.where(mask, a * b, a - 2 * b).astype(cotangent.dtype),
        sum_to(x.shape, np.asarray(g * np.where(mask, b, 1))).astype(x.dtype),
        sum_to(y.shape, np.asarray(g * np.where(mask, a, -2))).astype(y.dtype),
    ]
    for pair in zip(got, want, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.every_jax
@sweep(
    shape=[(), (0, 3), (127,), (2, 128), (2049,), (4096 + 128,)],
    implementation=KERNELS,
    quick=["implementation", {"implementation": "mosaic_gpu"}],
    slow="shape implementation",
)
def test_lengths_around_the_tile(shape, implementation):
    check_gated([shape] * 3)


@pytest.mark.every_jax
@sweep(
    shapes=[
        [(3, 768), (768,), ()],  # A bias, in whole vecs.
        [(3, 771), (771,), (3, 1)],  # Vecs that straddle rows.
        [(2, 3, 16, 32), (), (2, 1, 1, 32)],  # A padding mask.
        [(2, 2, 24, 24), (2, 2, 24, 1), (24, 24)],  # A causal mask, and one value for each row.
        [(50, 1), (1, 48), (0, 1, 1)],
    ],
    implementation=IMPLEMENTATIONS,
    quick=["shapes", {"implementation": "mosaic_gpu"}],
)
def test_broadcasts(shapes, implementation):
    check_gated(shapes)


@sweep(seed=range(16), implementation=KERNELS, slow="implementation")
def test_random_shapes_and_broadcasts(seed, implementation):
    rng = np.random.default_rng(seed)
    shape = np.array([])
    while not 1500 < shape.prod() < 7000:
        shape = rng.choice([1, 2, 3, 4, 7, 8, 16, 33, 200], rng.integers(2, 6))
    shapes = [np.where(rng.random(len(shape)) < keep, shape, 1) for keep in (0.9, 0.5, 0.5)]
    shapes = [tuple(x[rng.integers(2) * i // 2 :].tolist()) for i, x in enumerate(shapes)]
    with jax.numpy_dtype_promotion("standard"):  # The formula itself mixes the two types.
        check_gated(shapes, rng.choice(["float32", "bfloat16", "float16"], 2), seed)


def test_half_types_are_rounded_once(implementation):
    there_and_back = elementwise(lambda x: (x + 4096) - 4096)
    x = np.array([1, 3], BF16)
    np.testing.assert_array_equal(there_and_back(x), x, strict=True)


@implementations(*KERNELS)
def test_formulas_that_ignore_operands(implementation):
    x, row = np.ones((2, 3), np.float32), np.float32([1, 2, 3])
    results = jax.jit(with_gradients(elementwise(lambda x, y: 2 * y)))(x, row)
    np.testing.assert_equal(jax.device_get(results), (2 * x * row, (0 * x, 4 * x[0])))
    np.testing.assert_array_equal(elementwise(lambda x: 7.0)(x), 7 * x, strict=True)


def test_a_formula_of_ops_is_one_kernel_each_way():
    op = elementwise(
        lambda a, b: pallas_ops.mul(pallas_ops.gelu(a), pallas_ops.clip(b, 0)), name="geglu"
    )
    x = jax.ShapeDtypeStruct((64, 64), BF16)
    program = support.compile_for_gpu(with_gradients(op), x, x)
    assert sorted(kernel.name for kernel in program.kernels) == ["geglu", "geglu_backward"]


@jax.custom_jvp
def _awkward_slope(x):
    return x + 1


_awkward_slope.defjvps(lambda tangent, _, x: tangent * lax.digamma(x))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: lax.digamma(x), "the formula uses the primitive 'digamma'"),
        (lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x), "the formula uses the primitive 'cond'"),
        (lambda x: abs(lax.complex(x, x)), "the formula uses the primitive 'complex'"),
        (lambda x: (x * jnp.ones(3)).sum(), "the formula uses the primitive 'broadcast_in_dim'"),
        (lambda x: _awkward_slope(x), "the derivative uses the primitive 'digamma'"),
    ],
)
def test_what_cannot_be_a_kernel_is_named_or_left_to_xla(formula, message):
    x, op = np.float32([0.5, 2]), with_gradients(elementwise(formula))
    for implementation in "mosaic_gpu", "interpret":
        with pytest.raises(ValueError, match=f"elementwise: {message}"):
            jax.eval_shape(functools.partial(op, implementation=implementation), x)
    want = jax.jit(jax.vmap(with_gradients(formula)))(x)
    np.testing.assert_allclose(jax.tree.leaves(jax.jit(op)(x)), jax.tree.leaves(want), rtol=1e-6)


def test_a_formula_that_closes_over_a_tracer():
    def scaled(scale, implementation=None):
        return elementwise(lambda x: x * scale)(
            np.float32([1, 2]), implementation=implementation
        ).sum()

    assert jax.grad(scaled)(5.0) == 3
    with pytest.raises(ValueError, match="a traced value that is not one of its operands"):
        jax.grad(scaled)(5.0, "interpret")


def test_symbolic_dimensions_are_left_to_xla():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), BF16)
    assert jax.eval_shape(pallas_ops.silu_gate, x, x).shape == x.shape
    with pytest.raises(ValueError, match="relu: an operand has a symbolic dimension"):
        jax.eval_shape(functools.partial(pallas_ops.relu, implementation="mosaic_gpu"), x)


def test_bad_formulas():
    with pytest.raises(TypeError, match="formula must be a function, but is 3"):
        elementwise(3)
    with pytest.raises(TypeError, match="elementwise: formula must return one scalar"):
        elementwise(lambda x: (x, x))(1.0)
    with pytest.raises(TypeError, match="gated_formula: needs at least one operand"):
        gated()


# Transforms.


@implementations("xla", "mosaic_gpu", slow("reference"), slow("interpret"))
@pytest.mark.every_jax
def test_nested_vmap_over_any_axes(implementation):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (5, 3, 4)), whole_numbers(rng, (4,))
    mapped = jax.vmap(jax.vmap(with_gradients(pallas_ops.mul), (1, 0)), (1, None))
    value, (da, db) = jax.jit(mapped)(a, b)
    a = a.transpose(1, 2, 0)
    np.testing.assert_array_equal(value, a * b[:, None])
    np.testing.assert_array_equal(da, np.broadcast_to(b[:, None], a.shape))
    np.testing.assert_array_equal(db, a.sum(-1))


@implementations("xla", "mosaic_gpu", full("reference"), full("interpret"))
@pytest.mark.slow
def test_nested_vmap_past_the_limit_of_a_second_grid_axis(implementation):
    a, b = whole_numbers(np.random.default_rng(0), (2, 2, 70000, 8), BF16)
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.vmap(pallas_ops.mul)))(a, b), a * b)


@implementations("xla", "mosaic_gpu", full("reference"), full("interpret"))
@pytest.mark.slow
def test_grad_of_vmap_with_a_shared_operand(implementation):
    a, b = np.ones((1024, 2), BF16), np.array([1, 2], BF16)  # A bfloat16 sum would stall at 256.
    _, (da, db) = jax.jit(with_gradients(jax.vmap(pallas_ops.mul, (0, None))))(a, b)
    np.testing.assert_equal(jax.device_get((da, db)), (np.tile(b, (1024, 1)), [1024, 1024]))


@implementations("xla", "mosaic_gpu", slow("reference"), slow("interpret"))
@pytest.mark.every_jax
def test_scan_and_eager_grad(implementation):
    def product(x, factors):
        return lax.scan(lambda x, y: (pallas_ops.mul(x, y), None), x, factors)[0].sum()

    gradient = jax.grad(product, 1)(np.float32([1, 2]), np.float32([[3, 4], [5, 6]]))
    np.testing.assert_array_equal(gradient, [[5, 12], [3, 8]])


# The interpreter's effects are refused by `checkpoint`.
@implementations("mosaic_gpu", "xla", "reference")
def test_checkpoint(implementation):
    cube = jax.checkpoint(lambda x: pallas_ops.mul(pallas_ops.mul(x, x), x))
    _, [gradient] = jax.jit(with_gradients(cube))(np.float32([1, 2]))
    np.testing.assert_array_equal(gradient, [3, 12])


@implementations("reference", "xla", slow("interpret"), slow("mosaic_gpu"))
def test_hessian(implementation):
    hessian = jax.jit(jax.hessian(lambda x: pallas_ops.mul(x, pallas_ops.pow(x, 2)).sum()))
    np.testing.assert_array_equal(hessian(np.float32([1, 2])), [[6, 0], [0, 12]])


def test_numpy_operands_and_numbers_with_jit_disabled():
    x = np.float32([1, 2])
    with jax.disable_jit():
        np.testing.assert_array_equal(pallas_ops.mul(x, 3), 3 * x)
        np.testing.assert_array_equal(gated(x, 3, x > 1), [-5, 6])


def test_the_default_takes_xla_on_cpu_and_differentiates_there():
    a, b = np.random.default_rng(0).normal(size=(2, 50)).astype(np.float32)
    run = jax.jit(with_gradients(pallas_ops.silu_gate))
    assert "mosaic" not in run.trace(a, b).lower(lowering_platforms=("cpu",)).as_text()
    value, (_, db) = run(a, b)
    assert_close(value, SILU_GATE.value(a.astype(float), b), ulps(2 * ULPS))
    assert_close(db, SILU_GATE.slopes(a.astype(float), b)[1], ulps(ULPS))


# Sharding.


def biased_loss(x, y, bias):
    return pallas_ops.mul(pallas_ops.mul(x, y), bias).sum()


def check_sharded_gradients(gradient, place):
    rng = np.random.default_rng(0)
    x, y, bias = (whole_numbers(rng, shape) for shape in [(4, 6), (4, 6), (6,)])
    want = y * bias, x * bias, (x * y).sum(0)
    np.testing.assert_equal(jax.device_get(jax.jit(gradient)(*place(x, y, bias))), want)


@pytest.mark.every_jax
@sweep(
    axis_type=[AxisType.Explicit, AxisType.Auto],
    name=[None, "xla", "interpret"],
    quick="name",
    slow="axis_type name",
)
def test_sharded_operands(axis_type, name):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    specs = P("data", "model"), P(), P("model")
    with (
        jax.set_mesh(mesh),
        pallas_ops.default_implementation(name),
        support.interpreting(detect_races=False),
    ):
        check_sharded_gradients(
            jax.grad(biased_loss, (0, 1, 2)), lambda *xs: jax.device_put(xs, specs)
        )


@pytest.mark.parametrize("name", [None, "xla", slow("interpret")])
@pytest.mark.every_jax
def test_inside_shard_map_with_a_replicated_operand(name):
    mesh = jax.make_mesh(
        (2, 2), ("data", "unused"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P("data"), P()), out_specs=P())
    def loss(x, y, bias):
        return lax.psum(biased_loss(x, y, bias) + 0 * pallas_ops.div(x, bias**2 + 1).sum(), "data")

    with pallas_ops.default_implementation(name), support.interpreting(detect_races=False):
        check_sharded_gradients(jax.grad(loss, (0, 1, 2)), lambda *xs: xs)


@pytest.mark.parametrize("style", [slow("explicit"), "automatic", slow("shard_map")])
@pytest.mark.every_jax
def test_kernels_on_sharded_operands_need_no_collective(style):
    axis_type = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = support.gpu_mesh(axis_type, data=2, model=2)
    spec = P("data") if style == "shard_map" else P("data", "model")
    x = jax.ShapeDtypeStruct((64, 1024), BF16, sharding=NamedSharding(mesh, spec))
    mask = jax.ShapeDtypeStruct((1024,), bool, sharding=NamedSharding(mesh, P()))

    def step(a, b, mask):
        fill = with_gradients(
            lambda a, b: pallas_ops.masked_fill(pallas_ops.silu_gate(a, b), mask, 0)
        )
        return fill(a, b)

    if style == "shard_map":  # It doesn't use the "model" axis.
        step = jax.shard_map(step, in_specs=(spec, spec, P()), out_specs=spec)
    with jax.set_mesh(mesh):
        program = support.compile_for_gpu(step, x, x, mask, out_shardings=x.sharding)
    assert not COLLECTIVE.findall(program.hlo)
    assert [kernel.blocks for kernel in program.kernels] == [16 if style == "shard_map" else 8] * 4


def every_op(x, row):
    """Each op's value and gradients, with a broadcast operand wherever it takes several."""
    functions = {
        str(case): lambda x, row, case=case: case(*(x, row, 2 * x)[: case.arity]).astype(x.dtype)
        for case in CASES
    }
    functions["where"] = lambda x, row: pallas_ops.where(x > 1, row, x)
    functions["masked_fill"] = lambda x, row: pallas_ops.masked_fill(x, row > 1, row)
    results = {name: jax.vjp(function, x, row) for name, function in functions.items()}
    return {name: (value, pullback(x)) for name, (value, pullback) in results.items()}


def laid_out(style, mesh_of, sizes):
    """A mesh, the shardings of `every_op`'s operands, and the function to call on them."""
    mesh = mesh_of(AxisType.Explicit if style == "explicit" else AxisType.Auto, **sizes)
    whole, columns = P(*sizes), P(*list(sizes)[1:])
    function = every_op
    if style == "shard_map":
        names = jax.eval_shape(every_op, 1.0, 1.0)
        results = dict.fromkeys(names, (whole, (whole, columns)))
        function = jax.shard_map(every_op, in_specs=(whole, columns), out_specs=results)
    return mesh, (NamedSharding(mesh, whole), NamedSharding(mesh, columns)), function


def cpu_mesh(axis_type, **sizes):
    axis_types = (axis_type,) * len(sizes)
    return jax.make_mesh((*sizes.values(),), (*sizes,), axis_types, devices=jax.devices("cpu"))


@sweep(
    style=["explicit", "automatic", "shard_map"],
    sizes=[{"data": 4}, {"data": 2, "model": 2}],
    slow="style",
)
@pytest.mark.usefixtures("unoptimised")
def test_every_op_on_four_devices_gives_the_results_of_one(style, sizes):
    rng = np.random.default_rng(0)
    xs = tuple(rng.uniform(0.1, 4, shape).astype(np.float32) for shape in [(8, 6), (6,)])
    want = jax.device_get(jax.jit(every_op)(*xs))
    mesh, shardings, function = laid_out(style, cpu_mesh, sizes)
    with jax.set_mesh(mesh):
        got = jax.jit(function)(*jax.device_put(xs, shardings))
    for name, results in got.items():
        assert results[0].sharding.is_equivalent_to(shardings[0], 2), name
        for pair in zip(jax.tree.leaves(results), jax.tree.leaves(want[name]), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.full
def test_no_op_gathers_on_four_gpus():
    """Under automatic sharding, the one style in which the compiler may choose to gather."""
    mesh, shardings, function = laid_out("automatic", support.gpu_mesh, {"data": 2, "model": 2})
    pairs = zip([(8, 1024), (1024,)], shardings, strict=True)
    xs = [jax.ShapeDtypeStruct(shape, BF16, sharding=sharding) for shape, sharding in pairs]
    with jax.set_mesh(mesh):
        program = support.compile_for_gpu(function, *xs)
    assert set(COLLECTIVE.findall(program.hlo)) == {"all-reduce"}  # Of the gradients of `row`.
    assert len(program.kernels) > len(CASES)
    assert {kernel.blocks for kernel in program.kernels} == {1}  # A quarter of `x` is one tile.
