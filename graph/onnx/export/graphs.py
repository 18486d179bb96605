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
from onnx_ir.passes import common as passes

from ... import ops
from ...ir import Edge, Graph, Node, Tensor
from ...ir.analysis import live_nodes
from ...ir.signature import completed, unknown_weights, weight_problems
from ...op import Op, Weight
from ...op.application import as_tuple
from ...op.values import canonical, is_float
from ...passes.adapters import former_names, renamed
from ...passes.modes import in_mode
from .. import records
from ..errors import OnnxError
from ..files import to_tensor
from ..save import MAX_INLINE_BYTES, write_safely
from ..weights import stored_tensors
from .operators import as_operator
from .writer import RULES, NeedsOpset, Rule, Value, Writer, element_type

# The first in which `GroupNormalization` has a scale for each channel.
_OLDEST_OPSETS = {"": 21, "ai.onnx.ml": 3}
_LARGEST_CONSTANT_NODE = 1024  # Elements. Only initializers can go in a file of external data.

#: Why these op classes can't be exported.
REFUSED: dict[type[Op], str] = {
    ops.Custom: "it is a Python function",
    ops.LinearTokenLoss: "its objective is a Python function",
    ops.BatchedScan: "ONNX withdrew this form of Scan after opset 8",
}


def export_onnx(
    graph: Graph, params: Mapping[str, Any], state: Mapping[str, Any], path: str | os.PathLike[str]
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
    action, declared = "can't export the graph", graph.weights()
    given = renamed({**state, **params}, former_names(graph))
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
    model = _model(main)
    model.metadata_props.update(graph.metadata)
    _record_roles(model, declared, exporter.stored, given)
    size = sum(stored.tensor.nbytes for stored in stored_tensors(model).values())
    write_safely(model, Path(path), size > MAX_INLINE_BYTES)


def _model(main: ir.Graph) -> ir.Model:
    imports = [onnx.helper.make_opsetid(*pair) for pair in main.opset_imports.items()]
    version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = ir.Model(main, ir_version=version, producer_name="pallas-ops")
    passes.NameFixPass()(model)
    passes.LiftConstantsToInitializersPass(size_limit=_LARGEST_CONSTANT_NODE + 1)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    if any(map(_lacks_rank, main.outputs)):
        passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for output in filter(_lacks_rank, main.outputs):
        message = f"The rank of output {output.name!r} is unknown; onnx.checker needs it."
        warnings.warn(message, stacklevel=3)
    return model


def _lacks_rank(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.shape is None


def _record_roles(
    model: ir.Model,
    declared: Mapping[str, Weight],
    stored: Mapping[str, Value],
    given: Collection[str],
) -> None:
    """Notes the role and the tie of each stored tensor, so that loading need not guess them."""
    for tensor in stored_tensors(model).values():
        tensor.metadata[records.ROLE] = "constant"
    for name, weight in declared.items():
        entries = stored[name].raw.metadata_props
        entries[records.ROLE] = "parameter" if weight.trainable else "buffer"
        if weight.tie and not weight.separate and name not in given:
            original = stored.get(weight.tie.name)
            entries[records.TIED_TO] = str(original.raw.name) if original else ""
            if weight.tie.transposed:
                entries[records.TRANSPOSED] = "true"


def rule_for(op: Op) -> Rule:
    """A subclass may compute anything, so it inherits no rule."""
    rule = vars(type(op)).get("to_onnx") or RULES.get(type(op))
    if rule is None and op.onnx_name is None:
        raise ValueError(REFUSED.get(type(op), "ONNX has no operator for it; define to_onnx"))
    return rule or as_operator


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

    def main_graph(self) -> ir.Graph:
        w, graph, main = self.writer, self.graph, self.writer.graph
        for node in graph.inputs:
            dtype, shape = node.op.settings().values()
            if dtype is None:
                self.problems.append(f"input {node.name!r} has no dtype")
                dtype = np.float32
            main.inputs.append(ir.val(node.name, element_type(dtype), shape))
        for name, weight in graph.weights().items():
            array = np.asarray(self.weights[name])
            is_default_double = array.dtype == np.float64 and weight.dtype != array.dtype
            tensor = to_tensor(array.astype(self._double) if is_default_double else array)
            self.stored[name] = Value(w, ir.val(name, const_value=tensor))
        results = self._nodes(graph, [])
        for name, result, edge in zip(graph.output_names, results, graph.outputs, strict=True):
            main.outputs.append(self._output(name, result, Tensor(graph, edge)))
        # A weight that shares an input's or output's name goes last, to get a name that is free.
        taken = {*graph.input_names, *graph.output_names}
        for name in sorted(self.stored, key=taken.__contains__):
            if self.stored[name].raw.uses():
                main.register_initializer(self.stored[name].raw)
        return main

    def _output(self, name: str, result: Any, tensor: Tensor) -> ir.Value:
        w, dtype = self.writer, tensor.dtype
        w.name = name
        result = w.value(result)
        if dtype is not None and result.dtype is None:
            result = w.cast(result, dtype)
        elif dtype is not None and is_float(dtype) and canonical(result.dtype) != canonical(dtype):
            result = w.cast(result, dtype)  # JAX's promotion differs a little from the writer's.
        if result.raw.type is None and not self.problems:
            self.problems.append(f"the type of output {name!r} is not known")
        output = w.append("Identity", [result])[0].raw
        output.type = result.raw.type
        if result.dtype is not None and tensor.shape is not None:
            output.shape = ir.Shape(tensor.shape)
        return output

    def _nodes(self, graph: Graph, captured: Sequence[Any], prefix: str = "") -> list[Any]:
        """Writes a graph's nodes, and returns its results. Constants stay arrays until read."""
        indices = [*(node.index for node in graph.inputs), *graph.captures.values()]
        w = self.writer
        inputs = [Value(w, x) for x in w.graph.inputs]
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
            w.name, w.num_outputs = prefix + node.name, node.num_outputs
            try:
                bind(node.index, self._node(node, [edge and values[edge] for edge in node.inputs]))
            except (ValueError, TypeError) as error:
                self.problems.append(f"node {node.name!r} ({node.op.kind}): {error}".rstrip("."))
                bind(node.index, [Value(w, ir.val("unknown"))] * node.num_outputs)
        return [values[edge] for edge in graph.outputs]

    def _node(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        w, op = self.writer, node.op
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
        has_rule = rule_for(op) is not as_operator
        if has_rule and arguments and not op.folds and arguments[0] is not None:
            source = Tensor(node.graph, node.inputs[0] or Edge(0))
            arguments[0] = dataclasses.replace(w.value(arguments[0]), source=source)
        return as_tuple(w.call(op, *arguments))[: node.num_outputs]

    def _control_flow(self, node: Node, arguments: list[Any], captured: list[Any]) -> Sequence[Any]:
        w, op, supply, bodies = self.writer, node.op, iter(captured), {}
        arguments = [x if x is None else w.value(x) for x in arguments]
        types = [] if isinstance(op, ops.If) else [x and x.raw.type for x in arguments]
        shapes: list[ir.Shape | None] = [None] * len(types)
        if is_loop := isinstance(op, ops.Loop):  # Its body takes the iteration and the condition.
            types[:2] = ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.BOOL)
            shapes[:2] = ir.Shape(()), ir.Shape(())
            arguments += [None] * (2 - len(arguments))
        for field, body in op.settings().items():
            if not isinstance(body, Graph):
                continue
            prefix = f"{w.name}/{field}/"  # No name may be used again in a later, outer node.
            with w.subgraph(field) as bodies[field]:
                for name, dtype, shape in zip(body.input_names, types, shapes, strict=True):
                    w.graph.inputs.append(ir.val(prefix + name, type=dtype, shape=shape))
                results = self._nodes(body, [next(supply) for _ in body.captures], prefix)
                w.name = f"{prefix}output"  # A subgraph must make its own outputs.
                results = [w.Identity(x).raw for x in results]
                w.graph.outputs.extend(results)
        outputs = as_tuple(as_operator(op, w, *arguments, **bodies))
        for output, result in zip(outputs, results[1:] if is_loop else results, strict=False):
            output.raw.type = result.type
        return outputs
