"""The work that `run.py` and `benchmarks.gpu` check and time: each op with its rivals."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import pallas_ops
from benchmarks import rivals

if TYPE_CHECKING:
    from torch import Tensor

Tree: TypeAlias = Array | Sequence["Tree"]
Function: TypeAlias = Callable[..., Tree]
TorchFunction: TypeAlias = Callable[..., "Tensor"]
Sweep: TypeAlias = Mapping[str, tuple[int, ...]]  # Fields of `Tuning`, or an op's own arguments.

ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "mish", "silu", "sigmoid"),
    *("logsigmoid", "tanh", "tanhshrink", "hardtanh", "hardsigmoid", "hardswish", "hardshrink"),
    *("softshrink", "softsign", "softplus"),
)
BINARY = (
    *("add", "sub", "mul", "div", "pow", "mod", "fmod", "minimum", "maximum", "elem_sum"),
    *("elem_mean", "equal", "not_equal", "greater", "greater_equal", "less", "less_equal"),
)
TORCH_NAMES = {"mod": "remainder", "equal": "eq", "elem_sum": "add"}
ROW_SWEEP = {
    "row_loads_per_thread": (2, 4, 8),
    "row_warpgroups": (1, 2, 3, 4),
    "row_held_bytes": (0, 96 << 10),
}
# Random values repeat with this period, which fills gigabytes quickly. It is prime, so rows differ,
# and an offset that wraps at a power of two finds another value.
PERIOD = 4_194_301


@dataclasses.dataclass(frozen=True)
class Case:
    """Each of `ours` is checked against the reference. The first rival is the baseline."""

    title: str
    inputs: Callable[[], tuple[Array, ...]]
    ours: dict[str, Function]
    rivals: dict[str, Function] = dataclasses.field(default_factory=dict)
    torch: TorchFunction | None = None  # Takes the `torch` module, then the inputs.
    liger: TorchFunction | None = None  # Takes Liger's `functional` module, then the inputs.
    torch_gradients: int = 0  # How many leading inputs PyTorch differentiates with respect to.
    donate: bool = False  # Whether the first input is donated.
    compile_torch: bool = True  # Whether `torch.compile` is worth the time that it takes.
    memory_bound: bool = True  # Whether a copy of the first input is a ceiling worth showing.
    rowwise: bool = False  # Whether all inputs and results can be cut along their first axis.
    tolerance_factor: float = 1
    sweep: Sweep = dataclasses.field(default_factory=dict)
    cpu_rounds: int = 21  # Fewer where a call takes seconds.


_repeat = jax.jit(jnp.resize, static_argnums=1)


def _random(shape: tuple[int, ...], dtype: DTypeLike, draw: Callable[[int], np.ndarray]) -> Array:
    values = draw(min(math.prod(shape), PERIOD)).astype(jnp.dtype(dtype))
    return jax.device_put(values.reshape(shape)) if values.size < PERIOD else _repeat(values, shape)


def normal(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0, scale: float = 1) -> Array:
    return _random(shape, dtype, lambda n: np.random.default_rng(seed).normal(0, scale, n))


def positive(shape: tuple[int, ...], dtype: DTypeLike, seed: int) -> Array:
    """Valid as a divisor, and as the base of a power."""
    return _random(shape, dtype, lambda n: np.random.default_rng(seed).uniform(0.5, 4, n))


def half_true(shape: tuple[int, ...]) -> Array:
    return _random(shape, bool, lambda n: np.random.default_rng(9).random(n) < 0.5)


def _labels(rows: int, vocab: int, masked: int = 0) -> Array:
    labels = np.random.default_rng(1).integers(0, vocab, rows, np.int32)
    labels[:masked] = rivals.IGNORE
    return jax.device_put(labels)


def labelled(rows: int, vocab: int, dtype: DTypeLike) -> tuple[Array, Array]:
    return normal((rows, vocab), dtype), _labels(rows, vocab)


def logits_shapes(shrink: int) -> list[tuple[int, int, str]]:
    shapes = (1024, 50257), (128, 151936)
    return [(max(r // shrink, 1), v, dtype) for r, v in shapes for dtype in ("float32", "bfloat16")]


def with_gradients(function: Function) -> Function:
    """The value and the gradients of the float operands, for a cotangent that is the value."""

    def step(*operands: Array) -> Tree:
        value, pullback = jax.vjp(function, *operands)
        return value, [x for x in pullback(value) if x.dtype != jax.dtypes.float0]

    return step


def _torch_loss(torch: ModuleType, logits: "Tensor", labels: "Tensor") -> "Tensor":
    return torch.nn.functional.cross_entropy(logits.float(), labels.long())


def _loss_and_grad(logits: Array, labels: Array) -> tuple[Array, Array]:
    losses, gradient = pallas_ops.cross_entropy_and_grad(logits, labels, scale=1 / len(labels))
    return losses.mean(), gradient


def _liger_loss(liger: ModuleType, logits: "Tensor", labels: "Tensor") -> "Tensor":
    """Liger at its fastest writes over the logits, which its later releases do only if asked."""
    can_ask = "in_place" in inspect.signature(liger.liger_cross_entropy).parameters
    options = {"in_place": True} if can_ask else {}
    return liger.liger_cross_entropy(logits, labels.long(), **options)


def loss(rows: int, vocab: int, dtype: str) -> Case:
    return Case(
        f"cross_entropy, loss and gradient, {dtype} [{rows}, {vocab}]",
        partial(labelled, rows, vocab, dtype),
        {
            "value_and_grad(cross_entropy)": jax.value_and_grad(pallas_ops.cross_entropy),
            "cross_entropy_and_grad": _loss_and_grad,
        },
        {
            "optax": jax.value_and_grad(rivals.optax_cross_entropy),
            "plain XLA": rivals.cross_entropy_and_grad,
        },
        _torch_loss,
        _liger_loss,
        torch_gradients=1,
        donate=True,
        sweep=ROW_SWEEP,
        cpu_rounds=15,
    )


def row_losses(rows: int, vocab: int, dtype: str, **options: float) -> Case:
    """With no mean, so that the reference can take a block of rows at a time."""

    def by_vjp(logits: Array, labels: Array) -> tuple[Array, Array]:
        per_row = partial(pallas_ops.cross_entropy, reduction="none", **options)
        losses, pullback = jax.vjp(lambda logits: per_row(logits, labels), logits)
        return losses, pullback((labels % 7 + 1).astype(losses.dtype))[0]

    return Case(
        ", ".join([f"cross_entropy of each row, {dtype} [{rows}, {vocab}]", *options]),
        partial(labelled, rows, vocab, dtype),
        {
            "vjp(cross_entropy)": by_vjp,
            "cross_entropy_and_grad": partial(pallas_ops.cross_entropy_and_grad, **options),
        },
        donate=True,
        rowwise=True,
    )


def _hidden_and_weight(
    tokens: int, width: int, vocab: int, dtype: str, seed: int = 0
) -> tuple[Array, Array]:
    # Small logits: rounding one of 4 to bfloat16 would move its probability by 1.6%.
    weight = normal((vocab, width), dtype, seed + 2, 0.5 * width**-0.5)
    return normal((tokens, width), dtype, seed), weight


def _head_step(loss: Function, **options: float) -> Function:
    return jax.value_and_grad(partial(loss, **options), argnums=(0, 1))


def head(tokens: int, width: int, vocab: int, dtype: str, masked: int = 0) -> Case:
    return Case(
        f"linear_cross_entropy, {tokens} tokens ({masked} masked), H={width}, V={vocab}, {dtype}",
        lambda: (*_hidden_and_weight(tokens, width, vocab, dtype), _labels(tokens, vocab, masked)),
        {"ours": _head_step(pallas_ops.linear_cross_entropy)},
        {
            "optax": _head_step(rivals.optax_linear_cross_entropy),
            "plain XLA": _head_step(rivals.plain_linear_cross_entropy),
            "chunked JAX": _head_step(rivals.chunked_linear_cross_entropy),
            "custom_vjp": _head_step(rivals.three_matmul_cross_entropy),
        },
        lambda torch, hidden, weight, labels: _torch_loss(torch, hidden @ weight.T, labels),
        lambda liger, hidden, weight, labels: liger.liger_fused_linear_cross_entropy(
            hidden, weight, labels.long()
        ),
        torch_gradients=2,
        compile_torch=False,
        memory_bound=False,
        tolerance_factor=64 if dtype == "float32" else 8,  # Matmuls round, float32 to TF32.
        sweep={"chunk_size": tuple(tokens >> n for n in (1, 0, 2, 3, 4) if tokens >> n)},
        cpu_rounds=5,
    )


def peaked_head(tokens: int, width: int, vocab: int, dtype: str) -> Case:
    """A quarter of the classes, in no order, are likely. The rest are a tail of rank one."""
    base = head(tokens, width, vocab, dtype)

    def inputs() -> tuple[Array, ...]:
        hidden, weight, labels = base.inputs()
        order = jnp.asarray(np.random.default_rng(2).permutation(vocab), jnp.int32)
        likely = max(vocab // 4 - vocab // 100, 1)
        weight = weight.at[:, 0].set(0).at[order[likely:]].set(0).at[order[likely:], 0].set(-16)
        return hidden.at[:, 0].set(1), weight, order[labels % likely]

    return dataclasses.replace(
        base,
        title=f"{base.title}, grad_tolerance with a quarter of the classes",
        inputs=inputs,
        ours={"ours": _head_step(pallas_ops.linear_cross_entropy, grad_tolerance=1e-4)},
        rivals={"exact": base.ours["ours"], "custom_vjp": base.rivals["custom_vjp"]},
        torch=None,
        liger=None,
    )


def grpo(tokens: int, width: int, vocab: int, dtype: str, masked: int = 0) -> Case:
    base = head(tokens, width, vocab, dtype, masked)

    def inputs() -> tuple[Array, ...]:
        # Ratios stay away from the clip, where rounding could decide whether there is a gradient.
        old_log_probs = jnp.full(tokens, 5 - math.log(vocab))
        return *base.inputs(), normal((tokens,), "float32", 3), old_log_probs

    def ours(*operands: Array) -> Array:
        return pallas_ops.linear_token_loss(lambda x, *xs: rivals.grpo(*x[:2], *xs), *operands)

    return dataclasses.replace(
        base,
        title=base.title.replace("linear_cross_entropy", "GRPO by linear_token_loss"),
        inputs=inputs,
        ours={"ours": _head_step(ours)},
        rivals={"chunked JAX": _head_step(rivals.chunked_grpo)},
        torch=None,
        liger=None,
    )


def log_probs(rows: int, vocab: int, dtype: str) -> Case:
    def step(logits: Array, labels: Array) -> Tree:
        options = {"temperature": 0.5 + labels % 3, "return_entropy": True}
        values, pullback = jax.vjp(lambda x: pallas_ops.log_probs(x, labels, **options), logits)
        return values, pullback(tuple(map(jnp.ones_like, values)))[0]

    title = f"log_probs and entropy, {dtype} [{rows}, {vocab}]"
    inputs = partial(labelled, rows, vocab, dtype)
    return Case(title, inputs, {"ours": step}, donate=True, rowwise=True)


def distillation(rows: int, vocab: int, dtype: str, beta: float) -> Case:
    def step(loss: Function) -> Function:
        return jax.value_and_grad(partial(loss, beta=beta))

    return Case(
        f"distillation_loss, beta {beta}, loss and gradient, {dtype} [{rows}, {vocab}]",
        lambda: (normal((rows, vocab), dtype), normal((rows, vocab), dtype, 1)),
        {"ours": step(pallas_ops.distillation_loss)},
        {"plain XLA": step(rivals.distillation)},
        donate=True,
        compile_torch=False,
        sweep=ROW_SWEEP,
        cpu_rounds=5,
    )


def distilled_head(tokens: int, width: int, vocab: int, dtype: str, beta: float) -> Case:
    model = partial(_hidden_and_weight, tokens, width, vocab, dtype)
    return Case(
        f"linear_distillation_loss, beta {beta}, {tokens} tokens, H={width}, V={vocab}, {dtype}",
        lambda: (*model(seed=0), *model(seed=1)),
        {"ours": _head_step(pallas_ops.linear_distillation_loss, beta=beta)},
        {"plain XLA": _head_step(rivals.linear_distillation, beta=beta)},
        compile_torch=False,
        memory_bound=False,
        tolerance_factor=64 if dtype == "float32" else 8,
        cpu_rounds=3,
    )


def padded_mlp(tokens: int, width: int, inner: int, dtype: str, masked: int) -> Case:
    def inputs() -> tuple[Array, ...]:
        shapes = (width, inner), (width, inner), (inner, width)
        weights = [normal(shape, dtype, i + 1, shape[0] ** -0.5) for i, shape in enumerate(shapes)]
        return normal((tokens, width), dtype), *weights, _labels(tokens, 2, masked) >= 0

    def ours(x: Array, *others: Array) -> Array:
        return pallas_ops.masked_map(lambda x: rivals.mlp(x, *others[:3]), x, mask=others[3])

    def dense(x: Array, *others: Array) -> Array:
        return jnp.where(others[3][:, None], rivals.mlp(x, *others[:3]), 0)

    # The barrier stands for the rest of a model, without which XLA would share the two passes.
    def step(function: Function) -> Function:
        return with_gradients(lambda *xs: jax.lax.optimization_barrier(function(*xs)))

    return Case(
        f"masked_map of a gated MLP, {tokens} tokens ({masked} masked), H={width}, {dtype}",
        inputs,
        {"ours": step(ours)},
        {"plain XLA": step(dense), "checkpointed": step(jax.checkpoint(dense))},
        memory_bound=False,
        tolerance_factor=64 if dtype == "float32" else 8,
        cpu_rounds=5,
    )


def _call_torch(name: str, torch: ModuleType, *operands: "Tensor | float") -> "Tensor":
    module = torch.nn.functional if name in (*ACTIVATIONS, "threshold") else torch
    return getattr(module, TORCH_NAMES.get(name, name))(*operands)


def gate(shape: tuple[int, int], dtype: str) -> Iterator[Case]:
    def pair() -> tuple[Array, Array]:
        return normal(shape, dtype), normal(shape, dtype, 1)

    sweep = {"elementwise_loads_per_thread": (1, 2, 4)}
    yield Case(
        f"silu_gate, {dtype} {list(shape)}",
        pair,
        {"ours": pallas_ops.silu_gate},
        {"plain XLA": rivals.silu_gate},
        lambda torch, a, b: torch.nn.functional.silu(a) * b,
        sweep=sweep,
    )
    yield Case(
        f"silu_gate, both gradients, {dtype} {list(shape)}",
        pair,
        {"ours": lambda a, b: jax.vjp(pallas_ops.silu_gate, a, b)[1](a)},
        {"plain XLA": lambda a, b: jax.vjp(rivals.silu_gate, a, b)[1](a)},
        sweep=sweep,
    )


def silu_gradient(shape: tuple[int, int], dtype: str) -> Case:
    """One operand and one result, the least memory that an elementwise op can need."""
    ours = {"ours": lambda x: jax.vjp(pallas_ops.silu, x)[1](x)}
    title = f"silu, gradient, {dtype} {list(shape)}"
    return Case(title, lambda: (normal(shape, dtype),), ours, rowwise=True)


def elementwise(shape: tuple[int, int], dtype: str) -> Iterator[Case]:
    def pair() -> tuple[Array, Array]:
        return positive(shape, dtype, 0), positive(shape, dtype, 1)

    def single() -> tuple[Array]:
        return (normal(shape, dtype),)

    def case(name: str, inputs: Function, *constants: float) -> Case:
        op = getattr(pallas_ops, name)
        return Case(
            f"{name}, {dtype} {list(shape)}",
            inputs,
            {"ours": lambda *xs: op(*xs, *constants)},
            {"plain XLA": lambda *xs: op(*xs, *constants, implementation="reference")},
            None if name == "elem_mean" else lambda *xs: _call_torch(name, *xs, *constants),
            compile_torch=False,
        )

    yield from (case(name, single) for name in ACTIVATIONS)
    yield case("threshold", single, 0.1, -1.0)
    yield case("clip", single, -1.0, 1.0)
    yield from (case(name, pair) for name in BINARY)
    yield case("where", lambda: (half_true(shape), *pair()))
    yield case("masked_fill", lambda: (*single(), half_true(shape[1:])), -1e4)


def compaction(size: int) -> Iterator[Case]:
    def inputs() -> tuple[Array, Array]:
        return normal((size,), jnp.float32), half_true((size,))

    case = partial(Case, compile_torch=False, sweep={"compaction_tile": (1024, 2048, 4096)})
    yield case(
        f"count_true, [{size}]",
        lambda: (half_true((size,)),),
        {"ours": pallas_ops.count_true},
        {"plain XLA": jnp.count_nonzero},
        lambda torch, mask: torch.count_nonzero(mask),
    )
    yield case(
        f"masked_select, half of float32 [{size}]",
        inputs,
        {"ours": partial(pallas_ops.masked_select, size=size)},
        {"nonzero and gather": rivals.select_by_nonzero, "plain XLA": rivals.select_by_scatter},
        lambda torch, x, mask: torch.masked_select(x, mask),
    )
    yield case(
        f"masked_scatter, half of float32 [{size}]",
        inputs,
        {"ours": lambda x, mask: pallas_ops.masked_scatter(x, mask, x)},
        {"plain XLA": lambda x, mask: rivals.masked_scatter(x, mask, x)},
        lambda torch, x, mask: x.masked_scatter(mask, x),
    )


def catalogue(on_gpu: bool, shrink: int) -> Iterator[Case]:
    """Every case, with `shrink` times fewer rows. A GPU needs more work than a CPU to be busy."""
    yield from (loss(*shape) for shape in logits_shapes(shrink))
    tokens = max(2048 // shrink, 2)
    for loss_of_head in head, grpo:
        yield from (loss_of_head(tokens, 576, 49152, "float32", n) for n in (0, tokens // 2))
    yield peaked_head(tokens, 576, 49152, "float32")
    yield from (head(max(few // shrink, 2), 576, 49152, "float32") for few in (64, 256))
    yield from (padded_mlp(2 * tokens, 576, 1536, "float32", n * tokens // 2) for n in (0, 2, 3))
    yield distillation(max(128 // shrink, 1), 49152, "float32", 0.5)
    yield distilled_head(max(tokens // 4, 2), 576, 49152, "float32", 0.0)
    rows, columns, dtype = (8192, 14336, "bfloat16") if on_gpu else (1024, 4096, "float32")
    for family in gate, elementwise:
        yield from family((max(rows // shrink, 1), columns), dtype)
    yield from compaction((2**26 if on_gpu else 2**22) // shrink)
