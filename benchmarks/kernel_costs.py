"""What each kernel costs on an H100, counted from its compiled code. Needs no GPU.

    python benchmarks/kernel_costs.py [--only TEXT]

Our figures come from executing a few blocks of each kernel's PTX and scaling to the grid. XLA's
bytes are what its fusions read and write; its code isn't executed, so some columns are blank.

    launches   kernels, fusions and copies in the program
    bytes      global loads and stores for each element; ours include those that a cache serves
    widest     the widest access, in bytes
    16-byte    the share of the bytes that move in 16-byte accesses
    instr      PTX instructions for each element
    registers  for each thread; for XLA, the most of any of its kernels, as with the spills
    spills     bytes of registers that spill to memory
    shared     KB of shared memory for each block
    resident   blocks that fit on one multiprocessor
    in flight  KB of loads that those blocks issue before they use any; 16 fills the bus
    temp       MB of temporaries
"""

import os
import re
import sys
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("JAX_PLATFORMS", "cpu")
sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from benchmarks import head_costs, rivals
from benchmarks.cases import Function
from tests import support
from tests.support.hlo import count_bytes

SAMPLED_BLOCKS = 8  # Consecutive rows of an odd length meet every alignment.
LONG_ROWS = (128, 151936), (4096, 32000), (4096, 50257), (8192, 128256), (2048, 262144)
SHORT_ROWS = (65536, 1000), (65536, 10)
COLUMNS = re.findall(r"^    (\S+(?: \S+)?)  ", __doc__, re.MULTILINE)


class Work(NamedTuple):
    title: str
    arguments: tuple[jax.ShapeDtypeStruct, ...]  # Costs are for each element of the first.
    floor: float  # Bytes for each element, if everything is read once and written once.
    ours: dict[str, Function]
    xla: dict[str, Function]
    donate: tuple[int, ...] = ()
    contents: Callable[[str], dict[int, np.ndarray]] = lambda kernel: {}  # Other buffers are zeros.


def array(dtype: jax.typing.DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def vjp(function: Function) -> Function:
    return lambda cotangent, *operands: jax.vjp(function, *operands)[1](cotangent)


def half_selected(kernel: str) -> dict[int, np.ndarray]:
    """What each compaction kernel finds in its buffers when a random half is selected."""
    tile = pallas_ops.Tuning().compaction_tile
    mask = np.random.default_rng(0).random((SAMPLED_BLOCKS, tile)) < 0.5
    counts = mask.sum(axis=1, dtype=np.int32)
    starts = counts.cumsum(dtype=np.int32) - counts
    moves = {"select_tile": {0: mask, 3: counts, 4: starts}, "scatter_tile": {0: mask, 3: starts}}
    return moves.get(kernel, {})


def catalogue() -> Iterator[Work]:
    for rows, vocab in LONG_ROWS + SHORT_ROWS:
        yield Work(
            f"cross-entropy, loss and gradient, bfloat16 [{rows}, {vocab}]",
            (array(jnp.bfloat16, rows, vocab), array(jnp.int32, rows)),
            4 + 8 / vocab,
            {
                "cross_entropy_and_grad": pallas_ops.cross_entropy_and_grad,
                "grad(cross_entropy)": jax.value_and_grad(pallas_ops.cross_entropy),
            },
            {
                "XLA, optax": jax.value_and_grad(rivals.optax_cross_entropy),
                "XLA, handwritten": rivals.cross_entropy_and_grad,
            },
            donate=(0,),
        )
    yield Work(
        "cross-entropy with softcap=30, loss and gradient, bfloat16 [8192, 128256]",
        (array(jnp.bfloat16, 8192, 128256), array(jnp.int32, 8192)),
        4,
        {"ours": partial(pallas_ops.cross_entropy_and_grad, softcap=30.0)},
        {},
        donate=(0,),
    )
    for beta in 0.0, 0.5:
        loss = partial(pallas_ops.distillation_loss, beta=beta)
        yield Work(
            f"distillation at beta {beta}, loss and gradient, bfloat16 [4096, 128256]",
            (array(jnp.bfloat16, 4096, 128256),) * 2,
            6,
            {"ours": jax.value_and_grad(loss)},
            {"XLA": jax.value_and_grad(partial(rivals.distillation, beta=beta))},
            donate=(0,),
        )
    x, ours, xla = array(jnp.bfloat16, 8192, 14336), pallas_ops.silu_gate, rivals.silu_gate
    yield Work("silu_gate, bfloat16 [8192, 14336]", (x, x), 6, {"ours": ours}, {"XLA": xla})
    yield Work("silu_gate, backward", (x,) * 3, 10, {"ours": vjp(ours)}, {"XLA": vjp(xla)})
    yield Work(
        "masked_fill, bfloat16 [8, 32, 2048, 2048] by a mask [2048, 2048]",
        (array(jnp.bfloat16, 8, 32, 2048, 2048), array(bool, 2048, 2048)),
        4,
        {"ours": partial(pallas_ops.masked_fill, value=-np.inf)},
        {"XLA": partial(rivals.masked_fill, value=-np.inf)},
    )
    x, mask = array(jnp.float32, 2**24), array(bool, 2**24)
    yield Work("count_true, [2^24]", (mask,), 1, {"ours": pallas_ops.count_true}, {"XLA": jnp.sum})
    yield Work(
        "masked_select, half of float32 [2^24], padded to the same size",
        (x, mask),
        9,
        {"ours": partial(pallas_ops.masked_select, size=x.size)},
        {"XLA, scatter": rivals.select_by_scatter, "XLA, nonzero": rivals.select_by_nonzero},
        contents=half_selected,
    )
    yield Work(
        "masked_scatter, half of float32 [2^24]",
        (x, mask, x),
        11,
        {"ours": pallas_ops.masked_scatter},
        {"XLA": rivals.masked_scatter},
        contents=half_selected,
    )


def print_row(name: str, cells: dict[str, int | str]) -> None:
    row = "".join(f"{cells.get(column, ''):>10}" for column in COLUMNS)
    print(f"  {name:<26}{row}".rstrip(), flush=True)


def program_cells(program: support.Program) -> dict[str, int | str]:
    return {"launches": program.launches, "temp": f"{program.memory.temp_size_in_bytes / 1e6:.2f}"}


def sample(work: Work, kernel: support.Kernel) -> support.Counts:
    """Executes the first blocks. No buffer is larger than the largest argument."""
    largest = max(x.size * x.dtype.itemsize for x in work.arguments)
    buffers = [np.zeros(largest, np.uint8) for _ in range(max(kernel.parameters) + 1)]
    for position, values in work.contents(kernel.name).items():
        buffers[position][: values.nbytes] = values.reshape(-1).view(np.uint8)
    return support.execute(kernel, *buffers, blocks=range(min(kernel.blocks, SAMPLED_BLOCKS)))


def report_ours(work: Work, name: str, function: Function) -> None:
    program = support.compile_for_gpu(function, *work.arguments, donate_argnums=work.donate)
    rows, total_bytes, total_instructions = [], 0.0, 0.0
    for kernel in program.kernels:
        counts = sample(work, kernel)
        scale = kernel.blocks / counts.blocks / work.arguments[0].size
        total_bytes += scale * counts.bytes()
        total_instructions += scale * counts.instructions
        in_flight = counts.bytes_in_flight * kernel.threads * kernel.resident_blocks
        cells = {
            "bytes": f"{scale * counts.bytes():.2f}",
            "widest": max(width for _, _, width in counts.traffic),
            "16-byte": f"{counts.bytes(width=16) / counts.bytes():.0%}",
            "instr": f"{scale * counts.instructions:.1f}",
            "registers": kernel.registers,
            "spills": kernel.spill_bytes,
            "shared": f"{kernel.shared_bytes / 1024:.0f}",
            "resident": kernel.resident_blocks,
            "in flight": f"{in_flight / 1024:.0f}",
        }
        rows.append((f"  {kernel.name}", cells))
    if len(rows) == 1:
        print_row(name, program_cells(program) | cells)
        return
    totals = {"bytes": f"{total_bytes:.2f}", "instr": f"{total_instructions:.1f}"}
    for row in (name, program_cells(program) | totals), *rows:
        print_row(*row)


def report_xla(work: Work, name: str, function: Function) -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = support.compile_for_gpu(
            function,
            *work.arguments,
            donate_argnums=work.donate,
            compiler_options={"xla_dump_to": folder},
        )
        modules = [path.read_text() for path in Path(folder).glob("*.ptx")]
    kernels = [support.Kernel(name, ptx, 0, 0, 0, ()) for ptx in modules if ".entry" in ptx]
    cells = {
        "bytes": f"{count_bytes(program.hlo) / work.arguments[0].size:.2f}",
        "widest": max(max(kernel.widths("ld") + kernel.widths("st")) for kernel in kernels),
        "registers": max(kernel.registers for kernel in kernels),
        "spills": max(kernel.spill_bytes for kernel in kernels),
    }
    print_row(name, program_cells(program) | cells)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the work whose title contains this text")
    only = parser.parse_args().only
    if reason := support.gpu_compiler.missing_compiler():
        sys.exit(f'{reason}: pip install -e ".[test]"')
    chosen, with_head = [x for x in catalogue() if only in x.title], only in head_costs.TITLE
    if not chosen and not with_head:
        parser.error(f"no title contains {only!r}")
    print(f"Counted from code compiled for an H100 with JAX {jax.__version__}; nothing is timed.")
    for work in chosen:
        print(f"\n{work.title} (floor: {work.floor:.3g} bytes)")
        print_row("", dict(zip(COLUMNS, COLUMNS, strict=True)))
        for name, function in work.ours.items():
            report_ours(work, name, function)
        for name, function in work.xla.items():
            report_xla(work, name, function)
    if with_head:
        print()
        head_costs.main([])


if __name__ == "__main__":
    main()
