"""What a loaded model means: its weights, its functions and its shape arithmetic."""

import jax
import numpy as np
import pytest
from onnx import helper

from graph import NodeError, load_onnx
from graph.onnx import backend
from tests.support.onnx_models import (
    as_function,
    assert_matches_onnxruntime,
    assert_same,
    one_node,
    parse,
)

pytestmark = pytest.mark.usefixtures("unoptimised")

INT64_MAX = np.iinfo(np.int64).max
X = np.float32([1, 2, 3, 4])


class TestHardCases:
    def test_reshape_by_a_constant_node_works_under_jit(self):
        model = parse(
            "g (float[4] x) => (y) { s = Constant<value = int64[2] {2, -1}>() y = Reshape(x, s) }"
        )
        assert_same(jax.jit(as_function(model))(X), [X.reshape(2, 2)])

    @pytest.mark.parametrize(
        ("start", "end", "step", "expected"),
        [(1, INT64_MAX, 1, [2, 3, 4]), (-1, -INT64_MAX - 1, -1, [4, 3, 2, 1]), (2**32, 9, 1, [])],
    )
    def test_slice_bounds_keep_64_bits(self, start, end, step, expected):
        inputs = [X, [start], [end], [0], [step]]
        for constants in ((1, 2, 3, 4), ()):
            model, feeds = one_node("Slice", inputs, 13, constants=constants)
            assert_same(as_function(model)(*feeds), [np.float32(expected)])

    def test_shape_arithmetic_is_done_again_for_each_size(self):
        model = parse(
            "g (float[N] x) => (y) { n = Shape(x) end = Sub(n, one) y = Slice(x, zero, end) }",
            one=[1],
            zero=[0],
        )
        function = jax.jit(as_function(model))
        for x in (np.arange(length, dtype=np.float32) for length in (3, 6)):
            assert_same(function(x), [x[:-1]])
        assert_same(jax.grad(lambda x: function(x)[0].sum())(X), np.float32([1, 1, 1, 0]))

    def test_empty_names_are_absent_values(self):
        model = parse(
            """g (float[4] x) => (y) {
                a, "" = Dropout(x)
                b, "" = Dropout(a)
                y = Clip(b, "", most)
            }""",
            most=np.float32(3),
        )
        assert_same(jax.jit(as_function(model))(X), [np.float32([1, 2, 3, 3])])

    @pytest.mark.parametrize("constants", [(), (0, 1)])
    def test_integer_division_truncates(self, constants):
        model, feeds = one_node("Div", [[-7, 7, -7], [2, -2, -2]], 14, constants=constants)
        assert_same(as_function(model)(*feeds), [np.int64([-3, -3, 3])])


def test_a_64_bit_value_that_does_not_fit_is_an_error():
    model = parse("g (int64[1] x) => (y) { y = Add(x, big) }", big=[2**40])
    with pytest.raises(ValueError, match="does not fit in int32"):
        as_function(model)(np.int64([1]))
    assert backend.prepare(model).run([np.int64([1])])["y"].tolist() == [2**40 + 1]
    assert not jax.config.jax_enable_x64


def test_to_the_end_keeps_64_bits_beside_a_bound_from_data():
    model = parse(
        """g (float[2, 2] x) => (y) {
            best = ArgMax(x)
            n = ReduceMax<keepdims = 0>(best, one)
            ends = Concat<axis = 0>(n, far)
            y = Slice(x, starts, ends)
        }""",
        one=[1],
        far=[INT64_MAX],
        starts=[0, 1],
    )
    assert_matches_onnxruntime(model, X.reshape(2, 2))


@pytest.mark.parametrize(
    "side",
    [
        "side = Pow(n, half)",
        "all = Relu(n) side = Div(all, two)",  # `Relu` has no NumPy form, and gives 32 bits.
    ],
)
def test_shape_arithmetic_on_mixed_types_is_one_program(side):
    text = f"g (float[N] x) => (y) {{ n = Shape(x) {side} s = Tile(side, two) y = Reshape(x, s) }}"
    model = parse(text, half=np.float32(0.5), two=[2])
    assert_same(jax.jit(as_function(model))(X), [X.reshape(2, 2)])


def test_one_name_may_stand_for_different_sizes_until_a_node_objects():
    text = "g (float[sequence] a, float[sequence] b) => (y) {{ [join] y = {}(a, b) }}"
    assert_matches_onnxruntime(parse(text.format("Concat<axis = 0>")), X, X[:3])
    with pytest.raises(NodeError, match=r"(?s)join: Add.*'b' has sequence=3; 'a' has 4"):
        as_function(parse(text.format("Add")))(X, X[:3])


def test_a_size_from_data_runs_between_segments_and_is_named_under_jit():
    model = parse("g (float[4] x) => (y) { [find] i = NonZero(x) y = Mul(i, i) }")
    for x in (X, X - 2):
        assert_matches_onnxruntime(model, x)
    with pytest.raises(NodeError, match="find: NonZero"):
        jax.jit(as_function(model))(X)


def model_with_every_kind_of_initializer():
    return parse(
        """g (float[1, 2, 2, 2] x) => (y) {
            shared = Identity(mean)
            a = BatchNormalization(x, gamma, beta, shared, var)
            b = Resize(a, "", zoom)
            c = Mul(b, scalar)
            w = DequantizeLinear<axis = 0>(quantised, scale)
            d = MatMul(c, w)
            q, own_scale, zero = DynamicQuantizeLinear(d)
            both = Mul(own_scale, weight_scale)
            e = Cast<to = 1>(q)
            y = Mul(e, both)
        }""",
        **dict.fromkeys(("gamma", "beta", "mean", "var", "scale", "weight_scale"), X[:2]),
        zoom=np.float32([1, 1, 2, 1]),
        scalar=np.float32(3),
        quantised=np.int8([[1, 2], [3, 4]]),
    )


def test_initializers_are_sorted_by_their_use():
    source = model_with_every_kind_of_initializer()
    params, state = load_onnx(source).compile().init()
    assert (set(params), set(state)) == ({"gamma", "beta"}, {"mean", "var"})
    assert_same([*params.values(), *state.values()], [X[:2]] * 4)
    x = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)
    assert_matches_onnxruntime(source, x, jit=True)


def test_trainable_overrides_the_sorting():
    source = model_with_every_kind_of_initializer()
    chosen = {"beta", "scalar", "mean", "quantised"}
    params, state = load_onnx(source, trainable=chosen.__contains__).compile().init()
    assert (set(params), set(state)) == ({"beta", "scalar", "mean"}, {"gamma", "var"})


def test_a_mask_with_an_infinity_is_not_trained():
    source = parse(
        "g (float[2] x) => (y) { y = Sum(x, w, m) }", w=X[:2], m=np.float32([0, -np.inf])
    )
    assert [list(weights) for weights in load_onnx(source).compile().init()] == [["w"], ["m"]]


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (15, "y, m, v = BatchNormalization<training_mode = 1>"),
        (9, "y, m, v, a, b = BatchNormalization"),
    ],
)
def test_batch_norm_in_training_mode_moves_its_statistics(opset, node):
    weights = dict.fromkeys(("gamma", "beta", "mean", "var"), X[:2])
    source = parse(
        f"g (float[2, 2] x) => (y) {{ {node}(x, gamma, beta, mean, var) }}", opset, **weights
    )
    x = X.reshape(2, 2) ** 2
    expected = [0.9 * X[:2] + 0.1 * batch for batch in (x.mean(0), x.var(0))]
    for follows in (True, False):
        model = load_onnx(source, follow_training=follows).compile()
        _, state = model.apply(*model.init(), x, training=follows)
        assert_same([state["mean"], state["var"]], expected)


@pytest.mark.slow
def test_a_row_that_is_all_masked_leaves_the_gradient_finite():
    source = parse(
        "g (float[2, 2] x) => (y) { p = Softmax(x) nan = IsNaN(p) y = Where(nan, zero, p) }",
        zero=np.float32(0),
    )
    x = np.float32([[-np.inf, -np.inf], [0, 0]])
    assert_matches_onnxruntime(source, x)
    gradient = jax.grad(lambda x: as_function(source)(x)[0][:, 0].sum())(x)
    assert_same(gradient, np.float32([[0, 0], [0.25, -0.25]]))


@pytest.mark.slow
def test_the_arctangent_of_a_ratio_is_finite_where_atan2_is():
    source = parse("g (float[N] y, float[N] x) => (a) { slope = Div(y, x) a = Atan(slope) }")
    y, x = np.float32([[0, 2, 2, -3, 1, 0], [0, 0, -0.0, 4, -2, -1]])
    function = as_function(source)
    assert_matches_onnxruntime(source, y[1:], x[1:])
    assert function(y, x)[0][0] == 0
    gradients = jax.grad(lambda *yx: function(*yx)[0].sum(), (0, 1))(y, x)
    assert_same(gradients, list(np.stack([x, -y]) / np.maximum(x**2 + y**2, 1)))


def test_a_weight_that_only_a_subgraph_reads_gets_a_gradient():
    source = parse(
        """g (float[4] x, bool c) => (y) {
            y = If(c) <then_branch = t () => (p) <float[1] inner = {2}> { p = Mul(x, inner) },
                       else_branch = e () => (q) { q = Mul(x, outer) }>
        }""",
        outer=np.float32([3]),
    )
    model = load_onnx(source).compile()
    params, state = model.init()
    gradients = jax.grad(lambda params: model.apply(params, state, X, True)[0].sum())(params)
    assert {name: g.tolist() for name, g in gradients.items()} == {"inner": [10], "outer": [0]}


def test_names_and_dimensions_come_from_the_file():
    source = parse(
        """g (float[batch, 4] x, float[4] w, float[?] other) => (z, y, float[batch, 4] x) {
            z = Relu(y)
            y = Add(x, w)
        }""",
        w=X,
    )
    graph = load_onnx(source)
    assert [node.shape for node in graph.inputs] == [("batch", 4), (None,)]
    assert graph.nodes[-1].shape == ("batch", 4)
    model = graph.compile()
    assert (model.input_names, model.output_names) == (("x", "other"), ("z", "y", "x"))


def test_functions_keep_their_defaults_opsets_and_optional_inputs():
    model = parse(
        """<ir_version: 10, opset_import: ["": 18, "f": 1]>
        g (float[2, 2, 2] x) => (a, b, c) {
            a = f.Outer(x)
            b = f.Outer<slope = 0.5>(x, least)
            c = f.Old(x)
        }
        <domain: "f", opset_import: ["": 18, "f": 1]>
        Outer <slope: float = 0.25> (x, low) => (y) {
            t = f.Inner<alpha: float = @slope>(x)
            y = Clip(t, low)
        }
        <domain: "f", opset_import: ["": 18]>
        Inner <alpha> (x) => (y) {
            yes = Constant<value = bool {1}>()
            y = If(yes) <then_branch = t () => (p) { p = LeakyRelu<alpha: float = @alpha>(x) },
                         else_branch = e () => (q) { q = Neg(x) }>
        }
        <domain: "f", opset_import: ["": 11]>
        Old <axis> (x) => (y) { y = Softmax<axis: int = @axis>(x) }""",
        least=np.float32(-1),
    )
    x = np.arange(-4, 4, dtype=np.float32).reshape(2, 2, 2)
    expected = [
        np.maximum(x, x / 4),
        np.maximum(x, x / 2).clip(-1),
        np.exp(x) / np.exp(x).sum((1, 2), keepdims=True),
    ]
    assert_same(jax.jit(as_function(model))(x), expected)


def test_a_deep_graph_in_reverse_order_loads():
    model = parse("g (int64 x0) => (x3000) {}", one=1)
    for i in reversed(range(3000)):
        model.graph.node.append(helper.make_node("Identity", [f"x{i}"], [f"x{i + 1}"]))
    assert as_function(model)(7) == [7]


def test_the_backend_has_the_standard_interface():
    node = helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert_same(backend.run_node(node, [X, np.float32(2)]), [X.clip(None, 2)])
    model = parse("g (float[4] x) => (y) { y = RandomUniformLike(x) }")
    prepared = backend.prepare(model)
    assert (prepared.run({"x": X}).y != prepared.run(X).y).all()
    assert backend.is_compatible(model)
    assert not backend.is_compatible(parse("g (float x) => (y) { y = Fancy(x) }"))
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    with pytest.raises(ValueError, match="no device 'CUDA:99'"):
        backend.prepare(model, "CUDA:99")
