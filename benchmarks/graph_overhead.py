"""What the IR costs: recording, sorting and the passes, and a step against hand-written JAX."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from graph import Graph, Sequential, ops

from .timing import compare, table

Params = dict[str, jax.Array]
WIDTHS = (784, 1024, 1024, 10)


def record_convolutions() -> None:
    print("Recording 100 convolutions with unknown batch, height and width")
    chains = {
        "all alike": [ops.Conv2d(8, 8, 3)] * 100,
        "all different": [ops.Conv2d(c, c + 1, 3) for c in range(8, 108)],
    }
    for name, layers in chains.items():
        start = time.perf_counter()
        Sequential(*layers)(Graph().input("float32", (None, 8, None, None)))
        print(f"  {name:<13}  {time.perf_counter() - start:6.2f} s")


def long_graph(nodes: int) -> Graph:
    """Blocks of eight nodes, in which every pass finds something."""
    g = Graph()
    x = g.input("float32", (None, 4, 8, 8))
    conv, norm, silu = ops.Conv2d(4, 4, 1, bias=False), ops.BatchNorm2d(4), ops.Silu()
    while len(g.nodes) < nodes:
        ops.Relu()(x)  # A dead node.
        x = silu(x) * ops.Tanh()(ops.Sigmoid()(silu(norm(conv(x)))))
    g.output(x)
    return g


def scale_passes() -> None:
    print("Passes                   5,000 nodes  50,000 nodes  ratio")
    small, large = long_graph(5_000), long_graph(50_000)
    for name in ("topological_sort", "optimise", "fuse_elementwise_chains", "compile"):
        # With unequal work, the median would leave garbage collection out of the small one.
        method = getattr(Graph, name)
        candidates = {
            "small": lambda method=method: [method(small) for _ in range(10)],
            "large": lambda method=method: [method(large)],
        }
        seconds = compare(candidates, rounds=21 if name == "topological_sort" else 5)
        one, other = 1e3 * seconds["small"] / 10, 1e3 * seconds["large"]
        print(f"  {name:<23} {one:7.1f} ms  {other:9.1f} ms  {other / one:5.1f}")


def by_hand(params: Params, x: jax.Array) -> jax.Array:
    for layer in range(len(WIDTHS) - 1):
        x = jax.nn.relu(x) if layer else x
        x = x @ params[f"linear_{layer}.weight"].T + params[f"linear_{layer}.bias"]
    return x


def time_steps() -> None:
    g = Graph()
    x = g.input("float32", (None, WIDTHS[0]))
    for layer, width in enumerate(WIDTHS[1:]):
        x = ops.Linear(x.shape[1], width)(ops.Relu()(x) if layer else x)
    g.output(x)
    model = g.compile()
    params, state = model.init(jax.random.key(0))
    batch = jnp.asarray(np.random.default_rng(0).normal(size=(256, WIDTHS[0])), jnp.float32)

    def step(forward: Callable[..., jax.Array], params: Params, batch: jax.Array) -> Params:
        gradients = jax.grad(lambda params: jnp.mean(forward(params, batch) ** 2))(params)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)

    forwards = {"by hand": by_hand, "graph": lambda params, x: model.apply(params, state, x)[0]}
    steps = {name: jax.jit(functools.partial(step, f)) for name, f in forwards.items()}
    seconds = compare(steps, lambda: (params, batch), rounds=101)
    print(table(f"A training step of a {'-'.join(map(str, WIDTHS))} network", seconds, "by hand"))


if __name__ == "__main__":
    record_convolutions()
    scale_passes()
    time_steps()
