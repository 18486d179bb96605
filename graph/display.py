"""A graph as a table, and as Graphviz source."""

import math

from .ir import Edge, Graph, Node, Tensor
from .op import Op
from .op.values import format_type
from .ops import Custom, Fused


def summary(graph: Graph) -> str:
    rows = [("name", "op", "inputs", "result", "parameters")]
    for node in graph.nodes:
        inputs = ", ".join(graph.nodes[index].name for index in node.producers)
        count = f"{size:,}" if (size := _size(node, trainable=True)) else ""
        rows.append((node.name, _title(node.op), inputs, _results(node), count))
    # One node with many inputs shouldn't widen every row.
    widths = [min(max(map(len, column)), 48) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]).rstrip()
        for row in rows
    ]
    rule = "-" * len(lines[0])
    params, state = _size(graph, trainable=True), _size(graph, trainable=False)
    footer = f"{len(graph.nodes):,} nodes, {params:,} parameters, {state:,} in state"
    return "\n".join([lines[0], rule, *lines[1:], rule, footer])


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


def _size(owner: Graph | Node, *, trainable: bool) -> int:
    weights = owner.weights().values()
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
