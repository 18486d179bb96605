"""The language-model example's folders and snapshots: what a save may touch, and when it stops."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path

import jax
import lm.files
import lm.folder
import lm.resume
import numpy as np
import pytest
import train_lm
from safetensors.numpy import load_file

from .language_models import TINY, save_tiny_model

pytestmark = pytest.mark.usefixtures("unoptimised")

# The first release saved `1`, and the second tuned it into `2`, with the flags of `RESUMED`.
RELEASED = Path(__file__).parent / "released"
RESUMED = ["--lora=2", "--lora-targets=v_proj", "--save-every=28", "--sample-length=0"]

SHARD, ADAPTER = "model-00001-of-00001.safetensors", "adapter/adapter_config.json"
OLD = dict.fromkeys(["config.json", "tokenizer.json", "chat_template.jinja", SHARD], "old")
NEW = dict.fromkeys(["config.json", "tokenizer.json", "model.safetensors", ADAPTER], "new")
MINE = dict.fromkeys(["notes.txt", "partial.safetensors", "snapshots/1/a"], "mine")
CHANGES = "mkdir", "rmdir", "unlink", "rename", "replace", "link", "symlink", "chmod", "fsync"


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def visible(folder):
    names = (x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())
    return {x: (folder / x).read_text() for x in names if not x.startswith(".")}


def without_spares(files):
    return {name: x for name, x in files.items() if not name.startswith("replaced-")}


def save(folder, overwrite=True):
    lm.folder.save(folder, lambda staged: fill(staged, NEW), overwrite)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("before", [{}, MINE, OLD | MINE], ids=["nothing", "no model", "a model"])
@pytest.mark.parametrize("fault", ["kill", pytest.param("full disk", marks=pytest.mark.slow)])
def test_a_save_that_stops_anywhere_leaves_one_whole_model(before, fault, tmp_path, monkeypatch):
    after, outcomes = NEW | (MINE if before else {}), []

    def failing(name, calls, last):
        original = getattr(os, name)

        def call(*arguments, **options):
            if next(calls) >= last:  # After a kill, not even the cleaning up runs.
                if fault == "kill":
                    raise Killed
                if name not in ("unlink", "rmdir"):
                    raise OSError(errno.ENOSPC, "No space left on device")
            return original(*arguments, **options)

        return call

    for last in itertools.count():
        fill(folder := tmp_path / str(last) / "out", before)
        calls = itertools.count()
        with monkeypatch.context() as patch:
            for name in CHANGES:
                patch.setattr(os, name, failing(name, calls, last))
            with contextlib.suppress(Killed, OSError):
                save(folder)
        outcomes.append(without_spares(visible(folder)))
        assert outcomes[-1] in (before, after)

        save(folder)
        spares = {
            f"replaced-1/{name}": OLD[name] for name in before.keys() & OLD.keys() - NEW.keys()
        }
        assert visible(folder) == after | spares
        assert not [x for x in folder.parent.rglob("*") if x.is_symlink() or x.name[0] == "."]
        if next(calls) <= last:
            break
    assert outcomes[0] == before
    assert outcomes[-1] == after


def test_links_are_replaced_and_never_written_through(tmp_path):
    fill(blobs := tmp_path / "blobs", OLD)
    (folder := tmp_path / "out").mkdir()
    (blobs / "tokenizer.json").chmod(0o600)
    (folder / "config.json").symlink_to("../blobs/config.json")
    (folder / "tokenizer.json").hardlink_to(blobs / "tokenizer.json")
    save(folder)
    assert visible(folder) == NEW
    assert (folder / "tokenizer.json").stat().st_mode & 0o777 == 0o600
    (tmp_path / "link").symlink_to(blobs)
    shutil.rmtree(folder / "adapter")
    (folder / "adapter").symlink_to(blobs)
    for output in tmp_path / "link", folder:
        with pytest.raises(OSError, match=r"is a link to .*blobs"):
            save(output)
    assert visible(blobs) == OLD


def test_without_links_a_model_is_saved_but_not_replaced(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    fill(tmp_path, MINE)
    save(tmp_path)
    with pytest.raises(OSError, match="has no links"):
        lm.folder.check(tmp_path, overwrite=True, size=0)
    assert visible(tmp_path) == NEW | MINE


def test_too_little_room_shows_before_training(tmp_path):
    with pytest.raises(OSError, match="has room for"):
        lm.folder.check(tmp_path / "a" / "b", overwrite=False, size=2**60)
    assert not any(tmp_path.iterdir())


def test_a_model_is_replaced_only_when_asked(tmp_path, monkeypatch):
    def train(model, params, *_):
        if not (tmp_path / "finetuned").exists():  # Another run ends first.
            save_tiny_model(tmp_path / "finetuned")
        return {name: 0 * x for name, x in params.items()}, []

    def is_trained(name):
        return not load_file(tmp_path / name / "model.safetensors")[lm.files.EMBEDDING].any()

    monkeypatch.setattr(train_lm, "train", train)
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "base")
    flags = ["--model=base", "--sample-length=0", f"--data={RELEASED / 'pairs.jsonl'}"]
    train_lm.main(flags)
    for output in [], ["--output=base"]:
        with pytest.raises(SystemExit, match=r"already holds a model.*--overwrite"):
            train_lm.main(flags + output)
    assert [is_trained(x) for x in ("base", "finetuned", "finetuned-1")] == [False, False, True]
    train_lm.main([*flags, "--output=base", "--overwrite"])
    assert is_trained("base")


def test_snapshots_delete_only_their_own_files(tmp_path):
    mine = dict.fromkeys(["0/a", "2/a", "9/a", "best/a", "a.orbax-checkpoint-tmp/a", "7"], "mine")
    fill(tmp_path, mine)
    for step in 1, 2, 3:
        snapshots = lm.resume.Snapshots(tmp_path, 1, {"--lora-targets": "q"})
        assert snapshots.restore({"x": jax.numpy.float32(0)}) == {"x": step - 1}
        snapshots.save_if_due(step, {"x": jax.numpy.float32(step)})
        snapshots.close()
        if step == 1:
            fill(tmp_path, {"1/a": "mine"})
    shutil.rmtree(tmp_path / "3")
    assert visible(tmp_path) == mine | {"1/a": "mine"}


@pytest.mark.parametrize("release", ["1", "2"])
def test_a_released_folder_opens(release):
    pretrained, weights = lm.files.load(str(RELEASED / release))
    assert pretrained.config == TINY
    assert pretrained.tokenizer.encode("!#<|endoftext|>") == [0, 2, 256]
    stored = load_file(RELEASED / release / "model.safetensors")
    np.testing.assert_equal(jax.device_get(weights), stored)


@pytest.mark.slow
def test_a_released_snapshot_resumes_to_the_weights_that_its_run_ended_with(tmp_path):
    shutil.copytree(RELEASED / "2" / "snapshots", tmp_path / "snapshots")
    paths = (
        f"--model={RELEASED / '1'}",
        f"--data={RELEASED / 'pairs.jsonl'}",
        f"--output={tmp_path}",
    )
    assert len(train_lm.main([*paths, *RESUMED])) == 2  # Of the 30 steps that were its default.
    ours, theirs = (load_file(x / "model.safetensors") for x in (tmp_path, RELEASED / "2"))
    for name, weight in theirs.items():
        np.testing.assert_allclose(ours[name], weight, atol=1e-6)
