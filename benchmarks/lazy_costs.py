"""What the loss of `lazy_logits` costs on H100s, for each way to write a head.

    python -m benchmarks.lazy_costs

Each is beside the `linear_cross_entropy` call that it replaces, or beside plain JAX for a frozen
head. The method is that of `benchmarks.head_costs`: counted and modelled, and nothing is timed.
"""

import functools
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from benchmarks.cases import Function
from benchmarks.head_costs import Case, print_row
from pallas_ops import cross_entropy, lazy_logits, linear_cross_entropy
from tests import support
from tests.support.cost_model import Costs, costs

TOKENS, WIDTH, VOCAB, RANK = 16384, 2048, 151936, 16


def _capped(x: Array) -> Array:
    return 30 * jnp.tanh(x / 30)


def _constrained(x: Array) -> Array:
    is_split = not jax.sharding.get_abstract_mesh().empty
    return lax.with_sharding_constraint(x, P("fsdp", None, "tp")) if is_split else x


def _bias(weight: Array) -> Array:
    return jnp.linspace(-1, 1, weight.shape[0], dtype=weight.dtype)


def _traced(labels: Array) -> Array:
    return (1 + labels[0, 0] % 2).astype(jnp.bfloat16)


def _flat(h: Array, w: Array, _: Array) -> Array:
    return (w @ h.reshape(-1, h.shape[-1]).T).T.reshape(*h.shape[:-1], -1)


# A model's logits, from `hidden`, `weight` and the labels, and the loss that is written by hand.
SPELLINGS: dict[str, tuple[Function, Function]] = {
    "matmul": (lambda h, w, _: h @ w.T, linear_cross_entropy),
    "einsum and cast": (
        lambda h, w, _: jnp.einsum("vd,btd->btv", w, h).astype("f"),
        linear_cross_entropy,
    ),
    "reshapes, transposes": (_flat, linear_cross_entropy),
    "vmap": (lambda h, w, _: jax.vmap(jax.vmap(lambda x: w @ x))(h), linear_cross_entropy),
    "jit and checkpoint": (
        lambda h, w, _: jax.jit(jax.checkpoint(jnp.inner))(h, w),
        linear_cross_entropy,
    ),
    "constraint": (lambda h, w, _: _constrained(h @ w.T), linear_cross_entropy),
    "scale": (
        lambda h, w, _: h @ w.T / 8,
        functools.partial(linear_cross_entropy, logit_scale=1 / 8),
    ),
    "cap": (lambda h, w, _: _capped(h @ w.T), functools.partial(linear_cross_entropy, softcap=30)),
    "bias": (
        lambda h, w, _: h @ w.T + _bias(w)[None, None],
        lambda h, w, labels: linear_cross_entropy(h, w, labels, bias=_bias(w)),
    ),
    "slice": (
        lambda h, w, _: (h @ w.T)[:, :-1],
        lambda h, w, labels: linear_cross_entropy(h[:, :-1], w, labels[:, 1:]),
    ),
    "traced scale": (
        lambda h, w, labels: h @ w.T * _traced(labels),
        lambda h, w, labels: linear_cross_entropy(h * _traced(labels), w, labels),
    ),
}


def lazy_loss(model: Function) -> Function:
    def loss(hidden: Array, weight: Array, labels: Array) -> Array:
        logits = lazy_logits(model)(hidden, weight, labels)
        return cross_entropy(logits, labels[:, -logits.shape[1] :])

    return loss


def plain_loss(logits: Array, labels: Array) -> Array:
    """As in `rivals.plain_linear_cross_entropy`."""
    logits = logits.astype(jnp.float32)
    chosen = (logits * jax.nn.one_hot(labels, logits.shape[1], dtype=jnp.float32)).sum(axis=1)
    return (jax.nn.logsumexp(logits, axis=1) - chosen).mean()


def frozen_head(dtype: str, *, lazy: bool) -> Costs:
    """A frozen weight of `dtype`, with gradients for the hidden states and an adapter."""

    def model(hidden: Array, a: Array, b: Array, weight: Array, scales: Array) -> Array:
        if dtype != "bfloat16":
            weight = weight.astype(hidden.dtype) * scales[:, None]
        return hidden @ weight.T + 2 * (hidden @ a @ b)

    def loss(*operands: Array) -> Array:
        *arrays, labels = operands
        if lazy:
            return cross_entropy(lazy_logits(model)(*arrays), labels)
        return plain_loss(model(*arrays), labels)

    shapes = (TOKENS, WIDTH), (WIDTH, RANK), (RANK, VOCAB), (VOCAB, WIDTH), (VOCAB,), (TOKENS,)
    dtypes = *["bfloat16"] * 3, dtype, "bfloat16", "int32"
    types = map(jax.ShapeDtypeStruct, shapes, dtypes)
    return costs(support.compile_for_gpu(jax.value_and_grad(loss, (0, 1, 2)), *types), TOKENS)


_by_hand = functools.cache(Case.costs)  # Several spellings share a call.


def spelling(name: str, case: Case) -> tuple[Costs, Costs]:
    """The costs with `lazy_logits`, and by hand."""
    model, by_hand = SPELLINGS[name]
    kept = 1 - 8 / case.tokens if name == "slice" else 1
    return case.costs(lazy_loss(model), kept)[0], _by_hand(case, by_hand, kept)[0]


def main() -> None:
    columns = "temp GB", "TFLOP", "moved GB", "exchanged GB", "modelled ms"
    print(" " * 28 + "".join(f"{column:>14}" for column in columns))
    for dtype in "bfloat16", "int8", "float8_e4m3fn":
        print(f"\nA frozen {dtype} head of rank {RANK}, {Case(TOKENS, WIDTH, VOCAB)}")
        print_row("lazy_logits", frozen_head(dtype, lazy=True))
        print_row("plain JAX", frozen_head(dtype, lazy=False))
    for case in Case(TOKENS), Case(TOKENS, fsdp=2, tp=4):
        print(f"\n{case}")
        for name in SPELLINGS:
            for title, row in zip((name, "  by hand"), spelling(name, case), strict=True):
                print_row(title, row)


if __name__ == "__main__":
    main()
