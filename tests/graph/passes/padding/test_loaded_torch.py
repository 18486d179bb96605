"""`skip_padding` on the graphs that PyTorch's exporters write for real architectures."""

import jax
import numpy as np
import pytest
import torch

import graph
from tests.graph.passes.padding.helpers import compare
from tests.support import torch_models
from tests.support.closeness import assert_close
from tests.support.tiers import full

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]

IDS = np.random.default_rng(0).integers(torch_models.VOCABULARY, size=(3, 9))
MASK = np.arange(9) < np.array([[9], [2], [5]])


@pytest.mark.parametrize(
    ("name", "exporter", "mask", "stretches"),
    [
        ("bert", "torchscript", MASK, 2),
        ("llama_loss", "torchscript", MASK[:, ::-1], 4),
        full("bert", "dynamo", MASK, 2),
        full("llama", "dynamo", MASK, 2),
        full("llama_loss", "dynamo", MASK, 4),
        full("gpt2", "torchscript", MASK, 2),
        full("gpt2_eager_loss", "dynamo", MASK[:, ::-1], 2),
        full("t5", "torchscript", MASK, 2),
        full("bart", "dynamo", MASK, 2),
    ],
)
def test_an_exported_model_gives_what_it_gave(name, exporter, mask, stretches, tmp_path):
    module = torch_models.build(name)
    g = graph.load_onnx(torch_models.export(module, exporter, tmp_path / "model.onnx"))
    skipping, inputs = graph.skip_padding(g, "x1"), (IDS, mask.astype(int))
    weights = g.compile().init()
    kept = mask | (name in ("t5", "bart"))  # The mask is not for a decoder's positions.
    masks = compare(g, skipping, inputs, kept, weights)
    assert len(masks) >= stretches
    # With padding first, the last padded position has a label, and a query that sees every key.
    assert all((x == mask).all() for x in masks) or not mask[:, 0].all()
    got, want = skipping.compile().apply(*weights, *inputs)[0], module(*map(torch.tensor, inputs))
    assert_close(got, want.detach(), 1e-4, where=kept[..., None] if got.ndim else True)


@pytest.mark.full
def test_a_module_trains_with_the_dropout_that_it_had():
    module = torch_models.build("bert")
    g = graph.from_torch(module, (torch.tensor(IDS), torch.tensor(MASK.astype(int))))
    skipping = graph.checkpoint(graph.skip_padding(g, g.input_names[1]))
    weights = g.compile().init(jax.random.key(0))
    masks = compare(g, skipping, (IDS, MASK.astype(int)), MASK, weights, training=True)
    assert len(masks) >= 2 and all((x == MASK).all() for x in masks)
