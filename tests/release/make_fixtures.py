"""Writes what the users of a release have: its manual's code, its pickles and its checkpoints.

Run it on that release, never on newer code. The second release also needs PyTorch.

    git worktree add --detach ../release 6385afe
    PYTHONPATH=../release python tests/release/make_fixtures.py 6385afe
"""

import contextlib
import lzma
import pickle
import re
import sys
import tempfile
from pathlib import Path

import jax
import models
import numpy as np
import onnx
from flax import nnx

import graph
import pallas_ops
from graph import Graph, load_onnx, ops

X = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)
KEY = jax.random.key(0)

# The first release trained the head apart from the embedding, and the frequencies and the mask too.
# It made constants of the learned scalar and of the matrix in a node.
EMBEDDING = """
<ir_version: 10, opset_import: ["": 21], producer_name: "%s">
net (int64[3] ids) => (float[3, 5] logits) {
    inner = Constant<value = float[2, 2] {0.5, -0.3, 0.2, 0.9}>()
    embedded = Gather(embedding, ids)
    positions = Cast<to = 1>(ids)
    column = Unsqueeze(positions, one)
    angles = Mul(column, frequencies)
    waves = Cos(angles)
    placed = Add(embedded, waves)
    hidden = MatMul(placed, inner)
    products = MatMul(hidden, head)
    masked = Add(products, mask)
    logits = Mul(masked, logit_scale)
}"""


def embedding(producer):
    proto = onnx.parser.parse_model(EMBEDDING % producer)
    table = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    arrays = {
        "embedding": table,
        "head": table.T,
        "frequencies": np.float32([1, 0.01]),
        "mask": np.float32([0, 0, 0, 0, -100]),
        "logit_scale": np.float32(0.5),
        "one": np.int64([1]),
    }
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in arrays.items()
    )
    return proto.SerializeToString()


def encoder(path):
    """Its layers start as copies of one."""
    import torch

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
    # The second release trained this constant matrix after loading it.
    g.output(ops.Tanh()(x @ policy) @ reference @ X.reshape(6, 4)[2:])
    graph.export_onnx(g, *g.compile().init(), path)
    return path.read_bytes()


def trained(source, x, targets=None, **options):
    g = load_onnx(source, **options)
    g = graph.lora(g, targets, rank=1) if targets else g
    model = g.compile()
    params, state = model.init(KEY)
    gradient = jax.jit(
        jax.grad(lambda p: jax.numpy.sin(model.apply(p, state, x, key=KEY)[0]).sum())
    )
    for _ in range(3):
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient(params))
    y, _ = model.apply(params, state, x, key=KEY)
    arrays = jax.tree.map(np.asarray, {"params": params, "state": state, "x": x, "y": y})
    pickles = {"pickle": pickle.dumps((model, g))} if len(g.nodes) < 50 else {}
    return {"source": source} | arrays | pickles


def first_checkpoints():
    ids = np.array([4, 0, 2])
    return {
        "default": trained(embedding(""), ids),
        "pytorch": trained(embedding("pytorch"), ids),
        "frozen_embedding": trained(embedding(""), ids, trainable=lambda x: x in ("head", "mask")),
    }


def second_checkpoints():
    with tempfile.TemporaryDirectory() as folder:
        layers, own = encoder(Path(folder, "a.onnx")), own_export(Path(folder, "b.onnx"))
    runs = {
        "encoder": (layers, None, {}),
        "frozen_encoder": (layers, None, {"freeze": r"layers\.1\.linear1"}),
        "own_export": (own, None, {}),
        "adapted_copy": (own, "reference", {}),
    }
    return {
        name: trained(source, X, targets, **options) | {"targets": targets, "options": options}
        for name, (source, targets, options) in runs.items()
    }


def run(build):
    """A graph and its model, pickled apart, and what they gave."""
    g, inputs = build()
    model = g.compile()
    initial, state = model.init(KEY)
    params = {name: x + models.normal(*x.shape) / 4 for name, x in initial.items()}
    if build is models.part:  # A part takes the weights of the whole.
        params = models.layers()[0].compile().init(KEY)[0] | params
    arrays = {"initial": initial, "params": params, "state": state, "inputs": inputs}
    arrays["training"] = build is models.convolutional
    arrays["results"], arrays["gradients"] = models.results_and_gradients(model, arrays)
    pickles = {"graph": pickle.dumps(g), "model": pickle.dumps(model)}
    return pickles | jax.tree.map(np.asarray, arrays)


def other_pickles(is_second):
    g, _ = models.classifier()
    model = g.compile()
    g.output(ops.Linear(3, 1)(graph.Tensor(g, graph.Edge(0)), name="later"))
    g, (image,) = models.convolutional()
    module = graph.nnx.Module(g.compile(), rngs=nnx.Rngs(0))
    module(image)  # Moves the running statistics.
    module.eval()
    classes = {name: getattr(ops, name) for name in ops.__all__}
    instances = {}
    for name, cls in classes.items():
        for arguments in (2, 2, 1), (2, 2), (2,), ():  # The fewest that will do.
            with contextlib.suppress(TypeError, ValueError):
                instances[name] = cls(*arguments), arguments
    values = {
        "grown": model,
        "module": (module, image, np.asarray(module(image))),
        "classes": classes,
        "ops": instances,
        "functions": {
            x: getattr(pallas_ops, x) for x in pallas_ops.__all__ if x != "Implementation"
        },
        "tensor": graph.Tensor(g, g.outputs[0]),
        "sequential": graph.Sequential(ops.Linear(2, 3), ops.Relu()),
    }
    if is_second:
        values["compiled"] = models.patterns()[0].compile().graph
    return {name: pickle.dumps(value) for name, value in values.items()}


def main(commit):
    is_second = {"fee170a": False, "6385afe": True}[commit]
    folder, release = Path(__file__).with_name(commit), Path(graph.__file__).parents[1]
    folder.mkdir(exist_ok=True)
    for page in [release / "README.md", *release.glob("docs/*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            (folder / f"{page.stem}.txt").write_text("\n".join(blocks), "utf-8")
    stored = {
        "runs": {build.__name__: run(build) for build in models.FIRST + models.SECOND * is_second},
        "pickles": other_pickles(is_second),
        "checkpoints": second_checkpoints() if is_second else first_checkpoints(),
    }
    # This outer pickle holds only bytes, arrays and Python's own types.
    (folder / "stored.pickle.xz").write_bytes(lzma.compress(pickle.dumps(stored)))


if __name__ == "__main__":
    main(*sys.argv[1:])
