"""The engine against the reference, step by step. Random weights: trained ones hide errors."""

import pytest

from tests.support.copies import DREAM, FAST, LLADA, MASK, SDAR
from tests.support.engines import Case, assert_same_steps, engine_on
from vllm_dllm.scheduler.params import DecodingParams

KINDS = {
    "bidirectional": LLADA,
    "bidirectional, shifted": DREAM,
    "block": SDAR,
    "block, shifted": FAST,
}
BLOCK_CAUSAL = [SDAR, FAST]


def decoding_for(name):
    return {"block_length": 8} if name == SDAR else {}


@pytest.mark.parametrize("name", KINDS.values(), ids=KINDS)
def test_any_mix_of_requests_matches_the_reference(small_copy, name):
    folder, decoding = small_copy(name), decoding_for(name)
    with engine_on(folder, decoding) as engine:
        cases = engine.random_cases(20, seed=1, longest_prompt=70)
        cases[5:5] = engine.with_blanks(engine.random_cases(10, seed=2), seed=2)
        expected = engine.assert_matches_reference(cases)
        for case, decoded in zip(cases[:5], expected, strict=False):
            engine.assert_matches_reference([case], [decoded])
        engine.assert_idle()

    # A tight budget chunks the prefill and makes windows take turns.
    budget = 48 if name in BLOCK_CAUSAL else 140
    with engine_on(folder, decoding, max_num_batched_tokens=budget) as engine:
        engine.assert_matches_reference(cases[:13], expected[:13])
        if name in BLOCK_CAUSAL:
            report = engine.run([Case(list(range(150)), 4, {})])[0].spec_decode_metrics
            assert report.forward_passes >= len(report.frames) + 2


@pytest.mark.parametrize("name", KINDS.values(), ids=KINDS)
def test_preemption_changes_no_step(small_copy, name):
    """Nor with shadow rows, which are also run alone."""
    tiny_cache = {"num_gpu_blocks_override": 9, "max_model_len": 96, "disable_log_stats": False}
    with engine_on(small_copy(name), decoding_for(name), block_size=16, **tiny_cache) as engine:
        drawn = engine.random_cases(30, seed=8, longest_prompt=12)
        shadows = [case for case in drawn if case.keys["decoding"] == "asrd"][:3]
        cases = shadows + [case for case in drawn if case.keys["decoding"] != "asrd"][:9]
        for case in shadows:
            case.keys |= {"verify_from": "mask", "verify": True, "max_remasks": 2, "window": 3}
        cases.append(Case([9] * 11, 0, {"decoding": "asrd"}))
        for index, case in enumerate(cases):
            case.max_tokens, case.sampling["ignore_eos"] = 36, True
            if name not in BLOCK_CAUSAL:  # only a sliding canvas asks for more pages as it goes
                cache = ("dual", "prefix", "none")[index % 3]
                case.keys |= {"block_length": 8, "canvas": 12, "cache": cache}
        cases += engine.with_blanks(cases[3:6], seed=3)
        # The newest requests are preempted first, so shadows stand at both ends.
        expected = engine.assert_matches_reference([*cases, shadows[0]])
        assert engine.preemptions() > 5
        (alone,) = engine.run(cases[:1])
        assert_same_steps(alone, expected[0], cases[0])
        engine.assert_idle()
    frames = alone.spec_decode_metrics.frames
    judged = [(frame, column) for frame in frames for column in frame["marks"]["shadowed"]]
    assert judged and all(0 <= frame["token_probability"][column] <= 1 for frame, column in judged)


@pytest.mark.parametrize("name", BLOCK_CAUSAL)
def test_prefix_hits_are_exact_and_keep_attention_patterns_apart(small_copy, name):
    prompt = list(range(30, 100))
    guided = Case(prompt, 30, {"decoding": "asrd", "guidance": 1, "probe": 2}, {"ignore_eos": True})
    causal = Case(prompt, 12, {"decoding": "s2d2", "causal_cache": True})
    with engine_on(small_copy(name), decoding_for(name), block_size=16) as engine:

        def hit_of(case, salt=None):
            prompt = {"prompt_token_ids": case.prompt} | ({"cache_salt": salt} if salt else {})
            (request,) = engine.llm.generate(prompt, case.params(), use_tqdm=False)
            assert list(request.outputs[0].token_ids) == engine.reference(case).tokens
            return request.num_cached_tokens

        assert hit_of(guided) == 0
        assert hit_of(guided) == 64
        # The pages of an answer were written from plain embeddings, so any policy may use them.
        follow_up = prompt + engine.reference(guided).tokens
        assert hit_of(Case(follow_up, 9, {"decoding": "dico"})) >= 80
        assert hit_of(Case(prompt[:64], 9, {"decoding": "fixed"})) == 48
        assert [hit_of(causal), hit_of(causal)] == [0, 64]
        assert [hit_of(guided, "causal:"), hit_of(guided, "causal:")] == [0, 64]
        assert hit_of(guided, "another tenant") == 0


@pytest.fixture(scope="module", params=[LLADA, SDAR])
def engine(small_copy, request):
    with engine_on(small_copy(request.param), decoding_for(request.param)) as engine:
        yield engine


def test_a_mask_in_the_prompt_stays_as_typed(engine):
    case = Case([5, MASK, 6, MASK], 9, {"decoding": "asrd"})
    engine.assert_matches_reference([case])
    assert engine.requests([case])[0].prompt_token_ids == case.prompt


def test_neither_the_mask_nor_an_unknown_id_is_ever_drawn(engine):
    favoured = {"temperature": 2.0, "logit_bias": {MASK: 100, MASK + 9: 100}, "ignore_eos": True}
    cases = [Case([1, 2], 40, {"decoding": p}, favoured) for p in ("fixed", "asrd", "dico")]
    assert max(map(max, engine.tokens(cases))) < MASK


def test_bias_min_tokens_and_stop_tokens_match_the_reference(engine):
    end = engine.defaults.model.end_ids[0]
    cases = [
        Case([7, 8, 9], 20, {"decoding": "threshold"}, sampling)
        for sampling in (
            {"logit_bias": {end: 100}},
            {"logit_bias": {end: 100}, "min_tokens": 11},
            {"logit_bias": {end: 100}, "ignore_eos": True},
            {"logit_bias": {40: 100}, "stop_token_ids": [40], "min_tokens": 3, "temperature": 1},
        )
    ]
    engine.assert_matches_reference(cases)
    assert list(map(len, engine.tokens(cases))) == [1, 12, 20, 4]


def test_a_finished_block_costs_no_pass_of_its_own(engine):
    keys = {"decoding": "fixed", "tokens_per_step": 4, "block_length": 8}
    (answer,) = engine.run([Case(list(range(16)), 32, keys, {"ignore_eos": True})])
    assert answer.spec_decode_metrics.forward_passes == 8


def test_a_request_ends_as_soon_as_its_end_token_is_final(engine):
    keys = {"decoding": "fixed", "order": "left_to_right"}
    ending = {"logit_bias": {engine.defaults.model.end_ids[0]: 100}, "min_tokens": 2}
    (answer,) = engine.run([Case([1], 30, keys, ending)])
    assert (answer.finish_reason, answer.spec_decode_metrics.forward_passes) == ("stop", 3)


def test_the_report_says_when_each_token_was_fixed(engine):
    cases = engine.random_cases(15, seed=2)
    for case, answer in zip(cases, engine.run(cases), strict=True):
        steps = [snapshot.tokens[len(case.prompt) :] for snapshot in engine.reference(case).steps]
        expected = [
            max((n + 1 for n, s in enumerate(steps) if s[i : i + 1] != [token]), default=0)
            for i, token in enumerate(answer.token_ids)
        ]
        assert answer.spec_decode_metrics.fixed_at == expected, case


def test_logprobs_are_those_of_the_pass_that_wrote_the_token(engine):
    cases = engine.random_cases(15, seed=3)
    for index, case in enumerate(cases):
        case.sampling["logprobs"] = [None, 0, 3][index % 3]
        case.keys |= {"decoding": "threshold"} if case.keys["decoding"] == "s2d2" else {}
        case.keys = {k: v for k, v in case.keys.items() if k in ("decoding", "cache")}
        case.keys["confidence_from"] = "raw"
    for case, answer in zip(cases, engine.run(cases), strict=True):
        if case.sampling["logprobs"] is None:
            assert answer.logprobs is None
            continue
        report = answer.spec_decode_metrics
        rows = zip(answer.token_ids, answer.logprobs, report.fixed_at, strict=True)
        for position, (token, ranked, step) in enumerate(rows, start=len(case.prompt)):
            frame = report.frames[step]
            confidence = frame["confidence"][position - frame["start"]]
            assert 2.718281828 ** ranked[token].logprob == pytest.approx(confidence, rel=1e-3)
            assert {entry.rank for entry in ranked.values()} >= {
                *range(1, case.sampling["logprobs"] + 1)
            }


def test_abort_frees_the_pages_and_the_state(engine):
    core = engine.llm.llm_engine
    for index, case in enumerate(engine.random_cases(40, seed=4)):  # more than run at once
        core.add_request(str(index), {"prompt_token_ids": case.prompt}, case.params())
    for _ in range(3):
        core.step()
    core.abort_request([str(index) for index in range(40)])
    assert not core.has_unfinished_requests()
    engine.assert_idle()


def test_the_engine_gets_vllms_keys_and_only_the_checked_form_of_ours(engine):
    core, keys = engine.llm.llm_engine, {"Decoding": " ASRD", "window": "3", "session_id": "a"}
    core.add_request("typed", {"prompt_token_ids": [1]}, Case([1], 4, keys).params())
    (params,) = [request.sampling_params for request in engine.scheduler.requests.values()]
    core.abort_request(["typed"])
    assert params.extra_args.keys() == {"session_id", "vllm_dllm"}
    assert DecodingParams.of(params).values.items() >= {"decoding": "asrd", "window": 3}.items()


def test_an_answer_may_run_to_the_end_of_the_context(engine):
    (answer,) = engine.run([Case([3] * 243, None, {"decoding": "dico"}, {"ignore_eos": True})])
    assert (len(answer.token_ids), answer.finish_reason) == (13, "length")


def test_infilling_matches_the_reference_or_is_refused(engine):
    cases = engine.random_cases(12, seed=5)
    for case in cases:
        case.keys["suffix"] = "and so it ends"
    if engine.defaults.model.bidirectional:
        engine.assert_matches_reference(cases)
    else:
        with pytest.raises(ValueError, match="suffix needs a bidirectional model"):
            engine.run(cases)


def test_a_request_with_nan_logits_harms_no_other(engine):
    cases = [case for case in engine.random_cases(12, seed=6) if 11 not in case.prompt]
    for case in cases:
        case.sampling["logit_bias"] = {11: -100}
    expected = engine.tokens(cases)
    poisoned = [Case([11] * 30, 20, case.keys, case.sampling) for case in cases[:5]]
    table = engine.model_state.model.model.embed_tokens.weight.data
    healthy, table[11] = table[11].clone(), float("nan")
    try:
        answers = engine.tokens(poisoned + cases)
        assert answers[5:] == expected == engine.tokens(cases)  # the second run reuses its pages
        assert all(token < MASK for answer in answers[:5] for token in answer)
    finally:
        table[11] = healthy


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"decoding": "best"}, "Valid policies: fixed, threshold, asrd, dico, s2d2"),
        ({"decoding": "asrd", "windw": 2}, "Unknown option 'windw'.*window"),
        ({"decoding": "asrd", "window": 17}, "window must be an integer from 1 to 16"),
    ],
)
def test_bad_options_raise_and_the_engine_lives_on(engine, keys, message):
    with pytest.raises(ValueError, match=message):
        engine.run([Case([1], 4, {}), Case([1], 4, keys)])
    engine.assert_idle()
