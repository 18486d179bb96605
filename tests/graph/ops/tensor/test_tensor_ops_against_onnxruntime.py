"""Old versions of the tensor ops, and corners that ONNX's node suite lacks, with x64 off."""

import jax
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from graph import Tensor, load_onnx
from graph.op import Role
from tests.graph.helpers import normal
from tests.support.onnx_models import (
    as_function,
    assert_matches_onnxruntime,
    assert_same,
    one_node,
    run_onnxruntime,
)

FAR = np.iinfo(np.int64).max
X, MATRIX, VECTOR = normal(2, 3, 4), normal(3, 4), normal(4)
TIES = np.float32([[1, 3, 3, 0], [-0.0, 0, -0.0, 0]])
SIGNED = np.int32([[-7, 7, -6], [7, -7, 0]])
BYTES = np.uint8([[3, 250, 17], [128, 0, 64]])
LABELS = np.int64([[0, 2, 1, 1], [2, 2, 0, 1]])
f32, i64, u8 = np.float32, np.int64, np.uint8
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()  # noqa: SIM905


def case(op_type, opset, *inputs, **node):
    return pytest.param(op_type, opset, inputs, node, id=f"{op_type}-{opset}")


OLD_VERSIONS = [
    case("Clip", 7, X, min=-0.5, max=0.25),
    case("Clip", 7, X, max=0.25),
    case("Clip", 7, X),
    case("Clip", 11, X, None, f32(0.25)),
    case("Slice", 7, X, starts=[1, -3], ends=[FAR, -1]),
    case("Slice", 9, X, starts=[1], ends=[3], axes=[2]),
    case("Slice", 10, X, np.int32([1]), np.int32([2**31 - 1]), np.int32([2]), np.int32([2])),
    case("Split", 7, X, axis=2, split=[1, 3], num_outputs=2),
    case("Split", 11, X, axis=-1, num_outputs=2),
    case("Split", 13, X, num_outputs=1),
    case("Squeeze", 7, normal(1, 3, 1), axes=[2]),
    case("Squeeze", 11, normal(1, 3, 1), axes=[-1, 0]),
    case("Unsqueeze", 7, X, axes=[0, 4]),
    case("Unsqueeze", 11, X, axes=[-1, 1]),
    case("TopK", 7, X, k=2, axis=1, num_outputs=2),
    case("TopK", 10, TIES, i64([3]), num_outputs=2),
    case("Reshape", 7, X, i64([0, -1])),
    case("Gemm", 7, MATRIX, MATRIX, normal(3), transB=1, alpha=0.5, beta=2.0),
    case("Pow", 7, X, f32(2)),
    case("ArgMax", 7, TIES, axis=1, keepdims=0),
    case("Sum", 7, X, X, X),
    case("Mean", 8, X, VECTOR, f32(1)),
    case("Scatter", 9, MATRIX, i64([[2, 0]]), normal(1, 2)),
    case("OneHot", 9, i64([1, 0, 5]), i64(3), f32([2, 7]), axis=0),
    case("Cast", 7, X * 9, to=TensorProto.INT32),
    case("QuantizeLinear", 10, X, f32(0.01), u8(100)),
    case("DequantizeLinear", 10, BYTES, f32(0.5), u8(100)),
    case("DFT", 17, normal(2, 4, 3, 1)),
    case("DFT", 17, normal(2, 4, 3, 2), i64(5), axis=2, inverse=1),
    case("HammingWindow", 17, i64(9), periodic=0),
    *(case(f"Reduce{name}", 7, abs(X), axes=[0, 2], keepdims=0) for name in REDUCTIONS),
    case("ReduceSum", 11, X, axes=[-1]),
    case("ReduceMean", 13, X),
]

CORNERS = [
    case("Div", 14, SIGNED, np.int32([2, -2, 4])),
    case("Mod", 13, SIGNED, np.int32([2, -2, 4])),
    case("Mod", 13, SIGNED, np.int32([2, -2, 4]), fmod=1),
    case("Pow", 15, np.int32([2, 1, -1, -1, -3]), np.int32([-1, -2, -3, -2, 3])),
    case("Pow", 15, np.int32([4, 10]), f32(0.5)),
    case("Pow", 15, X.astype(np.float16), i64(3)),
    case("Add", 14, BYTES, BYTES),
    case("Max", 13, X, VECTOR, f32(np.nan)),
    case("Min", 13, SIGNED),
    case("Clip", 13, SIGNED, np.int32(3), np.int32(-2)),
    case("Round", 11, f32([-2.5, -0.5, 0.5, 1.5])),
    case("Sign", 13, SIGNED),
    case("Where", 16, MATRIX > 0, i64([[1], [2], [3]]), i64(-1)),
    case("Equal", 13, X > 0, VECTOR > 0),
    case("BitShift", 11, BYTES, u8([1, 7, 3]), direction="LEFT"),
    case("Slice", 13, VECTOR, i64([1]), i64([FAR])),
    case("Slice", 13, X, i64([-1]), i64([-FAR - 1]), i64([-1]), i64([-1])),
    case("Slice", 13, X, i64([FAR]), i64([-FAR]), i64([1]), i64([-2])),
    case("Slice", 13, VECTOR, i64([-9]), i64([-9]), i64([0]), i64([-1])),
    case("Slice", 13, VECTOR, i64([1]), i64([FAR]), None, i64([FAR])),
    case("Slice", 13, VECTOR, i64([3]), i64([1])),
    case("Slice", 13, VECTOR, i64([2]), i64([FAR]), i64([0]), i64([-1])),
    case("Pow", 15, i64([7, 3, 16, -1]), f32([10, 17, 0.5, -3])),
    case("Hardmax", 13, np.zeros((2, 0), f32)),
    case("ScatterElements", 18, SIGNED[0] > 0, i64([0, 0]), SIGNED[1, :2] > 0, reduction="add"),
    case("ScatterElements", 18, SIGNED[0] > 0, i64([1, 1]), SIGNED[1, :2] > 0, reduction="mul"),
    case(
        "ReduceMean", 18, i64([[2**30] * 4, [1 - 2**31, -(2**30), 5, 0], [-3, 1, 1, 0]]), i64([1])
    ),
    case("Reshape", 14, f32([[3]]), i64([])),
    case("Expand", 13, normal(3, 1), i64([2, 1, 0])),
    case("Tile", 13, MATRIX, i64([2, 0])),
    case("Concat", 13, MATRIX, normal(3, 0), MATRIX, axis=-1),
    case("Shape", 15, X, start=-9, end=-1),
    case("Size", 13, f32(1)),
    case("Gather", 13, X, i64(-1), axis=-2),
    case("Gather", 13, X, np.zeros((2, 0), i64), axis=1),
    case("GatherElements", 13, X, i64([[[-1, 0], [2, 1]]]), axis=2),
    case("GatherND", 13, X, i64([[[-1], [0]], [[1], [1]]]), batch_dims=1),
    case("ScatterElements", 18, MATRIX, i64([[-1, 3, 0]]), normal(1, 3), axis=1, reduction="mul"),
    case("ScatterND", 18, SIGNED, i64([[1], [-1]]), SIGNED, reduction="add"),
    case("ScatterND", 13, X, i64([[1, -1], [0, 0]]), normal(2, 4)),
    case("ReverseSequence", 10, X, i64([1, 3]), batch_axis=0, time_axis=1),
    case("Trilu", 14, X, i64(-1), upper=0),
    case("EyeLike", 9, MATRIX, k=-1, dtype=TensorProto.INT64),
    case("OneHot", 11, i64([[-1, 4], [-4, 0]]), i64([3]), i64([0, 1]), axis=1),
    case("Range", 11, i64(5), i64(-4), i64(-3)),
    case("Range", 11, i64(5), i64(2), i64(1)),
    case("Range", 11, f32(0.5), f32(2), f32(0.4)),
    case("ConstantOfShape", 9, i64([])),
    case("ConstantOfShape", 9, i64([2, 3]), value=numpy_helper.from_array(np.array([True]))),
    case("Cast", 13, f32([-0.0, 0.1, np.nan]), to=TensorProto.BOOL),
    case("Cast", 13, np.int16([200, -200]), to=TensorProto.INT8),
    case("ReduceMean", 18, SIGNED, i64([1])),
    case("ReduceL2", 18, SIGNED, i64([0])),
    case("ReduceMax", 18, SIGNED, i64([])),
    case("ReduceSum", 13, f32(3)),
    case("ReduceSum", 13, X, noop_with_empty_axes=1),
    case("ReduceLogSumExp", 18, f32([[1e4, 1e4], [-np.inf, 0]]), i64([1])),
    case("CumSum", 14, SIGNED, i64(-1), exclusive=1, reverse=1),
    case("ArgMin", 13, TIES, axis=-1, select_last_index=1),
    case("TopK", 11, i64([[3, -(2**31), 3, 2**31 - 1]]), i64([3]), largest=0, num_outputs=2),
    case("TopK", 11, TIES, i64([0]), num_outputs=2),
    case("MatMul", 13, VECTOR, normal(2, 4, 3)),
    case("MatMul", 13, SIGNED, SIGNED.T),
    case("Gemm", 13, MATRIX, MATRIX, f32([np.nan]), transA=1, beta=0.0),
    case("Einsum", 12, X, MATRIX, equation="...ij, kj"),
    case("MatMulInteger", 10, BYTES, BYTES.T.view(np.int8) // 4, u8(9), np.int8([1, -2])),
    case("QuantizeLinear", 13, np.arange(-8, 8, dtype=f32) * f32(0.15), f32(0.3), np.int8(1)),
    case("QuantizeLinear", 13, X * 99, f32([1, 0.1, 2, 3]), u8([0, 9, 128, 255]), axis=-1),
    case("DequantizeLinear", 13, SIGNED, f32([0.5, 2]), axis=0),
    case("DynamicQuantizeLinear", 11, normal(64, 64), num_outputs=3),
    case("DFT", 20, normal(2, 6, 1), i64(4), i64(-2), onesided=1),
    case("STFT", 17, normal(2, 16, 1), i64(3), normal(6), i64(6)),
    case("STFT", 17, normal(2, 16, 1), i64(5), None, i64(4), onesided=0),
    case("MelWeightMatrix", 17, i64(20), i64(256), i64(16000), f32(50), f32(8000)),
    case("NegativeLogLikelihoodLoss", 13, X, LABELS, f32([1, 2, 3]), ignore_index=2),
    case("SoftmaxCrossEntropyLoss", 12, X, LABELS, f32([1, 2, 3]), num_outputs=2),
    case("RotaryEmbedding", 23, X, MATRIX[:, :1], MATRIX[:, 1:2], LABELS[:, :3], num_heads=2),
]

SIZED_BY_DATA = [
    case("NonZero", 9, SIGNED > 0),
    case("NonZero", 13, f32(2)),
    case("NonZero", 13, np.zeros((2, 3), f32)),
    case("Compress", 9, X, np.array([False, True]), axis=1),
    case("Compress", 11, X, np.zeros(5, bool)),
    case("Unique", 11, i64([5, 1, 5, 0, 1]), sorted=0, num_outputs=4),
    case("Unique", 11, f32([[2, 1, 2], [0, 3, 0]]), axis=-1, num_outputs=4),
]

WORDS = np.array([["b", "a", ""], ["é", "b", "c"]], object)
STRINGS = [
    case("Cast", 13, np.array(["1e3", "-INF", "nan", " 2.5"], object), to=TensorProto.FLOAT),
    case("Cast", 13, np.array(["16777217", "-3"], object), to=TensorProto.INT64),
    case("Cast", 13, f32([1, 0.25, -np.inf, np.nan]), to=TensorProto.STRING),
    case("Cast", 13, SIGNED, to=TensorProto.STRING),
    case("Gather", 13, WORDS, i64([2, 0]), axis=1),
    case("Gather", 13, WORDS[0], i64(1)),
    case("Concat", 13, WORDS, WORDS, axis=0),
    case("Reshape", 14, WORDS, i64([-1])),
    case("Slice", 13, WORDS, i64([1]), i64([FAR])),
    case("Expand", 13, WORDS, i64([2, 1, 1])),
    case("Shape", 15, WORDS),
    case("Where", 16, SIGNED > 0, WORDS, WORDS[::-1]),
    case("ScatterND", 16, WORDS, i64([[0, 1]]), WORDS[1, :1]),
    case("OneHot", 11, i64([1, 0]), i64(2), WORDS[0, :2]),
    case("Unique", 11, WORDS, sorted=0, num_outputs=4),
]


def over(cases):
    return pytest.mark.parametrize(("op_type", "opset", "inputs", "node"), cases)


def with_static_constants(op_type, opset, inputs, node):
    """The one-node model in which the inputs that decide shapes are initializers."""
    loaded = load_onnx(one_node(op_type, inputs, opset, **node)[0])
    schema = next(x.op for x in loaded.nodes if x.op.onnx_name == op_type).schema()
    static = [i for i, x in enumerate(inputs) if x is not None and schema.role(i) is Role.STATIC]
    return one_node(op_type, inputs, opset, constants=static, **node)


def tolerance(inputs):
    return {"rtol": 2e-3 if inputs[0].dtype == np.float16 else 1e-5, "atol": 5e-6}


def check_with_an_unknown_first_axis(model, feeds, jit, **tolerances):
    """The values, and the types that were recorded."""
    expected = run_onnxruntime(model, *feeds)
    batch = feeds[0].shape[0] if feeds and feeds[0].ndim else None
    for declared in model.graph.input:
        for axis in declared.type.tensor_type.shape.dim[:1]:
            if axis.dim_value == batch:
                axis.dim_param = "batch"
    g = load_onnx(model)
    for edge, real in zip(g.outputs, expected, strict=True):
        tensor = Tensor(g, edge)
        assert tensor.dtype == jax.dtypes.canonicalize_dtype(real.dtype)
        for size, real_size in zip(tensor.shape, real.shape, strict=True):
            assert (batch if size == "batch" else size) in (None, real_size)
    function = as_function(g)
    assert_same((jax.jit(function) if jit else function)(*feeds), expected, **tolerances)


@over(OLD_VERSIONS + CORNERS)
def test_as_one_program(op_type, opset, inputs, node):
    model, feeds = with_static_constants(op_type, opset, inputs, node)
    check_with_an_unknown_first_axis(model, feeds, jit=True, **tolerance(inputs))


@over(SIZED_BY_DATA)
def test_between_programs(op_type, opset, inputs, node):
    model, feeds = with_static_constants(op_type, opset, inputs, node)
    check_with_an_unknown_first_axis(model, feeds, jit=False)


@over(STRINGS)
def test_on_strings(op_type, opset, inputs, node):
    model, feeds = with_static_constants(op_type, opset, inputs, node)
    assert_matches_onnxruntime(model, *feeds)


@pytest.mark.slow
@over(OLD_VERSIONS + CORNERS + SIZED_BY_DATA + STRINGS)
def test_on_constants(op_type, opset, inputs, node):
    given = [i for i, x in enumerate(inputs) if x is not None]
    model, _ = one_node(op_type, inputs, opset, constants=given, **node)
    compiled = load_onnx(model, trainable=lambda *_: False).compile()
    outputs, _ = compiled.apply(*compiled.init())
    assert_same(jax.tree.leaves(outputs), run_onnxruntime(model), **tolerance(inputs))
