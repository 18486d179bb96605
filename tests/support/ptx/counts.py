"""What an execution cost."""

import collections
import dataclasses

import numpy as np


@dataclasses.dataclass
class Counts:
    """Totals over the blocks that were executed.

    Attributes:
      blocks: how many were executed.
      instructions: PTX instructions, once for each thread that reached them.
      traffic: global bytes by (buffer, "load" or "store", bytes per access). Neighbouring threads
        of a block that access one address in one instruction count once.
      bursts: global bytes loaded, by how many bytes the thread had asked for before it used any.
    """

    blocks: int = 0
    instructions: int = 0
    traffic: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    bursts: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def bytes(self, direction=None, *, buffer=None, width=None):
        """The traffic that matches every argument given."""
        wanted = buffer, direction, width
        return sum(
            count
            for key, count in self.traffic.items()
            if all(want in (None, got) for want, got in zip(wanted, key, strict=True))
        )

    @property
    def bytes_in_flight(self):
        """Per thread: half of all loaded bytes came in bursts at least this long."""
        lengths = sorted(self.bursts)
        totals = np.cumsum([self.bursts[length] for length in lengths])
        return lengths[np.searchsorted(totals, totals[-1] / 2)] if lengths else 0


class LoadsInFlight:
    """Follows loaded registers to their first use, in the order of the PTX.

    `ptxas` may hoist a load further, so this is a lower bound.
    """

    def __init__(self, threads, counts):
        self.registers, self.bytes, self.counts = set(), np.zeros(threads, int), counts

    def issue(self, active, width, registers=()):
        self.bytes[active] += width
        self.registers.update(registers)

    def wait(self, active):
        for length, threads in enumerate(np.bincount(self.bytes[active]).tolist()):
            if length and threads:
                self.counts.bursts[length] += length * threads
        self.bytes[active] = 0
        self.registers.clear()

    def before(self, instruction, active):
        results, *sources = instruction.operands or [()]
        if any(not self.registers.isdisjoint(names) for names in sources):
            if instruction.op == "mov":  # It only renames: the hardware doesn't wait.
                self.registers.update(results)
            else:
                self.wait(active)
