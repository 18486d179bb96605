"""What each part of a pattern matches, and how rules are applied."""

import numpy as np

from graph import Sequential, ops
from graph.passes import patterns
from graph.passes.matcher import Chain, Is, Not, Path, apply_rules, replaces
from tests.graph.helpers import graph_of, kinds

X = np.zeros(2, np.float32)


def matches(pattern, build):
    """The op classes of each match's nodes."""
    found = []
    rule = replaces(pattern)(lambda match: found.append([node.op.kind for node in match.nodes]))
    apply_rules(graph_of(build, X), [rule])
    return found


def test_inputs_match_in_order_unless_the_node_is_commutative():
    def build(x):
        return x * ops.Exp()(x)

    assert matches(Is(ops.Mul, "a", Is(ops.Exp)), build) == [["Exp", "Mul"]]
    assert matches(Is(ops.Mul, Is(ops.Exp), "a"), build) == []
    assert matches(Is(ops.Mul, Is(ops.Exp), "a", commutative=True), build) == [["Exp", "Mul"]]


def test_a_name_that_is_used_twice_is_one_value():
    def build(x):
        return x - ops.Tanh()(x), ops.Exp()(x) - ops.Tanh()(x)

    assert matches(Is(ops.Sub, "x", Is(ops.Tanh, "y")), build) == [["Tanh", "Sub"]] * 2
    assert matches(Is(ops.Sub, "x", Is(ops.Tanh, "x")), build) == [["Tanh", "Sub"]]


def test_an_absent_input_matches_nothing():
    def build(x):
        return ops.Clip()(x), ops.Clip()(x, None, x), ops.Clip()(x, x)

    assert matches(Is(ops.Clip, "x", "low"), build) == [["Clip"]]


def test_alternatives_negation_and_conditions():
    def build(x):
        return -ops.Exp()(x), -ops.Relu()(x), -ops.Swish(2)(x), -ops.Swish(3)(x)

    inner = Is(ops.Exp) | Is(ops.Swish, where=lambda node: node.op.alpha == 2)
    assert matches(Is(ops.Neg, inner), build) == [["Swish", "Neg"], ["Exp", "Neg"]]
    assert matches(Is(ops.Neg, Not(inner | Is(ops.Relu))), build) == [["Neg"]]


def test_a_path_is_the_shortest_within_its_limits():
    def build(x):
        near, far = ops.Tanh()(ops.Exp()(x)), ops.Tanh()(ops.Tanh()(ops.Exp()(x)))
        return -(far + near), abs(near)

    def path(positions=(0, 1), **limits):
        through = {ops.Add: positions, ops.Tanh: (0,)}
        return matches(Is(ops.Neg, Path(Is(ops.Exp), through, **limits)), build)

    short, long = [["Exp", "Tanh", "Add", "Neg"]], [["Exp", "Tanh", "Tanh", "Add", "Neg"]]
    assert path(max_steps=3) == path(max_steps=2) == short
    assert path((0,), max_steps=3) == path(max_steps=3, max_readers=1) == long
    assert path(max_steps=1) == path(max_steps=3, where=lambda node: node.op != ops.Add()) == []


def test_a_path_visits_each_node_once():
    visited = []
    path = Path(Is(ops.Exp), {ops.Add: (0, 1)}, 20, where=lambda node: not visited.append(node))
    assert matches(Is(ops.Neg, path), Sequential(*[lambda x: x + x] * 10, ops.Neg())) == []
    assert len(visited) == 10


def test_an_absorbed_chain_ends_at_a_shared_value_and_is_dropped():
    def build(x):
        shared = ops.Relu()(x)
        return Sequential(ops.Relu(), ops.Relu(), ops.Neg())(shared), shared

    @replaces(Is(ops.Neg, Chain(Is(ops.Relu, absorb=True))))
    def rule(match):
        first, _, root = match.nodes
        rewriter = match.rewriter
        return lambda: rewriter.add(ops.Abs(), root.name, rewriter.value(first.inputs[0]))

    assert kinds(apply_rules(graph_of(build, X), [rule])) == ["Input", "Relu", "Abs"]


def test_rules_are_asked_by_priority_and_one_that_passes_drops_nothing():
    def rule(op, priority=0):
        return replaces(Is(ops.Neg, "x"), priority=priority)(lambda match: match.becomes(op, "x"))

    g = graph_of(lambda x: -ops.Exp()(x), X)
    passing = replaces(Is(ops.Neg, Is(ops.Exp, absorb=True)), priority=2)(lambda match: None)
    rules = [rule(ops.Abs()), rule(ops.Relu(), 1), rule(ops.Tanh(), 1), passing]
    assert kinds(apply_rules(g, rules)) == ["Input", "Exp", "Relu"]


def test_the_compiler_has_each_rule_once():
    names = [rule.replace.__name__ for rule in patterns.RULES]
    assert {"attention", "head_loss", "silu_gate", "straight_through", "relu6"} < set(names)
    assert len(names) == len(set(names))
