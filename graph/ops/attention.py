"""Attention over sequences, and rotary position embeddings."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from ..ir import Graph
from ..op import Array, Context, DType, OnnxOp, Value, canonical, to_device
from .common import CountsOutputs, first, widened

__all__ = ["FlexAttention", "LinearAttention", "MultiHeadAttention", "RotaryEmbedding"]


def _split_heads(x: Array, heads: int | None, name: str) -> Array:
    """`[batch, length, heads * size]` as `[batch, heads, length, size]`."""
    if x.ndim != 3 or heads is None or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"{name}={heads} can't split shape {x.shape} into heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _join_heads(x: Array) -> Array:
    return lax.collapse(x.swapaxes(1, 2), 2)


def _check_heads(query: Array, key: Array, value: Array) -> None:
    if (
        not query.ndim == key.ndim == value.ndim == 4
        or key.shape[:3] != value.shape[:3]
        or query.shape[::3] != key.shape[::3]
        or query.shape[1] % key.shape[1]
    ):
        raise ValueError(
            f"query {query.shape}, key {key.shape} and value {value.shape} must be "
            "[batch, heads, length, size], with a whole number of query heads to each key head"
        )


def _grouped_product(rows: Array, shared: Array, equation: str, dtype: Any) -> Array:
    """Multiplies each head of `rows` by the head of `shared` that its group uses.

    A group's heads become more rows of one product, so `shared` is never repeated.
    """
    batch, heads, length, size = rows.shape
    groups = shared.shape[1]
    rows = rows.reshape(batch, groups, heads // groups * length, size)
    product = jnp.einsum(equation, rows, shared, preferred_element_type=dtype)
    return product.reshape(batch, heads, length, product.shape[-1])


def _scores(query: Array, key: Array, scale: float | None) -> Array:
    """Scaled dot products, in at least float32."""
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    products = _grouped_product(query, key, "bgld,bgsd->bgls", dtype)
    return products * (query.shape[-1] ** -0.5 if scale is None else scale)


def _mix(probabilities: Array, value: Array) -> Array:
    probabilities = probabilities.astype(value.dtype)
    return _grouped_product(probabilities, value, "bgls,bgsd->bgld", value.dtype)


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    """A softmax that gives zeros, not NaN, for a row in which every key is masked."""
    peak = scores.max(-1, keepdims=True, initial=-jnp.inf)
    masked = jnp.isneginf(peak)
    weights = jnp.exp(scores - jnp.where(masked, 0, peak))
    return weights / jnp.where(masked, 1, weights.sum(-1, keepdims=True))


@_softmax.defjvp
def _softmax_jvp(scores: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Written out so that the backward pass keeps only the probabilities.
    p, (tangent,) = _softmax(*scores), tangents
    return p, p * (tangent - (p * tangent).sum(-1, keepdims=True))


class MultiHeadAttention(CountsOutputs):
    """Scaled dot-product attention: ONNX's `Attention`.

    `query`, `key` and `value` are `[batch, heads, length, size]`, or, with `q_num_heads` and
    `kv_num_heads` set, `[batch, length, heads * size]`. Several query heads may share a key head.
    `attn_mask` is true where a key takes part, or is added to the scores. Causal and window masks
    place the queries after `past_key`, or at the end of each sample's `nonpad_kv_seqlen` keys. A
    query with no key gives zeros.

    The results are the output, the keys and values with their past, and the scores at the stage
    that `qk_matmul_output_mode` names: 0 scaled, 1 capped, 2 masked, 3 after the softmax.
    `num_outputs` is by default 3 if there is a past, and otherwise 1.

    `cudnn=True` uses cuDNN's flash attention, which holds no scores in memory. It needs an NVIDIA
    GPU and a half type, and takes no option but `is_causal` and `scale`.
    """

    q_num_heads: int | None = None
    kv_num_heads: int | None = None
    is_causal: bool = False
    scale: float | None = None
    softcap: float = 0.0
    left_window_size: int = -1
    right_window_size: int = -1
    softmax_precision: DType | None = None
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0
    num_outputs: int | None = None
    cudnn: bool = False

    onnx_name = "Attention"

    def validate(self) -> None:
        if min(self.left_window_size, self.right_window_size) < -1:
            raise ValueError("a window size must be -1, for no limit, or 0 or more.")

    def apply(
        self,
        query: Array,
        key: Array,
        value: Array,
        attn_mask: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        nonpad_kv_seqlen: Array | None = None,
    ) -> Value:
        packed = query.ndim == 3
        if packed:
            query = _split_heads(query, self.q_num_heads, "q_num_heads")
            key_heads = self.kv_num_heads or self.q_num_heads
            key, value = (_split_heads(x, key_heads, "kv_num_heads") for x in (key, value))
        _check_heads(query, key, value)

        offset: Any = 0
        if past_key is not None and past_value is not None and nonpad_kv_seqlen is None:
            offset = past_key.shape[2]
            key = jnp.concatenate([past_key, key], axis=2)
            value = jnp.concatenate([past_value, value], axis=2)
        elif past_key is not None or past_value is not None:
            raise ValueError("past_key and past_value go together, and without nonpad_kv_seqlen")
        count = self.num_outputs or (1 if past_key is None else 3)

        stages: list[Any] = []
        if self.cudnn:
            others = attn_mask, past_key, nonpad_kv_seqlen
            y = self._flash(query, key, value, count, *others)
        else:
            stages = self._stages(query, key, attn_mask, offset, nonpad_kv_seqlen)
            y = _mix(stages[-1], value).astype(query.dtype)
        scores = stages[self.qk_matmul_output_mode].astype(query.dtype) if count > 3 else None
        return first((_join_heads(y) if packed else y, key, value, scores), count)

    def _flash(self, query: Array, key: Array, value: Array, count: int, *others: Value) -> Array:
        windowed = max(self.left_window_size, self.right_window_size) >= 0
        if self.softcap or windowed or count > 3 or any(x is not None for x in others):
            raise ValueError("cudnn=True takes no mask, past, window or softcap, and has no scores")
        return jax.nn.dot_product_attention(
            *(x.swapaxes(1, 2) for x in (query, key, value)),
            scale=self.scale,
            is_causal=self.is_causal,
            implementation="cudnn",
        ).swapaxes(1, 2)

    def _stages(
        self, query: Array, key: Array, mask: Array | None, offset: Any, lengths: Array | None
    ) -> list[Any]:
        """The scores when scaled, capped, masked and normalised."""
        scaled = _scores(query, key, self.scale)
        masked = capped = self.softcap * jnp.tanh(scaled / self.softcap) if self.softcap else scaled
        conditions = self._visible(query.shape[2], key.shape[2], offset, lengths)
        if mask is not None:
            mask = _padded(mask, scaled.shape)
            if mask.dtype == bool:
                conditions.append(mask)
            else:
                masked += mask.astype(masked.dtype)
        for condition in conditions:
            masked = jnp.where(condition, masked, -jnp.inf)
        dtype = canonical(self.softmax_precision or masked.dtype)
        return [scaled, capped, masked, _softmax(masked.astype(dtype))]

    def _visible(self, queries: int, keys: int, offset: Any, lengths: Array | None) -> list[Array]:
        """Conditions on the positions of a query and a key that it may attend to."""
        conditions = []
        if lengths is not None:
            lengths = lengths[:, None, None, None]
            conditions.append(jnp.arange(keys) < lengths)
            offset = lengths - queries
        ahead = jnp.arange(keys) - (jnp.arange(queries)[:, None] + offset)
        if self.is_causal or self.right_window_size >= 0:
            conditions.append(ahead <= (0 if self.is_causal else self.right_window_size))
        if self.left_window_size >= 0:
            conditions.append(-ahead <= self.left_window_size)
        return conditions


def _padded(mask: Array, shape: tuple[int, ...]) -> Array:
    """`mask` broadcast to the scores. The keys that it stops short of are masked."""
    if mask.ndim and mask.shape[-1] != shape[-1] and mask.shape[-1] < shape[-1]:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, shape[-1] - mask.shape[-1])]
        mask = mask if mask.dtype == bool else widened(mask)
        mask = jnp.pad(mask, widths, constant_values=False if mask.dtype == bool else -jnp.inf)
    return jnp.broadcast_to(mask, shape)


class FlexAttention(OnnxOp):
    """Attention on `[batch, heads, length, size]`, with subgraphs that change it.

    `score_mod` maps the scores before the softmax, and `prob_mod` the probabilities after it.
    """

    scale: float | None = None
    score_mod: Graph | None = None
    prob_mod: Graph | None = None
    softmax_precision: DType | None = None

    onnx_domain = "ai.onnx.preview"

    def apply(self, query: Array, key: Array, value: Array, *, context: Context) -> Array:
        def modified(subgraph: Graph | None, x: Array) -> Array:
            results = [x] if subgraph is None else context.run(subgraph, x)
            if [jnp.shape(result) for result in results] != [x.shape]:
                raise ValueError(f"score_mod and prob_mod must return one tensor of {x.shape}")
            return to_device(results[0])

        _check_heads(query, key, value)
        scores = _scores(query, key, self.scale)
        scores = scores.astype(canonical(self.softmax_precision or scores.dtype))
        probabilities = modified(self.prob_mod, _softmax(modified(self.score_mod, scores)))
        return _mix(probabilities, value.astype(scores.dtype)).astype(query.dtype)


class LinearAttention(CountsOutputs):
    """Recurrent attention on `[batch, length, heads * size]`, with a matrix of state for each head.

    For each token a gated rule multiplies the state `S` by `exp(decay)`, and a delta rule replaces
    `v` by `beta * (v - k @ S)`. Then `S += outer(k, v)`, and the output is `scale * q @ S`.
    `scale=0` means `size ** -0.5`. The results are the output, the last state and, with
    `num_outputs=3`, the state after every token.
    """

    q_num_heads: int
    kv_num_heads: int
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta"
    scale: float = 0.0
    v_num_heads: int = 0
    chunk_size: int = 64
    num_outputs: int = 2

    def validate(self) -> None:
        heads = self.q_num_heads, self.kv_num_heads, self.v_num_heads
        if min(heads[:2]) < 1 or heads[2] < 0 or heads[0] % heads[1] or heads[2] % heads[1]:
            raise ValueError(f"the head counts {heads} must be multiples of kv_num_heads.")
        if self.v_num_heads and self.q_num_heads != self.kv_num_heads:
            raise ValueError("v_num_heads needs q_num_heads to equal kv_num_heads.")
        if self.chunk_size < 1:
            raise ValueError(f"chunk_size must be positive, got {self.chunk_size}.")

    def apply(
        self,
        query: Array,
        key: Array,
        value: Array,
        past_state: Array | None = None,
        decay: Array | None = None,
        beta: Array | None = None,
    ) -> Value:
        for name, given, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
            if (given is not None) != (word in self.update_rule):
                verb = "needs" if given is None else "takes no"
                raise ValueError(f"update_rule={self.update_rule!r} {verb} {name}")
        heads = self.v_num_heads or self.kv_num_heads
        q = _split_heads(query, self.q_num_heads, "q_num_heads")
        k = _split_heads(key, self.kv_num_heads, "kv_num_heads")
        v = _split_heads(value, heads, "the number of value heads")
        q, k = (jnp.repeat(x, heads // self.kv_num_heads, axis=1) for x in (q, k))
        _check_heads(q, k, v)
        decay = None if decay is None else _split_heads(decay, heads, "the number of value heads")
        beta = None if beta is None else beta.mT[..., None]

        shape = (*k.shape[:2], k.shape[3], v.shape[3])
        past_state = jnp.zeros(shape, query.dtype) if past_state is None else past_state
        if past_state.shape != shape:
            raise ValueError(f"past_state has shape {past_state.shape}, not {shape}")

        def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Any]:
            q, k, v, decay, beta = token
            if decay is not None:
                state *= jnp.exp(decay)[..., None]
            if beta is not None:
                v = beta * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
            state += k[..., None] * v[..., None, :]
            y = _grouped_product(q[:, :, None], state, "bglk,bgkv->bglv", state.dtype)
            return state, (y[:, :, 0], state if self.num_outputs > 2 else None)

        tokens = jax.tree.map(lambda x: jnp.moveaxis(widened(x), 2, 0), (q, k, v, decay, beta))
        state, (ys, states) = _scan(step, widened(past_state), tokens, self.chunk_size)
        y = _join_heads(jnp.moveaxis(ys, 0, 2)) * (self.scale or q.shape[3] ** -0.5)
        states = None if states is None else states.swapaxes(0, 1).astype(past_state.dtype)
        results = y.astype(query.dtype), state.astype(past_state.dtype), states
        return first(results, self.num_outputs)


def _scan(step: Any, state: Array, tokens: tuple[Any, ...], chunk: int) -> tuple[Array, Any]:
    """`lax.scan`, whose backward pass keeps one state a chunk of tokens and not one a token."""
    length = tokens[0].shape[0]
    if not isinstance(length, int) or length < 2 * chunk:
        return lax.scan(step, state, tokens)
    whole = length - length % chunk
    chunks = jax.tree.map(lambda x: x[:whole].reshape(whole // chunk, chunk, *x.shape[1:]), tokens)
    state, head = lax.scan(jax.checkpoint(lambda *xs: lax.scan(step, *xs)), state, chunks)
    state, tail = lax.scan(step, state, jax.tree.map(lambda x: x[whole:], tokens))
    return state, jax.tree.map(lambda a, b: jnp.concatenate([lax.collapse(a, 0, 2), b]), head, tail)


class RotaryEmbedding(OnnxOp):
    """Rotates pairs of each head's features by an angle that depends on the position.

    `x` is `[batch, heads, length, size]`, or `[batch, length, heads * size]` with `num_heads` set.
    The caches hold a cosine and a sine for each pair: `[positions, pairs]`, read at `position_ids`,
    or else `[batch, length, pairs]` or `[length, pairs]`. The first `rotary_embedding_dim` features
    rotate, by default all. A pair is two neighbours if `interleaved`, else one from each half.
    """

    interleaved: bool = False
    num_heads: int | None = None
    rotary_embedding_dim: int = 0

    def apply(
        self, x: Array, cos_cache: Array, sin_cache: Array, position_ids: Array | None = None
    ) -> Array:
        heads = x if x.ndim == 4 else _split_heads(x, self.num_heads, "num_heads")
        width = self.rotary_embedding_dim or heads.shape[3]
        if width > heads.shape[3] or {width} != {2 * c.shape[-1] for c in (cos_cache, sin_cache)}:
            raise ValueError(
                f"rotating {width} of {heads.shape[3]} features needs caches half as wide"
            )
        cos, sin = (
            (cache if position_ids is None else cache.take(position_ids, 0))[..., None, :, :]
            for cache in (cos_cache, sin_cache)
        )
        rotated = widened(heads[..., :width])
        if self.interleaved:
            a, b = rotated[..., ::2], rotated[..., 1::2]
        else:
            a, b = jnp.split(rotated, 2, axis=-1)
        pairs = [a * cos - b * sin, a * sin + b * cos]
        rotated = lax.collapse(jnp.stack(pairs, axis=-1 if self.interleaved else -2), 3)
        y = jnp.concatenate([rotated.astype(x.dtype), heads[..., width:]], axis=-1)
        return y if x.ndim == 4 else _join_heads(y)
