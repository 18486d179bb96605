"""A graph as a table of its nodes or its modules, and as Graphviz source."""

import collections
import html
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .ir import Edge, Graph, Node, Tensor
from .op import Op
from .op.values import format_type
from .ops import Constant, Custom, Fused, Input, Parameter

#: Without a `depth`, the view by module goes as deep as fits in this many rows.
MAX_ROWS = 40
#: A wider cell overflows, so that one node with many inputs doesn't widen every row.
MAX_COLUMN_WIDTH = 48
OPS_WIDTH = 22

Row: TypeAlias = tuple[str, ...]


class Summary(str):
    """A table as text, which a terminal shows without quotes and a notebook in a fixed font."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def summary(graph: Graph, depth: int | None, nodes: bool) -> Summary:
    if depth is not None and (nodes or not isinstance(depth, int) or depth < 1):
        raise ValueError(f"summary: give nodes=True or a depth of 1 or more, got depth={depth!r}.")
    if nodes or (depth is None and not graph.modules):
        rows = [("name", "op", "inputs", "result", "parameters"), *map(_node_row, graph.nodes)]
    else:
        rows = [("module", "ops", "result", "parameters"), *_module_view(graph, depth)]
    widths = [min(max(map(len, column)), MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]).rstrip()
        for row in rows
    ]
    rule = "-" * len(lines[0])
    params, state = _size(graph.nodes, trainable=True), _size(graph.nodes, trainable=False)
    footer = f"{len(graph.nodes):,} nodes, {params:,} parameters, {state:,} in state"
    return Summary("\n".join([lines[0], rule, *lines[1:], rule, footer]))


def _node_row(node: Node) -> Row:
    inputs = ", ".join(node.graph.nodes[index].name for index in node.producers)
    return node.name, _title(node.op), inputs, _results(node), _parameters([node])


def _module_view(graph: Graph, depth: int | None) -> list[Row]:
    # A recorded graph's modules are its name scopes and its layers with weights.
    def scope(node: Node) -> str:
        is_layer = node.weight_names and not isinstance(node.op, Parameter)
        return node.name if is_layer else node.name.rpartition(".")[0]

    modules = [(node.module if graph.modules else scope(node), node) for node in graph.nodes]
    members = [(module.split(".") if module else [], node) for module, node in modules]
    depths = [depth] if depth else range(max(len(path) for path, _ in members) or 1, 0, -1)
    for levels in depths:
        if len(rows := _module_rows("(all)", members, levels)) <= MAX_ROWS:
            break
    return rows


def _module_rows(name: str, members: list[tuple[list[str], Node]], depth: int) -> list[Row]:
    """A module's row and, indented, those of its children. `members` has each node's sub-path."""
    nodes = [node for _, node in members]
    steps = [node for node in nodes if not isinstance(node.op, Constant | Input | Parameter)]
    is_leaf = not any(path for path, _ in members)
    ops = ", ".join(dict.fromkeys(node.op.kind for node in steps if is_leaf))
    ops = textwrap.shorten(ops, OPS_WIDTH, placeholder=" …")
    result = _results(steps[-1]).replace("'", "") if steps else ""  # Width is scarce here.
    rows: list[Row] = [(name, ops, result, _parameters(nodes))]
    children = collections.defaultdict(list)
    for path, node in members:
        if path and depth:
            children[path[0]].append((path[1:], node))
    first_use = {name: _first_step(x) for name, x in children.items()}
    blocks = [
        _module_rows(x, children[x], depth - 1) for x in sorted(children, key=first_use.__getitem__)
    ]
    return rows + [(f"  {row[0]}", *row[1:]) for block in _fold_repeats(blocks) for row in block]


def _first_step(members: list[tuple[list[str], Node]]) -> tuple[bool, int]:
    """Orders modules as they run. A file stores its weights in any order."""
    return min((not node.inputs, node.index) for _, node in members)


def _fold_repeats(blocks: list[list[Row]]) -> Iterator[list[Row]]:
    """Shows a run of numbered modules that look alike once, as `0–29 (each)`."""

    def look(block: list[Row]) -> object:
        (name, *cells), *children = block
        return (cells, children) if name.isdecimal() else name

    for _, run in itertools.groupby(blocks, look):
        ((name, *cells), *children), *repeats = run
        yield [(f"{name}–{repeats[-1][0][0]} (each)" if repeats else name, *cells), *children]


def to_dot(graph: Graph) -> str:
    lines = ["digraph {", "  node [shape=box];"]
    for node in graph.nodes:
        label = _label(node.name, _title(node.op), _results(node))
        lines.append(f"  n{node.index} [label={label}];")
        lines += [f"  n{source} -> n{node.index};" for source in node.producers]
    for position, (edge, name) in enumerate(zip(graph.outputs, graph.output_names, strict=True)):
        lines.append(f"  output{position} [label={_label(name)}, shape=oval];")
        lines.append(f"  n{edge.node} -> output{position};")
    return "\n".join([*lines, "}", ""])


def _parameters(nodes: Sequence[Node]) -> str:
    return f"{size:,}" if (size := _size(nodes, trainable=True)) else ""


def _size(nodes: Sequence[Node], *, trainable: bool) -> int:
    weights = (weight for node in nodes for weight in node.weights().values())
    return sum(math.prod(w.shape) for w in weights if w.trainable == trainable and not w.tie)


def _title(op: Op) -> str:
    if isinstance(op, Fused):
        return f"{op.kind}({', '.join(map(_title, op.members))})"
    return f"{op.kind}({op.name})" if isinstance(op, Custom) and op.name else op.kind


def _results(node: Node) -> str:
    tensors = (Tensor(node.graph, Edge(node.index, i)) for i in range(node.num_outputs))
    return ", ".join(format_type(tensor.dtype, tensor.shape) for tensor in tensors)


def _label(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'
