"""One node of each operator, over its attributes and optional inputs."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
from onnx import helper

from tests.support.onnx_models import one_node

rng = np.random.default_rng(0)


@dataclasses.dataclass
class Case:
    op_type: str
    inputs: list
    options: dict

    def model(self):
        domain, opset = ("", 21) if self.op_type.startswith("Simplified") else ("com.microsoft", 1)
        options = dict(self.options)
        own_opset = options.pop("opset", None)  # An attribute of `QLinearSoftmax`.
        model, feeds = one_node(self.op_type, self.inputs, opset, domain=domain, **options)
        if own_opset:
            model.graph.node[0].attribute.append(helper.make_attribute("opset", own_opset))
        return model, feeds


CASES = []


def case(op_type, *inputs, **options):
    CASES.append(Case(op_type, list(inputs), options))


def f(*shape):
    return rng.normal(size=shape).astype(np.float32)


def u8(*shape):
    return rng.integers(0, 256, shape, np.uint8)


def i8(*shape):
    """Small, because onnxruntime's product of uint8 and int8 saturates on some CPUs."""
    return rng.integers(-60, 60, shape, np.int8)


def scale(*shape):
    return rng.uniform(0.01, 0.03, shape).astype(np.float32)


def i32(*values):
    return np.int32(values)


X = f(2, 3, 8)

# Activations and norms

case("Gelu", X)
case("BiasGelu", X, f(8))
case("FastGelu", X)
case("FastGelu", X, f(8))
case("QuickGelu", X)
case("QuickGelu", X, alpha=1.0)
case("SimplifiedLayerNormalization", X, f(8), epsilon=0.1, stash_type=1, num_outputs=2)
case("SimplifiedLayerNormalization", X, f(3, 8), axis=1)
case("SkipLayerNormalization", X, f(2, 3, 8), f(8), f(8), f(8), epsilon=0.1, num_outputs=4)
case("SkipLayerNormalization", X, f(3, 8), f(8))
case("SkipSimplifiedLayerNormalization", X, f(1, 3, 8), f(8), f(8), epsilon=0.1, num_outputs=4)
case("SkipSimplifiedLayerNormalization", X[0], f(3, 8), f(8))
IDS, SEGMENTS, MASK = (
    i32([4, 0, 2], [1, 1, 3]),
    i32([0, 1, 1], [1, 0, 0]),
    i32([1, 1, 1], [1, 1, 0]),
)
TABLES = f(5, 8), f(4, 8), f(2, 8), f(8), f(8)
case("EmbedLayerNormalization", IDS, SEGMENTS, *TABLES, MASK, epsilon=0.1, num_outputs=3)
case(
    "EmbedLayerNormalization",
    *(IDS, None, *TABLES[:2], None, *TABLES[3:], None, i32([3, 1, 0])),
    mask_index_type=0,
    num_outputs=2,
)

# Products

case("FusedMatMul", X, f(5, 8), transB=1, alpha=0.5)
case("FusedMatMul", f(2, 8, 3), f(8, 2, 5), transA=1, transBatchB=1)
case("FusedMatMul", f(8, 2, 4, 3), f(5, 2, 4, 8), transA=1, transB=1, transBatchA=1, transBatchB=1)
case("TransposeMatMul", f(8, 3), f(8, 5), transA=1, alpha=2.0)
case(
    "FusedGemm", f(8, 3), f(5, 8), f(5), transA=1, transB=1, alpha=0.5, beta=2.0, activation="Tanh"
)
for name, values in {
    "LeakyRelu": {"alpha": 0.3},
    "Elu": {"alpha": 0.5},
    "HardSigmoid": {"alpha": 0.1, "beta": 0.4},
    "Selu": {"alpha": 1.5, "gamma": 1.2},
    "ThresholdedRelu": {"alpha": 0.5},
    "Softplus": {},
    "Softsign": {},
}.items():
    attributes = {f"activation_{key}": value for key, value in values.items()}
    case("FusedGemm", f(3, 8), f(8, 5), activation=name, **attributes)
IMAGE = f(1, 4, 5, 5)
case("FusedConv", IMAGE, f(2, 4, 3, 3), f(2), f(1, 2, 5, 5), pads=[1] * 4, activation="Relu")
case("FusedConv", IMAGE, f(4, 1, 2, 2), group=4, strides=[2, 1], auto_pad="SAME_UPPER")
for name, values in {"Clip": [-1.0, 2.0], "HardSigmoid": [0.1, 0.4], "LeakyRelu": [0.3]}.items():
    case("FusedConv", IMAGE, f(2, 4, 2, 2), activation=name, activation_params=values)
case("FusedConv", IMAGE, f(2, 4, 2, 2), dilations=[2, 1], activation="Sigmoid")
case("CDist", f(3, 4), f(5, 4), metric="euclidean")
case("CDist", f(3, 4), f(5, 4), metric="sqeuclidean")

# Attention

QKV = X, f(8, 24) / 3, f(24)
PADDING = i32([1, 1, 1, 1, 0], [0, 1, 1, 1, 1])
case("Attention", *QKV, MASK, None, f(1, 2, 3, 3), num_heads=2, scale=0.3)
case("Attention", *QKV, i32(3, 2), num_heads=2, mask_filter_value=-2.0)
case("Attention", *QKV, i32(3, 2, 1, 0), num_heads=2)
case("Attention", *QKV, i32(3, 0), num_heads=2, mask_filter_value=-30.0)
case("Attention", *QKV, rng.integers(0, 2, (2, 3, 3), np.int32) | np.eye(3, dtype="i"), num_heads=2)
case("Attention", *QKV, PADDING, f(2, 2, 2, 2, 4), num_heads=2, unidirectional=1, num_outputs=2)
case("Attention", X, f(8, 20) / 3, f(20), num_heads=2, qkv_hidden_sizes=[4, 4, 12])
CROSS = X, f(2, 5, 8), f(2, 5, 4)
case("MultiHeadAttention", *CROSS, f(20), PADDING, f(2, 1, 3, 5), num_heads=2, scale=0.3)
case("MultiHeadAttention", *CROSS, None, i32(5, 2), num_heads=2, mask_filter_value=-2.0)
case("MultiHeadAttention", X, f(2, 2, 5, 4), f(2, 2, 5, 4), f(24), num_heads=2)
case(
    "MultiHeadAttention",
    *(X, f(2, 3, 8), f(2, 3, 8), f(24), PADDING, None, f(2, 2, 2, 4), f(2, 2, 2, 4)),
    num_heads=2,
    unidirectional=1,
    num_outputs=3,
)
case("MultiHeadAttention", X[:, :1], f(2, 2, 5, 4), f(2, 2, 5, 4), num_heads=2, unidirectional=1)
ANGLES = f(12, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
case("RotaryEmbedding", X, np.int64([[5, 0, 2], [1, 2, 3]]), COS[:, :2], SIN[:, :2])
case("RotaryEmbedding", f(2, 2, 3, 4), np.int64([4]), COS[:, :2], SIN[:, :2], interleaved=1)
case(
    "RotaryEmbedding", X, np.int64([0]), COS[:, :1], SIN[:, :1], num_heads=2, rotary_embedding_dim=2
)


def grouped_query(length, past, *extras, packed=False, **options):
    """Two samples with `past` tokens each, and four query heads of 16 on two key heads."""
    parts = [f(2, length, 16 * heads) for heads in (4, 2, 2)]
    parts = [np.concatenate(parts, -1), None, None] if packed else parts
    cache, total = [f(2, 2, past, 16) for _ in "kv"], past + length
    lengths = i32(total - 1, total - 1), np.int32(total)
    options |= {"num_heads": 4, "kv_num_heads": 2, "num_outputs": 3, "constants": [6]}
    case("GroupQueryAttention", *parts, *cache, *lengths, *extras, **options)


grouped_query(1, 4, COS, SIN, do_rotary=1)
grouped_query(4, 0, COS, SIN, packed=True, do_rotary=1, rotary_interleaved=1, scale=0.2)
grouped_query(5, 0, local_window_size=2, softcap=1.5)
grouped_query(1, 4, COS, SIN, np.int64([[7], [2]]), f(2, 1, 1, 5), do_rotary=1, softcap=1.5)
grouped_query(1, 4, None, None, None, f(1, 4, 1, 5), f(4), local_window_size=3)
grouped_query(3, 0, COS, SIN, np.int64([[4, 1, 6], [0, 0, 1]]), do_rotary=1, smooth_softmax=1)
grouped_query(3, 0, causal=0)

# Weights of a few bits

for bits, zeros in itertools.product((4, 8, 2), ("default", "packed")):
    packed_zeros = u8(5, -(-3 * bits // 8)) if zeros == "packed" else None
    stored = u8(5, 3, 2 * bits), scale(5, 3), packed_zeros, None, f(5)
    case("MatMulNBits", f(2, 3, 40), *stored, K=40, N=5, bits=bits, block_size=16, constants=[1])
NBITS = {"K": 32, "N": 5, "block_size": 16}
case("MatMulNBits", f(3, 32), u8(5, 2, 8), scale(5, 2), f(5, 2) + 8, accuracy_level=1, **NBITS)
case("MatMulNBits", f(3, 32), u8(5, 2, 8), scale(10), f(10) + 8, i32(*[0, 1] * 16), **NBITS)
for kind in (0, 1):
    case("MatMulBnb4", f(2, 3, 9), u8(23), 9 * scale(3), K=9, N=5, block_size=16, quant_type=kind)
ROWS = np.int64([[3, 0], [-1, 1]])
for bits in (4, 8):
    stored = u8(4, 48 * bits // 8), ROWS, scale(4, 3)
    case("GatherBlockQuantized", *stored, bits=bits, block_size=16)
    case("GatherBlockQuantized", *stored, u8(4, -(-3 * bits // 8)), bits=bits, block_size=16)
for dtype, axes in ((ml_dtypes.int4, (0, 1)), (ml_dtypes.uint4, (1, 1)), (ml_dtypes.int4, (2, -2))):
    case(
        "GatherBlockQuantized",
        *(u8(4, 20, 4).astype(dtype), ROWS * 9, scale(4, 2, 4), u8(4, 2, 4).astype(dtype)),
        gather_axis=axes[0],
        quantize_axis=axes[1],
        block_size=16,
        constants=[0, 3],
    )

# Dynamic quantisation

case("DynamicQuantizeMatMul", X, u8(8, 5), scale(5), u8(5), f(5))
case("DynamicQuantizeMatMul", X, i8(8, 5), scale())
case("MatMulIntegerToFloat", u8(2, 3, 8), u8(8, 5), scale(), scale(5), u8(), u8(5), f(5))
case("MatMulIntegerToFloat", u8(3, 8), i8(8, 5), scale(1), scale(1))
PROJECTION = u8(2, 3, 8), u8(8, 24), f(24), scale() / 4
case("QAttention", *PROJECTION, scale(24), i32(3, 2), u8(), u8(24), num_heads=2, scale=0.05)
case(
    "QAttention",
    *(*PROJECTION, scale(), None, np.uint8(128), np.uint8(128), f(2, 2, 2, 2, 4)),
    num_heads=2,
    unidirectional=1,
    num_outputs=2,
)
case(
    "QEmbedLayerNormalization",
    *(IDS, SEGMENTS, *(u8(*table.shape) for table in TABLES), MASK),
    *(make() for make in (scale, u8) for _ in TABLES),
    num_outputs=2,
)
case(
    "DynamicQuantizeLSTM",
    *(f(3, 2, 4), i8(1, 4, 12), i8(1, 3, 12), f(1, 24), None, f(1, 2, 3), f(1, 2, 3), f(1, 9)),
    *(scale(1), i8(1) * 0, scale(1, 12), i8(1, 12) * 0),
    hidden_size=3,
    num_outputs=3,
)

# Static quantisation


def quantised(*shape, make=u8):
    return make(*shape), scale(), make()


def result(make=u8):
    return scale(), make()


case("QLinearAdd", *quantised(3, 8), *quantised(8), *result())
case("QLinearAdd", *quantised(3, 8, make=i8), *quantised(3, 8, make=i8), scale())
case("QLinearMul", *quantised(3, 8, make=i8), *quantised(3, 1, make=i8), *result(i8))
case("QLinearSigmoid", *quantised(3, 8), np.float32(1 / 256), np.uint8(0))
case("QLinearLeakyRelu", *quantised(3, 8), *result(), alpha=0.3)
for opset in (11, 13):
    case(
        "QLinearSoftmax", *quantised(2, 3, 4), np.float32(1 / 256), np.uint8(0), axis=1, opset=opset
    )
for last in (0, 1):
    case("QLinearGlobalAveragePool", *quantised(2, 3, 4, 5), *result(), channels_last=last)
    window = {
        "kernel_shape": [3, 2],
        "strides": [2, 1],
        "pads": [1, 0, 1, 1],
        "channels_last": last,
    }
    case("QLinearAveragePool", *quantised(1, 3, 4, 5), *result(), count_include_pad=last, **window)
    operands = *quantised(1, 4, 4, 4), *quantised(2, 4, 3, 2), np.float32(0.2), np.uint8(128)
    case("QLinearConv", *operands, i32(500, -900), **window)
case("QLinearWhere", f(3, 8) > 0, *quantised(3, 8), *quantised(8), *result())
case("QLinearConcat", *result(), *quantised(3, 2), *quantised(3, 4), axis=-1)
case("QGemm", *quantised(8, 3), u8(5, 8), scale(5), u8(5), i32(*range(5)), transA=1, transB=1)
case("QGemm", *quantised(3, 8), *quantised(8, 5), None, np.float32(0.2), u8(), alpha=0.5)
case("QuantizeLinear", X, scale() / 99, np.uint16(30000))
case("QuantizeLinear", X, scale(8), i8(8), axis=2)
case("DequantizeLinear", i8(2, 3).astype(np.int16), scale(3), i8(3).astype(np.int16), axis=1)

# Text

TEXTS = np.array(["to be; or not", "", "a  naïve;one"], object)
for cut in ({"tokenexp": "[a-z]+"}, {"separators": [" ", ";"]}):
    case("Tokenizer", TEXTS, mark=0, mincharnum=2, pad_value="#", **cut)
case("Tokenizer", TEXTS[None], mark=1, mincharnum=1, pad_value="", separators=[""])
case("Tokenizer", TEXTS[1:2], mark=1, mincharnum=1, pad_value="", separators=[" "])

# Experts

ROUTED = X, f(6, 4)
for activation in ("relu", "gelu", "silu", "identity"):
    experts = f(4, 5, 8) / 3, f(4, 5), f(4, 8, 5), f(4, 8)
    case("MoE", *ROUTED, *experts, k=2, activation_type=activation)
case(
    "MoE",
    *(*ROUTED, f(4, 10, 8) / 3, None, f(4, 8, 5)),
    k=3,
    normalize_routing_weights=1,
    activation_type="swiglu",
    swiglu_fusion=1,
    swiglu_limit=0.9,
    activation_alpha=1.7,
    activation_beta=1.0,
)
