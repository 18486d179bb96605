"""`cut`, and recording on what it gives."""

import numpy as np
import pytest

from graph import Graph, cut, load_onnx, lora, ops
from tests.graph.helpers import KEY, graph_of, normal
from tests.support.closeness import assert_close
from tests.support.onnx_models import parse

pytestmark = pytest.mark.usefixtures("unoptimised")

X, W, V = normal(3, 4), normal(4, 6, seed=1), normal(3, 2, seed=2)
HIDDEN = np.tanh(X @ W)


@pytest.fixture(scope="module")
def g():
    text = """g (float[N, 4] x, float[N, 1] gain) => (float y) {
        product = MatMul(x, w)
        hidden = Tanh(product)
        left, right = Split<axis = 1, num_outputs = 2>(hidden)
        sum = Add(left, right)
        head = MatMul(sum, v)
        y = Mul(head, gain)
    }"""
    g = load_onnx(parse(text, w=W, v=V))
    g.value_names["first"] = g.tensor("product").edge
    return g


def run(g, *inputs):
    model = g.compile()
    return model.apply(*model.init(), *inputs)[0]


def test_the_front_keeps_only_its_own_inputs_and_weights(g):
    front = cut(g, ["hidden", "left:1", "first"])
    assert (front.input_names, list(front.weights())) == (["x"], ["w"])
    assert front.output_names == ["hidden", "left:1", "first"]
    assert_close(run(front, X), [HIDDEN, HIDDEN[:, 3:], X @ W])


def test_the_back_takes_the_values_in_the_order_given(g):
    back = cut(g, "y", ["gain", "hidden"])
    assert (back.input_names, list(back.weights())) == (["gain", "hidden"], ["v"])
    assert back.tensor("hidden").shape == ("N", 6)
    assert_close(run(back, X[:, :1], HIDDEN), (HIDDEN[:, :3] + HIDDEN[:, 3:]) @ V * X[:, :1])


def test_one_result_of_a_node_is_replaced_and_the_other_computed(g):
    assert_close(run(cut(g, "sum", ["x", "left"]), X, X[:, :3]), X[:, :3] + HIDDEN[:, 3:])


@pytest.mark.parametrize("name", ["product", "first"])
def test_new_layers_and_a_loss_train_with_the_adapters(g, name):
    part = cut(lora(g, "product", rank=2), name)
    logits = ops.Linear(6, 2)(part.pop_outputs(), name="classifier")
    part.output(ops.CrossEntropy()(logits, part.input("int32", ("N",), name="labels")))
    model = part.compile()
    drawn = {name: normal(*w.shape, seed=i) for i, (name, w) in enumerate(model.weights.items())}
    params, state = model.load(drawn | {"w": W})
    assert list(state) == ["w"] and len(params) == 4
    a, b, weight, bias = (np.float64(x) for x in params.values())
    logits = X @ (W + (b @ a).T) @ weight.T + bias
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[:, 1])
    assert_close(model.apply(params, state, X, np.ones(3, np.int32))[0], expected)


def test_a_recorded_graph_is_cut_at_its_tensors():
    inner = []
    g = graph_of(lambda x: inner.append(x * 2) or inner[0] + 1, X)
    assert_close(run(cut(g, inner[0]), X), X * 2)
    assert_close(run(cut(g, g.output_names, inner), X), X + 1)


def test_bad_arguments(g):
    with pytest.raises(ValueError, match=r"no value called 'hiden'\. The closest are 'hidden'"):
        cut(g, "hiden")
    with pytest.raises(ValueError, match="also depend on 'gain'"):
        cut(g, "y", "hidden")
    with pytest.raises(ValueError, match="at least one output"):
        cut(g, [])
    with pytest.raises(TypeError, match="a tensor of this graph"):
        cut(g, cut(g, "y").pop_outputs())


def test_a_value_goes_by_its_name_in_the_file():
    text = """g (float[N, 4] x) => (float y) {
        product = MatMul(x, w)
        hidden = Tanh(product)
        y = Neg(hidden)
    }"""
    model = cut(load_onnx(parse(text, w=W)), "hidden").compile()
    assert_close(model.apply(*model.init(KEY), X)[0], HIDDEN)


@pytest.fixture(scope="module")
def modules():
    """The first layer also makes a cache, a mask that the second reads, a shape and codes."""
    text = """g (float[N, 4] x) => (float y, float cache, float scale) {
        ["/encoder/layer.0/mask/Abs"] mask = Abs(x)
        ["/encoder/layer.0/Neg"] cache = Neg(mask)
        ["/encoder/layer.0/Mul"] masked = Mul(x, mask)
        ["/encoder/layer.0/dense/MatMul"] first = MatMul(masked, w)
        ["/encoder/layer.0/Shape"] shape = Shape(first)
        ["/encoder/layer.0/Quantize"] codes, scale, zero = DynamicQuantizeLinear(first)
        ["/encoder/layer.1/Reshape"] same = Reshape(first, shape)
        ["/encoder/layer.1/dense/MatMul"] second = MatMul(mask, w)
        ["/encoder/layer.1/Add"] sum = Add(same, second)
        ["/head/Tanh"] y = Tanh(sum)
    }"""
    return load_onnx(parse(text, w=W))


def test_a_module_stands_for_its_result(modules):
    first = (X * abs(X)) @ W
    front = cut(modules, ["encoder.layer.0", "layer.0.mask", "encoder", r"layer\.[1-9]"])
    assert front.output_names[:2] == ["encoder.layer.0", "layer.0.mask"]
    assert_close(run(front, X), [first, abs(X), *[first + abs(X) @ W] * 2])
    assert_close(run(cut(modules, "head", "encoder"), HIDDEN), np.tanh(HIDDEN))


def test_a_scope_stands_for_all_of_its_results_with_their_adapters():
    g = Graph()
    x = g.input("float32", (3, 4))
    with g.name_scope("block"):
        pair = [ops.Linear(4, 2)(x, name=name) for name in "ab"]
    g.output(pair[0] + pair[1])
    part = cut(lora(g, "b$", rank=1), "block")
    assert part.output_names == ["block", "block:1"]
    assert [part.tensor(name).name for name in part.output_names] == ["block.a", "block.b.lora"]


def test_a_path_must_be_that_of_one_module(modules):
    with pytest.raises(ValueError, match=r"any of these modules:\n  encoder.layer.0.dense\n"):
        cut(modules, "dense")
    for name in "layer.2", "coder", "layer(":
        with pytest.raises(ValueError, match=r"Nor is it a module:\n  encoder\n  head\n"):
            cut(modules, name)
