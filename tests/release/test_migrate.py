"""`migrate.load` opens the pickles of earlier releases, which give what they gave."""

import io
import pickle

import jax
import pytest

import graph
import pallas_ops
from graph import migrate, ops
from tests.release import models
from tests.release.stored import STORED, migrated
from tests.support.closeness import assert_close
from tests.support.pickles import private_names
from tests.support.tiers import slow

pytestmark = pytest.mark.usefixtures("unoptimised")

RUNS = [(commit, name) for commit, stored in STORED.items() for name in stored["runs"]]
QUICK = {("fee170a", "integer_mask"), ("fee170a", "classifier"), ("6385afe", "part")}
each_release = pytest.mark.parametrize("commit", STORED)


@pytest.mark.parametrize(("commit", "name"), [x if x in QUICK else slow(*x) for x in RUNS])
def test_a_model_gives_the_same_results_and_gradients(commit, name):
    run = STORED[commit]["runs"][name]
    results, gradients = models.results_and_gradients(migrated(run["model"]), run)
    assert results[1].keys() == run["results"][1].keys()
    assert_close((results, gradients), (run["results"], run["gradients"]), models.tolerance(name))


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "name"), RUNS)
def test_a_graph_gives_the_same_results_and_initial_weights(commit, name):
    run = STORED[commit]["runs"][name]
    model = pickle.loads(pickle.dumps(migrated(run["graph"]))).compile()
    assert_close(models.results(model, run), run["results"], models.tolerance(name))
    weights = model.init(jax.random.key(0))
    assert [x.keys() for x in weights] == [run["initial"].keys(), run["state"].keys()]
    assert_close(weights, (run["initial"], run["state"]))


@each_release
def test_what_was_opened_pickles_under_public_names(commit):
    pickles = [run[x] for run in STORED[commit]["runs"].values() for x in ("graph", "model")]
    for data in [*pickles, *STORED[commit]["pickles"].values()]:
        assert not private_names(migrated(data))


@pytest.mark.parametrize(("commit", "name"), RUNS)
def test_plain_pickle_says_how_to_open_it(commit, name):
    for data in (STORED[commit]["runs"][name][x] for x in ("graph", "model")):
        with pytest.raises(pickle.UnpicklingError, match=r"open it with graph\.migrate\.load"):
            pickle.loads(data)


@each_release
def test_a_graph_keeps_its_origin_and_goes_on_recording(commit):
    loaded, g = (migrated(STORED[commit]["runs"][x]["graph"]) for x in ("subgraphs", "classifier"))
    assert (loaded.origin, g.origin) == ("onnx", "recorded")
    x = g.tensor("gelu_0")
    assert (ops.Gelu()(x).name, x.shape) == ("gelu_1", ("batch", 3))
    with pytest.raises(ValueError, match="two nodes with weights have this name"):
        ops.Linear(3, 2)(x, name="unused")


@each_release
def test_a_model_lacks_what_was_recorded_after_compiling(commit):
    run, model = STORED[commit]["runs"]["classifier"], migrated(STORED[commit]["pickles"]["grown"])
    assert model.weights.keys() == run["params"].keys()
    assert_close(models.results(model, run), run["results"])


def test_a_compiled_graph_loses_the_compilers_ops():
    run, g = (
        STORED["6385afe"]["runs"]["patterns"],
        migrated(STORED["6385afe"]["pickles"]["compiled"]),
    )
    for name in ["SpelledOutAttention", "HeadLoss", "FlatAtZero", "EvenAtTies", "StraightThrough"]:
        assert name.encode() in STORED["6385afe"]["pickles"]["compiled"]
    assert_close(models.results(g.compile(), run), run["results"])
    today = models.patterns()[0].compile().graph
    assert [node.op for node in g.compile().graph.nodes].count(ops.Softmax()) == 0
    assert {node.op.kind for node in g.compile().graph.nodes} == {x.op.kind for x in today.nodes}


@pytest.mark.slow
@each_release
def test_a_flax_module_gives_the_same_results(commit):
    module, image, y = migrated(STORED[commit]["pickles"]["module"])
    assert isinstance(module, graph.nnx.Module)
    assert_close(module(image), y)


@each_release
def test_every_op_class_and_function_is_found(commit):
    classes, functions = (migrated(STORED[commit]["pickles"][x]) for x in ("classes", "functions"))
    assert len(classes) > 250 and classes == {name: getattr(ops, name) for name in classes}
    typed_dicts = [functions.pop(x, dict) for x in ("LossOptions", "DistillationOptions")]
    assert typed_dicts == [dict, dict]
    assert len(functions) > 50 and functions == {x: getattr(pallas_ops, x) for x in functions}


@each_release
def test_an_op_is_the_one_that_its_arguments_make_today(commit):
    instances = migrated(STORED[commit]["pickles"]["ops"])
    attention, _ = instances.pop("MultiHeadAttention")
    assert attention.onnx_mask
    assert len(instances) > 200
    for name, (op, arguments) in instances.items():
        assert op == getattr(ops, name)(*arguments)


@each_release
def test_a_tensor_and_a_sequential(commit):
    tensor, layers = (migrated(STORED[commit]["pickles"][x]) for x in ("tensor", "sequential"))
    assert (tensor.name, tensor.shape) == ("net.9", ("batch", 4))
    assert list(layers) == [ops.Linear(2, 3), ops.Relu()]


def test_it_takes_a_path_or_a_binary_file_of_any_release(tmp_path):
    g, path = models.classifier()[0], tmp_path / "graph.pickle"
    for data in pickle.dumps(g), STORED["fee170a"]["runs"]["classifier"]["graph"]:
        path.write_bytes(data)
        with path.open("rb") as file:
            assert {migrate.load(x).summary() for x in (path, str(path), file)} == {g.summary()}
    for wrong in data, io.StringIO():
        with pytest.raises(TypeError, match="expected a path or a file opened with 'rb'"):
            migrate.load(wrong)
