"""Chooses how much the loops of the head and of `masked_map` take at once, by flops and bytes."""

import math
from typing import NamedTuple

ALIGNMENT = 128  # Matmuls are tiled in multiples of this.
MAX_PARTIAL_SIZES = 4  # The steps in which a chunk can be partly filled.
SYMBOLIC_CHUNK_SIZE = 1024  # The cost model needs real sizes.
STEP_SECONDS = 1e-4  # What a step of a loop takes besides its flops and bytes.


class Machine(NamedTuple):
    """What the cost model knows of a device."""

    flops_per_second: float
    flops_per_byte: float  # Below this, memory bounds a matmul.
    logits_bytes: int  # Temporaries of this size are too small to trade any time for.
    branch_seconds: float  # Skipping less work than this doesn't pay for the decision.
    class_block: int | None = None  # The most classes in one matmul for the weight's gradient.


# An H100 in bfloat16, at 750 TFLOP/s and 3 TB/s. A branch waits for the host.
ACCELERATOR = Machine(750e12, 250, 512 << 20, 1e-4)
# XLA packs the weight again for each matmul, and stores a matmul before it adds it to a sum:
# 6000 classes of that stay in cache.
CPU = Machine(1e11, 64, 128 << 20, 1e-2, class_block=6000)


class Problem(NamedTuple):
    """The sizes of one device's work."""

    rows: int
    vocab: int
    features: int
    logit_bytes: int  # For one class of one row, over every model.
    gradient_bytes: int  # For one element of the weight's gradient, or 0 if there is none.
    sum_bytes: int  # The same for the sum over chunks, or 0 if that is the gradient itself.
    devices: int  # That split the rows, and so share the weight's gradient afterwards.
    is_gathered: bool = False  # Whether the weight is a copy, whose place its gradient can take.


def _even(length: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    size = -(-length // -(-length // most))
    return min(size + -size % ALIGNMENT, most, length)


def _aligned(size: float) -> int:
    return max(int(size) // ALIGNMENT, 1) * ALIGNMENT


def rows_in_a_chunk(machine: Machine, problem: Problem) -> int:
    """Enough rows to hide the weight's traffic, or all of them if that takes no more memory.

    For each element of the weight, a chunk moves 12 bytes and each of its rows takes 6 flops.
    """
    row_bytes, elements = problem.vocab * problem.logit_bytes, problem.vocab * problem.features
    balanced = 2 * machine.flops_per_byte  # Rows whose flops take as long as that traffic.
    gradient_bytes = elements * problem.gradient_bytes
    # A sum is rounded after the last chunk. Until then, logits can have the gradient's place.
    spare_rows = gradient_bytes // problem.devices // row_bytes if problem.sum_bytes else 0
    most = max(spare_rows, balanced)
    if spare_rows < 4 * balanced:
        most = max(most, machine.logits_bytes / row_bytes)
    most = _aligned(min(most, 8 * balanced + ALIGNMENT))

    in_chunks = elements * problem.sum_bytes + (most * row_bytes if most > spare_rows else 0)
    at_once = problem.rows * row_bytes
    if problem.devices > 1 and problem.sum_bytes and not problem.is_gathered:
        at_once += gradient_bytes  # Until it is shared, it is a temporary too.
    return problem.rows if at_once <= in_chunks else _even(problem.rows, most)


def rows_in_a_map(
    machine: Machine, rows: int, row_flops: float, row_bytes: float, is_masked: bool
) -> int:
    """Enough rows to hide the weights' traffic, as for the head, and few enough to hold.

    `row_flops` are those of the forward pass. Half of the last chunk is wasted on average, so under
    a mask there are eight chunks if they can be that small.
    """
    balanced = 2 * machine.flops_per_byte
    least = max(balanced, STEP_SECONDS * machine.flops_per_second / max(3 * row_flops, 1))
    wanted = 8 * balanced + ALIGNMENT
    if is_masked:
        wanted = min(wanted, rows / 8)
    most = max(min(max(wanted, least), machine.logits_bytes / max(row_bytes, 1)), balanced)
    return _even(rows, _aligned(most + ALIGNMENT - 1))


def classes_in_a_block(machine: Machine, problem: Problem) -> int:
    """Enough classes to hide the traffic of `hidden`'s gradient, to which each block adds."""
    # That gradient and the kept rows are temporaries too, so the logits get less than a chunk's.
    fitting = 3 / 8 * machine.logits_bytes / (problem.rows * problem.logit_bytes)
    return _even(problem.vocab, _aligned(max(fitting, 8 * machine.flops_per_byte)))


def partial_sizes(machine: Machine, problem: Problem, rows: int, most: int) -> list[int]:
    """Up to `most` lengths that work on `rows` rows may have, so that it skips the dropped ones."""
    row_seconds = 6 * problem.vocab * problem.features / machine.flops_per_second
    least = max(machine.branch_seconds / row_seconds, machine.flops_per_byte)
    count = max(min(most, math.floor(rows / least)), 1)
    step = _aligned(-(-rows // count) + ALIGNMENT - 1)
    return [*range(step, rows, step), rows]
