"""What adapters are called."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ...ir import Graph
from ..naming import MADE_UP_NAME
from .layers import Layer, adapters

T = TypeVar("T")

# What onnxruntime's quantisers put after a weight's name.
_QUANTISED = re.compile(r"_(quantized|Q\d|DQ_Q\d|Bnb4)$")
_ENDING = re.compile(r"(\.T)*\.lora_[AB]\.weight$")


def stems(layers: Iterable[Layer]) -> dict[str, str]:
    """By a matrix's name, what goes before `.lora_A.weight`.

    That is its module, if the exporter made the name up and the module has no other matrix.
    `layers` are all of the graph's, so that a name doesn't depend on the targets.
    """
    modules: dict[str, str] = {}
    for layer in layers:
        modules.setdefault(layer.matrix.name, layer.matrix.module or layer.product.module)
    counts = collections.Counter(modules.values())
    return {
        name: module
        if module and counts[module] == 1 and MADE_UP_NAME.fullmatch(_QUANTISED.sub("", name))
        else re.sub(r"\.weight(_quantized)?$", "", name)
        for name, module in modules.items()
    }


def adapter_names(graph: Graph) -> set[str]:
    """The weights that `lora` added."""
    return {name for adapter in adapters(graph) for name in adapter.names}


def former_names(graph: Graph) -> dict[str, str]:
    """Each adapter's name by the one that earlier releases gave it, which was its matrix's."""
    names = {
        adapter.layer.matrix.name.removesuffix(".weight") + ending[0]: name
        for adapter in adapters(graph)
        for name in adapter.names
        if (ending := _ENDING.search(name))
    }
    return {old: new for old, new in names.items() if old != new}


def renamed(weights: Mapping[str, T], former: Mapping[str, str]) -> Mapping[str, T]:
    """`weights` under today's names. One that is there under both keeps both, and is refused."""
    changes = {old: new for old, new in former.items() if old in weights and new not in weights}
    return {changes.get(name, name): x for name, x in weights.items()} if changes else weights
