"""The set of op classes: the names that programs rely on, ONNX's operators, and their table."""

import ast
import importlib
import pkgutil
import runpy
from pathlib import Path

import onnx

from graph import Op, ops
from graph.onnx.load.registry import op_classes
from graph.ops.microsoft.base import MicrosoftOp

PROMISED = """
    Abs Acos Acosh Adagrad Adam Add AffineGrid And ArgMax ArgMin ArrayFeatureExtractor Asin
    Asinh Atan Atanh Attention AvgPool1d AvgPool2d AvgPool3d BatchNorm1d BatchNorm2d BatchNorm3d
    Bernoulli Binarizer BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    BlackmanWindow Cast CastLike CausalConvWithState Ceil Celu CenterCropPad ChannelBiasAdd
    ChannelCat ChannelChunk CircularPad1d CircularPad2d CircularPad3d Clip Col2Im Compress
    Concat ConcatFromSequence Constant ConstantOfShape ConstantPad1d ConstantPad2d ConstantPad3d
    Conv1d Conv2d Conv2dBnSilu Conv3d ConvInteger ConvTranspose Cos Cosh CumProd CumSum Custom
    DeformConv DepthToSpace DequantizeLinear Det Dft Div Dropout DynamicQuantizeLinear Einsum
    ElemMax ElemMean ElemMin ElemSum Elu Equal Erf Exp Expand EyeLike Flatten FlexAttention
    Floor Fused Gather GatherElements GatherND Gelu Gemm GlobalAvgPool GlobalMaxPool Gradient
    Greater GreaterOrEqual GridSample GroupNorm Gru HammingWindow HannWindow Hardmax Hardshrink
    Hardsigmoid Hardswish Hardtanh Identity If ImageDecoder Input InstanceNorm1d InstanceNorm2d
    InstanceNorm3d IsInf IsNaN LRN LabelEncoder LayerNorm LeakyRelu Less LessOrEqual Linear
    LinearAttention Log LogSoftmax Logsigmoid Loop LpNormalization LpPool1d LpPool2d LpPool3d
    Lstm MatMul MatMulInteger MaxPool1d MaxPool2d MaxPool3d MaxUnpool MeanVarianceNormalization
    MelWeightMatrix Mish Mod Momentum Mul MultiHeadAttention Neg NegativeLogLikelihoodLoss
    NonMaxSuppression NonZero Not OneHot OptionalGetElement OptionalHasElement Or PRelu Pad Pow
    QLinearConv QLinearMatMul QuantizeLinear RandomUniformLike Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare ReflectionPad1d ReflectionPad2d ReflectionPad3d RegexFullMatch Relu Relu6
    ReplicationPad1d ReplicationPad2d ReplicationPad3d Reshape Resize ReverseSequence RmsNorm
    Rnn RoiAlign RotaryEmbedding Round Scan Scatter ScatterElements ScatterND Selu SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    ShapeOf Shrink Sigmoid Sign Silu Sin Sinh SizeOf Slice Softmax SoftmaxCrossEntropyLoss
    Softplus Softshrink Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze Stft
    StringConcat StringNormalizer StringSplit Sub Swish Tan Tanh Tanhshrink TensorScatter
    TfIdfVectorizer Threshold ThresholdedRelu Tile TopK Transpose TreeEnsemble Trilu Unique
    Unsqueeze UpsampleNearest2d Where Xor
"""


INTERNAL = {"_ConvNorm"}  # A part of other ops.


def is_leaf(x):
    return isinstance(x, type) and issubclass(x, Op) and not x.__subclasses__()


def test_every_promised_class_exists():
    names = PROMISED.split()
    assert len(set(names)) == 245
    assert set(names) <= set(ops.__all__)
    assert all(issubclass(getattr(ops, name), Op) for name in names)


def test_every_op_class_is_exported_with_a_docstring():
    found = pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    classes = {
        x for m in found for x in vars(importlib.import_module(m.name)).values() if is_leaf(x)
    }
    unlisted = {cls.__name__ for cls in classes} - set(ops.__all__) - INTERNAL
    assert not unlisted, "an op class needs a public name"
    generated = [name for name in ops.__all__ if getattr(ops, name).__doc__.startswith(f"{name}(")]
    assert not generated, "give each a docstring, which the API reference shows"


def test_type_checkers_see_the_op_classes_that_are_there():
    tree = ast.parse(Path(ops.__file__).read_text("utf-8"))
    stars = [x for x in ast.walk(tree) if isinstance(x, ast.ImportFrom) and x.names[0].name == "*"]
    modules = [importlib.import_module("." * x.level + x.module, ops.__name__) for x in stars]
    seen = {name: {id(vars(m)[name]) for m in modules if name in vars(m)} for name in ops.__all__}
    wrong = [name for name in seen if seen[name] != {id(getattr(ops, name))}]
    assert not wrong, "list the module in graph/ops/__init__.py; nothing else may have its name"


def test_no_module_of_one_family_hides_another_family():
    names = [x.name for x in pkgutil.iter_modules(ops.__path__)]
    assert [getattr(ops, name).__name__ for name in names] == [f"graph.ops.{x}" for x in names]


def test_every_operator_of_the_default_domain_has_one_class():
    operators = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    standard = {key for key, cls in op_classes().items() if not issubclass(cls, MicrosoftOp)}
    missing = {operator for operator in operators if not operator[0]} - standard
    assert not missing, "add an OnnxOp for each"
    assert standard <= operators, "ONNX has no such operator: drop OnnxOp, or extend MicrosoftOp"
    assert len(op_classes()) == sum(bool(getattr(ops, name).onnx_name) for name in ops.__all__)


def test_the_table_in_the_docs_is_current():
    script = runpy.run_path(Path(__file__).parents[3] / "docs/op_kinds.py")
    assert script["PAGE"].read_text() == script["render"](), "run python docs/op_kinds.py"
