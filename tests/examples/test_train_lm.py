"""The language-model example, on a tiny configuration."""

import dataclasses
import functools
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys

import jax
import lm.data
import lm.files
import numpy as np
import pytest
import train_lm
from lm import llama
from lm.sampling import Sampler
from safetensors.numpy import save_file
from transformers import GenerationConfig

from tests import support
from tests.graph.helpers import random_weights

from .language_models import (
    RECORDS,
    TINY,
    encode,
    logits,
    save_tiny_model,
    tiny_model,
    tiny_weights,
    write_records,
)

pytestmark = pytest.mark.usefixtures("unoptimised")

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.fixture
def arguments(tmp_path):
    """A command line that fine-tunes a tiny model on `RECORDS`."""
    save_tiny_model(tmp_path)
    data = write_records(tmp_path / "data.jsonl", RECORDS)
    paths = {"model": tmp_path, "data": data, "output": tmp_path / "out"}
    options = paths | {"steps": 3, "learning-rate": 0.03, "batch-size": 4, "sample-length": 0}
    return [f"--{name}={value}" for name, value in options.items()]


@functools.cache
def reference_model(config):
    return llama.loss_graph(config).compile("reference")


def single_device_loss(folder):
    """The mean over `RECORDS`, with each in a row of its own."""
    pretrained, checkpoint = lm.files.load(str(folder))
    data = lm.data.to_rows(encode(RECORDS, pretrained))
    model = reference_model(pretrained.config)
    count = np.float32((data.labels != lm.data.IGNORE).sum())
    return float(model.apply(*model.load(checkpoint), *data, count)[0])


@pytest.mark.parametrize(
    ("flags", "steps", "printed"),
    [
        ([], 250, "250 steps of 4 rows: 1.00 passes"),
        (["--epochs=2.5", "--batch-size=8"], 313, "313 steps of 8 rows: 2.50 passes"),
        (["--steps=30"], 30, "30 steps of 4 rows: only 120 of the 1,000 rows"),
    ],
)
def test_a_run_is_one_pass_and_says_so(flags, steps, printed, tmp_path, monkeypatch, capsys):
    seen = []

    def train(model, params, batches, steps, *_):
        seen.extend(tuple(row) for x in itertools.islice(batches, steps) for row in x.tokens)
        return params, [steps]

    monkeypatch.setattr(train_lm, "train", train)
    save_tiny_model(tmp_path)
    records = [{"prompt": f"{i:03}", "answer": "a"} for i in range(1000)]
    paths = [f"--model={tmp_path}", f"--data={write_records(tmp_path / 'data.jsonl', records)}"]
    paths += [f"--output={tmp_path / 'out'}", "--sample-length=0"]
    assert train_lm.main(paths + flags) == [steps]
    assert len(set(seen)) == min(len(seen), 1000)
    assert f"1,000 rows, 4,000 tokens, 2,000 in the loss\n{printed}" in capsys.readouterr().out


def test_fine_tuning_on_four_devices_saves_better_weights(arguments, tmp_path, capsys):
    losses = train_lm.main([*arguments, "--sample-length=2"])
    assert losses[0] == pytest.approx(single_device_loss(tmp_path), rel=1e-5)
    assert single_device_loss(tmp_path / "out") < losses[-1] < losses[0]
    assert re.search(r"on 4 × .*step    3  loss .*\nHi", capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_lora_with_every_other_option_changes_only_its_targets_and_resumes(
    arguments, tmp_path, capsys
):
    arguments += ["--lora=2", "--lora-targets=[uv]p?_proj", "--pack", "--save-every=2"]
    arguments += ["--gradient-checkpointing", "--mixed-precision"]
    losses = train_lm.main(arguments)
    assert losses[0] == pytest.approx(single_device_loss(tmp_path), rel=1e-2)
    assert single_device_loss(tmp_path / "out") < losses[-1] < losses[0]
    before, after = (lm.files.load(str(folder))[1] for folder in (tmp_path, tmp_path / "out"))
    assert before.keys() == after.keys()
    changed = {
        name.split(".")[-2] for name in before if not np.array_equal(before[name], after[name])
    }
    assert changed == {"up_proj", "v_proj"}

    saved = tmp_path / "out" / "model.safetensors"
    weights = saved.read_bytes()
    saved.unlink()
    arguments += ["--overwrite"]
    assert train_lm.main(arguments) == losses[2:]
    assert "Resuming after step 2" in capsys.readouterr().out
    assert saved.read_bytes() == weights

    saved.replace(tmp_path / "model.safetensors")  # As when --output is the --model.
    with pytest.raises(SystemExit, match="holds a run with another --seed, --dtype, --model;"):
        train_lm.main([*arguments, "--seed=1", "--dtype=bfloat16"])


def losses_on_one_device(implementation):
    model = llama.loss_graph(TINY).compile(implementation)
    params, _ = random_weights(model)
    optimiser = train_lm.make_optimiser(0.03, 3)
    step = train_lm.make_step(model, optimiser, jax.sharding.Mesh(jax.devices()[:1], ("data",)))
    batch = lm.data.Batch(np.int32([[5, 9, 2, 7]]), np.int32([[-100, 2, 7, 256]]))
    state, losses = jax.jit(optimiser.init)(params), []
    for _ in range(3):
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
    return losses


@pytest.mark.full
def test_interpreted_kernels_take_the_same_steps_as_xla():
    with support.interpreting():
        interpreted = losses_on_one_device("interpret")
    assert interpreted == pytest.approx(losses_on_one_device("xla"), rel=1e-4)
    assert interpreted[-1] < interpreted[0]


@pytest.mark.full
def test_two_processes_give_the_single_process_losses(arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, train_lm.__file__, *arguments, f"--coordinator={address}"]
    processes = [
        subprocess.Popen(
            [*command, "--processes=2", f"--process-id={number}"],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "on 2 × cpu" in printed[0]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed[0])]
    assert losses == pytest.approx(train_lm.main(arguments), abs=2e-4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "gpt2"}', "model_type is 'gpt2'"),
        ("config.json", '{"model_type": "qwen3", "hidden_act": "gelu"}', "hidden_act is 'gelu'"),
        ("config.json", json.dumps({"model_type": "qwen2", "rope_scaling": YARN}), "rope_type is"),
        ("config.json", "{", ".*not a valid JSON"),
        ("generation_config.json", "{", ".*not a valid JSON"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", ".*header"),
        ("tokenizer.json", "{", ".*line 1"),
    ],
)
def test_a_bad_model_file_is_named(arguments, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(SystemExit, match=f"error: .*/{name[:5]}[^/]*: {message}"):
        train_lm.main(arguments)


def test_the_shard_index_says_which_weights_count(tmp_path):
    save_tiny_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weights = tiny_weights(TINY)
    stray, first = {name: x + 1 for name, x in weights.items()}, next(iter(weights))
    save_file(stray, tmp_path / "model.fp16.safetensors")
    with pytest.raises(ValueError, match=r"needs a config.json, a model.safetensors"):
        lm.files.load(str(tmp_path))
    save_file({first: weights[first]}, tmp_path / "a.safetensors")
    save_file(weights | {first: stray[first]}, tmp_path / "b.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "b.safetensors") | {first: "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    np.testing.assert_equal(jax.device_get(lm.files.load(str(tmp_path))[1]), weights)
    (tmp_path / "a.safetensors").unlink()
    with pytest.raises(ValueError, match=r"a\.safetensors: No such file"):
        lm.files.load(str(tmp_path))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(SystemExit, match="/absent is not a folder"):
        train_lm.main([f"--model={tmp_path / 'absent'}"])  # Not a valid name on the hub either.


def test_a_tokenizer_file_neither_pads_nor_cuts_the_data(arguments, tmp_path):
    tokenizer = lm.files.untrained(TINY).tokenizer.backend_tokenizer
    tokenizer.enable_padding(length=3)
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    records = [{"prompt": text, "answer": ""} for text in ("a", "abcde")]
    sequences = encode(records, lm.files.load(str(tmp_path))[0])
    assert [len(sequence.tokens) for sequence in sequences] == [1, 5]


def test_saving_keeps_what_training_does_not_change(arguments, tmp_path):
    extra = {"max_position_embeddings": 8192, "a_note": "kept"}
    settings = json.loads((tmp_path / "config.json").read_text()) | extra
    (tmp_path / "config.json").write_text(json.dumps(settings))
    generation = {"eos_token_id": [256, 7], "temperature": 0.7}  # With no `do_sample`.
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    before, weights = lm.files.load(str(tmp_path))
    (out := tmp_path / "out").mkdir()
    before.save(out, weights)
    after, _ = lm.files.load(str(out))
    assert json.loads((out / "config.json").read_text()) == settings
    assert json.loads((out / "generation_config.json").read_text()).items() >= generation.items()
    assert after.tokenizer.chat_template == before.tokenizer.chat_template is not None
    assert after.tokenizer.special_tokens_map == {"eos_token": "<|endoftext|>"}
    assert set(after.ends) == {7, 256}


def test_saving_over_another_model_keeps_none_of_its_settings(tmp_path):
    first = tiny_model()
    first.generation = GenerationConfig(eos_token_id=7)
    for pretrained in first, tiny_model(template=None):
        pretrained.save(tmp_path, tiny_weights(TINY))
    loaded, _ = lm.files.load(str(tmp_path))
    assert (loaded.tokenizer.chat_template, set(loaded.ends)) == (None, {256})


def test_a_plain_llama_is_saved_and_loaded(tmp_path):
    lm.files.untrained(TINY).save(tmp_path, tiny_weights(TINY))
    pretrained, weights = lm.files.load(str(tmp_path))
    assert pretrained.config == TINY
    assert pretrained.tokenizer.encode("!#<|endoftext|>") == [0, 2, 256]
    np.testing.assert_equal(jax.device_get(weights), tiny_weights(TINY))
    with pytest.raises(ValueError, match="a plain Llama has no qk_norm"):
        lm.files.untrained(dataclasses.replace(TINY, qk_norm=True))


@pytest.mark.parametrize(
    "flag",
    ["--lora=2", "--lora-targets=q", "--pack", "--save-every=2", "--epochs=2", "--overwrite"],
)
def test_a_flag_that_would_do_nothing_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        train_lm.main([flag])
    assert f"{flag.split('=')[0]} needs --" in capsys.readouterr().err


@pytest.mark.slow
def test_packed_rows_give_the_loss_of_the_same_conversations_unpacked():
    sequences, params, one = encode(RECORDS), tiny_weights(TINY), np.float32(1)
    expected, _ = reference_model(TINY).apply(params, {}, *lm.data.to_rows(sequences), one)
    tokens, labels, segments = lm.data.to_rows(sequences, 300)
    model = llama.loss_graph(TINY, packed=True).compile()
    apart, joined = (
        model.apply(params, {}, tokens, labels, one, x)[0] for x in (segments, 0 * segments)
    )
    assert len(tokens) == 1
    assert float(apart) == pytest.approx(float(expected), rel=1e-5)
    assert float(apart) != pytest.approx(float(joined), rel=1e-3)


@pytest.mark.slow
def test_sampling_with_the_cache_follows_the_whole_model_and_compiles_once():
    config = dataclasses.replace(TINY, num_hidden_layers=2, windows={1: 3}, qk_norm=True)
    config = dataclasses.replace(config, tie_word_embeddings=False)
    params, sampler = tiny_weights(config), Sampler(config, 12)
    tokens = sampler(params, [5, 9, 2], ends=[])
    assert tokens == [5, 9, 2, *logits(config, params, np.int32([tokens]))[0, 2:-1].argmax(-1)]
    assert len(set(tokens[3:])) > 4
    assert sampler(params, tokens[:5], ends=tokens[5:6]) == tokens[:6]
    drawn = sampler(params, [5, 9, 2], ends=[], temperature=0.6)
    noise = 0.6 * np.random.default_rng(0).gumbel(size=(9, config.vocab_size))
    scores = logits(config, params, np.int32([drawn]))[0, 2:-1] + noise
    assert drawn == [5, 9, 2, *scores.argmax(-1)] != tokens
    assert sampler.step._cache_size() == 1


KILLED_AT_STEP_8 = """
import itertools, os, signal, lm.data, train_lm
def batches(*arguments, original=lm.data.shuffled_batches):
    yield from itertools.islice(original(*arguments), 7)
    os.kill(os.getpid(), signal.SIGKILL)
lm.data.shuffled_batches = batches
train_lm.main()
"""


@pytest.mark.full
def test_a_killed_run_resumes_and_ends_with_the_same_weights(arguments, tmp_path, capsys):
    arguments += ["--steps=10", "--pack", "--length=70", "--save-every=3"]
    environment = {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KILLED_AT_STEP_8, *arguments]
    assert subprocess.run(command, env=os.environ | environment).returncode == -signal.SIGKILL
    with pytest.raises(SystemExit, match="holds a run with another --seed"):
        train_lm.main([*arguments, "--seed=1"])
    resumed = train_lm.main(arguments)
    assert re.search("Resuming after step [36]", capsys.readouterr().out)
    whole = train_lm.main([*arguments, f"--output={tmp_path / 'whole'}"])
    assert resumed == whole[-len(resumed) :]
    files = (tmp_path / folder / "model.safetensors" for folder in ("out", "whole"))
    assert len({file.read_bytes() for file in files}) == 1


@pytest.mark.full
def test_it_learns_from_the_manual_with_no_files():
    losses = train_lm.main(
        ["--steps=20", "--batch-size=4", "--sample-length=3", "--dtype=bfloat16"]
    )
    assert losses[0] == pytest.approx(np.log(257), abs=0.1)
    assert losses[-1] < 4
