"""cuDNN's flash attention, through `jax.nn.dot_product_attention`, and when it can be used."""

import concurrent.futures
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .scores import Scoring, weighted_values


def cudnn_attention(query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
    return jax.nn.dot_product_attention(
        *(x.swapaxes(1, 2) for x in (query, key, value)),
        scale=scoring.scale,
        is_causal=_is_causal(scoring),
        local_window_size=None if scoring.left_window is None else (scoring.left_window, 0),
        implementation="cudnn",
    ).swapaxes(1, 2)


def require(query: Array, key: Array, value: Array, scoring: Scoring, device: Any) -> None:
    """Raises `ValueError` if cuDNN can't compute this."""
    if option := _refused_option(query, key, value, scoring):
        raise ValueError(f"cudnn=True takes no {option}")
    if failure := _failure(device, query.dtype, query.shape[3], scoring.left_window is not None):
        raise ValueError(
            "cudnn=True needs cuDNN, an NVIDIA GPU of sm_80 or later and a half type, but a trial "
            f"in {query.dtype} on {device!r} failed ({failure}); leave cudnn out to use XLA here"
        )


def is_usable(query: Array, key: Array, value: Array, scoring: Scoring, device: Any) -> bool:
    """Whether to use cuDNN unasked. If it should work on `device` and doesn't, this warns once."""
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    if not dot or int(major) < 8 or _refused_option(query, key, value, scoring):
        return False
    size = query.shape[3]
    return (
        query.dtype in (jnp.bfloat16, jnp.float16)
        and all(isinstance(n, int) and n > 0 for n in query.shape + key.shape)
        and size % 8 == 0
        and size <= (256 if int(major) >= 9 else 128)
        and query.shape[2] > 1  # cuDNN has no gradient for one query, whose scores are few.
        and key.shape[2] > 1
        and (scoring.softmax_dtype or np.dtype("float32")) != np.float64
        # JAX's binding drops explicit shardings from its result's type.
        and not jax.typeof(query).sharding.mesh.explicit_axes
        and _works(device, query.dtype, size, scoring.left_window is not None)
    )


def _is_causal(scoring: Scoring) -> bool:
    return scoring.is_causal or scoring.right_window == 0


def _refused_option(query: Array, key: Array, value: Array, scoring: Scoring) -> str | None:
    """JAX would hand cuDNN any mask as a bias as large as a head's scores, with a gradient."""
    is_windowed, is_causal = scoring.left_window is not None, _is_causal(scoring)
    refused = {
        "mask": scoring.mask is not None or scoring.bias is not None,
        "segment ids": scoring.segment_ids is not None or scoring.kv_segment_ids is not None,
        "key lengths": scoring.key_lengths is not None,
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
def _works(device: Any, dtype: Any, size: int, is_windowed: bool) -> bool:
    if failure := _failure(device, dtype, size, is_windowed):
        warnings.warn(f"Attention uses XLA, because cuDNN can't be used: {failure}", stacklevel=1)
    return not failure


@functools.cache
def _failure(device: Any, dtype: Any, size: int, is_windowed: bool) -> str | None:
    """Why a small problem of this kind goes wrong, if it does.

    A missing or old cuDNN shows only when the program is compiled, too late to choose another form.
    """
    # A new thread is outside the caller's trace and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(_try, device, dtype, size, is_windowed).exception()
    if error is None:
        return None
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")


def _try(device: Any, dtype: Any, size: int, is_windowed: bool) -> None:
    scoring = Scoring(is_causal=True, left_window=16 if is_windowed else None)
    rng = np.random.default_rng(0)
    operands = [rng.normal(size=(1, heads, 64, size)).astype(dtype) for heads in (2, 1, 1)]

    @jax.jit
    def both(*operands: Array) -> list[list[Array]]:
        forms = (
            lambda q, k, v: cudnn_attention(q, k, v, scoring),
            lambda q, k, v: weighted_values(scoring.stages(q, k)[-1], v),
        )
        results = (jax.vjp(form, *operands) for form in forms)
        return [[y, *pull_back(operands[0])] for y, pull_back in results]

    with jax.default_device(device):
        both.trace(*operands)  # Most failures show here, before the device is touched.
        results = jax.tree.map(lambda x: np.asarray(x, np.float32), both(*operands))
    for got, expected in zip(*results, strict=True):
        if not np.linalg.norm(got - expected) <= 0.05 * np.linalg.norm(expected):
            raise ValueError("its results differ from XLA's")
