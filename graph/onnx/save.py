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

from .data_files import mark_as_ours, own_data_of, remove_if_unread
from .errors import OnnxError
from .files import ModelFile, Source, describe, read_model, write_model
from .functions import expansion_problems
from .load.model import survey
from .weights import Stored, find_copies, stored_tensors

# Protobuf holds 2 GiB; the rest is room for the nodes.
MAX_INLINE_BYTES = 2**31 - 2**27


def save_onnx(
    source: Source,
    params: Mapping[str, Any],
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    tie: bool = True,
) -> None:
    """Writes the model `source` to `path`, with `params` and `state` for its stored tensors.

    Each weight keeps the type that it has in `source`. A tensor that isn't given keeps its value,
    unless `tie` is set and it is a copy of one that is. If `source` has external data, or is too
    large for one file, the weights go beside the model in `<path>.data`, or under a fresh name if
    that one is taken. The data of a model that this replaces is removed, if this library wrote it
    and no other model in the folder reads it. A failure leaves whatever was at `path`, which may be
    `source`, untouched.

    Raises:
        OnnxError: `source` can't be read, or has no tensor of some weight's name and shape.
    """
    file = read_model(source)
    tensors = stored_tensors(file.model)
    weights = {name: np.asarray(weight) for name, weight in {**state, **params}.items()}
    copies = _copies(file, tensors, weights) if tie and not file.problems else {}
    problems = file.problems or [
        problem
        for name, weight in (weights | copies).items()
        if (problem := _replace(tensors.get(name), name, weight))
    ]
    if problems:
        raise OnnxError(f"can't save {describe(source)} with these weights", problems)
    size = sum(x.tensor.nbytes for x in tensors.values())
    write_safely(file.model, Path(path), file.has_external_data or size > MAX_INLINE_BYTES)


def _copies(
    file: ModelFile, tensors: Mapping[str, Stored], weights: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The tied copies that `weights` leaves out."""
    if not any(find_copies(tensors.values())) or expansion_problems(file.model):
        return {}
    rows = survey(file)[1].decide(None, None, tie=True)
    # A weight that merely equals another follows it only in a whole checkpoint that tied the two.
    is_whole = all(x.name in weights for x in rows.values() if x.role == "parameter" and not x.tie)
    return {
        name: row.tie.read(weights)
        for name, row in rows.items()
        if row.tie and row.tie.name in weights and name not in weights
        if row.role == "tied" or is_whole
    }


def _replace(stored: Stored | None, name: str, weight: np.ndarray) -> str | None:
    """Gives the tensor a new value, or says why it can't."""
    if stored is None:
        return f"the model has no initializer {name!r}"
    old = stored.tensor
    if weight.shape != old.shape.numpy():
        return f"{name!r} has shape {weight.shape}, but the model's has {old.shape.numpy()}"
    if jnp.issubdtype(weight.dtype, jnp.floating) != old.dtype.is_floating_point():
        return f"{name!r} is {weight.dtype}, but the model's is {old.dtype.numpy()}"
    with np.errstate(over="ignore"):
        converted = weight.astype(old.dtype.numpy(), copy=False)
    if converted is not weight and (np.isfinite(weight) & ~np.isfinite(converted)).any():
        return f"{name!r} has values too large for the model's {converted.dtype}"
    stored.replace(converted)
    return None


def write_safely(model: ir.Model, path: Path, external: bool) -> None:
    """Writes in a folder beside `path`, so that renaming the model is the one step that counts."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {os.fspath(path.parent)!r} does not exist")
    data = path.with_name(f"{path.name}.data")
    if os.path.lexists(data):  # The model now at `path`, or another, may read it.
        data = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.data")
    replaced_data = own_data_of(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        staged, staged_data = Path(folder, path.name), Path(folder, data.name)
        write_model(model, staged, data.name if external else None)
        if has_data := staged_data.exists() and staged_data.stat().st_size > 0:
            mark_as_ours(staged_data)
        for written in Path(folder).iterdir():
            with written.open("rb+") as stream:
                os.fsync(stream.fileno())
        if path.is_file():
            shutil.copymode(path, staged)
        try:
            if has_data:
                os.replace(staged_data, data)
            os.replace(staged, path)
        except BaseException:
            if staged.exists():  # An interrupt can also come just after the model has moved.
                data.unlink(missing_ok=True)
            raise
    for old in replaced_data:
        remove_if_unread(old)
