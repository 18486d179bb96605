"""`checkpoint` saves memory and changes nothing else."""

import itertools
import pickle
import re

import jax
import numpy as np
import pytest

from graph import Graph, checkpoint, ops
from graph.passes import checkpointing
from graph.passes.blocks import named_blocks
from graph.passes.checkpointing import cheapest_cuts
from tests.graph.helpers import graph_of, normal, random_weights
from tests.graph.passes.models import decoder, equations, kept_bytes, resnet, step
from tests.support.closeness import assert_close


@pytest.mark.slow
@pytest.mark.parametrize(("build", "blocks"), [(resnet, r"layer\d"), (decoder, r"layers\.\d+")])
@pytest.mark.usefixtures("unoptimised")
def test_values_gradients_and_statistics_are_the_same(build, blocks):
    g, inputs = build()
    expected = step(g, inputs)
    for choice in (None, blocks):
        assert_close(step(checkpoint(g, choice), inputs), expected)


def test_the_backward_pass_keeps_little():
    g, inputs = decoder(layers=6)
    whole = kept_bytes(g, inputs)
    assert kept_bytes(pickle.loads(pickle.dumps(checkpoint(g))), inputs) < whole / 3
    assert kept_bytes(checkpoint(g, r"layers\.\d+"), inputs) < whole / 6
    assert not g.policy.recompute


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_shapes_stay_static_and_host_ops_run_between_blocks():
    def build(x):
        shape = ops.ShapeOf()(x)
        for block in range(2):
            with x.graph.name_scope(f"block{block}"):
                flat = ops.Tanh()(ops.Linear(4, 4)(x)).reshape(-1)
                positive = flat[ops.NonZero()(flat > 0)[0]]
                x = flat.reshape(shape) * ops.ReduceSum()(positive)
        return x

    g = graph_of(build, x := normal(3, 4))
    params, state = random_weights(g.compile())

    def gradients(g):
        model = g.compile()
        return jax.value_and_grad(lambda p: model.apply(p, state, x)[0].sum())(params)

    expected = gradients(g)
    for blocks in (None, "block"):
        assert_close(gradients(checkpoint(g, blocks)), expected)


@pytest.mark.parametrize("blocks", [r"layers\.\d+", r"^model\.layers\.\d+$", r"layers\.\d+\."])
def test_a_block_is_the_outermost_scope_that_matches(blocks):
    nodes = decoder(layers=11)[0].nodes
    found = named_blocks(nodes, re.compile(blocks))
    assert [{nodes[i].name.split(".")[2] for i in block} for block in found] == [
        {str(layer)} for layer in range(11)
    ]


@pytest.mark.slow
def test_kernels_run_in_the_interpreter():
    g = graph_of(lambda x: ops.SiluGate()(x, x, name="gate"), x := normal(4, 8))
    model = checkpoint(g, "gate").compile("interpret")
    s = 1 / (1 + np.exp(-x))
    gradient = jax.grad(lambda x: model.apply({}, {}, x)[0].sum())(x)
    assert_close(gradient, 2 * x * s + x * x * s * (1 - s))


def test_cuts_are_where_few_bytes_are_live():
    # Residual blocks: a narrow value, two wide ones, and a sum that reads the first again.
    steps = []
    for start in range(0, 18, 3):
        steps += [[(1, start + 3)], [(8, start + 2)], [(8, start + 3)]]
    assert {cut % 3 for cut in cheapest_cuts(steps)} == {1}
    # A uniform chain of n steps needs about 2√n.
    bounds = [0, *cheapest_cuts([[(1, i + 1)] for i in range(400)]), 400]
    assert len(bounds) + max(b - a for a, b in itertools.pairwise(bounds)) <= 45
    assert cheapest_cuts([]) == []


def test_a_long_graph_is_planned_on_few_candidates_and_nearly_as_well(monkeypatch):
    steps = []
    for start in range(0, 30_000, 3):
        steps += [[(1, start + 3)], [(8, start + 2)], [(8, start + 3)]]
    sizes, plan = [], checkpointing._planned_cuts
    monkeypatch.setattr(checkpointing, "_planned_cuts", lambda x: sizes.append(len(x)) or plan(x))
    cuts = cheapest_cuts(steps)
    assert sizes[0] < 1100
    assert {cut % 3 for cut in cuts} == {1}
    # Each cut keeps 1 byte and each three steps make 17, so the least possible is 2√170000.
    longest = max(b - a for a, b in itertools.pairwise([0, *cuts, len(steps)]))
    assert len(cuts) + 17 * longest / 3 < 1.15 * 2 * 170_000**0.5


def test_bad_arguments():
    g, _ = resnet()
    with pytest.raises(ValueError, match=r"'stage' matches no scope\. The scopes:\n  layer0\n"):
        checkpoint(g, "stage")
    with pytest.raises(ValueError, match="blocks is no regular expression"):
        checkpoint(g, "layer(")
    with pytest.raises(TypeError, match="before it is compiled"):
        checkpoint(g.compile())


def looping(kind):
    """Six steps of a wide MLP on a narrow value, as a `Scan` over weights or as a `Loop`."""
    g = Graph()
    x, down = g.input("float32", (5, 4)), g.parameter("down", (64, 4))
    body = g.subgraph()
    _, *going = (body.input(*x) for x in [("int64", ()), ("bool", ())]) if kind == "Loop" else [0]
    h = body.input("float32", (5, 4))
    up = body.input("float32", (4, 64)) if kind == "Scan" else g.parameter("up", (4, 64))
    with body.name_scope("mlp"):
        body.output(*going, h + ops.Dropout(0.2)(ops.Tanh()(h @ up)) @ down)
    if kind == "Scan":
        x = ops.Scan(body, num_scan_inputs=1)(x, g.parameter("up", (6, 4, 64)), name="layers")
    else:
        x = ops.Loop(body)(np.int64(6), None, x, name="layers")
    g.output(ops.Tanh()(x, name="last"))
    return g, (normal(5, 4),)


@pytest.mark.parametrize("kind", ["Scan", "Loop"])
def test_the_steps_of_a_loop_are_recomputed_once(kind):
    g, inputs = looping(kind)
    one_step = 5 * 64 * 4
    assert kept_bytes(g, inputs) == kept_bytes(checkpoint(g, "last"), inputs) > 6 * one_step
    for blocks in None, "layers", "mlp":
        found = equations(checkpoint(g, blocks), inputs)
        assert kept_bytes(checkpoint(g, blocks), inputs) < one_step
        stacked = [x.aval.shape for e in found if e.primitive.name == "scan" for x in e.outvars]
        assert (6, 5, 4) in stacked and (6, 5, 64) not in stacked
        # Two forwards, the first of them again, and four backwards.
        assert sum(e.primitive.name == "dot_general" for e in found) == 7


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Scan", "Loop"])
@pytest.mark.usefixtures("unoptimised")
def test_a_recomputed_loop_gives_the_same(kind):
    g, inputs = looping(kind)
    assert_close(step(checkpoint(g), inputs), step(g, inputs))
