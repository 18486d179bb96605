"""The base classes of ops, and how an op declares its weights."""

import dataclasses
import functools
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, dataclass_transform

import jax
import numpy as np
from jax import Array

from .. import upward
from . import fields, pickling
from .fields import DType
from .schema import Schema, schema_of, type_hints

if TYPE_CHECKING:
    from ..onnx.export.writer import Value as OnnxValue
    from ..onnx.export.writer import Writer as OnnxWriter
else:
    OnnxValue = OnnxWriter = Any

Initializer = Callable[[Array, tuple[int, ...], Any], Array]


class Tie(NamedTuple):
    """The weight that another is a copy of."""

    name: str
    transposed: bool = False

    def read(self, weights: Mapping[str, Any]) -> Any:
        return weights[self.name].T if self.transposed else weights[self.name]


@dataclasses.dataclass(frozen=True)
class Weight:
    """An array that a layer owns: in `params` if trainable, else in `state`.

    `init(key, shape, dtype)` makes it, as `jax.nn.initializers` do; a number fills it.
    """

    shape: tuple[int, ...]
    init: Initializer | float | np.ndarray = 0.0
    trainable: bool = True
    dtype: DType = "float32"
    #: Dicts of weights may lack it. It then has the value `init`, an array.
    optional: bool = False
    #: `init` leaves it out, and it is read from that other weight unless it is given.
    tie: Tie | None = None
    #: It only starts equal to `tie`, so `init` has it too. Checkpoints that tied the two lack it.
    separate: bool = False


class LinearMap(NamedTuple):
    """Where an op keeps the matrix that it multiplies its first input by."""

    #: The position of the input that holds the matrix, or the name of the op's own weight.
    weight: int | str
    #: Stored as `[out_features, in_features]`.
    transposed: bool = False
    #: `(in_features, out_features)`, if the stored array is not the plain matrix.
    packed: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class uniform:
    """An initializer for `[-bound, bound)`. PyTorch's layers use `bound = fan_in ** -0.5`."""

    bound: float

    def __call__(self, key: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        return jax.random.uniform(key, shape, dtype, -self.bound, self.bound)


@dataclasses.dataclass(frozen=True)
class normal:
    """An initializer with mean 0. Unlike JAX's, which are closures, these two can be pickled."""

    stddev: float

    def __call__(self, key: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.stddev * jax.random.normal(key, shape, dtype)


def nested_weights(members: Mapping[str, "Op"]) -> dict[str, Weight]:
    """The weights of an op made of others, which it runs with `context.call(..., scope=)`."""
    return {
        f"{scope}.{name}": weight
        for scope, member in members.items()
        for name, weight in member.weights().items()
    }


@dataclasses.dataclass
class OnnxNode:
    """A node of an ONNX file in plain Python, for `Op.from_onnx` to read and edit.

    `version` is the opset that the file imports for the node's domain. `attributes` holds those
    that the node sets, under ONNX's names: numbers, `str`, tuples of them, NumPy arrays for
    tensors, `np.dtype` for element types, and `Graph` for subgraphs. `inputs` holds symbolic
    tensors, with `None` for an empty name; an array put there becomes a constant.
    """

    version: int
    attributes: dict[str, Any]
    inputs: list[Any]
    num_outputs: int

    def attribute_to_input(self, name: str, position: int, dtype: DType = None) -> None:
        """Moves an attribute, if it is set, to the input that replaced it in a later opset."""
        if name in self.attributes:
            self.inputs += [None] * (position + 1 - len(self.inputs))
            self.inputs[position] = np.asarray(self.attributes.pop(name), dtype)


#: Every class of a user that has an `onnx_name`, by domain and name, in the order of definition.
ONNX_DECLARATIONS: dict[tuple[str, str], list[type["Op"]]] = {}


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Op:
    """An operation and its configuration. It holds no weights.

    **Fields.** A subclass is a frozen dataclass without a decorator. Each field is coerced to its
    annotation: `bool`, `int`, `float`, `str`, `Literal[...]`, `DType`, `np.ndarray`, tuples (from
    any iterable), `Graph`, and unions of them, or `PositiveInt`. What doesn't fit is a `TypeError`.
    Ops are equal when their classes and the bits of their fields are. `validate` checks the rest.

    **Meaning.** `apply` computes the result from JAX arrays, and its signature is the schema:
    optional inputs default to `None`, `*xs` takes any number, and the annotations `Static`,
    `MaybeStatic`, `ShapeOnly`, `Fixed` and `Statistic` give an input its role. A keyword-only
    `context` parameter asks for a `Context`. Several results are a `tuple`, of which a node may use
    the first few; a `list` is one result, a sequence. Raise `ValueError` or `TypeError` for bad
    inputs: the node's name, the op and the input shapes are added to the message. Shapes, dtypes
    and gradients all follow from `apply`. While recording, the dimensions it sees may be symbolic.

    **ONNX.** `onnx_name` and `from_onnx` load the op. `to_onnx(self, w, *inputs)` exports it as
    operators, as in `return x * w.Sigmoid(x)`; without it, it is written as `onnx_name`. Neither
    `onnx_name` nor `to_onnx` is inherited, since a subclass may compute anything.

    **Traits** are the class attributes below. A class that differs from its base only by such
    attributes gives them as keywords: `class Conv2d(_Conv, rank=2)`. The library marks its base
    classes `abstract=True`, which keeps them out of `graph.ops`.
    """

    #: Each element of the result depends only on the same element of the broadcast inputs.
    elementwise: ClassVar[bool] = False
    #: `apply` reaches a kernel of `pallas_ops`.
    has_kernel: ClassVar[bool] = False
    differentiable: ClassVar[bool] = True
    #: `apply` may read `context.key`.
    random: ClassVar[bool] = False
    #: `apply` also works on NumPy arrays, usually through `array_module`. When all inputs are
    #: static it gets them as they are, and a NumPy result is static too. Otherwise, and for every
    #: other op, inputs that are not `Static` arrive as JAX arrays (strings always as NumPy).
    folds: ClassVar[bool] = False
    #: Runs between jitted segments, on NumPy arrays, unless it has a `size` field that is set.
    #: Such an op defines `infer`.
    host: ClassVar[bool] = False
    #: With x64 off, int64 inputs and results of subgraphs arrive with all their 64 bits.
    keeps_int64: ClassVar[bool] = False
    #: The positions of the inputs that a matmul or convolution reads, which `mixed_precision`
    #: narrows. The op's other inputs and its own weights may stay wider than these.
    product_inputs: ClassVar[tuple[int, ...]] = ()

    #: The ONNX operator that loads as this class, from opset `onnx_since` of its domain on.
    onnx_name: ClassVar[str | None] = None
    onnx_domain: ClassVar[str] = ""
    onnx_since: ClassVar[int] = 1
    #: ONNX attributes whose field is not just their name in snake case; `None` drops one.
    onnx_renames: ClassVar[Mapping[str, str | None]] = {}
    #: What a loaded node that doesn't set these attributes gets, in place of the fields' defaults.
    onnx_defaults: ClassVar[Mapping[str, object]] = {}
    #: Attributes of old opsets that are now the inputs of the same names, with their dtypes.
    onnx_inputs: ClassVar[Mapping[str, DType]] = {}
    #: A loaded node sets the field `num_outputs`, if there is one, by the outputs that it names.
    counts_outputs: ClassVar[bool] = False

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

        def apply(self, *inputs: Any, **context: Any) -> Any: ...

    def __init_subclass__(cls, **attributes: Any) -> None:
        super().__init_subclass__()
        for name, value in attributes.items():
            setattr(cls, name, value)
        cls.onnx_name = vars(cls).get("onnx_name")
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        # A user's own `@dataclass` on the class must neither fail nor replace these methods.
        del cls.__setattr__, cls.__delattr__
        for method in ("__eq__", "__hash__", "__repr__"):
            setattr(cls, method, getattr(cls, method))
        if cls.onnx_name and not cls.__module__.startswith("graph.ops."):
            ONNX_DECLARATIONS.setdefault((cls.onnx_domain, cls.onnx_name), []).append(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"{self.kind}: an op is immutable; declare {name!r} as an annotated field."
        )

    def __post_init__(self) -> None:
        for name, declared in self.field_types().items():
            is_count, value = declared == fields.PositiveInt, getattr(self, name)
            annotation = int if is_count else declared
            try:
                object.__setattr__(self, name, fields.coerce(value, annotation))
            except TypeError:
                is_choice = typing.get_origin(annotation) is typing.Literal
                raise (ValueError if is_choice else TypeError)(
                    f"{self.kind}: {name} must be {fields.describe(annotation)}, got {value!r}."
                ) from None
            if is_count and value < 1:
                raise ValueError(f"{self.kind}: {name} must be positive, got {value}.")
        try:
            self.validate()
        except ValueError as error:
            raise ValueError(f"{self.kind}: {error}") from None

    def validate(self) -> None:
        """Raises `ValueError` for a bad configuration. The class's name is added to the message."""

    def weights(self) -> dict[str, Weight]:
        """The arrays that each node of this op owns, read with `context.weight(name)`."""
        return {}

    def linear_map(self) -> LinearMap | None:
        """Says that the result is the first input times a matrix, plus a bias: `lora` adapts it."""
        return None

    def infer(self, *inputs: Any) -> Any:
        """A shape rule, for an op whose shapes can't be derived from `apply`.

        It gets a `TensorType` for each tensor, a list of them for a sequence of known length, and
        `None` for an absent input, and returns the same, in a tuple for several results.
        Returning `NotImplemented` leaves the shapes to be derived.
        """
        return NotImplemented

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> "Op":
        """The op for an ONNX node, whose attributes become fields.

        Override it for old opsets: edit `node` (its `inputs` are recorded as they are left), then
        call this. The result may be an op of another class.
        """
        for attribute, dtype in cls.onnx_inputs.items():
            node.attribute_to_input(attribute, cls.schema().names.index(attribute), dtype)
        is_counted = cls.counts_outputs and "num_outputs" in cls.field_types()
        settings: dict[str, Any] = {"num_outputs": node.num_outputs} if is_counted else {}
        for attribute, value in {**cls.onnx_defaults, **node.attributes}.items():
            if (name := cls.onnx_field(attribute)) is None:
                continue
            if name not in cls.field_types():
                raise ValueError(f"{cls.__name__}: attribute {attribute!r} is not supported.")
            settings[name] = value
        return cls(**settings)

    @classmethod
    def onnx_field(cls, attribute: str) -> str | None:
        """The field that an ONNX attribute sets, or `None` if the attribute is dropped."""
        return cls.onnx_renames.get(
            attribute, re.sub("(?<=[a-z])([A-Z])", r"_\1", attribute).lower()
        )

    def __call__(
        self,
        *inputs: Any,
        name: str | None = None,
        weights: Mapping[str, Any] | None = None,
        **named_inputs: Any,
    ) -> Any:
        """Records a node and returns its symbolic result, or a tuple of them.

        Inputs are symbolic tensors, arrays or numbers, by position or under their names in
        `apply`. `weights` ties some of the op's weights to symbolic tensors.
        """
        if not isinstance(weights, Mapping | None):
            raise TypeError(f"{self.kind}: weights must map names to tensors, got {weights!r}.")
        return upward.ir.record(self, _in_order(self, inputs, named_inputs), name, weights or {})

    @property
    def kind(self) -> str:
        """The name of the op's class."""
        return type(self).__name__

    @property
    def runs_on_host(self) -> bool:
        return self.host and getattr(self, "size", None) is None

    @classmethod
    @functools.cache
    def schema(cls) -> Schema:
        return schema_of(cls)

    @classmethod
    @functools.cache
    def field_types(cls) -> dict[str, Any]:
        hints = type_hints(cls)
        return {field.name: hints.get(field.name, Any) for field in dataclasses.fields(cls)}

    def settings(self) -> dict[str, Any]:
        """The fields by name."""
        return {name: getattr(self, name) for name in self.field_types()}

    @functools.cached_property
    def _bits(self) -> Any:
        return type(self), fields.bits(tuple(self.settings().values()))

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(other) is type(self) and self._bits == other._bits)

    def __hash__(self) -> int:
        return hash(self._bits)

    def __getstate__(self) -> dict[str, Any]:
        return {pickling.VERSION_KEY: pickling.VERSION} | {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), functools.cached_property)
        }

    def __setstate__(self, record: dict[str, Any]) -> None:
        if type(self).__module__ != "graph.ops":  # A user's op may write its own state.
            record = {pickling.VERSION_KEY: pickling.VERSION} | record
        vars(self).update(pickling.checked(record))

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={_brief(value)}"
            for field in dataclasses.fields(self)
            if fields.bits(value := getattr(self, field.name)) != fields.bits(field.default)
        ]
        return f"{self.kind}({', '.join(shown)})"


class OnnxOp(Op):
    """An op whose `onnx_name` is its class's name, unless it sets another."""

    def __init_subclass__(cls, **attributes: Any) -> None:
        cls.onnx_name = vars(cls).get("onnx_name", cls.__name__)
        super().__init_subclass__(**attributes)


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, tuple) and len(value) > 8:
        return f"({len(value)} items)"
    return str(value) if isinstance(value, np.dtype) else getattr(value, "__name__", repr(value))


def _in_order(op: Op, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """All inputs by position, with `None` for those that are left out."""
    ordered, names = list(inputs), op.schema().names
    for name, value in named.items():
        if name not in names[len(inputs) :]:
            raise TypeError(f"{op.kind}: unexpected input {name!r}; it takes {', '.join(names)}.")
        ordered += [None] * (names.index(name) + 1 - len(ordered))
        ordered[names.index(name)] = value
    return ordered
