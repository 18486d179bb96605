"""Writes a model again with trained weights."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from .errors import OnnxError
from .files import Source, describe, read_model
from .weights import named_initializers

# Protobuf holds 2 GiB; the rest is room for the nodes.
_MAX_INLINE_BYTES = 2**31 - 2**27


def save_onnx(
    source: Source,
    params: Mapping[str, Any],
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
) -> None:
    """Writes the model `source` to `path`, with `params` and `state` for its initializers.

    Each weight keeps the type that it has in `source`, and an initializer that isn't given keeps
    its value. If `source` has external data, or is too large for one file, the weights go beside
    the model in `<path>.data`, or under a fresh name if that one is taken. A failure leaves
    whatever was at `path` untouched, and `path` may be `source`.

    Raises:
        OnnxError: `source` can't be read, or has no initializer of some weight's name and shape.
    """
    file = read_model(source)
    initializers = named_initializers(file.model)
    problems = file.problems or [
        problem
        for name, weight in {**params, **state}.items()
        if (problem := _replace(initializers.get(name), name, np.asarray(weight)))
    ]
    if problems:
        raise OnnxError(f"can't save {describe(source)} with these weights", problems)
    size = sum(value.const_value.nbytes for value in initializers.values() if value.const_value)
    _write(file.model, Path(path), file.has_external_data or size > _MAX_INLINE_BYTES)


def _replace(initializer: ir.Value | None, name: str, weight: np.ndarray) -> str | None:
    """Gives the initializer a new value, or says why it can't."""
    if initializer is None or (old := initializer.const_value) is None:
        return f"the model has no initializer {name!r}"
    if weight.shape != old.shape.numpy():
        return f"{name!r} has shape {weight.shape}, but the model's has {old.shape.numpy()}"
    if jnp.issubdtype(weight.dtype, jnp.floating) != old.dtype.is_floating_point():
        return f"{name!r} is {weight.dtype}, but the model's is {old.dtype.numpy()}"
    with np.errstate(over="ignore"):
        converted = weight.astype(old.dtype.numpy(), copy=False)
    if converted is not weight and (np.isfinite(weight) & ~np.isfinite(converted)).any():
        return f"{name!r} has values too large for the model's {converted.dtype}"
    initializer.const_value = ir.Tensor(converted, old.dtype, name=initializer.name)
    return None


def _write(model: ir.Model, path: Path, external: bool) -> None:
    """Writes in a folder beside `path`, so that renaming the model is the one step that counts."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save_onnx: the folder {os.fspath(path.parent)!r} does not exist")
    data = path.with_name(f"{path.name}.data")
    if os.path.lexists(data):  # The model now at `path`, or another, may read it.
        data = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.data")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        staged = Path(folder, path.name)
        ir.save(model, staged, format="protobuf", external_data=data.name if external else None)
        for written in Path(folder).iterdir():
            with written.open("rb+") as stream:
                os.fsync(stream.fileno())
        if path.is_file():
            shutil.copymode(path, staged)
        try:
            if Path(folder, data.name).exists():
                os.replace(Path(folder, data.name), data)
            os.replace(staged, path)
        except BaseException:
            data.unlink(missing_ok=True)
            raise
