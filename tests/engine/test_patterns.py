"""Models whose finished tokens are causal, or whose blocks start at the prompt's end."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import vllm_dllm
from tests.support.copies import BD3LM, FIRST_PASS, IDLM, MASK, NEMOTRON
from tests.support.engines import Case, engine_on
from tests.support.grammars import COMPACT, PlainGrammar, constrained
from tests.support.likelihoods import Definitions, assert_prompt_logprobs, close_to, text
from vllm_dllm.reference.transformers_model import load_backbone

ENDLESS = {"ignore_eos": True}
FEW_TOKENS = ENDLESS | {"allowed_token_ids": [40, 50]}  # so that random weights' drafts often pass
S2D2 = {"decoding": "s2d2"}


@pytest.fixture(scope="module", params=[NEMOTRON, IDLM, BD3LM])
def engine(small_copy, request):
    """The budget cuts a prefill into chunks, and the cache holds only a few requests."""
    limits = {"max_model_len": 128, "max_num_batched_tokens": 56, "async_scheduling": True}
    limits |= {"num_gpu_blocks_override": 17, "block_size": 16, "disable_log_stats": False}
    decoding = {} if request.param == IDLM else {"block_length": 8}
    folder = small_copy(request.param)
    with engine_on(folder, decoding, structured_outputs_config=COMPACT, **limits) as engine:
        engine.definitions = Definitions(engine.config)
        yield engine
        engine.assert_idle()


def only_if_causal(engine):
    if not engine.defaults.model.pattern.is_causal_model:
        pytest.skip("for the models that draft for themselves")


def test_every_policy_matches_the_reference_through_preemption(engine):
    cases = engine.random_cases(15, seed=1, longest_prompt=70)
    shadows = {"decoding": "asrd", "verify_from": "mask", "streak_from": "commit"}
    cases += [Case(text(13), 20, shadows | {"lookahead": n}) for n in (0, 3)]
    # These share their pages, and resume with a page's end inside their open block.
    twin = Case(text(21), 80, {"decoding": "fixed", "order": "left_to_right"}, ENDLESS)
    cases += [twin] * 5
    exact = [Case(text(5), 0, S2D2, FEW_TOKENS)] * 2 * engine.defaults.model.pattern.is_causal_model
    cases += engine.with_blanks(cases[:5] + exact, seed=4)
    engine.assert_matches_reference(cases)
    assert engine.preemptions() > 2


def test_a_prefix_is_shared_only_where_its_keys_do_not_depend_on_the_prompts_length(engine):
    cases = [Case(text(50)[:length], 9, {"decoding": "threshold"}) for length in (50, 45)]
    first, second = (engine.requests([case])[0] for case in cases)
    assert list(second.outputs[0].token_ids) == engine.reference(cases[1]).tokens
    assert second.num_cached_tokens == 32 * engine.defaults.model.pattern.is_causal_model
    assert first.num_cached_tokens == 0


def test_scores_follow_their_definitions(engine):
    prompts, continuations = [text(5), text(61)], [text(3), text(2)]
    exact = map(engine.definitions.left_to_right, prompts, continuations)
    assert vllm_dllm.score(engine.llm, prompts, continuations) == close_to(list(exact))
    assert_prompt_logprobs(engine, [Case(text(9), 6, {}), Case(text(7), 6, S2D2)] * 2)
    if engine.defaults.model.pattern.is_causal_model:
        with pytest.raises(ValueError, match="has only left_to_right"):
            vllm_dllm.score(engine.llm, prompts, continuations, method="bound")
    else:
        bounds = map(engine.definitions.bound, prompts, continuations)
        scores = vllm_dllm.score(engine.llm, prompts, continuations, method="bound")
        assert scores == close_to(list(bounds))


def test_a_grammar_is_kept(engine):
    wanted = {"regex": "[a-c]{9}x[0-9]{8}"}
    keys = [S2D2, {"decoding": "threshold", "lookahead": 2}]
    cases = [Case(text(6), 24, own, constrained(wanted)) for own in keys]
    expected = [engine.reference(case, PlainGrammar(engine, wanted)).tokens for case in cases]
    assert engine.tokens(cases) == expected


def test_s2d2_gives_the_causal_models_greedy_tokens_in_fewer_passes(engine):
    only_if_causal(engine)
    causal = load_backbone(Path(engine.config.model_config.model))
    for allowed in ([*range(MASK)], [40, 50]):
        sampling, tokens = ENDLESS | {"allowed_token_ids": allowed}, text(19)
        (answer,) = engine.run([Case(tokens, 40, S2D2, sampling)])
        with torch.inference_mode():  # if each token is the best, left-to-right decoding agrees
            logits = causal(torch.tensor([tokens + list(answer.token_ids)])).logits[0, 18:-1]
        assert list(answer.token_ids) == [allowed[best] for best in logits[:, allowed].argmax(1)]
    report = answer.spec_decode_metrics
    assert report.forward_passes + report.accepted_drafts == 40
    assert 0 < report.accepted_drafts < report.drafts


def test_no_draft_changes_a_sample_or_its_logprobs(engine):
    """With no drafts, each token is one plain draw from the causal model."""
    only_if_causal(engine)
    sampling = FEW_TOKENS | {"temperature": 2.0, "logprobs": 1, "presence_penalty": 0.5}
    cases = [Case(text(4 + seed), 30, S2D2, sampling | {"seed": seed}) for seed in range(6)]
    drafted = engine.run(cases)
    plain = engine.run([replace(case, keys=S2D2 | {"sub_block": 1}) for case in cases])
    for ours, theirs in zip(drafted, plain, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=0.01)
        assert theirs.spec_decode_metrics.drafts == 0
    reports = [answer.spec_decode_metrics for answer in drafted]
    # A draft has the noise of the step that verifies it, or two tokens would agree half the time.
    assert sum(r.accepted_drafts for r in reports) > 0.4 * sum(r.drafts for r in reports)
    engine.assert_matches_reference(cases[:2])


def test_the_masks_that_draft_are_laid_out_as_in_the_authors_sampler(engine):
    only_if_causal(engine)
    prompt, pattern = FIRST_PASS["prompt"], engine.defaults.model.pattern
    count = engine.definitions.block - 1
    (first,) = engine.tokens([Case(prompt, 1, S2D2, ENDLESS)])
    (answer,) = engine.run([Case(prompt, 40, S2D2, ENDLESS | {"stop_token_ids": first})])
    assert answer.spec_decode_metrics.forward_passes == 1
    tables = engine.runner.denoiser.tables
    (slot,) = engine.runner.denoiser.slots.of.values()

    positions = torch.arange(len(prompt) + count)
    sees = positions[:, None] >= positions
    if not pattern.causal_blocks:  # the last token and the masks are one bidirectional block
        sees[len(prompt) - 1 :] = True
    network = engine.definitions.network
    with torch.inference_mode():
        embeds = network.embed_tokens(torch.tensor([prompt + [MASK] * count]))
        hidden, _ = network(embeds, positions[None], sees[None, None], None)
    expected = network.lm_head(hidden[0, len(prompt) :])[:, :MASK].argmax(1)
    assert tables.drafts[slot, :count].tolist() == expected.tolist()
    if pattern.causal_blocks:
        stored = [int(max(row, key=row.get)) for row in FIRST_PASS["logprobs"][IDLM]]
        assert [*first, *expected.tolist()] == stored
    assert tables.progress[slot].drafts_start == len(prompt) + pattern.shifts_masks


def test_causal_keys_cannot_be_turned_off(engine):
    only_if_causal(engine)
    with pytest.raises(ValueError, match="causal_cache must be true"):
        engine.run([Case([1], 4, S2D2 | {"causal_cache": False})])
