"""A report for each answer, offline and on every route."""

import json

import pytest
from vllm import SamplingParams

import vllm_dllm
from tests.support.copies import SDAR
from tests.support.engines import engine_on
from tests.support.servers import SHUFFLE, SORT

SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 24}
KEYS = {"report": True, "decoding": "threshold", "lookahead": 2}
CHAT = [{"role": "user", "content": SHUFFLE.prompt}]


def events_of(reply):
    lines = reply.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def reports_from(api, path, body):
    """In the order of the choices. A stream must send each once, with its finish reason."""
    reply = api.post(path, {"model": "model", **body})
    assert reply.status_code == 200, reply.text
    parts = events_of(reply) if body.get("stream") else [reply.json()]
    choices = [choice for part in parts for choice in part["choices"]]
    assert all(("decoding_report" in c) == bool(c.get("finish_reason")) for c in choices)
    ended = sorted((c for c in choices if c.get("finish_reason")), key=lambda c: c["index"])
    return [choice["decoding_report"] for choice in ended]


def alone(api, prompt, seed):
    body = {**SAMPLED, "prompt": prompt, "seed": seed, "vllm_xargs": KEYS}
    return reports_from(api, "/v1/completions", body)[0]


def test_each_choice_has_the_report_that_its_answer_gets_alone(api):
    # vLLM gives a request's answers the seeds that follow its own.
    expected = [alone(api, p, seed) for p in (SHUFFLE.prompt, SORT.prompt) for seed in (5, 6, 7)]
    assert len({json.dumps(report) for report in expected}) > 2
    ids = api.post("/tokenize", {"prompt": SHUFFLE.prompt}).json()["tokens"]
    usual = {**SAMPLED, "n": 3, "vllm_xargs": KEYS}
    for stream in (False, True):
        body = {**usual, "stream": stream, "prompt": [SHUFFLE.prompt, SORT.prompt]}
        assert reports_from(api, "/v1/completions", body) == expected
        body = {**usual, "stream": stream, "messages": CHAT}
        assert reports_from(api, "/v1/chat/completions", body) == expected[:3]
        for logprobs in (None, 0):  # vLLM renders a reply with logprobs in another way
            params = {**SAMPLED, "n": 3, "logprobs": logprobs, "extra_args": KEYS}
            body = {"token_ids": ids, "stream": stream, "sampling_params": params}
            assert reports_from(api, "/inference/v1/generate", body) == expected[:3]
    chats = [CHAT, [{"role": "user", "content": SORT.prompt}]]
    body = {**SAMPLED, "messages": chats, "vllm_xargs": KEYS}
    assert reports_from(api, "/v1/chat/completions/batch", body) == expected[::3]


def test_a_response_has_a_report(api):
    expected = alone(api, SHUFFLE.prompt, seed=5)
    body = {"model": "model", "input": SHUFFLE.prompt, "temperature": 1, "seed": 5}
    body["max_output_tokens"] = SAMPLED["max_tokens"]
    assert "decoding_report" not in api.post("/v1/responses", body).json()
    body["vllm_xargs"] = KEYS
    assert api.post("/v1/responses", body).json()["decoding_report"] == expected
    last = events_of(api.post("/v1/responses", body | {"stream": True}))[-1]
    assert last["response"]["decoding_report"] == expected


def test_the_old_place_has_the_same_counts(api):
    policy = api.policies[-1]
    reply = api.complete(SHUFFLE.prompt, {"decoding": policy, "report": True})
    ours, old = reply.choices[0].decoding_report, reply.metrics["speculative_decoding"]
    assert (old["forward_passes"], old["fixed_at"]) == (ours["forward_passes"], ours["fixed_at"])
    assert old["num_draft_tokens"] == ours["drafts"]
    assert old["num_accepted_draft_tokens"] == ours["accepted_drafts"]
    assert (ours["accepted_drafts"] > 0) == (policy == "s2d2")
    assert "decoding_report" not in api.complete(max_tokens=2).choices[0].model_extra


def test_offline_reports_count_what_the_trace_shows(small_copy):
    def marked(report, mark):
        return sum(len(frame["marks"][mark]) for frame in report.frames)

    def answers(n, seed, **keys):
        params = SamplingParams(n=n, seed=seed, max_tokens=24, ignore_eos=True, extra_args=keys)
        return engine.llm.generate("Once upon", params, use_tqdm=False)[0].outputs

    with engine_on(small_copy(SDAR), {"block_length": 8}) as engine:
        drafted = answers(4, 0, report=True, decoding="s2d2")
        remasked = answers(4, 0, report=True, decoding="asrd", threshold=0.2)
        first = answers(1, 0, report=True, decoding="s2d2")[0]
        with pytest.raises(ValueError, match="no report"):
            vllm_dllm.report_of(answers(1, 0)[0])
    reports = [vllm_dllm.report_of(answer) for answer in drafted + remasked]
    assert reports[0].fixed_at == first.spec_decode_metrics.fixed_at != reports[1].fixed_at
    for report in reports:
        assert report.accepted_drafts == marked(report, "accepted")
        assert report.drafts == marked(report, "accepted") + marked(report, "rejected")
        assert report.verifications == sum(frame["phase"] == "verify" for frame in report.frames)
        assert report.remasks == marked(report, "remasked")
    assert reports[0].drafts > reports[0].accepted_drafts > 0
    assert sum(report.remasks for report in reports[4:]) > 0
