"""DiffusionGemma's small random copy, through the server and with Gemma 4's parsers."""

import json

import httpx
import pytest

from scripts.local_server import local_server
from tests.server.test_reports import events_of
from tests.support.small_gemma import CANVAS

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="class")
def http(gemma):
    keys = {"max_denoising_steps": 4, "aliases": {"exact": {"decoding": "s2d2"}}}
    flags = ["--decoding=renoise", f"--decoding-config={json.dumps(keys)}", "--dtype=float32"]
    flags += ["--max-model-len=512", "--max-num-seqs=4", "--kv-cache-memory-bytes=32M"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=gemma4", "--reasoning-parser=gemma4"]
    flags += ['--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}']
    with (
        local_server(gemma, *flags) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client,
    ):
        yield client


def choice_of(http, path, body):
    reply = http.post(path, json=body)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]


class TestServer:
    def test_a_seed_fixes_the_answer_and_an_alias_its_policy(self, http):
        body = {"prompt": "Hello", "max_tokens": 12, "ignore_eos": True, "logprobs": 2}
        body |= {"vllm_xargs": {"report": True}}
        first, again, other = (choice_of(http, COMPLETIONS, body | {"seed": n}) for n in (1, 1, 2))
        assert first["text"] == again["text"] != other["text"]
        assert len(first["logprobs"]["token_logprobs"]) == 12
        exact = choice_of(http, COMPLETIONS, body | {"model": "exact"})
        assert max(first["decoding_report"]["fixed_at"]) == 7  # two blocks of four steps
        assert exact["decoding_report"]["fixed_at"] == [*range(12)]

    def test_a_greedy_answer_needs_no_seed_to_repeat(self, http):
        body = {"prompt": "Hello", "max_tokens": 12, "ignore_eos": True, "temperature": 0}
        assert len({choice_of(http, COMPLETIONS, body)["text"] for _ in range(3)}) == 1

    def test_a_schema_is_kept(self, http):
        wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
        message = choice_of(http, CHAT, HELLO | {"response_format": wanted, "seed": 1})["message"]
        assert json.loads(message["content"])["city"] in ("Oslo", "Lima")

    def test_blanks_are_filled_and_its_parser_finds_the_thought(self, http):
        keys = {"blanks": ["<|channel>thought\nAsk.<channel|>S", 3, "."]}
        (letter,) = http.post("/tokenize", json={"prompt": "o"}).json()["tokens"]
        body = HELLO | {"allowed_token_ids": [letter], "vllm_xargs": keys}
        message = choice_of(http, CHAT, body)["message"]
        assert (message["reasoning"], message["content"]) == ("Ask.", "Sooo.")

    @pytest.mark.parametrize("choice", ["required", NAMED])
    def test_a_required_call_has_its_schema(self, http, choice):
        body = HELLO | {"tools": TOOLS, "tool_choice": choice, "seed": 1, "max_tokens": 60}
        # Random weights would think, or write spaces, for ever.
        (start,) = http.post("/tokenize", json={"prompt": "<|tool_call>"}).json()["tokens"]
        blank = http.post("/tokenize", json={"prompt": " \t\n\r"}).json()["tokens"]
        body["logit_bias"] = {start: 100} | dict.fromkeys(blank, -100)
        body["parallel_tool_calls"] = False
        called = choice_of(http, CHAT, body)["message"]["tool_calls"][0]["function"]
        assert called["name"] == "weather"
        assert json.loads(called["arguments"])["city"] in ("Oslo", "Lima")

    def test_a_live_stream_shows_each_step_and_ends_as_the_plain_answer(self, http):
        body = {"prompt": "Hello", "max_tokens": CANVAS, "ignore_eos": True, "seed": 3}
        live = body | {"stream": True, "vllm_xargs": {"live": True}}
        choices = [chunk["choices"][0] for chunk in events_of(http.post(COMPLETIONS, json=live))]
        assert "".join(own["text"] for own in choices) == choice_of(http, COMPLETIONS, body)["text"]
        assert sum(bool(own.get("canvas")) for own in choices) >= 3

    def test_an_image_gets_a_400(self, http):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        reply = http.post(CHAT, json={"messages": [{"role": "user", "content": [image]}]})
        assert reply.status_code == 400 and "vLLM's own path" in reply.text
