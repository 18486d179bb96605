"""`skip_padding` changes nothing that is kept, and skips all that it safely can."""

import dataclasses
import itertools
import pickle

import jax
import numpy as np
import pytest
from jax import P

import graph
from examples.lm import llama
from graph import Graph, checkpoint, cut, lora, mixed_precision, ops, skip_padding
from tests.graph.helpers import normal
from tests.graph.passes.padding.helpers import (
    KEY,
    LEFT,
    RIGHT,
    compare,
    kept_results,
    watching,
    weights_of,
)
from tests.support import hlo
from tests.support.closeness import assert_close
from tests.support.tiers import full, slow

pytestmark = pytest.mark.usefixtures("unoptimised")

X = normal(4, 7, 8)
LABELS = np.arange(28, dtype=np.int32).reshape(4, 7) % 5
CONFIG = llama.Config(11, 8, 12, 2, 2, 1, 4)
DECODER_INPUTS = LABELS, np.where(RIGHT, LABELS[::-1], -100), np.float32(13)


def linear(x, features=8):
    return ops.Linear(x.shape[-1], features)(x)


def mlp(x):
    normed = ops.LayerNorm(8)(x)
    return x + linear(ops.Silu()(linear(normed, 12)) * linear(normed, 12))


def attention(x, mask=None, **options):
    visible = None if mask is None else mask[:, None, None]
    return linear(ops.MultiHeadAttention(2, 2, **options)(linear(x), linear(x), linear(x), visible))


def spelled_out(x, mask, dropout=0.0):
    q, k, v = (ops.Transpose((0, 2, 1, 3))(linear(x).reshape(0, 0, 2, 4)) for _ in range(3))
    scores = (
        q @ ops.Transpose((0, 1, 3, 2))(k) / 2 + (1 - mask[:, None, None].astype("float32")) * -1e4
    )
    mixed = ops.Dropout(dropout)(ops.Softmax(-1)(scores)) @ v
    return linear(ops.Transpose((0, 2, 1, 3))(mixed).reshape(0, 0, 8))


def convolved(x):
    swap = ops.Transpose((0, 2, 1))
    return swap(ops.Conv1d(8, 8, 3, padding=1)(swap(x)))


def masked_mean(x, mask):
    weights = mask[..., None].astype("float32")
    total = ops.ReduceSum(keepdims=False)
    return total(x * weights, [1]) / (total(weights, [1]) + 1e-3)


def unit_length(x):
    return x / ops.Sqrt()(ops.ReduceSum()(x * x, [-1]))


def recorded(build, length="length"):
    g = Graph()
    x = g.input("float32", ("batch", length, 8), name="x")
    mask = g.input("bool", ("batch", length), name="mask")
    labels = g.input("int32", ("batch", length), name="labels")
    results = build(x, mask, labels)
    g.output(*(results if isinstance(results, tuple) else [results]))
    return g


def decoder(config=CONFIG):
    g = llama.loss_graph(config)
    return g, lambda g: skip_padding(g, g.tensor("labels") != -100)


def at(*positions):
    return np.isin(np.arange(7), positions)


def head_loss(x, labels, **options):
    return ops.CrossEntropy()(linear(mlp(x), 5), labels, **options)


SHIFTED = np.where(LEFT, LABELS, -100)
# The graph, the mask, how many stretches run, and the rows that they compute if not the mask's.
CASES = {
    "layers": (lambda x, m, y: mlp(mlp(x)), RIGHT, 1, None),
    "attention": (lambda x, m, y: mlp(x + attention(mlp(x), m)), LEFT, 2, None),
    "causal": (lambda x, m, y: mlp(attention(x, is_causal=True)), RIGHT, 2, None),
    "causal, and padding first": (
        lambda x, m, y: attention(x, is_causal=True),
        LEFT,
        2,
        LEFT.any(1, keepdims=True) | LEFT,
    ),
    "a window": (
        lambda x, m, y: attention(x, is_causal=True, left_window_size=1),
        at(3) | RIGHT & False,
        2,
        at(0, 1, 2, 3) | RIGHT & False,
    ),
    "attention that sees the padding": (
        lambda x, m, y: attention(x),
        RIGHT,
        2,
        RIGHT.any(1, keepdims=True) | RIGHT,
    ),
    "spelled-out attention": (lambda x, m, y: spelled_out(x, m), LEFT, 2, None),
    "dropout": (
        lambda x, m, y: mlp(x + ops.Dropout(0.3)(spelled_out(x, m, 0.2))),
        RIGHT,
        2,
        None,
    ),
    "after a convolution": (lambda x, m, y: mlp(convolved(mlp(x))), RIGHT, 1, None),
    "before a masked convolution": (
        lambda x, m, y: convolved(ops.Where()(m[..., None], mlp(x), 0.0)),
        RIGHT,
        1,
        None,
    ),
    "a masked mean": (lambda x, m, y: linear(masked_mean(mlp(x), m)), RIGHT, 1, None),
    "the first position": (lambda x, m, y: linear(mlp(x)[:, 0]), LEFT, 1, LEFT | at(0)),
    "a norm with no epsilon": (lambda x, m, y: unit_length(linear(x)) * linear(x), RIGHT, 1, None),
    "a norm with no epsilon, last": (
        lambda x, m, y: masked_mean(unit_length(linear(x)), m),
        RIGHT,
        1,
        None,
    ),
    "a masked loss": (lambda x, m, y: head_loss(x, y, mask=m), RIGHT, 1, None),
    "a loss with a window": (
        lambda x, m, y: head_loss(x, y, loss_start=np.int32([2]), loss_end=np.int32([4])),
        RIGHT,
        1,
        RIGHT | at(2, 3),
    ),
    "labels on the padding": (lambda x, m, y: head_loss(x, y), RIGHT, 1, RIGHT | True),
    "a shifted loss": (
        lambda x, m, y: ops.CrossEntropy()(linear(mlp(x), 5)[:, :-1], y[:, 1:], mask=m[:, 1:]),
        LEFT,
        1,
        LEFT | np.roll(LEFT, -1, 1) & ~at(6),
    ),
    "each row's log-probability": (
        lambda x, m, y: ops.LogProbs()(linear(mlp(x), 5), y),
        RIGHT,
        1,
        None,
    ),
    "positions first": (
        lambda x, m, y: ops.Transpose((1, 0, 2))(mlp(ops.Transpose((1, 0, 2))(x))),
        RIGHT,
        1,
        None,
    ),
    "flattened rows": (
        lambda x, m, y: ops.Reshape()(mlp(linear(x).reshape(-1, 8)), ops.ShapeOf()(x)),
        RIGHT,
        1,
        None,
    ),
    "a term for each position": (
        lambda x, m, y: linear(linear(x) + ops.CumSum()(x * 0 + 1, 1)[:1]),
        RIGHT,
        2,
        None,
    ),
    "batch statistics": (
        lambda x, m, y: mlp(
            ops.Transpose((0, 2, 1))(ops.BatchNorm1d(8)(ops.Transpose((0, 2, 1))(mlp(x))))
        ),
        RIGHT,
        1,
        None,
    ),
}
QUICK = "attention", "a masked mean", "after a convolution"


@pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in CASES])
def test_kept_positions_keep_their_values_and_gradients(name):
    build, mask, stretches, computed = CASES[name]
    g = recorded(build)
    masks = compare(g, skip_padding(g, "mask"), (X, mask, LABELS), mask, training=True)
    assert len(masks) == stretches
    assert all((x == (mask if computed is None else computed)).all() for x in masks)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x, m, y: convolved(mlp(x)), r"reach kept ones through conv1d_0 \(Conv1d\)"),
        (lambda x, m, y: ops.ReduceMean()(mlp(x) * 2, [1]), r"through reducemean_0"),
        (lambda x, m, y: ops.Softmax(1)(linear(x)), r"through softmax_0"),
        (lambda x, m, y: ops.Relu()(x), "no matmul works on a tensor whose leading axes"),
    ],
)
def test_finding_nothing_is_an_error_that_says_why(build, reason):
    with pytest.raises(ValueError, match=f"found nothing to skip, because .*{reason}"):
        skip_padding(recorded(build), "mask")


def test_a_graph_of_unknown_shapes_says_so_when_it_runs():
    g = Graph()
    x, _ = g.input("float32", None), g.input("bool", None, name="mask")
    g.output(ops.Softmax(1)(x @ g.parameter("w", (8, 8))))
    model = skip_padding(g, "mask").compile()
    with pytest.raises(ValueError, match="found nothing to skip"):
        model.apply(*model.init(KEY), X, RIGHT)


def test_bad_arguments():
    g = recorded(lambda x, m, y: linear(x))
    with pytest.raises(ValueError, match=r"no value called 'masks'\. The closest are 'mask'"):
        skip_padding(g, "masks")
    for mask in RIGHT, recorded(lambda x, m, y: x).tensor("mask"):
        with pytest.raises(TypeError, match="a name or a tensor of this graph"):
            skip_padding(g, mask)
    with pytest.raises(TypeError, match="A pass takes a graph"):
        skip_padding(g.compile(), "mask")


@pytest.mark.slow
def test_the_mask_is_not_applied_to_another_sequence_of_the_same_shape():
    g = Graph()
    source, target = (g.input("float32", (4, 7, 8)) for _ in range(2))
    mask = g.input("bool", (4, 7), name="mask")
    memory = mlp(attention(source, mask))
    query = linear(attention(target, is_causal=True))
    mixed = ops.MultiHeadAttention(2, 2)(query, linear(memory), linear(memory), mask[:, None, None])
    g.output(mlp(mixed))
    masks = compare(g, skip_padding(g, "mask"), (X, X[::-1], RIGHT), RIGHT | True)
    assert masks and all((x == RIGHT).all() for x in masks)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 7), (4, 1), (1, 1), (4, 4), (2, 8)])
def test_sizes_that_are_one_or_equal(shape):
    g = recorded(lambda x, m, y: mlp(x + spelled_out(x, m)))
    mask = (np.arange(np.prod(shape)) % 3 != 1).reshape(shape)
    masks = compare(g, skip_padding(g, "mask"), (normal(*shape, 8), mask, mask * 1), mask)
    assert len(masks) == (0 if shape == (1, 1) else 2)


PASSES = {
    "checkpoint": checkpoint,
    "blocks": lambda g: checkpoint(g, r"layers\.\d+"),
    "lora": lambda g: lora(g, "_proj", rank=2),
    "half": lambda g: mixed_precision(g, "bfloat16"),
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
}


@pytest.mark.parametrize(
    "names",
    [
        slow(""),
        slow("lora blocks skip"),
        slow("skip checkpoint half pickle lora"),
        *map(full, map(" ".join, itertools.permutations(["skip", "lora", "blocks", "half"], 4))),
    ],
)
def test_it_composes_with_the_other_passes_in_any_order(names):
    plain, skip = decoder(dataclasses.replace(CONFIG, qk_norm=True, biased=("q_proj",)))
    skipping = plain
    for name in (names or "skip").split():
        plain, skipping = (
            (plain, skip(skipping)) if name == "skip" else map(PASSES[name], (plain, skipping))
        )
    tolerance = 3e-2 if "half" in names else 2e-4
    masks = compare(plain, skipping, DECODER_INPUTS, RIGHT, tolerance=tolerance)
    assert len(masks) >= 4 and all((x == RIGHT).all() for x in masks)


@pytest.mark.slow
def test_prompts_without_labels_are_still_computed():
    g, skip = decoder()
    tokens, labels, count = DECODER_INPUTS
    masks = compare(g, skip(g), (tokens, np.where(at(0), -100, labels), count), RIGHT)
    assert all((x == RIGHT).all() for x in masks)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [None, r"layers\.\d+"])
def test_no_matmul_is_computed_more_than_twice_under_checkpoint(blocks):
    g, skip = decoder(dataclasses.replace(CONFIG, num_hidden_layers=4, qk_norm=True))

    def matmuls(g):
        model = g.compile()
        step = jax.jit(
            jax.value_and_grad(lambda params: model.apply(params, {}, *DECODER_INPUTS)[0])
        )
        nodes = hlo.parse(step.lower(weights_of(model)[0]).compile().as_text()).values()
        return sum(
            x.op == "dot" and "_proj" in x.attributes for some in nodes for x in some.values()
        )

    # Seven maps a layer, each forward once and backward twice. The last needn't run again.
    assert 4 * 21 < matmuls(checkpoint(skip(g), blocks)) <= 4 * (21 + 6)


@pytest.mark.slow
def test_a_part_keeps_the_mask_if_it_has_its_inputs():
    g = skip_padding(recorded(lambda x, m, y: mlp(attention(x, m))), "mask")
    assert cut(g, "linear_3").padding_mask is not None
    assert cut(g, "linear_0").padding_mask is None and cut(g, "linear_0").input_names == ["x"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["explicit", "automatic", "shard_map"])
def test_on_a_mesh_where_one_device_keeps_nothing(kind):
    g, skip = decoder()
    weights, skipping = weights_of(g.compile()), checkpoint(skip(g), r"layers\.\d+").compile()

    def loss(params, tokens, labels):
        share, _ = skipping.apply(params, {}, tokens, labels, np.float32(13))
        return jax.lax.psum(share, "data") if kind == "shard_map" else share

    if kind == "shard_map":
        loss = jax.shard_map(loss, in_specs=(P(), P("data"), P("data")), out_specs=P())
    want = jax.grad(lambda params: g.compile().apply(params, {}, *DECODER_INPUTS)[0])(weights[0])
    axis_type = (
        jax.sharding.AxisType.Auto if kind == "automatic" else jax.sharding.AxisType.Explicit
    )
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        placed = jax.device_put((weights[0], *DECODER_INPUTS[:2]), (P(), P("data"), P("data")))
        assert_close(jax.jit(jax.grad(loss))(*placed), want, 2e-4)


@pytest.mark.slow
def test_it_is_exported_and_runs_eagerly_and_at_symbolic_sizes(tmp_path):
    plain = recorded(lambda x, m, y: mlp(x))
    g = skip_padding(plain, "mask")
    weights, inputs = weights_of(g.compile()), (X, RIGHT, LABELS)
    want = plain.compile().apply(*weights, *inputs)[0][RIGHT]
    graph.export_onnx(g, *weights, tmp_path / "model.onnx")
    loaded = graph.load_onnx(tmp_path / "model.onnx").compile()
    assert_close(loaded.apply(*loaded.init(), *inputs)[0][RIGHT], want)
    with jax.disable_jit(), watching() as masks:
        assert_close(g.compile().apply(*weights, *inputs)[0][RIGHT], want)
    assert len(masks) == 1
    types = jax.export.symbolic_args_specs(inputs, "b, t, ...")
    exported = jax.export.export(jax.jit(lambda *xs: g.compile().apply(*weights, *xs)[0]))(*types)
    assert_close(exported.call(*inputs)[RIGHT], want)
    assert_close(
        *(kept_results(x.compile("reference"), weights, inputs, RIGHT) for x in (g, plain)), 1e-4
    )


def test_an_adapted_head_reads_only_the_rows_that_its_loss_counts():
    g = Graph()
    x, labels = g.input("float32", (4, 7, 6)), g.input("int32", (4, 7))
    logits = ops.Linear(6, 9)(ops.Linear(6, 6)(x, name="body"), name="head")
    g.output(ops.CrossEntropy()(logits, labels))
    skipping, rng = skip_padding(g, labels != -100), np.random.default_rng(0)
    inputs = rng.normal(size=(4, 7, 6)).astype("f"), np.where(RIGHT, 3, -100).astype("i")
    [mask] = compare(*(lora(x, "head", rank=2) for x in (g, skipping)), inputs, RIGHT)
    assert (mask == RIGHT).all()
