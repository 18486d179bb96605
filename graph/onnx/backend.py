"""A standard ONNX backend: `prepare(model).run(inputs)`.

It keeps ONNX's exact dtypes by turning on JAX's 64-bit types for the length of each call.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx.backend import base

from .errors import OnnxError
from .files import Source
from .load.model import load_onnx
from .schemas import newest_opset

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_PLATFORMS = {"CPU": "cpu", "CUDA": "cuda"}


def _find_device(name: str) -> Any:
    """The JAX device for a name such as `"CPU"` or `"CUDA:1"`, or `None`."""
    platform, _, number = name.partition(":")
    try:
        return jax.devices(_PLATFORMS[platform])[int(number or 0)]
    except (LookupError, RuntimeError, ValueError):
        return None


class BackendRep(base.BackendRep):
    """A model that is ready to run. Random ops draw anew on each run, starting from `seed`."""

    def __init__(self, model: Source, device: str, seed: int) -> None:
        self._device = _find_device(device)
        if self._device is None:
            raise ValueError(f"JAX has no device {device!r}; the names are CPU, CUDA and CUDA:1.")
        with jax.enable_x64(True), jax.default_device(self._device):
            self._model = load_onnx(model, follow_training=False).compile()
            self._params, self._state = self._model.init()
        self._seeds = itertools.count(seed)
        self._outputs = base.namedtupledict("Outputs", self._model.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list of inputs or a dict by name. The outputs are indexed by position or name.

        A sequence is a list of arrays, and an empty optional is `None`.
        """
        arguments = inputs if isinstance(inputs, list | tuple) else [inputs]
        # ONNX's float32 is not the TensorFloat-32 that JAX's matmuls default to on a GPU.
        with (
            jax.enable_x64(True),
            jax.default_device(self._device),
            jax.default_matmul_precision("highest"),
        ):
            key = jax.random.key(next(self._seeds))
            outputs, _ = self._model.apply(self._params, self._state, *arguments, key=key)
        if len(self._model.output_names) == 1:
            outputs = (outputs,)
        return self._outputs(*jax.tree.map(np.array, outputs))


class Backend(base.Backend):
    """Runs models through `load_onnx` and `Graph.compile`."""

    @classmethod
    def prepare(
        cls, model: Source, device: str = "CPU", seed: int = 0, **kwargs: Any
    ) -> BackendRep:
        return BackendRep(model, device, seed)

    @classmethod
    def is_compatible(cls, model: Source, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load_onnx(model)
        except OnnxError:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _find_device(device) is not None

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any] | Mapping[str, Any],
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset unless `opset_version` is given."""
        names = [name for name in node.input if name]
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        untyped = onnx.helper.make_empty_tensor_value_info
        outputs = [untyped(name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], node.op_type, list(map(untyped, feeds)), outputs)
        version = kwargs.get("opset_version") or newest_opset(node.domain)
        opset = onnx.helper.make_opsetid(node.domain, version)
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feeds, device)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
