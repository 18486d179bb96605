"""A pickle or a deep copy holds what was recorded, under public names."""

import copy
import dataclasses
import importlib
import pickle
import typing

import jax
import numpy as np
import pytest
from flax import nnx

import graph
import pallas_ops
from graph import Graph, Op, Sequential, ops
from graph.passes.modes import merge_modes
from tests.release import models
from tests.support.closeness import assert_close
from tests.support.pickles import PUBLIC, private_names
from tests.support.tiers import slow

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)


def repickled(value):
    return pickle.loads(pickle.dumps(value))


def two_modes():
    """As `from_torch` records a module that has a buffer, and other nodes in training."""
    graphs = Graph(origin="onnx"), Graph(origin="onnx")
    for g, activation in zip(graphs, (ops.Tanh(), ops.Sin()), strict=True):
        x, mean = g.input("float32", (2,), name="x"), g.parameter("mean", (2,), trainable=False)
        g.output(g.add_node(ops.Assign(), [activation(x), mean, x], name="y", num_outputs=1))
    return merge_modes(*graphs), [models.normal(2)]


def custom():
    g = Graph()
    g.output(ops.Custom(pallas_ops.gelu)(g.input("float32", (2,))))
    return g, [models.normal(2)]


BUILDS = [*models.FIRST, *models.SECOND, two_modes, custom]
each_copy = pytest.mark.parametrize("duplicate", [copy.deepcopy, repickled])


@pytest.mark.parametrize("build", BUILDS)
def test_a_pickle_names_only_public_paths(build):
    g, _ = build()
    g.summary()  # Fills the caches.
    assert not private_names([g, g.compile(), g.nodes[-1], graph.Tensor(g, g.outputs[0])])


@pytest.mark.parametrize("build", [x if x in (two_modes, custom) else slow(x) for x in BUILDS])
def test_a_model_that_has_run_pickles_as_a_fresh_one_and_gives_the_same(build):
    g, inputs = build()
    model = g.compile()
    size = len(pickle.dumps(model))
    params, state = model.init(KEY)
    run = {"params": params, "state": state, "inputs": inputs}
    run["training"] = build is not models.fused  # That one is for inference.
    expected = models.results(model, run)
    assert len(pickle.dumps(model)) == size
    assert_close(models.results(repickled(model), run), expected, 1e-7)


def test_the_keys_of_the_records():
    """To change one, count up the version and convert the old record in `migrate`."""
    g, _ = models.adapted()
    record = g.__getstate__()
    assert record["__version__"] == 1
    assert set(record) == {
        *("__version__", "nodes", "outputs", "output_names", "captures", "parent", "lazy"),
        *("origin", "modules", "value_names", "metadata", "policy", "taken_names", "name_counts"),
    }
    assert set(record["policy"]) == {
        *("recompute", "blocks", "compute_dtype", "frozen", "dropped", "caveats"),
        *("training_caveats", "scanned"),
    }
    assert set(g.compile().__getstate__()) == {
        *("__version__", "graph", "implementation", "input_names", "output_names")
    }
    assert [field.name for field in dataclasses.fields(graph.Node)] == [
        *("op", "name", "inputs", "num_arguments", "num_outputs", "weight_names", "tied"),
        *("graph", "index"),
    ]


@pytest.mark.parametrize(("version", "advice"), [(0, "graph.migrate.load"), (2, "later release")])
def test_another_version_is_refused(version, advice):
    g, _ = custom()
    for value in g, g.compile(), ops.MultiHeadAttention():
        with pytest.raises(pickle.UnpicklingError, match=advice):
            value.__setstate__(value.__getstate__() | {"__version__": version})


@each_copy
def test_a_model_is_of_the_graph_as_it_was_compiled(duplicate):
    g, inputs = models.subgraphs()
    model = g.compile("reference")
    model.note, (y, _) = "kept", g.pop_outputs()
    g.output(ops.Linear(3, 1)(ops.Custom(lambda y: y)(y)))
    twin = duplicate(model)
    assert (twin.note, twin.implementation) == ("kept", "reference")
    assert (twin.output_names, list(twin.weights)) == (("y", "trace"), list(model.weights))
    assert_close(twin.apply(*twin.init(), *inputs), model.apply(*model.init(), *inputs))


@each_copy
def test_nodes_tensors_and_subgraphs_stay_with_their_graph(duplicate):
    g, _ = models.subgraphs()
    node = next(node for node in g.nodes if node.subgraphs)
    op, tensor, twin = duplicate((node.op, g.tensor("y"), g))
    assert op.then_branch.parent is tensor.graph is twin is twin.nodes[0].graph
    assert twin.nodes[node.index].op is op
    assert twin.summary() == g.summary()


class Scaled:
    """Holds a model that calls one of its methods."""

    def __init__(self):
        self.scale, g = 3.0, Graph()
        x = ops.Custom(self.times)(g.input("float32", (2,)))
        g.output(ops.Silu()(x) * x)  # The compiler reads this `x`'s type.
        self.model = g.compile()

    def times(self, x):
        return self.scale * x


@each_copy
def test_an_object_and_its_model_may_hold_each_other(duplicate):
    y, _ = duplicate(Scaled()).model.apply({}, {}, np.ones(2, np.float32))
    assert_close(y, np.full(2, 9 / (1 + np.exp(-3))))


class Shifted(Op):
    shift: float = 0.0

    def __getstate__(self):
        return {"shift": self.shift}


def test_ops_sequentials_and_modules():
    layers = Sequential(ops.Linear(2, 3), Shifted(2.0))
    module = graph.nnx.Module(models.classifier()[0].compile(), rngs=nnx.Rngs(0))
    assert not private_names([layers, layers[0].weights(), module])
    assert list(repickled(layers)) == list(layers)
    assert_close(repickled(module).weights(), module.weights())


@pytest.mark.parametrize("package", sorted(PUBLIC - {"pallas_ops"}))
def test_a_public_class_reports_a_public_path_and_resolves_its_annotations(package):
    package = importlib.import_module(package)
    values = (getattr(package, name) for name in package.__all__)
    classes = [x for x in values if isinstance(x, type) and x not in (jax.Array, np.dtype)]
    assert classes and not private_names(classes)
    for cls in classes:
        typing.get_type_hints(cls)  # Raises `NameError` for a name that `__module__` lacks.
    assert (Graph.__module__, ops.Input.__module__) == ("graph", "graph.ops")
