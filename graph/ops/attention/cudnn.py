"""When attention can run in cuDNN."""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .cudnn_call import Problem, cudnn_attention
from .scores import Scoring, dense_attention


class Probe(NamedTuple):
    """What decides whether cuDNN can run a problem."""

    device: jax.Device
    dtype: np.dtype
    size: int
    has_window: bool
    has_lengths: bool


def attend(
    query: Array,
    key: Array,
    value: Array,
    scoring: Scoring,
    device: jax.Device,
    xla_form: Callable[[Array, Array, Array, Scoring], Array],
    is_required: bool,
) -> Array:
    """cuDNN where it can run. Elsewhere `xla_form`, or a `ValueError` if cuDNN `is_required`."""
    plain = _drop_unbounded_windows(scoring, query.shape[2], key.shape[2])
    has_window, has_lengths = plain.left_window is not None, plain.key_lengths is not None
    refused = _unsupported_option(query, key, value, plain)
    probe = Probe(device, query.dtype, query.shape[3], has_window, has_lengths)
    if not is_required:
        if refused or not _is_supported(query, key, plain, device) or not _works(probe):
            return xla_form(query, key, value, scoring)
    elif refused:
        raise ValueError(f"cudnn=True takes no {refused}")
    elif failure := _failure(probe):
        raise ValueError(
            "cudnn=True needs cuDNN, an NVIDIA GPU of sm_80 or later and a half type, but a trial "
            f"in {query.dtype} on {device!r} failed ({failure}); leave cudnn out to use XLA here"
        )
    settings = plain.scale, _is_causal(plain), plain.left_window, has_lengths, is_required
    return cudnn_attention(Problem(xla_form, *settings), query, key, value, plain.key_lengths)


def _drop_unbounded_windows(scoring: Scoring, queries: int, keys: int) -> Scoring:
    """Files spell "no limit" as the largest int64, which cuDNN can't take."""
    if not isinstance(queries, int) or not isinstance(keys, int):
        return scoring
    is_fixed = isinstance(scoring.offset, int)
    left, right = scoring.left_window, scoring.right_window
    if left is not None and left >= queries - 1 + (scoring.offset if is_fixed else keys):
        left = None
    if right is not None and right >= keys - 1 + (0 if is_fixed else queries):
        right = None
    return dataclasses.replace(scoring, left_window=left, right_window=right)


def _is_supported(query: Array, key: Array, scoring: Scoring, device: jax.Device) -> bool:
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    size, mesh = query.shape[3], jax.sharding.get_abstract_mesh()
    return (
        bool(dot)
        and int(major) >= 8
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and all(isinstance(n, int) and n > 0 for n in query.shape + key.shape)
        and size % 8 == 0
        and size <= (256 if int(major) >= 9 else 128)
        and query.shape[2] > 1  # cuDNN has no gradient for one query, whose scores are few.
        and key.shape[2] > 1
        and (scoring.softmax_dtype or np.dtype("float32")) != np.float64
        # Inside a `shard_map` over some axes, the binding itself would have to split the others.
        and len(mesh.manual_axes) in (0, len(mesh.axis_names))
    )


def _is_causal(scoring: Scoring) -> bool:
    return scoring.is_causal or scoring.right_window == 0


def _unsupported_option(query: Array, key: Array, value: Array, scoring: Scoring) -> str | None:
    """JAX would hand cuDNN any mask as a bias as large as a head's scores, with a gradient."""
    is_windowed, is_causal = scoring.left_window is not None, _is_causal(scoring)
    refused = {
        "mask": scoring.mask is not None or scoring.bias is not None,
        "segment ids": scoring.segment_ids is not None or scoring.kv_segment_ids is not None,
        "window with key lengths": is_windowed and scoring.key_lengths is not None,
        "scale that isn't positive": scoring.scale is not None and scoring.scale <= 0,
        "softcap": bool(scoring.softcap),
        "window without a causal mask": not is_causal
        and (is_windowed or scoring.right_window is not None),
        "causal mask after a past": is_causal
        and not (isinstance(scoring.offset, int) and scoring.offset == 0),
        "window on keys that are not as many as the queries": is_windowed
        and query.shape[2] != key.shape[2],
        "values of another size than the keys": value.shape[3] != key.shape[3],
        "mixture of dtypes": not query.dtype == key.dtype == value.dtype,
    }
    return next((option for option, is_given in refused.items() if is_given), None)


@functools.cache
def _works(probe: Probe) -> bool:
    if failure := _failure(probe):
        warnings.warn(f"Attention uses XLA, because cuDNN can't be used: {failure}", stacklevel=1)
    return not failure


@functools.cache
def _failure(probe: Probe) -> str | None:
    """Why a small problem like `probe` fails, if it does.

    A missing or old cuDNN shows only when the program is compiled, too late to choose another form.
    """
    # A new thread is outside the caller's trace and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(_try, probe).exception()
    if error is None:
        return None
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")


def _try(probe: Probe) -> None:
    device, dtype, size, has_window, has_lengths = probe
    window = 16 if has_window else None
    problem = Problem(dense_attention, None, True, window, has_lengths, is_required=True)
    rng, lengths = np.random.default_rng(0), np.array([40], np.int32)
    operands = [rng.normal(size=(1, heads, 64, size)).astype(dtype) for heads in (2, 1, 1)]

    @jax.jit
    def both(lengths: Array, *operands: Array) -> list[list[Array]]:
        def by_cudnn(query: Array, *others: Array) -> Array:
            is_seen = jnp.arange(64)[None, None, :, None] < (lengths[0] if has_lengths else 64)
            key, value = (jnp.where(is_seen, x, 0) for x in others)
            return cudnn_attention(problem, query, key, value, lengths)

        forms = by_cudnn, functools.partial(problem.by_xla, lengths)
        results = (jax.vjp(form, *operands) for form in forms)
        return [[y, *pull_back(operands[0])] for y, pull_back in results]

    with jax.default_device(device):
        results = jax.tree.map(lambda x: np.asarray(x, np.float32), both(lengths, *operands))
    for got, expected in zip(*results, strict=True):
        if not np.linalg.norm(got - expected) <= 0.05 * np.linalg.norm(expected):
            raise ValueError("its results differ from XLA's")
