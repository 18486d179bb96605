"""Finds data races from a log of accesses, whatever order the threads happened to run in."""

from typing import NamedTuple

import numpy as np


class Fault(Exception):
    """The kernel did something that would crash, hang or give unreliable values on a GPU."""


class Clocks:
    """Vector clocks: for each warp, up to what time it has seen each other warp of its block.

    Time counts memory instructions. A `view` is a row of `history`, shared by the warps that have
    just met at a barrier.
    """

    def __init__(self, warps):
        self.warps, self.time = warps, 1
        self.history = [np.zeros(warps, np.int32)]

    def release(self, warps, views):
        """All that these warps of one block have done or seen so far."""
        clock = np.max([self.history[view] for view in set(views.tolist())], axis=0)
        clock[warps % self.warps] = self.time
        return clock

    def view_of(self, clock):
        self.history.append(clock)
        return len(self.history) - 1


class Accesses(NamedTuple):
    """One entry for each thread's access of up to 8 bytes."""

    address: np.ndarray
    value: np.ndarray
    width: np.ndarray
    is_write: np.ndarray
    thread: np.ndarray  # Numbered across the blocks that are executed.
    view: np.ndarray
    time: np.ndarray

    def take(self, index):
        return Accesses(*(column[index] for column in self))


def _join(parts):
    return Accesses(*map(np.concatenate, zip(*parts, strict=True)))


def _split_overlaps(log):
    """Halves wide accesses until any two accesses either coincide or don't overlap."""
    for width in 8, 4, 2:
        narrow = log.address[log.width < width] & -width
        if len(narrow) and (split := (log.width == width) & np.isin(log.address, narrow)).any():
            wide, half = log.take(split), width // 2
            low = wide._replace(width=wide.width // 2, value=wide.value % 256**half)
            high = low._replace(address=wide.address + half, value=wide.value >> 8 * half)
            log = _join([log.take(~split), low, high])
    return log


class AccessLog:
    """The accesses to one buffer, or to shared memory.

    Two accesses race if one is a write and no barrier orders them; writes of equal values don't.
    In shared memory the threads of a warp are taken to move together, and a read needs a write.
    """

    def __init__(self, name, clocks, *, shared=False):
        self.name, self.clocks, self.shared = name, clocks, shared
        self.parts, self.written = [], False

    def record(self, addresses, width, threads, views, data=None):
        """`data` is None for a read, else a row of `width` bytes for each thread."""
        piece, count = min(width, 8), len(addresses)
        self.written |= data is not None
        for i in range(width // piece):
            value = np.uint64(0) if data is None else data.view(f"u{piece}")[:, i].astype(np.uint64)
            columns = value, np.int8(piece), data is not None, threads, views, self.clocks.time
            self.parts.append(
                (addresses + i * piece, *(np.broadcast_to(x, count) for x in columns))
            )
        self.clocks.time += 1

    def check(self):
        """Compares each access with the write before it, and each read with the write after it."""
        parts, self.parts = self.parts, []
        if not parts or not (self.written or self.shared):
            return
        log = _split_overlaps(_join(parts))
        log = log.take(np.lexsort((log.time, log.address)))
        count = len(log.address)
        entries = np.arange(count)
        previous = np.maximum.accumulate(np.append(-1, np.where(log.is_write, entries, -1)[:-1]))
        following = np.minimum.accumulate(np.where(log.is_write, entries, count)[::-1])[::-1]
        addresses = np.append(log.address, -1)  # What both -1 and `count` find.
        after_write = addresses[previous] == log.address
        if self.shared and (unwritten := ~log.is_write & ~after_write).any():
            raise Fault(
                f"{self._describe(log, unwritten.argmax())} shared memory that is unwritten"
            )
        after_write &= ~log.is_write | (log.value != log.value[previous])
        before_write = ~log.is_write & (addresses[following] == log.address)
        self._require_order(log, previous[after_write], entries[after_write])
        self._require_order(log, entries[before_write], following[before_write])

    def _require_order(self, log, first, second):
        together = 32 if self.shared else 1
        apart = log.thread[first] // together != log.thread[second] // together
        if not apart.any():
            return
        first, second, warps = first[apart], second[apart], self.clocks.warps
        block, warp = np.divmod(log.thread[first] // 32, warps)
        seen = np.array(self.clocks.history)[log.view[second], warp] > log.time[first]
        if (racing := ~seen | (block != log.thread[second] // 32 // warps)).any():
            first, second = first[racing.argmax()], second[racing.argmax()]
            raise Fault(
                f"race at byte {log.address[first]} of {self.name}: {self._describe(log, first)} "
                f"and {self._describe(log, second)}, with no barrier between"
            )

    def _describe(self, log, entry):
        block, thread = divmod(log.thread[entry], 32 * self.clocks.warps)
        return f"thread {thread} of block {block} {'writes' if log.is_write[entry] else 'reads'}"
