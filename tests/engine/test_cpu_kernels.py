"""The CPU's own kernels in an engine, against vLLM's layers and torch's attention."""

import pytest
import torch

from tests.support.copies import DREAM, LLADA, LLADA2, SDAR
from tests.support.engines import engine_on
from vllm_dllm.kernels import switches
from vllm_dllm.kernels.cpu import attention, layers
from vllm_dllm.tools.checks.answers import answer_all, compare_answers

PROMPTS = [{"prompt_token_ids": list(range(40, 40 + length))} for length in (1, 19, 70)]
ATTENTION, LAYERS = {"_write", "_attend"}, {"_rms_norm", "_rotate", "_swiglu"}


@pytest.mark.parametrize(
    ("name", "dtype", "off", "kept"),
    [
        (SDAR, "float32", "layers,cpu_attention", set()),
        (LLADA, "bfloat16", "layers,cpu_attention", set()),
        (DREAM, "float32", "layers", ATTENTION),
        (LLADA2, "float32", "cpu_attention", LAYERS),
    ],
)
def test_a_switch_takes_its_kernels_away_and_changes_no_answer(
    small_copy, monkeypatch, name, dtype, off, kept
):
    def noting(kernel, *arguments, launch=layers.launch):
        launched.add(kernel.__name__)
        launch(kernel, *arguments)

    for module in (attention, layers):
        monkeypatch.setattr(module, "launch", noting)
    answers = []
    for disabled, expected in (("", ATTENTION | LAYERS), (off, kept)):
        launched = set()
        monkeypatch.setenv(switches.VARIABLE, disabled)
        with engine_on(small_copy(name), {"block_length": 4}, dtype=dtype) as engine:
            answers.append(answer_all(engine.llm, PROMPTS, ["fixed", "asrd"], lookahead=2))
        assert launched == expected
    assert not (verdict := compare_answers(*answers, getattr(torch, dtype))).failed, verdict
