"""Checks gradients against finite differences: each kind of kernel, then a whole model.

    python examples/check_gradients.py [--implementation interpret]

The default runs the kernels on a GPU and their XLA forms elsewhere. "interpret" runs the kernels
themselves on any machine. A wrong gradient raises an AssertionError.
"""

import argparse
from functools import partial

import jax
import numpy as np
from jax.test_util import check_grads

import pallas_ops
from graph import Graph, Sequential, ops


def check_kernels(implementation: pallas_ops.Implementation | None) -> None:
    rng = np.random.default_rng(0)
    x, y, weight = rng.standard_normal((3, 8, 8), np.float32)
    mask, labels = x > 0, rng.integers(0, 8, 8)
    checks = {
        "gelu": (pallas_ops.gelu, x),
        "mul": (pallas_ops.mul, x, y[0]),
        "silu_gate": (pallas_ops.silu_gate, x, y),
        "masked_select": (partial(pallas_ops.masked_select, mask=mask, size=mask.size), x),
        "cross_entropy": (partial(pallas_ops.cross_entropy, labels=labels), x),
        "linear_cross_entropy": (
            partial(pallas_ops.linear_cross_entropy, labels=labels),
            x,
            weight,
        ),
    }
    for name, (function, *inputs) in checks.items():
        compiled = jax.jit(partial(function, implementation=implementation))
        # A custom_vjp has no forward mode, and float32 needs a step well above its rounding.
        check_grads(compiled, inputs, order=2, modes=["rev"], eps=1e-2)
        print(f"{name}: first and second derivatives agree")


def check_model(implementation: pallas_ops.Implementation | None) -> None:
    g = Graph()
    layers = Sequential(
        ops.Conv2d(2, 4, 3, stride=2),
        ops.BatchNorm2d(4),
        ops.Silu(),
        ops.Attention(4, num_heads=2, key_dim=2),
        ops.AdaptiveAvgPool2d(2),
        ops.Flatten(),
        ops.Dropout(0.2),
        ops.Linear(16, 3),
    )
    g.output(layers(g.input("float32", (None, 2, None, None))))
    model = g.compile(implementation)
    params, state = model.init(jax.random.key(0))
    images = np.random.default_rng(0).standard_normal((4, 2, 7, 9), np.float32)

    @jax.jit
    def logits(params: dict, images: jax.Array) -> jax.Array:
        # One key, so that every evaluation drops the same units.
        return model.apply(params, state, images, training=True, key=jax.random.key(1))[0]

    check_grads(logits, (params, images), order=1, modes=["rev"], eps=1e-3)
    print(f"model: the gradients of its input and {len(params)} weights agree")


def main(implementation: pallas_ops.Implementation | None = None) -> None:
    with jax.default_matmul_precision("highest"):  # A GPU's TF32 would swamp the differences.
        check_kernels(implementation)
        check_model(implementation)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--implementation", choices=["mosaic_gpu", "interpret", "xla", "reference"])
    main(parser.parse_args().implementation)
