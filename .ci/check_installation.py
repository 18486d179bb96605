"""Checks an installation with no extras: both packages work, and say which extra is missing."""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import jax
import numpy as np

import graph
import pallas_ops
from graph import Graph, Sequential, ops

for package in graph, pallas_ops:
    assert Path(package.__file__).is_relative_to(sys.prefix), package.__file__
    assert (files(package) / "py.typed").is_file()
assert (files(graph) / "ops/quantised/gguf_codebooks.npz").is_file()

self_check = ["-m", "pallas_ops.check", "--only", "LM head", "masks", "compaction"]
subprocess.run([sys.executable, "-I", "-W", "error", *self_check], check=True)

g = Graph()
logits = Sequential(ops.Linear(2, 16), ops.Gelu(), ops.Linear(16, 2))(g.input("float32", (None, 2)))
g.output(ops.CrossEntropy()(logits, g.input("int32", (None,))))
model = g.compile()
params, state = model.init(jax.random.key(0))
exclusive_or = np.float32([[-1, -1], [-1, 1], [1, -1], [1, 1]]), np.int32([0, 1, 1, 0])
step = jax.jit(jax.value_and_grad(lambda params: model.apply(params, state, *exclusive_or)[0]))
for _ in range(200):
    loss, gradients = step(params)
    params = {name: weight - 0.5 * gradients[name] for name, weight in params.items()}
assert loss < 0.05, loss

for name, extra in ("load_onnx", "onnx"), ("nnx", "flax"):
    try:
        getattr(graph, name)
    except ImportError as error:
        assert f'pip install "pallas-ops[{extra}]"' in str(error), error
    else:
        sys.exit(f"graph.{name} works without its extra, so this environment is not clean")
