"""What worked with the first release still works. `make_fixtures.py` wrote the files."""

import pickle
from pathlib import Path

import jax
import pytest

from graph import ops
from tests.support.closeness import assert_close

FIXTURES = Path(__file__).with_name("0.1.0")
PAGES = ["README", "adding-an-op", "graphs", "kernels", "layers", "losses", "onnx", "sharding"]
MODELS = ["convolutional", "fused", "language_model", "onnx_then", "onnx_else"]


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


def assert_gives_the_stored_results(model, stored):
    arguments = stored["params"], stored["state"], *stored["inputs"]
    results = model.apply(*arguments, training=stored["training"], key=jax.random.key(1))
    assert results[1].keys() == stored["results"][1].keys()
    assert_close(results, stored["results"])


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_the_manual_runs_unchanged(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = FIXTURES / f"{page}.txt"
    exec(compile(path.read_text("utf-8"), path, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_gives_the_same_results(name):
    stored = unpickled(name)
    assert_gives_the_stored_results(stored["model"], stored)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_graph_compiles_to_the_same_model(name):
    stored = unpickled(name)
    data = pickle.dumps(stored["graph"].compile())
    assert b"itertools" not in data  # Python 3.14 can't pickle the release's counter again.
    assert_gives_the_stored_results(pickle.loads(data), stored)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_key_gives_the_same_initial_weights(name):
    stored = unpickled(name)
    weights = stored["graph"].compile().init(jax.random.key(0))
    assert [x.keys() for x in weights] == [stored["params"].keys(), stored["state"].keys()]
    assert_close(weights, (stored["params"], stored["state"]))


def test_every_kind_is_found_where_a_pickle_looks_for_it():
    kinds = unpickled("kinds")
    assert len(kinds) > 250
    assert kinds == {name: getattr(ops, name) for name in kinds}
