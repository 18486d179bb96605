"""Infinities, NaNs, and amounts and values that are out of range."""

import numpy as np
import onnx
import pytest

from graph import ops
from tests.graph.ops.calls import run
from tests.support.onnx_models import as_function, assert_same, one_node


def result(op_type, *inputs, **node):
    model, feeds = one_node(op_type, inputs, 21, **node)
    return as_function(model)(*feeds)[0]


@pytest.mark.parametrize(
    ("pads", "expected"),
    [((-3, 2), [4, 3, 2]), ((2, -3), [3, 2, 1]), ((-2, 3), [3, 4, 3, 2, 1]), ((-1, -1), [2, 3])],
)
def test_a_reflection_sees_what_is_cropped(pads, expected):
    x, expected = np.float32([1, 2, 3, 4]), np.float32(expected)
    assert_same(result("Pad", x, np.int64(pads), constants=[1], mode="reflect"), expected)
    assert_same(run(ops.ReflectionPad1d(pads), x[None]), expected[None])


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_an_infinite_coordinate_is_outside_the_image(mode):
    image = np.float32([[[[1, 2, 3], [4, 5, 6]]]])
    grid = np.float32([[[[np.inf, -1], [-np.inf, 1], [1e30, np.inf]]]])
    for padding, expected in ("border", [3, 4, 6]), ("zeros", [0, 0, 0]):
        y = result("GridSample", image, grid, mode=mode, padding_mode=padding, align_corners=1)
        assert_same(y, np.float32([[[expected]]]))


@pytest.mark.parametrize(
    "to", ["INT8", "UINT8", "INT32", "UINT32", "INT64", "UINT64", "INT4", "FLOAT16", "FLOAT8E4M3FN"]
)
def test_a_cast_out_of_range_is_the_same_from_a_constant(to):
    x = np.float32([300.5, -0.5, -1, -300, 7e4, 1e30, -1e30, np.inf, -np.inf, np.nan])
    cast = {"to": getattr(onnx.TensorProto, to)}
    folded, computed = result("Cast", x, constants=[0], **cast), result("Cast", x, **cast)
    np.testing.assert_array_equal(*(np.asarray(y).astype(float) for y in (folded, computed)))
    if to == "INT8":
        assert folded.tolist() == [127, 0, -1, -128, 127, 127, -128, 127, -128, 0]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("ReduceMax", {}),
        ("ReduceMin", {}),
        ("GlobalMaxPool", {}),
        ("MaxPool", {"kernel_shape": [4097]}),
        ("MaxPool", {"kernel_shape": [17], "strides": [17]}),
        ("MaxPool", {"kernel_shape": [3], "strides": [2]}),
    ],
)
def test_an_extreme_of_a_long_row_keeps_its_nan(op_type, attributes):
    x = np.append(np.ones(4096), np.nan).astype(np.float32).reshape(1, 1, -1)
    assert np.isnan(result(op_type, x, **attributes))[0, 0, -1]
