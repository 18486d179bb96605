"""A whole graph and its subgraphs as an ONNX model."""

import dataclasses
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from ... import ops
from ...ir import Edge, Graph, Node, Tensor
from ...ir.analysis import live_nodes
from ...ir.signature import completed, unknown_weights, weight_problems
from ...op import Op, Weight
from ...op.application import as_tuple
from ...op.values import canonical, is_float
from ...passes.modes import in_mode
from .. import records
from ..errors import OnnxError
from ..save import MAX_INLINE_BYTES, write_safely
from ..weights import stored_tensors
from .operators import as_operator
from .writer import RULES, NeedsOpset, Rule, Value, Writer, tensor_type

# The first in which `GroupNormalization` has a scale for each channel.
_OLDEST_OPSETS = {"": 21, "ai.onnx.ml": 3}

#: The kinds that are no ONNX operator and can't be written as any.
REFUSED: dict[type[Op], str] = {
    ops.Custom: "it is a Python function",
    ops.LinearTokenLoss: "its objective is a Python function",
    ops.BatchedScan: "ONNX withdrew this form of Scan after opset 8",
}


def export_onnx(
    graph: Graph,
    params: Mapping[str, Any],
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
) -> None:
    """Writes what `graph` computes with `training=False` to `path`, as standard ONNX.

    Inputs, outputs and weights keep their names, and sizes that are not fixed stay so. Each
    weight's role and tie are recorded for `load_onnx`, and `graph.metadata` becomes the model's
    `metadata_props`. The opset is the oldest from 21 on that has every operator. Weights that are
    too large for one file go beside it, as with `save_onnx`. A failure leaves whatever was at
    `path` untouched.

    Raises:
        OnnxError: With each weight that doesn't fit, or each node that ONNX can't express.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"export_onnx: expected a graph, before it is compiled, got {graph!r}.")
    action, declared, given = "can't export the graph", graph.weights(), {**state, **params}
    problems = weight_problems(declared, given)
    problems += unknown_weights(given, declared, graph.policy.dropped)
    if problems or not graph.outputs:
        raise OnnxError(action, problems or ["it has no outputs"])
    weights, opsets = completed(declared, given), dict(_OLDEST_OPSETS)
    graph = in_mode(graph, training=False)
    while True:
        try:
            exporter = _Exporter(graph, weights, opsets)
            main = exporter.main_graph()
            break
        except NeedsOpset as newer:
            opsets[newer.domain] = newer.version
    if exporter.problems:
        raise OnnxError(action, exporter.problems)
    arrays = exporter.writer.initializers
    size = sum(array.nbytes for array in arrays.values())
    model = _model(main, exporter.writer.opsets, arrays)
    model.metadata_props.update(graph.metadata)
    _record_roles(model, declared, {name: x.name for name, x in exporter.stored.items()}, given)
    write_safely(model, Path(path), size > MAX_INLINE_BYTES)


def _record_roles(
    model: ir.Model,
    declared: Mapping[str, Weight],
    written_as: Mapping[str, str],
    given: Collection[str],
) -> None:
    """Notes the role and the tie of each stored tensor, so that loading need not guess them."""
    weights = {written: name for name, written in written_as.items()}
    for written, tensor in stored_tensors(model).items():
        node = tensor.value.producer()
        entries = (tensor.value if node is None else node).metadata_props
        if written not in weights:
            entries[records.ROLE] = "constant"
            continue
        weight = declared[weights[written]]
        entries[records.ROLE] = "parameter" if weight.trainable else "buffer"
        if weight.tie and not weight.separate and weights[written] not in given:
            entries[records.TIED_TO] = written_as.get(weight.tie.name, "")
            if weight.tie.transposed:
                entries[records.TRANSPOSED] = "true"


def _model(
    main: onnx.GraphProto, opsets: Mapping[str, int], arrays: Mapping[str, np.ndarray]
) -> ir.Model:
    """The weights join after parsing, as inputs at first, since a proto holds only 2 GiB."""
    count = len(main.input)
    main.input.extend(
        helper.make_value_info(n, tensor_type(x.dtype, x.shape)) for n, x in arrays.items()
    )
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    proto = helper.make_model(
        main, opset_imports=imports, ir_version=version, producer_name="pallas-ops"
    )
    _complete_outputs(proto)
    model = ir.serde.deserialize_model(proto)
    while len(model.graph.inputs) > count:
        value = model.graph.inputs.pop()
        if value.uses():
            value.const_value = ir.tensor(arrays[str(value.name)], name=value.name)
            model.graph.register_initializer(value)
    return model


def _complete_outputs(proto: onnx.ModelProto) -> None:
    """Asks ONNX for the rank of each output where the graph doesn't know it."""

    def lacks_rank(x: onnx.ValueInfoProto) -> bool:
        return x.type.HasField("tensor_type") and not x.type.tensor_type.HasField("shape")

    if any(map(lacks_rank, proto.graph.output)):
        inferred = onnx.shape_inference.infer_shapes(proto).graph.output
        for output, completed_output in zip(proto.graph.output, inferred, strict=True):
            output.CopyFrom(completed_output)
            if lacks_rank(output):
                message = f"The rank of output {output.name!r} is unknown; onnx.checker needs it."
                warnings.warn(message, stacklevel=4)


def rule_for(op: Op) -> Rule:
    """A subclass of a kind may compute anything, so it inherits no rule."""
    if type(op) in RULES:
        return RULES[type(op)]
    if op.onnx_name is None:
        raise ValueError(REFUSED.get(type(op), "ONNX has no operator for it"))
    return as_operator


class _Exporter:
    """Goes on after a problem, so as to find every one."""

    def __init__(self, graph: Graph, weights: Mapping[str, Any], opsets: Mapping[str, int]) -> None:
        self.graph, self.weights = graph, weights
        self.writer = Writer(opsets, rule_for)
        self.problems: list[str] = []
        has_doubles = any(n.dtype is not None and n.dtype == np.float64 for n in graph.inputs)
        # NumPy's arrays are float64 by default, and JAX reads them as float32.
        self._double = np.dtype(np.float64) if has_doubles else canonical(np.float64)
        self.stored: dict[str, Value] = {}

    def main_graph(self) -> onnx.GraphProto:
        w, graph, inputs, declared = self.writer, self.graph, [], []
        for node in graph.inputs:
            dtype, shape = node.op.settings().values()
            if dtype is None:
                self.problems.append(f"input {node.name!r} has no dtype")
                dtype = np.float32
            inputs.append(Value(w, w.unique(node.name), tensor_type(dtype)))
            declared.append(helper.make_value_info(inputs[-1].name, tensor_type(dtype, shape)))
        names = [w.unique(name) for name in graph.output_names]
        for name, weight in graph.weights().items():
            array = np.asarray(self.weights[name])
            is_default_double = array.dtype == np.float64 and weight.dtype != array.dtype
            dtype = self._double if is_default_double else array.dtype
            self.stored[name] = w.initializer(name, array.astype(dtype, copy=False))
        results = self._nodes(graph, inputs, [])
        outputs = map(self._output, names, results, (Tensor(graph, e) for e in graph.outputs))
        return helper.make_graph(inputs=declared, outputs=list(outputs), nodes=w.nodes, name="main")

    def _output(self, name: str, result: Any, tensor: Tensor) -> onnx.ValueInfoProto:
        w, dtype = self.writer, tensor.dtype
        w.name, result = name, self.writer.value(result)
        if dtype is not None and result.dtype is None:
            result = w.cast(result, dtype)
        elif dtype is not None and is_float(dtype) and canonical(result.dtype) != canonical(dtype):
            result = w.cast(result, dtype)  # JAX's promotion differs a little from the writer's.
        w.append("Identity", [result]).output[0] = name
        if result.type is None and not self.problems:
            self.problems.append(f"the type of output {name!r} is not known")
        full = result.type if result.dtype is None else tensor_type(result.dtype, tensor.shape)
        return helper.make_value_info(name, full or onnx.TypeProto())

    def _nodes(self, graph: Graph, inputs: Sequence[Value], captured: Sequence[Any]) -> list[Any]:
        """Writes a graph's nodes, and returns its results. Constants stay arrays until read."""
        indices = [*(node.index for node in graph.inputs), *graph.captures.values()]
        values: dict[Edge, Any] = {}

        def bind(index: int, results: Sequence[Any]) -> None:
            for i, x in enumerate(results):
                source = Tensor(graph, Edge(index, i))
                values[source.edge] = (
                    dataclasses.replace(x, source=source) if isinstance(x, Value) else x
                )

        for index, value in zip(indices, [*inputs, *captured], strict=True):
            bind(index, [value])
        for node in (node for node in live_nodes(graph) if not isinstance(node.op, ops.Input)):
            try:
                bind(node.index, self._node(node, [edge and values[edge] for edge in node.inputs]))
            except (ValueError, TypeError) as error:
                self.problems.append(f"node {node.name!r} ({node.op.kind}): {error}".rstrip("."))
                bind(node.index, [Value(self.writer, "unknown", None)] * node.num_outputs)
        return [values[edge] for edge in graph.outputs]

    def _node(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        w, op = self.writer, node.op
        w.name, w.num_outputs = node.name, node.num_outputs
        if isinstance(op, ops.Constant):
            value = op.apply()
            is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
            return [value.astype(self._double) if is_double else value]
        if isinstance(op, ops.Parameter):
            stored, dtype = self.stored[node.name], np.dtype(op.weight.dtype)
            return [w.cast(stored, dtype) if is_float(dtype) else stored]
        arguments, rest = inputs[: node.num_arguments], inputs[node.num_arguments :]
        w.weights = {local: self.stored[name] for local, name in node.weight_names.items()}
        w.weights |= {local: w.value(x) for local, x in zip(node.tied, rest, strict=False)}
        if type(op) in (ops.If, ops.Loop, ops.Scan):
            return self._control_flow(node, arguments, rest[len(node.tied) :])
        if node.subgraphs and op.onnx_name:
            raise ValueError("its subgraphs can't be exported")
        if arguments and type(op) in RULES and not op.folds and arguments[0] is not None:
            source = Tensor(node.graph, node.inputs[0] or Edge(0))
            arguments[0] = dataclasses.replace(w.value(arguments[0]), source=source)
        return as_tuple(w.call(op, *arguments))[: node.num_outputs]

    def _control_flow(self, node: Node, arguments: list[Any], captured: list[Any]) -> Sequence[Any]:
        w, op, supply, bodies = self.writer, node.op, iter(captured), {}
        arguments = [x if x is None else w.value(x) for x in arguments]
        types = [] if isinstance(op, ops.If) else [x and x.type for x in arguments]
        if is_loop := isinstance(op, ops.Loop):
            types[:2] = tensor_type(np.int64, ()), tensor_type(bool, ())
            arguments += [None] * (2 - len(arguments))
        for field, body in op.settings().items():
            if not isinstance(body, Graph):
                continue
            with w.subgraph() as nodes:
                pairs = zip(body.inputs, types, strict=True)
                inputs = [Value(w, w.unique(formal.name), kind) for formal, kind in pairs]
                results = self._nodes(body, inputs, [next(supply) for _ in body.captures])
                results = [w.Identity(x) for x in results]  # A subgraph must make its own outputs.
            bodies[field] = helper.make_graph(nodes, field, _declared(inputs), _declared(results))
        outputs = as_tuple(as_operator(op, w, *arguments, **bodies))
        kept = results[1:] if is_loop else results
        return [dataclasses.replace(x, type=y.type) for x, y in zip(outputs, kept, strict=False)]


def _declared(values: Sequence[Value]) -> list[onnx.ValueInfoProto]:
    return [onnx.ValueInfoProto(name=value.name, type=value.type) for value in values]
