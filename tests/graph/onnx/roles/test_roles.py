"""Which stored tensors train, which are tied, and what modules they belong to."""

import warnings

import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from graph import load_onnx, mixed_precision, save_onnx, tensor_roles
from tests.support.onnx_models import assert_same, parse, run_onnxruntime

pytestmark = pytest.mark.usefixtures("unoptimised")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def roles(source, **options):
    return {name: row.role for name, row in tensor_roles(source, **options).items()}


def names(source, **options):
    return tuple(map(set, load_onnx(source, **options).compile().init()))


def from_pytorch(model):
    model.producer_name = "pytorch"
    return model


ANGLES = np.arange(12)[:, None] * 100.0 ** -np.linspace(0, 1, 4)
TABLE, IDS = normal(5, 4), np.array([3, 0, 3])
TIED = parse(
    """g (int64[N] ids) => (float[N, 5] y) {
        ["/embed/Gather"] x = Gather(table, ids)
        ["/layers/layers.0/MatMul"] h = MatMul(x, w)
        ["/lm_head/MatMul"] y = MatMul(h, head)
    }""",
    table=TABLE,
    w=normal(4, 4),
    head=TABLE.T,
)

# What follows `h`, a layer's result, in a graph whose inputs are `x` and `ids`; and `t`.
BUFFERS = {
    "finite mask": ("y = Add(h, t)", np.triu(np.full((4, 4), -1e4), 1)),
    "mask of ones": ("y = Mul(h, t)", np.tril(np.ones((4, 4)))),
    "condition": ("c = Cast<to = 9>(t) y = Where(c, h, x)", normal(4)),
    "frequencies": (
        "p = Cast<to = 1>(ids) a = Mul(p, t) b = Concat<axis = 0>(a, a) c = Sin(b) y = Mul(h, c)",
        [0.3, 1],
    ),
    "frequencies of a time step": ("a = Mul(x, t) c = Cos(a) y = Add(h, c)", [1, 0.1, 0.01, 1e-3]),
    "rotary table": ("c = Gather(t, ids) y = Mul(h, c)", 1.2 * np.cos(ANGLES)),
    "position table": ("y = Add(h, t)", np.hstack([np.sin(ANGLES), np.cos(ANGLES)])[None]),
    "input mean": ("c = Sub(x, t) y = MatMul(c, w)", normal(4)),
    "image scale": ("c = Mul(x, t) y = MatMul(c, w)", normal(1, 3, 1, 1)),
    "group norm": ("c = Reshape(h, ids) y = InstanceNormalization(c, t, t)", [1, 1]),
}
PARAMETERS = {
    "zero bias": ("y = Add(h, t)", np.zeros(4)),
    "bias at -100": ("y = Gemm(h, w, t)", [0, 0, -100, 0]),
    "identity matrix": ("y = MatMul(h, t)", np.eye(4)),
    "snake": ("a = Mul(h, t) y = Sin(a)", normal(4)),
    "learned positions": ("y = Add(h, t)", np.tanh(normal(1, 12, 4))),
    "padded embedding": (
        "c = Gather(t, ids) y = Add(h, c)",
        0.5 * normal(6, 4) * np.arange(6)[:, None].clip(0, 1),
    ),
    "centres": ("c = Sub(x, t) y = MatMul(c, w)", normal(4, 4)),
    "layer scale": ("y = Mul(h, t)", np.ones((3, 1, 1))),
    "instance norm": ("y = InstanceNormalization(h, t, t)", [1, 1]),
}


@pytest.mark.parametrize("case", BUFFERS | PARAMETERS)
def test_a_tensor_is_known_by_its_use(case):
    nodes, t = (BUFFERS | PARAMETERS)[case]
    text = f"g (float[] x, int64[2] ids) => (y) {{ h = MatMul(x, w) {nodes} }}"
    found = roles(parse(text, w=normal(4, 4, seed=1), t=np.float32(t)))
    assert found == {"w": "parameter", "t": "buffer" if case in BUFFERS else "parameter"}


def test_a_scalar_trains_if_pytorch_stored_it_under_an_attributes_name():
    text = 'g (float[2] x) => (y) { a = Mul(x, gain) b = Add(a, "onnx::Add_3") y = Add(b, eps) }'
    scalars = {"gain": np.float32(2), "onnx::Add_3": np.float32(3), "eps": np.float32(1e-5)}
    assert names(parse(text, **scalars)) == (set(), set())
    assert names(from_pytorch(parse(text, **scalars))) == ({"gain"}, set())


def test_torchscript_stores_a_modules_buffers_after_its_parameters():
    text = 'g (float[2] x) => (y) { y = Sum(x, "a.shift", "a.mask", "a.offset", "b.offset") }'
    arrays = {name: normal(2) for name in ("a.shift", "a.mask", "a.offset", "b.offset")}
    source = from_pytorch(parse(text, **arrays))
    assert names(source) == ({"a.shift", "b.offset"}, {"a.mask", "a.offset"})


def test_what_dynamo_records_comes_before_use():
    source = parse(
        "g (float[4] x) => (y) { a = MatMul(x, b) c = MatMul(a, val_1) y = Sum(c, p, val_2) }",
        b=normal(4, 4),
        val_1=normal(4, 4, seed=1),
        p=np.float32([0, 0, 0, -1e4]),
        val_2=normal(4),
    )
    signature = (
        "b_b: BUFFER target='b'\np_p: PARAMETER target='p'\np_w: PARAMETER target='fc.weight'"
    )
    source.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=signature
    )
    key = "pkg.onnxscript.optimizer.folded_from"
    source.graph.value_info.add(name="val_1").metadata_props.add(key=key, value="['fc.weight']")
    assert names(source) == ({"val_1", "p"}, {"b", "val_2"})
    assert tensor_roles(source)["val_1"].module == "fc"


class TestTies:
    def test_the_gradient_is_the_sum_over_both_copies(self):
        def gradients(**options):
            model = load_onnx(TIED, **options).compile()
            params, state = model.init()
            return jax.grad(lambda p: (model.apply(p, state, IDS)[0] ** 2).sum())(params)

        tied, apart = gradients(), gradients(tie=False)
        assert set(tied) == {"table", "w"}
        assert_same(tied["table"], apart["table"] + apart["head"].T, atol=1e-4)

    def test_saving_updates_both_copies(self, tmp_path):
        for tie, head in ((True, TABLE + 1), (False, TABLE)):
            save_onnx(TIED, {"table": TABLE + 1}, {}, tmp_path / "m.onnx", tie=tie)
            expected = (TABLE + 1)[IDS] @ normal(4, 4) @ head.T
            assert_same(run_onnxruntime(tmp_path / "m.onnx", IDS), [expected], atol=1e-5)

    def test_a_checkpoint_with_both_copies_is_tied_again_if_they_are_equal(self):
        model, both = load_onnx(TIED).compile(), {"table": TABLE, "w": normal(4, 4)}
        assert set(model.load(both | {"head": TABLE.T})[0]) == {"table", "w"}
        assert set(model.load(both | {"head": TABLE.T + 1})[0]) == {"table", "w", "head"}
        with pytest.raises(ValueError, match="table is missing"):
            model.apply({"w": both["w"]}, {}, IDS)

    @pytest.mark.parametrize(
        ("a", "b", "is_tied"),
        [
            (normal(4, 4), normal(4, 4), True),
            (normal(4, 4), normal(4, 4).T, True),
            (normal(4, 4), normal(4, 4) + np.eye(4, k=1), False),
            (normal(1, 4), normal(1, 4), False),
            (np.ones((4, 4)), np.ones((4, 4)), False),
        ],
    )
    def test_only_matrices_are_tied(self, a, b, is_tied):
        text = "g (float[4, 4] x) => (y) { h = Mul(x, a) y = Mul(h, val_1) }"
        found = roles(parse(text, a=np.float32(a), val_1=np.float32(b)))
        assert (found["val_1"] == "tied") == is_tied

    @pytest.mark.parametrize("producer", ["", "pytorch", "pallas-ops"])
    @pytest.mark.parametrize("pair", [("w1", "w2"), ("policy.weight", "reference.weight")])
    @pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
    def test_two_named_weights_stay_apart(self, producer, pair, axes):
        text = 'g (float[4] x) => (y) {{ h = MatMul(x, "{}") y = MatMul(h, "{}") }}'.format(*pair)
        source = parse(text, **{pair[0]: normal(4, 4), pair[1]: normal(4, 4).transpose(axes)})
        source.producer_name = producer
        assert names(source) == (set(pair), set())
        assert names(source, freeze=pair[0]) == ({pair[1]}, {pair[0]})
        model = load_onnx(source).compile()
        assert set(model.load(model.init()[0])[0]) == set(pair)


class TestOverruling:
    @pytest.mark.parametrize(
        ("options", "params", "state"),
        [
            ({"freeze": r"layers\.0\."}, {"table"}, {"w"}),
            ({"freeze": "lm_head"}, {"w"}, {"table"}),
            ({"trainable": {"table": False}}, {"w"}, {"table"}),
            ({"trainable": {"head": False}}, {"table", "w"}, {"head"}),
            ({"trainable": lambda name: name == "head"}, {"head"}, {"table", "w"}),
        ],
    )
    def test_a_tie_holds_unless_its_copies_are_told_apart(self, options, params, state):
        assert names(TIED, **options) == (params, state)

    def test_only_a_dict_trains_a_literal(self):
        text = "g (float[2] x) => (y) { c = Constant<value_float = 2.0>() y = Sum(x, w, c) }"
        source = parse(text, w=normal(2))
        assert names(source, trainable=lambda name: True) == ({"w"}, set())
        assert names(source, trainable={"c": True}) == ({"w", "c"}, set())

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({"freeze": "decoder"}, ValueError, r"(?s)matches no weight.*layers\.0"),
            ({"freeze": "("}, ValueError, "no regular expression"),
            ({"trainable": {"tabel": True}}, ValueError, "no float tensor 'tabel'"),
            ({"trainable": "table"}, TypeError, "function of a name or a dict"),
        ],
    )
    def test_a_mistake_is_named(self, options, error, message):
        with pytest.raises(error, match=message):
            load_onnx(TIED, **options)


def test_bfloat16_weights_are_not_widened_silently():
    g = load_onnx(TIED)
    params = jax.tree.map(lambda x: x.astype("bfloat16"), g.compile().init()[0])
    with pytest.warns(UserWarning, match=r"table is bfloat16.*mixed_precision"):
        g.compile().apply(params, {}, IDS)
    with warnings.catch_warnings(action="error"):
        mixed_precision(g, "bfloat16").compile().apply(params, {}, IDS)


def test_the_table_shows_role_module_and_reason():
    header, *_, last = str(tensor_roles(TIED)).splitlines()
    assert header.split() == ["name", "shape", "role", "module", "reason"]
    assert " ".join(last.split()) == "head (4, 5) tied lm_head the transpose of table"


def test_without_scopes_a_matrix_belongs_to_the_module_of_its_bias():
    source = parse(
        'g (float[4] x) => (y) { h = MatMul(x, "17") y = Add("attention.query.bias", h) }',
        **{"17": normal(4, 4), "attention.query.bias": normal(4)},
    )
    assert load_onnx(source).modules["17"] == "attention.query"


def test_a_model_with_its_weights_in_constant_nodes_trains_and_is_saved(tmp_path):
    source = parse(
        """g (float[N, 2, 5, 5] x) => (float[N, 3, 3, 3] y) {
            a = Conv(x, kernel)
            b = BatchNormalization(a, gamma, beta, mean, variance)
            c = Min(b, six)
            y = Mul(c, "affine.w_0")
        }"""
    )
    arrays = {"kernel": normal(3, 2, 3, 3), "six": np.float32([6]), "affine.w_0": np.float32([1])}
    arrays |= dict.fromkeys(("gamma", "beta", "mean", "variance"), np.ones(3, np.float32))
    for name, array in arrays.items():
        value = numpy_helper.from_array(array)
        source.graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
    model, x = load_onnx(source).compile(), normal(2, 2, 5, 5)
    params, state = model.init()
    assert set(params) == {"kernel", "gamma", "beta", "affine.w_0"}
    assert set(state) == {"mean", "variance"}
    assert names(source, trainable="gamma".__eq__)[0] == {"gamma"}
    assert_same([model.apply({}, {}, x)[0]], run_onnxruntime(source, x), atol=1e-5)

    step = jax.jit(jax.value_and_grad(lambda p: (model.apply(p, state, x)[0] ** 2).mean()))
    losses = []
    for _ in range(10):
        loss, gradients = step(params)
        params = jax.tree.map(lambda w, g: w - 0.01 * g, params, gradients)
        losses.append(loss)
    assert losses[-1] < 0.5 * losses[0]
    save_onnx(source, params, state, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert_same(
        [model.apply(params, state, x)[0]], run_onnxruntime(tmp_path / "m.onnx", x), atol=1e-5
    )
