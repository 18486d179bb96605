"""Arithmetic on shapes is done at trace time, in int64, and on unknown sizes while recording."""

import jax
import numpy as np
import pytest

from graph import Graph, ops
from tests.graph.helpers import normal

FAR = np.iinfo(np.int64).max
TABLE = normal(16, 2)


def size(x, axis):
    return ops.ShapeOf(start=axis, end=axis + 1)(x)


def scalar_size(x, axis):
    return ops.Gather()(ops.ShapeOf()(x), axis)


def split_heads(x):
    width = ops.Unsqueeze(axes=0)(ops.Div()(scalar_size(x, 2), 2))
    return ops.Reshape()(x, ops.Concat()(ops.ShapeOf(end=2)(x), np.array([2]), width))


def expand_as_exported(x):
    """PyTorch's exporter replaces each -1 of `expand` with 1."""
    shape = ops.Concat()(size(x, 0), np.array([-1, -1]))
    ones = ops.ConstantOfShape(value=np.int64(1))(ops.ShapeOf()(shape))
    return ops.Expand()(x[:1], ops.Where()(ops.Equal()(shape, ones * -1), ones, shape))


def half_by_way_of_floats(x):
    half = ops.Ceil()(ops.Cast("float32")(size(x, 1)) * 0.5)
    return ops.Slice()(x, [0], ops.Cast("int64")(half), [1])


def scatter_into_shape(x):
    shape = ops.ScatterND()(x.graph.constant(np.array([-1, 0])), np.array([[1]]), size(x, 1))
    return ops.Reshape()(x, shape)


CASES = {
    "heads": (split_heads, ("batch", "time", 2, 3), lambda x: x.reshape(*x.shape[:2], 2, 3)),
    "all but the last": (
        lambda x: ops.Slice()(x, [0], size(x, 1) - 1, [1]),
        ("batch", None, 6),
        lambda x: x[:, :-1],
    ),
    "to the end": (
        lambda x: ops.Slice()(x, [0, 1], [FAR, FAR], [1, 2]),
        ("batch", "time", 5),
        lambda x: x[..., 1:],
    ),
    "reversed": (
        lambda x: ops.Slice()(x, [-1], [-FAR], [1], [-1]),
        ("batch", "time", 6),
        lambda x: x[:, ::-1],
    ),
    "clamped by the largest int64": (
        lambda x: ops.Slice()(x, [0], ops.ElemMin()(size(x, 1), np.array([FAR])), [1]),
        ("batch", ..., 6),
        lambda x: x,
    ),
    "a constant cut to length": (
        lambda x: ops.Slice()(TABLE, [0], size(x, 1)),
        (None, 2),
        lambda x: TABLE[: x.shape[1]],
    ),
    "positions": (
        lambda x: ops.Range()(0, scalar_size(x, 1)),
        ("time",),
        lambda x: np.arange(x.shape[1]),
    ),
    "causal mask": (
        lambda x: ops.Trilu()(ops.ConstantOfShape(1.0)(ops.Tile()(size(x, 1), [2]))),
        ("time", "time"),
        lambda x: np.triu(np.ones((x.shape[1],) * 2)),
    ),
    "rows": (
        lambda x: ops.Reshape()(x, ops.Concat()(ops.ReduceProd()(ops.ShapeOf(end=2)(x)), [6])),
        (None, 6),
        lambda x: x.reshape(-1, 6),
    ),
    "mean by size": (
        lambda x: ops.ReduceSum(keepdims=False)(x) / ops.CastLike()(ops.SizeOf()(x), x),
        (),
        np.mean,
    ),
    "uneven split": (
        lambda x: ops.Split(axis=1)(x, ops.Concat()([1], size(x, 1) - 1))[1],
        ("batch", None, 6),
        lambda x: x[:, 1:],
    ),
    "expand": (expand_as_exported, ("batch", "time", 6), lambda x: x[[0] * len(x)]),
    "floats": (half_by_way_of_floats, (..., None, ...), lambda x: x[:, : (x.shape[1] + 1) // 2]),
    "scatter": (scatter_into_shape, (None, "time"), lambda x: x.reshape(-1, x.shape[1])),
}


@pytest.mark.parametrize(("build", "shape", "expected"), CASES.values(), ids=CASES)
def test_one_program_at_each_size(build, shape, expected):
    g = Graph()
    y = build(g.input("float32", ("batch", "time", 6)))
    g.output(y)
    assert all(wanted in (..., found) for wanted, found in zip(shape, y.shape, strict=True))
    apply = jax.jit(g.compile().apply)
    for x in (normal(2, 3, 6), normal(1, 6, 6)):
        np.testing.assert_allclose(apply({}, {}, x)[0], expected(x), 1e-5, 1e-6)


def test_an_unknown_size_is_not_taken_to_differ_from_a_number():
    x = Graph().input("float32", ("n",))
    shape = ops.Where()(ops.Equal()(size(x, 0), 3), 7, 9)
    assert ops.ConstantOfShape()(shape).shape == (None,)


def test_only_what_data_decides_is_unknown():
    g = Graph()
    x = g.input("float32", ("batch", 1, 6))
    assert [y.shape for y in ops.TopK()(x, g.input("int32", ()))] == [("batch", 1, None)] * 2
    assert ops.Squeeze(axes=1)(x).shape == ("batch", 6)
    assert ops.Squeeze()(x).shape is None


def test_constants_keep_64_bits_until_they_reach_the_device():
    g = Graph()
    large = g.constant(np.int64([2**40 + 6, -(2**40) - 7]))
    g.output(ops.Div()(large, np.int64(2**38)), large % 16)
    (quotients, remainders), _ = g.compile().apply({}, {})
    assert (quotients.tolist(), remainders.tolist()) == ([4, -4], [6, 9])


def test_a_large_fill_is_not_built_while_recording():
    g = Graph()
    assert ops.ConstantOfShape()(g.constant(np.array([2**20, 2**20]))).shape == (2**20, 2**20)
    assert ops.Range()(g.constant(np.int64(0)), 2**31 - 1).shape == (2**31 - 1,)
