"""Snapshots of a run, through Orbax, from which the same command carries on.

Orbax's `CheckpointManager` takes every subfolder for its own, and deletes the user's. So Orbax
writes in a staging folder, and a snapshot is moved out of it once it is whole.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import orbax.checkpoint as ocp

from .folder import STAGING, refuse_link

Tree = TypeVar("Tree")
METADATA = "_CHECKPOINT_METADATA"


class Snapshot(NamedTuple):
    step: int
    path: Path
    settings: dict[str, str]


def find(folder: Path) -> list[Snapshot]:
    """The whole snapshots that the example wrote in `folder`, the latest last."""
    found = []
    for path in folder.glob(f"[0-9]*/{METADATA}"):
        with contextlib.suppress(ValueError):  # Not a step's number, or cut short.
            metadata = json.loads(path.read_bytes())
            settings = metadata.get("custom_metadata") or {}
            if metadata.get("commit_timestamp_nsecs") and "--lora-targets" in settings:
                found.append(Snapshot(int(path.parent.name), path.parent, settings))
    return sorted(found)


def _remove(snapshot: Path) -> None:
    """Only what Orbax put there. The metadata goes last, so that a later run can finish the job."""
    shutil.rmtree(snapshot / "default", ignore_errors=True)
    for name in "commit_success.txt", METADATA:
        (snapshot / name).unlink(missing_ok=True)
    if not any(snapshot.iterdir()):
        snapshot.rmdir()


class Snapshots:
    """Keeps the latest snapshot in `folder`, which all hosts must share."""

    def __init__(self, folder: Path, every: int, settings: dict[str, str]) -> None:
        for path in folder, folder / STAGING:
            refuse_link(path)
        self.folder, self.every, self.settings = folder.resolve(), every, settings
        self.step, self.latest, before = max(find(self.folder), default=(0, None, settings))
        if changed := [name for name in settings if before.get(name, "None") != settings[name]]:
            raise ValueError(
                f"{self.latest} holds a run with another {', '.join(changed)}; "
                "remove it, or choose another --output."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self.staging = self.folder / STAGING
        self._clear_staging()
        self.checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self.thread, self.pending = ThreadPoolExecutor(1), list[Future[None]]()

    def is_due(self, step: int) -> bool:
        return step % self.every == 0

    def restore(self, initial: Tree) -> Tree:
        """The latest snapshot in place of `initial`, whose arrays it frees; or else `initial`."""
        if not self.latest:
            return initial
        layout = jax.tree.map(ocp.utils.to_shape_dtype_struct, initial)
        jax.tree.map(lambda x: x.delete(), initial)
        request = ocp.args.Composite(default=ocp.args.StandardRestore(layout))
        return self.checkpointer.restore(self.latest, args=request)["default"]

    def save_if_due(self, step: int, tree: Tree) -> None:
        """Writes in the background. A snapshot counts only once it is whole."""
        if self.is_due(step):
            self._wait()
            contents = ocp.args.Composite(default=ocp.args.StandardSave(tree))
            with self._reporting():
                staged = self.staging / str(step)
                self.checkpointer.save(staged, args=contents, custom_metadata=self.settings)
            self.pending.append(self.thread.submit(self._publish, step))

    def close(self) -> None:
        try:
            self._wait()
            with self._reporting():
                self.checkpointer.close()
        finally:
            self.thread.shutdown()
            self._clear_staging()

    def _wait(self) -> None:
        with self._reporting():
            while self.pending:
                self.pending.pop().result()

    def _publish(self, step: int) -> None:
        self.checkpointer.wait_until_finished()
        if jax.process_index() != 0:
            return
        name = str(step)
        while os.path.lexists(self.folder / name):  # Something else has that name.
            name = f"0{name}"
        (self.staging / str(step)).rename(self.folder / name)
        for older, path, settings in find(self.folder):
            if older < step and settings == self.settings and not path.is_symlink():
                _remove(path)

    def _clear_staging(self) -> None:
        if jax.process_index() == 0:
            shutil.rmtree(self.staging, ignore_errors=True)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore's errors are all ValueErrors.
            raise SystemExit(
                f"error: a snapshot could not be written in {self.folder}: {error}\n"
                "The same command carries on from the last whole one."
            ) from None
