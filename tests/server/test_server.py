"""The real server on the bundled models, through the `openai` client."""

import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from scripts.local_server import run_vllm
from tests.support import ROOT
from tests.support.servers import RECORD, SHUFFLE, SORT
from vllm_dllm.checkpoints import checkpoint_path


def test_the_log_says_what_is_in_force(api):
    line = {
        "tiny-llada": r"family LLaDA \(by .+\), decoding asrd, block length 32, cache none.",
        "tiny-sdar": r"family SDAR \(by .+\), decoding asrd, block length 16, cache exact.",
    }
    assert re.search(line[api.name], api.server.log.read_text())


def test_chat_and_completions_stream_the_same_final_text(api):
    for policy in api.policies:
        xargs = {"decoding": policy}
        whole = api.chat(xargs=xargs, max_tokens=64)
        assert whole.choices[0].message.content == SORT.answer == api.text(xargs=xargs)
        assert whole.choices[0].finish_reason == "stop"
        usage = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 64}
        *chunks, last = api.chat(xargs=xargs, **usage)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == SORT.answer
        assert last.usage.completion_tokens == whole.usage.completion_tokens
        pieces = [chunk.choices[0].text for chunk in api.complete(xargs=xargs, stream=True)]
        assert "".join(pieces) == SORT.answer


def test_max_tokens_may_be_left_out(api):
    assert api.chat().choices[0].message.content == SORT.answer


def test_lengths_and_stops_hold_to_the_token(api):
    for policy in api.policies:
        xargs, ids = {"decoding": policy}, {"return_token_ids": True}
        for limit in (1, 10, 33):
            reply = api.complete(xargs=xargs, max_tokens=limit, extra={"ignore_eos": True, **ids})
            assert len(reply.choices[0].token_ids) == reply.usage.completion_tokens == limit
            assert reply.choices[0].finish_reason == "length"

        whole = api.complete(xargs=xargs, extra=ids).choices[0].token_ids
        # The end token is the last that fits, and more follows it in its block.
        assert (
            api.complete(xargs=xargs, max_tokens=len(whole) + 1).choices[0].finish_reason == "stop"
        )
        cut = api.complete(xargs={**xargs, "report": 1}, stop=[", "])
        assert (cut.choices[0].text, cut.usage.completion_tokens) == (SORT.answer.split(",")[0], 5)
        assert len(cut.metrics["speculative_decoding"]["fixed_at"]) == 5
        by_id = api.complete(xargs=xargs, extra={"stop_token_ids": [whole[3]]})
        assert (by_id.choices[0].finish_reason, by_id.usage.completion_tokens) == ("stop", 4)
        assert api.complete(xargs=xargs, extra={"min_tokens": 50}).usage.completion_tokens > 50
        forced = api.complete(xargs=xargs, logit_bias={whole[0]: 100}, max_tokens=3, extra=ids)
        assert forced.choices[0].token_ids == whole[:1] * 3


def test_sampling_parameters_are_honoured(api):
    for policy in api.policies:
        ask = {"prompt": SHUFFLE.prompt, "xargs": {"decoding": policy}, "temperature": 1}
        ask["max_tokens"] = 24
        samples = [choice.text for choice in api.complete(**ask, n=3, seed=1, top_p=0.9).choices]
        assert len(set(samples)) == 3
        assert api.text(**ask, seed=1, top_p=0.9) == samples[0]
        greedy = api.text(**ask | {"temperature": 0})
        for only_the_best in ({"top_k": 1}, {"min_p": 1.0}, {"top_p": 1e-6}):
            assert api.text(**ask, extra=only_the_best) == greedy


def test_a_seeded_request_is_the_same_in_a_crowd_with_its_own_logprobs(api):
    def ask(index):
        xargs = {"decoding": api.policies[index % len(api.policies)]}
        sampling = {"temperature": 1, "seed": index, "logprobs": index % 3}
        reply = api.complete(SHUFFLE.prompt, xargs, **sampling)
        logprobs = reply.choices[0].logprobs
        assert len(logprobs.token_logprobs) == reply.usage.completion_tokens
        assert "".join(logprobs.tokens).startswith(reply.choices[0].text)
        return reply.choices[0].text, pytest.approx(sum(logprobs.token_logprobs), abs=0.01)

    with ThreadPoolExecutor(10) as pool:
        crowd = list(pool.map(ask, range(10)))
    assert [(text, total.expected) for text, total in crowd] == list(map(ask, range(10)))


def test_chat_logprobs_rank_the_alternatives(api):
    first = api.chat(logprobs=True, top_logprobs=3, max_tokens=64).choices[0].logprobs.content[0]
    assert first.token == first.top_logprobs[0].token == "Sorted"
    assert 0.9 < sum(math.exp(entry.logprob) for entry in first.top_logprobs) < 1.0001


def test_a_mask_typed_into_a_prompt_is_prompt_text(api):
    config = json.loads((checkpoint_path(api.name) / "tokenizer_config.json").read_bytes())
    prompt = f"Sort {config['mask_token']} 3 1."
    reply = api.complete(prompt, echo=True, extra={"skip_special_tokens": False})
    assert reply.choices[0].text.startswith(prompt)
    assert reply.choices[0].text.count(config["mask_token"]) == 1


def test_suffix_fills_the_gap(api):
    head, _, tail = RECORD.answer.partition(', "job"')
    ask = {"prompt": RECORD.prompt, "suffix": ', "job"' + tail, "max_tokens": 32}
    if api.name == "tiny-llada":
        chunks = [chunk.choices[0] for chunk in api.complete(**ask, stream=True)]
        assert api.text(**ask) == "".join(chunk.text for chunk in chunks) == head
        assert chunks[-1].finish_reason == "stop"
        assert api.complete(**ask | {"prompt": ""}).usage.completion_tokens > 0
    else:
        with pytest.raises(openai.BadRequestError, match="suffix needs a bidirectional model"):
            api.text(**ask)


def test_the_report_counts_passes_and_steps(api):
    xargs = {"decoding": "fixed", "order": "left_to_right"}
    report = api.report(xargs=xargs, max_tokens=9)
    assert (report["forward_passes"], report["fixed_at"]) == (9, list(range(9)))
    assert (
        api.complete().metrics is None
        and api.complete(xargs={"report": 1}).kv_transfer_params is None
    )


def test_options_may_be_typed_loosely(api):
    loose = {"Decoding": " Fixed", "TOKENS_PER_STEP": "4", "order": "Left_To_Right"}
    assert (
        api.report(xargs=loose, max_tokens=16, prompt=[1] * 16, extra={"ignore_eos": True})[
            "forward_passes"
        ]
        == 4
    )


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_a_400_that_names_the_cause(api, stream):
    refused = [
        ({"vllm_xargs": {"decoding": "best"}}, "Valid policies: fixed, threshold, asrd"),
        ({"vllm_xargs": {"seeds": 2}}, "Unknown option 'seeds' for decoding 'asrd'"),
        ({"vllm_xargs": {"window": 2.5}}, "window must be an integer from 1 to 16"),
        ({"vllm_xargs": {"window": [2]}}, "window must be"),
        ({"vllm_xargs": {"probe": "nan"}}, "probe must be a number in [0, 4]"),
        ({"vllm_xargs": {"probe": math.inf}}, "probe must be"),
        ({"vllm_xargs": {"block_length": 10**9}}, "block_length must be"),
        ({"vllm_xargs": {"max_steps": 10**6}}, "Unknown option 'max_steps'"),
        ({"vllm_xargs": {"trace": 1}}, "Unknown option 'trace'"),
        ({"vllm_xargs": {"vllm_dllm": "x"}}, "Unknown option"),
        ({"vllm_xargs": {"window": 16, "max_remasks": 8, "final_check": 1}}, "max_steps is 3000"),
        ({"vllm_xargs": {"suffix": 5}}, "suffix"),
        ({"structured_outputs": {"regex": "(a"}}, "regex"),
        ({"allowed_token_ids": [479]}, "allowed_token_ids"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop_token_ids": [99999], "min_tokens": 2}, "stop_token_ids"),
        ({"stop_token_ids": [-99999], "min_tokens": 2}, "stop_token_ids"),
        ({"temperature": math.nan}, "temperature"),
        ({"min_p": math.nan}, "min_p"),
    ]
    if api.name == "tiny-llada":
        refused += [({"vllm_xargs": {"decoding": "s2d2"}}, "a bidirectional model has none")]
        refused += [({"prompt_logprobs": 1}, "prompt_logprobs")]
    else:
        refused += [({"vllm_xargs": {"block_length": 8}}, "block_length must be 16")]
        refused += [({"vllm_xargs": {"cache": "dual"}}, "bidirectional models only")]
    routes = {
        "completions": {"prompt": SORT.prompt},
        "chat/completions": {"messages": [{"role": "user", "content": SORT.prompt}]},
    }
    with httpx.Client(headers={"Content-Type": "application/json"}, trust_env=False) as http:
        for route, body in routes.items():
            for fields, cause in refused:
                content = json.dumps({"max_tokens": 64, "stream": stream, **body, **fields})
                response = http.post(f"{api.server.url}/v1/{route}", content=content)
                assert (response.status_code, cause in response.text) == (400, True), (
                    route,
                    fields,
                    response.text,
                )
    assert api.text() == SORT.answer


def test_extreme_but_valid_requests_are_served(api):
    for extra in (
        {"seed": -(2**63), "temperature": 2},
        {"temperature": 1e-30, "top_k": 10**9},
        {"logit_bias": dict.fromkeys(map(str, range(200)), -100), "temperature": 1},
        {"prompt": [0] * 239},
        {"logprobs": 20},
    ):
        for policy in api.policies:
            reply = api.complete(xargs={"decoding": policy}, max_tokens=1, extra=extra)
            assert reply.usage.completion_tokens == 1


def test_metrics_count_by_policy_and_vllms_own_stay_true(api):
    def counted(policy):
        ours = (
            "forward_passes",
            "tokens",
            "verifications",
            "drafts",
            "accepted_drafts",
            "phase_steps",
        )
        values = {n: api.server.metric(f"vllm:dllm_{n}_total", policy=policy) for n in ours}
        theirs = ("prompt_tokens", "generation_tokens", "request_success")
        return values | {name: api.server.metric(f"vllm:{name}_total") for name in theirs}

    for policy in api.policies:
        before = counted(policy)
        reply = api.complete(SHUFFLE.prompt, {"decoding": policy, "report": 1, "lookahead": 0})
        added = {name: value - before[name] for name, value in counted(policy).items()}
        passes = reply.metrics["speculative_decoding"]["forward_passes"]
        assert added["tokens"] == added["generation_tokens"] == reply.usage.completion_tokens
        assert (added["prompt_tokens"], added["request_success"]) == (reply.usage.prompt_tokens, 1)
        assert added["forward_passes"] == passes
        assert added["phase_steps"] == passes * (policy == "dico")
        assert added["verifications"] == passes / 2 * (policy == "s2d2")
        assert (added["drafts"] >= added["accepted_drafts"] > 0) == (policy == "s2d2")
    api.complete(SHUFFLE.prompt, {"threshold": 0, "streak_from": "commit", "final_check": 1})
    assert api.server.metric("vllm:dllm_remasks_total", policy="asrd") > 0

    exported = httpx.get(f"{api.server.url}/metrics", trust_env=False).text
    dashboard = (ROOT / "examples/grafana.json").read_text()
    for name in set(re.findall(r"vllm:\w+", dashboard)):
        assert name in exported


def test_a_dropped_stream_stops_and_frees_its_pages(api):
    slow = {"xargs": {"decoding": "fixed", "order": "left_to_right"}, "max_tokens": 200}
    before = api.server.metric("vllm:generation_tokens_total")
    with api.complete(**slow, extra={"ignore_eos": True}, stream=True) as stream:
        next(stream)
    time.sleep(0.5)
    api.complete(max_tokens=1)
    assert api.server.metric("vllm:generation_tokens_total") - before < 200
    assert api.server.metric("vllm:kv_cache_usage_perc") == 0


def test_priority_holds_and_a_fast_request_does_not_wait_for_slow_ones(api):
    slow = {"xargs": {"decoding": "fixed"}, "max_tokens": 96, "stream": True}
    streams = [api.complete(**slow, extra={"ignore_eos": True, "priority": 5}) for _ in range(24)]
    assert api.text(extra={"priority": 0}) == SORT.answer
    assert api.server.metric("vllm:num_requests_waiting") > 0
    for stream in streams:
        stream.close()


def test_cache_salt_keeps_tenants_apart(api):
    def cached(salt):
        details = api.complete([7] * 80, max_tokens=1, extra={"cache_salt": salt}).usage
        return details.prompt_tokens_details.cached_tokens

    hit = 64 if api.name == "tiny-sdar" else 0
    assert [cached("a"), cached("a"), cached("b")] == [0, hit, 0]


def test_vllm_bench_serve_drives_the_server(api, tmp_path):
    if api.name == "tiny-sdar":
        flags = f"--base-url {api.server.url} --model careful --num-prompts 4 --ignore-eos"
        flags += " --random-input-len 20 --random-output-len 24 --save-result --result-filename out"
        paths = f"--tokenizer={checkpoint_path(api.name)}", f"--result-dir={tmp_path}"
        run_vllm("bench", "serve", *flags.split(), *paths)
        result = json.loads((tmp_path / "out").read_bytes())
        assert (result["completed"], result["total_output_tokens"]) == (4, 96)
    else:
        pytest.skip("once is enough")
