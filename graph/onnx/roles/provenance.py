"""What exporters record about the program that a model came from: modules, parameters, buffers.

PyTorch's dynamo exporter writes metadata. Its TorchScript exporter, and most others, leave only
the names of nodes and tensors.
"""

import functools
import re
from typing import NamedTuple

import onnx_ir as ir

from ...passes.naming import MADE_UP_NAME
from ..records import Settings, recorded_settings
from ..weights import Stored

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SCOPES = "pkg.torch.onnx.name_scopes"
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"  # On nodes that dynamo itself adds.
_FX_NODE = "pkg.torch.onnx.fx_node"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"

_DECLARATION = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*)'", re.M)
_FX_CALL = re.compile(r"%(\w+) : .*?target=torch\.ops\.aten\.([\w.]+)\]\(args = \((.*)\), kwargs")
_BATCH_NORM_IN_TRAINING = "_native_batch_norm_legit_functional.default"
_TRAINING_CALLS = (_BATCH_NORM_IN_TRAINING, "native_dropout.default")
_ATTRIBUTE_PATH = re.compile(r"([\w-]+\.)*[^\W\d]\w*")


class Attribute(NamedTuple):
    """A tensor of the PyTorch module."""

    path: str
    is_parameter: bool
    #: What the exported program calls it.
    placeholder: str


class Call(NamedTuple):
    """The call in dynamo's program that a node was written for."""

    name: str = ""
    #: Such as `detach.default`.
    target: str = ""
    arguments: tuple[str, ...] = ()


def call_of(node: ir.Node | None) -> Call:
    found = _FX_CALL.match(node.metadata_props.get(_FX_NODE, "")) if node is not None else None
    return Call(found[1], found[2], tuple(re.findall(r"[^, ]+", found[3]))) if found else Call()


class Provenance:
    """The records of one model."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        declared = _DECLARATION.findall(model.graph.metadata_props.get(_SIGNATURE, ""))
        self.attributes = {
            path: Attribute(path, kind == "PARAMETER", placeholder)
            for placeholder, kind, path in declared
        }
        self.is_pytorch = model.producer_name == "pytorch"
        is_dynamo = declared or any((node.name or "").startswith("node_") for node in model.graph)
        self.is_torchscript = self.is_pytorch and not is_dynamo
        initializers = model.graph.initializers
        #: Early versions of dynamo's optimiser don't say what a folded tensor was made of.
        self.records_folding = any(_FOLDED_FROM in x.metadata_props for x in initializers.values())
        self._owners = {
            name[: dot.start()] for name in initializers for dot in re.finditer(r"\.", name)
        }

    @functools.cached_property
    def _was_training(self) -> bool:
        return any(call_of(x).target in _TRAINING_CALLS for x in self.model.graph.all_nodes())

    def settings(self, node: ir.Node) -> Settings:
        """What the file records about how a node trains."""
        settings: Settings = {"unbiased": self.is_pytorch}
        _, target, arguments = call_of(node)
        if target == "detach.default":
            settings["stop_gradient"] = True
        elif target == "embedding.default" and arguments[2:] and arguments[2].isdecimal():
            settings["padding_idx"] = int(arguments[2])
        elif target == "_native_batch_norm_legit_no_training.default" and self._was_training:
            settings["training_mode"] = False  # Its author froze it.
        return settings | recorded_settings(node)

    def passes_statistic_on(self, node: ir.Node) -> bool:
        """Whether a node stands between two calls of one batch norm. It copies the old value."""
        return node.op_type == "Identity" and call_of(node).target == _BATCH_NORM_IN_TRAINING

    def dropout_mask(self, node: ir.Node) -> int | None:
        """Which input of a `Mul` is `bernoulli(p) / p`, as in `Dropout2d` and stochastic depth."""
        if node.op_type != "Mul" or len(node.inputs) != 2 or _FX_NODE not in node.metadata_props:
            return None
        for position, value in enumerate(node.inputs):
            quotient = value.producer() if value is not None else None
            if quotient is None or quotient.op_type != "Div" or quotient.inputs[0] is None:
                continue
            draw = call_of(quotient.inputs[0].producer())
            if (
                draw.target == "bernoulli.p"
                and draw.arguments[1:] == call_of(quotient).arguments[1:]
            ):
                return position
        return None

    def folded_from(self, tensor: Stored) -> list[str]:
        """The names of the values that the exporter computed a tensor from."""
        return _strings(tensor.value.metadata_props.get(_FOLDED_FROM, ""))

    def origins(self, tensor: Stored) -> list[Attribute]:
        """The attribute that a tensor is, or those that it was computed from."""
        names = [tensor.name] if tensor.name in self.attributes else self.folded_from(tensor)
        return [self.attributes[name] for name in names if name in self.attributes]

    def attributes_read(self, node: ir.Node) -> set[str]:
        """The placeholders that a node read before the exporter optimised it."""
        return set(re.findall(r"%(\w+)", node.metadata_props.get(_FX_NODE, "")))

    def has_attribute_name(self, name: str | None) -> bool:
        """Whether a name is the author's, as `encoder.norm.weight` is and `val_7` is not."""
        is_path = bool(_ATTRIBUTE_PATH.fullmatch(name or ""))
        return is_path and (self.is_torchscript or "." in (name or ""))

    def is_named_by_exporter(self, tensor: Stored) -> bool:
        """Whether a tensor has a made-up name, as the copies that exporters compute do."""
        if self.attributes:
            return tensor.name not in self.attributes
        if self.is_pytorch:
            return not self.has_attribute_name(tensor.name)
        return bool(MADE_UP_NAME.fullmatch(tensor.name))

    def owner(self, tensor: Stored) -> str:
        """The path of the module that holds a tensor, as far as its own records say."""
        paths = [x.path for x in sorted(self.origins(tensor), key=lambda x: not x.is_parameter)]
        paths += [tensor.name] if self.has_attribute_name(tensor.name) else []
        return paths[0].rpartition(".")[0] if paths else ""

    def module(self, node: ir.Node) -> str:
        """The path of the module that a node was exported from, or else `""`."""
        if _SCOPES in node.metadata_props:  # The last is the node's own name.
            path = "".join(_strings(node.metadata_props[_SCOPES])[-2:-1])
            return "" if path == _NO_MODULE else path
        if "/" in (node.name or ""):
            return self._path(node.name.strip("/").split("/")[:-1])  # type: ignore[union-attr]
        # Without scopes, a layer is known by its weights, and a matmul by its bias.
        followers = (x for result in node.outputs for x in result.consumers() if x.op_type == "Add")
        for reader in (node, *(followers if node.op_type == "MatMul" else ())):
            for value in reader.inputs:
                if value and value.is_initializer() and self.has_attribute_name(value.name):
                    return (value.name or "").rpartition(".")[0]
        return ""

    def _path(self, scopes: list[str]) -> str:
        path, previous = "", ""
        for scope in scopes:
            # A `Sequential` and its member are `layer1/layer1.0`.
            is_member = previous and re.fullmatch(rf"{re.escape(previous)}(\.\d+)+(_\d+)?", scope)
            path += scope.removeprefix(previous) if is_member else f".{scope}" if path else scope
            # A module's second call is `norm_1`, which may also be a name in its own right.
            called = re.sub(r"_\d+$", "", path)
            if path not in self._owners and called in self._owners:
                path = called
            previous = re.sub(r"_\d+$", "", scope) if is_member else scope
        return path


def _strings(text: str) -> list[str]:
    """The items of the `repr` of a list of strings."""
    return re.findall(r"'([^']*)'", text)
