"""Each operator against onnxruntime, or against standard operators where only its GPUs run it."""

import collections

import jax
import numpy as np
import pytest

from graph import NodeError, OnnxError, load_onnx
from graph.onnx.load.registry import op_classes
from graph.ops.microsoft.base import MicrosoftOp
from tests.graph.ops.calls import check_gradient
from tests.graph.ops.microsoft.cases import CASES, COS, SIN, Case, X, f, i32, scale, u8
from tests.support.onnx_models import (
    as_function,
    assert_node_matches_onnxruntime,
    assert_same,
    parse,
    run_onnxruntime,
)

IMAGES = f(2, 3, 3, 4)
NORM = "n = GroupNormalization<num_groups = 2, epsilon = 0.1>(t, x1, x2)"
TO_FIRST, TO_LAST = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
SPLIT = "a, b = Split<axis = -1, num_outputs = 2>(s)"


def equivalent(op_type, inputs, body, **options):
    return pytest.param(Case(op_type, inputs, options), body, id=op_type)


GPU_ONLY = [
    equivalent("BiasAdd", [X, f(8), f(2, 3, 8)], "y0 = Sum(x0, x1, x2)"),
    equivalent("BiasSplitGelu", [X, f(8)], f"s = Add(x0, x1) {SPLIT} g = Gelu(b) y0 = Mul(a, g)"),
    equivalent(
        "GemmFastGelu",
        [X, f(8, 5), f(5)],
        'p = MatMul(x0, x1) s = Add(p, x2) y0 = Gelu<approximate = "tanh">(s)',
    ),
    equivalent(
        "NhwcConv",
        [IMAGES, f(5, 2, 2, 4), f(5)],
        f"""t = {TO_FIRST}(x0) w = {TO_FIRST}(x1) c = Conv<strides = [2, 1]>(t, w, x2)
            y0 = {TO_LAST}(c)""",
        strides=[2, 1],
    ),
    equivalent(
        "GroupNorm",
        [f(2, 4, 3, 3), f(4), f(4)],
        f"t = Identity(x0) {NORM} s = Sigmoid(n) y0 = Mul(n, s)",
        groups=2,
        epsilon=0.1,
        activation=1,
        channels_last=0,
    ),
    equivalent(
        "SkipGroupNorm",
        [IMAGES, f(4), f(4), f(2, 4), f(4)],
        f"""axes = Constant<value_ints = [1, 2]>() k = Unsqueeze(x3, axes) y1 = Sum(x0, k, x4)
            t = {TO_FIRST}(y1) {NORM} y0 = {TO_LAST}(n)""",
        groups=2,
        epsilon=0.1,
        activation=0,
        num_outputs=2,
    ),
]
ALL = [*CASES, *(x.values[0] for x in GPU_ONLY)]


def class_of(case):
    (node,) = case.model()[0].graph.node
    return op_classes()[node.domain, node.op_type]


def parameters(cases, first, later):
    """The marks `first` go on each operator's first case, and `later` on its others."""
    seen = collections.Counter()
    for case in cases:
        marks = later if seen[case.op_type] else first
        seen[case.op_type] += 1
        yield pytest.param(case, id=f"{case.op_type}-{seen[case.op_type]}", marks=marks)


def results(op_type, *inputs, **options):
    model, feeds = Case(op_type, list(inputs), options).model()
    return as_function(model)(*feeds)


def test_every_operator_has_a_case():
    vendor = {cls for cls in op_classes().values() if issubclass(cls, MicrosoftOp)}
    assert vendor == set(map(class_of, ALL)), "add a case for each new operator to cases.py"


@pytest.mark.parametrize("case", list(parameters(CASES, [], pytest.mark.slow)))
def test_matches_onnxruntime(case):
    model, feeds = case.model()
    function = as_function(model) if class_of(case).host else jax.jit(as_function(model))
    assert_same(function(*feeds), run_onnxruntime(model, *feeds), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("case", "body"), GPU_ONLY)
def test_matches_its_definition_in_standard_operators(case, body):
    model, feeds = case.model()
    standard = parse(f"g () => () {{ {body} }}")
    standard.graph.input.extend(model.graph.input)
    standard.graph.output.extend(model.graph.output)
    assert_same(as_function(model)(*feeds), run_onnxruntime(standard, *feeds), 1e-4, 2e-5)


SMOOTH = [x for x in ALL if class_of(x).differentiable and not x.op_type.startswith("Dynamic")]


@pytest.mark.parametrize("case", list(parameters(SMOOTH, pytest.mark.slow, pytest.mark.full)))
def test_check_grads(case):
    with jax.enable_x64():
        wide = [x if x is None or x.dtype != "f" else np.float64(x) for x in case.inputs]
        model, feeds = Case(case.op_type, wide, case.options).model()
        function, floats = as_function(model), [i for i, x in enumerate(feeds) if x.dtype == "d"]

        def of_floats(values):
            given = dict(zip(floats, values, strict=True))
            outputs = function(*(given.get(i, x) for i, x in enumerate(feeds)))
            return [y for y in outputs if y.dtype == "d"]

        check_gradient(of_floats, [feeds[i] for i in floats], step=1e-6, tolerance=1e-3)


def test_a_dynamic_product_has_the_gradient_of_the_float_one():
    codes, scales, zeros = u8(8, 5), scale(5), u8(5)
    model, _ = Case("DynamicQuantizeMatMul", [X, codes, scales, zeros], {}).model()
    function = as_function(model)
    gradient = jax.grad(lambda x: function(x, codes, scales, zeros)[0].sum())(X)
    expected = ((np.float32(codes) - zeros) * scales).sum(1)
    np.testing.assert_allclose(gradient, np.broadcast_to(expected, X.shape), 1e-5, 1e-5)


def test_layer_normalization_loads_before_its_opset():
    assert_node_matches_onnxruntime("LayerNormalization", [X, f(8), f(8)], 11, atol=1e-5)


def test_packed_inputs_of_multi_head_attention_are_the_separate_ones():
    packed = f(2, 3, 2, 3, 4)
    query, key, value = (packed[:, :, :, i].reshape(2, 3, 8) for i in range(3))
    model, feeds = Case("MultiHeadAttention", [query, key, value], {"num_heads": 2}).model()
    expected = run_onnxruntime(model, *feeds)
    assert_same(results("MultiHeadAttention", packed, num_heads=2), expected)
    assert_same(results("MultiHeadAttention", query, packed[:, :, :, 1:], num_heads=2), expected)


@pytest.mark.slow
def test_the_gated_forms_of_an_expert_agree():
    """onnxruntime's CPU runs the interleaved form alone, and that has a case."""
    gate, linear, down, routed = f(4, 5, 8), f(4, 5, 8), f(4, 8, 5), (X, f(6, 4))
    swiglu = {"activation_type": "swiglu", "k": 2}
    interleaved = np.stack([gate, linear], 2).reshape(4, 10, 8)
    expected = results("MoE", *routed, interleaved, None, down, swiglu_fusion=1, **swiglu)
    halves = np.concatenate([gate, linear], 1)
    for actual in (
        results("MoE", *routed, halves, None, down, swiglu_fusion=2, **swiglu),
        results("MoE", *routed, gate, None, down, None, linear, **swiglu),
        results("MoE", *routed, gate, None, down, None, linear, activation_type="silu", k=2),
    ):
        assert_same(actual, expected, 1e-4, 1e-4)


GROUPED = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "num_outputs": 3}


def step_inputs(lengths, total):
    cache = f(2, 1, 6, 16), f(2, 1, 6, 16)
    return [f(2, 1, 32), f(2, 1, 16), f(2, 1, 16), *cache, lengths - 1, np.int32(total), COS, SIN]


def test_a_cache_with_room_keeps_its_shape_and_each_sample_its_length():
    model, feeds = Case("GroupQueryAttention", step_inputs(i32(5, 2), 5), GROUPED).model()
    (y, keys, _), expected = as_function(model)(*feeds), run_onnxruntime(model, *feeds)
    assert keys.shape == expected[1].shape == (2, 1, 6, 16)
    assert_same(y, expected[0], atol=1e-5)
    assert_same([keys[0, :, :5], keys[1, :, :2]], [expected[1][0, :, :5], expected[1][1, :, :2]])


def test_a_sample_that_overflows_the_cache_is_nan():
    y, *_ = results("GroupQueryAttention", *step_inputs(i32(7, 6), 6), **GROUPED)
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


def test_queries_and_keys_are_normalised_before_they_rotate():
    inputs, weights = step_inputs(i32(5, 2), 5), (f(16), f(16))
    normalised = list(inputs)
    for i, weight in enumerate(weights):
        heads = inputs[i].reshape(2, 1, -1, 16)
        rms = np.sqrt(np.square(heads).mean(-1, keepdims=True) + 0.5)
        normalised[i] = (heads / rms * weight).reshape(2, 1, -1)
    model, feeds = Case("GroupQueryAttention", normalised, GROUPED).model()
    extras = None, None, None, None, None, *weights
    y, *_ = results("GroupQueryAttention", *inputs, *extras, qk_norm_epsilon=0.5, **GROUPED)
    assert_same(y, run_onnxruntime(model, *feeds)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "cause"),
    [
        ("Attention", [X, X], {"num_heads": 2, "do_rotary": 1}, "do_rotary=1 is not supported"),
        ("Attention", [X] * 7, {"num_heads": 2}, "past_sequence_length is not supported"),
        ("MultiHeadAttention", [X], {"num_heads": 2, "num_outputs": 4}, "4 outputs"),
        ("GroupQueryAttention", [X], GROUPED | {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ("MoE", [X] * 3, {"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ("FusedConv", [X, X], {"activation": "Gelu"}, "activation must be one of"),
        ("FusedConv", [X, X], {"activation": "Relu", "activation_params": [1.0]}, "can't take"),
        ("MatMulNBits", [X] * 3, {"K": 8, "N": 2, "block_size": 16, "bits": 3}, "bits must be"),
        ("QuickGelu", [X], {"beta": 1.0}, "'beta' is not supported"),
        ("SkipLayerNormalization", [X, None, X], {}, "needs the input skip"),
    ],
)
def test_what_is_not_supported_is_refused_at_load(op_type, inputs, options, cause):
    with pytest.raises(OnnxError, match=cause):
        load_onnx(Case(op_type, inputs, options).model()[0])


def test_one_position_in_a_matrix_is_not_given_to_every_token():
    with pytest.raises(NodeError, match=r"position_ids has shape \(1, 1\), but needs \(1, 3\)"):
        results("RotaryEmbedding", X, np.int64([[4]]), COS[:, :2], SIN[:, :2])


def test_packed_weights_of_the_wrong_size_are_named():
    with pytest.raises(NodeError, match=r"scales has shape \(3,\), but needs \(2, 1\)"):
        results("MatMulNBits", X, u8(2, 1, 8), scale(3), K=8, N=2, block_size=16)


@pytest.mark.parametrize(
    ("op_type", "stored", "options"),
    [
        ("MatMulNBits", [u8(255, 8, 16), scale(255, 8)], {}),
        ("MatMulBnb4", [u8(255 * 128), scale(255 * 8)], {"quant_type": 1}),
    ],
)
def test_a_step_through_many_layers_holds_less_than_two_matrices(op_type, stored, options):
    options = {"K": 256, "N": 255, "block_size": 32} | options
    model, (x, *_) = Case(op_type, [f(2, 256), *stored], options).model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    layer, cotangent = as_function(model), f(2, 255)

    @jax.jit
    def both(x, stored):
        y, pull_back = jax.vjp(lambda x: layer(x, *stored)[0], x)
        return y, *pull_back(cotangent)

    (matrix,) = run_onnxruntime(model, np.eye(256, dtype=np.float32), *stored)
    assert_same(both(x, stored), (x @ matrix, cotangent @ matrix.T), 1e-4, 1e-4)

    def loss(x, layers):
        for weights in layers:
            x = x.at[:, 1:].set(jax.numpy.tanh(layer(x, *weights)[0]))
        return x.sum()

    step = jax.jit(jax.grad(loss)).lower(x, [stored] * 4).compile()
    assert step.memory_analysis().temp_size_in_bytes < 2 * (255 * 256 * 4)
