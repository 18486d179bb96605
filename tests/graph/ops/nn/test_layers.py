"""The layers against NumPy, their dtypes and their errors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from graph import Graph, ops
from tests.graph.helpers import normal
from tests.support.layers import layer_graph, run_layer

X = normal(3, 4, 7, 10)


def windows(x, kernel, stride, padding, fill=0):
    """`[N, C, *output, *kernel]` in float64."""
    pads = [(0, 0), (0, 0), *((pad, pad) for pad in padding)]
    padded = np.pad(x.astype(np.float64), pads, constant_values=fill)
    return sliding_window_view(padded, kernel, (2, 3))[:, :, :: stride[0], :: stride[1]]


def standardised(x, axes, eps=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def apply_op(op, *inputs):
    g = Graph()
    g.output(op(*(g.input(x.dtype, x.shape) for x in inputs[:1]), *inputs[1:]))
    model = g.compile()
    return lambda x=inputs[0]: model.apply({}, {}, x)[0]


def test_grouped_convolution():
    y, _, weights = run_layer(ops.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), groups=2), X)
    patches = windows(X, (3, 2), (2, 1), (1, 2)).reshape(3, 2, 2, 4, 13, 3, 2)
    sums = np.einsum(
        "ngchwij,gocij->ngohw", patches, weights["layer.weight"].reshape(2, 3, 2, 3, 2)
    )
    assert_allclose(y, sums.reshape(3, 6, 4, 13) + weights["layer.bias"][:, None, None], atol=1e-5)


def test_transposed_convolution_stamps_its_kernel():
    y, _, weights = run_layer(ops.ConvTranspose(4, 5, (2, 3), (2, 3), bias=False), X)
    stamps = np.einsum("nchw,coij->nohiwj", X, weights["layer.weight"])
    assert_allclose(y, stamps.reshape(3, 5, 14, 30), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "padding", "fill", "reduce"),
    [
        (ops.MaxPool2d((3, 2), (2, 3), 1), 1, -np.inf, np.max),
        (ops.AvgPool2d((3, 2), (2, 3), 1), 1, 0, np.mean),
        (ops.AvgPool2d((3, 2), (2, 3), 1, count_include_pad=False), 1, np.nan, np.nanmean),
        (ops.LpPool2d(2, (3, 2), (2, 3)), 0, 0, np.linalg.norm),
    ],
)
def test_pooling(layer, padding, fill, reduce):
    expected = reduce(windows(X, (3, 2), (2, 3), (padding, padding), fill), axis=(4, 5))
    assert_allclose(run_layer(layer, X)[0], expected, atol=1e-6)


def test_max_pool_indices_skip_the_padding_and_find_nan():
    x = np.float32([[[-np.inf, -np.inf, 1, np.nan]]])
    (y, indices), *_ = run_layer(ops.MaxPool1d(3, 2, 1, return_indices=True), x)
    assert_array_equal(y, [[[-np.inf, np.nan]]])
    assert_array_equal(indices, [[[0, 3]]])


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (ops.ConstantPad2d((1, 2, 3, 0), 1.5), {"constant_values": 1.5}),
        (ops.ReflectionPad2d((1, 2, 3, 0)), {"mode": "reflect"}),
        (ops.ReplicationPad2d((1, 2, 3, 0)), {"mode": "edge"}),
        (ops.CircularPad2d((1, 2, 3, 0)), {"mode": "wrap"}),
    ],
)
def test_padding(layer, options):
    expected = np.pad(X, [(0, 0), (0, 0), (3, 0), (1, 2)], **options)
    assert_array_equal(run_layer(layer, X)[0], expected)


def test_upsampling():
    y, *_ = run_layer(ops.UpsampleNearest2d(scale_factor=(2, 3)), X)
    assert_array_equal(y, X.repeat(2, 2).repeat(3, 3))


def test_batch_norm_trains_on_the_batch_and_infers_from_its_state():
    y, state, old = run_layer(ops.BatchNorm2d(4, affine=False), X, training=True)
    mean, variance = old["layer.running_mean"], old["layer.running_var"]
    axes = (0, 2, 3)
    assert_allclose(y, standardised(X, axes), atol=1e-5)
    assert_allclose(state["layer.running_mean"], 0.9 * mean + 0.1 * X.mean(axes), atol=1e-6)
    assert_allclose(state["layer.running_var"], 0.9 * variance + 0.1 * X.var(axes, ddof=1), 1e-5)

    y, state, _ = run_layer(ops.BatchNorm2d(4, affine=False), X)
    assert_allclose(y, (X - mean[:, None, None]) / np.sqrt(variance + 1e-5)[:, None, None], 1e-5)
    assert_array_equal(state["layer.running_mean"], mean)


@pytest.mark.parametrize(
    ("layer", "shape", "axes"),
    [
        (ops.LayerNorm((7, 10), elementwise_affine=False), X.shape, (2, 3)),
        (ops.InstanceNorm2d(4), X.shape, (2, 3)),
        (ops.GroupNorm(2, 4, affine=False), (3, 2, -1), 2),
    ],
)
def test_a_large_mean_does_not_spoil_a_norm(layer, shape, axes):
    x = X + 1000
    expected = standardised(x.reshape(shape), axes).reshape(X.shape)
    assert_allclose(run_layer(layer, x)[0], expected, atol=1e-3)


def test_rms_norm_of_float16_values_whose_squares_overflow():
    x = (300 * X).astype(np.float16)
    y, _, weights = run_layer(ops.RmsNorm(10), x)
    wide = x.astype(np.float64)
    expected = weights["layer.weight"] * wide / np.sqrt(np.mean(wide**2, -1, keepdims=True))
    assert_allclose(y, expected, rtol=1e-3, atol=1e-6)


def test_channel_ops():
    g = Graph()
    x = g.input("float32", (None, 4, None, None))
    joined = ops.ChannelCat(7)(ops.ChannelChunk(4, 2, 1)(x), x, ops.ChannelChunk(4, 1, 3)(x))
    g.output(ops.ChannelBiasAdd(7)(joined, name="shift"))
    bias = normal(7)
    y, _ = g.compile().apply({"shift.bias": bias}, {}, X)
    assert_allclose(y, X[:, [1, 2, 0, 1, 2, 3, 3]] + bias[:, None, None])


def test_conv_bn_silu_owns_its_members_weights():
    y, _, weights = run_layer(ops.Conv2dBnSilu(4, 5, 1, bn_eps=0.1), X)
    scale, shift, mean, variance = (
        weights[f"layer.bn.{name}"][:, None, None]
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    conv = np.einsum("nchw,oc->nohw", X, weights["layer.conv.weight"][..., 0, 0])
    z = scale * (conv - mean) / np.sqrt(variance + 0.1) + shift
    assert_allclose(y, z / (1 + np.exp(-z)), atol=1e-5)
    with pytest.raises(ValueError, match=r"layer: Conv2dBnSilu.*is for inference"):
        run_layer(ops.Conv2dBnSilu(4, 5, 1), X, training=True)


@pytest.mark.parametrize(
    "layer",
    [
        ops.Conv2d(4, 4, 3),
        ops.ConvTranspose(4, 4, 3),
        ops.BatchNorm2d(4),
        ops.GroupNorm(2, 4),
        ops.LayerNorm(10),
        ops.AvgPool2d(2),
        ops.LpPool2d(2, 2),
        ops.AdaptiveAvgPool2d(3),
        ops.ChannelBiasAdd(4),
        ops.Attention(4, 2, 3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("weight_dtype", ["float32", "float16"])
def test_a_layer_returns_its_inputs_dtype_and_float32_statistics(layer, weight_dtype):
    model = layer_graph(layer, X.shape, "bfloat16").compile()

    def run(x):
        params, state = model.init(jax.random.key(0))
        params = jax.tree.map(lambda weight: weight.astype(weight_dtype), params)
        return model.apply(params, state, x, training=True)

    y, state = jax.eval_shape(run, X.astype(jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert all(statistic.dtype == jnp.float32 for statistic in state.values())


@pytest.mark.parametrize(
    "op",
    [
        ops.LpPool2d(2, 2),
        ops.LpPool((2, 2)),
        ops.GlobalLpPool(),
        ops.LpNormalization(),
        ops.MeanVarianceNormalization(),
    ],
    ids=repr,
)
def test_a_norm_of_zeros_has_a_finite_gradient(op):
    zeros = np.zeros((1, 1, 2, 2), np.float32)
    function = apply_op(op, zeros)
    assert np.isfinite(jax.jit(jax.grad(lambda x: function(x).sum()))(zeros)).all()


@pytest.mark.parametrize(("size", "expected"), [(1, [1]), (3, [1, 2, -1])])
def test_non_max_suppression_with_a_size_can_be_jitted(size, expected):
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]])
    scores = np.float32([[[0.5, 0.9, 0.1]]])
    rows = jax.jit(apply_op(ops.NonMaxSuppression(size=size), boxes, scores, 10, 0.5))(boxes)
    assert_array_equal(rows, [[-1] * 3 if box < 0 else [0, 0, box] for box in expected])


@pytest.mark.parametrize(("batch", "boxes"), [(0, 3), (2, 0)])
@pytest.mark.parametrize("size", [None, 2])
def test_non_max_suppression_of_nothing(batch, boxes, size):
    inputs = normal(batch, boxes, 4), normal(batch, 2, boxes), 5
    rows = apply_op(ops.NonMaxSuppression(size=size), *inputs)()
    assert_array_equal(rows, np.full((size or 0, 3), -1))


def test_resizing_an_empty_batch():
    assert apply_op(ops.Resize("linear"), X[:0], None, None, [0, 4, 3, 5])().shape == (0, 4, 3, 5)


def test_a_scale_may_not_enlarge_the_result():
    with pytest.raises(ValueError, match="LayerNormalization"):
        apply_op(ops.LayerNormalization(), X[0], X)


def test_a_recurrent_op_runs_on_each_shard_of_the_batch():
    x, w, r = normal(5, 4, 3), normal(1, 2, 3, seed=1), normal(1, 2, 2, seed=2)
    g = Graph()
    g.output(ops.Rnn()(g.input("float32", (None, None, 3)), w, r, initial_h=np.ones((1, 2, 2)))[1])
    model, by_batch = g.compile(), jax.P(None, "batch")
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("batch",))
    last = jax.shard_map(
        lambda x: model.apply({}, {}, x)[0], mesh=mesh, in_specs=by_batch, out_specs=by_batch
    )
    expected = np.ones((4, 2))
    for step in x:
        expected = np.tanh(step @ w[0].T + expected @ r[0].T)
    assert_allclose(jax.jit(last)(x), expected[None], atol=1e-5)


def test_group_normalization_takes_a_scale_for_each_group():
    scale, bias = np.float32([2, 3]), np.float32([0, 1])
    y = apply_op(ops.GroupNormalization(2), X, scale, bias)()
    expected = standardised(X.reshape(3, 2, -1), 2) * scale[:, None] + bias[:, None]
    assert_allclose(y, expected.reshape(X.shape), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("Conv2d", (4, 6, (3, 3, 3)), "kernel_size must have 2 values, got (3, 3, 3)"),
        ("Conv2d", (4, 6, 3, 0), "stride must be at least 1, got 0"),
        ("Conv2d", (4, 6, 3, 1, 0, 1, 4), "groups (4) must divide out_channels (6)"),
        ("Conv2d", (4, 6, 3, 2, "same"), "padding='same' needs a stride of 1, got 2"),
        ("ConvTranspose", (4, 6, 3, 2, 0, 2), "output_padding must be below the stride"),
        ("MaxPool2d", (2, 2, 2), "padding must be at most half of kernel_size, got 2"),
        ("GroupNorm", (3, 4), "num_groups (3) must divide num_channels (4)"),
        ("ReflectionPad2d", ((1, 2),), "padding must have 4 values, got (1, 2)"),
        ("UpsampleNearest2d", (), "give either size or scale_factor"),
        ("ChannelChunk", (4, 2, 3), "channels [3, 5) are no chunk of 4"),
        ("Attention", (10, 4, 2), "num_heads (4) must divide c (10)"),
        ("MaxPool", (), "kernel_shape is required"),
        ("Rnn", (4, "forward", 0, ["Sine"]), "activations has the unknown function 'Sine'"),
    ],
)
def test_a_bad_setting_is_refused(kind, arguments, message):
    with pytest.raises(ValueError, match=re.escape(f"{kind}: {message}")):
        getattr(ops, kind)(*arguments)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (ops.Conv2d(3, 6, 3), X.shape, "needs 3 channels on axis 1, got 4"),
        (ops.Conv2d(3, 6, 3), (None, 4, None, None), "needs 3 channels on axis 1, got 4"),
        (ops.Conv1d(4, 6, 3), X.shape, "a channel axis and 1 spatial"),
        (ops.Conv2d(4, 6, 8), X.shape, "a window of (8, 8) does not fit"),
        (ops.MaxPool2d(8), X.shape, "a window of (8, 8) does not fit"),
        (ops.BatchNorm2d(1), X.shape, "needs 1 channels on axis 1, got 4"),
        (ops.InstanceNorm1d(4), (3, 4, 1), "needs more than one value for each channel"),
        (ops.LayerNorm(7), X.shape, "needs an input whose shape ends with (7,)"),
        (ops.ReflectionPad1d(10), X.shape, "too much to reflect an axis of size 10"),
        (ops.ConstantPad1d(-6, 0), X.shape, "cannot crop an axis of size 10 by (6, 6)"),
        (ops.ChannelCat(5), X.shape, "needs 5 channels on axis 1, got 4"),
    ],
)
def test_a_wrong_shape_is_refused_when_recorded(layer, shape, message):
    with pytest.raises(ValueError, match=f"layer: {layer.kind}.*{re.escape(message)}"):
        layer_graph(layer, shape)


def test_weights_are_not_rounded_to_an_integer_inputs_dtype():
    with pytest.raises(TypeError, match="needs a floating-point input, got uint8"):
        layer_graph(ops.Conv2d(4, 6, 3), X.shape, "uint8")
