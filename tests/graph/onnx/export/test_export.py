"""`export_onnx`: ONNX's checker accepts each file, and onnxruntime gives the graph's results."""

import jax
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from graph import (
    Graph,
    OnnxError,
    Op,
    Weight,
    checkpoint,
    export_onnx,
    load_onnx,
    lora,
    mixed_precision,
    ops,
)
from graph.ir.analysis import all_nodes
from graph.onnx.export import graphs
from tests.graph.helpers import graph_of, normal
from tests.graph.onnx.export.cases import BATCH, CASES, X
from tests.graph.ops.attention import attention_cases
from tests.graph.passes.models import decoder
from tests.support.closeness import assert_close
from tests.support.layers import layer_graph, random_checkpoint
from tests.support.onnx_models import parse, run_onnxruntime
from tests.support.tiers import full

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def check(g, path, inputs):
    model = g.compile()
    weights = random_checkpoint(model)
    export_onnx(g, weights, {}, path)
    onnx.checker.check_model(path, full_check=True)
    expected = jax.tree.leaves(model.apply(weights, {}, *inputs)[0])
    results = run_onnxruntime(path, *inputs)
    for name, got, want in zip(g.output_names, results, expected, strict=True):
        assert jax.dtypes.canonicalize_dtype(got.dtype) == want.dtype, name
        assert_close(got, want, 2e-5, what=name)


def with_any_batch(build, *arrays):
    g = Graph()
    results = build(*(g.input(x.dtype, ("batch", *x.shape[1:])) for x in arrays))
    g.output(*(results if isinstance(results, tuple) else [results]))
    return g


def label(case):
    return case[0].kind if isinstance(case[0], Op) else case[0].__name__.strip("_<>")


@pytest.mark.slow
@pytest.mark.parametrize("batch", [BATCH, full(2)])  # The exporter sees neither.
@pytest.mark.parametrize("case", CASES, ids=label)
def test_an_op_with_any_batch(case, batch, path):
    check(with_any_batch(*case), path, [x[:batch] for x in case[1:]])


@pytest.mark.slow
def test_the_op_classes_without_a_case_on_their_defaults(path):
    """So a new op that takes float arrays and has default fields needs no case."""
    covered = {type(n.op) for case in CASES for n in all_nodes(with_any_batch(*case))}
    others = [cls for name in ops.__all__ if (cls := getattr(ops, name)) not in covered]
    assert set(graphs.REFUSED) < set(others)
    for cls in others:
        if cls not in graphs.REFUSED and (not cls.onnx_name or "to_onnx" in vars(cls)):
            inputs = [X, 1 - X, X / 2][: cls.schema().required]
            try:
                check(with_any_batch(cls(), *inputs), path, inputs)
            except Exception as error:
                error.add_note(
                    f"{cls.__name__} needs a right to_onnx, or a reason in export.graphs.REFUSED. "
                    "If it needs other fields or inputs, add it to CASES in cases.py."
                )
                raise


class Scaled(Op):
    def weights(self):
        return {"scale": Weight((7,), 1.0)}

    def apply(self, x, *, context):
        return x * context.weight("scale")

    def to_onnx(self, w, x):
        return x * w.weight("scale")


def test_to_onnx_exports_its_own_class_alone(path):
    class Subclass(Scaled):
        pass

    check(graph_of(Scaled(), X), path, [X])
    with pytest.raises(OnnxError, match="define to_onnx"):
        check(graph_of(Subclass(), X), path, [X])


@pytest.mark.slow
@pytest.mark.parametrize("name", attention_cases.CASES)
def test_an_option_of_attention(name, path):
    case, g = attention_cases.CASES[name], Graph()
    arrays = case.arrays()
    inputs = {name: g.input(x.dtype, x.shape, name=name) for name, x in arrays.items()}
    g.output(*ops.MultiHeadAttention(num_outputs=3, **case.settings)(**inputs))
    check(g, path, list(arrays.values()))


def test_a_decoder_with_adapters_keeps_its_names_and_sizes(path):
    g, (tokens, labels, count) = decoder(layers=1)
    g = lora(g, "[qv]_proj", rank=2, alpha=4)
    check(g, path, (np.tile(tokens[:1], (3, 2)), np.tile(labels[:1], (3, 2)), count))
    written = path.read_bytes()
    loaded = load_onnx(path)
    assert (loaded.input_names, loaded.output_names) == (g.input_names, g.output_names)
    assert loaded.tensor("tokens").shape == ("batch", "length")
    assert {x.name for x in onnx.load(path).graph.initializer} == set(g.weights())
    # How a graph is trained is no part of the file.
    weights = random_checkpoint(g.compile())
    export_onnx(checkpoint(mixed_precision(g, "bfloat16")), weights, {}, path)
    assert path.read_bytes() == written


def test_a_loaded_model_of_an_old_opset_with_subgraphs(path):
    model = parse(
        """g (float[N, 4] x, bool c, int64 steps) => (float[N, 4] y, float[N, 1] z) {
            going = Constant<value = bool {1}>()
            y = Loop(steps, going, x) <body = b (int64 i, bool on, float[N, 4] h) => (
                bool again, float[N, 4] next
            ) {
                again = Identity(on)
                next = If(c) <
                    then_branch = t () => (float[N, 4] a) { p = MatMul(h, w)  a = Softmax(p) },
                    else_branch = e () => (float[N, 4] b) { b = Clip<min = 0.1>(h) }>
            }>
            z = ReduceSum<axes = [1]>(y)
        }""",
        opset=10,
        w=normal(4, 4),
    )
    g = load_onnx(model)
    export_onnx(g, *g.compile().init(), path)
    onnx.checker.check_model(path, full_check=True)
    for inputs in [(normal(3, 4), np.bool_(c), np.int64(2)) for c in (0, 1)]:
        assert_close(run_onnxruntime(path, *inputs), run_onnxruntime(model, *inputs))


def test_adapters_on_packed_weights(path):
    codes = np.random.default_rng(0).integers(0, 256, (3, 1, 8), np.uint8)
    matmul, x = ops.MatMulNBits(16, 3, 16), normal(2, 16)
    g = graph_of(lambda x: matmul(x, codes, np.float32([[0.1], [0.2], [0.3]])), x)
    check(lora(g, "matmulnbits", rank=2), path, [x])


def test_the_opset_is_the_oldest_that_will_do(path):
    for build, version in [(ops.Silu(), 21), (lambda x: ops.TensorScatter()(x, x[:, :1]), 24)]:
        check(graph_of(build, X), path, [X])
        assert [x.version for x in onnx.load(path).opset_import] == [version]


@pytest.mark.parametrize(("dtype", "version"), [("int4", 21), ("float4_e2m1fn", 23), ("int2", 25)])
def test_the_opset_has_every_type(dtype, version, path):
    x = np.float32([-2, -1, 0, 1])
    g = graph_of(lambda x: x.astype(dtype).astype("float32"), x)
    export_onnx(g, {}, {}, path)
    onnx.checker.check_model(path, full_check=True)
    assert [x.version for x in onnx.load(path).opset_import] == [version]
    np.testing.assert_array_equal(
        ReferenceEvaluator(str(path)).run(None, {g.input_names[0]: x})[0], x
    )


def test_only_a_weight_whose_name_is_taken_is_renamed(path):
    g = Graph()
    w, other = g.parameter("w", (7,)), g.parameter("w_1", (7,))
    g.output(g.input("float32", X.shape) * w + other + normal(40, *X.shape), w, names=["y", "w"])
    check(g, path, [X])
    loaded = load_onnx(path)
    assert (loaded.output_names, set(loaded.weights())) == (g.output_names, {"w_1", "w_2"})


def test_large_weights_go_beside_the_model(path, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_INLINE_BYTES", 100)
    check(layer_graph(ops.Linear(7, 300), X.shape), path, [X])
    assert path.with_name("model.onnx.data").stat().st_size >= 4 * 7 * 300


class Doubled(ops.Linear):
    def apply(self, x, *, context):
        return 2 * super().apply(x, context=context)


def test_each_node_that_onnx_lacks_is_named_and_the_old_file_stays(path):
    def build(x):
        x = Doubled(7, 7)(ops.Custom(jax.numpy.sin)(x, name="mine"), name="subclass")
        return ops.NonZero(size=3)(x, name="padded")

    g = graph_of(build, X)
    path.write_text("before")
    with pytest.raises(OnnxError) as error:
        export_onnx(g, random_checkpoint(g.compile()), {}, path)
    assert error.value.problems == (
        "node 'mine' (Custom): it is a Python function",
        "node 'subclass' (Doubled): ONNX has no operator for it; define to_onnx",
        "node 'padded' (NonZero): ONNX's NonZero has nothing like size=3",
    )
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "before"


def test_weights_that_do_not_fit_are_refused(path):
    g = layer_graph(ops.Linear(7, 3), X.shape)
    with pytest.raises(OnnxError, match=r"layer\.bias is missing"):
        export_onnx(g, {"layer.weight": normal(3, 7)}, {}, path)
    with pytest.raises(OnnxError, match="use the graph that lora returned"):
        export_onnx(g, random_checkpoint(lora(g, "layer", rank=1).compile()), {}, path)
