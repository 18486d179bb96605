"""Runs every thread of a batch of blocks at once. The threads furthest behind go first."""

import numpy as np

from . import arithmetic, warps
from .barriers import AT_WARP_MATES, RUNNING, Barriers
from .counts import Counts, LoadsInFlight
from .memory import AsyncCopies, Memory
from .parser import CARRY, REGION_SHIFT, SHARED, TYPES, literal, parse
from .races import Clocks, Fault

_BATCH_THREADS = 8192  # Enough to hide Python's cost for each instruction.
_BATCH_REGISTER_BYTES = 64 << 20
_MAX_STEPS = 5_000_000  # For one batch. No kernel that ends comes near it.
_WHOLE_WARP_OPS = {"bar", "barrier", *warps.OPS}
_CONTROL_OPS = {"bra", "bar", "barrier", "mbarrier", "cp"}  # These can change who runs next.


def execute(kernel, *buffers, blocks=None):
    """Runs `kernel`, or only the `blocks` given, and returns its `Counts`.

    `buffers` are contiguous NumPy arrays, the launch's inputs and then its outputs, updated in
    place. An aliased output is the same array as its input. Only the pages that the blocks touch
    are read, so `np.zeros` of many gigabytes is fine. Raises `Fault` for a bad access, a write to a
    read-only array, a race or a deadlock.
    """
    if not all(buffer.flags.c_contiguous for buffer in buffers):
        raise ValueError("execute: every buffer must be contiguous")
    blocks = np.arange(kernel.blocks) if blocks is None else np.array(blocks) % kernel.blocks
    machine = _Machine(kernel, buffers, len(blocks))
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), machine.batch):
            machine.run(first, blocks[first : first + machine.batch])
        machine.memory.end_launch()
    return machine.counts


def _selection(threads):
    """A slice if one will do: it indexes without copying."""
    first, last = int(threads[0]), int(threads[-1])
    return slice(first, last + 1) if last - first + 1 == len(threads) else threads


def _whole_warps(threads):
    return len(threads) % 32 == 0 and (threads[::32] | 31 == threads[31::32]).all()


class _Machine:
    """A register is a vector with an element for each thread.

    `decode_OP` turns an instruction into a function of the active threads, when first reached.
    """

    def __init__(self, kernel, buffers, blocks):
        self.kernel, self.code = kernel, parse(kernel.ptx)
        register_bytes = sum(dtype.itemsize for dtype in self.code.registers.values())
        threads = min(_BATCH_THREADS, _BATCH_REGISTER_BYTES // max(register_bytes, 1))
        self.batch = max(1, min(blocks, threads // kernel.threads))
        self.threads = np.arange(self.batch * kernel.threads)
        self.counts, self.clocks = Counts(blocks), Clocks(kernel.threads // 32)
        self.memory = Memory(kernel, self.code, buffers, self.clocks, self.counts)
        self.copies = AsyncCopies(len(self.threads), self.memory)
        self.in_flight = LoadsInFlight(len(self.threads), self.counts)
        self.steps = [None] * len(self.code.instructions)
        lane = self.threads % 32
        special = {
            "%tid.x": self.threads % kernel.threads,
            "%ntid.x": kernel.threads,
            "%ctaid.x": 0,
            "%nctaid.x": kernel.blocks,
            "%laneid": lane,
            "%lanemask_lt": (1 << lane) - 1,
            **{f"%{name}.{axis}": 0 for name in ("tid", "ctaid") for axis in "yz"},
            **{f"%{name}.{axis}": 1 for name in ("ntid", "nctaid") for axis in "yz"},
            "_": 0,
            CARRY: 0,
        }
        self.registers = {k: np.full(len(lane), v, np.uint32) for k, v in special.items()}

    def run(self, first, blocks):
        end, threads = len(self.steps), len(blocks) * self.kernel.threads
        self.registers["%ctaid.x"][:threads] = np.repeat(blocks, self.kernel.threads)
        self.barriers = Barriers(len(blocks), self.clocks)
        self.memory.start_batch(first, len(blocks), self.barriers)
        self.counters, steps = np.zeros(threads, np.int32), 0
        while True:
            ready = np.where(self.barriers.state == RUNNING, self.counters, end)
            if (position := int(ready.min())) == end:
                break
            here = ready == position
            ready[here] = end
            steps += self.run_together(np.flatnonzero(here), position, int(ready.min()))
            if steps > _MAX_STEPS:
                raise Fault("the kernel doesn't end")
        if (self.barriers.state != RUNNING).any():
            raise Fault("deadlock: some threads wait for others that never arrive")
        self.in_flight.wait(slice(None))
        self.memory.end_batch()

    def run_together(self, threads, start, others):
        """Runs until control flow, or until `others`, where more threads are ready to join."""
        active, whole = _selection(threads), _whole_warps(threads)
        for position in range(start, others):
            instruction = self.code.instructions[position]
            if not whole and instruction.op in _WHOLE_WARP_OPS:
                self.wait_for_warp_mates(threads, position)
                position -= 1
                break
            if is_control := instruction.op in _CONTROL_OPS:
                self.counters[active] = position + 1
            if self.in_flight.registers:
                self.in_flight.before(instruction, active)
            if self.steps[position] is None:
                self.steps[position] = self.decode(instruction)
            try:
                self.steps[position](active)
            except Fault as fault:
                raise Fault(f"{fault}, in `{' '.join(instruction.text.split())}`") from None
            if is_control:
                break
        else:
            self.counters[active] = others
        self.counts.instructions += len(threads) * (position + 1 - start)
        return position + 1 - start

    def wait_for_warp_mates(self, threads, position):
        self.counters[threads], self.barriers.state[threads] = position, AT_WARP_MATES
        waiting = (self.barriers.state == AT_WARP_MATES) & (self.counters == position)
        self.barriers.state.reshape(-1, 32)[waiting.reshape(-1, 32).all(axis=1)] = RUNNING

    def register(self, name):
        if name not in self.registers:
            size = self.code.registers[name].itemsize
            is_predicate = self.code.registers[name] == np.dtype(bool)
            self.registers[name] = np.zeros(len(self.threads), bool if is_predicate else f"u{size}")
        return self.registers[name]

    def source(self, name, kind):
        """A live view of a register, or a constant, as the PTX type `kind`."""
        dtype = TYPES[kind]
        if name[0] in "-0123456789":
            bits = np.array([literal(name)], np.uint64)
            value = bits != 0 if kind == "pred" else bits.view(dtype)[:1]
            return np.broadcast_to(value, len(self.threads))
        register = self.register(name)
        return register.view(dtype)[:: register.itemsize // dtype.itemsize]

    def target(self, name, kind):
        """A view to assign to. An integer is extended to the width of the register."""
        register, dtype = self.register(name), TYPES[kind]
        if register.itemsize == dtype.itemsize:
            return register.view(dtype)
        return register

    def address(self, operand, shared):
        base, *offset = operand
        base = self.source(base, "u32" if shared else "s64")
        offset = int(offset[0]) if offset else 0
        if shared:
            return lambda active: (
                base[active] + np.int64(offset) & 0xFFFFFFFF | SHARED << REGION_SHIFT
            )
        return lambda active: base[active] + offset

    def decode(self, instruction):
        step = getattr(self, f"decode_{instruction.op}", self.decode_computation)(instruction)
        if not instruction.guard:
            return step
        guard = self.source(instruction.guard.lstrip("!"), "pred")
        wanted = not instruction.guard.startswith("!")

        def guarded(active):
            if len(threads := self.threads[active][guard[active] == wanted]):
                step(_selection(threads))

        return guarded

    def decode_computation(self, instruction):
        family = warps if instruction.op in warps.OPS else arithmetic
        function, kinds, result = family.meaning(instruction)
        results, *operands = instruction.operands
        names = [name for operand in operands for name in operand]
        sources = [self.source(x, kinds[min(i, len(kinds) - 1)]) for i, x in enumerate(names)]
        targets = [self.target(name, result) for name in results]

        def compute(active):
            values = function(*[source[active] for source in sources])
            for target, value in zip(targets, values if targets[1:] else [values], strict=True):
                target[active] = value

        return compute

    def decode_cvta(self, instruction):
        [result], operand = instruction.operands
        target = self.target(result, "s64")
        address = self.address(operand, "shared" in instruction.modifiers)
        return lambda active: target.__setitem__(active, address(active))

    def decode_ld(self, instruction):
        results, operand, *_ = instruction.operands
        kind = instruction.modifiers[-1]
        address = self.address(operand, "shared" in instruction.modifiers)
        targets = [self.target(name, kind) for name in results]
        width = TYPES[kind].itemsize * len(targets)

        def load(active):
            data, is_global = self.memory.load(self.threads[active], address(active), width)
            for target, column in zip(targets, data.view(TYPES[kind]).T, strict=True):
                target[active] = column
            if is_global:
                self.in_flight.issue(active, width, results)

        return load

    def decode_st(self, instruction):
        operand, values, *_ = instruction.operands
        address = self.address(operand, "shared" in instruction.modifiers)
        sources = [self.source(name, instruction.modifiers[-1]) for name in values]

        def store(active):
            data = np.stack([source[active] for source in sources], axis=1).view(np.uint8)
            self.memory.store(self.threads[active], address(active), data)

        return store

    def decode_bra(self, instruction):
        target = self.code.labels[instruction.operands[0][0]]
        return lambda active: self.counters.__setitem__(active, target)

    def decode_fence(self, instruction):
        return lambda active: None

    decode_membar = decode_prefetch = decode_griddepcontrol = decode_fence

    def decode_trap(self, instruction):
        def trap(active):
            raise Fault("the kernel stopped itself")

        return trap

    def decode_bar(self, instruction):
        if "warp" in instruction.modifiers:
            return lambda active: self.barriers.sync_warps(self.threads[active])
        if "sync" not in instruction.modifiers:
            raise NotImplementedError(f"PTX instruction {instruction.text}")
        operands = [*instruction.operands, [str(self.kernel.threads)]]
        names, expected = (self.source(name, "s32") for [name] in operands[:2])
        return lambda active: self.barriers.sync(
            self.threads[active], names[active], int(expected[active][0])
        )

    decode_barrier = decode_bar

    def decode_mbarrier(self, instruction):
        action, operands = instruction.modifiers[0], instruction.operands
        if action not in ("init", "arrive", "try_wait") or "expect_tx" in instruction.modifiers:
            raise NotImplementedError(f"PTX instruction {instruction.text}")
        place, [number], *_ = *(operands if action == "init" else operands[1:]), ["1"]
        address, number = self.address(place, shared=True), self.source(number, "u32")

        def step(active):
            arguments = self.threads[active], address(active) & 0xFFFFFFFF, number[active]
            if action == "init":
                self.barriers.initialise(*arguments)
            elif action == "arrive":
                self.barriers.arrive(*arguments)
            else:
                self.register(operands[0][0])[active] = self.barriers.try_wait(*arguments)

        return step

    def decode_cp(self, instruction):
        action, operands = instruction.modifiers[1], instruction.operands
        if action in ("ca", "cg") and {operands[2]} == set(operands[2:]):
            target, source = self.address(operands[0], True), self.address(operands[1], False)
            width = int(operands[2][0])
        elif action == "mbarrier" and "noinc" in instruction.modifiers:
            target = self.address(operands[0], True)
        elif action not in ("commit_group", "wait_group", "wait_all"):
            raise NotImplementedError(f"PTX instruction {instruction.text}")

        def step(active):
            threads = self.threads[active]
            if action in ("ca", "cg"):
                data, _ = self.memory.load(threads, source(active), width)
                self.copies.start(threads, target(active), data)
                self.in_flight.issue(active, width)
            elif action == "commit_group":
                self.copies.commit(threads)
            else:
                self.copies.wait(threads, int(operands[0][0]) if action == "wait_group" else -1)
                self.in_flight.wait(active)
                if action == "mbarrier":
                    addresses = target(active) & 0xFFFFFFFF
                    self.barriers.arrive(threads, addresses, np.ones_like(threads))

        return step
