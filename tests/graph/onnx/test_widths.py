"""With x64 off, int64 and double give onnxruntime's result or an error that names the setting."""

import jax
import numpy as np
import pytest
from onnx import numpy_helper

from graph import NodeError, checkpoint, load_onnx
from tests.support.onnx_models import (
    as_function,
    assert_matches_onnxruntime,
    assert_same,
    one_node,
    parse,
    run_onnxruntime,
)

# JAX warns where it narrows a 64-bit type.
pytestmark = [pytest.mark.usefixtures("unoptimised"), pytest.mark.filterwarnings("error")]

ML = "ai.onnx.ml"
X = np.int64([50000, -70001, 3, 2**31 - 1])
CONSTANTS = {
    "prime": np.int64(1000003),
    "thousand": np.int64(1000),
    "zero": np.int64(0),
    "two": np.int64(2),
    "three": np.int64(3),
    "first": np.int64([0]),
    "square": np.int64([2, 2]),
    "places": np.int64([0, 0, 0, 1]),
    "long": np.int64([2000, 4]),
    "table": np.float32([1, 2, 3]),
}
# Each makes a `z` that passes 32 bits, or that comes from a value which does.
OVERFLOWS = {
    "product": "z = Mul(x, prime)",
    "two inputs": "z = Mul(x, x)",
    "sum": "a = Add(x, x) z = Sub(a, thousand)",
    "power": "z = Pow(x, two)",
    "reduction": "z = ReduceSum(x)",
    "running sum": "a = Abs(x) z = CumSum(a, zero)",
    "quotient": "a = Mul(x, prime) z = Div(a, three)",
    "scatter": 'z = ScatterElements<reduction = "add">(x, places, x)',
    "moved": "a = Reshape(x, square) b = Transpose(a) c = Mul(b, b) z = Concat<axis = 0>(c, a)",
    "chosen": "a = Mul(x, prime) b = Greater(a, x) z = Where(b, a, x)",
    "position": "a = Mul(x, prime) z = ArgMin(a)",
    "greatest": "a = Mul(x, prime) n = Shape(square) z, i = TopK(a, n)",
    "from a position": "a = ArgMax(x) b = Mul(a, prime) z = Mul(b, prime)",
    "from a test": "a = Less(x, zero) b = Cast<to = 7>(a) c = Mul(b, prime) z = Mul(c, prime)",
    "from int32": "a = Cast<to = 6>(x) b = Cast<to = 7>(a) z = Mul(b, b)",
    "from a float": "a = Cast<to = 1>(x) b = Mul(a, a) z = CastLike(b, x)",
    "through a double": "a = Cast<to = 11>(x) b = Add(a, a) z = Cast<to = 7>(b)",
    "unsigned": """a = Abs(x) b = Cast<to = 13>(a) c = Cast<to = 13>(three)
        d = BitShift<direction = "LEFT">(b, c) z = Cast<to = 7>(d)""",
    "a large constant": "a = Expand(prime, long) b = Mul(a, a) c = Gather(b, zero) z = Add(c, x)",
    "sequence": """a = Mul(x, x) b = SequenceConstruct(a, x) c = ConcatFromSequence<axis = 0>(b)
        z = Add(c, c)""",
    "branch": """a = ReduceMax<keepdims = 0>(x) b = Greater(a, zero)
        c = If(b) <then_branch = t () => (int64[4] p) { p = Mul(x, prime) },
                   else_branch = e () => (int64[4] q) { q = Identity(x) }>
        z = Add(c, x)""",
    "loop": """a, b = Loop(three, "", x) <body = b (int64 i, bool c, int64[4] h)
            => (bool d, int64[4] g, int64 s) {
            d = Identity(c) g = Mul(h, thousand) p = Mul(i, prime) s = Mul(p, prime) }>
        z = Concat<axis = 0>(a, b)""",
    "scan": """a, z = Scan(zero, x) <num_scan_inputs = 1, scan_input_directions = [1],
        body = b (int64 h, int64 v) => (int64 g, int64 s) {
            p = Mul(v, prime) g = Add(h, p) s = Identity(g) }>""",
}


def model_of(nodes):
    used = {name: x for name, x in CONSTANTS.items() if name in nodes}
    return parse(f"g (int64[N] x) => (y) {{ {nodes} }}", **used)


def tiers(cases, quick):
    marks = {name: () if name in quick else pytest.mark.slow for name in cases}
    return [pytest.param(case, id=name, marks=marks[name]) for name, case in cases.items()]


@pytest.mark.parametrize("nodes", tiers(OVERFLOWS, {"product", "from a float", "loop"}))
def test_integers_keep_64_bits_between_nodes(nodes):
    model = model_of(f"{nodes} y = Mod(z, thousand)")
    function, expected = as_function(model), run_onnxruntime(model, X)
    assert_same(function(X), expected)
    assert_same(jax.jit(jax.vmap(function))(X[None]), [expected[0][None]])
    assert "callback" not in str(jax.make_jaxpr(function)(X))


def test_int32_still_wraps():
    model = model_of("a = Cast<to = 6>(x) b = Mul(a, a) y = Cast<to = 7>(b)")
    assert_matches_onnxruntime(model, X, jit=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes",
    [
        "a = Mul(x, prime) z = Unique(a)",
        "a = NonZero(x) b = Mul(a, prime) z = Mul(b, prime)",
        "a = Gather(x, places) b = Gather(x, two) c = Range(zero, b, two) z = Mul(a, a)",
        "a = Gather(x, two) b = Range(zero, a, two) c = Mul(a, prime) d = Mul(c, c) z = Add(b, d)",
    ],
)
def test_integers_keep_64_bits_between_segments(nodes):
    assert_matches_onnxruntime(model_of(f"{nodes} y = Mod(z, thousand)"), X)


@pytest.mark.parametrize(
    "nodes",
    tiers(
        {
            "an output": "y = Mul(x, prime)",
            "a product of matrices": "z = MatMul(x, x) y = Mod(z, thousand)",
            "an op without a 64-bit form": "z = Mul(x, prime) y = Pad(z, square)",
        },
        {"an output"},
    ),
)
def test_what_must_narrow_is_checked(nodes):
    model = model_of(nodes)
    function, small = as_function(model), np.int64([1, -2, 3, 4])
    for transformed, batch in [(function, ()), (jax.jit(jax.vmap(function)), (None,))]:
        assert_same(transformed(small[batch]), [run_onnxruntime(model, small)[0][batch]])
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="jax_enable_x64"):
            jax.block_until_ready(transformed(X[batch]))


def test_an_index_does_not_wrap_into_range():
    function = as_function(model_of("a = Mul(x, x) y = Gather(table, a)"))
    assert_same(function(np.int64([2**16, 1])), [np.float32([np.nan, 2])])


def test_positions_from_a_mask_train_and_export_without_a_callback():
    source = parse(
        """g (int64[B, T] mask) => (y) {
            counts = CumSum(mask, one) size = Shape<start = 1>(mask) a = Add(counts, size)
            b = Sub(a, size) positions = Mul(b, mask) y = Gather(table, positions) }""",
        one=np.int64(1),
        table=np.ones((4, 2), np.float32),
    )
    model, mask = checkpoint(load_onnx(source)).compile(), np.int64([[1, 1, 0], [1, 1, 1]])
    params, state = model.init()
    gradient = jax.jit(jax.grad(lambda p, mask: model.apply(p, state, mask)[0].sum()))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), np.int32)
    for function in (gradient, jax.export.export(gradient)(params, shape).call):
        assert function(params, np.int32(mask))["table"][:, 0].tolist() == [1, 2, 2, 1]


TIMES = np.float64([[1700000000], [1700000030], [1700000000.5], [1700000000.6]])


@pytest.mark.parametrize(
    "nodes",
    tiers(
        {
            "difference": "y = Sub(x, split)",
            "greatest": "z, y = TopK<axis = 0>(x, two)",
            "least": "z, y = TopK<axis = 0, largest = 0>(x, two)",
            "distinct": "a, b, y = Unique(x)",
            "whole": "y = Cast<to = 7>(x)",
        },
        {"greatest"},
    ),
)
def test_a_double_that_is_given_whole_is_read_whole(nodes):
    constants = {"split": np.float64(1700000000.5), "two": np.int64([2])}
    model = parse(f"g (double[N, 1] x) => (y) {{ {nodes} }}", **constants)
    assert_matches_onnxruntime(model, TIMES)


def test_hardmax_reads_all_of_a_double():
    model = parse("g (double[N, 1] x) => (y) { y = Hardmax<axis = 0>(x) }")
    assert as_function(model)(TIMES)[0].ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("split", [1700000000.5, [[1700000000.0]] * 4])
def test_a_split_that_is_spelled_as_a_comparison_is_not_rounded(split):
    text = "g (double[4, 1] x) => (y) { y = LessOrEqual(x, split) }"
    model = parse(text, split=np.float64(split))
    assert_matches_onnxruntime(model, TIMES)
    with pytest.raises(NodeError, match="jax_enable_x64"):
        jax.jit(as_function(model))(TIMES)
    assert_matches_onnxruntime(parse(text, split=np.float64(0.1)), TIMES - 1.7e9, jit=True)


def stump(votes, split=1700000000.5):
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values_as_tensor": numpy_helper.from_array(np.float64([split, 0, 0])),
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{votes}_treeids": [0, 0],
        f"{votes}_nodeids": [1, 2],
        f"{votes}_ids": [0, int(votes == "class")],
        f"{votes}_weights_as_tensor": numpy_helper.from_array(np.float64([1, 2])),
    }


def tensor(values, dtype=np.float64):
    return numpy_helper.from_array(np.array(values, dtype))


CLASSICAL = {
    "regressor": ("TreeEnsembleRegressor", 3, stump("target") | {"n_targets": 1}),
    "classifier": ("TreeEnsembleClassifier", 3, stump("class") | {"classlabels_int64s": [4, 5, 6]}),
    "names": ("TreeEnsembleClassifier", 3, stump("class") | {"classlabels_strings": [*"abc"]}),
    "scaler": ("Scaler", 1, {"offset": [1.7e9], "scale": [0.5]}),
    "encoder": (
        "LabelEncoder",
        4,
        {"keys_tensor": tensor(TIMES[:3, 0]), "values_int64s": [1, 2, 3]},
    ),
    "one hot": ("OneHotEncoder", 1, {"cats_int64s": [1700000000, 1700000030]}),
    "ensemble": (
        "TreeEnsemble",
        5,
        dict.fromkeys(["tree_roots", "nodes_featureids", "nodes_truenodeids"], (0,))
        | dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs", "nodes_falsenodeids"], (1,))
        | {"nodes_modes": tensor([0], np.uint8), "nodes_splits": tensor([1700000000.5])}
        | {"n_targets": 1, "leaf_targetids": [0, 0], "leaf_weights": tensor([1, 2])},
    ),
}


@pytest.mark.parametrize("case", tiers(CLASSICAL, {"regressor"}))
def test_classical_operators_read_all_of_a_double(case):
    name, opset, attributes = case
    outputs = 1 + name.endswith("Classifier")
    model, _ = one_node(name, [TIMES], opset, domain=ML, num_outputs=outputs, **attributes)
    assert_matches_onnxruntime(model, TIMES)
    assert_same(as_function(model)(TIMES.tolist()), run_onnxruntime(model, TIMES))
    with pytest.raises(
        NodeError, match="jax_enable_x64" if "classlabels_strings" not in attributes else "jit"
    ):
        jax.jit(as_function(model))(TIMES)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["regressor", "classifier", "scaler", "one hot"])
def test_classical_operators_on_int64(case):
    name, opset, attributes = CLASSICAL[case]
    attributes = {
        key.removesuffix("_as_tensor"): numpy_helper.to_array(x).tolist() if "_as_" in key else x
        for key, x in attributes.items()
    }
    x, outputs = np.int64([[1700000000], [1700000030], [1700000200]]), 1 + (case == "classifier")
    model, _ = one_node(name, [x], opset, domain=ML, num_outputs=outputs, **attributes)
    if case != "regressor":  # onnxruntime has no regressor for integers.
        assert_matches_onnxruntime(model, x, jit=True)


def pipeline(dtype, nodes):
    return parse(
        f"""<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
        g ({dtype}[N, 1] x) => (y) {{ {nodes}
            y = ai.onnx.ml.Scaler<offset = [0.5], scale = [2.0]>(z) }}""",
        mean=np.float64([1700000015.3]),
        weight=np.float64([[0.1]]),
    )


@pytest.mark.parametrize(
    "case",
    tiers(
        {
            "weights": ("double", "a = Sub(x, mean) z = MatMul(a, weight)"),
            "to float": ("double", "a = Sub(x, mean) b = Mul(a, weight) z = Cast<to = 1>(b)"),
            "int64": ("int64", "a = Cast<to = 11>(x) b = Sub(a, mean) z = MatMul(b, weight)"),
        },
        {"weights"},
    ),
)
def test_doubles_stay_exact_on_the_way_to_a_classical_operator_and_train(case):
    dtype, nodes = case
    source, x = pipeline(dtype, nodes), TIMES.astype(dtype)
    assert_matches_onnxruntime(source, x, jit=dtype == "int64")
    model = load_onnx(source, trainable={"mean": True, "weight": True}).compile()
    params, state = model.init()
    gradient = jax.jit(jax.grad(lambda p: model.apply(p, state, x)[0].sum()))(params)
    assert_same(gradient["mean"], np.float32([-0.2 * len(x)]))
    assert_same(gradient["weight"], np.float32([[2 * (x - 1700000015.3).sum()]]))
