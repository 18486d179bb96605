"""Puts a model's files in a folder in one step, so that it always holds one whole model.

The files are written in a staging folder first, and a new folder is just that one, renamed. A
folder that exists can't be swapped for another: it may be a mount point, or hold the user's files.
There each name becomes a symbolic link through `current`, which leads to the old files. One rename
turns `current` to the new ones, and then each link gives way to its file.
"""

import errno
import itertools
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock

STAGING = ".train_lm-saving"
# What transformers or PEFT would read as part of a model.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter/adapter_config.json",
    "adapter/adapter_model.safetensors",
)


def check(folder: Path, overwrite: bool, size: int) -> None:
    """Raises what a save of `size` bytes would, so that a run can fail before it trains."""
    with _lock(folder):
        _prepare(folder, overwrite)
    nearest = next(x for x in (folder, *folder.absolute().parents) if x.exists())
    with tempfile.TemporaryDirectory(prefix=f"{STAGING}-", dir=nearest) as trial:
        if _model_files(folder) and not _has_links(Path(trial)):
            raise OSError(
                f"the file system of {folder} has no links, without which a model can't be "
                "replaced safely. Choose another --output."
            )
    if (free := shutil.disk_usage(nearest).free) < size:
        raise OSError(f"{folder} has room for {free:,} bytes, but the model takes {size:,}.")


def save(folder: Path, write: Callable[[Path], None], overwrite: bool) -> None:
    """Gives `folder` the model that `write` puts in an empty one, and keeps its other files."""
    with _lock(folder):
        _prepare(folder, overwrite)
        inside, beside = _staging_folders(folder)
        staging = inside if folder.exists() else beside
        try:
            (new := staging / "new").mkdir(parents=True)
            write(new)
            _refuse_replacing(folder, _files(new), overwrite)
            for name in _files(new):
                # A private model stays private. For a new one, safetensors would ignore the umask.
                like = folder / name if (folder / name).is_file() else new / "config.json"
                _flush(new / name)
                shutil.copymode(like, new / name)
            if staging == beside:
                new.rename(folder)
            elif _model_files(folder) or _has_links(staging):
                _switch(folder, staging)
            else:  # It is no model until it has a configuration.
                for name in sorted(_files(new), key=lambda x: x == Path("config.json")):
                    (folder / name).parent.mkdir(exist_ok=True)
                    (new / name).replace(folder / name)
        finally:
            _settle(folder)


def unused(path: Path) -> Path:
    """The first of `path-1`, `path-2` and so on that is free."""
    numbered = (Path(f"{path}-{number}") for number in itertools.count(1))
    return next(x for x in numbered if not os.path.lexists(x))


def refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise OSError(
            f"{path} is a link to {os.path.realpath(path)}, and nothing is written through a "
            "link. Give --output a real folder."
        )


def _prepare(folder: Path, overwrite: bool) -> None:
    for path in *_subfolders(folder), *_staging_folders(folder):
        refuse_link(path)
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file, where the model needs a folder.")
    _settle(folder)
    _refuse_replacing(folder, _model_files(folder), overwrite)


def _refuse_replacing(folder: Path, names: list[Path], overwrite: bool) -> None:
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where the model needs a file.")
        if os.path.lexists(folder / name) and not overwrite:
            raise FileExistsError(
                f"{folder} already holds a model's {name}. "
                "Choose another --output, or pass --overwrite to replace it."
            )


def _switch(folder: Path, staging: Path) -> None:
    old, new = staging / "old", staging / "new"
    names = sorted({*_model_files(folder), *_files(new)})
    for name in names:
        (old / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).is_symlink():  # As in the hub's cache. Its target is left alone.
            (old / name).symlink_to(os.path.realpath(folder / name))
        elif (folder / name).exists():
            (old / name).hardlink_to(folder / name)

    def link(path: Path, target: str) -> None:
        (staging / "link").symlink_to(target)
        (staging / "link").replace(path)

    link(staging / "current", "old")
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        link(folder / name, _link_target(name))
    # An old file with no successor, such as a shard, may be the user's: it will be set aside.
    for name in set(_files(old)) - set(_files(new)):
        (staging / "spare" / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(old / name, staging / "spare" / name, follow_symlinks=False)
    link(staging / "current", "new")


def _settle(folder: Path) -> None:
    """Ends a save, wherever it stopped: plain files again, of whichever model is current."""
    staging, current = folder / STAGING, folder / STAGING / "current"
    if current.is_symlink():
        for name in (x for x in _entries(folder) if _is_our_link(folder, x)):
            if os.path.lexists(current / name):
                (current / name).replace(folder / name)
            else:
                (folder / name).unlink()
                if name.parent.name and not any((folder / name.parent).iterdir()):
                    (folder / name.parent).rmdir()
        if os.readlink(current) == "new" and (staging / "spare").exists():
            (staging / "spare").rename(aside := unused(folder / "replaced"))
            print(f"Moved what was left of the replaced model to {aside}")
        current.unlink()
    for path in _staging_folders(folder):
        if path.is_dir():
            shutil.rmtree(path)


def _staging_folders(folder: Path) -> tuple[Path, Path]:
    folder = Path(os.path.realpath(folder))
    return folder / STAGING, folder.parent / f".{folder.name}{STAGING}"


def _link_target(name: Path) -> str:
    return os.path.relpath(Path(STAGING, "current", name), name.parent)


def _is_our_link(folder: Path, name: Path) -> bool:
    return (folder / name).is_symlink() and os.readlink(folder / name) == _link_target(name)


def _subfolders(folder: Path) -> list[Path]:
    """Those that a model has files in, starting with `folder` itself."""
    return sorted({(folder / pattern).parent for pattern in MODEL_FILES})


def _entries(folder: Path) -> list[Path]:
    paths = (x for parent in _subfolders(folder) if parent.is_dir() for x in parent.iterdir())
    return sorted(x.relative_to(folder) for x in paths)


def _model_files(folder: Path) -> list[Path]:
    return [x for x in _entries(folder) if any(fnmatch(x.as_posix(), y) for y in MODEL_FILES)]


def _files(folder: Path) -> list[Path]:
    return [x.relative_to(folder) for x in sorted(folder.rglob("*")) if not x.is_dir()]


def _has_links(scratch: Path) -> bool:
    try:
        (scratch / "file").touch()
        (scratch / "hard").hardlink_to(scratch / "file")
        (scratch / "soft").symlink_to("file")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())


def _lock(folder: Path) -> FileLock:
    """Runs that share an output folder take turns."""
    key = zlib.crc32(os.fsencode(os.path.expanduser("~") + os.path.realpath(folder)))
    return FileLock(Path(tempfile.gettempdir(), f"train_lm-{key:08x}.lock"))
