"""Reads a model and its external data, and says what is wrong with a bad file."""

import contextlib
import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from .errors import MAX_CONSTANT_BYTES, MAX_SUBGRAPH_DEPTH, OnnxError

Source = str | os.PathLike[str] | bytes | onnx.ModelProto
_Body = onnx.GraphProto | onnx.FunctionProto

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "a Git LFS pointer, not the data; fetch it with `git lfs pull`"
_MAP_TYPE = "pallas_ops.map_type"
_MICROSOFT = "com.microsoft"
# ONNX's domains that the model uses without importing them, and so in their newest opsets.
_ASSUMED = "assumed_domains"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "compressed with gzip",
    b"\x80\x02": "a pickle",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"<": "an HTML or XML page",
}


class _Unreadable(Exception):
    """Why a file or a tensor can't be read."""


@dataclass
class ModelFile:
    """A model with its tensors in memory, and why any of them could not be read."""

    model: ir.Model
    problems: list[str] = field(default_factory=list)
    has_external_data: bool = False


def describe(source: Source) -> str:
    """What an error calls the model."""
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"


def read_model(source: Source) -> ModelFile:
    """Reads a model, leaving `source` as it is."""
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise TypeError(
            f"expected a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        if isinstance(source, onnx.ModelProto):
            proto = source
        else:
            proto = _parse(source if isinstance(source, bytes) else Path(source).read_bytes())
        model = _deserialize(proto)
    except _Unreadable as error:
        raise OnnxError(f"can't read {describe(source)}", [str(error)]) from None
    file = ModelFile(model)
    _read_tensors(file, path)
    return file


def to_array(tensor: Any) -> np.ndarray:
    """A tensor's data, with strings as `str` objects."""
    if tensor.dtype == ir.DataType.STRING:
        strings = [text.decode() for text in tensor.string_data()]
        return np.array(strings, object).reshape(tensor.shape.numpy())
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> ir.TensorProtocol:
    if array.dtype.kind not in "OSTU":
        return ir.Tensor(array)
    strings = [text if isinstance(text, bytes) else text.encode() for text in array.flat]
    return ir.StringTensor(strings, shape=ir.Shape(array.shape))


def data_locations(path: Path) -> set[str] | None:
    """The files that a model's external data is in, or `None` if the model can't be read."""
    try:
        graphs = list(_graph_protos(_parse(path.read_bytes())))
    except _Unreadable:
        return None
    entries = (x for graph in graphs for t in _tensor_protos(graph) for x in t.external_data)
    return {os.fsdecode(entry.value) for entry in entries if entry.key == "location"}


def _parse(data: bytes) -> onnx.ModelProto:
    if not data:
        raise _Unreadable("the file is empty")
    if data.startswith(_LFS_POINTER):
        raise _Unreadable(f"the file is {_LFS_ADVICE}")
    for magic, description in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise _Unreadable(f"the file is not an ONNX model: it is {description}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        pass
    # Every writer starts with field 1, the IR version.
    if data[0] != 0x08:
        raise _Unreadable("the file is not an ONNX model in the binary format")
    raise _Unreadable(
        f"the file, of {len(data)} bytes, is truncated or damaged, "
        f"or nests subgraphs far past the limit of {MAX_SUBGRAPH_DEPTH}"
    )


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        lacks = "opset_import" if proto.HasField("graph") else "graph"
        raise _Unreadable(f"it has no {lacks}, so it is truncated or not an ONNX model")
    for graph in _graph_protos(proto):
        _check_names(graph)
        for tensor in _tensor_protos(graph):
            _check_external_fields(tensor)
    if any(_has_sparse_tensors(graph) or _maps(graph) for graph in _graph_protos(proto)):
        proto = copy.deepcopy(proto)
        _densify(proto)
        _hide_map_types(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise _Unreadable(f"the model is malformed: {cause}") from None
    _complete_opsets(model, proto)
    return model


def _complete_opsets(model: ir.Model, proto: onnx.ModelProto) -> None:
    """Reads the imports as onnxruntime does. A domain that it knows needs none."""
    model.opset_imports.clear()
    model.opset_imports.update({_domain(x.domain): x.version for x in proto.opset_import})
    for function in model.functions.values():
        if "ai.onnx" in function.opset_imports:
            function.opset_imports[""] = function.opset_imports.pop("ai.onnx")
    used = {_domain(node.domain) for graph in _graph_protos(proto) for node in graph.node}
    if _MICROSOFT in used:
        model.opset_imports.setdefault(_MICROSOFT, 1)
    versions = onnx.defs.C.schema_version_map()
    assumed = model.meta[_ASSUMED] = (used & versions.keys()) - model.opset_imports.keys()
    model.opset_imports.update({domain: versions[domain][1] for domain in assumed})


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _graph_protos(model: onnx.ModelProto) -> Iterator[_Body]:
    """Every graph and function. Depth is checked here, since deserialisation recurses."""
    pending = [(graph, 0) for graph in (model.graph, *model.functions)]
    while pending:
        graph, depth = pending.pop()
        if depth > MAX_SUBGRAPH_DEPTH:
            raise _Unreadable(f"subgraphs nest deeper than the limit of {MAX_SUBGRAPH_DEPTH}")
        yield graph
        for attribute in _attribute_protos(graph):
            children = [attribute.g] if attribute.HasField("g") else attribute.graphs
            pending.extend((child, depth + 1) for child in children)


def _attribute_protos(graph: _Body) -> list[onnx.AttributeProto]:
    return [attribute for node in graph.node for attribute in node.attribute]


def _tensor_protos(graph: _Body) -> list[onnx.TensorProto]:
    held = [attribute.t for attribute in _attribute_protos(graph) if attribute.HasField("t")]
    return [*getattr(graph, "initializer", ()), *held]


def _value_protos(graph: _Body) -> list[onnx.ValueInfoProto]:
    ends = [*graph.input, *graph.output] if isinstance(graph, onnx.GraphProto) else []
    return [*ends, *graph.value_info]


def _check_names(graph: _Body) -> None:
    """Protobuf hands over a name that isn't UTF-8 as bytes."""
    values = _value_protos(graph)
    named: list[Any] = [*values, *_tensor_protos(graph), *_attribute_protos(graph)]
    names = [x.name for x in named]
    names += [size.dim_param for value in values for size in value.type.tensor_type.shape.dim]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    for name in names:
        if isinstance(name, bytes):
            raise _Unreadable(f"the name {name!r} is not UTF-8")


def _check_external_fields(tensor: onnx.TensorProto) -> None:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return
    fields: dict[str, Any] = {entry.key: entry.value for entry in tensor.external_data}
    subject = f"the external data of tensor {tensor.name!r}"
    if not (location := fields.get("location")):
        raise _Unreadable(f"{subject} has no location")
    if isinstance(location, bytes) or "\0" in location:
        raise _Unreadable(f"{subject} has the location {location!r}, which is no UTF-8 file name")
    for key in ("offset", "length"):
        if not str(value := fields.get(key, 0)).strip().isdecimal():
            raise _Unreadable(f"{subject} has the {key} {value!r}, which is not a count of bytes")


def _check_has_data(tensor: onnx.TensorProto, name: str | None) -> None:
    """onnx-ir would read a tensor without data as zeros."""
    typed = onnx.helper.tensor_dtype_to_field(tensor.data_type) if tensor.data_type else "raw_data"
    if math.prod(tensor.dims) == 0 or tensor.HasField("raw_data") or getattr(tensor, typed):
        return
    if tensor.external_data:
        raise _Unreadable(f"tensor {name!r} has external_data, but data_location is not EXTERNAL")
    raise _Unreadable(f"tensor {name!r} has the shape {tuple(tensor.dims)}, but no data")


def _has_sparse_tensors(graph: _Body) -> bool:
    return bool(getattr(graph, "sparse_initializer", ())) or any(
        attribute.HasField("sparse_tensor") for attribute in _attribute_protos(graph)
    )


def _densify(model: onnx.ModelProto) -> None:
    """Replaces the model's sparse tensors by ordinary ones."""
    budget = MAX_CONSTANT_BYTES

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal budget
        try:
            values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
            budget -= abs(math.prod(sparse.dims)) * values.itemsize
            if budget < 0:
                raise ValueError(f"expanding it passes the limit of {MAX_CONSTANT_BYTES} bytes")
            array = np.zeros(tuple(sparse.dims), values.dtype)
            places = np.unravel_index(indices, array.shape) if indices.ndim == 1 else indices.T
            array[tuple(places)] = values
        except (ValueError, TypeError, IndexError) as error:
            raise _Unreadable(f"sparse tensor {sparse.values.name!r}: {error}") from None
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    for graph in _graph_protos(model):
        if isinstance(graph, onnx.GraphProto):
            graph.initializer.extend(map(dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
        for attribute in _attribute_protos(graph):
            if attribute.HasField("sparse_tensor"):
                value = dense(attribute.sparse_tensor)
                attribute.CopyFrom(onnx.helper.make_attribute("value", value))


def _holds_map(declared: onnx.TypeProto) -> bool:
    case = declared.WhichOneof("value")
    if case in ("sequence_type", "optional_type"):
        return _holds_map(getattr(declared, case).elem_type)
    return case == "map_type"


def _maps(graph: _Body) -> list[onnx.ValueInfoProto]:
    return [value for value in _value_protos(graph) if _holds_map(value.type)]


def _hide_map_types(model: onnx.ModelProto) -> None:
    """onnx-ir has no map type, so such a type waits in its value's metadata for `write_model`."""
    for graph in _graph_protos(model):
        for value in _maps(graph):
            value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def write_model(model: ir.Model, path: Path, external_data: str | None) -> None:
    """Writes a model that `read_model` read, with the types of its maps."""
    for domain in model.meta.pop(_ASSUMED, ()):  # The runtime's newest may be older than ours.
        del model.opset_imports[domain]
    ir.save(model, path, format="protobuf", external_data=external_data)
    values = [*model.graph.inputs, *model.graph.outputs]
    values += [value for node in model.graph.all_nodes() for value in node.outputs]
    if not any(_MAP_TYPE in value.metadata_props for value in values):
        return
    proto = onnx.ModelProto.FromString(path.read_bytes())
    for graph in _graph_protos(proto):
        for declared in _value_protos(graph):
            for entry in [x for x in declared.metadata_props if x.key == _MAP_TYPE]:
                declared.type.ParseFromString(bytes.fromhex(entry.value))
                declared.metadata_props.remove(entry)
    path.write_bytes(proto.SerializeToString())


def _read_tensors(file: ModelFile, path: Path | None) -> None:
    """Brings into memory every tensor that the model stores, as an initializer or an attribute."""

    def read(tensor: ir.TensorProtocol, name: str | None) -> ir.TensorProtocol:
        try:
            if isinstance(tensor, ir.ExternalTensor):
                file.has_external_data = True
                return _read_external(tensor, path)
            if isinstance(tensor, ir.serde.TensorProtoTensor):
                _check_has_data(tensor.raw, name)
            array = to_array(tensor)
            return tensor if array.dtype == object else ir.Tensor(array, tensor.dtype, name=name)
        except _Unreadable as error:
            file.problems.append(str(error))
        except OSError as error:
            file.problems.append(f"can't open the external data of {name!r}: {error.strerror}")
        except (ValueError, TypeError, OverflowError, AssertionError) as error:
            file.problems.append(f"tensor {name!r} does not hold what it declares: {error}")
        return ir.Tensor(np.zeros(0, np.float32), name=name)  # Lets loading find more problems.

    for root in (file.model.graph, *(function.graph for function in file.model.functions.values())):
        for graph in (root, *root.subgraphs()):
            for name, value in graph.initializers.items():
                if value.const_value is not None:
                    value.const_value = read(value.const_value, name)
        for node in root.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, read(attribute.value, node.name))


def _read_external(tensor: ir.ExternalTensor, model_path: Path | None) -> ir.Tensor:
    data = f"external data {os.fspath(tensor.location)!r}"
    if model_path is None:
        raise _Unreadable(f"{data} can be found only from the model's path; pass the path")
    path = Path(os.path.realpath(model_path.parent / tensor.location))
    # A model hub's cache links the model and its data into one folder of blobs.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    escapes = os.path.isabs(tensor.location) or os.path.normpath(tensor.location).startswith("../")
    if escapes or not (path.is_relative_to(folders[0]) or path.parent == folders[1]):
        raise _Unreadable(f"{data} is outside the model's folder")
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        path.stat()  # Raises for a name that is too long, which `is_file` may call missing.
    if not path.is_file():
        raise _Unreadable(f"{data} is missing from {os.fspath(model_path.parent)!r}")
    with path.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise _Unreadable(f"{data} is {_LFS_ADVICE}")
    if tensor.length not in (None, tensor.nbytes):
        raise ValueError(f"it needs {tensor.nbytes} bytes, and its length is {tensor.length}")
    if (tensor.offset or 0) + tensor.nbytes > (size := path.stat().st_size):
        raise _Unreadable(f"{data} is truncated: it ends after {size} bytes")
    mapped = ir.ExternalTensor(
        path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name
    )
    # A copy, because a mapping changes or kills the process when its file is written again.
    return ir.Tensor(np.array(mapped.numpy()), tensor.dtype, name=tensor.name)
