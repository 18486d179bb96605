"""Log-probabilities and entropy, with their gradients, in NumPy float64."""

from typing import NamedTuple

import numpy as np


class ExpectedTokens(NamedTuple):
    log_probs: np.ndarray
    entropy: np.ndarray
    lse: np.ndarray
    pull_back: object  # From the cotangents of those three, to those of the logits and temperature.


def expected_tokens(logits, labels, *, mask=True, ignore_index=-100, temperature=1.0, softcap=None):
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels)
    rows = logits.shape[:-1]
    several = labels.reshape(*rows, -1)
    chosen = (several != ignore_index) & np.broadcast_to(mask, rows).astype(bool)[..., None]
    kept = chosen.any(axis=-1, keepdims=True)
    present = np.where(kept, logits, 0) != -np.inf
    x = np.where(kept & present, logits, 0)
    temperatures = np.where(kept, np.broadcast_to(np.float64(temperature), rows)[..., None], 1)
    z = (softcap * np.tanh(x / softcap) if softcap else x) / temperatures
    slope = (1 - np.tanh(x / softcap) ** 2 if softcap else 1) / temperatures
    lse = np.logaddexp.reduce(np.where(present, z, -np.inf), axis=-1, keepdims=True)
    p = np.where(present, np.exp(np.minimum(z - lse, 0)), 0)
    entropy = -(p * (z - lse)).sum(axis=-1, keepdims=True)
    one_hot = (several[..., None] == np.arange(logits.shape[-1])) & chosen[..., None]

    def pull_back(d_log_probs, d_entropy=0, d_lse=0):
        d_labels = np.broadcast_to(d_log_probs, labels.shape).reshape(several.shape) * chosen
        d_entropy, d_lse = (np.broadcast_to(d, rows)[..., None] for d in (d_entropy, d_lse))
        d_z = (one_hot * d_labels[..., None]).sum(axis=-2) - p * d_labels.sum(-1, keepdims=True)
        d_z = np.where(kept, d_z - d_entropy * p * (z - lse + entropy) + d_lse * p, 0)
        d_temperature = -(d_z * z / temperatures).sum(axis=-1)
        return d_z * slope, d_temperature if np.ndim(temperature) else d_temperature.sum()

    log_probs = (one_hot * (z - lse)[..., None, :]).sum(axis=-1).reshape(labels.shape)
    return ExpectedTokens(log_probs, (entropy * kept)[..., 0], (lse * kept)[..., 0], pull_back)
