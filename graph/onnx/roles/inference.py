"""Which of a model's stored tensors are parameters, buffers, constants, or tied to another.

A role comes from what the file records, and otherwise from how the tensor is used.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import numpy as np

from ...ir import Node
from ...op import Tie
from ...op.values import is_float
from ...passes.naming import compile_pattern, listing
from .. import records
from ..weights import Stored, find_copies
from .provenance import Provenance
from .uses import Read, Upstream, Uses, producer

Trainable = Callable[[str], bool] | Mapping[str, bool]
Verdict = tuple[Literal["parameter", "buffer", "constant"], str]

_BUFFER_NAME = re.compile(
    r"((running|moving|pixel|image|img|input)_)?(mean|std|var|variance)|eps(ilon)?"
    r"|(\w+_)?(inv_freq|mask)|(\w+_)?(cos|sin)(_cached?)?"
)
_WEIGHT_NAME = re.compile(r"(^|[./])(weight|bias|logit_scale|[wb]_\d+)$")  # The last is Paddle's.
_TORCHSCRIPT_LITERAL = re.compile(r"/Constant(_\d+)?_output_0$")
_COMPARISONS = ("Cast", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# Swin masks with -100, and BERT with -10,000.
_MASKING = -100


@dataclasses.dataclass(frozen=True)
class TensorRole:
    """What loading makes of one stored tensor, and why.

    A `"parameter"` goes in `params` and a `"buffer"` in `state`. A `"constant"` is part of the
    graph. A `"tied"` copy is in neither dict: it is read from the weight that `tie` names.
    Any other weight with a `tie` only starts equal to that one, and is read from it if absent.
    """

    name: str
    shape: tuple[int, ...]
    role: Literal["parameter", "buffer", "constant", "tied"]
    module: str
    reason: str
    tie: Tie | None = None


def is_weight_by_type(tensor: Stored) -> bool:
    """Such a tensor is in `params` or `state` unless it is fixed, so checkpoints keep fitting."""
    return not tensor.in_node and _can_train(tensor) and tensor.array.ndim > 0


def _can_train(tensor: Stored) -> bool:
    # Floats of fewer than 16 bits are quantised weights, which a gradient step would not move.
    return is_float(tensor.array.dtype) and tensor.array.dtype.itemsize > 1


class Roles:
    """Applies the rules to one model. `nodes` has the recorded node of each stored tensor."""

    def __init__(
        self,
        tensors: Mapping[str, Stored],
        nodes: Mapping[str, Node],
        uses: Uses,
        provenance: Provenance,
    ) -> None:
        self.tensors, self.nodes, self.uses, self.provenance = tensors, nodes, uses, provenance
        self._stored = {node: tensors[name] for name, node in nodes.items()}
        floats = [x for x in tensors.values() if is_float(x.array.dtype)]
        # PyTorch writes parameters as initializers, and literals as `Constant` nodes.
        self._has_only_literal_nodes = provenance.is_pytorch and any(map(is_weight_by_type, floats))
        self._nodes_hold_weights = not self._has_only_literal_nodes and any(
            x.in_node and x.array.ndim > 1 and any(read.is_matmul for read in self.reads(x))
            for x in floats
        )
        self._names_literals = not all(_TORCHSCRIPT_LITERAL.search(x.name) for x in floats)
        self._has_layers = any(Upstream.LAYER in found for found in uses.upstream.values())

    def reads(self, tensor: Stored) -> list[Read]:
        return self.uses.reads[self.nodes[tensor.name]] if tensor.name in self.nodes else []

    def modules(self, tensor: Stored) -> list[str]:
        """The modules that compute with a tensor."""
        return list(dict.fromkeys(filter(None, (x.node.module for x in self.reads(tensor)))))

    def decide(
        self, trainable: Trainable | None, freeze: str | re.Pattern[str] | None, tie: bool
    ) -> dict[str, TensorRole]:
        rows = {}
        for name, x in self.tensors.items():
            role, reason = self._verdict(x)
            rows[name] = TensorRole(name, x.array.shape, role, self._module(x), reason)
        for name in list(self._following_buffers(rows)):
            role, reason = _untrained(self.tensors[name], "stored after a buffer of its module")
            rows[name] = dataclasses.replace(rows[name], role=role, reason=reason)
        copies = dict(self._copies(rows)) if tie else {}
        ties = {name: to for name, to in copies.items() if self._is_tie(name, to)}
        for name, wanted, reason in self._overrides(rows, ties, trainable, freeze):
            if wanted != (rows[name].role == "parameter"):
                rows[name] = dataclasses.replace(
                    rows[name], role="parameter" if wanted else "buffer", reason=reason
                )
        for name, to in ties.items():
            if rows[name].role == rows[to.name].role:
                reason = f"{'the transpose' if to.transposed else 'a copy'} of {to.name}"
                rows[name] = dataclasses.replace(rows[name], role="tied", reason=reason, tie=to)
        for name in copies.keys() - ties.keys():
            rows[name] = dataclasses.replace(rows[name], tie=copies[name])
        return rows

    def _module(self, tensor: Stored) -> str:
        owner, users = self.provenance.owner(tensor), self.modules(tensor)
        # Dynamo names a tied embedding after the head.
        is_related = (
            f"{a}.".startswith(f"{b}.") for x in users for a, b in ((x, owner), (owner, x))
        )
        return owner if not users or any(is_related) else users[0]

    # Ties and overrides

    def _copies(self, rows: Mapping[str, TensorRole]) -> Iterator[tuple[str, Tie]]:
        """Each tensor that is recorded as tied to another, or has no record and equals another."""
        yield from self._recorded_ties()
        unrecorded = (x for x in self.tensors.values() if not x.recorded_role)
        parameters = [x for x in unrecorded if rows[x.name].role == "parameter"]
        # The one that keeps its place in `params` is the one that its author named.
        parameters.sort(key=lambda x: not self.provenance.has_attribute_name(x.name))
        # Where the file records parameters, two different ones are merely equal.
        families: dict[frozenset[object], list[Stored]] = {}
        for x in parameters:
            origins = self.provenance.origins(x) if self.provenance.records_folding else ()
            families.setdefault(frozenset(origins), []).append(x)
        for family in families.values():
            for copy, tie in find_copies(family):
                names = {copy.name, tie.name}
                if not names <= self.provenance.attributes.keys():
                    yield copy.name, tie

    def _recorded_ties(self) -> Iterator[tuple[str, Tie]]:
        for name, x in self.tensors.items():
            original = self.tensors.get(x.value.metadata_props.get(records.TIED_TO, ""))
            if original is None or records.TIED_TO in original.value.metadata_props:
                continue
            tie = Tie(original.name, records.TRANSPOSED in x.value.metadata_props)
            # `save_onnx` may have given the two different values since.
            if np.array_equal(x.array, tie.read({tie.name: original.array})):
                yield name, tie

    def _is_tie(self, name: str, to: Tie) -> bool:
        """Whether a copy is the same weight. Two that their author named are merely equal."""
        pair = self.tensors[name], self.tensors[to.name]
        if pair[0].recorded_role or any(map(self.provenance.is_named_by_exporter, pair)):
            return True
        # Other converters name the head that they transpose from an embedding.
        is_embedding = any(read.op_type == "Gather" for x in pair for read in self.reads(x))
        return to.transposed and is_embedding and not self.provenance.is_pytorch

    def _overrides(
        self,
        rows: Mapping[str, TensorRole],
        ties: Mapping[str, Tie],
        trainable: Trainable | None,
        freeze: str | re.Pattern[str] | None,
    ) -> Iterator[tuple[str, bool, str]]:
        floats = {name: x for name, x in self.tensors.items() if is_float(x.array.dtype)}
        choices: dict[str, bool] = {}
        if isinstance(trainable, Mapping):
            if unknown := [name for name in trainable if name not in floats]:
                raise ValueError(f"trainable: the model stores no float tensor {unknown[0]!r}.")
            copies = {name: trainable[to.name] for name, to in ties.items() if to.name in trainable}
            choices = {name: bool(choice) for name, choice in {**copies, **trainable}.items()}
        elif callable(trainable):
            # A function such as `"layer.0" not in name` doesn't mean to train every literal.
            asked = (
                n for n, x in floats.items() if rows[n].role != "constant" or self._may_learn(x)
            )
            choices = {name: bool(trainable(name)) for name in asked}
        elif trainable is not None:
            raise TypeError(f"trainable must be a function of a name or a dict, got {trainable!r}.")
        yield from ((name, choice, "`trainable` says so") for name, choice in choices.items())
        if freeze is not None:
            for name in self._frozen(freeze, rows, ties):
                yield name, False, "`freeze` says so"

    def _may_learn(self, tensor: Stored) -> bool:
        is_literal = tensor.array.size == 1 or self._has_only_literal_nodes
        return not tensor.in_node or not (is_literal or self.nodes[tensor.name] in self.uses.fixed)

    def _frozen(
        self, freeze: str | re.Pattern[str], rows: Mapping[str, TensorRole], ties: Mapping[str, Tie]
    ) -> list[str]:
        pattern = compile_pattern("freeze", freeze)
        weights = {name: row for name, row in rows.items() if row.role != "constant"}
        original = {name: ties[name].name if name in ties else name for name in weights}
        found = {
            original[name]
            for name, row in weights.items()
            # With a dot, `layer\.0\.` finds the module `layer.0` too.
            for text in (name, row.module, f"{row.module}.")
            if pattern.search(text)
        }
        if not found:
            modules = listing(dict.fromkeys(row.module or name for name, row in weights.items()))
            raise ValueError(
                f"freeze: {pattern.pattern!r} matches no weight. They are in:{modules}"
            )
        return [name for name in weights if original[name] in found]

    # The rules

    def _verdict(self, tensor: Stored) -> Verdict:
        node = self.nodes.get(tensor.name)
        if role := tensor.recorded_role:
            return role, f"recorded as a {role}"
        if not _can_train(tensor):
            return "constant", "quantised" if is_float(tensor.array.dtype) else "not a float"
        if node in self.uses.fixed:
            return "constant", self.uses.fixed[node]
        if tensor.in_node and not self._nodes_hold_weights:
            return "constant", "a literal of the program"
        if node in self.uses.statistics:
            return "buffer", "a running statistic"
        is_parameter, reason = self._as_recorded(tensor) or self._as_used(tensor)
        return ("parameter", reason) if is_parameter else _untrained(tensor, reason)

    def _following_buffers(self, rows: Mapping[str, TensorRole]) -> Iterator[str]:
        """TorchScript stores each module's parameters before its buffers."""
        owners = set()
        for name, x in self.tensors.items() if self.provenance.is_torchscript else ():
            if x.in_node or not self.provenance.has_attribute_name(name):
                continue
            owner = self.provenance.owner(x)
            # A table of sines may well be a frozen parameter, with others after it.
            if rows[name].role == "buffer" and not _is_sinusoidal(x.array):
                owners.add(owner)
            is_layer_weight = any(read.is_layer_weight for read in self.reads(x))
            if rows[name].role == "parameter" and owner in owners and not is_layer_weight:
                yield name

    def _as_recorded(self, tensor: Stored) -> tuple[bool, str] | None:
        origins = self.provenance.origins(tensor)
        if tensor.name in self.provenance.attributes:
            is_parameter = origins[0].is_parameter
            return is_parameter, f"recorded as a {'parameter' if is_parameter else 'buffer'}"
        if origins:
            if parameters := [x.path for x in origins if x.is_parameter]:
                return True, f"made from the parameter {', '.join(parameters)}"
            return False, f"made from the buffer {', '.join(x.path for x in origins)}"
        if not self.provenance.attributes:
            return None
        # A tensor without a record is a literal, unless a fusion made it from a layer's weights.
        is_fused = not tensor.is_fill and any(read.is_layer_weight for read in self.reads(tensor))
        if self.provenance.folded_from(tensor) or (
            self.provenance.records_folding and not is_fused
        ):
            return False, "made from no parameter"
        return None

    def _as_used(self, tensor: Stored) -> tuple[bool, str]:
        if reason := self._why_buffer(tensor):
            return False, reason
        if tensor.array.ndim == 0 or (tensor.in_node and tensor.array.size == 1):
            is_attribute = self.provenance.has_attribute_name(tensor.name) and not tensor.in_node
            if (is_attribute and self.provenance.is_pytorch) or _WEIGHT_NAME.search(tensor.name):
                return True, "a scalar that is named as a weight"
            return False, "a scalar"
        reads = self.reads(tensor)
        return True, f"read by {reads[0].op_type or reads[0].node.op.kind}" if reads else "a float"

    def _why_buffer(self, tensor: Stored) -> str | None:
        array, reads, name = tensor.array, self.reads(tensor), tensor.name
        if not array.size:
            return None
        if np.isinf(array).any():
            return "a mask"
        if self._is_frequencies(tensor):
            return "frequencies, for Sin and Cos"
        if reads and tensor.is_fill and all(map(_is_inside_group_norm, reads)):
            return "the ones or zeros of an exported GroupNorm"
        if self._names_literals and _TORCHSCRIPT_LITERAL.search(name):
            return "a literal of the program"
        if not reads or any(read.is_layer_weight for read in reads):
            return None
        module, _, leaf = name.rpartition(".")
        if all(read.op_type in _COMPARISONS for read in reads):
            return "only compared or rounded"
        if _is_mask(tensor):
            return "a mask"
        if _is_sinusoidal(array):
            return "a table of sines and cosines"
        if all(self._normalises_input(tensor, read) for read in reads):
            return "normalises an input"
        if f"{module}.running_var" in self.tensors or any(map(self._is_folded_norm, reads)):
            return "part of a frozen batch norm"
        return "named as a buffer" if _BUFFER_NAME.fullmatch(leaf) else None

    def _is_frequencies(self, tensor: Stored) -> bool:
        """A vector that makes angles from positions, or an ordered one that makes any angles."""
        node, size = self.nodes.get(tensor.name), tensor.array.size
        if node not in self.uses.frequencies or not tensor.is_vector or size == 1:
            return False
        from_positions = self.uses.frequencies[node] == Upstream.INTEGERS
        return from_positions or (size > 3 and _is_monotonic(tensor.array))

    def _normalises_input(self, tensor: Stored, read: Read) -> bool:
        if read.op_type not in ("Add", "Div", "Mul", "Sub") or not tensor.is_vector:
            return False
        found = self.uses.upstream[read.other]
        if not found or Upstream.LAYER in found or not self._has_layers:
            return False
        is_colour = tensor.array.shape[-3:] in ((3, 1, 1), (1, 1, 3))
        return is_colour or (read.op_type in ("Sub", "Div") and read.position == 1)

    def _is_folded_norm(self, read: Read) -> bool:
        """A convolution's result times one nameless tensor plus another, in a module of its own."""
        if read.op_type not in ("Add", "Mul") or not self.provenance.is_torchscript:
            return False
        product = read.node if read.op_type == "Mul" else read.other
        followers = self.uses.readers[product]
        if product.op.onnx_name != "Mul" or [x.op.onnx_name for x in followers] != ["Add"]:
            return False
        operands = [self._stored.get(producer(node, 1)) for node in (product, *followers)]
        return producer(product, 0).op.onnx_name == "Conv" and all(
            x and x.is_vector and not self.provenance.has_attribute_name(x.name) for x in operands
        )


def _untrained(tensor: Stored, reason: str) -> Verdict:
    return "buffer" if is_weight_by_type(tensor) else "constant", reason


def _is_inside_group_norm(read: Read) -> bool:
    """`GroupNorm` is exported as an `InstanceNormalization` of the input reshaped into groups."""
    return read.op_type == "InstanceNormalization" and read.other.op.onnx_name == "Reshape"


def _is_monotonic(array: np.ndarray) -> bool:
    steps = np.diff(array.ravel().astype(np.float64))
    return bool((steps < 0).all() or (steps > 0).all())


def _is_mask(tensor: Stored) -> bool:
    """Zeros and one very negative number, or a matrix of zeros and ones."""
    array = tensor.array
    low = array.min()
    if low <= _MASKING:
        return bool(((array == low) | (array == 0)).all())
    is_binary = low == 0 and not tensor.is_vector and not tensor.is_fill
    return bool(is_binary and ((array == 0) | (array == 1)).all())


def _is_sinusoidal(array: np.ndarray) -> bool:
    """Whether each column samples a wave, so that `x[p - 1] + x[p + 1] = 2 cos(step) x[p]`."""
    table = array.squeeze()
    if table.ndim < 2 or len(table) < 4:
        return False
    # The last rows, since padding takes the place of one of the first.
    rows = table[-8:].reshape(len(table[-8:]), -1).astype(np.float64)
    middle, around = rows[1:-1], rows[:-2] + rows[2:]
    factor = (middle * around).sum(0) / np.maximum((middle**2).sum(0), 1e-30)
    # Angles of some thousands are off by 1e-4 in float32, and a narrower table is rounded.
    tolerance = (2e-3 if array.itemsize > 2 else 2e-2) * np.abs(rows).max()
    is_wave = np.abs(around - factor * middle).max() < tolerance
    return bool(is_wave and factor.min() < 1.99 and 0.5 < np.abs(rows).max() < 2)
