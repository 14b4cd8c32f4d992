"""The example, and the table in docs/scoring.md of when a replay holds."""

import pytest
import torch

from examples.reinforcement_learning import one_round, replay
from tests.support.copies import DREAM, FAST, LLADA, SDAR
from tests.support.engines import Case, engine_on
from vllm_dllm.reference.transformers_model import load_backbone


def test_the_example_makes_its_best_rollout_likelier():
    with engine_on("tiny-llada") as engine:
        before, after = one_round(engine.llm)
    assert after > before


@pytest.mark.parametrize("name", [LLADA, DREAM, SDAR, FAST])
def test_a_replay_gives_the_logprobs_under_the_documented_settings(small_copy, name):
    bidirectional = name in (LLADA, DREAM)
    holds = [
        {"decoding": "fixed", "tokens_per_step": 2},
        {"decoding": "threshold", "threshold": 0.3},
        {"decoding": "threshold", "threshold": 0.3, "sub_block": 4},
        {"decoding": "dico"},
    ]
    differs = [{"decoding": "asrd", "threshold": 0.95}]
    if bidirectional:
        differs += [{"decoding": "fixed", "cache": cache} for cache in ("prefix", "dual")]
        differs += [{"decoding": "fixed", "canvas": 8}]
    else:
        differs += [{"decoding": "s2d2"}]
    usual = {"block_length": 8} if bidirectional else {}
    sampling = {"temperature": 0.8, "top_k": 20, "logprobs": 0, "ignore_eos": True}
    prompt, length = list(range(30, 43)), 14  # it ends inside a block
    cases = [Case(prompt, length, usual | keys, sampling) for keys in holds + differs]
    with engine_on(small_copy(name), {"block_length": 8}) as engine:
        answers, model = engine.run(cases), engine.defaults.model

    network = load_backbone(small_copy(name))
    shape = model.mask_id, model.tokenizer_size, 8, not bidirectional, model.shifted
    for keys, answer in zip(holds + differs, answers, strict=True):
        rows = zip(answer.token_ids, answer.logprobs, strict=True)
        reported = torch.tensor([row[token].logprob for token, row in rows])
        gap = (replay(network, prompt, answer, *shape) - reported).abs().max()
        assert gap.isfinite() and (gap < 2e-3) == (keys in holds), (keys, gap)
