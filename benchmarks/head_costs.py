"""What the LM-head loss costs on H100s, beside plain JAX and a chunked, checkpointed loss.

    python -m benchmarks.head_costs [--sweep | --compile-time]

Everything is counted from compiled code, in bfloat16 with both gradients, for one device. The time
is modelled from those counts at 750 TFLOP/s and 3 TB/s. Only the compiler is timed.
"""

import contextlib
import itertools
import math
import os
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator
from typing import NamedTuple

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops
from benchmarks import rivals
from benchmarks.cases import Function
from pallas_ops.losses.head import sparse
from tests import support
from tests.support.cost_model import Costs, costs

AXIS_TYPES = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
HEADS = (576, 49152), (2048, 128256), (4096, 128256), (3584, 262144)
SEQUENCES = 8
TITLE = "The LM-head loss"


class Case(NamedTuple):
    """On a mesh, the operands are laid out as Tunix lays them out."""

    tokens: int
    width: int = 4096
    vocab: int = 128256
    fsdp: int = 1
    tp: int = 1
    axes: str = "automatic"
    flax: bool = False  # Whether the head is stored as `[H, V]`.

    def __str__(self) -> str:
        title = f"{self.tokens} tokens, H = {self.width}, V = {self.vocab}"
        if self.fsdp * self.tp > 1:
            title += f", {self.axes} fsdp={self.fsdp} by tp={self.tp}"
        return title + ", Flax kernel" * self.flax

    def compile(self, loss: Function) -> support.Program:
        """The loss and both gradients, which are sharded as their operands are."""
        head = (self.vocab, self.width), P("tp", "fsdp")
        operands = [
            ((SEQUENCES, self.tokens // SEQUENCES, self.width), P("fsdp", None, "tp")),
            (head[0][::-1], P(*head[1][::-1])) if self.flax else head,
            ((SEQUENCES, self.tokens // SEQUENCES), P("fsdp")),
        ]
        mesh, options = None, {}
        if self.fsdp * self.tp > 1:
            devices = support.gpu_mesh(fsdp=self.fsdp, tp=self.tp).devices
            mesh = Mesh(devices, ("fsdp", "tp"), axis_types=AXIS_TYPES[self.axes])
            gradients = tuple(NamedSharding(mesh, spec) for _, spec in operands[:2])
            options["out_shardings"] = NamedSharding(mesh, P()), gradients
        types = [
            jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, spec))
            for (shape, spec), dtype in zip(operands, ["bfloat16"] * 2 + ["int32"], strict=True)
        ]

        def stored(hidden: Array, weight: Array, labels: Array) -> Array:
            return loss(hidden, weight.T if self.flax else weight, labels)

        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            return support.compile_for_gpu(jax.value_and_grad(stored, (0, 1)), *types, **options)

    def costs(self, loss: Function, *kept: float) -> list[Costs]:
        """For each share of the rows that is kept."""
        program = self.compile(loss)
        return [costs(program, math.ceil(self.tokens / self.fsdp * x)) for x in kept or [1]]

    def rival(self, loss: Function) -> Costs:
        """A rival gets automatic axes, since explicit ones would need its matmuls annotated."""

        def flat(hidden: Array, weight: Array, labels: Array) -> Array:
            return loss(hidden.reshape(-1, self.width), weight, labels.reshape(-1))

        return self._replace(axes="automatic").costs(flat)[0]


def of_logits(hidden: Array, weight: Array, labels: Array) -> Array:
    return pallas_ops.cross_entropy(hidden @ weight.T, labels)


def approximate(hidden: Array, weight: Array, labels: Array) -> Array:
    return pallas_ops.linear_cross_entropy(hidden, weight, labels, grad_tolerance=2e-3)


def quarter(vocab: int) -> int:
    """As many of the classes as come nearest to that, in whole blocks."""
    return sparse.BLOCKS // 4 * sparse.block_size(vocab)


def by_row(hidden: Array, weight: Array, labels: Array) -> Array:
    """A cotangent for each row, as a sequence-level objective gives."""
    losses = pallas_ops.linear_cross_entropy(hidden, weight, labels, reduction="none")
    return jnp.square(losses.sum(axis=1)).sum()


def sweep() -> Iterator[Case]:
    for (width, vocab), power in itertools.product(HEADS, range(8, 17)):
        yield Case(2**power, width, vocab)
    for (fsdp, tp), axes, flax in itertools.product(((8, 1), (2, 4), (1, 8)), AXIS_TYPES, (0, 1)):
        yield Case(16384, fsdp=fsdp, tp=tp, axes=axes, flax=bool(flax))


def print_row(name: str, x: Costs) -> None:
    figures = x.temporaries / 1e9, x.flops / 1e12, x.bytes / 1e9, x.exchanged / 1e9, x.seconds * 1e3
    print(f"  {name:<26}" + "".join(f"{figure:>14.2f}" for figure in figures), flush=True)


def report(case: Case, **others: Function) -> None:
    print(f"\n{case}")
    whole, half = case.costs(pallas_ops.linear_cross_entropy, 1, 0.5)
    print_row("linear_cross_entropy", whole)
    print_row("  half of them masked", half)
    for name, loss in others.items():
        print_row(name, case.costs(loss)[0])
    print_row("plain JAX", case.rival(rivals.plain_linear_cross_entropy))


def report_tolerance(case: Case) -> None:
    program = case.compile(approximate)
    for name, classes in ("a quarter", quarter(case.vocab)), ("every class", None):
        print_row(f"tolerance, {name}", costs(program, case.tokens, kept_classes=classes))


def report_compile_time(case: Case, rounds: int = 3) -> None:
    """CPU seconds to trace, lower and compile, with nothing cached."""

    def seconds(build: Callable[[], object]) -> float:
        jax.clear_caches()
        start = sum(os.times()[:4])  # With `ptxas`, a child.
        build()
        return sum(os.times()[:4]) - start

    builds = (
        lambda: case.compile(pallas_ops.linear_cross_entropy),
        lambda: case.rival(rivals.plain_linear_cross_entropy),
    )
    ours, plain = np.median([[*map(seconds, builds)] for _ in range(rounds)], axis=0)
    print(f"{case}: {ours:.1f} s, and plain JAX {plain:.1f} s: {ours / plain:.1f} times")


def report_distillation(case: Case) -> None:
    print(f"\nDistillation from a teacher as wide, {case}")
    head = [jax.ShapeDtypeStruct((n, case.width), "bfloat16") for n in (case.tokens, case.vocab)]
    losses = {"ours": pallas_ops.linear_distillation_loss, "plain JAX": rivals.linear_distillation}
    for name, loss in losses.items():
        program = support.compile_for_gpu(jax.value_and_grad(loss, (0, 1)), *head, *head)
        print_row(name, costs(program, case.tokens))


def main(arguments: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", action="store_true", help="every size, head and mesh")
    parser.add_argument("--compile-time", action="store_true", help="on one device and on eight")
    args = parser.parse_args(arguments)
    if args.compile_time:
        for case in Case(16384), Case(16384, fsdp=2, tp=4), Case(4096):
            report_compile_time(case)
        return
    columns = "temp GB", "TFLOP", "moved GB", "exchanged GB", "modelled ms"
    print(f"{TITLE:<28}" + "".join(f"{column:>14}" for column in columns))
    if args.sweep:
        for case in sweep():
            report(case)
        return
    extra_rows = {
        Case(16384): {'reduction="none"': by_row},
        Case(16384, fsdp=2, tp=4): {"cross_entropy of logits": of_logits},
    }
    sharded = Case(16384, fsdp=2, tp=4), Case(16384, fsdp=8)
    for case in *map(Case, (1024, 4096, 16384, 65536)), *sharded:
        report(case, **extra_rows.get(case, {}))
        if case.fsdp == 1:  # A scan over rows that are split would make the devices take turns.
            print_row("custom_vjp", case.rival(rivals.three_matmul_cross_entropy))
            print_row("chunked and checkpointed", case.rival(rivals.chunked_linear_cross_entropy))
            print_row("optax", case.rival(rivals.optax_linear_cross_entropy))
        if case == Case(16384):
            report_tolerance(case)
    for tokens in 16384, 65536:
        report_distillation(Case(tokens))


if __name__ == "__main__":
    main()
