"""Writing ONNX nodes one at a time, with the casts that JAX would have made silently."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ...ir import Tensor
from ...op import Op
from ...op.values import is_float
from ...shapes.sizes import Shape
from .. import records
from ..errors import MAX_SUBGRAPH_DEPTH
from ..files import to_tensor
from ..schemas import infer_types, newest_opset

#: `rule(op, writer, *inputs)` writes a node as ONNX operators, and returns its results.
Rule = Callable[..., Any]
RULES: dict[type[Op], Rule] = {}


def exports(*op_classes: type[Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_classes, rule))
        return rule

    return register


class NeedsOpset(Exception):
    """An operator, attribute or type is newer than the opset that is being written."""

    def __init__(self, domain: str, version: int) -> None:
        self.domain, self.version = domain, version


def _operator(name: str, *, reflected: bool = False) -> Callable[..., "Value"]:
    return lambda *xs: xs[0].writer.add(name, *(xs[::-1] if reflected else xs))


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A value of the file, with Python's operators."""

    writer: "Writer"
    raw: ir.Value
    #: The tensor of the graph that it stands for.
    source: Tensor | None = None

    @property
    def dtype(self) -> np.dtype | None:
        """`None` for a sequence, or where it isn't known."""
        return self.raw.type.dtype.numpy() if isinstance(self.raw.type, ir.TensorType) else None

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


def element_type(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


class Writer:
    """Builds an `onnx_ir` graph. `writer.Gather(x, 0, axis=1)` adds a node, and returns its result.

    An input is a `Value`, an array, a list, or a Python number, which takes the other inputs' type.
    Nodes and values are named after the node that they come from; a later pass makes names unique.
    """

    def __init__(self, opsets: Mapping[str, int], rule_for: Callable[[Op], Rule]) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opsets[""]}, name="main")
        self.opsets = self.graph.opset_imports
        #: The name and the weights of the graph's node that is being written.
        self.name = ""
        self.weights: Mapping[str, Value] = {}
        self.num_outputs = 1
        self._chosen, self._rule_for = opsets, rule_for
        self._depth = 0

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.add, operator)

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

    def require_dtype(self, dtype: Any) -> None:
        """Moves to the next opset if only a later one has this type."""
        name, version = _type_name(dtype), self.opsets[""]
        if name not in _castable(version) and name in _castable(newest_opset("")):
            raise NeedsOpset("", version + 1)

    def add(
        self, operator: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> Any:
        """Writes a node. Attributes that are `None` are left out."""
        schema = self.schema(operator, domain)
        if schema.deprecated:
            raise ValueError(f"ONNX has withdrawn {operator}")
        converted = [self._attribute(schema, k, v) for k, v in attributes.items() if v is not None]
        values = self._promote_inputs(schema, list(inputs))
        results = self.append(operator, values, converted, outputs, domain)
        infer_types(schema, self.graph[-1], self.opsets)
        return results[0] if outputs == 1 else results

    def append(
        self,
        operator: str,
        inputs: Sequence[Value | None],
        attributes: Sequence[ir.Attr] = (),
        outputs: int = 1,
        domain: str = "",
    ) -> tuple[Value, ...]:
        """Writes a node as it is given, with no casts or checks."""
        operands = [None if x is None else x.raw for x in inputs]
        results = [ir.val(self.name) for _ in range(outputs)]
        node = ir.Node(domain, operator, operands, attributes, outputs=results, name=self.name)
        self.graph.append(node)
        return tuple(Value(self, result) for result in results)

    def record(self, **settings: bool | int) -> None:
        """Notes on the last node how it trains, for `load_onnx`."""
        self.graph[-1].metadata_props[records.SETTINGS] = json.dumps(settings)

    def _attribute(self, schema: OpSchema, name: str, value: Any) -> ir.Attr:
        declared = ir.AttributeType(cast(int, schema.attributes[name].type))
        if declared == ir.AttributeType.INT and not isinstance(value, int | np.integer):
            self.require_dtype(value)
            value = element_type(value)
        elif declared == ir.AttributeType.TENSOR:
            value = to_tensor(np.asarray(value))
        return ir.Attr(name, declared, value)

    def _promote_inputs(self, schema: OpSchema, inputs: list[Any]) -> list[Value | None]:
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
                self.require_dtype(dtype := promoted(*members))
                dtype = _allowed(dtype, allowed.get(parameter, [parameter]))
                members = [self.cast(x, dtype) for x in members]
            else:
                members = [x if isinstance(x, Value) else self.like(x, unknown) for x in members]
            for position, member in zip(positions, members, strict=True):
                inputs[position] = member
        return inputs

    def value(self, x: Any) -> Value:
        return x if isinstance(x, Value) else self.cast(x, promoted(x))

    def cast(self, x: Any, dtype: Any) -> Value:
        if not isinstance(x, Value):
            tensor = to_tensor(np.asarray(x).astype(dtype))
            (x,) = self.append("Constant", [], [ir.AttrTensor("value", tensor)])
        elif x.dtype is not None and x.dtype == dtype:
            return x
        else:
            x = self.Cast(x, to=dtype)
        x.raw.dtype = element_type(dtype)
        return x

    def like(self, x: Any, other: Value) -> Any:
        """`x` in the type of `other`. `None` stays `None`."""
        if x is None or other.dtype is not None:
            return None if x is None else self.cast(x, other.dtype)
        return self.CastLike(x, other)

    def widened(self, x: Value) -> Value:
        return self.cast(x, np.float32) if x.dtype is not None and x.dtype.itemsize < 4 else x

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
    def subgraph(self, name: str) -> Iterator[ir.Graph]:
        """The nodes that are written inside go in a new graph."""
        if self._depth == MAX_SUBGRAPH_DEPTH:
            raise ValueError(f"subgraphs nest deeper than the limit of {MAX_SUBGRAPH_DEPTH}")
        outer = self.graph, self.name, self.weights, self.num_outputs, self._depth
        self.graph, self._depth = ir.Graph([], [], nodes=[], name=name), self._depth + 1
        try:
            yield self.graph
        finally:
            self.graph, self.name, self.weights, self.num_outputs, self._depth = outer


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
    if dtype.kind == "c":  # `Cast` takes no complex numbers.
        return dtype
    wider = (np.float32,) if is_float(dtype) else (np.int64, np.int32, np.float32)
    return next((np.dtype(x) for x in (dtype, *wider) if _type_name(x) in allowed), dtype)


def _type_name(dtype: Any) -> str:
    return f"tensor({element_type(dtype).name.lower()})"


@functools.cache
def _castable(opset: int) -> Sequence[str]:
    return onnx.defs.get_schema("Cast", opset).type_constraints[0].allowed_type_strs
