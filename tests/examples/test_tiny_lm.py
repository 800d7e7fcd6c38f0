"""The language model example: the right tokens, with a cache that stays on the device."""

import runpy
import subprocess
import sys

import pytest

import fdhw
from fdhw import testing
from tests.support import ROOT

FOLDER = ROOT / "examples" / "tiny_lm"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield runpy.run_path(str(FOLDER / "generate.py"))
    del sys.modules["reference"]


@pytest.mark.simulator
def test_the_tokens_match_numpy_on_the_simulator(example):
    process = subprocess.run(
        [sys.executable, FOLDER / "generate.py"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    prompt, tokens, _ = (list(map(int, row.split()[1:])) for row in process.stdout.splitlines())
    assert tokens == example["reference"].generate(prompt, len(tokens))
    assert len(set(tokens)) >= 5


def test_the_tokens_depend_on_the_cache(example):
    """Or matching them would say nothing about it."""
    generate = example["reference"].generate
    assert generate([3, 1, 4, 1, 5], 10) != generate([9, 1, 4, 1, 5], 10)


def test_only_the_token_its_position_and_the_logits_cross(example):
    with (
        testing.stub_sophgo() as tpu,
        fdhw.load(example["MODEL"], network="prefill", share_memory=True) as prefill,
        prefill.clone(network="decode") as decode,
    ):
        tokens = example["generate"](prefill, decode, [3, 1, 4])
        next(tokens)  # prefill
        next(tokens)  # the first decode step, which may set up its buffers
        steps = 0
        tpu.calls.clear()
        for _ in tokens:
            steps += 1
            calls = [(call.name, call.arguments.get("size")) for call in tpu.calls]
            assert calls == [
                ("bm_memcpy_s2d_partial", 4),
                ("bm_memcpy_s2d_partial", 4),
                ("bmrt_launch_tensor_ex", None),
                ("bm_thread_sync", None),
                ("bm_memcpy_d2s_partial", 4 * example["reference"].VOCABULARY),
            ]
            tpu.calls.clear()
        assert steps == example["reference"].CONTEXT - 3 - 1
