"""The tensors that a model stores, what they are called, and which are copies of others."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import onnx_ir as ir

from ..op import Tie
from ..op.values import is_float
from . import records
from .files import to_array


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An initializer, or the float tensor of a `Constant` node."""

    name: str
    value: ir.Value
    tensor: ir.TensorProtocol

    @functools.cached_property
    def array(self) -> np.ndarray:
        return to_array(self.tensor)

    @property
    def in_node(self) -> bool:
        return not self.value.is_initializer()

    @property
    def metadata(self) -> dict[str, str]:
        node = self.value.producer()
        return (self.value if node is None else node).metadata_props

    @property
    def recorded_role(self) -> Literal["parameter", "buffer", "constant"] | None:
        """The role that `export_onnx` wrote."""
        role = self.metadata.get(records.ROLE)
        if role == "parameter" and is_float(self.array.dtype):
            return "parameter"
        return "buffer" if role == "buffer" else "constant" if role == "constant" else None

    @property
    def is_vector(self) -> bool:
        """At most one axis is longer than 1."""
        return self.array.squeeze().ndim <= 1

    @functools.cached_property
    def is_fill(self) -> bool:
        flat = self.array.reshape(-1)
        return all((part == flat[:1]).all() for part in (flat[:64], flat))  # Most fail early.

    def replace(self, array: np.ndarray) -> None:
        """Changes the model."""
        tensor = ir.Tensor(array, self.tensor.dtype, name=self.tensor.name)
        if node := self.value.producer():
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)
        else:
            tensor.name = self.value.name
            self.value.const_value = tensor


def stored_tensors(model: ir.Model) -> dict[str, Stored]:
    """Those of the graph and its subgraphs. A repeated name gets `#2`, `#3`, ..."""
    initializers = (
        (value, value.const_value) for g in model.graphs() for value in g.initializers.values()
    )
    nodes = (x for x in model.graph.all_nodes() if x.op_identifier() == ("", "Constant", ""))
    constants = ((node.outputs[0], x) for node in nodes if (x := _floats_of(node)) is not None)
    stored: dict[str, Stored] = {}
    for value, tensor in itertools.chain(initializers, constants):
        if tensor is not None and value.name:
            names = (f"{value.name}#{n}" if n > 1 else value.name for n in itertools.count(1))
            name = next(name for name in names if name not in stored)
            stored[name] = Stored(name, value, tensor)
    return stored


def _floats_of(constant: ir.Node) -> ir.TensorProtocol | None:
    if (len(constant.inputs), len(constant.outputs), len(constant.attributes)) != (0, 1, 1):
        return None
    (attribute,) = constant.attributes.values()
    if attribute.is_ref():
        return None
    if attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
        return ir.Tensor(np.asarray(attribute.value, np.float32))
    is_tensor = attribute.type == ir.AttributeType.TENSOR
    return attribute.value if is_tensor and attribute.value.dtype.is_floating_point() else None


def find_copies(tensors: Iterable[Stored]) -> Iterator[tuple[Stored, Tie]]:
    """Each matrix or kernel that equals an earlier one, or its transpose, and the first such.

    Vectors and fills are left out: two layers often start with equal ones.
    """
    originals: dict[object, list[Stored]] = collections.defaultdict(list)
    for tensor in tensors:
        array = tensor.array
        if not is_float(array.dtype) or tensor.is_vector or tensor.is_fill:
            continue
        # A transpose keeps these, so few pairs are left to compare in full.
        ends = array.flat[[0, -1]].tobytes(), array.diagonal()[:64].tobytes()
        alike = originals[array.dtype, tuple(sorted(array.shape)), ends]
        ties = (
            Tie(other.name, transposed)
            for other in alike
            for transposed in (False, True)[: 1 + (array.ndim == 2)]
            if np.array_equal(array, other.array.T if transposed else other.array)
        )
        if tie := next(ties, None):
            yield tensor, tie
        else:
            alike.append(tensor)
