"""Drafts from text: a request's prediction, and runs that repeat its prompt."""

import json
import random
from dataclasses import replace

import pytest

from tests.support.copies import FAST, SDAR
from tests.support.engines import Case, engine_on
from tests.support.grammars import COMPACT, PlainGrammar, constrained
from tests.support.servers import SORT

EXACT = {"decoding": "s2d2", "router": "always", "causal_cache": True, "sub_block": 8}
# The small copies' first 94 tokens are one character each, so text and tokens correspond.
LETTERS = {"allowed_token_ids": [*range(32, 90)], "ignore_eos": True}


@pytest.fixture(scope="module", params=[SDAR, FAST])
def engine(small_copy, request):
    limits = {"async_scheduling": request.param == SDAR, "structured_outputs_config": COMPACT}
    with engine_on(small_copy(request.param), {"block_length": 8}, **limits) as engine:
        yield engine


def predicting(case, text, **keys):
    return replace(case, keys={**case.keys, "prediction": text, **keys})


def test_greedy_text_is_unchanged_and_the_prediction_is_found_again_after_an_edit(engine):
    case = Case([5, 6, 7], 120, EXACT, LETTERS)
    (plain,) = engine.run([case])
    text = plain.text
    predictions = [text, text[:40] + "!!!!!" + text[40:80] + text[90:], "!" * 200]
    right, edited, wrong = answers = engine.run([predicting(case, each) for each in predictions])
    assert {answer.text for answer in answers} == {text}
    right, edited, wrong = (answer.spec_decode_metrics for answer in answers)
    assert right.rows >= 120 and wrong.rows > plain.spec_decode_metrics.rows  # they were asked for
    assert right.forward_passes <= 3 and edited.forward_passes <= 32
    assert plain.spec_decode_metrics.forward_passes > 64
    assert (right.accepted_prediction_tokens, right.rejected_prediction_tokens) == (120, 0)
    # The two tokens after each edit find the place again.
    assert 106 <= edited.accepted_prediction_tokens <= 110
    assert edited.accepted_prediction_tokens + edited.rejected_prediction_tokens == 115
    assert (wrong.accepted_prediction_tokens, wrong.rejected_prediction_tokens) == (0, 200)


def test_each_step_is_the_references_whatever_the_load_and_the_lookahead(engine):
    rng, cases = random.Random(0), []
    for index in range(12):
        sampling = {"allowed_token_ids": [64, 65, 66], "seed": index, "logprobs": 0}
        sampling |= rng.choice([{}, {"temperature": 2.0}, {"frequency_penalty": 1.0}])
        keys = {**EXACT, "prompt_drafts": index % 2, "lookahead": rng.choice([0, 5])}
        case = Case(rng.choices([64, 65, 66], k=rng.randint(1, 40)), 40, keys, sampling)
        cases.append(predicting(case, "".join(rng.choices("abc", k=rng.choice([0, 6, 60])))))
    engine.assert_matches_reference(cases)
    for answer in engine.run(cases):
        report = answer.spec_decode_metrics
        assert len(answer.logprobs) == len(report.fixed_at) == len(answer.token_ids)
    engine.assert_idle()


def test_a_run_that_repeats_the_prompt_is_drafted_from_it(engine):
    same = {"logit_bias": {64: 100}, "ignore_eos": True}
    cases = [Case([64] * 60, 48, {**EXACT, "prompt_drafts": on}, same) for on in (True, False)]
    drafted, plain = engine.run(cases)
    assert drafted.token_ids == plain.token_ids
    assert drafted.spec_decode_metrics.forward_passes < plain.spec_decode_metrics.forward_passes


@pytest.mark.parametrize("regex", ["[a-z]{60}", "[a-z]{30}[0-9]{30}"])
def test_a_grammar_holds_the_drafts_too(engine, regex):
    sampling = {"allowed_token_ids": [*range(15, 25), *range(64, 90), 256]}
    sampling["logit_bias"] = dict.fromkeys(range(64, 90), 60)
    case = Case([5, 6, 7], 50, EXACT, sampling)
    case = predicting(case, engine.run([case])[0].text)
    case.sampling |= constrained({"regex": regex})
    engine.assert_matches_reference(
        [case], [engine.reference(case, PlainGrammar(engine, {"regex": regex}))]
    )
    assert engine.run([case])[0].spec_decode_metrics.accepted_drafts >= 25


@pytest.mark.parametrize("keys", [{"decoding": "dico"}, EXACT | {"tokens_per_step": 2}])
def test_under_other_policies_a_prediction_changes_no_step(engine, keys):
    case = Case([5, 6, 7], 40, keys | {"lookahead": 4}, LETTERS | {"temperature": 1.0})
    (plain,) = engine.run([case])
    engine.assert_matches_reference([predicting(case, plain.text)], [engine.reference(case)])


@pytest.mark.parametrize(
    ("prediction", "complaint"),
    [
        (42, "prediction must be text"),
        ({"type": "content", "content": [{"type": "image"}]}, "prediction must be text"),
        ("word " * 10_000, "prediction is longer than the context"),
    ],
)
def test_the_server_refuses_a_prediction_that_it_cannot_use(api, prediction, complaint):
    body = {"messages": [{"role": "user", "content": "Hi"}], "prediction": prediction}
    for stream in (False, True):
        reply = api.post("/v1/chat/completions", body | {"stream": stream})
        assert reply.status_code == 400 and complaint in reply.text


def test_the_server_counts_the_predicted_tokens_in_the_usage(api):
    keys, text = {"decoding": api.policies[-1], "lookahead": 0}, SORT.answer
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:] + "..")]
    given = {"prediction": {"type": "content", "content": parts}, "max_tokens": 64}
    reply = api.chat(xargs=keys, **given)
    assert reply.choices[0].message.content.strip() == text
    count = len(api.post("/tokenize", {"prompt": text}).json()["tokens"])
    details = reply.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (count, 2)
    if api.name == "tiny-sdar":
        assert reply.choices[0].decoding_report["forward_passes"] == 1

    *_, last = api.chat(xargs=keys, stream=True, stream_options={"include_usage": True}, **given)
    assert last.usage.completion_tokens_details.accepted_prediction_tokens == count
    body = {"prompt": SORT.prompt, "n": 2, "temperature": 0.01, "vllm_xargs": keys, **given}
    usage = json.loads(api.post("/v1/completions", body).text)["usage"]
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == 2 * count
