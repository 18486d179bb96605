"""Shapes are exact when a node is recorded, and what can't be known reads as unknown."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graph import Graph, NodeError, Op, Sequential, Static, ops
from tests.graph.helpers import graph_of, normal, random_weights, run

pytestmark = pytest.mark.usefixtures("unoptimised")


def record(build, *shapes, dtype="float32"):
    g = Graph()
    return build(*(g.input(dtype, shape) for shape in shapes))


def reshape_by_own_sizes(x):
    sizes = ops.ShapeOf()(x)
    merged = x.reshape(-1, 12)
    return merged.reshape(ops.Concat(0)(sizes[:2], [3, 4]))


def two_more_rows(a, b):
    """Only one pair of the sizes that are tried suits this, which proves nothing about them."""
    return a[2:] + b.reshape(a.shape[0] - 2, 4)


def u_net_skip(x):
    return ops.ChannelCat(2)(x, ops.UpsampleNearest2d(scale_factor=2)(ops.MaxPool2d(2)(x)))


def concat(axis):
    return ops.Concat(axis)


@pytest.mark.parametrize(
    ("build", "shapes", "expected"),
    [
        (ops.Add(), [("n", 1, 3), (5, 1)], ("n", 5, 3)),
        (ops.Add(), [(None, 3), (5, 3)], (5, 3)),
        (ops.Add(), [("n", 3), (None, 3)], ("n", 3)),
        (ops.MatMul(), [("n", None), (7, 5)], ("n", 5)),
        (concat(1), [("n", 2), ("n", 3)], ("n", 5)),
        (concat(0), [("n", 2), ("n", 2)], (None, 2)),
        (concat(1), [("n", 2, None, None), ("n", 3, 8, 6)], ("n", 5, 8, 6)),
        (ops.Flatten(), [("n", 4, 5)], ("n", 20)),
        (Sequential(ops.Flatten(), ops.Linear(400, 3)), [("n", 16, None, None)], ("n", 3)),
        (ops.ReduceSum(keepdims=False), [("n", 4)], ()),
        (lambda x: ops.Gather(1)(x, [[0, 1]]), [("n", 4, 5)], ("n", 1, 2, 5)),
        (lambda x: x.reshape(-1, 2, 2), [("n", 4)], ("n", 2, 2)),
        (lambda x: x.reshape(-1, 7), [(None,)], (None, 7)),
        (lambda x: x.reshape(2, 6), [(None, 4)], (2, 6)),
        (lambda x: x[:, :512], [("n", "length")], ("n", None)),
        (lambda x: x[:, -1], [("n", "length", 3)], ("n", 3)),
        (lambda x: ops.Split(1, 2)(x)[1], [("n", None)], ("n", None)),
        (reshape_by_own_sizes, [("n", "past + 1", 12)], ("n", "past + 1", 3, 4)),
        (ops.NonZero(), [(3, 4)], (2, None)),
        (lambda x: ops.MaskedSelect()(x, x > 0) * 2, [(3, 4)], (None,)),
        (lambda x: x.reshape(x[0, :2].astype("int32")), [(3, 4)], (None, None)),
        (lambda x: ops.Slice()(x, [0], x[0, :1].astype("int32"), [1]), [(3, 4)], (3, None)),
        (lambda x: x[x[:, 0] > 0], [(3, 4)], (None, 4)),
        (lambda x: ops.Custom(lambda x: jnp.split(x, 2, 1))(x)[1], [("n", 4)], ("n", 2)),
        (u_net_skip, [("n", 1, "height", "width")], ("n", 2, "height", "width")),
        (ops.Relu(), [None], None),
        (ops.Custom(two_more_rows), [(None, 4), (None, 4)], (None, 4)),
        (ops.Custom(lambda x, w: x * w * int(x.shape[0])), [("n", 3), (None,)], ("n", 3)),
    ],
)
def test_shape(build, shapes, expected):
    assert record(build, *shapes).shape == expected


@pytest.mark.parametrize(
    ("build", "shapes", "message"),
    [
        (ops.Add(), [(2, 3), (4,)], r"add_0: Add\(\) on float32 \(2, 3\), float32 \(4,\): "),
        (ops.Add(), [("n", 3), (None, 4)], r"add_0: .*\('n', 3\), float32 \(None, 4\)"),
        (
            ops.Linear(4, 2),
            [("n", 3)],
            r"linear_0: Linear\(.*\('n', 3\): needs a last axis of size 4",
        ),
        (ops.Conv2d(3, 4, 3), [("n", 2, None, None)], r"conv2d_0: Conv2d.*\('n', 2, None, None\)"),
        (concat(0), [(None, 2), (None, 3)], r"concat_0: .*\(None, 2\).*\(None, 3\)"),
        (lambda x: x.reshape(5), [(2, 3)], r"reshape_0: .*\(2, 3\)"),
        (lambda x: x[2], [(2, 3)], "index_0: .*index 2 is out of bounds"),
        (lambda x: x[:, [0, 3]], [("n", 3)], "index_0: .*index 3 is out of bounds"),
        (ops.Custom(lambda x: None), [(2,)], "custom_0: .*fn must return an array"),
        (ops.Softmax(2), [(2, 3)], "softmax_0: .*axis 2 is out of bounds"),
    ],
)
def test_a_mismatch_names_the_node_the_op_and_the_shapes(build, shapes, message):
    with pytest.raises(ValueError, match=message) as raised:
        record(build, *shapes)
    assert "d0" not in str(raised.value)


class Misspelt(Op):
    def apply(self, x, count: Static):
        return x[: count.item()].tranpose()


def misspelt_after_a_comparison(x):
    return x.tranpose() if x.shape[0] > 4 else x.tranpose(1, 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: Misspelt()(x, x[0, 0].astype("int32")),
        ops.Custom(misspelt_after_a_comparison),
        ops.Custom(lambda x: x[: int(x.shape[0])].tranpose()),
    ],
)
def test_an_error_of_the_op_itself_is_not_taken_for_an_unknown_shape(build):
    with pytest.raises(NodeError, match=r"_0: .*has no attribute .?tranpose") as raised:
        record(build, ("n", 3))
    assert isinstance(raised.value.__cause__, AttributeError)


def test_any_error_may_refuse_a_size_if_another_size_works():
    scaled = ops.Custom(lambda x: x * {8: 0.5}[int(x.shape[0])])
    assert record(scaled, ("n", 3)).shape[1] == 3


def test_dtypes_promote_as_in_jax():
    g = Graph()
    half, whole = g.input("bfloat16", (2,)), g.input("int8", (2,))
    results = [half * 2.0, half + np.float32(1), whole + 1, whole / 2, whole < 1, half + whole]
    expected = ["bfloat16", "float32", "int8", "float32", "bool", "bfloat16"]
    assert [result.dtype.name for result in results] == expected
    with jax.enable_x64():
        assert (g.input("float64", ()) * g.input("float32", ())).dtype == np.float64


def test_equal_nodes_are_traced_once():
    traces = []
    op = ops.Custom(lambda x: traces.append(x) or jnp.pad(x, 1))
    assert record(Sequential(*[op] * 50), (None, None)).shape == (None, None)
    assert len(traces) == 1


def test_a_lazy_graph_traces_nothing_until_asked_and_reports_a_mismatch_when_run():
    g = Graph(lazy=True)
    x = g.input("float32", (2, 3))
    y = g.add_node(ops.Linear(4, 2), [x], name="fc", num_outputs=1)
    g.output(y)
    assert y.shape is None
    model = g.compile()
    with pytest.raises(ValueError, match=r"fc: Linear.*float32 \(2, 3\)"):
        model.apply(*random_weights(model), normal(2, 3))


OPERATORS = [
    lambda a, b: (a + b, 1 + a, a - b, 2 - a, a * b, a / b, 3 / b, -a, +a, abs(a), a**2),
    lambda a, b: (a % b, 7 % b, a // b, 7 // b, a @ b.T, np.ones((1, 2), a.dtype) @ a),
    lambda a, b: (a < b, a <= b, a > b, a >= b, a == b, a != 3, np.arange(3) < a),
    lambda a, b: ((a < b) & (a > 0), (a < b) | (a > 0), (a < b) ^ (a > 0), ~(a < b)),
    lambda a, b: (a[1], a[-1, 1:], a[..., None, ::-1], a[[1, 0], [0, 2]], a[:, np.arange(3) > 0]),
    lambda a, b: (a.reshape(3, 2), a.transpose(1, 0), a.astype("float16"), *a),
]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_operators_and_indexing_agree_with_numpy(dtype):
    a, b = np.array([[-7, 3, 4], [5, 0, -1]], dtype), np.array([[2, 3, -3], [5, 1, 4]], dtype)

    def build(a, b):
        return [result for group in OPERATORS for result in group(a, b)]

    g = graph_of(build, a, b)
    results, _ = g.compile().apply({}, {}, a, b)
    for edge, got, expected in zip(g.outputs, results, build(a, b), strict=True):
        node = g.nodes[edge.node]
        assert (got.shape, got.dtype) == (node.shape, node.dtype)
        assert got.dtype.kind == expected.dtype.kind
        np.testing.assert_allclose(got, expected, rtol=1e-6, err_msg=node.name)


def test_indexing_by_tensors():
    x, rows = normal(3, 2), np.array([2, 0], np.int32)
    picked, positive = run(lambda x, rows: (x[rows, 1], x[x > 0]), x, rows)
    np.testing.assert_array_equal(picked, x[rows, 1])
    np.testing.assert_array_equal(positive, x[x > 0])


def test_sizes_from_different_data_are_not_taken_to_be_equal():
    g = Graph()
    a, b = (ops.Range()(0, g.input("int32", ()), 1) for _ in range(2))
    assert a.reshape(ops.Concat(0)(ops.ShapeOf()(a), [-1])).shape == (None, 1)
    assert a.reshape(ops.Concat(0)(ops.ShapeOf()(b), [-1])).shape == (None, None)


def test_a_size_may_come_from_any_scalar_function_of_constants():
    count = ops.Relu()(Graph().constant(3.0)).astype("int32")
    assert ops.Range()(0, count, 1).shape == (3,)
