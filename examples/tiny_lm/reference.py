"""A tiny autoregressive transformer in numpy. Its weights are seeded, not trained.

It keeps no cache, and reads the whole sequence again for each token, so it is an independent
check on the compiled model's cache.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

VOCABULARY = 32
WIDTH = 16
HEADS = 2
LAYERS = 2
CONTEXT = 32  # the positions that the cache holds
PROMPT = 8  # the longest prompt
EPSILON = 1e-5

Floats = NDArray[np.float32]


def make_weights() -> dict[str, Floats]:
    """Return the weights. RandomState gives the same numbers in every version of numpy."""
    random = np.random.RandomState(7)

    def matrix(rows: int, columns: int, scale: float) -> Floats:
        return (random.standard_normal((rows, columns)) * scale).astype(np.float32)

    weights = {"tokens": matrix(VOCABULARY, WIDTH, 1), "positions": matrix(CONTEXT, WIDTH, 1)}
    for layer in range(LAYERS):
        for name in ("query", "key", "value", "mix"):
            weights[f"{name}{layer}"] = matrix(WIDTH, WIDTH, 0.4)
        weights[f"up{layer}"] = matrix(WIDTH, 2 * WIDTH, 0.3)
        weights[f"down{layer}"] = matrix(2 * WIDTH, WIDTH, 0.3)
    weights["head"] = matrix(WIDTH, VOCABULARY, 0.5)
    return weights


def next_logits(weights: dict[str, Floats], tokens: Sequence[int]) -> Floats:
    """Return the score of each token that could follow ``tokens``."""
    count = len(tokens)
    x = weights["tokens"][list(tokens)] + weights["positions"][:count]
    future = np.triu(np.ones((count, count), bool), 1)
    for layer in range(LAYERS):
        query, key, value = (
            (_normalised(x) @ weights[f"{name}{layer}"]).reshape(count, HEADS, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) * (WIDTH // HEADS) ** -0.5
        attention = np.exp(np.where(future, -np.inf, scores - scores.max()))
        attention /= attention.sum(axis=-1, keepdims=True)
        x = x + (attention @ value).swapaxes(0, 1).reshape(count, WIDTH) @ weights[f"mix{layer}"]
        x = x + np.maximum(_normalised(x) @ weights[f"up{layer}"], 0) @ weights[f"down{layer}"]
    return _normalised(x[-1]) @ weights["head"]


def generate(prompt: Sequence[int], count: int) -> list[int]:
    """Return the ``count`` tokens that follow ``prompt``, taking the likeliest each time."""
    weights, tokens = make_weights(), list(prompt)
    for _ in range(count):
        tokens.append(int(next_logits(weights, tokens).argmax()))
    return tokens[len(prompt) :]


def _normalised(x: Floats) -> Floats:
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPSILON)
