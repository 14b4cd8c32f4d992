"""One tenant's request is bounded, can be billed, and cannot hold up another's."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from scripts.local_server import local_server
from tests.server.test_routes import CHAT, ROUTES, assert_refused, send
from tests.support.servers import SORT
from vllm_dllm.checkpoints import checkpoint_path

LONG_SCORING = {"prompts": "Sort", "continuations": [list(range(20, 120))], "method": "bound"}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def slow_trials(server):
    """Only the trial of a slow grammar lowers its priority."""
    found = []
    for process in server.processes()[1:]:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.nice() == 19)
    return found


def slow_schema(prefix):
    """The time to compile it grows with the square of its length."""
    properties = {f"{prefix}{index}": {"type": "integer"} for index in range(15_000)}
    return {"json": {"type": "object", "properties": properties}}


@pytest.fixture
def one_api(api):
    if api.name != "tiny-llada":
        pytest.skip("once is enough")
    return api


def test_a_body_past_a_limit_is_refused_by_name(one_api):
    long, ask = "a b " * 300_000, {"prompt": "Sort"}
    refused = [
        ("/v1/completions", ask | {"suffix": long}, "suffix is longer than the context"),
        ("/v1/completions", ask | {"vllm_xargs": {"suffix": long}}, "suffix is longer than"),
        ("/v1/completions", ask | {"prediction": {"content": long}}, "prediction is longer than"),
        ("/v1/completions", ask | {"bad_words": ["a" * 5000]}, "bad_words holds a text of 5000"),
        ("/v1/completions", {"prompt": ["a"] * 3, "n": 400}, "1200 answers in all"),
        ("/v1/completions", {"prompt": ["a"] * 4, "n": "300"}, "1200 answers in all"),
        ("/v1/completions", {"prompt": ["a"] * 4, "n": 300.0}, "1200 answers in all"),
        ("/v1/completions", ask | {"seed": str(2**70)}, "seed"),
        ("/v1/chat/completions", {"messages": CHAT, "n": "2000"}, "2000 answers in all"),
        ("/v1/chat/completions", {"messages": CHAT * 5000}, "messages has 5000 entries"),
        ("/v1/messages", {"messages": CHAT, "system": long}, "system holds a text of 1200000"),
        ("/v1/completions", ask | {"structured_outputs": {"choice": ["a"] * 100_000}}, "values"),
        ("/v1/completions", ask | {"structured_outputs": {"choice": [long[:999]] * 2000}}, "chara"),
        ("/v1/likelihood", {"prompts": "a", "continuations": [long]}, "continuations is longer"),
        ("/generative_scoring", {"query": long, "items": ["a"]}, "query is longer"),
        ("/tokenize", {"prompt": long}, "prompt holds a text of"),
    ]
    for path, body, cause in refused:
        assert_refused(one_api.post(path, body), cause)
    reply = one_api.post("/v1/completions", {"prompt": long * 8})
    assert reply.status_code == 413 and "max_body_bytes is 8388608" in reply.text
    assert_refused(one_api.http.post("/v1/completions", content="[" * 100_000), "nested")


def test_a_slow_grammar_is_refused_and_a_small_one_does_not_wait(one_api):
    api, idle = one_api, len(one_api.server.processes())
    refusal = send(api, "/v1/completions", True, model="cut", structured_outputs=slow_schema("a"))
    assert_refused(refusal, "max_grammar_seconds, which is 0.1")

    body = json.dumps({"prompt": "Sort", "structured_outputs": slow_schema("b")})
    client = HTTPConnection(api.server.url.removeprefix("http://"))
    client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    wait_until(lambda: slow_trials(api.server))
    assert api.text(extra={"structured_outputs": {"choice": ["oui", "non"]}}) in ("oui", "non")
    assert slow_trials(api.server)
    client.close()
    wait_until(lambda: len(api.server.processes()) == idle, seconds=10)  # its limit is 20


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_refusal_gives_the_limit_that_fits_and_an_alias_can_clamp_to_it(api, path):
    refusal = send(api, path, limit=200, model="quick")
    assert_refused(refusal, f"The largest {ROUTES[path].limit} that fits is ")
    fits = int(re.search(r"that fits is (\d+)", refusal.text)[1])
    assert send(api, path, limit=fits, model="quick").status_code == 200
    assert send(api, path, limit=fits + 1, model="quick").status_code == 400
    assert SORT.answer in send(api, path, limit=200, model="cut").text
    cut = send(api, "/v1/chat/completions", limit=200, model="cut", ignore_eos=True).json()
    assert cut["usage"]["completion_tokens"] == fits


def test_an_alias_is_billed_what_its_usage_says(api):
    def bill():
        names = "requests_total prompt_tokens_total answer_tokens_total request_seconds_count"
        served = [api.server.metric(f"vllm:dllm_{name}", alias="cut") for name in names.split()]
        return [*served, api.server.metric("vllm:dllm_refusals_total", alias="cut", status="400")]

    before, ask = bill(), {"model": "cut", "prompt": [[5, 6], [7, 8, 9]], "limit": 8}
    ask |= {"n": 2, "temperature": 1, "stop": [" "]}
    suffix = ", 3." if api.name == "tiny-llada" else ""
    infill = {"suffix": suffix} if suffix else {}
    whole = send(api, "/v1/completions", **ask, **infill).json()["usage"]
    stream = send(api, "/v1/completions", True, stream_options={"include_usage": True}, **ask)
    streamed = json.loads(stream.text.split("data: ")[-2])["usage"]
    response = send(api, "/v1/responses", model="cut", vllm_xargs=infill).json()["usage"]
    scored = {"model": "cut", "prompts": [5, 6], "continuations": [[7], [8, 9]]}
    assert api.post("/v1/likelihood", scored).status_code == 200
    for fault in ({"best_of": 2}, {"temperature": "warm"}, {"vllm_xargs": {"window": 99}}):
        assert send(api, "/v1/completions", True, model="cut", **fault).status_code == 400

    def count(text):
        return api.post("/tokenize", {"prompt": text}).json()["count"]

    assert (whole["prompt_tokens"], streamed["prompt_tokens"]) == (5 + 2 * count(suffix), 5)
    assert whole["total_tokens"] == whole["prompt_tokens"] + whole["completion_tokens"]
    assert response["input_tokens"] == count(SORT.prompt) + count(suffix)
    prompt_tokens = whole["prompt_tokens"] + 5 + response["input_tokens"] + 7
    answer_tokens = whole["completion_tokens"] + streamed["completion_tokens"]
    added = [now - then for now, then in zip(bill(), before, strict=True)]
    assert added == [7, prompt_tokens, answer_tokens + response["output_tokens"], 4, 3]


def test_a_pause_that_waits_finishes_every_begun_answer(api):
    """Of 16 answers, 6 get a seat at first. Emptying the cache then preempts those."""
    body = {"model": "model", "prompt": SORT.prompt, "n": 16, "temperature": 1, "max_tokens": 16}
    body |= {"ignore_eos": True, "stream": True, "vllm_xargs": {"decoding": "fixed"}}
    with api.http.stream("POST", "/v1/completions", json=body, timeout=20) as reply:
        next(lines := reply.iter_lines())
        try:
            api.http.post("/reset_prefix_cache", params={"reset_running_requests": True})
            assert api.http.post("/pause", params={"mode": "wait"}).status_code == 200
            ends = sum('"finish_reason":"length"' in line for line in lines)  # while it is paused
        finally:
            api.http.post("/resume")
    assert ends == 16


def start_scoring(server, pool, **fields):
    def rows():
        return server.metric("vllm:dllm_rows_total", policy="score")

    before, url = rows(), f"{server.url}/v1/likelihood"
    reply = pool.submit(httpx.post, url, json=LONG_SCORING | fields, trust_env=False, timeout=120)
    wait_until(lambda: rows() > before)
    return reply


def test_scoring_that_a_pause_aborts_gets_a_503(one_api):
    with ThreadPoolExecutor() as pool:
        reply = start_scoring(one_api.server, pool, samples=4096)
        try:
            one_api.http.post("/pause", params={"mode": "abort"})
            assert reply.result().status_code == 503
        finally:
            one_api.http.post("/resume")


def test_scoring_finishes_in_a_graceful_stop():
    flags = "--dtype=float32", "--max-model-len=256", "--shutdown-timeout=60"
    with (
        local_server(checkpoint_path("tiny-llada"), *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        reply = start_scoring(server, pool, samples=400)  # more than the route submits at once
        os.kill(server.pid, signal.SIGTERM)
        assert reply.result().status_code == 200
        wait_until(lambda: not server.is_running())
