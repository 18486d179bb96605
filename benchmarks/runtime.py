"""Times an ONNX model's inference against onnxruntime, on the CPU."""

import time

import jax
import numpy as np
import onnxruntime

from graph import load_onnx, skip_padding

from .timing import compare


def against_onnxruntime(
    source: str | bytes, feeds: dict[str, np.ndarray], rounds: int = 9, mask: str | None = None
) -> None:
    """With `mask`, an input's name, the graph skips the padding."""
    options = onnxruntime.SessionOptions()
    # Its idle threads would go on spinning through the other candidate's turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    with jax.default_device(jax.devices("cpu")[0]):
        start = time.perf_counter()
        g = load_onnx(source)
        model = (skip_padding(g, mask) if mask else g).compile()
        params, state = jax.block_until_ready(model.init())
        loaded = time.perf_counter()
        last_output = np.asarray(jax.tree.leaves(model.apply(params, state, feeds)[0])[-1])
        compiled = time.perf_counter()
        functions = {"onnxruntime": lambda: session.run(None, feeds)}
        functions["graph"] = lambda: model.apply(params, state, feeds)
        theirs, ours = compare(functions, rounds=rounds).values()

    expected = session.run(None, feeds)[-1]
    kept = feeds[mask] != 0 if mask else ...
    difference = np.abs(last_output - expected)[kept].max() / np.abs(expected).max()
    print(f"  inference {1e3 * ours:.1f} ms, {ours / theirs:.2f} of onnxruntime's time")
    print(f"  load, compile and init {loaded - start:.2f} s; first call {compiled - loaded:.2f} s")
    print(f"  largest difference {difference:.1e} of the largest output")
