"""What lazy logits cost, counted from code that is compiled for H100s."""

import pytest

from benchmarks.head_costs import Case
from benchmarks.lazy_costs import SPELLINGS, TOKENS, VOCAB, WIDTH, frozen_head, spelling
from tests.support.tiers import full, slow, sweep


@sweep(
    name=list(SPELLINGS),
    case={"1": Case(TOKENS), "2x4": Case(TOKENS, fsdp=2, tp=4)},
    slow={"name": "constraint", "case": "2x4"},
)
def test_each_spelling_costs_what_the_linear_call_does(name, case):
    ours, by_hand = spelling(name, case)
    assert ours.flops == pytest.approx(by_hand.flops, rel=0.02)
    assert ours.temporaries <= 1.02 * by_hand.temporaries
    assert ours.exchanged <= 1.02 * by_hand.exchanged


@pytest.mark.parametrize("dtype", [slow("bfloat16"), full("int8"), full("float8_e4m3fn")])
def test_a_frozen_head_with_an_adapter_takes_two_matmuls_and_no_copy(dtype):
    ours, plain = (frozen_head(dtype, lazy=lazy) for lazy in (True, False))
    matmul = 2 * TOKENS * WIDTH * VOCAB
    assert 2 * matmul < ours.flops <= 1.03 * plain.flops < 2.1 * matmul
    assert ours.temporaries <= 0.8e9  # A copy of the head would add 0.6 GB.
    assert ours.seconds <= 1.03 * plain.seconds
