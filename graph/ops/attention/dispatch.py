"""Softmax attention on arrays, and the choice among its dense, blockwise and cuDNN forms."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator

import jax
from jax import Array

from pallas_ops import Implementation, get_default_implementation

from . import cudnn as flash
from .blockwise import blockwise_attention
from .heads import check_heads
from .scores import Scoring, dense_attention

# Up to this many scores for each head, they are no larger than a layer's other activations.
FEW_SCORES = 256 * 256
# Scores in a tile, over all samples and heads. A CPU wants them in its cache. On a GPU each tile
# costs several launches and a wait for the host, which a large one hides.
CPU_TILE, ACCELERATOR_TILE = 2**20, 2**25
SMALLEST_BLOCK, LARGEST_BLOCK = 128, 1024

Form = Callable[[Array, Array, Array, Scoring], Array]
#: What runs in the place of every form, while a pass looks at attention's operands.
stand_in: contextvars.ContextVar[Form | None] = contextvars.ContextVar("stand_in", default=None)


@contextlib.contextmanager
def replaced_by(form: Form) -> Iterator[None]:
    token = stand_in.set(form)
    try:
        yield
    finally:
        stand_in.reset(token)


def attention(
    query: Array,
    key: Array,
    value: Array,
    scoring: Scoring,
    cudnn: bool | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`softmax(scores) @ value`, `[batch, heads, queries, value size]` in the queries' dtype.

    Args:
        query: `[batch, heads, queries, size]`.
        key: `[batch, key heads, keys, size]`. Each head serves a run of the query heads.
        value: `[batch, key heads, keys, value size]`.
        scoring: The scale, cap, bias and masks. A query that sees no key gives zeros, and a key
            that no query sees may hold NaN.
        cudnn: Whether to use cuDNN. `None` does if the default device and the options allow it.
        implementation: The model's. "xla" and "interpret" keep cuDNN out unless it is asked for,
            and "reference" is the plain formula, which holds all the scores.
    """
    check_heads(query, key, value)
    if replacement := stand_in.get():
        return replacement(query, key, value, scoring)
    key, value = scoring.zero_masked_keys(query, key, value)
    implementation = implementation or get_default_implementation()
    if cudnn or (cudnn is None and implementation in (None, "mosaic_gpu")):
        return flash.attend(query, key, value, scoring, _default_device(), _in_xla, bool(cudnn))
    form = dense_attention if implementation == "reference" else _in_xla
    return form(query, key, value, scoring)


def _in_xla(query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
    if blocks := _block_sizes(query, key, _default_device()):
        return blockwise_attention(query, key, value, scoring, *blocks)
    return dense_attention(query, key, value, scoring)


def _default_device() -> jax.Device:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    is_platform = device is None or isinstance(device, str)
    return jax.local_devices(backend=device)[0] if is_platform else device


def _block_sizes(query: Array, key: Array, device: jax.Device) -> tuple[int, int] | None:
    """The most queries and keys in a tile, or `None` if the scores are to be whole."""
    queries, keys = query.shape[2], key.shape[2]
    if not isinstance(queries, int) or not isinstance(keys, int):  # Symbolic, under `jax.export`.
        return None
    if queries * keys <= FEW_SCORES or 0 in query.shape:
        return None
    if any(jax.typeof(x).sharding.spec[2] for x in (query, key)):  # A loop can't cross devices.
        return None
    heads = math.prod(n for n in query.shape[:2] if isinstance(n, int))
    area = (CPU_TILE if device.platform == "cpu" else ACCELERATOR_TILE) // heads
    side = min(max(2 ** ((area.bit_length() - 1) // 2), SMALLEST_BLOCK), LARGEST_BLOCK)
    # Few queries get as many more keys, and the reverse.
    return max(side, side * side // keys), max(side, side * side // queries)
