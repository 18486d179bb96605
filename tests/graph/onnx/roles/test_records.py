"""What files record about training, ours and dynamo's, and warnings where it was destroyed."""

import pickle
import warnings

import jax
import numpy as np
import onnx
import pytest

from graph import Graph, OnnxError, cut, export_onnx, load_onnx, lora, ops, save_onnx
from graph.onnx.errors import MAX_SUBGRAPH_DEPTH
from tests.graph.helpers import graph_of, normal
from tests.graph.onnx.roles.test_roles import IDS, TABLE, TIED
from tests.support.onnx_models import as_function, assert_same, parse, run_onnxruntime

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY, Z = jax.random.key(0), np.float32([0.3, 1.6])


@pytest.fixture
def reloaded(tmp_path):
    def reload(g, *weights):
        export_onnx(g, *(weights or g.compile().init(KEY)), tmp_path / "m.onnx")
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        return load_onnx(tmp_path / "m.onnx")

    return reload


def names(g):
    return tuple(map(set, g.compile().init()))


def from_dynamo(source, **calls):
    """Gives the nodes that make some values the record of a call."""
    source.producer_name = "pytorch"
    for node in source.graph.node:
        if call := calls.get(name := node.output[0]):
            target, arguments = call.split("(")
            text = (
                f"call_function[target=torch.ops.aten.{target}](args = ({arguments}, kwargs = {{}})"
            )
            node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=f"%{name} : [] = {text}")
    return source


def input_gradient(g, x):
    return jax.grad(lambda x: as_function(g)(x)[0].sum())(x)


def test_detach_is_a_stop_gradient_and_is_exported_as_one(reloaded):
    text = """g (float[2] z) => (float[2] y) {
        r = Round(z) d = Sub(r, z) detach = Identity(d) y = Add(z, detach) }"""
    loaded = load_onnx(from_dynamo(parse(text), detach="detach.default(%d,)"))
    recorded = graph_of(lambda z: z + ops.StopGradient()(ops.Round()(z) - z), Z)
    for g in (loaded, recorded, reloaded(recorded)):
        assert_same(as_function(g)(Z), [Z.round()])
        assert_same(input_gradient(g, Z), np.float32([1, 1]))
    assert_same(input_gradient(load_onnx(parse(text)), Z), np.float32([0, 0]))


def test_a_stop_gradient_keeps_a_shape_static():
    g = graph_of(lambda z: ops.Reshape()(z, ops.StopGradient()(ops.ShapeOf()(z))), Z)
    assert_same(jax.jit(as_function(g))(Z), [Z])


def test_the_padding_row_gets_no_gradient(reloaded):
    source = parse("g (int64[2] i) => (float[2, 1] y) { y = Gather(w, i) }", w=normal(3, 1))
    loaded = load_onnx(from_dynamo(source, y="embedding.default(%p_w, %i, 0)"))
    recorded = graph_of(ops.Embedding(3, 1, padding_idx=-3), np.int32([0, 1]))
    for g in (loaded, reloaded(loaded), reloaded(recorded)):
        model = g.compile()
        total = lambda params: model.apply(params, {}, np.array([0, 1]))[0].sum()  # noqa: B023, E731
        (gradient,) = jax.grad(total)(model.init()[0]).values()
        assert_same(gradient, np.float32([[0], [1], [0]]))


def test_a_padding_index_on_any_axis():
    g = graph_of(lambda x: ops.Gather(1, padding_idx=2)(x, np.int32([[-1, 0, 2]])), normal(2, 3, 2))
    assert_same(input_gradient(g, normal(2, 3, 2))[0, :, 0], np.float32([1, 0, 0]))


def test_an_export_reloads_with_its_roles(reloaded):
    g = Graph()
    x, start = g.input("float32", (2, 4)), normal(4, 4)
    for name in ("policy", "copy", "reference"):
        x = x @ g.parameter(f"{name}.weight", (4, 4), init=start, trainable=name != "reference")
    x = x @ normal(4, 4, seed=1) @ normal(4, 300)  # Constants: a node, and an initializer.
    x = x * g.parameter("gain", (), init=2) + g.parameter("mean", (300,))
    g.output(x + g.parameter("steps", (), "int32", init=3))
    params, state = g.compile().init(KEY)
    again = reloaded(g)
    assert names(again) == (set(params), set(state))
    assert_same(as_function(again)(start[:2]), [g.compile().apply(params, state, start[:2])[0]])
    with pytest.raises(ValueError, match=r"copy\.weight is missing"):
        again.compile().apply({"policy.weight": start, "mean": params["mean"]}, state, start[:2])
    adapters = {"policy.lora_A.weight", "policy.lora_B.weight"}
    assert names(reloaded(lora(g, "policy", rank=1))) == (adapters, {*params, *state})


def test_an_export_reloads_with_its_ties(reloaded, tmp_path):
    g = load_onnx(TIED)
    params, _ = g.compile().init()
    assert names(reloaded(g, params | {"head": TABLE.T}, {})) == ({"table", "w", "head"}, set())
    assert names(reloaded(g)) == ({"table", "w"}, set())
    path = tmp_path / "m.onnx"
    save_onnx(path, params | {"table": TABLE + 1}, {}, path)
    expected = (TABLE + 1)[IDS] @ params["w"] @ (TABLE + 1).T
    assert_same(run_onnxruntime(path, IDS), [expected], atol=1e-5)
    save_onnx(path, {"head": TABLE.T}, {}, path)
    assert names(load_onnx(path)) == ({"table", "w", "head"}, set())


def test_saving_some_weights_leaves_a_weight_that_was_merely_equal(tmp_path):
    text = "g (float[2] x) => (y) { a = MatMul(x, w1) b = MatMul(a, w2) y = Add(b, bias) }"
    start = normal(2, 2)
    source = parse(text, w1=start, w2=start, bias=Z)
    save_onnx(source, {"w1": start + 1}, {}, tmp_path / "m.onnx")
    assert_same(run_onnxruntime(tmp_path / "m.onnx", Z), [Z @ (start + 1) @ start + Z])


@pytest.mark.parametrize(
    "layer", [ops.BatchNorm1d(2, momentum=0.3), ops.BatchNorm1d(2, track_running_stats=False)]
)
def test_an_exported_batch_norm_trains_as_it_did(reloaded, layer):
    g, x = graph_of(layer, normal(3, 2)), normal(3, 2)
    weights = g.compile().init(KEY)
    results = (h.compile().apply(*weights, x, training=True) for h in (g, reloaded(g)))
    assert_same(*map(jax.tree.leaves, results))


def test_metadata_survives_passes_and_export(tmp_path):
    source = onnx.ModelProto.FromString(TIED.SerializeToString())
    onnx.helper.set_model_props(source, {"names": "{0: 'héron'}", "licence": "MIT"})
    g = lora(cut(load_onnx(source), "h"), "w", rank=1)
    export_onnx(g, *g.compile().init(KEY), tmp_path / "m.onnx")
    written = {x.key: x.value for x in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert written == {"names": "{0: 'héron'}", "licence": "MIT"}


def test_what_export_nests_load_takes(reloaded, tmp_path):
    def nested(depth):
        def branch(g, left):
            if not left:
                return -g.capture(x)
            then, otherwise = g.subgraph(), g.subgraph()
            then.output(branch(then, left - 1))
            otherwise.output(otherwise.capture(x))
            return g.add_node(ops.If(then, otherwise), [np.True_], num_outputs=1)

        g = Graph(lazy=True)
        x = g.input("float32", (2,))
        g.output(branch(g, depth))
        return g

    with pytest.raises(OnnxError, match=f"nest deeper than the limit of {MAX_SUBGRAPH_DEPTH}"):
        reloaded(nested(MAX_SUBGRAPH_DEPTH + 1))
    assert not list(tmp_path.iterdir())
    assert_same(as_function(reloaded(nested(MAX_SUBGRAPH_DEPTH)))(Z), [-Z])


@pytest.mark.parametrize("text", ["[1]", "{", '{"padding_idx": "first"}'])
def test_a_damaged_record_is_named(text):
    source = parse("g (int64[2] i) => (y) { [rows] y = Gather(w, i) }", w=normal(3, 1))
    source.graph.node[0].metadata_props.add(key="pallas_ops.settings", value=text)
    with pytest.raises(OnnxError, match=r"'rows'.*(JSON|padding_idx)"):
        load_onnx(source)


class TestWarnings:
    MERGED = parse(
        """g (float[2] x) => (y) {
            "b.bias" = Identity("a.bias")
            h = MatMul(x, "a.weight") y = Sum(h, "a.bias", "b.bias") }""",
        **{"a.weight": normal(2, 2), "a.bias": np.zeros(2, np.float32)},
    )
    MERGED.producer_name = "pytorch"
    MESSAGE = r"(?s)a\.bias also stands for b\.bias.*graph\.from_torch"

    @pytest.mark.parametrize(
        "differentiate",
        [jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f)), jax.jacfwd],
    )
    def test_the_first_derivative_warns_and_running_does_not(self, differentiate):
        model = pickle.loads(pickle.dumps(load_onnx(self.MERGED).compile()))
        params, _ = model.init()

        def loss(params):
            return model.apply(params, {}, Z)[0].sum()

        with warnings.catch_warnings(action="error"):
            assert_same(jax.jit(loss)(params), loss(params))
        with pytest.warns(UserWarning, match=self.MESSAGE):
            assert_same(differentiate(loss)(params)["a.bias"], np.float32([2, 2]))
        with warnings.catch_warnings(action="error"):
            jax.grad(loss)(params)

    def test_a_derivative_that_is_zero_warns_too(self):
        source = from_dynamo(
            parse("g (float[2] z) => (y) { y = Round(z) }"), y="round.default(%detach,)"
        )
        with pytest.warns(UserWarning, match=r"detach\(\) was removed"):
            input_gradient(load_onnx(source), Z)

    def test_adapting_warns(self):
        with pytest.warns(UserWarning, match=self.MESSAGE):
            lora(load_onnx(self.MERGED), "a", rank=1)

    def test_a_detach_that_the_optimiser_removed(self):
        text = "g (float[2] z) => (y) { r = Round(z) d = Sub(r, z) y = Add(z, d) }"
        source = from_dynamo(parse(text), y="add.Tensor(%z, %detach)")
        with pytest.warns(UserWarning, match=r"detach\(\) was removed"):
            input_gradient(load_onnx(source), Z)
