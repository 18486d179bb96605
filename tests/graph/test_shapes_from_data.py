"""Sizes that are computed from values, and not from other sizes."""

from graph import Graph, ops


def test_sizes_from_different_data_are_not_taken_to_be_equal():
    g = Graph()
    a, b = (ops.Range()(0, g.input("int32", ()), 1) for _ in range(2))
    assert a.reshape(ops.Concat(0)(ops.ShapeOf()(a), [-1])).shape == (None, 1)
    assert a.reshape(ops.Concat(0)(ops.ShapeOf()(b), [-1])).shape == (None, None)


def test_a_size_may_come_from_any_scalar_function_of_constants():
    count = ops.Relu()(Graph().constant(3.0)).astype("int32")
    assert ops.Range()(0, count, 1).shape == (3,)
