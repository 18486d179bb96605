"""Counts launches and memory traffic in the text of a program that XLA has compiled for a GPU."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?(%[\w.-]+) .*\{$((?s:.*?))^\}", re.M)
_NODE = re.compile(r"^\s+(?:ROOT )?(%[\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(.*)", re.M)
_LAUNCHES = {"fusion", "custom-call", "copy", "sort"}
_READ_EVERYTHING = {"reduce", "reduce-window", "dot", "fusion", "scatter", "tuple"}


class _Node(NamedTuple):
    op: str
    elements: int
    bytes: int
    operands: list[str]
    attributes: str


def _parse(hlo):
    """The nodes of each computation by name, operands before their users."""

    def node(shapes, op, operands, attributes):
        arrays = [
            (math.prod(map(int, filter(None, sizes.split(",")))), int(bits or 8) // 8)
            for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
        ]
        elements, size = sum(n for n, _ in arrays), sum(n * width for n, width in arrays)
        return _Node(op, elements, size, re.findall(r"%[\w.-]+", operands), attributes)

    return {
        computation: {name: node(*rest) for name, *rest in _NODE.findall(body)}
        for computation, body in _COMPUTATION.findall(hlo)
    }


def _callee(node):
    return re.search(r"calls=(%[\w.-]+)", node.attributes)[1] if node.op == "fusion" else None


def _launches(computations):
    """Yields each launch, with the computation that it is in."""
    fused = {_callee(node) for nodes in computations.values() for node in nodes.values()}
    for name in computations.keys() - fused:
        for node in computations[name].values():
            if node.op in _LAUNCHES and "AllocateBuffer" not in node.attributes:
                yield node, computations[name]


def count_launches(hlo):
    """Kernels, fusions, copies and library calls. The body of a loop counts once."""
    return len(list(_launches(_parse(hlo))))


def _fusion_bytes(nodes):
    """A fusion reads only the elements that it needs, and a scatter writes only its updates."""
    *_, root = nodes.values()
    needed, written = dict.fromkeys(nodes, 0) | {next(reversed(nodes)): root.elements}, root.bytes
    for name, node in reversed(nodes.items()):
        if node.op == "scatter":
            written = min(written, nodes[node.operands[-1]].bytes)
        for operand in node.operands[1:] if node.op == "scatter" else node.operands:
            wanted = math.inf if node.op in _READ_EVERYTHING else needed[name]
            needed[operand] = max(needed[operand], min(wanted, nodes[operand].elements))
    parameters = [(name, x) for name, x in nodes.items() if x.op == "parameter" and x.elements]
    return written + sum(needed[name] * x.bytes // x.elements for name, x in parameters)


def count_bytes(hlo):
    """What the launches read and write, if none of them touches an element twice."""
    computations = _parse(hlo)
    return sum(
        _fusion_bytes(computations[_callee(node)])
        if node.op == "fusion"
        else node.bytes + sum(nodes[operand].bytes for operand in node.operands)
        for node, nodes in _launches(computations)
    )
