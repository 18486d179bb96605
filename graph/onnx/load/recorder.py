"""Records an ONNX model as a `Graph`, expanding its functions on the way."""

import contextlib
import dataclasses
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import onnx_ir as ir

from ... import ops
from ...ir import Edge, Graph, Node, Tensor
from ...ir.ordering import sort_topologically
from ...op import OnnxNode, Weight
from ...op.application import as_tuple
from ..errors import MAX_CONSTANT_BYTES, MAX_SUBGRAPH_DEPTH, Unsupported
from ..files import to_array
from ..functions import subgraphs
from ..roles.provenance import Provenance
from ..schemas import attribute_value, check_node, count_outputs, declared_type
from ..weights import Stored
from .modes import following_training, with_gradient_settings
from .registry import find_op_class

_GRADIENT = (ops.Gradient.onnx_domain, ops.Gradient.onnx_name, "")


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Where nodes are recorded, and what their names mean there."""

    graph: Graph
    opsets: Mapping[str, int]
    #: The tensor for each value so far; `None` for an input that a function's caller left out.
    values: MutableMapping[ir.Value, Tensor | None] = dataclasses.field(default_factory=dict)
    #: In a function, the attributes that it was called with.
    attributes: Mapping[str, ir.Attr] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    depth: int = 0
    #: In a function, the module of its call.
    module: str = ""

    def nested(self, inputs: Iterable[ir.Value], outer: MutableMapping[Any, Any]) -> "_Scope":
        """The scope of a subgraph. Its inputs take whatever they are given."""
        if self.depth == MAX_SUBGRAPH_DEPTH:
            raise Unsupported(f"subgraphs nest deeper than the limit of {MAX_SUBGRAPH_DEPTH}")
        graph = self.graph.subgraph()
        values = ChainMap({value: graph.input(None, None, value.name) for value in inputs}, outer)
        return dataclasses.replace(self, graph=graph, values=values, depth=self.depth + 1)

    def attributes_of(self, node: ir.Node) -> dict[str, ir.Attr]:
        """The node's attributes. One that refers to an attribute which isn't set is left out."""
        resolved = {
            name: self.attributes.get(given.ref_attr_name) if given.ref_attr_name else given
            for name, given in node.attributes.items()
        }
        return {name: attribute for name, attribute in resolved.items() if attribute is not None}


class Recorder:
    """Goes on after a problem, with placeholders for the results, so as to find every one."""

    def __init__(
        self, provenance: Provenance, tensors: Mapping[str, Stored], follow_training: bool
    ) -> None:
        self.model, self.provenance, self.tensors = provenance.model, provenance, tensors
        self.follow_training = follow_training
        #: What stands for each stored tensor.
        self.stored: dict[ir.Value, Tensor] = {}
        self._in_nodes = {x.value for x in tensors.values() if x.in_node}
        self.problems: list[str] = []
        #: The number of elements of each result that is computed from constants alone.
        self.constant_sizes: dict[tuple[Graph, Edge], int] = {}

    def record_model(self, weights: Mapping[str, Weight]) -> Graph:
        """The stored tensors that are not among `weights` become constants."""
        main, graph = self.model.graph, Graph(lazy=True, origin="onnx")
        graph.metadata = dict(self.model.metadata_props)
        scope = _Scope(graph, self.model.opset_imports)
        for value in _true_inputs(main):
            with self._reporting(f"input {value.name!r}", [value], scope):
                scope.values[value] = graph.input(*declared_type(value), name=value.name)
        for name, x in self.tensors.items():
            if name in weights:
                self.stored[x.value] = graph.add_node(ops.Parameter(weights[name]), name=name)
            elif not x.in_node:
                self.stored[x.value] = self._constant(x.value, name, graph)
        scope.values.update({x: tensor for x, tensor in self.stored.items() if x.is_initializer()})
        self._record_graph(main, main.outputs, scope)
        named = {v.name: x.edge for v, x in scope.values.items() if v.name and x is not None}
        graph.value_names = named | graph.value_names
        return graph

    def stored_nodes(self) -> dict[str, Node]:
        recorded = ((name, self.stored.get(x.value)) for name, x in self.tensors.items())
        return {name: tensor.node for name, tensor in recorded if tensor is not None}

    def _constant(self, initializer: ir.Value, name: str, graph: Graph) -> Tensor:
        array = to_array(initializer.const_value)
        tensor = graph.constant(array, name=name)
        self.constant_sizes[graph, tensor.edge] = array.size
        return tensor

    def _read(self, value: ir.Value | None, scope: _Scope) -> Tensor | None:
        if value is None:
            return None
        if value in scope.values:
            return scope.values[value]
        if not value.is_initializer():
            raise ValueError(f"nothing produces {value.name!r}")
        # An initializer of a subgraph in a function, which gets a constant for each call.
        return self._constant(value, f"{scope.prefix}{value.name}", scope.graph)

    @contextlib.contextmanager
    def _reporting(
        self, subject: str, results: Iterable[ir.Value], scope: _Scope
    ) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, IndexError) as error:
            text = str(error) if isinstance(error, Unsupported) else f"{subject}: {error}"
            self.problems.append(text.rstrip("."))
            scope.values.update({value: scope.graph.input(None, None) for value in results})

    def _record_graph(
        self, nodes: Iterable[ir.Node], outputs: Sequence[ir.Value], scope: _Scope
    ) -> Graph:
        self._record_nodes(list(nodes), scope)
        if not outputs:
            self.problems.append("a graph has no outputs")
        for value in outputs:
            with self._reporting(f"output {value.name!r}", [], scope):
                tensor = self._read(value, scope)
                if tensor is None:
                    tensor = scope.graph.add_node(ops.Optional(), num_outputs=1)
                scope.graph.output(tensor, names=[value.name or ""])
        return scope.graph

    def _record_nodes(self, nodes: Sequence[ir.Node], scope: _Scope) -> None:
        positions = {value: i for i, node in enumerate(nodes) for value in node.outputs}
        producers = [[positions[x] for x in _reads(node) if x in positions] for node in nodes]
        names = [scope.prefix + _label(node) for node in nodes]
        order: Iterable[int] = range(len(nodes))
        with self._reporting("the nodes can't be ordered", positions, scope):
            order = sort_topologically(producers, names)
        for node, name in ((nodes[position], names[position]) for position in order):
            with self._reporting(f"node {name!r} ({node.op_type})", node.outputs, scope):
                is_call = node.op_identifier() in self.model.functions
                results = (self._expand if is_call else self._record_op)(node, name, scope)
                for value, result in zip(node.outputs, results, strict=False):
                    scope.values.setdefault(value, result)  # `Gradient` sets its own variables.

    def _record_op(self, node: ir.Node, name: str, scope: _Scope) -> Sequence[Tensor | None]:
        weight = self.stored.get(node.outputs[0]) if node.outputs else None
        if weight is not None and isinstance(weight.node.op, ops.Parameter):
            return [weight]
        if module := self.provenance.module(node) or scope.module:
            scope.graph.modules[name] = module
        attributes = scope.attributes_of(node)
        settings: dict[str, Any] = {}
        # Subgraphs come first, so that their problems are found even if this node has its own.
        for key, attribute in attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                body = attribute.as_graph()
                inner = scope.nested(_true_inputs(body), scope.values)
                settings[key] = self._record_graph(body, body.outputs, inner)
        version = scope.opsets.get(node.domain)
        op_class, schema = find_op_class(node.domain, node.op_type, version)
        inputs = [self._read(value, scope) for value in node.inputs]
        if schema:
            check_node(schema, inputs, len(node.outputs), attributes)
        for key in [key for key in attributes if key not in settings]:
            if (setting := attribute_value(key, attributes[key], op_class, schema)) is not None:
                settings[key] = setting
        if node.op_identifier() == _GRADIENT:
            settings = self._gradient_settings(node, scope)
        plain = OnnxNode(version or 0, settings, list(inputs), count_outputs(schema, node))
        if self.follow_training and self.provenance.passes_statistic_on(node):
            return tuple(plain.inputs)
        recorded_settings = self.provenance.settings(node)
        op = with_gradient_settings(op_class.from_onnx(plain), recorded_settings)
        if self.follow_training:
            op = following_training(op, plain, recorded_settings)
        formals = op.schema().names[: 0 if schema else op.schema().required]
        if absent := [name for name, x in zip(formals, plain.inputs, strict=False) if x is None]:
            raise ValueError(f"it needs the input {absent[0]}")
        recorded = scope.graph.add_node(op, plain.inputs, name=name, num_outputs=plain.num_outputs)
        self._limit_constants(inputs, as_tuple(recorded))
        if node.outputs and node.outputs[0] in self._in_nodes:
            self.stored.setdefault(node.outputs[0], recorded)
        if self.follow_training and (mask := self.provenance.dropout_mask(node)) is not None:
            kept = [plain.inputs[1 - mask], recorded]
            recorded = scope.graph.add_node(ops.ByMode(), kept, name=name, num_outputs=1)
        return as_tuple(recorded)

    def _limit_constants(self, inputs: Sequence[Tensor | None], results: Sequence[Tensor]) -> None:
        """Refuses a node that makes a huge tensor from constants, without making it."""
        sizes = [self.constant_sizes.get((x.graph, x.edge), -1) for x in inputs if x is not None]
        if -1 in sizes or results[0].node.subgraphs:
            return
        for result in results:
            shape: Any = result.shape
            if shape is None or result.dtype is None or None in shape:
                continue
            size = self.constant_sizes[result.graph, result.edge] = math.prod(shape)
            # A quantised weight may pass the limit just by being widened.
            if size * result.dtype.itemsize > MAX_CONSTANT_BYTES and size > max(sizes, default=0):
                limit = f"the limit of {MAX_CONSTANT_BYTES} bytes"
                raise ValueError(f"it makes a constant of shape {shape}, past {limit}")

    def _expand(self, call: ir.Node, name: str, caller: _Scope) -> Sequence[Tensor | None]:
        function = self.model.functions[call.op_identifier()]
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            takes, gives = len(function.inputs), len(function.outputs)
            raise ValueError(f"the function has only {takes} inputs and {gives} outputs")
        defaults = {key: a for key, a in function.attributes.items() if a.value is not None}
        attributes = defaults | caller.attributes_of(call)
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in attributes.values()):
            raise Unsupported("a graph as the attribute of a function is not supported")
        values: dict[ir.Value, Tensor | None] = dict.fromkeys(function.inputs)
        for formal, value in zip(function.inputs, call.inputs, strict=False):
            values[formal] = self._read(value, caller)
        opsets = {**caller.opsets, **function.opset_imports}
        module = self.provenance.module(call) or caller.module
        scope = _Scope(caller.graph, opsets, values, attributes, f"{name}/", caller.depth, module)
        self._record_nodes(list(function), scope)
        return [self._read(value, scope) for value in function.outputs]

    def _gradient_settings(self, node: ir.Node, scope: _Scope) -> dict[str, Any]:
        """`Gradient` names tensors of its own graph. The nodes between them become its body."""
        known = {value.name: value for value in scope.values}
        xs, zs, y = (_names_in(node, key) for key in ("xs", "zs", "y"))
        if missing := [name for name in (*xs, *zs, *y) if name not in known]:
            raise ValueError(f"nothing produces {missing[0]!r}")
        variables, pending = [known[name] for name in (*xs, *zs)], [known[y[0]]]
        between: dict[ir.Node, None] = {}
        while pending:
            source = None if (value := pending.pop()) in variables else value.producer()
            if source is not None and source.graph is node.graph and source not in between:
                between[source] = None
                pending += _reads(source)
        outer = {value: x for value, x in scope.values.items() if value.producer() not in between}
        body = self._record_graph(between, [known[y[0]]], scope.nested(variables, outer))
        return {"body": body, "num_zs": len(zs)}


def _true_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Old files list their initializers among the inputs."""
    return [value for value in graph.inputs if not value.is_initializer()]


def _label(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def _names_in(node: ir.Node, attribute: str) -> tuple[str, ...]:
    names = node.attributes[attribute].value if attribute in node.attributes else None
    return tuple(names) if isinstance(names, list | tuple) else (names,) if names else ()


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """The values that must be recorded before the node, those that its subgraphs use included."""
    yield from (value for value in node.inputs if value is not None)
    for body in subgraphs(node):
        yield from body.outputs
        for inner in body:
            yield from _reads(inner)
    if node.op_identifier() == _GRADIENT:
        names = [name for key in ("xs", "zs", "y") for name in _names_in(node, key)]
        yield from (x for other in node.graph or () for x in other.outputs if x.name in names)
