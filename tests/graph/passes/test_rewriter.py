"""The rewriter derives types again, enters subgraphs, and keeps names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graph import Graph, Sequential, ops
from graph.passes import rewrite
from tests.graph.helpers import graph_of, kinds, normal
from tests.support.closeness import assert_close

pytestmark = pytest.mark.usefixtures("unoptimised")

X = normal(2, 3)


def halve_casts(rewriter, node):
    if type(node.op) is not ops.Cast:
        return None
    return lambda: rewriter.add(ops.Cast("bfloat16"), node.name, rewriter.value(node.inputs[0]))


def test_a_changed_cast_changes_the_types_after_it():
    g = graph_of(lambda x: ops.Linear(3, 4)(x.astype("float32")) * 2, X)
    changed = rewrite(g, halve_casts)
    model = changed.compile()
    y, _ = model.apply(*model.init(jax.random.key(0)), X)
    assert changed.nodes[-1].dtype == y.dtype == jnp.bfloat16
    assert (g.nodes[-1].dtype, changed.nodes[-1].shape) == (np.float32, (2, 4))
    assert [node.name for node in changed.nodes] == [node.name for node in g.nodes]


def choose(condition, then, otherwise):
    """An `If` whose branches are functions of their subgraph."""
    branches = condition.graph.subgraph(), condition.graph.subgraph()
    for body, build in zip(branches, (then, otherwise), strict=True):
        body.output(build(body))
    return ops.If(*branches)(condition)


def test_a_pass_enters_subgraphs_and_derives_their_holders_types_again():
    def build(x, c):
        def cast(body):
            return body.capture(x).astype("float32")

        return choose(c, lambda body: choose(body.capture(c), cast, cast), cast)

    g = graph_of(build, X, np.True_)
    changed = rewrite(g, halve_casts)
    assert (g.nodes[-1].dtype, changed.nodes[-1].dtype) == (np.float32, jnp.bfloat16)
    assert all(body.parent is changed for body in changed.nodes[-1].subgraphs)
    assert_close(changed.compile().apply({}, {}, X, True)[0], X.astype(jnp.bfloat16), 0)


def test_the_passes_fuse_inside_subgraphs():
    def build(x, y, c):
        def gated(body):
            ops.Relu()(body.capture(y))  # Dead.
            return ops.Silu()(body.capture(x)) * y

        return choose(c, gated, lambda body: Sequential(ops.Relu(), ops.Tanh())(body.capture(y)))

    y = normal(2, 3, seed=1)
    model = graph_of(build, X, y, np.True_).fuse_elementwise_chains().compile()
    found = [kinds(body) for body in model.graph.nodes[-1].subgraphs]
    assert found == [["Input", "Input", "SiluGate"], ["Input", "Fused"]]
    for c, expected in {True: X / (1 + np.exp(-X)) * y, False: np.tanh(y.clip(0))}.items():
        assert_close(jax.jit(model.apply)({}, {}, X, y, c)[0], expected)


def test_shape_arithmetic_in_a_subgraph_stays_static():
    def build(x):
        def shape(body):
            return abs(-ops.ShapeOf()(body.capture(x)))[::-1]

        return x.reshape(choose(x.graph.constant(True), shape, shape))

    model = graph_of(build, X).fuse_elementwise_chains().compile()
    assert_close(jax.jit(model.apply)({}, {}, X)[0], X.reshape(3, 2), 0)


def test_recording_goes_on_after_a_pass_with_new_names_and_checks():
    g = Graph()
    g.output(ops.Linear(3, 3)(g.input("float32", ("n", 3))))
    copy = g.optimise()
    y = copy.add_node(ops.Linear(3, 2), copy.outputs)
    assert (y.node.name, y.shape, len(g.nodes)) == ("linear_1", ("n", 2), 2)
    with pytest.raises(ValueError, match="needs a last axis of size 5"):
        ops.Linear(5, 2)(y)
    with pytest.raises(ValueError, match="two nodes with weights have this name"):
        ops.Linear(2, 2)(y, name="linear_0")
