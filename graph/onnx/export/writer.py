"""Writing ONNX nodes one at a time, with the casts that JAX would have made silently."""

import collections
import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from ...ir import Tensor
from ...op import Op
from ...op.values import is_float
from ...shapes.sizes import Shape
from .. import records
from ..errors import MAX_SUBGRAPH_DEPTH
from ..schemas import newest_opset

_LARGEST_CONSTANT_NODE = 1024  # Elements. Only initializers can go in a file of external data.

#: `rule(op, writer, *inputs)` writes a node as ONNX operators, and returns its results.
Rule = Callable[..., Any]
RULES: dict[type[Op], Rule] = {}


def exports(*kinds: type[Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


class NeedsOpset(Exception):
    """An operator or an attribute is newer than the opset that is being written."""

    def __init__(self, domain: str, version: int) -> None:
        self.domain, self.version = domain, version


def _operator(name: str, *, reflected: bool = False) -> Callable[..., "Value"]:
    return lambda *xs: xs[0].writer.add(name, *(xs[::-1] if reflected else xs))


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A value of the file. `type` has no shape, and is `None` where it isn't known."""

    writer: "Writer"
    name: str
    type: onnx.TypeProto | None
    #: The tensor of the graph that it stands for.
    source: Tensor | None = None

    @property
    def dtype(self) -> np.dtype | None:
        code = self.type.tensor_type.elem_type if self.type else 0
        return helper.tensor_dtype_to_np_dtype(code) if code else None

    @property
    def shape(self) -> Shape:
        if self.source is None or self.source.shape is None:
            raise ValueError("the rank of its input is not known")
        return self.source.shape

    __array_ufunc__ = None
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __invert__ = _operator("And"), _operator("Or"), _operator("Not")
    __neg__, __matmul__ = _operator("Neg"), _operator("MatMul")


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def tensor_type(dtype: Any, shape: Shape | None = None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(element_type(dtype), shape)


class Writer:
    """Collects nodes. `writer.Gather(x, 0, axis=1)` writes one, and returns its result.

    An input is a `Value`, an array, a list, or a Python number, which takes its partners' type.
    """

    def __init__(self, opsets: Mapping[str, int], rule_for: Callable[[Op], Rule]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, np.ndarray] = {}
        self.opsets = {"": opsets[""]}
        #: The name and the weights of the graph's node that is being written.
        self.name = ""
        self.weights: Mapping[str, Value] = {}
        self.num_outputs = 1
        self._chosen, self._rule_for = opsets, rule_for
        self._depth = 0
        self._taken: collections.Counter[str] = collections.Counter()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.add, operator)

    def unique(self, name: str) -> str:
        candidate = name
        while self._taken[candidate]:
            candidate = f"{name}_{self._taken[name]}"
            self._taken[name] += 1
        self._taken[candidate] += 1
        return candidate

    def schema(self, operator: str, domain: str = "") -> OpSchema:
        if not onnx.defs.has(operator, domain):
            raise ValueError(f"{f'{domain}.' if domain else ''}{operator} is not standard ONNX")
        version = self.opsets.setdefault(domain, self._chosen.get(domain, 1))
        if not onnx.defs.has(operator, version, domain):
            raise NeedsOpset(domain, version + 1)
        return onnx.defs.get_schema(operator, version, domain)

    def require_attribute(self, schema: OpSchema, matches: Callable[[str], bool]) -> None:
        """Moves to the first later opset that gives the operator such an attribute, if any does."""
        if any(map(matches, schema.attributes)):
            return
        for version in range(self.opsets[schema.domain] + 1, newest_opset(schema.domain) + 1):
            later = onnx.defs.get_schema(schema.name, version, schema.domain)
            if any(map(matches, later.attributes)):
                raise NeedsOpset(schema.domain, version)

    def add(
        self, operator: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> Any:
        """Writes a node. Attributes that are `None` are left out."""
        schema = self.schema(operator, domain)
        if schema.deprecated:
            raise ValueError(f"ONNX has withdrawn {operator}")
        values = self._conformed(schema, list(inputs))
        node = self.append(operator, values, outputs, domain)
        node.attribute.extend(
            helper.make_attribute(name, _attribute(value, schema.attributes[name].type))
            for name, value in attributes.items()
            if value is not None
        )
        types = {value.name: value.type for value in values if value}
        inferred = {}
        if all(types.values()) and not any(a.HasField("g") for a in node.attribute):
            inferred = self._infer(schema, node, types)
        results = tuple(Value(self, name, inferred.get(name)) for name in node.output)
        return results[0] if outputs == 1 else results

    def append(
        self, operator: str, inputs: Sequence[Value | None], outputs: int = 1, domain: str = ""
    ) -> onnx.NodeProto:
        """Writes a node as it is given, with no attributes yet."""
        names = [self.unique(self.name) for _ in range(outputs)]
        sources = [value.name if value else "" for value in inputs]
        self.nodes.append(helper.make_node(operator, sources, names, names[0], domain=domain))
        return self.nodes[-1]

    def record(self, **settings: bool | int) -> None:
        """Notes on the last node how it trains, for `load_onnx`."""
        self.nodes[-1].metadata_props.add(key=records.SETTINGS, value=json.dumps(settings))

    def _infer(self, schema: OpSchema, node: onnx.NodeProto, types: Any) -> dict[str, Any]:
        opsets = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, node, types, None, None, opsets
            )
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(str(error).splitlines()[0]) from None
        for result in inferred.values():
            if result.HasField("tensor_type"):
                result.tensor_type.ClearField("shape")
        return {name: result for name, result in inferred.items() if result.WhichOneof("value")}

    def _conformed(self, schema: OpSchema, inputs: list[Any]) -> list[Value | None]:
        """The inputs, promoted where they must share a type, and in a type that is allowed."""
        while inputs and inputs[-1] is None:
            inputs.pop()
        allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
        groups: dict[tuple[str, int], list[int]] = {}
        for position in (i for i, x in enumerate(inputs) if x is not None):
            if position >= schema.max_input:
                raise ValueError(f"ONNX's {schema.name} takes at most {schema.max_input} inputs")
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            key = formal.type_str, -1 if formal.is_homogeneous else position
            groups.setdefault(key, []).append(position)
        for (parameter, _), positions in groups.items():
            members = [inputs[position] for position in positions]
            unknown = next((x for x in members if isinstance(x, Value) and x.dtype is None), None)
            if unknown is None:
                dtype = _allowed(promoted(*members), allowed.get(parameter, [parameter]))
                members = [self.cast(x, dtype) for x in members]
            else:
                members = [x if isinstance(x, Value) else self.like(x, unknown) for x in members]
            for position, member in zip(positions, members, strict=True):
                inputs[position] = member
        return inputs

    def value(self, x: Any) -> Value:
        return x if isinstance(x, Value) else self.cast(x, promoted(x))

    def cast(self, x: Any, dtype: Any) -> Value:
        if isinstance(x, Value):
            if x.dtype is not None and x.dtype == dtype:
                return x
            return dataclasses.replace(self.Cast(x, to=dtype), type=tensor_type(dtype))
        array = np.asarray(x).astype(dtype)
        if array.size > _LARGEST_CONSTANT_NODE:
            return self.initializer(self.name, array)
        node = self.append("Constant", [])
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(array)))
        return Value(self, node.output[0], tensor_type(dtype))

    def like(self, x: Any, other: Value) -> Any:
        """`x` in the type of `other`. `None` stays `None`."""
        if x is None or other.dtype is not None:
            return None if x is None else self.cast(x, other.dtype)
        return self.CastLike(x, other)

    def widened(self, x: Value) -> Value:
        return self.cast(x, np.float32) if x.dtype is not None and x.dtype.itemsize < 4 else x

    def initializer(self, name: str, array: np.ndarray) -> Value:
        self.initializers[name := self.unique(name)] = array
        return Value(self, name, tensor_type(array.dtype))

    def weight(self, name: str, like: Value | None = None, absent: Any = None) -> Any:
        """One of the node's weights, or else `absent`, in the type of `like`."""
        weight = self.weights.get(name, absent)
        return weight if like is None else self.like(weight, like)

    def size(self, x: Value, axis: int) -> Value:
        return self.Gather(self.Shape(x), axis)

    def call(self, op: Op, *inputs: Any, scope: str | None = None) -> Any:
        """Writes another op, whose weights are those under `scope`."""
        outer, prefix = self.weights, f"{scope}." if scope else ""
        self.weights = {n.removeprefix(prefix): x for n, x in outer.items() if n.startswith(prefix)}
        try:
            return self._rule_for(op)(op, self, *inputs)
        finally:
            self.weights = outer

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """Collects the nodes that are written inside in a list of their own."""
        if self._depth == MAX_SUBGRAPH_DEPTH:
            raise ValueError(f"subgraphs nest deeper than the limit of {MAX_SUBGRAPH_DEPTH}")
        outer = self.nodes, self.name, self.weights, self.num_outputs, self._depth
        self.nodes, self._depth = [], self._depth + 1
        try:
            yield self.nodes
        finally:
            self.nodes, self.name, self.weights, self.num_outputs, self._depth = outer


def promoted(*operands: Any) -> np.dtype:
    """The operands' common type by JAX's rules, but with 64-bit integers kept."""
    numbers = [x for x in operands if type(x) in (int, float)]
    arrays = [
        x if hasattr(x, "dtype") else np.asarray(x) for x in operands if type(x) not in (int, float)
    ]
    dtypes = {np.dtype(object) if x.dtype.kind in "UST" else x.dtype for x in arrays}
    floats = set(filter(is_float, dtypes))
    if not floats and any(type(x) is float for x in numbers):
        return np.dtype(np.float32)
    if numbers and dtypes <= {np.dtype(bool)}:
        return np.dtype(np.int64)
    return np.dtype(functools.reduce(jnp.promote_types, floats or dtypes))


def _allowed(dtype: np.dtype, allowed: Sequence[str]) -> np.dtype:
    """`dtype`, or the wider type that an operator takes in its place."""
    wider = (np.float32,) if is_float(dtype) else (np.int64, np.int32, np.float32)
    for candidate in (dtype, *wider):
        if f"tensor({onnx.TensorProto.DataType.Name(element_type(candidate)).lower()})" in allowed:
            return np.dtype(candidate)
    return dtype


def _attribute(value: Any, kind: Any) -> Any:
    if kind == OpSchema.AttrType.INT:
        return int(value) if isinstance(value, int | np.integer) else element_type(value)
    if kind == OpSchema.AttrType.TENSOR:
        return numpy_helper.from_array(np.asarray(value))
    if kind == OpSchema.AttrType.FLOATS:
        return [float(x) for x in value]
    if kind == OpSchema.AttrType.INTS:
        return [int(x) for x in value]
    return float(value) if kind == OpSchema.AttrType.FLOAT else value
