"""`lora` on convolutions and on dynamically quantised files, and the names of adapters."""

import pickle

import jax
import numpy as np
import onnx
import pytest
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.quantization import QuantType, quantize_dynamic

from graph import export_onnx, load_onnx, lora, merge_lora, mixed_precision, ops
from tests.graph.helpers import KEY, graph_of, normal
from tests.graph.passes.models import equations, product_types, resnet
from tests.graph.passes.test_lora import trained
from tests.support.closeness import assert_close
from tests.support.layers import layer_graph, random_checkpoint
from tests.support.onnx_models import parse, run_onnxruntime
from tests.support.tiers import full, slow

pytestmark = pytest.mark.usefixtures("unoptimised")

X, W, V, IMAGES = normal(3, 4), normal(4, 5, seed=1), normal(5, 2, seed=2), normal(2, 4, 6, 5)


def exported(g, params, state, folder, *inputs):
    export_onnx(g, params, state, folder / "adapted.onnx")
    return run_onnxruntime(folder / "adapted.onnx", *inputs)[0]


# Convolutions


def product(a, b, swapped_groups=None):
    """`b @ a` as a convolution's weight, or as that of a transposed one with so many groups."""
    weight = np.einsum("or,r...->o...", np.float64(b).reshape(b.shape[:2]), a)
    if swapped_groups is None:
        return weight
    return np.concatenate([x.swapaxes(0, 1) for x in np.split(weight, swapped_groups)])


@pytest.mark.parametrize(
    "layer",
    [
        ops.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        slow(ops.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2)),
        slow(ops.Conv2d(4, 3, (2, 3), padding="same", padding_mode="reflect")),
        full(ops.Conv2d(4, 4, 3, groups=4, bias=False)),
        full(ops.Conv2d(4, 3, 1)),
        full(ops.Conv1d(4, 3, 3, padding=2, padding_mode="circular")),
        full(ops.Conv3d(4, 3, 2, padding=(1, 0, 1), padding_mode="replicate")),
        full(ops.ConvTranspose1d(4, 3, 2, stride=3, output_padding=2, dilation=2)),
        full(ops.ConvTranspose(4, 3, (2, 3))),
    ],
    ids=str,
)
def test_a_convolution_layer_runs_merges_and_exports(layer, tmp_path):
    x = normal(2, 4, *(6, 5, 3)[: layer.window.rank])
    g = layer_graph(layer, x.shape)
    adapted = pickle.loads(pickle.dumps(lora(g, "layer", rank=2, alpha=1)))
    params, state = trained(model := adapted.compile())
    a, b = params["layer.lora_A.weight"], params["layer.lora_B.weight"]
    assert a.shape == (2, 4 // layer.groups, *layer.window.kernel)
    assert b.shape == (layer.out_channels, 2, *[1] * layer.window.rank)
    change = product(a, b, layer.groups if isinstance(layer, ops.ConvTranspose) else None) / 2
    merged = state | {"layer.weight": np.float32(state["layer.weight"] + change)}
    expected = exported(g, merged, {}, tmp_path, x)
    assert_close(model.apply(params, state, x)[0], expected, 1e-4)
    assert_close(merge_lora(adapted, params, state), (merged, {}))
    assert_close(exported(adapted, params, state, tmp_path, x), expected, 1e-4)


@pytest.mark.parametrize(
    ("body", "to_stored", "swapped_groups"),
    [
        slow('y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w)', np.asarray, None),
        full("y = ConvTranspose<group = 2, pads = [1, 0, 0, 1]>(x, w)", np.asarray, 2),
        full(
            "t = Transpose<perm = [3, 2, 0, 1]>(w) y = Conv(x, t)",
            lambda w: w.transpose(2, 3, 1, 0),
            None,
        ),
    ],
    ids=["Conv", "ConvTranspose", "channels last"],
)
def test_a_loaded_convolution(body, to_stored, swapped_groups, tmp_path):
    text, weight = f"g (float[N, 4, H, W] x) => (float y) {{ {body} }}", normal(4, 4, 3, 2)
    adapted = lora(load_onnx(parse(text, w=to_stored(weight))), "^w$", rank=2)
    params, state = trained(model := adapted.compile())
    merged = np.float32(to_stored(weight + product(*params.values(), swapped_groups)))
    proto = parse(text, w=merged)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    (expected,) = run_onnxruntime(proto, IMAGES)
    assert_close(model.apply(params, state, IMAGES)[0], expected, 1e-4)
    assert_close(merge_lora(adapted, params, state)[0]["w"], merged)
    assert_close(exported(adapted, params, state, tmp_path, IMAGES), expected, 1e-4)


@pytest.mark.slow
def test_the_gradients_of_a_convolution_follow_from_that_of_its_weight():
    g = layer_graph(ops.Conv2d(4, 6, 3, groups=2, bias=False), IMAGES.shape)
    params, state = trained(model := lora(g, "layer", rank=2).compile())
    a, b = params.values()
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(IMAGES), (3, 3), (2, 3))
    by_weight = np.repeat(windows.sum((0, 2, 3)).reshape(2, 2, 3, 3), 3, axis=0)
    of_a = np.einsum("or,oihw->rihw", b[..., 0, 0], by_weight)
    of_b = np.einsum("rihw,oihw->or", a, by_weight)[..., None, None]
    gradients = jax.jit(jax.grad(lambda p: model.apply(p, state, IMAGES)[0].sum()))(params)
    assert_close(gradients, [of_a, of_b], 1e-4)


@pytest.mark.full
def test_adapters_from_before_convolutions_had_any_load_with_a_key():
    g, inputs = resnet()
    before, today = lora(g, "fc", rank=2).compile(), lora(g, "", rank=2)
    stored = random_checkpoint(before)
    params, state = today.compile().load(stored, KEY)
    assert len(params) == 8
    expected = before.apply(*before.load(stored), *inputs)[0]
    assert_close(today.compile().apply(params, state, *inputs)[0], expected)
    assert product_types(equations(mixed_precision(today, "bfloat16"), inputs)) == {"bfloat16"}


# Dynamic quantisation


def exported_by_pytorch(
    first="onnx::MatMul_492", second="onnx::MatMul_493", modules=("up", "down")
):
    text = "g (float[N, 4] x) => (float[N, 2] y) { h = MatMul(x, w) t = Tanh(h) y = MatMul(t, v) }"
    proto = parse(text, **{first: W, second: V})
    for node, weight, module in zip(proto.graph.node[::2], (first, second), modules, strict=True):
        node.input[1], node.name = weight, f"/block/{module}/MatMul_{weight[-1]}"
    return proto


def quantised(proto, folder, *, fused=False, **options):
    onnx.save(proto, path := folder / "float.onnx")
    quantize_dynamic(path, path := folder / "int8.onnx", weight_type=QuantType.QUInt8, **options)
    if fused:
        settings = SessionOptions()
        settings.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(folder / "fused.onnx")
        InferenceSession(path, settings)
    return folder / "fused.onnx" if fused else path


TWO_HEADS = """g (float[N, 4] x) => (float[N, 5] y, float[N, 5] z) {
    y = MatMul(x, w)
    z = MatMul(x, other) }"""


@pytest.mark.parametrize(
    ("kind", "text", "options"),
    [
        ("MatMulInteger", TWO_HEADS, {}),
        full("MatMulInteger", TWO_HEADS, {"per_channel": True}),
        slow("MatMulIntegerToFloat", TWO_HEADS, {"fused": True}),
        slow(
            "DynamicQuantizeMatMul",
            TWO_HEADS.replace("z = MatMul(x,", "n = Neg(x) z = MatMul(n,"),
            {"fused": True},
        ),
    ],
    ids=["plain", "per channel", "one quantiser for two matmuls", "fused"],
)
def test_an_int8_matmul_gets_an_update_from_its_float_input(kind, text, options, tmp_path):
    path = quantised(parse(text, w=W, other=-W / 2), tmp_path, **options)
    adapted = lora(g := load_onnx(path), "^w_", rank=2)
    assert kind in {node.op.kind for node in g.nodes}
    params, state = trained(model := adapted.compile())
    (a, b), (y, z) = params.values(), run_onnxruntime(path, X)

    def loss(params, x):
        outputs, _ = model.apply(params, state, x)
        return outputs[0].sum(), outputs

    (gradients, dx), outputs = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, X)
    assert_close(outputs, (y + X @ (b @ a).T, z))
    change = np.ones((5, 3)) @ X
    assert_close(gradients, [b.T @ change, change @ a.T])
    assert_close(dx, np.ones((3, 5)) @ (W.T + b @ a), 0.05)  # `W` is rounded to 8 bits.
    with pytest.raises(ValueError, match="w_quantized is quantised"):
        merge_lora(adapted, params, state)
    if kind == "MatMulInteger":
        assert_close(exported(adapted, params, state, tmp_path, X), outputs[0])


@pytest.mark.slow
def test_an_int8_convolution(tmp_path):
    text = (
        "g (float[2, 4, 6, 5] x) => (float[2, 3, 2, 4] y) { y = Conv<strides = [2, 1]>(x, w, c) }"
    )
    arrays = {"w": normal(3, 4, 3, 2), "c": normal(3)}
    path = quantised(parse(text, **arrays), tmp_path)
    adapted = lora(load_onnx(path), "w", rank=2)
    params, state = trained(model := adapted.compile())
    update = parse(text, w=np.float32(product(*params.values())), c=0 * arrays["c"])
    expected = run_onnxruntime(path, IMAGES)[0] + run_onnxruntime(update, IMAGES)[0]
    assert_close(model.apply(params, state, IMAGES)[0], expected, 1e-4)
    assert_close(exported(adapted, params, state, tmp_path, IMAGES), expected, 1e-4)


def test_integer_sums_that_are_not_scaled_back_are_no_layer():
    def build(x):
        codes, scale, zero = ops.DynamicQuantizeLinear()(x)
        return ops.MatMulInteger()(codes, np.int8(W), zero).astype("float32") * scale

    with pytest.raises(ValueError, match="The candidates: none"):
        lora(graph_of(build, X), "", rank=2)


# Names


def stems(g, targets=""):
    names = lora(g, targets, rank=1).weights()
    return [name.removesuffix(".lora_A.weight") for name in names if "lora_A" in name]


def test_adapters_are_named_by_module_where_the_matrix_has_a_made_up_name(tmp_path):
    for source in exported_by_pytorch(), quantised(exported_by_pytorch(), tmp_path):
        assert stems(load_onnx(source)) == ["block.up", "block.down"]
    named = exported_by_pytorch("first.weight", "second")
    assert stems(load_onnx(named)) == ["first", "second"]
    assert stems(load_onnx(quantised(named, tmp_path)), "up") == ["first"]
    two_in_one_module = load_onnx(exported_by_pytorch(modules=("up", "up")))
    assert stems(two_in_one_module, "492") == ["onnx::MatMul_492"]


def test_adapters_that_earlier_releases_named_after_the_matrix_still_fit(tmp_path):
    model = (adapted := lora(load_onnx(exported_by_pytorch()), "up", rank=2)).compile()
    a, b, state = normal(2, 4), normal(5, 2), trained(model)[1]
    old = {"onnx::MatMul_492.lora_A.weight": a, "onnx::MatMul_492.lora_B.weight": b}
    expected = np.tanh(X @ (W + (b @ a).T)) @ V
    params, _ = model.load(old | state, KEY)
    assert list(params) == ["block.up.lora_A.weight", "block.up.lora_B.weight"]
    assert_close(params, old)
    assert_close(model.apply(old, state, X)[0], expected)
    assert_close(merge_lora(adapted, old, state)[0]["onnx::MatMul_492"], W + (b @ a).T)
    assert_close(exported(adapted, old, state, tmp_path, X), expected)
    with pytest.raises(ValueError, match=r"492\.lora_A\.weight is an adapter that this graph"):
        model.load(old | params | state)
