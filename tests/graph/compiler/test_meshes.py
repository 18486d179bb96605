"""Graphs with split weights give what one device gives, under every kind of mesh axis."""

import functools
import re
import weakref
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from examples.lm import llama
from graph import Graph, NodeError, checkpoint, constrain, lora, ops, scan_layers, skip_padding
from tests.graph.helpers import KEY, graph_of, kinds, normal
from tests.graph.passes.models import resnet
from tests.graph.training import AXIS_TYPES, assert_split_alike, by_rows, mesh_of, results
from tests.support.closeness import assert_close
from tests.support.layers import conv_norm, random_checkpoint
from tests.support.tiers import full, slow, sweep

pytestmark = pytest.mark.usefixtures("unoptimised")

LAYERS = r"layers?\.?\d+"
X = normal(4, 8)
MLP_RULES = {r"up\.weight": P("model", "data"), r"down\.weight": P("data", "model")}


def mlp(x):
    """Its matrices have one shape, and different rules."""
    for layer in range(2):
        with x.graph.name_scope(f"layers.{layer}"):
            x = ops.Linear(8, 8)(ops.Tanh()(ops.Linear(8, 8)(x, name="up")), name="down")
    return x


MLP = graph_of(mlp, X)


def decoder(skips=False):
    g = llama.loss_graph(llama.Config(32, 16, 32, 3, 4, 2, 4))
    tokens, labels = np.random.default_rng(0).integers(0, 32, (2, 4, 6), np.int32)
    labels[np.arange(6) > [[5], [1], [3], [0]]] = -100
    rules = {
        r"(q|k|v|gate|up)_proj\.weight": P("model", "data"),
        r"(o|down)_proj\.weight": P("data", "model"),
        "embed": P("model", "data"),
    }
    if skips:
        g = lora(skip_padding(g, g.tensor("labels") != -100), "_proj", rank=2)
    return g, (tokens, labels, np.float32(13)), rules


def small_resnet():
    """With a strided stage, whose first block differs from the others."""

    def build(x):
        x = ops.MaxPool2d(3, 2, 1)(ops.Relu()(conv_norm(x, 3, 4, 3)))
        for block in range(3):
            with x.graph.name_scope(f"layer.{block}"):
                width, stride = (8, 1) if block else (4, 2)
                y = ops.Relu()(conv_norm(x, width, 8, 3, stride, ("conv1", "bn1")))
                y = conv_norm(y, 8, 8, 3, 1, ("conv2", "bn2"))
                x = ops.Relu()(y + (x if block else conv_norm(x, 4, 8, 1, 2)))
        return ops.Linear(8, 6)(ops.Flatten()(ops.AdaptiveAvgPool2d(1)(x)), name="fc")

    images = normal(4, 3, 8, 8)
    rules = {r"conv1\.w": P("model", "data"), r"conv2\.w": P("data", "model"), "bn1": P("model")}
    return graph_of(build, images), (images,), rules


MODELS = {
    "decoder": decoder,
    "adapted": functools.partial(decoder, skips=True),
    "unrolled_decoder": decoder,
    "resnet": small_resnet,
    "dropout": lambda: (resnet()[0], (normal(4, 4, 5, 5),), None),
}


@functools.cache
def on_one_device(name):
    g, inputs, _ = MODELS[name]()
    weights = random_checkpoint(g.compile())
    return weights, results(g, weights, inputs)


@sweep(
    slow=[{"name": "decoder", "kind": "explicit"}, {"name": "resnet", "kind": "automatic"}],
    name=list(MODELS),
    kind=list(AXIS_TYPES)[:3],
)
def test_values_gradients_and_statistics_are_one_devices(name, kind):
    g, inputs, rules = MODELS[name]()
    weights, expected = on_one_device(name)
    g = g if name.startswith("unrolled") else checkpoint(scan_layers(g, LAYERS))
    assert_close(results(g, weights, inputs, mesh_of(kind), rules), expected, 1e-4)


@sweep(
    quick=[{"kind": "explicit", "sets_mesh": False}, {"kind": "automatic", "sets_mesh": False}],
    slow={"kind": "mixed", "sets_mesh": True},
    kind=list(AXIS_TYPES),
    sets_mesh=[False, True],
)
def test_a_gradient_is_split_as_its_own_weight(kind, sets_mesh):
    weights = random_checkpoint(MLP.compile())
    found = results(MLP, weights, [X], mesh_of(kind), MLP_RULES, sets_mesh)
    assert_close(found, results(MLP, weights, [X]))


@pytest.mark.parametrize("kind", [full("automatic"), full("explicit"), full("mixed")])
def test_other_transforms(kind):
    model, mesh = scan_layers(MLP, LAYERS).compile(), mesh_of(kind)
    weights = random_checkpoint(model)

    def transformed(params, x):
        def loss(params, x=x):
            return jnp.sin(model.apply(params, {}, x)[0]).sum()

        gradient = jax.grad(loss)
        return (
            gradient(params),  # Outside `jit`.
            jax.jit(lambda p: jax.jvp(loss, [p], [p]))(params),
            jax.jit(lambda p: jax.jvp(gradient, [p], [p]))(params),
            jax.jit(jax.grad(lambda p: gradient(p)["layers.0-1.up.bias"].sum()))(params),
            jax.jit(jax.vmap(gradient, (None, 0)))(params, jnp.stack([x, -x])),
        )

    expected = transformed(model.load(weights)[0], X)
    with jax.set_mesh(mesh):
        params, _ = model.load(weights, shardings=model.shardings(mesh, MLP_RULES))
        found = transformed(params, *by_rows(mesh, X))
    assert_close(found, expected, 1e-4)
    assert_split_alike(found[0], params)


@pytest.mark.parametrize("kind", [slow("explicit"), full("automatic")])
def test_inside_a_shard_map_over_one_axis(kind):
    model = constrain(graph_of(mlp, X[:2]), LAYERS, P("data")).compile()
    weights, mesh = random_checkpoint(model), mesh_of(kind)

    def loss(params, x):
        return jnp.sin(model.apply(params, {}, x)[0]).sum()

    @jax.shard_map(in_specs=(P(), P("data")), out_specs=P(), axis_names={"data"})
    def summed(params, x):
        return jax.lax.psum(loss(params, x), "data")

    with jax.set_mesh(mesh):
        shardings = model.shardings(mesh, fsdp="model" if kind == "automatic" else ())
        params, _ = model.load(weights, shardings=shardings)
        found = jax.jit(jax.value_and_grad(summed))(params, *by_rows(mesh, X))
    assert_close(found, jax.value_and_grad(lambda p: loss(p, X[:2]) + loss(p, X[2:]))(weights))


@pytest.mark.slow
def test_a_fused_loss_is_differentiated_outside_jit_under_explicit_axes():
    labels, mesh = np.int32([1, 0, 7, 3]), mesh_of("explicit")
    model = graph_of(lambda x, y: ops.CrossEntropy()(ops.Linear(8, 8)(x), y), X, labels).compile()
    weights = random_checkpoint(model)
    gradient = jax.grad(lambda params, *inputs: model.apply(params, {}, *inputs)[0])
    with jax.set_mesh(mesh):
        params, _ = model.load(weights, shardings=model.shardings(mesh))
        found = gradient(params, *by_rows(mesh, X, labels))
    assert_close(found, gradient(weights, X, labels))
    assert_split_alike(found, params)


@pytest.mark.parametrize("kind", [slow("explicit"), full("automatic")])
def test_a_host_op_runs_between_split_segments(kind):
    def build(x):
        y = ops.Linear(8, 8)(x)
        return ops.Linear(8, 2)(y[ops.NonZero()(y[:, 0] > 0)[0]])

    model, mesh = graph_of(build, X).compile(), mesh_of(kind)
    weights = random_checkpoint(model)
    with jax.set_mesh(mesh):
        found = model.apply(
            *model.load(weights, shardings=model.shardings(mesh)), *by_rows(mesh, X)
        )
    assert_close(found, model.apply(weights, {}, X))


@pytest.mark.slow
def test_a_model_with_a_large_constant_moves_from_mesh_to_mesh():
    table = normal(8, 1024)
    model = graph_of(lambda x: x @ table, X).compile()
    pair = jax.make_mesh((2,), ("data",), devices=jax.devices()[2:])
    for mesh in mesh_of("explicit"), mesh_of("automatic"), None, pair:
        with jax.set_mesh(mesh):
            y, _ = model.apply({}, {}, *(by_rows(mesh, X) if mesh else [X]))
        assert_close(y, X.astype(float) @ table)

    @jax.jit
    @jax.shard_map(mesh=pair, in_specs=P("data"), out_specs=P("data"))
    def on_each_device(x):
        return graph_of(lambda x: x @ table, X[:2]).compile().apply({}, {}, x)[0]

    assert_close(on_each_device(*by_rows(pair, X)), X.astype(float) @ table)


def test_under_explicit_axes_an_output_follows_its_input_or_its_constraint():
    def build(x):
        y = ops.Linear(8, 6)(x)
        return y, y.T, ops.ShardingConstraint(P("model", "data"))(y)

    mesh = mesh_of("explicit")
    with jax.set_mesh(mesh):
        model = graph_of(build, X).compile()
        outputs, _ = model.apply(
            *model.init(KEY, shardings=model.shardings(mesh)), *by_rows(mesh, X)
        )
    specs = [jax.typeof(y).sharding.spec for y in outputs]
    assert specs == [P("data", None), P(None, None), P("model", "data")]
    assert_close(outputs, model.apply(*model.init(KEY), X)[0])


@pytest.mark.parametrize("kind", ["automatic", slow("explicit"), slow("mixed")])
def test_a_constraint_splits_an_activation(kind):
    seen, mesh = [], mesh_of(kind)

    def watch(x):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return x

    g = graph_of(lambda x: ops.Custom(watch)(ops.Tanh()(x, name="inner")) + 1, X)
    for where in "inner", g.tensor("inner"):
        model = constrain(g, where, P("model", "data")).compile()
        assert_close(model.apply({}, {}, *by_rows(mesh, X))[0], np.tanh(X) + 1)
        assert seen.pop().is_equivalent_to(NamedSharding(mesh, P("model", "data")), 2)


def test_constrain_takes_each_block_and_leaves_them_alike():
    g = constrain(MLP, LAYERS, P("data"))
    assert kinds(g).count("ShardingConstraint") == 2 and g.output_names == MLP.output_names
    assert len(scan_layers(g, LAYERS).compile().stacks) == 4


def test_bad_constraints():
    with pytest.raises(NodeError, match="needs at least 3 axes"):
        graph_of(ops.ShardingConstraint(P(None, None, "data")), X)
    with pytest.raises(ValueError, match="names the axis 'data' twice"):
        ops.ShardingConstraint(("data", ("data", "model")))
    with pytest.raises(TypeError, match="spec must be a PartitionSpec"):
        constrain(MLP, LAYERS, "data")
    with pytest.raises(ValueError, match="'stage' matches no scope"):
        constrain(MLP, "stage", P())
    with pytest.raises(ValueError, match="belongs to another graph"):
        constrain(MLP, Graph().input("float32", ()), P())
    model = graph_of(lambda x: ops.ShardingConstraint(P("rows"))(x, name="here"), X).compile()
    with pytest.raises(NodeError, match=r"here: .*the mesh has no axis 'rows'"):
        model.apply({}, {}, *by_rows(mesh_of("explicit"), X))


def test_rules_come_first_and_fsdp_takes_the_rest():
    g = Graph()
    shapes = {"wide": (4, 8), "odd": (9, 4), "none": (3, 5), "vector": (8,), "row": (1, 8)}
    g.output(*(g.parameter(name, shape) for name, shape in (shapes | {"ruled": (4, 8)}).items()))
    model, mesh = g.compile(), mesh_of("explicit")

    def specs(*rules, mesh=mesh, **options):
        return {name: x.spec for name, x in model.shardings(mesh, *rules, **options).items()}

    assert specs({"rul": P("model"), re.compile("ruled"): P()}) == {
        **dict.fromkeys(shapes, P()),
        **dict.fromkeys(["wide", "odd"], P(None, "data")),
        "ruled": P("model"),
    }
    assert specs(fsdp=("data", "model"))["wide"] == P(None, ("data", "model"))
    assert specs(mesh=jax.make_mesh((2, 2), ("data", "fsdp")))["wide"] == P(None, "fsdp")
    assert set(specs(fsdp=()).values()) == {P()}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"gate": P()}, "'gate' matches no weight. The weights:\n  layers.0.up.weight"),
        ({"up": P("tensor")}, "names the axis 'tensor', but the mesh has"),
        ({"up": P("data", "data")}, "names the axis 'data' twice"),
        ({"up": P("data", "model")}, r"to layers.0.up.bias, of shape \(6,\), which has too few"),
        ({"up": P(("data", "model"))}, "4 devices can't share a size of 6"),
        ({"up": ("data",)}, "must give a PartitionSpec"),
        ([("up", P())], "rules must map patterns"),
        ({"up(": P()}, "is no regular expression"),
        ({r"0\.up": P("model")}, "layers.1.up.weight gets .* holds them in one array"),
    ],
)
def test_bad_rules(rules, message):
    def build(x):
        for layer in range(2):
            x = ops.Linear(6, 6)(x, name=f"layers.{layer}.up")
        return x

    model = scan_layers(graph_of(build, normal(2, 6)), LAYERS).compile()
    with pytest.raises((TypeError, ValueError), match=message):
        model.shardings(mesh_of("explicit"), rules)


def test_bad_shardings():
    model, mesh = scan_layers(MLP, LAYERS).compile(), mesh_of("automatic")
    shardings = model.shardings(mesh)
    with pytest.raises(TypeError, match="must map each weight's name to a NamedSharding"):
        model.init(KEY, shardings=MLP_RULES)
    with pytest.raises(ValueError, match=r"layers\.0-1\.up\.weight is missing"):
        model.init(KEY, shardings=MLP.compile().shardings(mesh))
    with pytest.raises(ValueError, match="is split along its layers"):
        model.init(
            KEY, shardings=shardings | {"layers.0-1.up.bias": NamedSharding(mesh, P("data"))}
        )
    weights = random_checkpoint(model) | {"layers.1.up.weight": normal(3, 3)}
    with pytest.raises(ValueError, match=r"layers\.1\.up\.weight has shape \(3, 3\)"):
        model.load(weights, shardings=shardings)


def devices_hold(before):
    """The most bytes that a device has in arrays made since `before`."""
    held = dict.fromkeys(jax.devices(), 0)
    for x in jax.live_arrays():
        for device in x.sharding.device_set if id(x) not in before else ():
            held[device] += x.dtype.itemsize * np.prod(x.sharding.shard_shape(x.shape))
    return max(held.values())


@pytest.mark.parametrize("kind", ["explicit", slow("automatic")])
def test_init_makes_each_weight_in_place_with_the_same_values(kind):
    def in_numpy(key, shape, dtype):
        return np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=shape)

    def build(x):
        stored = x.graph.parameter("stored", (8, 8), init=normal(8, 8), trainable=False)
        return mlp(x) @ stored @ x.graph.parameter("drawn", (8, 8), init=in_numpy)

    model, mesh = scan_layers(graph_of(build, X), LAYERS).compile(), mesh_of(kind)
    shardings = model.shardings(mesh, MLP_RULES)
    with jax.set_mesh(mesh):
        params, state = model.init(KEY, shardings=shardings)
    assert {name: x.sharding for name, x in (params | state).items()} == shardings
    assert_close((params, state), model.init(KEY), 1e-7)
    layer = model.unstack(params)["layers.1.down.weight"]
    assert layer.sharding.spec == P("data", "model")


def test_load_holds_one_entry_at_a_time_and_no_device_holds_them_all():
    def build(x):
        for layer in range(6):
            x = ops.Linear(64, 64, bias=False)(x, name=f"layers.{layer}.up")
        return x

    model = scan_layers(graph_of(build, normal(2, 64)), LAYERS).compile()
    weights, read, arrays = random_checkpoint(model), [], jax.live_arrays()
    before = set(map(id, arrays))

    class OnDemand(Mapping):
        __iter__, __len__, __contains__ = weights.__iter__, weights.__len__, weights.__contains__

        def __getitem__(self, name):
            assert not any(entry() is not None for entry in read)
            assert devices_hold(before) <= len(read) * weights[name].nbytes / 2
            read.append(weakref.ref(value := weights[name].copy()))
            return value

    shardings = model.shardings(mesh_of("explicit"), fsdp=("data", "model"))
    params, _ = model.load(OnDemand(), shardings=shardings)
    assert len(read) == 6 and {name: x.sharding for name, x in params.items()} == shardings
    np.testing.assert_equal(jax.device_get(model.unstack(params)), weights)
