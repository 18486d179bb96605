"""Attention's value and gradients, beside the forms that hold all the scores.

python -m benchmarks.attention
"""

import argparse
import functools

import jax
from jax import Array

from graph import Graph, ops
from pallas_ops import Implementation

from .cases import Function, normal, with_gradients
from .timing import compare, table

HEADS, KEY_HEADS, SIZE = 9, 3, 64  # SmolLM2-135M's.
WIDTHS = HEADS * SIZE, KEY_HEADS * SIZE, KEY_HEADS * SIZE


def ours(is_causal: bool, dtype: str, implementation: Implementation | None) -> Function:
    g = Graph()
    inputs = [g.input(dtype, (None, None, width)) for width in WIDTHS]
    g.output(ops.MultiHeadAttention(HEADS, KEY_HEADS, is_causal=is_causal)(*inputs))
    model = g.compile(implementation)
    return lambda *inputs: model.apply({}, {}, *inputs)[0]


def plain(is_causal: bool, *inputs: Array) -> Array:
    heads = (x.reshape(*x.shape[:2], -1, SIZE) for x in inputs)
    return jax.nn.dot_product_attention(*heads, is_causal=is_causal).reshape(inputs[0].shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 2048, 4096])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for length in args.lengths:
        batch = max(2048 // length, 1)
        inputs = [normal((batch, length, n), args.dtype, seed) for seed, n in enumerate(WIDTHS)]
        for is_causal in True, False:
            forwards = {
                "ours": ours(is_causal, args.dtype, None),
                "ours, with all scores": ours(is_causal, args.dtype, "reference"),
                "jax.nn.dot_product_attention": functools.partial(plain, is_causal),
            }
            steps = {name: jax.jit(with_gradients(f)) for name, f in forwards.items()}
            seconds = compare(steps, functools.partial(tuple, inputs), rounds=args.rounds)
            title = f"{batch} × {length} tokens, {is_causal=}"
            print(table(title, seconds, "ours, with all scores"))


if __name__ == "__main__":
    main()
