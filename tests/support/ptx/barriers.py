"""Named barriers and mbarriers: which threads wait, and what each warp has seen afterwards."""

import dataclasses

import numpy as np

from .races import Fault

RUNNING, AT_MBARRIER, AT_WARP_MATES = -1, -2, -3  # Any other state is a named barrier's number.


def _groups(keys, threads):
    """Yields each key with the threads that have it."""
    for key in np.unique(keys).tolist():
        yield key, threads[keys == key]


@dataclasses.dataclass
class _Mbarrier:
    expected: int
    gathering: np.ndarray  # The clock of the arrivals so far.
    completed: np.ndarray  # The clock of the last phase that completed.
    arrivals: int = 0


class Barriers:
    """The synchronisation of one batch of blocks."""

    def __init__(self, blocks, clocks):
        self.clocks, self.block_size = clocks, 32 * clocks.warps
        self.state = np.full(blocks * self.block_size, RUNNING, np.int8)
        self.views = np.zeros(blocks * clocks.warps, np.int32)
        self.mbarriers = {}

    def _meet(self, warps):
        self.views[warps] = self.clocks.view_of(self.clocks.release(warps, self.views[warps]))

    def sync_warps(self, threads):
        for warp in (threads[::32] // 32).reshape(-1, 1):
            self._meet(warp)

    def sync(self, threads, names, expected):
        """`threads` are whole warps. Each waits until `expected` threads are at its barrier."""
        self.state[threads] = names
        by_warp = self.state.reshape(-1, 32)
        [waiting] = np.nonzero(by_warp[:, 0] >= 0)
        arriving = set((threads[::32] // self.block_size * 16 + names[::32]).tolist())
        for key, warps in _groups(waiting // self.clocks.warps * 16 + by_warp[waiting, 0], waiting):
            if key in arriving and 32 * len(warps) >= expected:
                if 32 * len(warps) > expected:
                    raise Fault(f"{32 * len(warps)} threads at a barrier for {expected}")
                self._meet(warps)
                by_warp[warps] = RUNNING

    def _keys(self, threads, addresses):
        return threads // self.block_size << 32 | addresses

    def _mbarriers(self, threads, addresses):
        """Yields each mbarrier with the positions in `threads` of those that use it."""
        for key, users in _groups(self._keys(threads, addresses), np.arange(len(threads))):
            if key not in self.mbarriers:
                raise Fault("an mbarrier is used before it is initialised")
            yield self.mbarriers[key], users

    def initialise(self, threads, addresses, expected):
        start = self.clocks.history[0]
        for key, count in zip(self._keys(threads, addresses), expected, strict=True):
            self.mbarriers[int(key)] = _Mbarrier(int(count), start, start)

    def arrive(self, threads, addresses, counts):
        for barrier, users in self._mbarriers(threads, addresses):
            warps, phase = threads[users] // 32, barrier.arrivals // barrier.expected
            clock = self.clocks.release(warps, self.views[warps])
            barrier.gathering = np.maximum(barrier.gathering, clock)
            barrier.arrivals += int(counts[users].sum())
            if barrier.arrivals // barrier.expected > phase:
                barrier.completed = barrier.gathering
                self.state[self.state == AT_MBARRIER] = RUNNING  # They all try again.

    def try_wait(self, threads, addresses, parities):
        """Whether each thread's phase is complete. The others sleep until some phase completes."""
        passed = np.zeros(len(threads), bool)
        for barrier, users in self._mbarriers(threads, addresses):
            passed[users] = barrier.arrivals // barrier.expected % 2 != parities[users]
            warps = np.unique(threads[users][passed[users]] // 32)
            for view, alike in _groups(self.views[warps], warps):
                clock = np.maximum(self.clocks.history[view], barrier.completed)
                self.views[alike] = self.clocks.view_of(clock)
        self.state[threads[~passed]] = AT_MBARRIER
        return passed
