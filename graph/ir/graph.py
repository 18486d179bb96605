"""Graphs and their nodes."""

import collections
import contextlib
import dataclasses
import difflib
import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from pallas_ops import Implementation

from .. import upward
from ..op import Op, Weight, pickling
from ..op.context import Context
from ..op.sources import Constant, Input, Parameter, free_weight
from ..op.values import NodeError, TensorType, Value, is_string
from ..shapes.inference import ShapeInference
from ..shapes.sizes import Shape
from .evaluation import run_subgraph
from .ordering import sort_topologically
from .policy import Policy
from .tensor import Edge, Tensor

Origin = Literal["recorded", "onnx"]
#: The entry of `value_names` that `skip_padding` makes.
PADDING_MASK = "skip_padding.mask"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One use of an op.

    `inputs` holds the op's own inputs, with `None` for an absent one, then the tensors that stand
    for the weights in `tied`, then the values that the op's subgraphs capture.
    """

    op: Op
    name: str
    inputs: tuple[Edge | None, ...]
    num_arguments: int
    num_outputs: int
    #: The name in a checkpoint of each weight that the node owns.
    weight_names: Mapping[str, str]
    tied: tuple[str, ...]
    graph: "Graph" = dataclasses.field(repr=False)
    index: int = dataclasses.field(repr=False)

    def __new__(cls, *fields: Any, **named_fields: Any) -> "Node":
        if not (fields or named_fields):  # An old pickle does this before it names a moved module.
            raise pickle.UnpicklingError(pickling.OLD_PICKLE)
        return object.__new__(cls)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Node, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def shape(self) -> Shape | None:
        return Tensor(self.graph, Edge(self.index)).shape

    @property
    def dtype(self) -> np.dtype | None:
        return Tensor(self.graph, Edge(self.index)).dtype

    @property
    def module(self) -> str:
        """The dotted path of the module that the node was exported from, or else `""`."""
        return self.graph.modules.get(self.name, "")

    @property
    def producers(self) -> list[int]:
        return [edge.node for edge in self.inputs if edge]

    @property
    def results(self) -> list[Edge]:
        return [Edge(self.index, i) for i in range(self.num_outputs)]

    @property
    def tied_edges(self) -> dict[str, Edge]:
        return dict(zip(self.tied, filter(None, self.inputs[self.num_arguments :]), strict=False))

    @property
    def subgraphs(self) -> list["Graph"]:
        return _subgraphs(self.op)

    def weights(self) -> dict[str, Weight]:
        """The weights that the node owns, under their names in a checkpoint."""
        declared = self.op.weights() if self.weight_names else {}
        frozen = self.graph.policy.frozen
        return {
            name: dataclasses.replace(declared[local], trainable=False)
            if name in frozen
            else declared[local]
            for local, name in self.weight_names.items()
        }


class Graph:
    """Nodes, in the order of recording.

    Args:
        lazy: Work out shapes only when they are read, and report a mismatch when the graph runs.
        origin: `"onnx"` for a graph from `load_onnx` or `from_torch`. The compiler reads its nodes
            as an exporter means them: `ElemMax`, for one, shares its gradient at a tie.
    """

    def __init__(self, *, lazy: bool = False, origin: Origin = "recorded") -> None:
        if origin not in get_args(Origin):
            raise ValueError(f"Graph: origin must be 'recorded' or 'onnx', got {origin!r}.")
        self.nodes: list[Node] = []
        self.outputs: list[Edge] = []
        self.output_names: list[str] = []
        #: In a subgraph, the `Input` node that stands for each value of the enclosing graph.
        self.captures: dict[Edge, int] = {}
        self.parent: Graph | None = None
        self.lazy = lazy
        self.origin = origin
        #: By a node's name, the dotted path of the module that it was exported from.
        self.modules: dict[str, str] = {}
        #: Names for results besides their nodes'. Passes keep them, and `tensor` finds them.
        self.value_names: dict[str, Edge] = {}
        #: The `metadata_props` of a loaded model, which `export_onnx` writes again.
        self.metadata: dict[str, str] = {}
        self.policy = Policy()
        self._types: dict[int, tuple[Any, ...]] = {}
        self._prefix = ""
        self._counts: collections.Counter[str] = collections.Counter()
        self._names: set[str] = set()

    @functools.cached_property
    def _inference(self) -> ShapeInference:
        return self.parent._inference if self.parent else ShapeInference()

    @functools.cached_property
    def _weight_owners(self) -> set[str]:
        return {node.name for node in self.nodes if node.weight_names}

    @functools.cached_property
    def _weight_names(self) -> set[str]:
        return {name for node in self.nodes for name in node.weight_names.values()}

    def __getstate__(self) -> dict[str, Any]:
        """What was recorded. Types are left out, and inferred again when they are read."""
        return pickling.public(vars(self)) | {
            "nodes": list(self.nodes),
            "outputs": list(self.outputs),
            "output_names": list(self.output_names),
            "policy": vars(self.policy),
            "taken_names": sorted(self._names),
            "name_counts": dict(self._counts),
        }

    def __setstate__(self, record: dict[str, Any]) -> None:
        record = pickling.checked(record)
        Graph.__init__(self)
        self._names.update(record.pop("taken_names"))
        self._counts.update(record.pop("name_counts"))
        vars(self).update(record, policy=Policy(**record["policy"]))

    # Recording

    def input(self, dtype: Any, shape: Any, name: str | None = None) -> Tensor:
        """An argument of the model: see `ops.Input`. Scopes don't change its name."""
        return self.add_node(Input(dtype, shape), [], name=name)

    def constant(self, value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
        array = np.asarray(value)
        if array.dtype == object and not is_string(array):
            raise TypeError(f"An input must be a symbolic tensor, array or number, got {value!r}.")
        is_weak = dtype is None and type(value) in (int, float)
        return self.add_node(Constant(array, dtype, weak=is_weak), [], name=name)

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        init: Any = None,
        *,
        trainable: bool = True,
    ) -> Tensor:
        """A free weight: in `params` if it is a trainable float, else in `state`.

        `init` is a number, an array, or a function `(key, shape, dtype)`. Floats default to a
        normal distribution of deviation 0.02, and other types to zero.
        """
        try:
            weight = free_weight(shape, dtype, init, trainable)
        except (TypeError, ValueError) as error:
            raise NodeError(f"Parameter {name!r}: {error}.") from None
        return self.add_node(Parameter(weight), [], name=name)

    def output(self, *tensors: Tensor, names: Sequence[str] | None = None) -> None:
        """Marks results of the graph, after any that are marked already."""
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError(f"output: expected symbolic tensors, got {tensors}.")
        if names is not None and len(names) != len(tensors):
            raise ValueError(f"output: got {len(names)} names for {len(tensors)} tensors.")
        self.outputs += [self._edge(tensor) for tensor in tensors]
        self.output_names += names or [tensor.name for tensor in tensors]

    def pop_outputs(self) -> Any:
        """Unmarks the graph's results and returns them, to record on: one tensor, or a tuple."""
        tensors = tuple(Tensor(self, edge) for edge in self.outputs)
        self.value_names |= zip(self.output_names, self.outputs, strict=True)
        self.outputs, self.output_names = [], []
        return tensors[0] if len(tensors) == 1 else tensors

    def add_node(
        self,
        op: Op,
        inputs: Sequence[Any] = (),
        *,
        name: str | None = None,
        weights: Mapping[str, Any] | None = None,
        num_outputs: int | None = None,
        weight_names: Mapping[str, str] | None = None,
    ) -> Any:
        """Records a node and returns its result, or a tuple of them.

        An input is a tensor, an entry of another node's `inputs`, an array, a number, or `None`
        for an absent one. `num_outputs` keeps only the first results. A pass gives `weight_names`,
        so that the node's weights keep their names in a checkpoint.
        """
        if not isinstance(op, Op):
            raise TypeError(f"add_node: expected an op such as ops.Relu(), got {op!r}.")
        counted = self._prefix + op.kind.lower()
        if name is None:
            full_name = f"{counted}_{self._counts[counted]}"
        else:
            full_name = name if isinstance(op, Input) else self.qualified(name)
        arguments, tied = _checked_arguments(op, full_name, inputs), weights or {}
        if absent := [local for local, tensor in tied.items() if tensor is None]:
            raise TypeError(f"{full_name}: the weight {absent[0]!r} is tied to None.")
        if weight_names is None:
            weight_names = self._name_weights(op, full_name, tied)
        start = len(self.nodes)
        edges = self._input_edges(op, [*arguments, *tied.values()])
        node = Node(
            op=op,
            name=full_name,
            inputs=edges,
            num_arguments=len(arguments),
            num_outputs=num_outputs or 0,
            weight_names=weight_names,
            tied=tuple(tied),
            graph=self,
            index=len(self.nodes),
        )
        types = None
        if not self.lazy or num_outputs is None:
            try:
                types = self._infer(node) if edges or not self.lazy else None
            except NodeError:
                while len(self.nodes) > start and isinstance(self.nodes[-1].op, Constant):
                    self._types.pop(self.nodes.pop().index, None)
                raise
            node = dataclasses.replace(node, num_outputs=len(types) if types else 1)
            if types is not None:
                self._types[node.index] = types
        self._counts[counted] += name is None
        return self._append(node)

    def add_copy(self, node: Node, op: Op, inputs: Sequence[Any]) -> Any:
        """`add_node` for a pass, without the checks that `node` has passed in its own graph.

        `op` is the node's, perhaps with new subgraphs. `inputs` leaves out what they capture.
        """
        edges = self._input_edges(op, inputs)
        same = node.num_arguments, node.num_outputs, node.weight_names, node.tied
        return self._append(Node(op, node.name, edges, *same, self, len(self.nodes)))

    def subgraph(self) -> "Graph":
        """A new graph for an op of this one to hold. It may use this graph's tensors."""
        body = Graph(lazy=self.lazy, origin=self.origin)
        body.parent, body.modules = self, self.modules
        return body

    def capture(self, tensor: Tensor) -> Tensor:
        """A tensor of an enclosing graph as one of this graph, so that ops on it record here."""
        return Tensor(self, self._edge(tensor))

    def blank(self, parent: "Graph | None") -> "Graph":
        """A lazy graph without nodes, for a pass to fill. It goes on with this one's names."""
        blank = Graph(lazy=True, origin=self.origin)
        blank.parent, blank._inference = parent, self._inference
        blank._counts, blank._names = self._counts.copy(), self._names.copy()
        blank.policy, blank.metadata = self.policy, dict(self.metadata)
        blank.modules = parent.modules if parent else dict(self.modules)
        return blank

    @contextlib.contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Puts `name` and a dot before the names of the nodes recorded inside."""
        outer, scope = self._prefix, self.qualified(name)
        self._names.add(scope)
        self._prefix = f"{scope}."
        try:
            yield
        finally:
            self._prefix = outer

    def qualified(self, name: str) -> str:
        """`name` under the current scope."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"A name must be a string that is not empty, got {name!r}.")
        return self._prefix + name

    def is_taken(self, name: str) -> bool:
        """Whether the current scope has a node or a scope called `name`."""
        return self.qualified(name) in self._names

    def _input_edges(self, op: Op, values: Sequence[Any]) -> tuple[Edge | None, ...]:
        captured = [Tensor(g.parent or g, edge) for g in _subgraphs(op) for edge in g.captures]
        return tuple([None if x is None else self._edge(x) for x in (*values, *captured)])

    def _edge(self, value: Any) -> Edge:
        if isinstance(value, Edge):
            is_node = 0 <= value.node < len(self.nodes)
            if not (is_node and 0 <= value.result < self.nodes[value.node].num_outputs):
                raise ValueError(f"{value}: the graph has no such result.")
            return value
        if not isinstance(value, Tensor):
            return self.constant(value).edge
        if value.graph is self:
            return value.edge
        if self.parent is None:
            raise ValueError(f"{value} belongs to another graph.")
        outer = self.parent._edge(value)
        if outer not in self.captures:
            node = Node(Input(), value.node.name, (), 0, 1, {}, (), self, len(self.nodes))
            self.captures[outer] = node.index
            self.nodes.append(node)
        return Edge(self.captures[outer])

    def _name_weights(self, op: Op, name: str, tied: Mapping[str, Any]) -> dict[str, str]:
        declared = op.weights()
        if unknown := [local for local in tied if local not in declared]:
            raise ValueError(f"{name}: {op} has no weight {unknown[0]!r}, only {list(declared)}.")
        names = {local: f"{name}.{local}" if local else name for local in declared}
        names = {local: full for local, full in names.items() if local not in tied}
        if names and self.parent:
            raise ValueError(f"{name}: a subgraph can't own weights; tie them to parameters.")
        if names and (name in self._weight_owners or self._weight_names & {*names.values()}):
            raise ValueError(f"{name}: two nodes with weights have this name; rename or scope one.")
        if isinstance(op, Input) and name in self._names and name in self.input_names:
            raise ValueError(f"{name}: two inputs have this name.")
        return names

    def _append(self, node: Node) -> Any:
        """Returns the node's result, or a tuple of them."""
        self.nodes.append(node)
        self._names.add(node.name)
        if node.weight_names:
            self._weight_owners.add(node.name)
            self._weight_names.update(node.weight_names.values())
        if node.num_outputs == 1:
            return Tensor(self, Edge(node.index))
        return tuple(Tensor(self, Edge(node.index, i)) for i in range(node.num_outputs))

    # Reading

    @property
    def inputs(self) -> list[Node]:
        captured = set(self.captures.values())
        return [n for n in self.nodes if isinstance(n.op, Input) and n.index not in captured]

    @property
    def input_names(self) -> list[str]:
        return [node.name for node in self.inputs]

    @property
    def padding_mask(self) -> Edge | None:
        return self.value_names.get(PADDING_MASK)

    @property
    def roots(self) -> list[Edge]:
        """What a run has to compute."""
        return [*self.outputs, *filter(None, [self.padding_mask])]

    def weights(self) -> dict[str, Weight]:
        """Every weight, under its name in a checkpoint."""
        return {name: weight for node in self.nodes for name, weight in node.weights().items()}

    def tensor(self, name: str) -> Tensor:
        """An output, one of `value_names`, or a node's result (`node:1` is its second)."""
        edges = {
            Tensor(self, edge).name: edge
            for node in self.nodes
            for edge in (Edge(node.index, i) for i in range(node.num_outputs))
        }
        edges |= self.value_names | dict(zip(self.output_names, self.outputs, strict=True))
        if name not in edges:
            close = ", ".join(map(repr, difflib.get_close_matches(name, edges)))
            advice = (
                f"The closest are {close}." if close else "summary(nodes=True) lists the nodes."
            )
            raise ValueError(f"The graph has no value called {name!r}. {advice}")
        return Tensor(self, edges[name])

    def topological_sort(self) -> list[int]:
        """Node indices, producers first, and otherwise in the order of recording."""
        if all(not edge or edge.node < i for i, n in enumerate(self.nodes) for edge in n.inputs):
            return list(range(len(self.nodes)))  # As recording leaves them.
        return sort_topologically([n.producers for n in self.nodes], [n.name for n in self.nodes])

    def result_types(self, index: int) -> tuple[Any, ...]:
        """The `TensorType` of each result of a node; a list of them for a sequence."""
        missing, pending = set(), [index]
        while pending:
            if (current := pending.pop()) not in self._types and current not in missing:
                missing.add(current)
                pending += self.nodes[current].producers
        for current in sorted(missing):
            self._types[current] = self._infer(self.nodes[current])
        return self._types[index]

    def _infer(self, node: Node) -> tuple[Any, ...]:
        if self.parent and isinstance(node.op, Input):
            for outer, index in self.captures.items():
                if index == node.index:
                    return (self.parent.result_types(outer.node)[outer.result],)
        inputs = [edge and self.result_types(edge.node)[edge.result] for edge in node.inputs]
        try:
            return self._inference.result_types(node, inputs)
        except NodeError:
            if not self.lazy:
                raise
            return (TensorType(),) * (node.num_outputs or 1)

    def evaluate(
        self, inputs: Sequence[Value], captured: Sequence[Value], context: Context
    ) -> tuple[Value, ...]:
        """The outputs of a subgraph. An op asks for them with `context.run`."""
        return run_subgraph(self, inputs, captured, context)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes)"

    # Conveniences, which call the layers above

    def summary(self, depth: int | None = None, *, nodes: bool = False) -> str:
        """A table of results and parameter counts: by module if the graph has any, else by node.

        Args:
            depth: How many levels of modules, or of name scopes, to show. By default, as many as
                fit on a screen.
            nodes: Lists every node instead.
        """
        return upward.display.summary(self, depth, nodes)

    def to_dot(self) -> str:
        """Graphviz source."""
        return upward.display.to_dot(self)

    def optimise(self) -> "Graph":
        """A graph for inference: `Conv2d`, `BatchNorm2d` and `Silu` become `Conv2dBnSilu`."""
        return upward.passes.fuse_conv_bn_silu(self)

    optimize = optimise

    def fuse_elementwise_chains(self) -> "Graph":
        """A graph in which each chain of single-input elementwise ops is one `Fused` node."""
        return upward.passes.fuse_elementwise_chains(self)

    def compile(self, implementation: Implementation | None = None) -> "upward.compiler.Model":
        """The graph as pure `init` and `apply` functions."""
        return upward.compiler.Model(self, implementation)


def _subgraphs(op: Op) -> list[Graph]:
    return [value for value in vars(op).values() if isinstance(value, Graph)]


def _checked_arguments(op: Op, name: str, inputs: Sequence[Any]) -> list[Any]:
    """`inputs` without absent ones at the end, if their number suits the op."""
    if isinstance(inputs, Tensor):
        raise TypeError(f"{name}: inputs must be a list of tensors, got {inputs}.")
    arguments, schema = list(inputs), op.schema()
    while len(arguments) > schema.required and arguments[-1] is None:
        arguments.pop()
    most = len(arguments) if schema.variadic else len(schema.names)
    if not schema.required <= len(arguments) <= most:
        signature = ", ".join(schema.names)
        raise NodeError(f"{name}: {op.kind} takes ({signature}), but got {len(arguments)} inputs.")
    return arguments
