"""The tensor ops, called directly on symbolic tensors."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from graph import Graph, Sequential, ops
from graph.ops.maths import functions
from tests.graph.helpers import KEY, graph_of, kinds, normal
from tests.graph.ops.calls import as_function, recorded, run
from tests.support.onnx_models import assert_same

X, MATRIX, VECTOR = normal(2, 3, 4), normal(3, 4), normal(4)
INDICES = np.int32([2, 0, 2])

DEFAULTS = {
    "Transpose": (ops.Transpose(), X.T),
    "Squeeze": (lambda x: ops.Squeeze()(x[:1, :, :1]), X[0, :, 0]),
    "Unsqueeze": (lambda x: ops.Unsqueeze()(x, [1]), X[:, None]),
    "Concat": (lambda x: ops.Concat()(x, x), np.concatenate([X, X])),
    "Split": (lambda x: ops.Split(axis=1, num_outputs=2)(x)[1], X[:, 2:]),
    "Gather": (lambda x: ops.Gather()(x, 1), X[1]),
    "Clip": (lambda x: ops.Clip()(x, max=0), np.minimum(X, 0)),
    "Where": (lambda x: ops.Where()(x > 0, x, -1), np.where(X > 0, X, -1)),
    "Pow": (lambda x: 2**x + x**3, 2**X + X**3),
    "ReduceSum": (ops.ReduceSum(), X.sum(keepdims=True)),
    "ReduceMean": (ops.ReduceMean(axes=-1, keepdims=False), X.mean(-1)),
    "CumProd": (ops.CumProd(), X.cumprod(0)),
    "ArgMax": (ops.ArgMax(), X.argmax(0, keepdims=True)),
    "TopK": (lambda x: ops.TopK()(x, 2)[1], np.argsort(-X)[..., :2]),
    "OneHot": (lambda x: ops.OneHot()(x > 0, 2), np.float32(np.stack([X <= 0, X > 0], -1))),
    "EyeLike": (lambda x: ops.EyeLike()(x[0]), np.eye(3, 4)),
    "ConstantOfShape": (lambda x: ops.ConstantOfShape(dtype=bool)(ops.ShapeOf()(x)), X > 9),
    "Gemm": (lambda x: ops.Gemm(trans_b=True)(x, MATRIX, c=1.0), X @ MATRIX.T + 1),
    "Einsum": (ops.Einsum("ijk->kj"), X.sum(0).T),
    "ScatterND": (
        lambda x: ops.ScatterND("add")(x, np.zeros((2, 0), int), np.stack([X, X])),
        3 * X,
    ),
    "TensorScatter": (
        lambda x: ops.TensorScatter()(x, -x[:, :1]),
        X * np.float32([[-1], [1], [1]]),
    ),
}


@pytest.mark.parametrize(("build", "expected"), DEFAULTS.values(), ids=DEFAULTS)
def test_defaults_and_python_inputs(build, expected):
    assert_same(run(build, X), expected)


def test_python_numbers_do_not_widen_half_types():
    def build(x):
        return ops.Clip()(ops.ElemMax()(x * 2 / 3.0, 0.1) ** 2 % 5, 0, 4) - 1

    assert run(build, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize("op", [ops.ReduceSum(), ops.CumSum()], ids=str)
def test_half_types_accumulate_in_float32(op):
    assert run(op, np.ones(1024, jnp.bfloat16))[-1] == 1024


TWINS = [ops.Add(), ops.Sub(), ops.Mul(), ops.Div(), ops.Pow(), ops.Mod(), ops.Mod(fmod=True)]
TWINS += [ops.ElemMin(), ops.ElemMax(), ops.ElemSum(), ops.ElemMean(), ops.Clip(), ops.GeGLU()]
TWINS += [ops.Equal(), ops.Less(), ops.LessOrEqual(), ops.Greater(), ops.GreaterOrEqual()]


@pytest.mark.parametrize("op", [*TWINS, lambda a, b: ops.Where()(a, a, b)])
def test_only_a_named_implementation_launches_a_kernel(op):
    def program(**options):
        return str(jax.make_jaxpr(recorded(op, VECTOR, VECTOR, **options))(VECTOR, VECTOR))

    launch = r"pallas_call|core_map|mpmd_map"
    assert re.search(launch, program(implementation="mosaic_gpu"))
    assert not re.search(launch, program())


def test_a_chain_of_maths_is_one_kernel(implementation):
    chain = Sequential(ops.Neg(), ops.Exp(), ops.Log1p(), ops.Sqrt())
    g = graph_of(chain, X).fuse_elementwise_chains()
    assert kinds(g) == ["Input", "Fused"]
    assert_same(as_function(g)(X), np.sqrt(np.log1p(np.exp(-X))))


# The module imports `Div`, and defines the others.
FUNCTIONS = [x for x in ops.__all__ if x in vars(functions).keys() - {"Div"}]


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("name", [x for x in FUNCTIONS if getattr(ops, x).has_kernel])
def test_the_kernel_of_each_function(name, implementation):
    x = np.linspace(0.05, 0.95, 8, dtype=np.float32) + (name == "Acosh")
    exact = {"Neg": np.negative, "Erf": np.vectorize(math.erf)}.get(name)
    exact = exact or getattr(np, name.lower())
    function = recorded(getattr(ops, name)(), x, implementation=implementation)
    y, pull_back = jax.vjp(function, x)
    wide, step = np.float64(x), 1e-6
    slope = (exact(wide + step) - exact(wide - step)) / (2 * step)
    assert_same((y, *pull_back(np.ones_like(x))), (exact(wide), slope))


def test_atan_of_a_ratio_in_each_quadrant_and_on_the_axes():
    y, x = np.float32([[1, 2, -3, -4, 5, 5, 0, 0], [2, -1, 1, -3, 0, -0.0, 7, 0]])
    angle, pull_back = jax.vjp(recorded(ops.AtanOfRatio(), y, x), y, x)
    with np.errstate(all="ignore"):
        expected = np.arctan(np.float64(y) / x), x / (x * x + y * y), -y / (x * x + y * y)
    assert_same((angle, *pull_back(np.ones_like(x))), tuple(map(np.nan_to_num, expected)))


def test_scatter_product_has_a_gradient_at_repeated_indices_and_zeros():
    data, updates = np.float32([2, 3, 5]), np.float32([0, 7, 11])
    op = ops.ScatterElements(reduction="mul")
    function = recorded(lambda x, u: op(x, INDICES, u), data, updates)
    gradients = jax.jit(jax.grad(lambda *xs: function(*xs).sum(), (0, 1)))(data, updates)
    assert_same(gradients, (np.float32([7, 1, 0]), np.float32([55, 2, 0])))


def test_scatter_mean_of_integers_does_not_overflow():
    big = np.int32([2**31 - 1, -5, 2**31 - 2])
    result = run(lambda x, u: ops.ScatterElements(reduction="mean")(x, INDICES, u), big, big)
    assert result.tolist() == [(2**31 - 6) // 2, -5, (3 * 2**31 - 5) // 3]


def test_norm_has_a_zero_gradient_at_zero():
    zeros = np.zeros(3, np.float32)
    function = recorded(ops.ReduceL2(keepdims=False), zeros)
    assert_same(jax.jit(jax.grad(function))(zeros), zeros)


def test_a_traced_index_out_of_range_reads_nan():
    assert np.isnan(run(ops.Gather(), VECTOR, np.int32([4, -5]))).all()
    assert np.isnan(run(ops.GatherND(), VECTOR, np.int32([[4], [-5]]))).all()


@pytest.mark.parametrize("op", [ops.NegativeLogLikelihoodLoss, ops.SoftmaxCrossEntropyLoss])
def test_losses_ignore_only_what_they_are_told_to(op):
    labels = np.int32([-100, 4, -1])
    assert np.isnan(run(op(reduction="none"), MATRIX, labels)).all()
    assert run(op(ignore_index=-1), MATRIX * np.nan, np.int32([-1] * 3)) == 0


SIZED = {
    "NonZero padded": (ops.NonZero(size=5, fill_value=-1), [[[0, 2, 3, 4, -1]]]),
    "NonZero cut": (ops.NonZero(size=2), [[[0, 2]]]),
    "Compress": (lambda x: ops.Compress(size=3)(x, x > 2), [[5, 5, 0]]),
    "Compress past the length": (
        lambda x: ops.Compress(0, size=6, fill_value=9)(x, x > 1),
        [[5, 5, 2, 9, 9, 9]],
    ),
    "Compress of nothing": (lambda x: ops.Compress(size=1)(x[:0], x[:0] > 1), [[0]]),
    "Compress by a constant": (lambda x: ops.Compress()(x, np.array([False, True])), [[0]]),
    "Unique": (
        ops.Unique(size=5, fill_value=9),
        [[0, 1, 2, 5, 9], [1, 4, 3, 0, 0], [3, 0, 3, 2, 1], [1, 1, 1, 2, 0]],
    ),
    "Unique unsorted": (
        ops.Unique(sorted=False, size=5, fill_value=9),
        [[5, 0, 2, 1, 9], [0, 1, 3, 4, 0], [0, 1, 0, 2, 3], [2, 1, 1, 1, 0]],
    ),
    "Unique unsorted and cut": (lambda x: ops.Unique(sorted=False, size=2)(x)[0], [[5, 0]]),
}


@pytest.mark.parametrize(("build", "expected"), SIZED.values(), ids=SIZED)
def test_a_size_makes_a_search_jittable(build, expected):
    x = np.int32([5, 0, 5, 2, 1])
    results = jax.jit(recorded(build, x))(x)
    assert [result.tolist() for result in jax.tree.leaves(results)] == expected


def test_compress_without_a_size_is_differentiable_but_not_jittable():
    function = recorded(lambda x: ops.Compress()(x, x > 0, name="positive"), VECTOR)
    check_grads(function, [VECTOR], order=1, modes=["rev"], eps=1e-3)
    with pytest.raises(ValueError, match=r"positive.*size"):
        jax.jit(function)(VECTOR)


ROWS = np.zeros((4096, 2), np.float32)
DRAWS = {
    "RandomNormalLike": (ops.RandomNormalLike(mean=3, scale=2), "float32", 3, 2),
    "RandomUniformLike": (ops.RandomUniformLike(2, 5, dtype="float16"), "float16", 3.5, 0.75**0.5),
    "RandomNormal": (
        lambda x: x.graph.add_node(ops.RandomNormal(shape=ROWS.shape, dtype="bfloat16"), []),
        "bfloat16",
        0,
        1,
    ),
    "RandomUniform": (
        lambda x: x.graph.add_node(ops.RandomUniform(shape=ROWS.shape), []),
        "float32",
        0.5,
        12**-0.5,
    ),
    "Bernoulli": (lambda x: ops.Bernoulli()(x + 0.2), "float32", 0.2, 0.4),
    "Multinomial": (lambda x: ops.Multinomial(2)(x + np.log([4, 1])), "int32", 0.2, 0.4),
}


@pytest.mark.parametrize(("build", "dtype", "mean", "deviation"), DRAWS.values(), ids=DRAWS)
@pytest.mark.slow
def test_distributions(build, dtype, mean, deviation):
    draws = run(build, ROWS, key=KEY)
    assert (draws.shape, draws.dtype) == (ROWS.shape, dtype)
    draws = np.asarray(draws, np.float64)
    assert draws.mean() == pytest.approx(mean, abs=4 * deviation / draws.size**0.5)
    assert draws.std() == pytest.approx(deviation, rel=0.04)


def test_draws_follow_the_key_and_the_seed():
    one, other = (recorded(ops.RandomUniformLike(seed=seed), VECTOR) for seed in (1, 2))
    draw = one(VECTOR, key=KEY)
    assert (draw == one(VECTOR, key=KEY)).all()
    assert (draw != one(VECTOR, key=jax.random.key(1))).all()
    assert (draw != other(VECTOR, key=KEY)).all()
    with pytest.raises(ValueError, match="key"):
        one(VECTOR)


MISTAKES = [
    (lambda x: ops.Add()(x, MATRIX.T), "do not broadcast"),
    (lambda x: ops.Div()(ops.ShapeOf()(x), 0), "by zero"),
    (lambda x: ops.BitwiseAnd()(x, x), "float32"),
    (lambda x: ops.Reshape()(x, [5, -1]), r"\(5, -1\)|\[5, -1\]"),
    (lambda x: ops.Reshape()(x, [-2, 12]), "below -1"),
    (lambda x: ops.Reshape()(x, [1, 1, 1, 0]), "copies an axis"),
    (lambda x: ops.Reshape()(x, [2.0, 12.0]), "list of integers"),
    (lambda x: ops.Reshape(allowzero=True)(x, [0, -1]), "could be anything"),
    (ops.Transpose((0, 0, 1)), "permutation|repeated"),
    (ops.Squeeze(axes=1), "size not equal to one"),
    (ops.Unsqueeze(), "needs axes"),
    (lambda x: ops.ReduceSum(axes=0)(x, [1]), "both"),
    (ops.ReduceSum(axes=3), "axis 3 is out of bounds"),
    (ops.Split(), "split or num_outputs"),
    (lambda x: ops.Split()(x, [1, 2]), "length of 2"),
    (lambda x: ops.Slice()(x, [0], [1], [0], [0]), "no step 0"),
    (lambda x: ops.Tile()(x, [2]), "for each axis"),
    (lambda x: ops.Gather()(x, [2]), "index 2 is out of range"),
    (lambda x: ops.Gather()(x, x), "must be integers"),
    (lambda x: ops.GatherElements()(x, INDICES), "data's rank"),
    (lambda x: ops.GatherND()(x, [0, 0, 0, 0]), "last axis of indices"),
    (lambda x: ops.ScatterND()(x, np.array([[0, -4]]), x[0, :1]), "index -4 is out of range"),
    (lambda x: ops.ScatterND()(x, np.array([[0]]), x), r"needs \(1, 3, 4\)"),
    (lambda x: ops.TensorScatter()(x[:, :2], x), "longer than the cache"),
    (lambda x: ops.Range()(ops.SizeOf()(x), 0, 0), "delta is 0"),
    (lambda x: ops.Range()(ops.SizeOf()(x), 2**40, 2**20), "does not fit in int32"),
    (lambda x: ops.TopK()(x, 5), "k argument"),
    (ops.BitCast("int16"), "differ in width"),
    (ops.BitCast("int64"), "jax_enable_x64"),
    (lambda x: ops.Gemm()(x, x), "must be a matrix"),
    (lambda x: ops.Gemm()(x[0], MATRIX.T, X), "broadcast"),
    (lambda x: ops.QuantizeLinear()(x, VECTOR), r"scale has shape \(4,\)"),
    (ops.Dft(), "last axis of size 1"),
    (lambda x: ops.SoftmaxCrossEntropyLoss()(x, INDICES), "without their axis 1"),
    (lambda x: ops.SwiGLU()(x, VECTOR), "same shape"),
]


@pytest.mark.parametrize(("build", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_bad_input_is_refused_while_recording(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(Graph().input("float32", X.shape))
