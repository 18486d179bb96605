"""The language-model example, on a tiny configuration."""

import codecs
import json
import os
import re
import socket
import subprocess
import sys

import jax
import llama
import lm_data
import numpy as np
import pytest
import train_lm
from jax.sharding import AxisType, NamedSharding

from tests import support
from tests.graph.helpers import random_weights

TINY = llama.Config(
    hidden_size=8,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=4,
)
PAIRS = [("Hi", " there"), ("é\u2028?", ""), ("", "ok"), ("2+2=", "4")]
LINES = [json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) for p, a in PAIRS]


@pytest.fixture
def arguments(tmp_path):
    """A command line that fine-tunes a tiny checkpoint on `PAIRS`."""
    (tmp_path / "pairs.jsonl").write_text("\n".join(LINES), "utf-8")
    params, _ = random_weights(llama.loss_graph(TINY).compile())
    llama.save(tmp_path, TINY, lm_data.byte_tokenizer(), params)
    paths = {"model": tmp_path, "data": tmp_path / "pairs.jsonl", "output": tmp_path / "out"}
    options = paths | {"steps": 3, "learning-rate": 0.03, "batch-size": 4, "sample-length": 0}
    return [f"--{name}={value}" for name, value in options.items()]


def single_device_loss(folder):
    config, tokenizer, checkpoint = llama.load(str(folder))
    pairs = [lm_data.Pair(0, *pair) for pair in PAIRS]
    data = lm_data.encode_pairs(pairs, tokenizer, config.eos_token_id, 99)
    model = llama.loss_graph(config).compile("reference")
    count = np.float32((data.labels != lm_data.IGNORE).sum())
    return float(model.apply(*model.load(checkpoint), *data, count)[0])


def test_fine_tuning_on_four_devices_saves_better_weights(arguments, tmp_path, capsys):
    losses = train_lm.main([*arguments, "--sample-length=2"])
    assert losses[0] == pytest.approx(single_device_loss(tmp_path), rel=1e-5)
    assert single_device_loss(tmp_path / "out") < losses[-1] < losses[0]
    assert re.search(r"on 4 × .*step    3  loss .*\nHi", capsys.readouterr().out, re.DOTALL)


def losses_on_one_device(implementation):
    model = llama.loss_graph(TINY).compile(implementation)
    params, _ = random_weights(model)
    optimiser = train_lm.make_optimiser(0.03, 3)
    step = train_lm.make_step(model, optimiser, jax.sharding.Mesh(jax.devices()[:1], ("data",)))
    batch = lm_data.Batch(np.int32([[5, 9, 2, 7]]), np.int32([[-100, 2, 7, 256]]))
    state, losses = jax.jit(optimiser.init)(params), []
    for _ in range(3):
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
    return losses


@pytest.mark.exhaustive
def test_interpreted_kernels_take_the_same_steps_as_xla():
    with support.interpreting():
        interpreted = losses_on_one_device("interpret")
    assert interpreted == pytest.approx(losses_on_one_device("xla"), rel=1e-4)
    assert interpreted[-1] < interpreted[0]


def test_the_whole_step_compiles_for_h100s_with_our_kernels():
    mesh = support.gpu_mesh(data=2, axis_type=AxisType.Auto)

    def placed(tree, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    config = llama.Config(num_hidden_layers=1)
    model, optimiser = llama.loss_graph(config).compile(), train_lm.make_optimiser(1e-3, 10)
    params, _ = jax.eval_shape(model.init, jax.random.key(0))
    weights = placed((params, jax.eval_shape(optimiser.init, params)), train_lm.REPLICATED)
    batch = placed(lm_data.Batch(*np.zeros((2, 16, 96), np.int32)), train_lm.BY_ROWS)
    program = support.compile_for_gpu(train_lm.make_step(model, optimiser, mesh), *weights, batch)
    names = {kernel.name for kernel in program.kernels}
    assert names >= {"silu_gate", "silu_gate_backward", "cross_entropy_and_grad"}
    assert "all-gather" not in program.hlo


@pytest.mark.exhaustive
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


def test_only_answers_have_labels():
    tokenizer, skip = lm_data.byte_tokenizer(), lm_data.IGNORE
    a, b, c = tokenizer.encode("abc").ids
    pairs = [lm_data.Pair(1, "ab", "c"), lm_data.Pair(3, "", "a")]
    data = lm_data.encode_pairs(pairs, tokenizer, 256, 3)
    assert data.tokens.tolist() == [[a, b, c], [256, a, 256]]
    assert data.labels.tolist() == [[skip, c, 256], [a, 256, skip]]
    with pytest.raises(ValueError, match="line 1: 3 tokens, but --length is 2"):
        lm_data.encode_pairs(pairs, tokenizer, 256, 2)


@pytest.mark.parametrize(
    ("encoding", "separator"), [("utf-8-sig", "\r\n"), ("utf-8", "\n \n\n"), ("utf-16", "\r")]
)
def test_files_as_editors_save_them(tmp_path, encoding, separator):
    path = tmp_path / "pairs.jsonl"
    path.write_bytes((separator.join(LINES) + separator).encode(encoding))
    assert [pair[1:] for pair in lm_data.read_pairs(path)] == PAIRS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "answer": "b"', "not JSON"),
        (b'["a", "b"]', "expected an object"),
        (b'{"prompt": "a", "reply": "b"}', '"answer" is missing'),
        (b'{"prompt": "a", "answer": 4}', '"answer" must be a string, got 4'),
        (b'{"prompt": "\xe9", "answer": "b"}', "not valid UTF-8"),
        (b'{"prompt": "\\ud800", "answer": "b"}', ".*surrogates"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line, message):
    path = tmp_path / "pairs.jsonl"
    path.write_bytes(codecs.BOM_UTF8 + LINES[0].encode() + b"\r\n\r\n" + line)
    with pytest.raises(SystemExit, match=f"error: .*pairs.jsonl, line 3: {message}"):
        train_lm.main([f"--data={path}"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "gpt2"}', "model_type is 'gpt2'"),
        ("config.json", '{"model_type": "llama"}', "'num_attention_heads' is missing"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", ".*header"),
        ("tokenizer.json", "{", "EOF"),
    ],
)
def test_a_bad_model_file_is_named(arguments, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(SystemExit, match=f"error: .*{name}: {message}"):
        train_lm.main(arguments)


def test_a_tokenizer_file_neither_pads_nor_cuts_the_data(arguments, tmp_path):
    tokenizer = lm_data.byte_tokenizer()
    tokenizer.enable_padding(length=3)
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    _, loaded, _ = llama.load(str(tmp_path))
    assert [len(loaded.encode(text).ids) for text in ("a", "abcde")] == [1, 5]


@pytest.mark.exhaustive
def test_it_learns_from_the_manual_with_no_files():
    losses = train_lm.main(
        ["--steps=20", "--batch-size=4", "--sample-length=3", "--dtype=bfloat16"]
    )
    assert losses[0] == pytest.approx(np.log(257), abs=0.1)
    assert losses[-1] < 4
