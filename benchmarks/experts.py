"""What `MoE` costs as experts are added: `python -m benchmarks.experts`."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graph import ops
from tests.support import compile_for_gpu
from tests.support.cost_model import costs
from tests.support.flops import matmul_flops

HIDDEN, INNER, CHOSEN, FEW, MANY = 512, 256, 8, 16, 128
ROUNDS = 5


def routed(x: Array, logits: Array, up: Array, down: Array) -> Array:
    return ops.MoE(k=CHOSEN, activation_type="silu").apply(x, logits, up, None, down)


def dense(x: Array, logits: Array, up: Array, down: Array) -> Array:
    """Every expert on every token."""
    is_chosen = logits >= jax.lax.top_k(logits, CHOSEN)[0][:, -1:]
    shares = jnp.where(is_chosen, jax.nn.softmax(logits), 0)
    hidden = jax.nn.silu(jnp.einsum("th,eih->tei", x, up)) * shares[..., None]
    return jnp.einsum("tei,ehi->th", hidden, down)


def step(layer: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    return jax.grad(lambda *xs: jnp.square(layer(*xs)).sum(), range(4))


def operands(tokens: int, experts: int, skew: float) -> list[Array]:
    """`skew` is the deviation of a bias on each expert's logit."""
    rng = np.random.default_rng(0)
    shapes = (tokens, HIDDEN), (tokens, experts), (experts, INNER, HIDDEN), (experts, HIDDEN, INNER)
    x, logits, up, down = (rng.standard_normal(shape, np.float32) for shape in shapes)
    logits += skew * rng.standard_normal(experts)
    return jax.device_put([x, logits, up / HIDDEN**0.5, down / INNER**0.5])


def cpu_seconds(*calls: tuple[Callable[..., object], list[Array]]) -> list[float]:
    """The median of each, as they take turns. Other processes disturb CPU time the least."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + ROUNDS):
        for taken, (function, arrays) in zip(times, calls, strict=True):
            start = time.process_time()
            jax.block_until_ready(function(*arrays))
            taken.append(time.process_time() - start)
    return [statistics.median(taken[1:]) for taken in times]


def measure(tokens: int, skew: float) -> None:
    few, many = operands(tokens, FEW, skew), operands(tokens, MANY, skew)
    np.testing.assert_allclose(jax.jit(routed)(*many), jax.jit(dense)(*many), 1e-4, 1e-4)
    print(f"{tokens} tokens, skew {skew}")
    passes = {"forward": (routed, dense, 2), "with gradients": (step(routed), step(dense), 6)}
    for name, (ours, theirs, matmuls) in passes.items():
        flops = matmul_flops(ours, *many) / (matmuls * 2 * tokens * CHOSEN * HIDDEN * INNER)
        ours, theirs = jax.jit(ours), jax.jit(theirs)
        of_few, of_many, of_dense = cpu_seconds((ours, few), (ours, many), (theirs, many))
        print(
            f"  {name}: {flops:.2f} of the routed flops, {of_many / of_few:.2f} of the time of "
            f"{FEW} experts, {of_dense / of_many:.1f} times as fast as the dense form"
        )


def ragged_dot() -> None:
    """Its flops over the routed ones."""
    shapes = (4096, HIDDEN), (MANY, HIDDEN, INNER)
    types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    types.append(jax.ShapeDtypeStruct((MANY,), jnp.int32))
    on_cpu = jax.jit(jax.lax.ragged_dot).lower(*types).compile().cost_analysis()["flops"]
    on_gpu = costs(compile_for_gpu(jax.lax.ragged_dot, *types)).flops
    needed = 2 * 4096 * HIDDEN * INNER
    print(f"ragged_dot with {MANY} groups, over the routed flops")
    print(f"  CPU {on_cpu / needed:.0f}, compiled for an H100 {on_gpu / needed:.0f}")


if __name__ == "__main__":
    with jax.default_device(jax.devices("cpu")[0]):
        ragged_dot()
        for tokens, skew in (1024, 0.0), (1024, 1.0), (256, 0.0):
            measure(tokens, skew)
