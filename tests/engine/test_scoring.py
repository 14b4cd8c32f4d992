"""`score` and `prompt_logprobs` on the real engine, against their definitions."""

import pytest
import torch
from vllm import SamplingParams

import vllm_dllm
from tests.support.copies import DREAM, FAST, LLADA, SDAR
from tests.support.engines import Case, engine_on
from tests.support.likelihoods import Definitions, assert_prompt_logprobs, close_to, text
from vllm_dllm.frontend.scoring.copies import Estimator
from vllm_dllm.frontend.scoring.greedy import are_greedy
from vllm_dllm.frontend.scoring.texts import Method, Pair
from vllm_dllm.tools.bench.scoring import looped_bound

CONTEXT = 96


def used(engine, what):
    return engine.scheduler.decoding_stats.totals["score"][what]


@pytest.fixture(scope="module", params=[LLADA, DREAM, SDAR, FAST])
def engine(small_copy, request):
    """The budget cuts a block-causal text into chunks, and the cache holds only a few."""
    bidirectional = request.param in (LLADA, DREAM)
    limits = {"max_model_len": CONTEXT, "max_num_batched_tokens": 128 if bidirectional else 40}
    limits |= {"num_gpu_blocks_override": 13, "block_size": 16, "disable_log_stats": False}
    with engine_on(small_copy(request.param), {"block_length": 4}, **limits) as engine:
        engine.definitions = Definitions(engine.config)
        yield engine
        engine.assert_idle()
        assert not engine.runner.scorer.jobs and not engine.scheduler._scores.unsent


def only_on(engine, bidirectional):
    if engine.defaults.model.bidirectional != bidirectional:
        pytest.skip("for the other kind of model")


def test_a_short_continuation_gets_the_exact_sum_over_all_masks(engine):
    lengths = [(1, 1), (5, 3), (8, 4), (47, 2), (CONTEXT - 3, 3)]
    lengths += [] if engine.defaults.model.bidirectional else [(3, 10)]
    prompts, continuations = ([text(pair[i], seed=i) for pair in lengths] for i in (0, 1))
    scores = vllm_dllm.score(engine.llm, prompts, continuations, method="bound")
    assert scores == close_to(list(map(engine.definitions.bound, prompts, continuations)))


def test_a_sample_of_masks_is_seeded_and_the_same_beside_other_pairs(engine):
    pair = Pair(text(9), text(11))

    def sampled(seed, *others):
        continuations = [*others, pair.continuation]
        options = {"samples": 5, "seed": seed, "method": "bound"}
        return vllm_dllm.score(engine.llm, pair.prompt, continuations, **options)[-1]

    copies = Estimator(engine.config, engine.defaults, Method("bound", 5, 7, 0.0)).weights(pair)
    opens = engine.defaults.model.shifted and not engine.defaults.model.bidirectional
    whole, expected = pair.prompt + pair.continuation, 0.0
    for copy in copies:
        for position, weight in copy.items():
            masked = {i for i in copy if i % 4 or not opens}
            expected += weight * engine.definitions.masked_logprob(whole, masked, position)
    assert [sampled(7), sampled(7, text(6), text(11, seed=1))] == close_to([expected] * 2)
    assert abs(sampled(8) - expected) > 2e-3


def test_the_one_token_choices_of_a_question_share_one_pass(engine):
    prompt, choices, before = text(13), [[65], [66], [67], [66]], used(engine, "forward_passes")
    scores = vllm_dllm.score(engine.llm, prompt, choices)
    assert used(engine, "forward_passes") == before + 1
    definitions = engine.definitions
    exact = definitions.bound if engine.defaults.model.bidirectional else definitions.left_to_right
    assert scores == close_to([exact(prompt, choice) for choice in choices])


def test_a_context_long_text_holds_one_chunk_of_logits_for_its_masks_alone(engine, monkeypatch):
    head, heights = engine.runner.denoiser.head, []

    def compute_logits(hidden, compute=head.compute_logits):
        heights.append(len(hidden))
        return compute(hidden)

    prompt, continuation = text(6), text(CONTEXT - 6)
    expected = vllm_dllm.score(engine.llm, prompt, continuation, samples=2)
    monkeypatch.setattr(head, "compute_logits", compute_logits)
    monkeypatch.setattr(head, "_rows_per_chunk", lambda *_: 7)
    monkeypatch.setattr(head, "slice_rows", 3)
    assert vllm_dllm.score(engine.llm, prompt, continuation, samples=2) == close_to(expected)
    name = "bound" if engine.defaults.model.bidirectional else "left_to_right"
    estimator = Estimator(engine.config, engine.defaults, Method(name, 2, 0, 0.0))
    assert max(heights) <= 7
    assert sum(heights) == sum(map(len, estimator.weights(Pair(prompt, continuation))))


def test_guidance_mixes_in_the_logits_of_a_masked_prompt(engine):
    only_on(engine, bidirectional=True)
    prompt, continuation = text(7), text(3)
    expected = engine.definitions.bound(prompt, continuation, guidance=0.5)
    assert vllm_dllm.score(engine.llm, prompt, continuation, guidance=0.5) == close_to([expected])
    assert abs(expected - engine.definitions.bound(prompt, continuation)) > 2e-3


def only_on_llada(engine):
    if engine.defaults.model.shifted or not engine.defaults.model.bidirectional:
        pytest.skip("for LLaDA")


def test_the_authors_code_gave_these_values(engine):
    """get_log_likelihood.py of ML-GSAI/LLaDA at b7e6c35, on this copy, with 1,536 samples."""
    only_on_llada(engine)
    recorded = [  # the continuation's length, the guidance, their mean and its standard error
        (1, 0.0, -10.96794, 0.0),
        (1, 0.5, -8.28399, 0.0),
        (3, 0.0, -59.66, 0.21),
        (3, 0.5, -80.42, 0.25),
    ]
    for length, guidance, mean, error in recorded:
        (ours,) = vllm_dllm.score(engine.llm, text(6), text(length), guidance=guidance)
        assert ours == pytest.approx(mean, abs=2 * error + 1e-3)


def test_the_benchmarks_loop_computes_the_same_bound(engine):
    only_on_llada(engine)
    pair = Pair(text(7), text(5))
    looped = looped_bound(engine.definitions.network, engine.defaults.model.mask_id, pair, 31)
    assert vllm_dllm.score(engine.llm, pair.prompt, pair.continuation) == close_to([looped])


def test_a_greedy_answer_is_told_from_one_with_a_wrong_token(engine):
    prompt = text(10)
    answer = engine.definitions.greedy(prompt, 4)
    pairs = [
        Pair(prompt, [token ^ (i == wrong) for i, token in enumerate(answer)]) for wrong in range(5)
    ]
    estimator = Estimator(engine.config, engine.defaults, Method("bound", 4, 0, 0.0))
    assert are_greedy(engine.llm, estimator, pairs, None) == [False] * 4 + [True]


def test_left_to_right_is_the_default_and_reuses_only_causal_pages(engine):
    only_on(engine, bidirectional=False)
    prompt, continuations = text(50, seed=3), [text(1), text(9), text(CONTEXT - 50)]
    case = Case(prompt, 8, {}, {"ignore_eos": True})
    engine.tokens([case])  # its block-wise pages are now in the prefix cache
    before = used(engine, "rows")
    expected = [engine.definitions.left_to_right(prompt, own) for own in continuations]
    assert vllm_dllm.score(engine.llm, prompt, continuations[0]) == close_to(expected[:1])
    assert (first := used(engine, "rows") - before) >= 50
    assert vllm_dllm.score(engine.llm, prompt, continuations[1]) == close_to(expected[1:2])
    assert used(engine, "rows") - before - first < 20
    assert vllm_dllm.score(engine.llm, prompt, continuations) == close_to(expected)
    engine.assert_matches_reference([case])


def test_prompt_logprobs_neither_read_nor_spoil_block_wise_pages(engine):
    only_on(engine, bidirectional=False)
    cases = [Case(text(45, seed=4), 6, {}, {"ignore_eos": True})] * 2
    for _ in range(2):
        assert_prompt_logprobs(engine, cases)
    assert engine.llm.reset_prefix_cache()
    assert_prompt_logprobs(engine, cases[:1], skip_reading_prefix_cache=False)
    assert engine.requests(cases[:1])[0].num_cached_tokens == 32
    engine.assert_matches_reference(cases[:1])
    assert_prompt_logprobs(engine, cases, prompt_logprob_start=35, skip_reading_prefix_cache=False)
    assert_prompt_logprobs(engine, [Case([5], 2, {})])


def test_prompt_logprobs_are_refused_on_a_bidirectional_model_with_a_pointer(engine):
    only_on(engine, bidirectional=True)
    with pytest.raises(ValueError, match=r"use vllm_dllm\.score, or POST /v1/likelihood"):
        engine.llm.generate("a b", SamplingParams(prompt_logprobs=0))


def test_texts_come_in_any_form(engine):
    ids = engine.llm.get_tokenizer().encode
    (expected,) = vllm_dllm.score(engine.llm, ["Größe"], ["ok"])
    as_tensors = torch.tensor([ids("Größe")]), (torch.tensor(ids("ok")),)
    assert vllm_dllm.score(engine.llm, *as_tensors) == close_to([expected])
    assert vllm_dllm.score(engine.llm, "Größe", ["", "ok"]) == close_to([0, expected])
    opening = [engine.llm.get_tokenizer().eos_token_id]
    assert vllm_dllm.score(engine.llm, "", "ok") == vllm_dllm.score(engine.llm, opening, "ok")
    assert vllm_dllm.score(engine.llm, [], []) == []


def test_many_pairs_run_in_bounded_batches(engine, monkeypatch):
    pairs, options = ([text(5, seed) for seed in range(3)], [text(2)] * 3), {"method": "bound"}
    expected, sizes = vllm_dllm.score(engine.llm, *pairs, **options), []

    def generate(prompts, *args, generate=engine.llm.generate, **kwargs):
        sizes.append(len(prompts))
        return generate(prompts, *args, **kwargs)

    monkeypatch.setattr(engine.llm, "generate", generate)
    monkeypatch.setattr("vllm_dllm.frontend.scoring.copies.BATCH_TOKENS", 30)
    assert vllm_dllm.score(engine.llm, *pairs, **options) == close_to(expected)
    assert sizes == [6, 3]
    monkeypatch.setattr("vllm_dllm.frontend.scoring.copies.PAIR_TOKENS", 20)
    with pytest.raises(ValueError, match="Pair 0 has 7 tokens, so samples must be at most 2"):
        vllm_dllm.score(engine.llm, *pairs, **options)


def test_bad_input_is_refused_before_any_pass(engine):
    kind = {"method": "left_to_right"} if engine.defaults.model.bidirectional else {"guidance": 1}
    refused = [
        ((["a", "b"], ["c", "d", "e"]), {}, "2 prompts and 3 continuations"),
        (("a", ["b", text(CONTEXT)]), {}, f"Pair 1 has {CONTEXT + 1} tokens"),
        (("a", [[1, 288]]), {}, r"continuations\[0\] holds the token id 288"),
        (("a", [None]), {}, r"continuations\[0\] must be text or token ids"),
        (("a", "b"), {"samples": 0}, "samples must be an integer from 1"),
        (("a", "b"), {"seed": None}, "seed must be an integer"),
        (("a", "b"), {"guidance": float("nan")}, "guidance must be a number"),
        (("a", "b"), {"method": "elbo"}, "method must be bound or left_to_right"),
        (("a", "b"), kind, "needs a b"),
    ]
    before = used(engine, "rows")
    for texts, options, message in refused:
        with pytest.raises(ValueError, match=message):
            vllm_dllm.score(engine.llm, *texts, **options)
    assert used(engine, "rows") == before
