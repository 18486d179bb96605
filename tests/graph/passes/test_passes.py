"""Passes fuse what they should, and change no result or gradient."""

import contextlib
import random

import jax
import numpy as np
import pytest

from graph import Graph, Sequential, is_fusable_elementwise, ops
from graph.passes import rewrite
from tests import support
from tests.graph.helpers import KEY, graph_of, kinds, normal, random_weights, run
from tests.support.closeness import assert_close
from tests.support.tiers import full, slow

IMAGE = normal(2, 2, 4, 3)
CHAIN = (ops.Relu(), ops.Sigmoid(), ops.Silu(), ops.Tanh())


def block(*, bias=False, **norm):
    conv = ops.Conv2d(2, 2, (3, 1), padding=(2, 0), dilation=2, bias=bias)
    return Sequential({"conv": conv, "bn": ops.BatchNorm2d(2, **norm), "act": ops.Silu()})


def results_and_gradients(apply, params, state, *inputs):
    def total(params):
        results = apply(params, state, *inputs)[0]
        return sum((y * y).mean() for y in jax.tree.leaves(results)), results

    return jax.jit(jax.grad(total, has_aux=True))(params)


def unrewritten(g):
    """`g`'s `apply` with every value kept as an output, which stops every rewrite."""
    copy, count = rewrite(g, lambda *_: None), len(g.outputs)
    copy.outputs += [edge for node in copy.nodes for edge in node.inputs if edge]
    model = copy.compile("reference")
    assert not {"SiluGate", "LinearCrossEntropy", "HeadLoss"} & {*kinds(model.graph)}
    return lambda *arguments: (model.apply(*arguments)[0][:count], None)


def assert_equivalent(g, rewritten, *inputs):
    assert rewritten.weights().keys() == g.weights().keys()
    model = rewritten.compile()
    weights = random_weights(model)
    assert_close(
        results_and_gradients(model.apply, *weights, *inputs),
        results_and_gradients(unrewritten(g), *weights, *inputs),
        1e-4,
    )


@pytest.mark.parametrize("norm", [{"eps": 0.1}, {"affine": False, "momentum": None}])
@pytest.mark.usefixtures("unoptimised")
def test_optimise_fuses_conv_norm_and_silu_under_the_same_names(norm):
    g = graph_of(lambda x: ops.Tanh()(ops.Relu()(block(**norm)(x))), IMAGE)
    before, fused = list(g.nodes), g.optimize()
    assert g.nodes == before
    assert kinds(fused)[:4] == ["Input", "Conv2dBnSilu", "Relu", "Tanh"]
    assert_equivalent(g, fused, IMAGE)
    model = fused.compile()
    with pytest.raises(ValueError, match=r"conv: Conv2dBnSilu.*for inference"):
        model.apply(*random_weights(model), IMAGE, training=True)


@pytest.mark.usefixtures("unoptimised")
def test_optimise_keeps_a_tied_weight():
    def build(x):
        tied = {"weight": x.graph.parameter("shared", (2, 2, 1, 1))}
        return ops.Silu()(ops.BatchNorm2d(2)(ops.Conv2d(2, 2, 1, bias=False)(x, weights=tied)))

    g = graph_of(build, IMAGE)
    assert kinds(g.optimise()) == ["Input", "Parameter", "Conv2dBnSilu"]
    assert_equivalent(g, g.optimise(), IMAGE)


def tapped(position):
    def build(x):
        values = [x := layer(x) for layer in block()]
        return values[-1], values[position]

    return build


@pytest.mark.parametrize(
    "build", [block(bias=True), block(track_running_stats=False), tapped(0), tapped(1)]
)
def test_optimise_leaves_other_blocks_alone(build):
    g = graph_of(build, IMAGE)
    assert kinds(g.optimise()) == kinds(g)


def test_a_chain_becomes_one_launch_each_way():
    x = jax.ShapeDtypeStruct((64, 1024), np.float32)
    fused = graph_of(Sequential(*CHAIN), x).fuse_elementwise_chains()
    assert kinds(fused) == ["Input", "Fused"]
    assert fused.nodes[1].op.members == CHAIN
    model = fused.compile()

    def both_passes(x, cotangent):
        y, pullback = jax.vjp(lambda x: model.apply({}, {}, x)[0], x)
        return y, pullback(cotangent)

    program = support.compile_for_gpu(both_passes, x, x)
    assert (len(program.kernels), program.launches) == (2, 2)


def test_a_fused_chain_is_right(implementation):
    x = normal(5, 7).astype(np.float64)
    model = graph_of(Sequential(*CHAIN), normal(5, 7)).fuse_elementwise_chains().compile()

    @jax.jit
    def both_passes(x):
        y, pullback = jax.vjp(lambda x: model.apply({}, {}, x)[0], x)
        return y, pullback(np.ones(y.shape, y.dtype))

    def chain(x):
        sigmoid = 1 / (1 + np.exp(-np.maximum(x, 0)))
        return np.tanh(sigmoid / (1 + np.exp(-sigmoid)))

    slope = (chain(x + 1e-6) - chain(x - 1e-6)) / 2e-6
    assert_close(both_passes(x.astype(np.float32)), (chain(x), slope))


def test_where_a_chain_stops():
    def build(x):
        before_conv = ops.Tanh()(ops.Relu()(x))
        shared = ops.Tanh()(ops.Silu()(ops.Conv2d(2, 2, 1)(before_conv)))
        output = ops.Sigmoid()(ops.Gelu()(shared))
        return output, ops.Relu()(output) + shared

    fused = graph_of(build, IMAGE).fuse_elementwise_chains()
    assert kinds(fused) == ["Input", "Fused", "Conv2d", "Fused", "Fused", "Relu", "Add"]
    assert [len(n.op.members) for n in fused.nodes if n.op.kind == "Fused"] == [2, 2, 2]
    assert kinds(fused.fuse_elementwise_chains()) == kinds(fused)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_passes_keep_the_dropout_masks_and_the_running_statistics():
    def build(x):
        ops.Dropout()(x, name="drop")  # Dead, under the name of a live one.
        y = Sequential(ops.Tanh(), ops.Gelu(), ops.BatchNorm2d(2), ops.Dropout(), *CHAIN)(x)
        return ops.Dropout()(ops.Silu()(y) * x, name="drop")

    g = graph_of(build, IMAGE)
    models = g.compile(), g.optimise().fuse_elementwise_chains().compile()
    assert kinds(models[1].graph).count("Fused") == 2
    weights = random_weights(models[0])
    assert_close(*(model.apply(*weights, IMAGE, training=True, key=KEY) for model in models))


def test_shape_arithmetic_is_not_fused():
    g = graph_of(lambda x: x.reshape(abs(-ops.ShapeOf()(x))), IMAGE)
    assert kinds(g.fuse_elementwise_chains()) == kinds(g)


@pytest.mark.slow
def test_every_fusable_kind_can_be_in_a_kernel():
    members = [ops.Threshold(1, 2)]
    for name in ops.__all__:
        with contextlib.suppress(TypeError, ValueError):  # Those that need settings.
            members += filter(is_fusable_elementwise, [getattr(ops, name)()])
    assert {*CHAIN} < {*members}
    x = jax.ShapeDtypeStruct((128,), np.float32)
    flat = [ops.Ceil(), ops.Floor(), ops.Round(), ops.Sign()]  # These leave no backward pass.
    sloped = [op for op in members if op not in flat]
    model = graph_of(lambda x: ops.Fused(flat)(x) + ops.Fused(sloped)(x), x).compile()
    step = jax.value_and_grad(lambda x: model.apply({}, {}, x)[0].sum())
    names = [kernel.name for kernel in support.compile_for_gpu(step, x).kernels]
    assert sorted(names) == ["fused", "fused", "fused_backward"]


def test_which_ops_are_fusable():
    assert all(map(is_fusable_elementwise, [*CHAIN, ops.Swish(2), ops.Fused(CHAIN)]))
    others = [ops.Add(), ops.Softmax(), ops.Dropout(), ops.Linear(2, 2), ops.Custom(abs)]
    assert not any(map(is_fusable_elementwise, others))
    with pytest.raises(ValueError, match=r"Fused: Add\(\) is not a single-input"):
        ops.Fused([ops.Relu(), ops.Add()])


def test_compiling_drops_dead_nodes_and_keeps_their_place_in_the_checkpoint():
    def build(x, unused):
        ops.Linear(3, 3)(ops.NonZero()(x).astype("float32").T[:, :3], name="dead")
        return -x

    model = graph_of(build, IMAGE, IMAGE).compile()
    assert kinds(model.graph) == ["Input", "Input", "Neg"]
    assert set(model.weights) == {"dead.weight", "dead.bias"}
    assert_close(jax.jit(model.apply)({}, {}, IMAGE, IMAGE)[0], -IMAGE)


@pytest.mark.usefixtures("unoptimised")
def test_silu_times_anything_becomes_a_gate():
    def build(x):
        shared = ops.Silu()(x)
        return ops.Silu()(x) * x[0], (x > 0) * ops.Silu()(x), shared * shared

    g = graph_of(lambda x: build(ops.Linear(3, 3)(x)), IMAGE)
    found = kinds(g.compile().graph)
    assert [found.count(kind) for kind in ("SiluGate", "Silu", "Mul")] == [2, 1, 1]
    assert_equivalent(g, g, IMAGE)


def test_a_gate_keeps_the_recorded_dtype():
    def build(counts, halves):
        return ops.Silu()(counts) * halves, ops.Silu()(counts.graph.constant(2.0)) * halves

    inputs = np.int32([1, 2]), np.float16([3, 4])
    recorded = [node.dtype for node in graph_of(build, *inputs).nodes if node.op == ops.Mul()]
    assert [y.dtype for y in run(build, *inputs)] == recorded == [np.float32] * 2


def heads(hidden, vocabulary):
    def weight(x, *shape):
        return x.graph.parameter(f"w{len(shape)}", shape)

    def gemm(x, **settings):
        return ops.Gemm(**settings)(x, weight(x, vocabulary, hidden), weight(x, vocabulary))

    return {
        "linear": ops.Linear(hidden, vocabulary),
        "tied": lambda x: ops.Linear(hidden, vocabulary, bias=False)(
            x, weights={"weight": weight(x, vocabulary, hidden)}
        ),
        "matmul": lambda x: x @ weight(x, hidden, vocabulary),
        "gemm": lambda x: gemm(x, trans_b=True),
        "scaled gemm": lambda x: gemm(x, trans_b=True, alpha=2),
    }


LOSSES = {
    "options": lambda z, y: ops.CrossEntropy("none", label_smoothing=0.1)(z, y, loss_start=1),
    "mean": ops.CrossEntropy(),
    "onnx": lambda z, y: ops.SoftmaxCrossEntropyLoss(ignore_index=-100)(z, y, np.arange(1.0, 8)),
}


@pytest.mark.parametrize(
    ("head", "loss", "last"),
    [
        ("linear", "options", "LinearCrossEntropy"),
        ("tied", "mean", "LinearCrossEntropy"),
        ("matmul", "mean", "LinearCrossEntropy"),
        ("gemm", "mean", "LinearCrossEntropy"),
        ("gemm", "onnx", "HeadLoss"),
        ("linear", "onnx", "HeadLoss"),
        ("scaled gemm", "mean", "CrossEntropy"),
    ],
)
@pytest.mark.usefixtures("unoptimised")
def test_a_matmul_into_a_cross_entropy_becomes_the_lm_head_loss(head, loss, last):
    inputs = normal(5, 3), np.int32([1, 6, -100, 0, 3])
    g = graph_of(lambda x, labels: LOSSES[loss](heads(3, 7)[head](x), labels), *inputs)
    assert kinds(g.compile().graph)[-1] == last
    assert_equivalent(g, g, *inputs)


@pytest.mark.slow
def test_the_lm_head_loss_does_not_round_float64_weights(x64):
    x, weight, labels = normal(5, 3, dtype=float), normal(7, 3, dtype=float), np.arange(5)
    head = ops.Linear(3, 7, bias=False)
    model = graph_of(lambda x, labels: ops.CrossEntropy()(head(x), labels), x, labels).compile()
    logits = x @ weight.T
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[labels, labels])
    assert_close(model.apply({"linear_0.weight": weight}, {}, x, labels)[0], expected, 1e-13)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_the_lm_head_loss_holds_no_logits():
    tokens, hidden, vocabulary = 16384, 64, 32768
    x = jax.ShapeDtypeStruct((tokens, hidden), np.float32)
    labels = jax.ShapeDtypeStruct((tokens,), np.int32)
    head = ops.Linear(hidden, vocabulary)
    model = graph_of(lambda x, labels: ops.CrossEntropy()(head(x), labels), x, labels).compile()
    params, _ = jax.eval_shape(model.init, jax.random.key(0))
    step = jax.jit(jax.value_and_grad(lambda p, *inputs: model.apply(p, {}, *inputs)[0]))
    memory = step.lower(params, x, labels).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * tokens * vocabulary / 4


def random_graph(seed):
    rng, g = random.Random(seed), Graph()
    values = [ops.Conv2d(2, 2, 1)(g.input("float32", (None, 2, None, 3)))]
    labels = g.input("int32", (None, 2, None))

    def pick():  # Mostly the newest value, so that chains form; sometimes any, so that they fork.
        return values[-1] if rng.random() < 0.8 else rng.choice(values)

    unary = [*CHAIN, ops.Gelu(), ops.Softplus(), ops.Selu()]
    recipes = [
        lambda: rng.choices(unary, k=rng.randint(1, 3)),
        lambda: block(bias=rng.random() < 0.2),
        lambda: [ops.Silu(), lambda x: x * rng.choice(values)],
        lambda: [lambda x: x + rng.choice(values)],
    ]
    for _ in range(6):
        for layer in rng.choice(recipes)():
            values.append(layer(pick()))
    values.append(ops.Linear(3, 3)(pick()))
    g.output(ops.CrossEntropy()(values[-1], labels), values[-2], rng.choice(values))
    return g


@pytest.mark.parametrize("seed", [0, slow(1), slow(2), *map(full, range(3, 16))])
@pytest.mark.usefixtures("unoptimised")
def test_no_pass_changes_a_random_graph(seed):
    g, labels = random_graph(seed), np.arange(16).reshape(2, 2, 4) % 3
    passes = [Graph.optimise, Graph.fuse_elementwise_chains]
    first, second = passes if seed % 2 else passes[::-1]
    assert_equivalent(g, second(first(g)), IMAGE, labels)
