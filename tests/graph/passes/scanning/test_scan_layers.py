"""`scan_layers` compiles a block once, and changes no result."""

import dataclasses
import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import graph
from examples.lm import llama
from graph import Graph, checkpoint, lora, mixed_precision, ops, scan_layers, skip_padding
from tests.graph.helpers import KEY, graph_of, normal
from tests.graph.passes.models import decoder, resnet
from tests.graph.passes.padding.helpers import RIGHT, kept_results, watching
from tests.graph.training import results
from tests.support.closeness import assert_close
from tests.support.layers import random_checkpoint
from tests.support.tiers import full, slow

pytestmark = pytest.mark.usefixtures("unoptimised")

LAYERS = r"layers?\.?\d+"
X = normal(4, 6)


def stack_of(block, count=3, inputs=(X,), after=lambda x, kept: x):
    """The graph of `block(x, layer, kept, *others)` in turn. `kept` is a list of its own."""

    def build(x, *others):
        kept = []
        for layer in range(count):
            with x.graph.name_scope(f"layers.{layer}"):
                x = block(x, layer, kept, *others)
        return after(x, kept)

    return graph_of(build, *inputs)


def dense(x, *_):
    return ops.Tanh()(ops.Linear(6, 6)(x, name="up"))


def runs(g):
    """The layers of each scan, such as "0-2"."""
    return sorted({name.split(".")[1] for name in g.compile().stacks})


def assert_same(g, inputs, tolerance=1e-5):
    weights, scanned = random_checkpoint(g.compile()), scan_layers(g, LAYERS)
    assert_close(results(scanned, weights, inputs), results(g, weights, inputs), tolerance)
    return scanned


def gradient_jaxpr(g, *inputs):
    model = g.compile()

    def loss(params, state):
        return model.apply(params, state, *inputs, training=True, key=KEY)[0].sum()

    return jax.make_jaxpr(jax.grad(loss))(*jax.eval_shape(model.init, KEY))


def residuals(g, *inputs):
    """The types of what the backward pass keeps, other than the weights themselves."""
    model = g.compile()
    params, state = jax.eval_shape(model.init, KEY)

    def forward(params, state):
        return jax.vjp(lambda x: model.apply(x, state, *inputs, training=True)[0], params)[1]

    jaxpr = jax.make_jaxpr(forward)(params, state).jaxpr
    return [x.aval for x in jaxpr.outvars if not any(x is y for y in jaxpr.invars)]


def test_values_and_gradients_against_numpy():
    model = scan_layers(stack_of(dense), LAYERS).compile()
    weights = random_checkpoint(model)
    params, state = model.load(weights)
    assert {name: x.shape for name, x in params.items()} == {
        "layers.0-2.up.weight": (3, 6, 6),
        "layers.0-2.up.bias": (3, 6),
    }
    xs, expected = [X.astype(float)], {}
    for i in range(3):
        xs.append(
            np.tanh(xs[-1] @ weights[f"layers.{i}.up.weight"].T + weights[f"layers.{i}.up.bias"])
        )
    d = np.ones_like(X, float)
    for i in reversed(range(3)):
        d = d * (1 - xs[i + 1] ** 2)
        expected |= {f"layers.{i}.up.weight": d.T @ xs[i], f"layers.{i}.up.bias": d.sum(0)}
        d = d @ weights[f"layers.{i}.up.weight"]
    value, gradients = jax.jit(jax.value_and_grad(lambda p: model.apply(p, state, X)[0].sum()))(
        params
    )
    assert_close((value, model.unstack(gradients)), (xs[-1].sum(), expected))


@pytest.mark.parametrize("build", [slow(resnet), full(functools.partial(decoder, 3))])
def test_dropout_and_running_statistics_are_the_same(build):
    assert assert_same(*build()).compile().stacks


def two_streams(x, layer, kept):
    kept.append(dense(kept[-1] if kept else -x))
    return x * kept[-1]


def every_layer_is_read(x, layer, kept):
    kept.append(ops.Linear(6, 2)(x, name="probe"))
    return dense(x)


def shared_weights(x, layer, kept):
    kept[:] = kept or [x.graph.parameter("shared", (6, 6))]
    return dense(x @ kept[0])


def first_makes_the_mask(x, layer, kept, y):
    kept[:] = kept or [ops.Sigmoid()(y)]
    return dense(x) * kept[0] + ops.Cos()(y)


def branch(x, layer, kept):
    then, otherwise = x.graph.subgraph(), x.graph.subgraph()
    y = ops.Linear(6, 6)(x, name="up")
    then.output(ops.Tanh()(then.capture(y)))
    otherwise.output(ops.Sin()(otherwise.capture(y)))
    return ops.If(then, otherwise)(ops.ReduceSum(keepdims=False)(y) > 0)


def sum_outside_the_scope(x):
    for layer in range(3):
        with x.graph.name_scope(f"layers.{layer}"):
            y = dense(x)
        x = x + y
    return ops.Exp()(x)


WIRINGS = {
    "two streams": lambda: stack_of(two_streams),
    "every layer is read": lambda: stack_of(every_layer_is_read, after=lambda x, kept: [x, *kept]),
    "one layer is read": lambda: stack_of(
        lambda x, _, kept: kept.append(ops.Linear(6, 6)(x, name="up")) or ops.Tanh()(kept[-1]),
        after=lambda x, kept: x + kept[1],
    ),
    "shared weights": lambda: stack_of(shared_weights),
    "the first makes the mask": lambda: stack_of(first_makes_the_mask, inputs=(X, X)),
    "an input each": lambda: stack_of(lambda x, i, _, *ys: dense(x) * ys[i], inputs=(X,) * 4),
    "masks in turn": lambda: stack_of(lambda x, i, _, *ys: dense(x) * ys[i > 0], inputs=(X,) * 3),
    "a branch": lambda: stack_of(branch),
    "a sum outside the scope": lambda: graph_of(sum_outside_the_scope, X),
}


@pytest.mark.parametrize("name", [*list(WIRINGS)[:2], *map(slow, list(WIRINGS)[2:])])
def test_ways_to_wire_blocks(name):
    g = WIRINGS[name]()
    assert runs(assert_same(g, [normal(4, 6, seed=i) for i in range(len(g.inputs))])) == ["0-2"]


@pytest.mark.full
@pytest.mark.parametrize("name", WIRINGS)
@pytest.mark.parametrize("blocks", [None, LAYERS, "up", r"layers\.1"])
def test_each_wiring_under_checkpoint(name, blocks):
    g = WIRINGS[name]()
    if blocks != "up" or any("up" in node.name for node in g.nodes):
        g = checkpoint(g, blocks)
    assert_same(g, [normal(4, 6, seed=i) for i in range(len(g.inputs))])


def test_the_program_does_not_grow_with_the_layers_and_stacks_nothing():
    few, many = (str(gradient_jaxpr(scan_layers(stack_of(dense, n), LAYERS), X)) for n in (3, 9))
    assert few.count("\n") == many.count("\n")
    assert many.count("dot_general") == 3
    assert "concatenate" not in many and "stack" not in many


def test_no_cast_or_transposed_copy_of_a_stack_is_kept():
    g = stack_of(lambda x, *_: ops.Tanh()(x @ x.graph.parameter("w", (6, 6)).T), 5)
    kept = residuals(mixed_precision(scan_layers(g, LAYERS), "bfloat16"), X)
    assert (5, 4, 6) in [x.shape for x in kept]
    assert [x for x in kept if x.shape == (5, 6, 6) and x.dtype != "float32"] == []
    assert sum(x.shape == (5, 6, 6) for x in kept) <= 1  # The stack itself, through a `jit`.


@pytest.mark.parametrize("blocks", [None, LAYERS, "^model"])
def test_checkpoint_keeps_only_what_each_layer_is_given(blocks):
    g, inputs = decoder(5)
    g = scan_layers(g, LAYERS)

    def by_layer(g):
        return [x.shape for x in residuals(g, *inputs) if x.shape[:3] == (5, 2, 6)]

    assert by_layer(checkpoint(g, blocks)) == [(5, 2, 6, 16)]
    assert blocks or len(by_layer(g)) > 5


def test_blocks_that_differ_stay_outside():
    def block(x, layer, _):
        return dense(x) * (2.0 if layer < 2 else 3.0 if layer == 2 else 0.5)

    scanned = assert_same(stack_of(block, 6), [X])
    assert runs(scanned) == ["0-1", "3-5"]
    assert "layers.2.up.weight" in scanned.compile().init(KEY)[0]


def reads_two_back(x, layer, kept):
    kept.append(dense(x + kept[-2] if layer > 1 else x + x))
    return kept[-1]


def reads_the_first(x, layer, kept):
    kept.append(ops.Linear(6, 6)(x, name="up"))
    return ops.Tanh()(kept[-1] + kept[0])


@pytest.mark.slow
@pytest.mark.parametrize(("block", "expected"), [(reads_two_back, 2), (reads_the_first, 1)])
def test_blocks_that_reach_further_back_stay_right(block, expected):
    assert len(runs(assert_same(stack_of(block, 5), [X]))) == expected


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (
            lambda x, i, _: ops.Linear(6, 6, bias=i == 0)(x, name="up"),
            r"layers.1.up is Linear\(.*bias=False\).*, but layers.0.up is Linear",
        ),
        (lambda x, i, _: dense(x) * (i + 0.5), r"Constant\(value=1.5.*Constant\(value=0.5"),
        (lambda x, i, _: ops.Relu()(dense(x)) if i else dense(x), "Relu.*the block before lacks"),
        (
            lambda x, i, _: x * x.graph.parameter("w", (6,) if i else (1, 6)),
            r"layers.1.w is a trainable weight, float32 \(6,\), but .* \(1, 6\)",
        ),
    ],
)
def test_an_error_says_how_blocks_differ(block, message):
    with pytest.raises(ValueError, match=f"no two alike:\n  layers.1 differs from .*{message}"):
        scan_layers(stack_of(block, 2), LAYERS)


def test_bad_arguments():
    g = stack_of(dense)
    with pytest.raises(ValueError, match=r"'stage' matches no scope\. The scopes:\n  layers\n"):
        scan_layers(g, "stage")
    with pytest.raises(ValueError, match="'layers' finds only one block"):
        scan_layers(g, "layers")
    with pytest.raises(TypeError, match="must be one regular expression"):
        scan_layers(g, None)
    with pytest.raises(TypeError, match="before it is compiled"):
        scan_layers(g.compile(), LAYERS)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda x, *_: dense(x)[1:], r"is float32 \(4, 6\), but .* is float32 \(3, 6\)"),
        slow(lambda x, *_: dense(x) * ops.ReduceSum()(ops.NonZero()(x > 0)), "needs the values"),
    ],
)
def test_what_only_tracing_shows_is_a_warning(block, reason):
    g = stack_of(block)
    plain, model = g.compile(), scan_layers(g, LAYERS).compile()
    weights = random_checkpoint(plain)
    with pytest.warns(UserWarning, match=f"layers.0 to layers.2 run one by one: .*{reason}"):
        got, _ = model.apply(*model.load(weights), X)
    assert_close(got, plain.apply(*plain.load(weights), X)[0])


def test_checkpoints_keep_their_names():
    g = stack_of(dense)
    plain, model = g.compile(), pickle.loads(pickle.dumps(scan_layers(g, LAYERS).compile()))
    (weights, _), (params, _) = plain.init(KEY), model.init(KEY)
    assert model.stacks["layers.0-2.up.bias"] == tuple(f"layers.{i}.up.bias" for i in range(3))
    np.testing.assert_equal(*jax.device_get((model.unstack(params), weights)))
    for same in model.stack(weights), model.load(weights)[0], model.load(params)[0]:
        np.testing.assert_equal(*jax.device_get((same, params)))
    with pytest.warns(UserWarning, match="each call copies the layers' weights"):
        assert_close(model.apply(weights, {}, X), plain.apply(weights, {}, X))
    with pytest.raises(ValueError, match=r"layers\.0-2\.up\.weight .* use model\.unstack"):
        plain.load(params)
    with pytest.raises(ValueError, match=r"up\.bias has shape \(2, 6\), but must be \(3, 6\)"):
        model.apply(params | {"layers.0-2.up.bias": normal(2, 6)}, {}, X)
    with pytest.raises(ValueError, match="by itself and in"):
        model.load(params | weights)
    del weights["layers.1.up.bias"]
    for takes in model.load, model.stack:
        with pytest.raises(ValueError, match=r"layers\.1\.up\.bias is missing"):
            takes(weights)


PASSES = {
    "scan": lambda g: scan_layers(g, LAYERS),
    "checkpoint": lambda g: checkpoint(g, LAYERS),
    "mixed_precision": lambda g: mixed_precision(g, "float16"),
    "lora": lambda g: lora(g, "[qv]_proj|down_proj", rank=2),
    "skip_padding": lambda g: skip_padding(g, g.tensor("labels") != -100),
}


def in_order(names, g):
    return functools.reduce(lambda g, name: PASSES[name](g), names, g)


@pytest.mark.full
def test_it_composes_with_the_other_passes_in_any_order():
    g, (tokens, labels, count) = decoder(3)
    inputs = tokens, np.where(np.arange(6) < [[2], [4]], labels, -100), count
    others = list(PASSES)[1:]
    orders = ["scan", *others], [*others[::-1], "scan"], [*others[2:], "scan", *others[:2]]
    counts = [
        [
            str(gradient_jaxpr(in_order(order, g), *inputs)).count(x)
            for x in ("dot_general", "while")
        ]
        for order in orders
    ]
    assert counts[0] == counts[1] == counts[2]
    unrolled = in_order(others, g)
    weights = random_checkpoint(unrolled.compile())
    assert_close(*(results(x, weights, inputs) for x in (in_order(orders[0], g), unrolled)), 5e-3)


@pytest.mark.slow
def test_with_every_other_pass_the_layers_are_still_one_scan():
    g, inputs = decoder(2)
    few, many = (str(gradient_jaxpr(in_order(PASSES, x), *inputs)) for x in (g, decoder(5)[0]))
    assert few.count("dot_general") == many.count("dot_general")


@pytest.mark.full
def test_every_order_of_the_passes_gives_the_same_stacks():
    found = [
        in_order(order, decoder(3)[0]).compile().stacks for order in itertools.permutations(PASSES)
    ]
    assert len(found[0]) == 15 and all(x == found[0] for x in found)


def test_an_adapter_on_some_layers_splits_the_scan():
    adapted = lora(scan_layers(stack_of(dense, 4), LAYERS), r"layers\.[23]", rank=2)
    params, state = jax.eval_shape(adapted.compile().init, KEY)
    assert set(params) == {f"layers.2-3.up.lora_{x}.weight" for x in "AB"}
    assert set(state) == {f"layers.{i}.up.{x}" for i in ("0-1", "2-3") for x in ("weight", "bias")}


def mlp(x, layer, kept, mask):
    kept.append(ops.RmsNorm(6, eps=0.0)(x))
    kept.append(x + ops.Linear(8, 6)(ops.Gelu()(ops.Linear(6, 8)(kept[-1]))))
    return kept[-1]


@pytest.mark.parametrize("leaks", [slow(None), slow(3), full(0), full(1), full(6)])
def test_skip_padding_skips_in_the_scan_only_what_every_layer_may(leaks):
    def after(x, kept):  # The mean reads the padded rows of one layer's norm or result.
        return x if leaks is None else x + ops.ReduceMean()(kept[leaks])

    inputs = normal(4, 7, 6), RIGHT
    g = stack_of(mlp, 4, inputs, after)
    plain = g.compile()
    weights = random_checkpoint(plain)
    model = scan_layers(skip_padding(g, g.input_names[1]), LAYERS).compile()
    with watching() as masks:
        gradients, (outputs, _) = kept_results(model, model.load(weights), inputs, RIGHT)
    want, (expected, _) = kept_results(plain, plain.load(weights), inputs, RIGHT)
    assert_close((outputs, model.unstack(gradients)), (expected, want), 2e-4)
    assert bool(masks) == (leaks is None) and all((x == RIGHT).all() for x in masks)


@pytest.mark.slow
def test_a_cache_of_keys_and_values_goes_in_and_out_by_layer():
    config = dataclasses.replace(llama.Config(32, 16, 32, 4, 2, 1, 8), windows={2: 2, 3: 2})
    g = llama.cached_graph(config)
    inputs = np.int32([[3, 4]]), np.int32([1]), *(normal(1, 5, 8, seed=i) for i in range(8))
    plain, model = g.compile(), scan_layers(g, LAYERS).compile()
    weights = random_checkpoint(plain)
    assert {name.split(".")[2] for name in model.stacks} == {"0-1", "2-3"}
    assert_close(*(x.apply(*x.load(weights), *inputs) for x in (model, plain)))


@pytest.mark.slow
def test_transforms_and_a_flax_module():
    g = stack_of(lambda x, *_: ops.BatchNorm1d(6)(dense(x), name="bn"))
    weights = random_checkpoint(g.compile())

    def transformed(model):
        params, state = model.load(weights)

        def f(x):
            return jnp.sin(model.apply(params, state, x)[0]).sum()

        [size] = jax.export.symbolic_shape("size")
        free = scan_layers(free_batch, LAYERS) if model.stacks else free_batch
        free = free.compile()
        call = jax.jit(lambda x: free.apply(*free.init(KEY), x)[0])
        exported = jax.export.export(call)(jax.ShapeDtypeStruct((size, 6), "float32"))
        module = graph.nnx.Module(model, checkpoint=weights)
        y = nnx.jit(lambda module: module(X))(module)
        found = jax.jit(jax.vmap(f))(normal(2, 4, 6)), jax.jit(jax.hessian(f))(X), exported.call(X)
        return *found, y, model.unstack(module.weights()[1])

    free_batch = Graph()
    x = free_batch.input("float32", ("batch", 6))
    for layer in range(2):
        with free_batch.name_scope(f"layers.{layer}"):
            x = dense(x)
    free_batch.output(x)
    assert_close(transformed(scan_layers(g, LAYERS).compile()), transformed(g.compile()), 1e-4)
