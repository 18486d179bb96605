"""Casts to narrow types, packed codes and quantised blocks."""

import jax.numpy as jnp
import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from graph import Graph, ops
from graph.ops.quantised.gguf import FORMATS
from tests.graph.ops.calls import run
from tests.support.onnx_models import assert_same, one_node
from tests.support.tiers import slow

EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16)
SPREAD = EVERY_FLOAT16[::32].astype(np.float32)  # Few enough to fold.
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def traced_and_folded(op, x):
    return run(lambda tensor: (op(tensor), op(tensor.graph.constant(x))), x)


@pytest.mark.parametrize("to", FLOAT8)
def test_float8_saturates_unless_told_not_to(to):
    def cast(x):
        return ops.Cast(to)(x), ops.Cast(to, saturate=False)(x)

    with np.errstate(all="ignore"):
        wide = EVERY_FLOAT16.astype(np.float32)
        expected = numpy_helper.saturate_cast(wide, jnp.dtype(to)), wide.astype(to)
    assert_same(run(cast, EVERY_FLOAT16), expected, 0, 0)


@pytest.mark.parametrize("to", [*FLOAT8, "float4_e2m1fn", "int4", "uint4", "int2", "bfloat16"])
def test_a_folded_cast_is_the_traced_one(to):
    traced, folded = traced_and_folded(ops.Cast(to), SPREAD[~np.isnan(SPREAD)])
    assert_same(traced, folded, 0, 0)


@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", True, [2.0**-127, 1, 2, 2, 2.0**127, 2.0**127, np.nan]),
        ("down", True, [2.0**-127, 1, 1, 1, 2.0**127, 2.0**127, np.nan]),
        ("nearest", False, [np.nan, 1, 1, 2, np.nan, np.nan, np.nan]),
    ],
)
def test_rounding_to_a_power_of_two(round_mode, saturate, expected):
    x = np.float32([0, 1, 1.25, 1.5, 3e38, np.inf, np.nan])
    for result in traced_and_folded(ops.Cast("float8_e8m0fnu", saturate, round_mode), x):
        np.testing.assert_array_equal(np.asarray(result).astype(np.float64), expected)


def test_float6_is_for_constants_only():
    g = Graph()
    g.output(ops.Cast("float32")(ops.Cast("float6_e2m3fn")(g.constant(np.float32([1.3, 9])))))
    assert g.compile().apply({}, {})[0].tolist() == [1.25, 7.5]
    with pytest.raises((TypeError, ValueError), match="only constants"):
        ops.Cast("float6_e2m3fn")(g.input("float32", (2,)))


def test_numbers_come_back_from_strings_unchanged():
    x = np.float32([0.1, -1 / 3, 1e-20, 3e38, np.inf, np.nan])
    assert_same(run(lambda x: ops.Cast("float32")(ops.Cast("string")(x)), x), x, 0, 0)


@pytest.mark.parametrize(
    ("radix", "group_size", "word"), [(8, 1, np.uint32), (3, 5, np.uint8), (255, 7, np.uint32)]
)
def test_packing_agrees_with_python_integers(radix, group_size, word):
    codes = np.random.default_rng(0).integers(radix, size=23).astype(np.uint8)
    width = (radix**group_size - 1).bit_length()
    number = sum(
        code * radix ** (i % group_size) << width * (i // group_size)
        for i, code in enumerate(codes.tolist())
    )

    def there_and_back(x):
        packed = ops.Pack(radix=radix, group_size=group_size, output_type=word)(x)
        return packed, ops.Unpack(radix=radix, group_size=group_size)(packed, 23)

    packed, unpacked = run(there_and_back, codes)
    assert int.from_bytes(np.asarray(packed).tobytes(), "little") == number
    assert_same(unpacked, codes)


@pytest.mark.parametrize(
    ("left", "right", "rows"), [((40, 300), (2, 300, 33), (40,)), ((300,), (300, 2), ())]
)
def test_integer_products_are_exact_at_the_ends_of_the_range(left, right, rows):
    rng = np.random.default_rng(0)
    a, a_zero = (rng.choice(np.uint8([0, 1, 255]), shape) for shape in (left, rows))
    b, b_zero = (rng.choice(np.int8([-128, 127]), shape) for shape in (right, right[-1:]))
    expected = (np.int32(a) - a_zero[..., None]) @ (np.int32(b) - b_zero)
    assert_same(run(ops.MatMulInteger(), a, b, a_zero, b_zero), expected)


def test_a_quantised_product_of_float8():
    a, zero = np.float32([[1, 2], [-3, 448]]).astype(FLOAT8[0]), np.zeros((), FLOAT8[0])
    result = run(lambda a: ops.QLinearMatMul()(a, 0.5, zero, a, 1.0, zero, 2.0, zero), a)
    np.testing.assert_array_equal(np.float32(result), [[-1.25, 224], [-352, 448]])


QUICK_FORMATS = ["gguf:q4_k", "gguf:iq2_xxs"]


@pytest.mark.parametrize("name", [x if x in QUICK_FORMATS else slow(x) for x in FORMATS])
def test_blocks_decode_as_in_the_onnx_reference(name):
    layout = FORMATS[name]
    payload = np.random.default_rng(0).integers(256, size=32 * layout.bytes).astype(np.uint8)
    shape = (16, 2 * layout.elements)
    model, _ = one_node("DequantizePacked", [payload], 29, format=name, shape=shape)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, {"x0": payload})
    # XLA flushes subnormal numbers, and may fuse the scale and the offset into one rounding.
    assert_same(run(ops.DequantizePacked(name, shape), payload), expected, 1e-5, 1e-35)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (ops.Pack, {}, "either bits"),
        (ops.Pack, {"bits": 2, "radix": 3, "group_size": 5}, "either bits"),
        (ops.Unpack, {"bits": 9}, "2 to 256"),
        (ops.Unpack, {"radix": 256, "group_size": 8}, r"2 \*\* 63"),
        (ops.DequantizePacked, {"format": "q4_0", "shape": [32]}, "gguf:q4_0"),
        (ops.DequantizePacked, {"format": "gguf:q4_0", "shape": [32, 2]}, "multiple of 32"),
    ],
)
def test_bad_settings(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        kind(**settings)
