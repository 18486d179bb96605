"""Checking a node against its operator's definition, and reading it as plain Python."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ..op import STRING, Op
from ..op.fields import alternatives
from .errors import OLDEST_OPSET, Unsupported
from .files import to_array

# The integer attributes of ONNX's own operators that hold an element type.
_DTYPE_ATTRIBUTES = frozenset(
    {"to", "dtype", "stash_type", "precision", "softmax_precision"}
    | {"output_dtype", "output_datatype", "output_type"}
)


@functools.cache
def find_schema(domain: str, op_type: str, version: int, required: bool) -> OpSchema | None:
    """ONNX's definition of an operator in an opset, or `None` if it is not one of ONNX's.

    With `required`, it is an error that only other opsets define the operator.
    """
    name = f"{domain}.{op_type}" if domain else op_type
    if not onnx.defs.has(op_type, domain):
        return None
    if version > (newest := newest_opset(domain)):
        raise Unsupported(
            f"opset {version} of {domain or 'ai.onnx'} is newer than the newest, {newest}"
        )
    if not onnx.defs.has(op_type, version, domain):
        if required:
            raise Unsupported(f"opset {version} has no operator {name}")
        return None
    schema = onnx.defs.get_schema(op_type, version, domain)
    if not domain and version < OLDEST_OPSET:  # Still good if the operator hasn't changed since.
        oldest = onnx.defs.get_schema(op_type, OLDEST_OPSET)
        if schema.since_version != oldest.since_version:
            raise Unsupported(f"{name} of opset {version} is older than the oldest, {OLDEST_OPSET}")
    return schema


def newest_opset(domain: str) -> int:
    return onnx.defs.C.schema_version_map().get(domain, (1, 1))[1]


def check_node(
    schema: OpSchema, inputs: Sequence[Any], num_outputs: int, attributes: Mapping[str, ir.Attr]
) -> None:
    """Raises `ValueError` if the node is not what its operator's definition allows."""
    for noun, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", num_outputs, schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise ValueError(f"it has {count} {noun}, but takes {bound}")
    for formal, value in zip(schema.inputs, inputs, strict=False):
        if value is None and formal.option == OpSchema.FormalParameterOption.Single:
            raise ValueError(f"it needs the input {formal.name}")
    formals: Mapping[str, Any] = schema.attributes
    for name, attribute in attributes.items():
        if name not in formals:
            raise ValueError(f"it has the unknown attribute {name!r}")
        if attribute.type != int(formals[name].type):
            raise ValueError(f"{name} must be {formals[name].type.name}, got {attribute.type.name}")
    for name, formal_attribute in formals.items():
        if formal_attribute.required and name not in attributes:
            raise ValueError(f"it needs the attribute {name!r}")


def infer_types(schema: OpSchema, node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Types a new node's outputs, if its inputs have types and it has no subgraph."""
    inputs = {str(i): x.type for i, x in enumerate(node.inputs) if x is not None}
    types = {name: ir.to_proto(x) for name, x in inputs.items() if x is not None}
    if len(types) < len(inputs) or any(
        isinstance(x.value, ir.Graph) for x in node.attributes.values()
    ):
        return
    proto = ir.to_proto(node)  # Inference goes by name, and the names are not unique yet.
    proto.input[:] = ["" if x is None else str(i) for i, x in enumerate(node.inputs)]
    outputs = {f"output {i}": x for i, x in enumerate(node.outputs)}
    proto.output[:] = outputs
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, None, None, imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(str(error).splitlines()[0]) from None
    for name in outputs.keys() & found.keys():
        outputs[name].type = ir.serde.deserialize_type_proto_for_type(found[name])


def count_outputs(schema: OpSchema | None, node: ir.Node) -> int:
    """Optional outputs at the end that have empty names aren't asked for."""
    if schema and schema.outputs[-1].option == OpSchema.FormalParameterOption.Variadic:
        return len(node.outputs)
    return max((count for count, x in enumerate(node.outputs, 1) if x.name), default=1)


def declared_type(value: ir.Value) -> tuple[np.dtype | None, list[int | str | None] | None]:
    """The dtype and shape of an input. Neither is given for a sequence or an optional."""
    if not isinstance(value.type, ir.TensorType):
        return None, None

    def dimension(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size if size >= 0 else None
        # Some exporters write these for any unknown size, so two of them need not be equal.
        return None if size.value in ("", "?", "-1", "None") else size.value

    shape = None if value.shape is None else list(map(dimension, value.shape))
    return _numpy_dtype(value.type.dtype), shape


def _numpy_dtype(code: int) -> np.dtype:
    if code not in set(ir.DataType) - {ir.DataType.UNDEFINED}:
        raise ValueError(f"the element type {code} is unknown")
    return STRING if code == ir.DataType.STRING else ir.DataType(code).numpy()


def attribute_value(
    name: str, attribute: ir.Attr, op_class: type[Op], schema: OpSchema | None
) -> Any:
    """The value of an attribute that isn't a graph; `None` for an element type left undefined."""
    if attribute.type == ir.AttributeType.TENSOR:
        return to_array(attribute.value)
    field = None if schema else op_class.field_types().get(op_class.onnx_field(name) or "")
    is_dtype = name in _DTYPE_ATTRIBUTES if schema else np.dtype in alternatives(field)
    if is_dtype and attribute.type == ir.AttributeType.INT:
        return _numpy_dtype(attribute.value) if attribute.value else None
    return tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value
