"""Recording: nodes, names, order and display."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest

from graph import Edge, Graph, Sequential, ops
from graph.ir.ordering import sort_topologically
from tests.graph.helpers import kinds


def test_nodes_are_listed_in_the_order_of_recording():
    g = Graph()
    x = g.input("float32", ("batch", 4), name="x")
    first, second = ops.Split(axis=1, num_outputs=2)(ops.Linear(4, 6)(x))
    g.add_node(ops.Add(), [second, Edge(2, 0)])
    first * g.parameter("gain", (3,)) + np.ones(3, np.float32)
    assert kinds(g) == ["Input", "Linear", "Split", "Add", "Parameter", "Mul", "Constant", "Add"]
    add = g.nodes[3]
    assert (add.name, add.inputs) == ("add_0", ((2, 1), (2, 0)))
    assert (add.shape, add.dtype) == (("batch", 3), np.float32)
    assert g.topological_sort() == list(range(8))


def test_names_follow_scopes_and_kinds():
    g = Graph()
    x, linear = g.input("float32", (2, 2)), ops.Linear(2, 2, bias=False)
    linear(x)
    with g.name_scope("a"):
        linear(x, name="fc")
        linear(linear(x))
        with g.name_scope("b"):
            g.parameter("free", ())
        Sequential(ops.Relu(), linear, Sequential(linear), lambda x: linear(x, name="inner"))(x)
    with g.name_scope("a"):
        linear(x)
    Sequential({"head": linear})(x, name="top")
    assert [name.removesuffix(".weight") for name in g.weights()] == [
        *("linear_0", "a.fc", "a.linear_0", "a.linear_1", "a.b.free"),
        *("a.1", "a.2.0", "a.3.inner", "a.linear_2", "top.head"),
    ]


def test_a_name_that_is_taken_is_an_error():
    g = Graph()
    x = g.input("float32", (2, 2), name="x")
    Sequential(ops.Relu(), ops.Linear(2, 2))(x)
    with pytest.raises(ValueError, match=r"Sequential: the name '0' is taken.*scope"):
        Sequential(ops.Linear(2, 2))(x)
    with pytest.raises(ValueError, match="1: two nodes with weights have this name"):
        ops.Linear(2, 2)(x, name="1")
    with pytest.raises(ValueError, match=r"1\.bias: two nodes with weights"):
        g.parameter("1.bias", (2,))
    with pytest.raises(ValueError, match="x: two inputs have this name"):
        g.input("float32", (), name="x")


def test_tied_weights_are_checked():
    g = Graph()
    x, table = g.input("float32", (2, 4)), g.parameter("table", (3, 4))
    ops.Linear(4, 3)(x, name="head", weights={"weight": table})
    assert list(g.weights()) == ["table", "head.bias"]
    with pytest.raises(ValueError, match=r"fc: .*weight has shape \(3, 4\), but must be \(5, 4\)"):
        ops.Linear(4, 5)(x, name="fc", weights={"weight": table})
    with pytest.raises(ValueError, match=r"fc: .* has no weight 'kernel'"):
        ops.Linear(4, 3)(x, name="fc", weights={"kernel": table})


def test_a_node_that_fails_leaves_nothing_behind():
    g = Graph()
    x = g.input("float32", (2, 4))
    with pytest.raises(ValueError, match="linear_0"):
        ops.Linear(3, 3)(x)
    with pytest.raises(ValueError, match="add_0"):
        x + np.ones(3)
    assert ops.Linear(4, 3)(x).node.name == "linear_0"
    assert kinds(g) == ["Input", "Linear"]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda g, x: x + Graph().input("float32", (2,)), "belongs to another graph"),
        (lambda g, x: g.output(np.ones(2)), "output: expected symbolic tensors"),
        (lambda g, x: g.add_node(ops.Relu, [x]), "expected an op"),
        (lambda g, x: g.add_node(ops.Relu(), [Edge(7)]), "no such result"),
        (lambda g, x: ops.Add()(x, None), r"add_0: Add\(\) on float32 \(2,\), None"),
        (lambda g, x: ops.Add()(x, [x, x]), "symbolic tensor, array or number"),
        (lambda g, x: g.input("float32", (-1,)), "negative size"),
        (lambda g, x: g.parameter("p", (None,)), "'p': shape must hold known sizes"),
        (lambda g, x: g.parameter("p", (2,), init=np.ones(3)), r"'p': init has shape \(3,\)"),
        (lambda g, x: Sequential(ops.Relu), "layer 0 must be an op"),
        (lambda g, x: bool(x), "has no value while it is recorded"),
        (lambda g, x: g.compile(), "no outputs"),
    ],
)
def test_wrong_uses_are_explained(use, message):
    g = Graph()
    with pytest.raises((ValueError, TypeError), match=message):
        use(g, g.input("float32", (2,)))


def test_sorting_puts_producers_first():
    assert sort_topologically([[2], [], [3, 1], []], "abcd") == [1, 3, 2, 0]


def test_a_cycle_is_named_without_what_hangs_on_it():
    g = Graph()
    Sequential({name: ops.Relu() for name in "abcd"})(g.input("float32", ()))
    g.nodes[1] = dataclasses.replace(g.nodes[1], inputs=(Edge(3),))
    with pytest.raises(ValueError, match=r"cycle: a -> b -> c -> a\.$"):
        g.topological_sort()


@pytest.mark.parametrize("lazy", [False, True])
def test_nothing_recurses_on_depth(lazy):
    g, depth = Graph(lazy=lazy), 2 * sys.getrecursionlimit()
    x = g.input("float32", (None,))
    for _ in range(depth):
        x = g.add_node(ops.Tanh(), [x], num_outputs=1)
    g.output(x)
    assert x.shape == (None,)
    assert len(g.optimise().compile().graph.nodes) == depth + 1
    assert len(g.fuse_elementwise_chains().nodes[1].op.members) == depth


def _small_network():
    g = Graph()
    x = g.input("float32", ("batch", 400), name='the "x"')
    g.output(ops.BatchNorm1d(3)(ops.Linear(400, 3)(x, name="fc"), name="bn"), names=["y"])
    return g


def test_summary():
    assert _small_network().summary().splitlines() == [
        "name     op           inputs   result                  parameters",
        "-----------------------------------------------------------------",
        "the \"x\"  Input                 float32 ('batch', 400)",
        "fc       Linear       the \"x\"  float32 ('batch', 3)         1,203",
        "bn       BatchNorm1d  fc       float32 ('batch', 3)             6",
        "-----------------------------------------------------------------",
        "3 nodes, 1,209 parameters, 6 in state",
    ]


def test_summary_by_module_folds_layers_that_look_alike():
    g = Graph()
    x = g.input("float32", (2, 4))
    for i, width in enumerate([8, 8, 8, 5]):
        with g.name_scope(f"blocks.{i}"):
            x = ops.Linear(width, 4)(ops.Relu()(ops.Linear(4, width)(x, name="up")), name="<down>")
    g.output(ops.Linear(4, 3)(x, name="head"))
    assert [line.split() for line in g.summary(3).splitlines()[2:-2]] == [
        ["(all)", "float32", "(2,", "3)", "292"],
        ["blocks", "float32", "(2,", "4)", "277"],
        ["0–2", "(each)", "float32", "(2,", "4)", "76"],
        ["up", "Linear", "float32", "(2,", "8)", "40"],
        ["<down>", "Linear", "float32", "(2,", "4)", "36"],
        ["3", "float32", "(2,", "4)", "49"],
        ["up", "Linear", "float32", "(2,", "5)", "25"],
        ["<down>", "Linear", "float32", "(2,", "4)", "24"],
        ["head", "Linear", "float32", "(2,", "3)", "15"],
    ]
    assert [line.split()[0] for line in g.summary(1).splitlines()[3:-2]] == ["blocks", "head"]
    assert repr(g.summary(3)) == g.summary(3)
    assert "&lt;down&gt;" in g.summary(3)._repr_html_()
    with pytest.raises(ValueError, match="a depth of 1 or more"):
        g.summary(0)


def test_dot_has_every_edge_and_escapes_names():
    lines = [line.strip() for line in _small_network().to_dot().splitlines()]
    assert [line for line in lines if "->" in line] == ["n0 -> n1;", "n1 -> n2;", "n2 -> output0;"]
    assert lines[0] == "digraph {"
    assert lines[2].startswith(r'n0 [label="the \"x\"\nInput\n')


WITHOUT_EXTRAS = """
import sys
sys.modules.update(flax=None, onnx=None, onnx_ir=None, torch=None)
from graph import *
import graph
for name in "nnx", "load_onnx":
    try:
        getattr(graph, name)
    except ImportError as error:
        print(error)
"""


@pytest.mark.slow
def test_importing_needs_no_extra_and_using_one_says_what_to_install():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        'graph.nnx needs Flax: pip install "pallas-ops[flax]"',
        'ONNX support needs an extra: pip install "pallas-ops[onnx]"',
    ], result.stderr


def test_custom_and_fused_nodes_show_what_they_hold():
    g = Graph()
    layers = Sequential(ops.Custom(abs, name="magnitude"), ops.Fused([ops.Relu(), ops.Tanh()]))
    g.output(layers(g.input("float32", (2,))))
    for text in g.summary(), g.to_dot():
        assert "Custom(magnitude)" in text and "Fused(Relu, Tanh)" in text
    assert layers[-1] is layers["1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3,), "shape must hold known sizes, got 3"),
        (((3,), "real"), "data type 'real' not understood"),
        (((3,), "float32", "zeros"), "init must be a number, an array or a function"),
    ],
)
def test_a_bad_parameter_is_named(arguments, message):
    with pytest.raises(ValueError, match=f"Parameter 'w': {message}"):
        Graph().parameter("w", *arguments)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_recording_goes_on_in_a_copy_of_a_graph_with_subgraphs(duplicate):
    g = Graph()
    x, branch = g.input("float32", (None,)), g.subgraph()
    branch.output(-branch.capture(x))
    g.output(ops.If(branch, branch)(g.input("bool", ())))
    assert b"itertools" not in pickle.dumps(g)  # Python 3.14 can't pickle or copy its iterators.
    twin = duplicate(g)
    assert twin.summary() == g.summary()
    new = twin.input("float32", (None,)).edge
    assert twin.result_types(new.node)[0].shape != twin.result_types(0)[0].shape


def test_a_graph_survives_pickling():
    g = Graph()
    x = g.input("float32", ("batch", 2))
    g.output(
        ops.CrossEntropy()(ops.Linear(2, 3)(x * g.parameter("gain", (2,))), x[:, 0].astype(int))
    )
    for original in g, g.compile().graph:
        twin = pickle.loads(pickle.dumps(original))
        assert twin.summary() == original.summary()
        assert twin.compile().weights.keys() == g.weights().keys()
