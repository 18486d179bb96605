"""Attention's values and gradients against PyTorch's, for each option."""

import jax
import numpy as np
import pytest
import torch

from tests.graph.helpers import normal
from tests.support.closeness import assert_close
from tests.support.tiers import full

from .attention_cases import CASES, GRADIENT_CASES, Case, small_blocks

pytestmark = pytest.mark.slow


def in_pytorch(case, arrays, cotangent):
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in floats.items()}
    query, key, value = (leaves[name] for name in ("query", "key", "value"))
    if case.past:
        key = torch.cat([leaves["past_key"], key], 2)
        value = torch.cat([leaves["past_value"], value], 2)
    bias = torch.where(torch.tensor(case.visible), leaves.get("attn_mask", 0.0), -torch.inf)
    scale = case.settings.get("scale", query.shape[3] ** -0.5)
    if cap := case.settings.get("softcap"):  # PyTorch has none, so the bias makes the difference.
        scores = scale * query @ key.repeat_interleave(4 // case.key_heads, 1).mT
        bias = bias + (cap * torch.tanh(scores / cap) - scores)
    bias = bias.expand(*query.shape[:3], key.shape[2])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, scale=scale, enable_gqa=True
        )
    y.backward(torch.tensor(cotangent))
    return y.detach().numpy(), {name: x.grad.numpy() for name, x in leaves.items()}


def check(case, implementation):
    arrays, function = case.arrays(), case.function(implementation)
    cotangent = normal(2, 4, case.queries, 6, seed=9)
    expected = in_pytorch(case, arrays, cotangent)

    @jax.jit
    def ours(arrays):
        floats = {name: arrays[name] for name in expected[1]}
        y, pull_back = jax.vjp(lambda floats: function(arrays | floats), floats)
        return y, *pull_back(cotangent)

    assert_close(ours(arrays), expected, 2e-5)


@pytest.mark.parametrize("implementation", ["xla", full("reference")], ids=["blockwise", "dense"])
@pytest.mark.parametrize("name", [x if x in GRADIENT_CASES else full(x) for x in CASES])
def test_value_and_gradients(name, implementation):
    with small_blocks():
        check(CASES[name], implementation)


def test_with_the_real_block_size():
    length = 777
    ids = np.int32(np.arange(length) // np.array([[300], [500]]))
    visible = np.tri(length, dtype=bool) & (ids[:, None, :, None] == ids[:, None, None])
    inputs = {"key": normal(2, 2, length, 8), "value": normal(2, 2, length, 6), "segment_ids": ids}
    check(Case({"is_causal": True}, inputs, visible, queries=length), None)
