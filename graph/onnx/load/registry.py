"""Which op class an ONNX operator loads as, by its domain, its name and the opset's version."""

import functools
from collections.abc import Mapping

from onnx.defs import OpSchema

from ... import ops
from ...op import Op
from ...op.base import ONNX_DECLARATIONS
from ..errors import Unsupported
from ..schemas import find_schema

_registered: dict[tuple[str, str], dict[int, type[Op]]] = {}


def register(
    kind: type[Op], *, domain: str | None = None, name: str | None = None, since: int | None = None
) -> type[Op]:
    """Makes an operator load as `kind`, from opset `since` of its domain on. Returns `kind`.

    A class that sets `onnx_name` needs this only to take the place of one of the library's classes.
    The defaults are the class's `onnx_domain`, `onnx_name` (or its own name) and `onnx_since`.
    """
    if not (isinstance(kind, type) and issubclass(kind, Op)):
        raise TypeError(f"register: expected a subclass of graph.Op, got {kind!r}.")
    domain = kind.onnx_domain if domain is None else domain
    operator = "" if domain == "ai.onnx" else domain, name or kind.onnx_name or kind.__name__
    _registered.setdefault(operator, {})[kind.onnx_since if since is None else since] = kind
    return kind


@functools.cache
def op_classes() -> Mapping[tuple[str, str], type[Op]]:
    """The library's own op class for each (domain, operator)."""
    exported = (getattr(ops, name) for name in ops.__all__)
    return {(cls.onnx_domain, cls.onnx_name): cls for cls in exported if cls.onnx_name}


def find_op_class(domain: str, name: str, version: int | None) -> tuple[type[Op], OpSchema | None]:
    """The op class for an operator, and ONNX's definition of the operator if there is one."""
    operator, label = (domain, name), f"{domain}.{name}" if domain else name
    own = op_classes().get(operator)
    declared = [own] if own else ONNX_DECLARATIONS.get(operator, [])
    registered = _registered.get(operator, {})
    by_version = {cls.onnx_since: cls for cls in declared} | registered
    if not by_version:
        raise Unsupported(f"the operator {label} is not supported")
    if version is None:
        raise Unsupported(f"the model imports no opset for the domain {domain or 'ai.onnx'}")
    if version < min(by_version):
        raise Unsupported(f"opset {version} has no operator {label}")
    if operator == ("", "LayerNormalization"):  # onnxruntime's optimiser writes it in any opset.
        version = max(version, 17)
    since = max(since for since in by_version if since <= version)
    return by_version[since], find_schema(domain, name, version, required=since not in registered)
