"""`init`, `load` and `apply`: their results, JAX's transforms, and their errors."""

import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from graph import Graph, Sequential, ops
from tests.graph.helpers import KEY, graph_of, normal, random_weights, run
from tests.support.closeness import assert_close

pytestmark = pytest.mark.usefixtures("unoptimised")

INT64_MAX = np.iinfo(np.int64).max


@functools.cache
def mlp():
    g = Graph()
    x = g.input("float32", ("batch", 4), name="x")
    shift = g.input("float32", ("batch", 1), name="shift")
    with g.name_scope("mlp"):
        y = Sequential(ops.Linear(4, 4), ops.Tanh(), ops.Linear(4, 2))(x)
    g.output(y + shift, names=["y"])
    model = g.compile()
    return model, model.init(KEY)[0]


def by_hand(params, x, shift):
    p = jax.tree.map(np.asarray, params)
    hidden = np.tanh(x @ p["mlp.0.weight"].T + p["mlp.0.bias"])
    return hidden @ p["mlp.2.weight"].T + p["mlp.2.bias"] + shift


@pytest.mark.parametrize("batch", [3, 0, 5])
def test_one_model_serves_every_size(batch):
    model, params = mlp()
    x, shift = normal(batch, 4), normal(batch, 1)
    assert (model.input_names, model.output_names) == (("x", "shift"), ("y",))
    assert_close(model.apply(params, {}, x, shift)[0], by_hand(params, x, shift))
    assert_close(model.apply(params, {}, {"shift": shift, "x": x})[0], by_hand(params, x, shift))


def test_apply_works_under_every_transform():
    model, params = mlp()
    x, shift = normal(2, 4, 4), normal(2, 4, 1)
    expected = by_hand(params, x, shift)

    def forward(x, shift, params=params):
        return model.apply(params, {}, x, shift)[0]

    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(forward, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert_close(jax.jit(jax.vmap(forward))(x, shift), expected)
    assert_close(jax.lax.map(lambda pair: forward(*pair), (x, shift)), expected)
    assert_close(jax.jit(sharded)(x[0], shift[0]), expected[0])
    check_grads(jax.jit(functools.partial(forward, x[0], shift[0])), (params,), 1, modes=["rev"])


def test_initial_values_depend_only_on_the_key_and_the_name():
    def weights(names, seed):
        layers = Sequential({name: ops.Linear(4, 4, bias=False) for name in names})
        return graph_of(layers, normal(1, 4)).compile().init(jax.random.key(seed))[0]

    both, alone = weights("ab", 0), weights("b", 0)
    np.testing.assert_array_equal(both["b.weight"], alone["b.weight"])
    assert not np.allclose(both["a.weight"], both["b.weight"])
    assert not np.allclose(alone["b.weight"], weights("b", 1)["b.weight"])


def test_params_are_the_trainable_floats_and_state_is_the_rest():
    g = Graph()
    x = ops.BatchNorm1d(2)(g.input("float32", (None, 2)), name="bn")
    g.output(x * g.parameter("gain", (), init=3) + g.parameter("count", (), "int32", init=1))
    model = g.compile()
    params, state = model.init()
    assert set(params) == {"bn.weight", "bn.bias", "gain"}
    assert set(state) == {"bn.running_mean", "bn.running_var", "count"}
    batches = normal(3, 5, 2)

    def step(state, batch):
        return model.apply(params, state, batch, training=True)[::-1]

    trained, _ = jax.lax.scan(step, state, batches)
    expected = functools.reduce(lambda mean, x: 0.9 * mean + 0.1 * x.mean(0), batches, 0)
    assert_close(trained["bn.running_mean"], expected)
    assert_close(model.apply(params, trained, batches[0])[1], trained, 0)


def test_a_tied_weight_gets_both_gradients():
    g = Graph()
    tied = {"weight": g.parameter("table", (5, 3))}
    rows = ops.Embedding(5, 3)(g.input("int32", (2,)), weights=tied)
    g.output(ops.Linear(3, 5, bias=False)(rows, weights=tied))
    model, ids, table = g.compile(), np.array([1, 4]), normal(5, 3)
    gradient = jax.grad(lambda p: model.apply(p, {}, ids)[0].sum())({"table": table})
    expected = np.tile(table[ids].sum(0), (5, 1))
    expected[ids] += table.sum(0)
    assert_close(gradient, expected)


def test_a_layer_returns_its_inputs_dtype_whatever_its_weights():
    x = normal(2, 4).astype(jnp.bfloat16)
    model = graph_of(ops.Linear(4, 4), x).compile()
    params, _ = model.init(KEY)
    assert {value.dtype for value in params.values()} == {np.dtype("float32")}
    for dtype in (jnp.float32, jnp.float16):
        cast = {name: np.asarray(value, dtype) for name, value in params.items()}
        assert model.apply(cast, {}, x)[0].dtype == jnp.bfloat16


def test_load_lists_everything_that_is_wrong():
    model, params = mlp()
    assert_close(model.load(params | {"bn.num_batches_tracked": 3}), params, 0)
    wrong = params | {"mlp.0.bias": np.ones(9), "mlp.2.bias": np.ones(2, int), "extra": np.ones(1)}
    del wrong["mlp.0.weight"]
    with pytest.raises(ValueError, match="does not fit") as raised:
        model.load(wrong)
    assert [line.strip() for line in str(raised.value).splitlines()[1:]] == [
        "mlp.0.weight is missing",
        "mlp.0.bias has shape (9,), but must be (4,)",
        "mlp.2.bias has dtype int32, but must be a float",
        "extra is not a weight of the model",
    ]
    with pytest.raises(TypeError, match="one flat dict, got tuple"):
        model.load((params, {}))


X, SHIFT = normal(3, 4), normal(3, 1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], r"takes the inputs \['x', 'shift'\], but got 1"),
        ([{"x": X, "z": X}], "'shift' is missing; 'z' is not an input"),
        ([X[0], SHIFT], r"'x' has shape \(4,\), but must be \('batch', 4\)"),
        ([X[:, :2], SHIFT], r"'x' has shape \(3, 2\)"),
        ([X, SHIFT[:1]], "'shift' has batch=1; 'x' has 3"),
        ([X.astype(np.int32), SHIFT], "'x' has dtype int32, but must be float32"),
        ([X, None], "'shift' must be an array of float32, got None"),
    ],
)
def test_a_wrong_input_is_named(inputs, message):
    model, params = mlp()
    with pytest.raises((ValueError, TypeError), match=message):
        model.apply(params, {}, *inputs)


def test_wrong_weights_and_options_are_named():
    model, params = mlp()
    with pytest.raises(ValueError, match=r"mlp\.2\.bias has shape \(1,\), but must be \(2,\)"):
        model.apply(params | {"mlp.2.bias": np.ones(1)}, {}, X, SHIFT)
    with pytest.raises(ValueError, match=r"mlp\.0\.weight is missing"):
        model.apply({}, {}, X, SHIFT)
    with pytest.raises(TypeError, match="params and state must be dicts"):
        model.apply(params, X, SHIFT)
    with pytest.raises(TypeError, match="training must be a Python bool"):
        jax.jit(model.apply)(params, {}, X, SHIFT, training=True)
    with pytest.raises(ValueError, match=r"mlp\.0\.weight is drawn at random"):
        model.init()
    with pytest.raises(ValueError, match="implementation is 'triton'"):
        model.graph.compile("triton")


def test_integers_never_narrow_to_a_wrong_value():
    x = np.arange(1, 5)
    assert run(lambda x: ops.Slice()(x, [1], [INT64_MAX]), x).tolist() == [2, 3, 4]
    ends = np.array([INT64_MAX])
    assert run(lambda x, ends: ops.Slice()(x, [1], ends), x, ends).tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match="'input_0': 4294967296 does not fit in int32"):
        run(lambda x: x + 1, x << 30)
    with pytest.raises(ValueError, match=f"add_0: .*{INT64_MAX} does not fit in int32"):
        run(lambda x: x + ends, x)
    with jax.enable_x64():
        assert run(lambda x: x + 1, x << 40).tolist() == ((x << 40) + 1).tolist()


def test_shape_arithmetic_folds_anew_at_each_size():
    g = Graph()
    x = g.input("float32", (None,))
    g.output(ops.Slice()(x, [0], ops.ShapeOf()(x) - 1))
    model = g.compile()
    gradient = jax.jit(jax.grad(lambda x: model.apply({}, {}, x)[0].sum()))
    assert gradient(np.ones(3)).tolist() == [1, 1, 0]
    assert gradient(np.ones(6)).tolist() == [1] * 5 + [0]


def test_static_values_fold_through_an_op_with_no_numpy_form():
    x = normal(2, 3)
    model = graph_of(lambda x: x.reshape(ops.Custom(jnp.flip)(ops.ShapeOf()(x))), x).compile()
    assert_close(jax.jit(model.apply)({}, {}, x)[0], x.reshape(3, 2))


def test_an_input_that_gives_a_shape_works_where_it_is_concrete():
    x = normal(6)
    model = graph_of(lambda x, n: ops.Reshape()(x, n * 1, name="r"), x, np.array([2, 3])).compile()
    for shape in ([2, 3], [3, 2]):
        closed = jax.jit(lambda x, shape=shape: model.apply({}, {}, x, np.array(shape))[0])
        assert_close(closed(x), x.reshape(shape))
    with pytest.raises(ValueError, match=r"r: Reshape\(\) needs the values of its inputs"):
        jax.jit(model.apply)({}, {}, x, np.array([2, 3]))


def test_a_size_from_data_splits_the_program_and_keeps_the_gradient():
    def build(x):
        count = ops.ReduceSum()((x > 0).astype("int32"))
        return ops.Slice()(ops.Linear(4, 4)(x), [0], count) * 2

    model = graph_of(build, normal(4)).compile()
    params, state = random_weights(model)
    weight, bias = np.asarray(params["linear_0.weight"]), np.asarray(params["linear_0.bias"])
    for x, count in ((np.float32([1, -1, 2, -2]), 2), (np.float32([1, 1, 2, -2]), 3)):
        assert_close(model.apply(params, state, x)[0], 2 * (weight @ x + bias)[:count])
    gradient = jax.grad(lambda x: model.apply(params, state, x)[0].sum())(x)
    assert_close(gradient, 2 * weight[:count].sum(0))


def test_a_host_op_under_jit_is_an_error_unless_it_has_a_size():
    x = np.float32([0, 2, 3])
    free, sized = (graph_of(lambda x, n=n: ops.NonZero(size=n)(x * 2), x) for n in (None, 2))
    assert free.compile().apply({}, {}, x)[0].tolist() == [[1, 2]]
    assert jax.jit(sized.compile().apply)({}, {}, x)[0].tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"nonzero_0: NonZero.*give it a size"):
        jax.jit(free.compile().apply)({}, {}, x)


def test_a_large_constant_is_an_argument_and_not_a_literal():
    x, table = normal(100), normal(100, 100)
    model = graph_of(lambda x: x @ table, x).compile()
    (call,) = jax.make_jaxpr(model.apply)({}, {}, jnp.asarray(x)).eqns
    assert table.shape in [operand.aval.shape for operand in call.invars]
    assert_close(model.apply({}, {}, x)[0], x @ table, 1e-4)


def test_a_subgraph_captures_outer_tensors():
    g = Graph()
    x, flag = g.input("float32", ("n",)), g.input("bool", ())
    gain, branches = g.parameter("gain", (), init=3.0), [g.subgraph(), g.subgraph()]
    branches[0].output(branches[0].add_node(ops.Mul(), [x, gain]))
    branches[1].output(x)
    y = ops.If(*branches)(flag)
    assert y.shape == ("n",)
    g.output(y)
    model = g.compile()
    for taken, factor in ((True, 3), (False, 1)):
        assert_close(jax.jit(model.apply)(*model.init(), X[0], taken)[0], factor * X[0])
    with pytest.raises(ValueError, match="linear_0: a subgraph can't own weights"):
        g.subgraph().add_node(ops.Linear(2, 2), [x])


def test_a_model_that_has_run_can_be_pickled():
    x = normal(2, 3)
    model = graph_of(lambda x: ops.Linear(3, 4)(x), x).compile()
    params, state = random_weights(model)
    model.apply(params, state, x)
    y, _ = pickle.loads(pickle.dumps(model)).apply(params, state, x)
    assert_close(y, x @ params["linear_0.weight"].T + params["linear_0.bias"])


def test_a_half_precision_checkpoint_gets_float32_statistics():
    model = graph_of(ops.BatchNorm1d(3), normal(2, 3)).compile()
    params, state = model.load(dict.fromkeys(model.weights, np.ones(3, jnp.bfloat16)))
    assert {x.dtype.name for x in params.values()} == {"bfloat16"}
    assert {x.dtype.name for x in state.values()} == {"float32"}


@pytest.mark.parametrize("segments", [1, 2])
def test_layers_that_share_a_statistic_update_it_in_turn(segments):
    def build(a, b):
        tied = {"running_mean": a.graph.parameter("mean", (3,), init=0, trainable=False)}
        first = ops.BatchNorm1d(3)(a, weights=tied)
        between = [ops.MaskedSelect()(a, a > 0)] * (segments - 1)
        return first, *between, ops.BatchNorm1d(3)(b, weights=tied)

    a, b = normal(4, 3), normal(4, 3, seed=1)
    model = graph_of(build, a, b).compile()
    _, state = model.apply(*model.init(KEY), a, b, training=True)
    assert_close(state["mean"], 0.9 * 0.1 * a.mean(axis=0) + 0.1 * b.mean(axis=0))


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_a_statistic_that_can_not_be_updated_is_reported(in_subgraph):
    g = Graph()
    x, body = g.input("float32", (4, 3)), g.subgraph() if in_subgraph else g
    names = "running_mean", "running_var"
    tied = {name: g.parameter(name, (3,), trainable=not in_subgraph) for name in names}
    body.output(ops.BatchNorm1d(3, affine=False)(body.capture(x), name="norm", weights=tied))
    if in_subgraph:
        g.output(ops.If(body, body)(g.constant(True)))
    model = g.compile()
    jax.eval_shape(model.apply, *random_weights(model), X.T)
    with (
        pytest.raises(ValueError, match="'norm' is in a subgraph")
        if in_subgraph
        else pytest.warns(UserWarning, match="norm: running_(mean|var) is not updated")
    ):
        jax.eval_shape(functools.partial(model.apply, training=True), *random_weights(model), X.T)


def test_profiles_show_the_name_of_each_node_in_both_passes():
    g = Graph()
    with g.name_scope("mlp"):
        layers = Sequential({"fc": ops.Linear(3, 4), "act": ops.Tanh()})
        g.output(layers(g.input("float32", (2, 3))))
    model = g.compile()
    step = jax.jit(jax.grad(lambda params, x: model.apply(params, {}, x)[0].sum()))
    program = step.lower(random_weights(model)[0], normal(2, 3)).compile().as_text()
    names = re.findall(r'op_name="(.*?)"', program)
    assert any(name.endswith("mlp.fc/dot_general") and "transpose(" in name for name in names)
    assert any("mlp.act/" in name and "transpose(" not in name for name in names)
