"""Global, shared, local and constant memory, with every access checked, counted and logged."""

import numpy as np

from .parser import FIRST_BUFFER, LOCAL, REGION_SHIFT, SHARED, TABLES
from .races import AccessLog, Fault


def _elements(data, width):
    """The bytes of `data` as opaque elements, so that one index moves a whole access."""
    return data[: len(data) // width * width].view(f"V{width}")


class Memory:
    """The memory of one launch. Threads are numbered within the current batch of blocks."""

    def __init__(self, kernel, code, buffers, clocks, counts):
        self.kernel, self.code, self.clocks, self.counts = kernel, code, clocks, counts
        self.data = {TABLES: np.frombuffer(bytes(code.tables), np.uint8)}
        self.logs = {SHARED: AccessLog("shared memory", clocks, shared=True)}
        logs = [AccessLog(f"buffer {i}", clocks) for i in range(len(buffers))]
        for region, i in enumerate(kernel.parameters, FIRST_BUFFER):
            self.data[region] = buffers[i].reshape(-1).view(np.uint8)
            if buffers[i].flags.writeable:
                # An input and the output that is written over it are one array, with one log.
                self.logs[region] = next(
                    log for log, x in zip(logs, buffers, strict=True) if x is buffers[i]
                )
        self.shared_stride = -(-kernel.shared_bytes // 16) * 16

    def start_batch(self, first_block, blocks, barriers):
        self.first_thread, self.barriers = first_block * self.kernel.threads, barriers
        self.data[SHARED] = np.full(blocks * self.shared_stride, 0xFF, np.uint8)
        self.data[LOCAL] = np.zeros(blocks * self.kernel.threads * self.code.local_bytes, np.uint8)

    def end_batch(self):
        self.logs[SHARED].check()

    def end_launch(self):
        for log in self.logs.values():
            log.check()

    def load(self, threads, addresses, width):
        """Returns a row of bytes for each thread, and whether they came from a buffer."""
        elsewhere = abs(addresses - addresses[0]) >= 2 ** (REGION_SHIFT - 1)
        if elsewhere.any():  # A select between two loads can compile to a select of pointers.
            rows = np.empty((len(threads), width), np.uint8)
            for part in elsewhere, ~elsewhere:
                rows[part], is_buffer = self.load(threads[part], addresses[part], width)
            return rows, is_buffer
        region, offsets = self._locate(threads, addresses, width)
        self._note(region, threads, offsets, width, None)
        data = _elements(self.data[region], width)[offsets // width]
        return data.view(np.uint8).reshape(-1, width), region >= FIRST_BUFFER

    def store(self, threads, addresses, data):
        width = data.shape[1]
        region, offsets = self._locate(threads, addresses, width)
        if not self.data[region].flags.writeable:
            raise Fault(f"a write to {self._name(region)}, which is read-only")
        self._note(region, threads, offsets, width, data)
        _elements(self.data[region], width)[offsets // width] = data.view(f"V{width}")[:, 0]

    def _name(self, region):
        names = {SHARED: "shared memory", LOCAL: "local memory", TABLES: "a table"}
        return names.get(region) or f"buffer {self.kernel.parameters[region - FIRST_BUFFER]}"

    def _locate(self, threads, addresses, width):
        region = round(
            int(addresses[0]) / 2**REGION_SHIFT
        )  # The nearest: an offset can be negative.
        if region not in self.data:
            raise Fault(f"out of bounds: address {addresses[0]:#x} is in no buffer")
        offsets, size, base = addresses - (region << REGION_SHIFT), len(self.data[region]), 0
        if region == SHARED:
            size, base = (
                self.kernel.shared_bytes,
                threads // self.kernel.threads * self.shared_stride,
            )
        elif region == LOCAL:
            size, base = self.code.local_bytes, threads * self.code.local_bytes
        for offset in offsets.min(), offsets.max():
            if not 0 <= offset <= size - width:
                raise Fault(f"out of bounds: byte {offset} of {self._name(region)}, of size {size}")
        if np.bitwise_or.reduce(offsets) % width:
            raise Fault(f"misaligned {width}-byte access to {self._name(region)}")
        return region, offsets + base

    def _note(self, region, threads, offsets, width, data):
        if region >= FIRST_BUFFER:
            blocks = threads // self.kernel.threads
            distinct = np.count_nonzero((offsets[1:] != offsets[:-1]) | (blocks[1:] != blocks[:-1]))
            buffer = self.kernel.parameters[region - FIRST_BUFFER]
            direction = "load" if data is None else "store"
            self.counts.traffic[buffer, direction, width] += width * (1 + int(distinct))
        if log := self.logs.get(region):
            views = self.barriers.views[threads // 32]
            log.record(offsets, width, threads + self.first_thread, views, data)


class AsyncCopies:
    """`cp.async`: the data reaches shared memory only when its thread waits for it."""

    def __init__(self, threads, memory):
        self.memory, self.pending = memory, []
        self.committed = np.zeros(threads, int)

    def start(self, threads, targets, data):
        self.pending.append((threads, targets, data, self.committed[threads]))

    def commit(self, threads):
        self.committed[threads] += 1

    def wait(self, waiting, groups_left):
        """Completes all but the newest `groups_left` groups; with -1, uncommitted copies too."""
        pending, self.pending = self.pending, []
        for copy in pending:
            threads, targets, data, groups = copy
            done = np.isin(threads, waiting) & (groups < self.committed[threads] - groups_left)
            if done.any():
                self.memory.store(threads[done], targets[done], data[done])
            if not done.all():
                self.pending.append(tuple(x[~done] for x in copy))
