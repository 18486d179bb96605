"""`lora` and `merge_lora`, against the merged matrix in NumPy."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graph import Graph, Op, checkpoint, cut, load_onnx, lora, merge_lora, mixed_precision, ops
from graph.op import LinearMap
from tests.graph.helpers import KEY, graph_of, normal
from tests.graph.passes.models import decoder, equations, product_types, resnet
from tests.support.closeness import assert_close
from tests.support.layers import layer_graph, random_checkpoint
from tests.support.onnx_models import parse

pytestmark = pytest.mark.usefixtures("unoptimised")

X, W = normal(3, 4), normal(4, 5, seed=1)


def trained(model):
    """Weights as after training: no adapter is zero."""
    params, state = {}, {}
    for seed, (name, weight) in enumerate(model.weights.items()):
        if not weight.tie:  # A file's weights stay; drawing the others with NumPy compiles nothing.
            is_stored = isinstance(weight.init, np.ndarray)
            value = weight.init if is_stored else normal(*weight.shape, seed=seed)
            (params if weight.trainable else state)[name] = value
    return params, state


def test_a_layer_gets_the_scaled_update_and_its_gradients():
    g = layer_graph(ops.Linear(4, 5), X.shape)
    model = pickle.loads(pickle.dumps(lora(g, "layer", rank=2, alpha=6).compile()))
    params, state = trained(model)
    assert list(state) == ["layer.weight", "layer.bias"]
    assert list(params) == ["layer.lora_A.weight", "layer.lora_B.weight"]
    a, b = params.values()
    y, pullback = jax.vjp(lambda params: model.apply(params, state, X)[0], params)
    assert_close(y, X @ (state["layer.weight"] + 3 * b @ a).T + state["layer.bias"])
    change = 3 * np.ones((5, 3)) @ X
    assert_close(pullback(jnp.ones_like(y)), [b.T @ change, change @ a.T])
    assert list(jax.eval_shape(g.compile().init, KEY)[0]) == sorted(state)


@pytest.mark.slow
def test_a_decoder_starts_equal_and_merges():
    g, inputs = decoder(layers=1)
    adapted = lora(lora(g, "q_proj", rank=2), "down_proj", rank=3, alpha=1)
    original, model = g.compile(), adapted.compile()
    weights = random_checkpoint(original)
    params, state = model.load(weights, KEY)
    assert len(params) == 4 and state.keys() == weights.keys()
    start = original.apply(weights, {}, *inputs)[0]
    assert_close(model.apply(params, state, *inputs)[0], start, 1e-6)
    params = trained(model)[0]
    merged, loss = merge_lora(adapted, params, state), model.apply(params, state, *inputs)[0]
    assert merged[0].keys() == weights.keys() and abs(loss - start) > 1e-3
    assert_close(original.apply(*merged, *inputs)[0], loss)


def test_the_merged_matrix_is_never_formed():
    g = lora(layer_graph(ops.Linear(4, 5, bias=False), X.shape), "", rank=2)
    shapes = {
        x.aval.shape for e in equations(g, [X]) if e.primitive.name != "jit" for x in e.outvars
    }
    assert (2, 4) in shapes and not shapes & {(4, 5), (5, 4)}


@pytest.mark.parametrize(
    ("dtype", "spec"),
    [("float32", None), ("bfloat16", None), ("float32", ["model"]), ("float32", [None, "model"])],
)
def test_an_adapted_head_fuses_with_its_loss(dtype, spec, monkeypatch):
    labels, fused, keywords = np.int32([4, 0, 2]), [], ops.LinearCrossEntropy.keywords
    monkeypatch.setattr(
        ops.LinearCrossEntropy, "keywords", lambda *xs: fused.append(xs[0]) or keywords(*xs)
    )

    def build(x, labels):
        return ops.CrossEntropy("sum")(ops.Linear(4, 8)(x.astype(dtype), name="head"), labels)

    model = lora(graph_of(build, X, labels), "head", rank=2, alpha=1).compile()
    params, state = trained(model)
    (a, b), (weight, bias) = jax.device_get((list(params.values()), list(state.values())))
    step = jax.jit(jax.value_and_grad(lambda *weights: model.apply(*weights, X, labels)[0]))
    with jax.set_mesh(spec and jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Explicit,))):
        if spec:
            state["head.weight"] = jax.device_put(weight, jax.P(*spec))
        loss, gradients = step(params, state)
    assert [op.compute_dtype for op in fused] == [dtype]
    probabilities = np.exp(X @ (weight + b @ a / 2).T + bias)
    probabilities /= probabilities.sum(1, keepdims=True)
    change = (probabilities - np.eye(8)[labels]).T @ X / 2
    expected = -np.log(probabilities[range(3), labels]).sum(), b.T @ change, change @ a.T
    assert_close((loss, gradients), expected, 1e-5 if dtype == "float32" else 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [1, 0], ids=["scales by class", "scales by feature"])
def test_a_quantised_head_with_an_adapter_is_read_as_stored_by_two_matmuls(axis):
    codes, labels = np.int8(30 * W), np.int64([4, 0, 2])
    scales = np.linspace(0.01, 0.05, W.shape[axis], dtype=np.float32)
    text = f"""g (float[3, 4] x, int64[3] labels) => (float loss) {{
        weight = DequantizeLinear<axis = {axis}>(head, scales)
        logits = MatMul(x, weight)
        loss = SoftmaxCrossEntropyLoss(logits, labels) }}"""
    model = lora(load_onnx(parse(text, head=codes, scales=scales)), "head", rank=2).compile()
    params, state = trained(model)

    def plain(params, x):
        a, b = params["head.lora_A.weight"], params["head.lora_B.weight"]
        logits = x @ (codes * np.expand_dims(scales, 1 - axis) + (b @ a).T)
        return -jax.nn.log_softmax(logits)[np.arange(3), labels].mean()

    step = jax.jit(jax.value_and_grad(lambda p, x: model.apply(p, state, x, labels)[0], (0, 1)))
    assert_close(step(params, X), jax.jit(jax.value_and_grad(plain, (0, 1)))(params, X))
    lines = step.lower(params, X).as_text().splitlines()
    matmuls = [line for line in lines if "dot_general" in line and "tensor<4x5x" in line]
    assert len(matmuls) == 2 and not any("-> tensor<4x5x" in line for line in matmuls)
    assert any("multiply" in line and "tensor<4x5x" in line for line in lines) == (axis == 0)


def test_frozen_weights_keep_their_type_and_statistics_stay_in_state():
    g, _ = resnet()
    weights = {n: x.astype(jnp.bfloat16) for n, x in random_checkpoint(g.compile()).items()}
    adapted = lora(g, "fc", rank=1)
    params, state = adapted.compile().load(weights, KEY)
    assert state["fc.weight"].dtype == jnp.bfloat16 and state["running_var"].dtype == np.float32
    merged, expected = merge_lora(adapted, params, state), g.compile().load(weights)
    expected[0]["fc.weight"] = expected[0]["fc.weight"].astype(np.float32)
    assert jax.tree.map(jax.typeof, merged) == jax.tree.map(jax.typeof, expected)


def test_a_small_update_survives_the_merge_into_bfloat16():
    g = Graph()
    g.output(ops.Linear(4, 2, bias=False)(g.input("float32", (3, 4)), name="fc"))
    adapters = {"fc.lora_A.weight": jnp.ones((1, 4)), "fc.lora_B.weight": jnp.full((2, 1), 1e-3)}
    frozen = {"fc.weight": jnp.ones((2, 4), jnp.bfloat16)}
    params, _ = merge_lora(lora(g, "fc", rank=1), adapters, frozen)
    np.testing.assert_allclose(params["fc.weight"], np.full((2, 4), 1.001), 1e-6)


def test_the_base_model_refuses_adapters_and_a_part_takes_the_weights_of_the_whole():
    g = Graph()
    hidden = ops.Linear(4, 4)(g.input("float32", (3, 4)), name="first")
    g.output(ops.Linear(4, 2)(hidden, name="second"))
    adapted = lora(g, "second", rank=1)
    params, state = adapted.compile().init(KEY)
    with pytest.raises(ValueError, match=r"second\.lora_A\.weight is an adapter that this graph"):
        g.compile().apply(params, state, X)
    part = cut(adapted, "first").compile()
    assert_close(part.apply(params, state, X)[0], X @ state["first.weight"].T + state["first.bias"])
    for use in (lambda *w: part.apply(*w, X), lambda *w: merge_lora(adapted, *w)):
        with pytest.raises(ValueError, match=r"frist\.bias is not a weight of the model"):
            use(params, state | {"frist.bias": state["first.bias"]})


@pytest.mark.parametrize(
    ("body", "w"),
    [
        ("y = MatMul(x, w)", W),
        ("y = Gemm<transB = 1>(x, w)", W.T),
        ("t = Transpose(w) \n y = MatMul(x, t)", W.T),
        ("t = Cast<to = 1>(w) \n y = Gemm(x, t)", W),
        ("a = MatMul(x, w) \n b = MatMul(x, w) \n y = Max(a, b)", W),
        (
            """c = Constant<value = bool {1}>()
            y = If(c) <then_branch = t () => (float a) { a = MatMul(x, w) },
                       else_branch = e () => (float b) { b = MatMul(x, w) }>""",
            W,
        ),
    ],
    ids=["MatMul", "Gemm", "transposed", "cast", "shared", "subgraph"],
)
def test_a_loaded_product(body, w):
    g = load_onnx(parse(f"g (float[N, 4] x) => (float y) {{ {body} }}", w=w))
    adapted = lora(g, "^w$", rank=2)
    model = adapted.compile()
    params, state = trained(model)
    assert list(params) == ["w.lora_A.weight", "w.lora_B.weight"] and list(state) == ["w"]
    a, b = params.values()
    expected = X @ (W + (b @ a).T)
    assert_close(model.apply(params, state, X)[0], expected)
    assert_close(g.compile().apply(*merge_lora(adapted, params, state), X)[0], expected)


class Packed(Op):
    def linear_map(self):
        return LinearMap(1, packed=(4, 5))

    def apply(self, x, codes):
        return x @ codes.reshape(4, 5).astype(x.dtype)


CODES = np.arange(20, dtype=np.int8)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, codes: Packed()(x, codes(CODES)),
        lambda x, codes: x @ ops.DequantizeLinear()(codes(CODES.reshape(4, 5)), np.float32(1)),
    ],
)
def test_a_quantised_matrix_is_adapted_but_not_merged(product):
    g = graph_of(lambda x: product(x, functools.partial(x.graph.constant, name="codes")), X)
    g.modules["codes"] = "layers.0.query"
    adapted = lora(g, r"0\.query", rank=2)
    model = adapted.compile()
    params, state = trained(model)
    a, b = params.values()
    assert_close(model.apply(params, state, X)[0], X @ (CODES.reshape(4, 5) + (b @ a).T))
    with pytest.raises(ValueError, match="codes is quantised"):
        merge_lora(adapted, params, state)


def test_a_head_that_is_tied_to_an_embedding_is_not_merged():
    g = Graph()
    table = g.parameter("table", (5, 4))
    g.output(ops.Embedding(5, 4)(g.input("int32", (3,)), weights={"weight": table}) @ table.T)
    adapted = lora(g, "table", rank=1)
    with pytest.raises(ValueError, match="table has other readers"):
        merge_lora(adapted, *trained(adapted.compile()))


def test_the_passes_commute():
    g, inputs = resnet()
    passes = (
        checkpoint,
        functools.partial(mixed_precision, dtype="bfloat16"),
        functools.partial(lora, targets="fc", rank=2),
    )
    results = [f(h(k(g))) for f, h, k in itertools.permutations(passes)]
    assert len({(result.policy, result.summary()) for result in results}) == 1
    found = equations(results[0], inputs)
    assert product_types(found) == {"bfloat16"}
    assert any(e.primitive.name.startswith(("checkpoint", "remat")) for e in found)


def test_bad_arguments():
    g, _ = resnet()
    with pytest.raises(ValueError, match=r"'bn' matches no .*\n  layer0.conv, (?s:.*)fc.weight$"):
        lora(g, "bn", rank=2)
    with pytest.raises(ValueError, match="The candidates: none"):
        lora(graph_of(lambda x: x @ x.T, X), "", rank=2)
    for options in ({"rank": 0}, {"rank": 1.5}, {"rank": 2, "alpha": 0}):
        with pytest.raises(ValueError, match="must be a positive"):
            lora(g, "fc", **options)
    with pytest.raises(TypeError, match="one regular expression"):
        lora(g, ["fc"], rank=2)
    with pytest.raises(TypeError, match="before it is compiled"):
        lora(g.compile(), "fc", rank=2)
    adapted = lora(g, "fc", rank=2)
    with pytest.raises(ValueError, match=r"fc\.weight has an adapter already"):
        lora(adapted, "fc", rank=2)
    with pytest.raises(ValueError, match="needs a graph that lora returned"):
        merge_lora(g, {}, {})
    with pytest.raises(ValueError, match=r"fc\.lora_A\.weight is missing"):
        merge_lora(adapted, random_checkpoint(g.compile()), {})


def test_merging_unties_the_copies_in_a_file():
    text = "g (int64[3] i) => (float y) { rows = Gather(table, i) \n y = MatMul(rows, head) }"
    g, indices = load_onnx(parse(text, table=W.T, head=W)), np.arange(3)
    adapted = lora(g, "head", rank=2)
    params, state = trained(adapted.compile())
    assert len(state) == 1
    a, b = params.values()
    merged = merge_lora(adapted, params, state)
    assert_close(g.compile().apply(*merged, indices)[0], W.T[:3] @ (W + (b @ a).T))
