"""Generate tokens with a KV cache that never leaves the device.

``python examples/tiny_lm/generate.py`` runs on Sophgo's simulator, and checks against numpy.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import reference

import fdhw

MODEL = Path(__file__).resolve().with_name("tiny_lm.bmodel")


def generate(
    prefill: fdhw.SophgoBackend, decode: fdhw.SophgoBackend, prompt: Sequence[int]
) -> Iterator[int]:
    """Yield the likeliest token after ``prompt``, and the next, until the cache is full."""
    (longest_prompt,) = prefill.inputs[0].shape
    if not 1 <= len(prompt) <= longest_prompt:
        raise ValueError(f"a prompt has 1 to {longest_prompt} tokens, not {len(prompt)}")
    if not all(0 <= token < reference.VOCABULARY for token in prompt):
        raise ValueError(f"tokens go from 0 to {reference.VOCABULARY - 1}")

    # The cache is the runtime's own memory for that input, so nothing is allocated for it.
    cache = decode.io_buffers().inputs["cache"]
    cache.fill(0)  # unused rows are masked, but a NaN in them would still spread

    tokens = np.zeros(longest_prompt, np.int32)
    tokens[: len(prompt)] = prompt
    position = np.array([len(prompt) - 1], np.int32)
    logits = np.empty(decode.outputs[0].shape, np.float32)
    prefill.infer([tokens, position], out=[logits, cache[:longest_prompt]])

    token = np.empty(1, np.int32)
    for row in range(len(prompt), cache.shape[0]):
        token[0], position[0] = logits.argmax(), row
        yield int(token[0])
        # The network reads the cache, and writes its new row straight into it.
        decode.infer([token, position, cache], out=[logits, cache[row : row + 1]])
    yield int(logits.argmax())


def main() -> int:
    prompt, count = [3, 1, 4, 1, 5], 10
    with (
        fdhw.SophgoBackend(MODEL, network="prefill", share_memory=True, simulator=True) as prefill,
        prefill.clone(network="decode") as decode,  # the same runtime and weights
    ):
        tokens = list(itertools.islice(generate(prefill, decode, prompt), count))
    expected = reference.generate(prompt, count)
    print("prompt:   ", *prompt)
    print("simulator:", *tokens)
    print("numpy:    ", *expected, flush=True)
    return 0 if tokens == expected else 1


if __name__ == "__main__":
    # The simulator chatters on descriptor 1, so give Python's output another one.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(main())
