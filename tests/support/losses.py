"""Cross-entropy in NumPy float64, straight from its definition, one row at a time."""

from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    losses: np.ndarray
    gradient: np.ndarray  # Of each row's own loss.
    denominator: float
    lse: np.ndarray
    entropy: np.ndarray
    argmax: np.ndarray


def expected_rows(
    logits,
    labels,
    *,
    mask=True,
    ignore_index=-100,
    temperature=1.0,
    loss_start=0,
    loss_end=2**40,
    token_weights=1.0,
    class_weights=None,
    label_smoothing=0.0,
    z_loss=0.0,
    logit_scale=1.0,
    softcap=None,
):
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels)
    weights = np.ones(logits.shape[-1]) if class_weights is None else np.float64(class_weights)
    token_weights = np.broadcast_to(np.asarray(token_weights, np.float64), labels.shape)
    mask, temperature = (np.broadcast_to(x, labels.shape) for x in (mask, np.float64(temperature)))
    starts, ends = (np.broadcast_to(x, labels.shape[:-1]) for x in (loss_start, loss_end))
    losses, lses, entropies = (np.zeros(labels.shape) for _ in range(3))
    gradient, argmax, denominator = np.zeros_like(logits), np.full(labels.shape, -1), 0.0
    for row in np.ndindex(labels.shape):
        label, u = int(labels[row]), token_weights[row]
        in_window = not row or starts[row[:-1]] <= row[-1] < ends[row[:-1]]
        if label == ignore_index or u == 0 or not in_window or not mask[row]:
            continue
        present = logits[row] != -np.inf
        z, slope = logits[row][present] * logit_scale, logit_scale
        if softcap:
            z, slope = softcap * np.tanh(z / softcap), logit_scale / np.cosh(z / softcap) ** 2
        z, slope = z / temperature[row], slope / temperature[row]
        log_p = z - z.max() - np.log(np.exp(z - z.max()).sum())
        lse, p = z.max() - log_p.max(), np.exp(log_p)
        wanted = weights[present] * label_smoothing / present.sum()
        wanted[present[:label].sum()] += (1 - label_smoothing) * weights[label]
        losses[row] = u * (-wanted @ log_p + z_loss * lse**2)
        gradient[row][present] = u * slope * (p * (wanted.sum() + 2 * z_loss * lse) - wanted)
        denominator += u * weights[label]
        lses[row], entropies[row], argmax[row] = lse, -p @ log_p, logits[row].argmax()
    return Expected(losses, gradient, denominator, lses, entropies, argmax)


def random_batch(shape, dtype, seed=0):
    """Logits and labels. The first labels are the last class, an ignored row, and class 0."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(shape[-1], size=shape[:-1], dtype=np.int32)
    labels.reshape(-1)[:3] = [shape[-1] - 1, -100, 0][: labels.size]
    return rng.normal(scale=3, size=shape).astype(dtype), labels


def every_option(labels_shape, vocab, seed=1):
    """All of the options at once, for labels of shape `[sequences, positions]`."""
    rng = np.random.default_rng(seed)
    token_weights = rng.uniform(0.5, 2, labels_shape).astype(np.float32)
    token_weights[-1, -2] = 0
    return {
        "loss_start": np.arange(labels_shape[0]) % 2,
        "loss_end": labels_shape[1] - np.arange(1, labels_shape[0] + 1) % 2,
        "token_weights": token_weights,
        "class_weights": rng.uniform(0.5, 2, vocab).astype(np.float32),
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "logit_scale": 0.7,
        "softcap": 9.0,
    }


def random_head(rows, vocab, features=8):
    """`(hidden, weight, bias)` in float32, and labels."""
    rng = np.random.default_rng(2)
    shapes = (*rows, features), (vocab, features), (vocab,)
    head = tuple(rng.normal(size=shape).astype(np.float32) for shape in shapes)
    return head, random_batch((*rows, vocab), np.float32)[1]


def expected_head(head, labels, reduction="mean", cotangent=1.0, **options):
    """The loss of a language-model head, and the gradients of its three operands."""
    hidden, weight, bias = (np.asarray(x, np.float64) for x in head)
    rows = expected_rows(hidden @ weight.T + bias, labels, **options)
    factor = 1 if reduction != "mean" else rows.denominator and 1 / rows.denominator
    d_logits = rows.gradient * factor * np.asarray(cotangent)[..., None]
    flat = d_logits.reshape(-1, len(weight))
    gradients = d_logits @ weight, flat.T @ hidden.reshape(-1, weight.shape[1]), flat.sum(axis=0)
    return rows.losses if reduction == "none" else rows.losses.sum() * factor, gradients
