"""The table of a model's roles, with warnings where the exporter has merged or folded weights."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from ...op.values import is_float
from ..weights import Stored
from .inference import Roles, TensorRole
from .provenance import Provenance, call_of
from .uses import Read

_ADVICE = (
    "To train as the module does, use graph.from_torch(module, example_inputs), or export it with "
    "dynamo=True and optimize=False."
)
_MAX_CAVEATS = 5
# Calls that read only the shape and the type of an argument.
_IGNORES_VALUES = re.compile(r"\w+_(like|as)\.|new_|sym_")
# The results of operations that only move elements, by the names that dynamo gives them.
_REARRANGED = re.compile(
    r"(val|t|transpose|permute|view|_unsafe_view|reshape|flatten|unflatten|squeeze|unsqueeze|slice"
    r"|select|split|getitem|cat|clone|contiguous|detach|alias|to|_to_copy)(_\d+)?"
)


@dataclasses.dataclass(frozen=True, repr=False)
class RoleTable(Mapping[str, TensorRole]):
    """The role of each float tensor, by name. It prints as a table."""

    rows: Mapping[str, TensorRole]
    #: Where training can't follow the module that the file was exported from.
    warnings: tuple[str, ...]

    def __getitem__(self, name: str) -> TensorRole:
        return self.rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        cells = [("name", "shape", "role", "module", "reason")]
        cells += [(x.name, str(x.shape), x.role, x.module, x.reason) for x in self.values()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        lines += [f"Warning: {warning}." for warning in self.warnings]
        return "\n".join(lines + [_ADVICE] * bool(self.warnings))


def caveats(table: RoleTable) -> tuple[str, ...]:
    """The table's warnings, as a model gives them when it is first trained."""
    lines = [f"- {warning}" for warning in table.warnings]
    if len(lines) > _MAX_CAVEATS:
        lines[_MAX_CAVEATS:] = [f"- and {len(lines) - _MAX_CAVEATS} more, which tensor_roles lists"]
    return (*lines, _ADVICE) if lines else ()


def tabulate(roles: Roles, rows: Mapping[str, TensorRole]) -> RoleTable:
    warnings = [*_lost_attributes(roles), *_lost_detaches(roles.provenance)]
    warnings += scaled_embeddings(roles.provenance)
    for name, tensor in roles.tensors.items():
        role = rows[name].role
        if role != "constant":
            warnings += _merged(roles, tensor, role == "parameter")
        if role == "parameter" or (role == "constant" and is_float(tensor.array.dtype)):
            warnings += _folded(roles, tensor, rows[name])
    floats = {name: row for name, row in rows.items() if is_float(roles.tensors[name].array.dtype)}
    return RoleTable(floats, tuple(warnings))


def _lost_attributes(roles: Roles) -> Iterator[str]:
    """Parameters that dynamo's program used, and of which its optimiser left no trace."""
    records = roles.provenance
    kept = {x.path for tensor in roles.tensors.values() for x in records.origins(tensor)}
    lost = [x for x in records.attributes.values() if x.path not in kept]
    if not lost or not (records.records_folding or any("running_" in x.path for x in lost)):
        return
    used = set().union(*map(records.attributes_read, records.model.graph.all_nodes()))
    norms = [x.path.rpartition(".")[0] for x in lost if x.path.endswith("running_var")]
    if norms := [m for m in norms if not any(x.rpartition(".")[0] == m for x in kept)]:
        yield f"these batch norms were folded into the layers before them: {', '.join(norms)}"
    missing = [x.path for x in lost if x.is_parameter and x.placeholder in used]
    if missing := [x for x in missing if x.rpartition(".")[0] not in norms]:
        yield f"these parameters were merged with equal tensors, or dropped: {', '.join(missing)}"


def _lost_detaches(records: Provenance) -> Iterator[str]:
    """Dynamo's optimiser removes the `Identity` that stands for `detach`."""
    calls = [call_of(node) for node in records.model.graph.all_nodes()]
    kept = {f"%{call.name}" for call in calls}
    readers = [
        call.name
        for call in calls
        if not _IGNORES_VALUES.match(call.target)
        and set(re.findall(r"%detach(?:_\d+)?\b", " ".join(call.arguments))) - kept
    ]
    if readers:
        yield f"detach() was removed from the inputs of {', '.join(dict.fromkeys(readers))}"


def scaled_embeddings(records: Provenance) -> Iterator[str]:
    for node in records.model.graph.all_nodes():
        call = call_of(node)
        if call.target == "embedding.default" and call.arguments[3:4] == ("True",):
            yield f"{records.module(node) or call.name} doesn't scale its gradient by frequency"


def _merged(roles: Roles, tensor: Stored, is_parameter: bool) -> Iterator[str]:
    """Both of PyTorch's exporters store equal tensors once."""
    records = roles.provenance
    # TorchScript leaves an `Identity` under the name of each tensor that it drops.
    aliases = [x.outputs[0].name for x in tensor.value.consumers() if x.op_type == "Identity"]
    named = [name for name in aliases if name and records.has_attribute_name(name)]
    if records.is_torchscript and named:
        yield f"{tensor.name} also stands for {', '.join(named)}, equal to it when exported"
    elif records.is_pytorch and is_parameter and _may_be_merged(records, tensor):
        if len(users := roles.modules(tensor)) > 1 and (aliases or tensor.is_fill):
            yield f"{tensor.name} may stand for several equal tensors, in {', '.join(users)}"
        elif tensor.is_fill and len({x.node.op.kind for x in roles.reads(tensor)}) > 1:
            yield f"{tensor.name} may also stand for a literal that was equal to it"


def _may_be_merged(records: Provenance, tensor: Stored) -> bool:
    """Merging leaves an `Identity`, or a reader whose own record names another tensor."""
    readers = tensor.value.consumers()
    if records.is_torchscript:
        return any(node.op_type == "Identity" for node in readers)
    own = records.attributes.get(tensor.name)
    return own is None or any(own.placeholder not in records.attributes_read(x) for x in readers)


def _folded(roles: Roles, tensor: Stored, row: TensorRole) -> Iterator[str]:
    records, reads = roles.provenance, roles.reads(tensor)
    parameters = [x.path for x in records.origins(tensor) if x.is_parameter]
    if parameters and tensor.name not in records.attributes:
        steps = [x for x in records.folded_from(tensor) if x not in records.attributes]
        if not all(map(_REARRANGED.fullmatch, [tensor.name, *steps])):
            yield f"{tensor.name} was computed from {', '.join(parameters)}, and trains instead"
    elif records.is_torchscript and tensor.name.startswith("onnx::") and not tensor.in_node:
        subject = f"{tensor.name}, in {row.module}," if row.module else tensor.name
        if any(read.op_type == "Conv" and read.position == 1 for read in reads):
            yield f"{subject} is a kernel with a batch norm or a weight norm folded into it"
        elif not all(_only_rearranges(tensor, read) for read in reads):
            yield f"{subject} was computed from tensors that the file no longer holds"


def _only_rearranges(tensor: Stored, read: Read) -> bool:
    """Whether TorchScript's usual transposes, slices and reshapes explain a nameless tensor."""
    if read.is_layer_weight:
        return True
    is_bias = read.op_type == "Add" and read.other.op.onnx_name == "MatMul"
    return (is_bias and tensor.array.ndim == 1) or (tensor.is_vector and tensor.array.ndim > 1)
