"""Adds up the flops and bytes of one run of a program that XLA has compiled for a GPU.

The time that they imply is modelled, not measured: each launch takes as long as its flops or its
bytes need, whichever is longer. Exchanges between devices are counted, and take no time.
"""

import math
import re
import statistics
from typing import NamedTuple

import numpy as np

from . import hlo

FLOPS_PER_SECOND, BYTES_PER_SECOND = 750e12, 3e12


class Costs(NamedTuple):
    """For one device."""

    flops: float
    bytes: float
    exchanged: float  # The bytes that it sends, if collectives go round a ring.
    seconds: float
    temporaries: int


def costs(program, kept_rows=None, without=None, kept_classes=None):
    """`kept_rows`, of this device's, decides the loops and branches that skip dropped rows.

    `kept_classes` is how many `grad_tolerance` keeps exact, or None for all of them.
    What is under a name scope that contains `without` is left out.
    """
    [entry] = re.findall(r"^ENTRY (%[\w.-]+)", program.hlo, re.M)
    held = max((kernel.shared_bytes for kernel in program.kernels), default=0)
    totals = _Walk(hlo.parse(program.hlo), kept_rows, kept_classes, held, without).run(entry)
    return Costs(*totals, program.memory.temp_size_in_bytes)


def _shape(node):
    return [int(n) for n in re.search(r"\[([\d,]*)\]", node.types)[1].split(",") if n]


def _called(node, key):
    return re.findall(r"%[\w.-]+", re.search(rf"{key}=(\{{.*?\}}|\S+)", node.attributes)[1])


def _known_trips(node):
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', node.attributes)
    return found and int(found[1])


def _sizes(nodes, scope):
    """The numbers in the names of the scopes `scope_N` that these nodes are under."""
    return {int(n) for x in nodes.values() for n in re.findall(rf"{scope}_(\d+)/", x.attributes)}


def _group_size(attributes):
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if iota := re.match(r"\[\d+,(\d+)\]", groups):
        return int(iota[1])
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", groups))  # Axes of a mesh, or parts of them.
    axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", re.search(r"\{('.*?)\}", groups)[1])
    return math.prod(int(part or sizes[name]) for name, part in axes)


def _exchanged(nodes, node):
    op, size = node.op.removesuffix("-start"), sum(nodes[x].bytes for x in node.operands)
    if op == "collective-permute":
        return size
    if op not in ("all-gather", "all-reduce", "reduce-scatter", "all-to-all"):
        return 0
    devices = _group_size(node.attributes)
    return size * (devices - 1) * {"all-gather": 1, "all-reduce": 2 / devices}.get(op, 1 / devices)


class _Walk(NamedTuple):
    computations: dict
    kept_rows: int
    kept_classes: int | None
    held_bytes: int  # How much of a row a kernel keeps in shared memory.
    without: str | None

    def run(self, name):
        nodes, total = self.computations[name], np.zeros(4)
        for node in nodes.values():
            if self.without and self.without in node.attributes:
                continue
            if node.op == "while":
                total += self._trips(nodes, node) * self.run(*_called(node, "body"))
            elif node.op == "conditional":
                total += self.run(self._branch(node))
            elif node.op in ("async-start", "call"):
                total += self.run(*_called(node, "(?:calls|to_apply)"))
            flops = self._flops(nodes, node)
            moved = hlo.launch_bytes(self.computations, nodes, node) + self._reread(nodes, node)
            seconds = max(flops / FLOPS_PER_SECOND, moved / BYTES_PER_SECOND)
            total += flops, moved, _exchanged(nodes, node), seconds
        return total

    def _scope(self, loop):
        """A loop whose length is chosen on the device has its step in the name of its scope."""
        text = " ".join(x.attributes for x in self.computations[_called(loop, "body")[0]].values())
        found = re.findall(r'op_name="([^"]*/)?(\w+)_(\d+)/while/body/', text)
        if not found:
            return None
        caller, name, step = statistics.mode(found)  # Some nodes have moved out of inner loops.
        return caller, name, int(step)

    def _trips(self, nodes, loop):
        if trips := _known_trips(loop):
            return trips
        caller, name, step = self._scope(loop)
        if name == "all_classes":
            return self.kept_classes is None
        if name == "classes_by":
            return math.ceil((self.kept_classes or 0) / step)
        if name == "masked_map_by":
            return math.ceil(self.kept_rows / step)
        scopes = filter(None, (self._scope(x) for x in nodes.values() if x.op == "while"))
        own = [(name, step) for other, name, step in scopes if other == caller]
        if name == "rows":
            return step == min(size for _, size in own if size >= self.kept_rows)
        steps = dict(own)
        size, piece = steps["chunks_of"], steps.get("rest_by", steps["chunks_of"])
        chunks = (self.kept_rows + size - 1 - (size - 1) // piece * piece) // size
        rest = max(self.kept_rows - chunks * size, 0)
        return chunks if name == "chunks_of" else math.ceil(rest / piece)

    def _branch(self, node):
        names = _called(node, "branch_computations")
        return next(x for x in names if max(_sizes(self.computations[x], "rows")) >= self.kept_rows)

    def _reread(self, nodes, node):
        """A kernel that makes both passes reads again what shared memory can't hold."""
        if node.op != "custom-call" or "_and_grad" not in node.attributes:
            return 0
        rows = next(nodes[x].elements for x in node.operands if "s32" in nodes[x].types)
        size = max(nodes[x].elements for x in node.operands)
        logits = sum(nodes[x].bytes for x in node.operands if nodes[x].elements == size)
        return max(logits - rows * self.held_bytes, 0)

    def _flops(self, nodes, node):
        if node.op == "fusion":
            inner = self.computations[hlo.callee(node)]
            return sum(self._flops(inner, x) for x in inner.values())
        if node.op != "dot" and "__cublas" not in node.attributes:
            return 0
        pattern = r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)'
        axes = re.findall(r"\d+", re.search(pattern, node.attributes)[1])
        inner = math.prod(_shape(nodes[node.operands[0]])[int(axis)] for axis in axes)
        return 2 * inner * math.prod(_shape(node))
