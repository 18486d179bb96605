"""Each option of `MultiHeadAttention`, with its mask spelled out in NumPy."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from graph import Graph, ops
from graph.ops.attention import dispatch
from tests.graph.helpers import normal

LENGTH = 21  # Two blocks and a part of one.


@contextlib.contextmanager
def small_blocks():
    """Attention on more than 8 by 8 scores is blockwise, with tiles of that size."""
    with mock.patch.multiple(dispatch, FEW_SCORES=64, SMALLEST_BLOCK=8, LARGEST_BLOCK=8):
        yield


class Case(NamedTuple):
    settings: dict[str, Any]
    inputs: dict[str, np.ndarray]  # Those after the query, key and value.
    visible: Any = True
    queries: int = LENGTH
    key_heads: int = 2

    def arrays(self):
        return {
            "query": normal(2, 4, self.queries, 8, seed=1),
            "key": normal(2, self.key_heads, LENGTH - self.past, 8, seed=2),
            "value": normal(2, self.key_heads, LENGTH - self.past, 6, seed=3),
        } | self.inputs

    @property
    def past(self):
        return self.inputs["past_key"].shape[2] if "past_key" in self.inputs else 0

    def function(self, implementation=None):
        """The op's output, from a dict like `arrays()`."""
        g = Graph()
        inputs = {name: g.input(x.dtype, x.shape, name=name) for name, x in self.arrays().items()}
        g.output(ops.MultiHeadAttention(num_outputs=1, **self.settings)(**inputs))
        model = g.compile(implementation)
        return lambda arrays: model.apply({}, {}, arrays)[0]


def _cases():
    rng, keys = np.random.default_rng(0), np.arange(LENGTH)
    ahead = keys - keys[:, None]
    causal = {"is_causal": True}

    mask = rng.random((2, 1, LENGTH, LENGTH)) < 0.6
    mask[:, :, 3] = mask[:, :, 8:16] = mask[:, :, :, :8] = False  # Whole rows, and whole tiles.
    bias = np.where(mask, normal(2, 4, LENGTH, LENGTH), -np.inf).astype(np.float32)
    padding = (keys < np.array([[5], [18]]))[:, None, None]
    finite = np.where(mask, 0, np.finfo(np.float32).min).astype(np.float32)

    ids = np.int32([[0] * 3 + [1] * 13 + [2] * 5, [7] * 8 + [4] * 8 + [7] * 5])
    same = ids[:, None, :, None] == ids[:, None, None]
    other_ids = np.int32([[1] * 9 + [9] * 2, [4] * 10 + [7]])
    other_same = other_ids[:, None, :, None] == ids[:, None, None]

    lengths = np.int32([4, 19])  # Fewer keys than queries leave the first rows with none.
    ends = lengths[:, None, None, None]
    past = {"past_key": normal(2, 2, 10, 8, seed=4), "past_value": normal(2, 2, 10, 6, seed=5)}
    everything = causal | {"left_window_size": 9, "softcap": 2.0, "scale": 0.7}
    return {
        "plain": Case({}, {}, key_heads=4),
        "one key head and a scale": Case({"scale": 0.9}, {}, key_heads=1, queries=11),
        "causal": Case(causal, {}, ahead <= 0),
        "causal with fewer queries": Case(causal, {}, ahead[:11] <= 0, queries=11),
        "sliding window": Case(causal | {"left_window_size": 3}, {}, (ahead <= 0) & (ahead >= -3)),
        "two windows": Case(
            {"left_window_size": 0, "right_window_size": 9}, {}, (ahead >= 0) & (ahead <= 9)
        ),
        "softcap": Case({"softcap": 1.5}, {}),
        "boolean mask": Case({}, {"attn_mask": mask}, mask),
        "padding mask": Case({}, {"attn_mask": padding}, padding),
        "short mask": Case({}, {"attn_mask": np.ones((LENGTH, 13), bool)}, keys < 13),
        "additive mask": Case({}, {"attn_mask": bias}),
        "finite additive mask": Case({}, {"attn_mask": finite}),
        "bias by head and key": Case(causal, {"attn_mask": normal(4, 1, LENGTH)}, ahead <= 0),
        "segments": Case(causal, {"segment_ids": ids}, same & (ahead <= 0)),
        "segments of other keys": Case(
            {}, {"segment_ids": other_ids, "kv_segment_ids": ids}, other_same, queries=11
        ),
        "past": Case(causal, past, ahead[10:] <= 0, queries=11),
        "key lengths": Case(
            causal, {"nonpad_kv_seqlen": lengths}, ahead[:11] <= ends - 11, queries=11
        ),
        "everything": Case(
            everything,
            {"attn_mask": bias, "segment_ids": ids},
            same & (ahead <= 0) & (ahead >= -9),
        ),
    }


CASES = _cases()
# Each of these takes a path of its own through the backward pass. The rest only differ in masks.
GRADIENT_CASES = (
    "plain",
    "boolean mask",
    "finite additive mask",
    "bias by head and key",
    "past",
    "key lengths",
    "everything",
)
