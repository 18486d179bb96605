"""Checks every op on this machine against its reference formula, forward and backward.

python -m pallas_ops.check
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_ops as ops

from .core import dispatch
from .core.operands import is_float

Operand: TypeAlias = Callable[[np.random.Generator], np.ndarray]

PASSED = "All results agree with the reference."
FAILED = """\
Some results are wrong on this machine. To use XLA instead of the kernels, set
PALLAS_OPS_IMPLEMENTATION=xla in the environment, or pass implementation="xla"."""


class Case(NamedTuple):
    group: str  # Its row in the printed table.
    name: str
    function: Callable[..., Any]
    operands: Sequence[Operand]
    backward: bool = True  # Whether to differentiate with respect to the float operands.
    slack: float = 1  # Multiplies the tolerance.


def _normal(dtype: str, *shape: int, scale: float = 2) -> Operand:
    return lambda rng: (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def _positive(*shape: int) -> Operand:
    return lambda rng: rng.uniform(0.5, 4, shape).astype(np.float32)


def _mask(*shape: int) -> Operand:
    return lambda rng: rng.random(shape) < 0.5


def _labels(rows: int, vocab: int) -> Operand:
    """The first three are the last class, an ignored row, and the first class."""
    return lambda rng: np.r_[vocab - 1, -100, 0, rng.integers(vocab, size=rows - 3)].astype("i4")


def _losses() -> Iterator[Case]:
    def logits(group: str, dtype: str, rows: int, vocab: int, **options: Any) -> Iterator[Case]:
        name = f"{dtype} [{rows}, {vocab}]{' with options' if options else ''}"
        operands = _normal(dtype, rows, vocab), _labels(rows, vocab)
        apart = functools.partial(ops.cross_entropy, reduction="none", return_stats=bool(options))
        yield Case(group, f"cross_entropy, {name}", functools.partial(apart, **options), operands)
        fused = functools.partial(ops.cross_entropy_and_grad, **options)
        yield Case(group, f"cross_entropy_and_grad, {name}", fused, operands, backward=False)

    options = {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0}
    yield from logits("long rows", "bfloat16", 8, 50257)  # Held in shared memory, and unaligned.
    yield from logits("long rows", "bfloat16", 4, 151936)  # Too long to hold.
    yield from logits("long rows", "float32", 300, 4099, **options)
    yield from logits("short rows", "bfloat16", 300, 1000)
    yield from logits("short rows", "float32", 300, 10, **options)
    for dtype, reduction in ("bfloat16", "mean"), ("float32", "none"):
        yield Case(
            "LM head",
            f"linear_cross_entropy, {dtype}, {reduction}",
            functools.partial(ops.linear_cross_entropy, reduction=reduction, chunk_size=16),
            [_normal(dtype, 40, 64), _normal(dtype, 4099, 64, scale=1 / 32), _labels(40, 4099)],
            slack=8,  # Matmuls round their operands, and add in any order.
        )

    def approximate(hidden: Array, weight: Array, labels: Array) -> Array:
        """The rare classes have equal logits, so their outer product is exact."""
        is_rare = jnp.arange(len(weight)) % 5 > 0
        weight -= lax.stop_gradient(jnp.where(is_rare[:, None], weight, 0))
        bias = jnp.where(is_rare, -20.0, 0.0)
        return ops.linear_cross_entropy(
            hidden, weight, labels, bias=bias, chunk_size=16, grad_tolerance=1e-6
        )

    head = _normal("float32", 40, 64), _normal("float32", 4099, 64, scale=1 / 32), _labels(40, 4099)
    yield Case("LM head", "linear_cross_entropy, with grad_tolerance", approximate, head, slack=8)


def _distillation() -> Iterator[Case]:
    def every_option(loss: Callable[..., Array], *operands: Array, **options: Any) -> Array:
        options |= {"temperature": 2.0, "softcap": 30.0, "teacher_softcap": 20.0}
        return loss(*operands[:-1], labels=operands[-1], **options)

    for beta, dtype, rows, vocab in (0, "bfloat16", 8, 50257), (0.5, "float32", 300, 100):
        name = f"distillation_loss, {dtype} [{rows}, {vocab}], beta {beta}"
        loss = functools.partial(every_option, ops.distillation_loss, beta=beta, reduction="none")
        logits = _normal(dtype, rows, vocab)
        yield Case("distillation", name, loss, [logits, logits, _labels(rows, vocab)])
    for beta, vocab in (0.5, 32003), (1, 4099):  # The first is too long to hold.
        shapes = [(6, 16), (vocab, 16), (6, 32), (vocab, 32)]
        yield Case(
            "distillation",
            f"linear_distillation_loss, {vocab} classes, beta {beta}",
            functools.partial(every_option, ops.linear_distillation_loss, beta=beta),
            [*(_normal("float32", *shape, scale=0.5) for shape in shapes), _labels(6, vocab)],
            slack=8,
        )


def _post_training() -> Iterator[Case]:
    def tempered(logits: Array, labels: Array, temperature: Array) -> Any:
        return ops.log_probs(logits, labels, temperature=temperature, return_entropy=True)

    def objective(token: ops.Token, advantage: Array) -> Array:
        return advantage * token.log_prob + token.entropy

    for group, rows, vocab in ("long rows", 8, 50257), ("short rows", 300, 100):
        operands = [_normal("bfloat16", rows, vocab), _labels(rows, vocab), _positive(rows)]
        yield Case(group, f"log_probs, bfloat16 [{rows}, {vocab}]", tempered, operands)
    head = [
        _normal("float32", 40, 64),
        _normal("float32", 4099, 64, scale=1 / 32),
        _labels(40, 4099),
    ]
    yield Case("LM head", "linear_log_probs", ops.linear_log_probs, head, slack=8)
    token_loss = functools.partial(ops.linear_token_loss, objective)
    yield Case("LM head", "linear_token_loss", token_loss, [*head, _positive(40)], slack=8)

    def adapted(hidden: Array, weight: Array, labels: Array, x: Array, b: Array) -> Array:
        logits = ops.LazyLogits(hidden, weight, low_rank=[(x, b)], chunk_size=16)
        return ops.token_loss(objective, logits, labels, 1.0)

    adapter = [_normal("float32", 40, 4), _normal("float32", 4099, 4, scale=1 / 8)]
    yield Case("LM head", "token_loss, with an adapter", adapted, [*head, *adapter], slack=8)


_ACTIVATIONS = """
    relu relu6 leaky_relu elu selu celu gelu mish silu sigmoid logsigmoid tanh tanhshrink hardtanh
    hardsigmoid hardswish hardshrink softshrink softsign softplus
"""
_ARITHMETIC = "add sub mul div pow mod fmod minimum maximum clip elem_sum elem_mean"
_COMPARISONS = "equal not_equal greater greater_equal less less_equal"


def _elementwise() -> Iterator[Case]:
    shape = 9, 771  # Several tiles, and a ragged last one.
    x, row = _normal("bfloat16", *shape), _normal("bfloat16", shape[1])
    for name in _ACTIVATIONS.split():
        yield Case("activations", name, getattr(ops, name), [x])
    yield Case("activations", "threshold", lambda x: ops.threshold(x, 0.5, -1.0), [x])
    yield Case("activations", "silu_gate", ops.silu_gate, [x, x])
    for name in _ARITHMETIC.split():
        yield Case("arithmetic", name, getattr(ops, name), [_positive(*shape)] * 2)
    for name in _COMPARISONS.split():
        yield Case("comparisons", name, getattr(ops, name), [x, row], backward=False)
    yield Case("masks", "where", ops.where, [_mask(*shape), x, x])
    fill = functools.partial(ops.masked_fill, value=-9.0)
    yield Case("masks", "masked_fill", fill, [x, _mask(shape[1])])


def _compaction() -> Iterator[Case]:
    size = 50_001
    x, mask = _normal("float32", size), _mask(size)
    select = functools.partial(ops.masked_select, size=size)
    yield Case("compaction", "count_true", ops.count_true, [mask], backward=False)
    yield Case("compaction", "masked_select", select, [x, mask])
    yield Case("compaction", "masked_scatter", ops.masked_scatter, [x, mask, x])


def _kept_rows() -> Iterator[Case]:
    def mlp(x: Array, mask: Array, up: Array, down: Array) -> Array:
        def layer(x: Array) -> Array:
            return ops.silu_gate(*jnp.split(x @ up, 2, -1)) @ down

        return ops.masked_map(layer, x, mask=mask, chunk_size=16)

    weights = _normal("float32", 32, 256, scale=1 / 8), _normal("float32", 128, 32, scale=1 / 8)
    operands = [_normal("float32", 3, 25, 32), _mask(3, 25), *weights]
    yield Case("kept rows", "masked_map, with a kernel in its loop", mlp, operands, slack=8)


def _buffers() -> Iterator[Case]:
    """Kernels whose operands and results XLA could place inside, or on top of, other arrays."""

    def shifted(hidden: Array, weight: Array, labels: Array) -> Array:
        return ops.cross_entropy((hidden @ weight.T)[:, :-1], labels[None, 1:])

    def answer(logits: Array, labels: Array) -> Array:
        return ops.log_probs(logits[:, 3:-1], labels[None])

    def scanned(logits: Array, labels: Array) -> Array:
        return lax.map(lambda x: ops.cross_entropy(ops.silu(x), labels), logits)

    def updated(logits: Array, labels: Array) -> Array:
        def update(i: Array, logits: Array) -> Array:
            return logits.at[i].set(ops.cross_entropy_and_grad(logits[i], labels)[1])

        return lax.fori_loop(0, len(logits), update, logits)

    def reused(logits: Array, labels: Array) -> tuple[Array, Array]:
        doubled = 2 * logits
        return ops.cross_entropy_and_grad(doubled, labels)[1], doubled

    def twice(x: Array) -> tuple[Array, Array]:
        positive = jnp.exp(x)
        return ops.cross_entropy_and_grad(positive, positive)

    def constant(logits: Array) -> Array:
        return ops.cross_entropy(logits, np.arange(4), class_weights=np.arange(1.0, 4100.0))

    def inserted(x: Array) -> Array:
        return x.at[:, 1:].set(ops.gelu(x[:, :-1]))

    # XLA fuses a slice whose size is a multiple of 256 bytes, whatever its offset.
    head = _normal("float32", 1, 9, 16), _normal("float32", 4096, 16, scale=1 / 8), _labels(9, 4096)
    sequence, x = _normal("float32", 1, 68, 4099), _normal("float32", 1, 65, 33)
    rows, labels = _normal("float32", 4, 4099), _labels(4, 4099)
    stack = [_normal("float32", 3, 4, 4112), labels]
    case = functools.partial(Case, "buffers")
    yield case("cross_entropy, shifted logits", shifted, head, slack=8)
    yield case("log_probs, a slice of the rows", answer, [sequence, _labels(64, 4099)])
    yield case("gelu, a slice", lambda x: ops.gelu(x[:, 1:]), [x])
    yield case("gelu, into a slice", inserted, [x])
    yield case("cross_entropy, scanned", scanned, stack)
    yield case("cross_entropy, constant operands", constant, [rows])
    yield case("cross_entropy_and_grad, updated in place", updated, stack, backward=False)
    yield case("cross_entropy_and_grad, logits used again", reused, [rows, labels], backward=False)
    small = _normal("float32", 4, 4099, scale=0.5)
    yield case("cross_entropy_and_grad, one array twice", twice, [small], backward=False)


CASES = [
    *_losses(),
    *_post_training(),
    *_distillation(),
    *_elementwise(),
    *_compaction(),
    *_kept_rows(),
    *_buffers(),
]


@jax.jit
def _largest_error(got: Array, want: Array) -> Array:
    if not is_float(want.dtype):
        return jnp.where((got == want).all(), 0, jnp.inf)
    info = jnp.finfo(want.dtype)
    got, want = (jnp.atleast_1d(x).astype(jnp.float32) for x in (got, want))
    # Terms cancel, so the row's mean counts too. Its maximum would hide a whole softmax.
    size = abs(want) + abs(want).mean(axis=-1, keepdims=True)
    allowed = max(2 * float(info.eps), 1e-4) * size + float(info.smallest_subnormal)
    errors = jnp.where(got == want, 0, abs(got - want) / allowed)
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def largest_error(got: Any, want: Any) -> float:
    """The worst element of two trees of arrays, as a multiple of the tolerance. NaN is infinite."""
    pairs = list(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True))
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return float("inf")
    return max(float(_largest_error(a, b)) for a, b in pairs)


def _cotangent(result: Array) -> Any:
    if not is_float(result.dtype):
        return np.zeros(result.shape, jax.dtypes.float0)
    return (np.arange(result.size).reshape(result.shape) % 7 / 4 + 0.5).astype(result.dtype)


def _results(case: Case, implementation: ops.Implementation, *operands: Array) -> Any:
    with ops.default_implementation(implementation), jax.default_matmul_precision("highest"):
        if not case.backward:
            return case.function(*operands)
        value, pullback = jax.vjp(case.function, *operands)
        gradients = pullback(jax.tree.map(_cotangent, value))
    return value, [x for x in gradients if is_float(x.dtype)]


def _error(case: Case, implementation: ops.Implementation) -> float:
    rng = np.random.default_rng(0)
    operands = [make(rng) for make in case.operands]
    got = jax.jit(functools.partial(_results, case, implementation))(*operands)
    want = jax.jit(functools.partial(_results, case, "reference"))(*operands)
    return largest_error(got, want) / case.slack


def _check_group(group: str, cases: Sequence[Case], implementation: ops.Implementation) -> bool:
    """Prints the group's row, and below it a line for each case that fails."""
    errors, failures = [], []
    for case in cases:
        try:
            errors.append(_error(case, implementation))
        except Exception as error:  # Whatever the compiler or the driver raises is a finding.
            failures.append(f"  {case.name}: {type(error).__name__}: {error}")
        else:
            if errors[-1] > 1:
                failures.append(f"  {case.name}: {errors[-1]:.3g} times the tolerance")
    worst, verdict = max(errors, default=float("nan")), "FAILED" if failures else "ok"
    print(f"{group:<14}{len(cases):>5}{worst:>20.2g}  {verdict}", *failures, sep="\n", flush=True)
    return not failures


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    groups = list(dict.fromkeys(case.group for case in CASES))
    parser = argparse.ArgumentParser(
        "python -m pallas_ops.check", description="Checks every op against its reference formula."
    )
    add = parser.add_argument
    add("--implementation", choices=dispatch.IMPLEMENTATIONS, help="check this, not the default")
    add("--only", nargs="+", choices=groups, default=groups, help="rows of the table")
    options = parser.parse_args(argv)

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    try:
        default, reason = dispatch.default_choice()
    except ValueError as error:
        parser.error(str(error))
    implementation = options.implementation or default
    print(f'This machine gets "{default}": {reason}\nChecking "{implementation}".\n')
    print(f"{'':<14}cases   error / tolerance", flush=True)
    passed = [
        _check_group(group, [case for case in CASES if case.group == group], implementation)
        for group in options.only
    ]
    print(f"\n{PASSED if all(passed) else FAILED}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
