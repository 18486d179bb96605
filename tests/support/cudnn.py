"""JAX's real binding of cuDNN's attention on a CPU, with only its innermost call replaced."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as binding
from jax._src.interpreters import mlir

from graph.ops.attention import cudnn, dispatch, primitives


@dataclasses.dataclass(frozen=True)
class Gpu:
    compute_capability: str = "9.0"
    platform: str = "gpu"


class Call(NamedTuple):
    name: str
    mask_type: str
    window: int | None
    shape: tuple[int, ...]  # Of one device's queries.


def _scores(query, key, lengths, scale, mask_type, window):
    """`[batch, heads, queries, keys]`, from cuDNN's `[batch, length, heads, size]`."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * scale
    keys, queries = jnp.arange(key.shape[1]), jnp.arange(query.shape[1])[:, None]
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(keys <= queries, scores, -jnp.inf)
    if "PADDING" in mask_type.name:
        scores = jnp.where(keys < lengths[:, None, None, None], scores, -jnp.inf)
    return jnp.where(keys > queries - window, scores, -jnp.inf) if window else scores


def _library(window_error, query, key, value, bias, _, lengths, *rest, **options):
    """FlashAttention's formulas. The backward pass trusts the results that were saved for it."""
    dtype, groups, window = query.dtype, key.shape[2], options["sliding_window_length"]
    assert bias.size == 0 and (window or 0) < 2**31
    q, k, v = (
        x.astype("float32").repeat(query.shape[2] // x.shape[2], 2) for x in (query, key, value)
    )
    scale = options["scale"]
    scores = _scores(q, k, lengths, scale, options["mask_type"], window and window - window_error)
    if "is_training" in options:
        y = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).astype(dtype)
        return [y, jax.nn.logsumexp(scores, -1)][: 1 + options["is_training"]]
    logsumexp, y, dy = (x.astype("float32") for x in rest[-3:])
    p = jnp.exp(scores - logsumexp[..., None])
    mean = jnp.einsum("bqhd,bqhd->bhq", y, dy)[..., None]
    d_scores = scale * p * (jnp.einsum("bqhd,bkhd->bhqk", dy, v) - mean)
    shared = (jnp.einsum("bhqk,bqhd->bkhd", *pair) for pair in ((d_scores, q), (p, dy)))
    dk, dv = (x.reshape(*x.shape[:2], groups, -1, x.shape[3]).sum(3) for x in shared)
    return [x.astype(dtype) for x in (jnp.einsum("bhqk,bkhd->bqhd", d_scores, k), dk, dv)]


_simulation = jax.make_user_context(None)  # Keeps each one's programs apart in JAX's caches.


@contextlib.contextmanager
def simulated_cudnn(on_cpu=True, window_error=0, trial=False):
    """The default device seems an H100, and with `on_cpu` the CPU has cuDNN too.

    Yields a list that gets each call of the library that is lowered. A real GPU runs the real one.
    """
    calls, rules, stack = [], mlir._platform_specific_lowerings, contextlib.ExitStack()
    is_real = jax.default_backend() == "gpu"
    platform = "cuda" if is_real else "cpu"

    def recording(name, rule):
        def lower(context, *operands, **options):
            settings = options["mask_type"].name, options["sliding_window_length"]
            calls.append(Call(name, *settings, context.avals_in[0].shape))
            return rule(context, *operands, **options)

        return lower

    with stack, mock.patch.dict(rules[platform]), _simulation(object()):
        if not is_real:
            stack.enter_context(mock.patch.object(binding, "check_cudnn_version", lambda: 91000))
            stack.enter_context(mock.patch.object(binding, "check_compute_capability", bool))
            stack.enter_context(mock.patch.object(dispatch, "_default_device", Gpu))
        if not trial:
            stack.enter_context(mock.patch.object(cudnn, "_try", lambda *trial: None))
        else:  # Its thread is outside the context above.
            stack.callback(jax.clear_caches)
        if on_cpu:
            rules[platform][primitives._library_call] = rules["cuda"][primitives._library_call]
            for name in "fwd", "bwd":
                primitive = getattr(binding, f"_dot_product_attention_{name}_p")
                simulated = mlir.lower_fun(functools.partial(_library, window_error))
                rule = rules["cuda"][primitive].rule if is_real else simulated
                mlir.register_lowering(primitive, recording(name, rule), platform=platform)
        yield calls
