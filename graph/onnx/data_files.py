"""Marks the external data files that we write, and removes one that no model reads any more."""

import contextlib
import mmap
import os
from pathlib import Path

from .files import data_locations

# Follows the last tensor, where no reader looks. A tool that writes the file again loses it.
_MARK = b"\0written by pallas-ops\0"
_TEXT_FORMATS = (".json", ".onnxjson", ".onnxtxt", ".pbtxt", ".prototxt", ".textproto", ".txtpb")
_MAX_MODEL_BYTES = 2**31


def mark_as_ours(data: Path) -> None:
    with data.open("ab") as stream:
        stream.write(_MARK)


def own_data_of(model: Path) -> list[Path]:
    """The data files that we wrote, and that the model at this path reads."""
    if model.is_symlink() or not model.is_file():  # Replacing a link leaves its model in place.
        return []
    try:
        return [x for x in model.parent.glob("*.data") if _is_ours(x) and _reads(model, x)]
    except OSError:
        return []


def remove_if_unread(data: Path) -> None:
    """Removes `data`, unless a file in its folder reads it, or can't be shown not to."""
    with contextlib.suppress(OSError):
        others = [x for x in data.parent.iterdir() if x != data and x.is_file()]
        if not any(x.resolve() == data.resolve() or _reads(x, data) for x in others):
            _flush(data.parent)  # Or a power cut could bring back the model without its data.
            data.unlink()


def _is_ours(data: Path) -> bool:
    if data.is_symlink() or not data.is_file() or data.stat().st_size < len(_MARK):
        return False
    with data.open("rb") as stream:
        stream.seek(-len(_MARK), os.SEEK_END)
        return stream.read() == _MARK


def _reads(file: Path, data: Path) -> bool:
    """Whether `file` is a model, under any name, with external data in `data`."""
    if not 0 < file.stat().st_size <= _MAX_MODEL_BYTES:
        return False
    with file.open("rb") as stream:
        is_binary = stream.read(1) == b"\x08"  # Every writer starts with the IR version.
        if not is_binary and file.suffix not in _TEXT_FORMATS:
            return False
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if contents.find(os.fsencode(data.name)) < 0:
                return False
    locations = data_locations(file) if is_binary else None
    return locations is None or data.name in map(os.path.normpath, locations)


def _flush(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
