"""`examples/train_lm.py` with split weights saves what it saves with whole ones."""

import dataclasses
import os
import re
import signal
import socket
import subprocess
import sys

import jax
import lm.files
import lm.flags
import lm.parallel
import pytest
import train_lm
from safetensors.numpy import load_file

from tests.support.closeness import assert_close
from tests.support.tiers import full, slow

from .language_models import RECORDS, TEMPLATE, TINY, tiny_weights, write_records

pytestmark = pytest.mark.usefixtures("unoptimised")

CONFIG = dataclasses.replace(TINY, num_hidden_layers=2, num_key_value_heads=2)


@pytest.fixture
def arguments(tmp_path):
    pretrained = lm.files.untrained(CONFIG)
    pretrained.tokenizer.chat_template = TEMPLATE
    pretrained.save(tmp_path / "base", tiny_weights(CONFIG))
    data = write_records(tmp_path / "data.jsonl", RECORDS)
    paths = f"--model={tmp_path / 'base'}", f"--data={data}"
    return [*paths, "--steps=3", "--learning-rate=0.01", "--batch-size=4", "--sample-length=0"]


def assert_same_model(folder, other, name="model.safetensors"):
    got, want = (load_file(x / name) for x in (folder, other))
    assert got.keys() == want.keys()
    assert_close(got, want, 2e-4)


@pytest.mark.parametrize(
    ("split", "others"),
    [
        slow(["--fsdp=2", "--tp=2"], ["--no-skip-padding"]),
        full(["--fsdp=4"], ["--gradient-checkpointing", "--sample-length=3"]),
        full(["--tp=2"], ["--pack", "--grad-tolerance=0"]),
        full(["--fsdp=2", "--tp=2"], ["--lora=2", "--sample-length=3"]),
    ],
)
def test_a_split_run_resumes_on_another_mesh_and_saves_the_same(
    split, others, arguments, tmp_path, capsys
):
    arguments += [*others, "--save-every=2", f"--output={tmp_path / 'out'}"]
    losses = train_lm.main(arguments + split)
    sample = capsys.readouterr().out.rpartition("\n\n")[2]
    (tmp_path / "split").mkdir()
    (tmp_path / "out" / "model.safetensors").rename(tmp_path / "split" / "model.safetensors")
    assert load_file(tmp_path / "split" / "model.safetensors").keys() == tiny_weights(CONFIG).keys()
    assert train_lm.main([*arguments, "--overwrite"]) == pytest.approx(losses[2:], rel=1e-5)
    assert_same_model(tmp_path / "out", tmp_path / "split")
    if "--no-skip-padding" in others:  # A third run is for the full tier.
        return
    whole = train_lm.main([*arguments, f"--output={tmp_path / 'whole'}"])
    assert losses == pytest.approx(whole, rel=1e-5)
    assert_same_model(tmp_path / "split", tmp_path / "whole")
    assert "--sample-length=3" not in others or capsys.readouterr().out.endswith(sample)


def test_a_device_holds_its_share_of_the_weights_and_the_moments():
    flags = lm.flags.parse(["--fsdp=2", "--tp=2", "--grad-tolerance=0.001"], "")
    g = train_lm.training_graph(dataclasses.replace(CONFIG, vocab_size=256), flags)
    assert g.nodes[g.outputs[0].node].op.grad_tolerance == 0.001
    model, optimiser = g.compile(), train_lm.make_optimiser(0.1, 10)
    params, _ = jax.eval_shape(model.init, jax.random.key(0))
    shardings = lm.parallel.shardings(model, lm.parallel.make_mesh(2, 2))
    assert len(model.stacks) == 9
    for name, x in params.items():
        parts = x.size // jax.ShapeDtypeStruct(shardings[name].shard_shape(x.shape), x.dtype).size
        assert parts == (1 if "norm" in name else 4), name
    state = lm.parallel.optimiser_shardings(optimiser, params, shardings)
    assert state[1][0].mu == state[1][0].nu == shardings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fsdp=3"], "needs a multiple of 3 devices, but there are 4"),
        (["--tp=4"], "--tp 4 must divide the model's num_key_value_heads, 2"),
        (["--tp=2", "--batch-size=3"], "--batch-size 3 can't be split over 2 devices"),
        (["--grad-tolerance=0.5"], "grad_tolerance is 0.5, but must be"),
    ],
)
def test_a_flag_that_does_not_fit_is_named(flags, message, arguments, tmp_path):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        train_lm.main([*arguments, *flags, f"--output={tmp_path / 'out'}"])


# The snapshot of step 4 is waited for when that of step 6 begins.
KILLED_AT_STEP_8 = """
import itertools, os, signal, lm.data, train_lm
def batches(*arguments, original=lm.data.shuffled_batches):
    yield from itertools.islice(original(*arguments), 7)
    os.kill(os.getpid(), signal.SIGKILL)
lm.data.shuffled_batches = batches
train_lm.main()
"""


def run(program, arguments, processes):
    """Each process has one device. Returns their exit codes, and what the first printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    environment |= {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    hosts = [f"--coordinator={address}", f"--processes={processes}"]
    commands = [[*hosts, f"--process-id={i}"] for i in range(processes)] if processes > 1 else [[]]
    started = [
        subprocess.Popen(
            [sys.executable, *program, *arguments, *flags],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for flags in commands
    ]
    try:
        printed = [process.communicate(timeout=400)[0] for process in started]
    finally:
        for process in started:
            process.kill()
    return [process.returncode for process in started], printed[0]


@pytest.mark.full
@pytest.mark.parametrize("flags", [["--fsdp=2"], ["--tp=2", "--lora=2"]])
def test_two_processes_are_killed_resume_and_save_what_one_saves(flags, arguments, tmp_path):
    arguments += ["--steps=10", "--save-every=2", "--sample-length=3", *flags[1:]]
    split = [*arguments, flags[0], f"--output={tmp_path / 'two'}"]
    codes, _ = run(["-c", KILLED_AT_STEP_8], split, 2)
    assert -signal.SIGKILL in codes and 0 not in codes
    assert not (tmp_path / "two" / "model.safetensors").exists()
    codes, printed = run([train_lm.__file__], split, 2)
    assert codes == [0, 0] and re.search("on 2 × cpu\nResuming after step [46]", printed)
    codes, alone = run([train_lm.__file__], [*arguments, f"--output={tmp_path / 'one'}"], 1)
    assert codes == [0] and printed.rpartition("\n\n")[2] == alone.rpartition("\n\n")[2]
    assert_same_model(tmp_path / "two", tmp_path / "one")
    if "--lora=2" in flags:
        assert_same_model(tmp_path / "two", tmp_path / "one", "adapter/adapter_model.safetensors")
