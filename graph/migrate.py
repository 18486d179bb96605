"""Opens the pickles of earlier releases. Nothing else knows their names and attributes.

Those pickles name private modules, and hold the compiler's state beside each graph. That state is
dropped, and models are compiled again.
"""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from typing import IO, Any, ClassVar

import pallas_ops

from . import ops
from .compiler import Model
from .ir import Graph, Node, Tensor
from .ir.analysis import all_nodes
from .op import Op, Weight, normal, uniform
from .op.pickling import VERSION_KEY, public
from .passes import Rewriter, rewrite
from .passes.rewriter import Replacement

__all__ = ["load"]

State = dict[str, Any]
_load_build: Callable[..., None] = pickle._Unpickler.dispatch[pickle.BUILD[0]]


def load(file: IO[bytes] | str | os.PathLike[str]) -> Any:
    """`pickle.load` for a pickle of any release. As with `pickle.load`, open only what you trust.

    Graphs, models and ops may be anywhere in it. Pickle the result again, and `pickle.load` opens
    it from then on.

    Args:
        file: A path, or a file that is open in binary mode.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return load(opened)
    if not hasattr(file, "read") or isinstance(file.read(0), str):
        got = type(file).__name__
        raise TypeError(f"migrate.load: expected a path or a file opened with 'rb', got {got}.")
    unpickler = _Unpickler(file)
    value = unpickler.load()
    for graph in unpickler.graphs:  # Finds any `model.graph` that was pickled by itself.
        if not graph.parent and any(isinstance(n.op, _CompilerOp) for n in all_nodes(graph)):
            graph.__setstate__(rewrite(graph, _undo_compiler_op).__getstate__())
    return value


class _Attributes:
    """Stands for an object of a private class, which may be a dict's key."""


class _CompilerOp(_Attributes):
    """Stands for an op that only the compiler recorded."""


class _Node:
    """Makes an empty `Node`, which that class refuses to."""

    def __new__(cls) -> Any:
        return object.__new__(Node)


def _uniform(bound: float, *arguments: Any) -> Any:
    return uniform(bound)(*arguments)


_PRIVATE = {
    "graph.evaluation.Schedule": _Attributes,
    "graph.ir.Node": _Node,
    "graph.op._uniform": _uniform,
    "graph.ops.attention.spelled_out.SpelledOutAttention": _CompilerOp,
    "graph.ops.head_loss.HeadLoss": _CompilerOp,
    "graph.ops.ml.forest.Forest": _Attributes,
    "graph.ops.straight_through.StraightThrough": _CompilerOp,
    "graph.passes.singular_points.EvenAtTies": _CompilerOp,
    "graph.passes.singular_points.FlatAtZero": _CompilerOp,
    "graph.policy.Policy": _Attributes,
    "graph.shapes.ShapeInference": _Attributes,
    "graph.sizes.Size": _Attributes,
    "graph.sources._small_normal": normal(0.02),
    "pallas_ops.loss_options.LossOptions": dict,
    "pallas_ops.losses.distillation.DistillationOptions": dict,
    "pallas_ops.losses.options.LossOptions": dict,
}


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, since only it lets a subclass see each object's state."""

    stack: list[Any]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.graphs: list[Graph] = []

    def find_class(self, module: str, name: str) -> Any:
        if stand_in := _PRIVATE.get(f"{module}.{name}"):
            return stand_in
        homes = []
        if module.startswith("pallas_ops.") and hasattr(pallas_ops, name):
            homes = ["pallas_ops"]
        elif module.startswith("graph.onnx."):
            homes = ["graph.onnx"]
        elif module.startswith("graph."):
            homes = ["graph", "graph.ops", "graph.op", "graph.passes"]
        for home in homes:
            with contextlib.suppress(AttributeError):
                return super().find_class(home, name)
        return super().find_class(module, name)

    def load_build(self) -> None:
        instance, state = self.stack[-2:]
        if isinstance(state, dict) and VERSION_KEY not in state:
            if isinstance(instance, Graph):
                self.graphs.append(instance)
                self.stack[-1] = _graph_record(state)
            elif isinstance(instance, Model):
                self.stack[-1] = public(state) | {"graph": _recorded_graph(state)}
            elif isinstance(instance, Op):
                self.stack[-1] = _op_record(instance, state)
            elif isinstance(instance, Weight) and getattr(state["init"], "func", None) is _uniform:
                state["init"] = uniform(*state["init"].args)
        _load_build(self)

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}


def _op_record(op: Op, state: State) -> State:
    if isinstance(op, ops.MultiHeadAttention):
        state.setdefault("onnx_mask", True)  # Every mask had ONNX's meaning.
    state.pop("_bits", None)
    return public(state) if type(op).__module__ == ops.__name__ else state


def _graph_record(state: State) -> State:
    policy = dict(vars(state.get("policy", _Attributes())))
    if "policy" in state:
        # The part that `cut` made took the whole graph's weights. Only their nodes' names remain.
        gone = state["_names"] - {getattr(node, "name", None) for node in state["nodes"]}
        ends = "", ".weight", ".bias", ".running_mean", ".running_var"
        possible = frozenset(name + end for name in gone for end in ends)
        policy.setdefault("dropped", possible - state["_weight_names"])
    return public(state) | {
        "origin": "onnx" if state["lazy"] else "recorded",
        "policy": policy,
        "taken_names": state["_names"],
        "name_counts": state["_counts"],
    }


def _recorded_graph(model: State) -> Graph:
    """What a model was compiled from.

    It held that graph only through the nodes that own weights, and the graph may have been added
    to since. Failing that, the compiler's ops in the graph that ran are undone.
    """
    owners, compiled = model["_weight_owners"], model["graph"]
    source = owners[0].graph if owners else compiled
    is_unchanged = _interface(source) == _interface(compiled) and owners == [
        node for node in source.nodes if node.weight_names
    ]
    graph = rewrite(source if is_unchanged else compiled, _undo_compiler_op)
    graph.lazy, live = True, graph.weights()
    for node in owners:
        for local, name in node.weight_names.items():
            if name not in live:
                graph.add_node(ops.Parameter(node.op.weights()[local]), name=name)
    return graph


def _interface(graph: Graph) -> tuple[list[str], ...]:
    results = [Tensor(graph, edge).name for edge in graph.outputs]
    return graph.input_names, graph.output_names, results


def _undo_compiler_op(rewriter: Rewriter, node: Node) -> Replacement | None:
    if not isinstance(node.op, _CompilerOp):
        return None
    return functools.partial(_record_original, rewriter, node, vars(node.op))


def _record_original(rewriter: Rewriter, node: Node, fields: State) -> Any:
    values = list(map(rewriter.value, node.inputs))
    if "count" in fields:  # `StraightThrough` copied its first inputs.
        return tuple(values[: fields["count"]])
    if "op" in fields:
        return rewriter.add(fields["op"], node.name, *values)
    # A wire is an index into the inputs followed by the members' results, or -1 for no input.
    for member, wires in zip(fields["members"], fields["wiring"], strict=True):
        inputs = [values[wire] if wire >= 0 else None for wire in wires]
        values.append(rewriter.add(member, node.name, *inputs))
    return values[-1]
