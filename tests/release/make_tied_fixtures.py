"""Writes models with equal matrices, and what the second release, which tied them, trained.

Run it on that release, never on newer code:

    mkdir ../release && git archive 6385afe | tar -x -C ../release
    PYTHONPATH=../release python tests/release/make_tied_fixtures.py
"""

import pickle
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch

from graph import Graph, export_onnx, load_onnx, lora, ops

FIXTURES = Path(__file__).with_name("6385afe")
X = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)
KEY = jax.random.key(0)


def encoder(path):
    """Its layers start as copies of one."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0)
    options = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}
    module = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    torch.onnx.export(module, (torch.tensor(X),), path, dynamo=False, **options)
    return path.read_bytes()


def own_export(path):
    g = Graph()
    x, start = g.input("float32", X.shape), X.reshape(6, 4)[:4]
    policy, reference = (
        g.parameter(f"{x}.weight", (4, 4), init=start) for x in ("policy", "reference")
    )
    # The release trained this constant matrix after loading it.
    g.output(ops.Tanh()(x @ policy) @ reference @ X.reshape(6, 4)[2:])
    export_onnx(g, *g.compile().init(), path)
    return path.read_bytes()


def trained(source, targets=None, **options):
    g = load_onnx(source, **options)
    g = lora(g, targets, rank=1) if targets else g
    model = g.compile()
    params, state = model.init(KEY)
    gradient = jax.jit(
        jax.grad(lambda p: jax.numpy.sin(model.apply(p, state, X, key=KEY)[0]).sum())
    )
    for _ in range(3):
        params = jax.tree.map(lambda w, g: w - 0.05 * g, params, gradient(params))
    y, _ = model.apply(params, state, X, key=KEY)
    arrays = {"params": params, "state": state, "x": X, "y": y}
    run = {"source": source, "targets": targets, "options": options}
    return (
        run
        | jax.tree.map(np.asarray, arrays)
        | ({"graph": g, "model": model} if len(g.nodes) < 50 else {})
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        layers, own = encoder(Path(folder, "a.onnx")), own_export(Path(folder, "b.onnx"))
    runs = {
        "encoder": trained(layers),
        "frozen_encoder": trained(layers, freeze=r"layers\.1\.linear1"),
        "own_export": trained(own),
        "adapted_copy": trained(own, "reference"),
    }
    FIXTURES.mkdir(exist_ok=True)
    (FIXTURES / "tied_weights.pickle").write_bytes(pickle.dumps(runs))


if __name__ == "__main__":
    main()
