"""A new loss of one softmax is one class and its entry point. The focal loss shows that."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops.core.dispatch import IMPLEMENTATIONS
from pallas_ops.losses.arguments import read_arguments, read_head, read_labels, read_logits
from pallas_ops.losses.head.matmuls import Head
from pallas_ops.losses.objectives.softmax import Softmax
from pallas_ops.losses.objectives.softmax_objective import SoftmaxObjective
from pallas_ops.losses.reduction import compute
from tests.support.closeness import assert_close
from tests.support.losses import random_head
from tests.support.tiers import sweep
from tests.support.tokens import expected_tokens

pytestmark = pytest.mark.usefixtures("unoptimised")


@dataclasses.dataclass(frozen=True)
class Focal(SoftmaxObjective):
    gamma: float

    def values(self, stats, targets):
        loss = self.tempered(targets).label_loss(stats)
        return (-jnp.expm1(-loss)) ** self.gamma * loss, None


def focal_loss(source, labels, **keywords):
    codes = read_labels("focal_loss", labels, source)
    loss, batch = read_arguments("focal_loss", Focal(Softmax(), 2.0), source, codes, **keywords)
    return compute(loss, source, batch)[0]


def of_logits(hidden, weight):
    return read_logits("focal_loss", hidden @ weight.T)


def of_head(hidden, weight):
    return read_head("focal_loss", Head(hidden, weight), chunk_size=4)


@sweep(
    implementation=IMPLEMENTATIONS,
    source=[of_head, of_logits],
    quick={"implementation": "xla", "source": of_head},
    slow=["implementation", "source"],
)
def test_it_gets_the_keywords_and_the_gradients(implementation, source):
    (hidden, weight, _), labels = random_head((9,), vocab=11)
    mask, weights = np.arange(9) < 8, np.linspace(0.5, 2, 9, dtype=np.float32)

    def loss(hidden, weight, temperature):
        keywords = {"mask": mask, "temperature": temperature, "token_weights": weights}
        return focal_loss(source(hidden, weight), labels, reduction="mean", **keywords)

    rows = expected_tokens(np.float64(hidden) @ weight.T, labels, mask=mask, temperature=2.0)
    log_p, p = rows.log_probs, np.exp(rows.log_probs)
    shares = weights / weights[mask & (labels != -100)].sum()
    d_logits, d_temperature = rows.pull_back(shares * (1 - p) * (2 * p * log_p - (1 - p)))
    gradients = d_logits @ weight, d_logits.T @ hidden, d_temperature
    got = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(hidden, weight, 2.0)
    assert_close(got, (-(shares * (1 - p) ** 2 * log_p).sum(), gradients), 2e-5)
