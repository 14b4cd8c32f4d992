"""On each of vLLM's generating routes, a request is honoured as sent or gets a 4xx at once."""

import json
import re
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from scripts.local_server import run_vllm
from tests.support.servers import ALIASES, CONTEXT, SORT
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.frontend.server import request_fields

CHAT = [{"role": "user", "content": SORT.prompt}]


class Route(NamedTuple):
    prompt: dict
    limit: str = "max_tokens"
    streams: tuple = (False, True)


ROUTES = {
    "/v1/completions": Route({"prompt": SORT.prompt}),
    "/v1/chat/completions": Route({"messages": CHAT}, "max_completion_tokens"),
    "/v1/chat/completions/batch": Route({"messages": [CHAT]}, streams=(False,)),
    "/v1/responses": Route({"input": SORT.prompt}, "max_output_tokens"),
    "/v1/messages": Route({"messages": CHAT}),
    "/invocations": Route({"messages": CHAT}),
    "/inference/v1/generate": Route({"token_ids": [5, 6, 7]}),
}
# The first only reads one token's logprobs. vLLM serves the others on its own list of models.
OTHER_ROUTES = {"/generative_scoring", "/v1/decisions", "/v1/systemone"}
NOT_GENERATING = (
    "likelihood|render|tokenize|count_tokens|cancel|ping|elastic_ep|abort|adapter"
    "|weight|sleep|wake_up|pause|resume|reset_|release_|collective_rpc|_engine"
)
EVERY_WAY = [(path, stream) for path, route in ROUTES.items() for stream in route.streams]


def send(api, path, stream=False, limit=4, model="model", **fields):
    fields = {ROUTES[path].limit: limit, **fields}
    if path == "/inference/v1/generate":
        fields["extra_args"] = fields.pop("vllm_xargs", None)
        fields = {"sampling_params": {"ignore_eos": True, **fields}}
    body = {"model": model, "stream": stream, **ROUTES[path].prompt, **fields}
    # /invocations reads the model's name from this header alone.
    return api.post(path, body, headers={"X-Amzn-SageMaker-Adapter-Identifier": model})


def assert_refused(response, cause):
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_no_route_is_left_out(api):
    posts = re.findall(r"Route: (\S+), Methods: .*POST", api.server.log.read_text())
    assert {p for p in posts if not re.search(NOT_GENERATING, p)} == {*ROUTES, *OTHER_ROUTES}
    assert ROUTES.keys() <= request_fields.ROUTES.keys()


@pytest.mark.parametrize(("path", "stream"), EVERY_WAY)
def test_a_route_honours_aliases_and_keys(api, path, stream):
    def passes():
        return api.server.metric("vllm:dllm_forward_passes_total", alias="careful", policy="fixed")

    before, own_keys = passes(), {"Trace_Id": "a"}
    assert_refused(send(api, path, stream, model="careful", vllm_xargs=own_keys), "'trace_id'")
    assert send(api, path, stream, limit=1, vllm_xargs=own_keys).status_code == 200
    response = send(api, path, stream, model="careful", vllm_xargs={"user_id": 1})
    assert response.status_code == 200 and "error" not in response.text.replace('"error":null', "")
    assert '"careful"' in response.text or path == "/inference/v1/generate"
    assert passes() - before == 4
    send(api, path, stream, model="careful", vllm_xargs={"tokens_per_step": 2})
    assert passes() - before in (6, 7)  # a block can end inside the answer


@pytest.mark.parametrize(("path", "stream"), EVERY_WAY)
def test_a_route_refuses_before_the_first_byte(api, path, stream):
    def ask(**fields):
        return send(api, path, stream, **fields)

    assert_refused(ask(vllm_xargs={"decoding": "nope"}), "Unknown decoding")
    assert_refused(ask(vllm_xargs={"trace_idd": "a"}), "Unknown option 'trace_idd'")
    assert_refused(ask(model="quick", vllm_xargs={"decoding": "asrd"}), "does not allow the dec")
    assert_refused(ask(model="quick", vllm_xargs={"max_rows": 10**6}), "Unknown option 'max_rows'")
    assert_refused(ask(model="quick", limit=200), f"max_rows is 3000. Lower {ROUTES[path].limit}")
    assert_refused(ask(vllm_xargs={"vllm_dllm_origin": "quick", "trace": 1}), "Unknown option")
    stop = "stop_sequences" if path == "/v1/messages" else "stop"
    assert ask(**{stop: ["\ud800"]}).status_code == 400
    assert ask(model="slow").status_code == 404
    place = "sampling_params.extra_args" if path == "/inference/v1/generate" else "vllm_xargs"
    assert_refused(ask(decoding="fixed"), f'decoding is a decoding key, so send it as \\"{place}')
    assert_refused(ask(max_token=3), "does not take the field 'max_token'")


def asking_for(schema, path):
    """The route's own way to ask for JSON."""
    named = {"name": "city", "schema": schema}
    if path == "/v1/responses":
        return {"text": {"format": {"type": "json_schema", **named}}}
    if path == "/v1/messages":
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    if path == "/inference/v1/generate":
        return {"structured_outputs": {"json": schema}, "ignore_eos": False}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def text_of(api, path, response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
    parts = [json.loads(line) for line in lines if line.startswith("{")]
    if path == "/v1/responses":
        return parts[-1].get("response", parts[-1])["output"][0]["content"][0]["text"]
    if path == "/v1/messages":
        blocks = parts[0].get("content") or [part.get("delta", {}) for part in parts]
        return "".join(block.get("text", "") for block in blocks)
    choices = [part["choices"][0] for part in parts]
    if path == "/inference/v1/generate":
        tokens = [token for choice in choices for token in choice["token_ids"]]
        tokenizer = AutoTokenizer.from_pretrained(checkpoint_path(api.name))
        return tokenizer.decode(tokens, skip_special_tokens=True)
    said = [choice.get("message") or choice.get("delta") or choice for choice in choices]
    return "".join(piece.get("content") or piece.get("text") or "" for piece in said)


@pytest.mark.parametrize(("path", "stream"), EVERY_WAY)
def test_a_route_honours_a_schema(api, path, stream):
    cities = {"type": "string", "enum": ["Seoul", "東京"]}
    response = send(api, path, stream, limit=32, **asking_for(cities, path))
    assert response.status_code == 200, response.text
    assert json.loads(text_of(api, path, response)) in cities["enum"]
    assert send(api, path, stream, **asking_for({"type": "town"}, path)).status_code == 400


def test_generative_scoring_takes_an_alias(api):
    body = {"model": "careful", "query": "Sort", "items": [" 2 1."], "label_token_ids": [5, 6]}
    reply = api.post("/generative_scoring", body).json()
    assert reply["model"] == "careful" and 0 <= reply["data"][0]["score"] <= 1


def test_aliases_are_listed(api):
    assert [model.id for model in api.client.models.list()] == ["model", *ALIASES]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_beam_search_is_refused_with_all_else_that_is(api, path):
    response = send(api, path, use_beam_search=True, n=2, thinking_token_budget=5)
    assert_refused(response, "use_beam_search (instead, sample several answers")
    assert_refused(response, "thinking_token_budget (instead, limit")


def test_a_field_is_never_dropped_in_silence(api):
    chat = "/v1/chat/completions"
    assert_refused(send(api, chat, prediction=42), "prediction must be text")
    assert_refused(send(api, chat, suffix="."), "suffix is a decoding key")
    assert_refused(send(api, "/v1/messages", prediction="a"), "prediction is a decoding key")
    assert_refused(send(api, chat, guided_json={"type": "object"}), "the field 'guided_json'")
    assert_refused(send(api, "/v1/completions", best_of=3), "best_of (instead, sample several")
    assert_refused(send(api, chat, n=3), "this server decodes greedily by default")
    assert send(api, "/v1/messages", colour="red").json()["type"] == "error"  # Anthropic's form
    harmless = {"best_of": 1, "store": True, "audio": None, "Trace_Id": "the operator's key"}
    assert send(api, chat, **harmless).status_code == 200


def test_an_answer_ends_where_the_context_does(api):
    for stream in (False, True):
        full = send(api, "/v1/completions", stream, prompt=[5] * CONTEXT)
        assert_refused(full, "The prompt fills the whole context")
    if api.name == "tiny-llada":
        ask = {"prompt": [5] * (CONTEXT - 24), "limit": 24, "suffix": " 1, 2, 3."}
        usage = send(api, "/v1/completions", **ask, ignore_eos=True).json()["usage"]
        assert usage["total_tokens"] <= CONTEXT
        exact = send(api, "/v1/completions", **ask, min_tokens=24)
        assert_refused(exact, "min_tokens")
    for limit in (24, 25):
        keys, endless = {"decoding": api.policies[-1]}, {"ignore_eos": True}
        reply = api.complete([5] * (CONTEXT - 24), keys, endless, max_tokens=limit)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (24, "length")


def test_max_rows_bounds_the_rows_that_run(api):
    def rows():
        return api.server.metric("vllm:dllm_rows_total", alias="quick")

    modes = [{"cache": mode, "block_length": 8} for mode in ("none", "prefix", "dual")]
    for keys in modes if api.name == "tiny-llada" else [{}]:
        ask = {
            "model": "quick",
            "vllm_xargs": {"decoding": "fixed", "lookahead": 0, **keys},
            "ignore_eos": True,
        }
        ask |= {"prompt": [9] * 16, "limit": 16, "temperature": 1, "cache_salt": "rows"}
        refusal = send(api, "/v1/completions", n=100, **ask).text
        assert "Lower max_tokens or n" in refusal
        before = rows()
        assert send(api, "/v1/completions", **ask).status_code == 200
        assert f"can take {100 * (rows() - before):.0f} rows" in refusal

    endless = send(api, "/v1/chat/completions", limit=None, model="quick", ignore_eos=True).json()
    assert 32 <= endless["usage"]["completion_tokens"] < 200


def test_no_field_gives_a_500(api):
    if api.name != "tiny-sdar":
        pytest.skip("once is enough")
    schemas = api.http.get("/openapi.json").json()["components"]["schemas"]
    names = {
        "/v1/completions": "CompletionRequest",
        "/v1/chat/completions": "ChatCompletionRequest",
        "/v1/responses": "ResponsesRequest",
        "/v1/messages": "AnthropicMessagesRequest",
    }
    odd = {
        "integer": [-1, 2**63 - 1, 2**70],
        "number": [float("nan"), 1e300],
        "string": ["\ud800", ""],
        "array": [["\ud800"], [-1], [2**70]],
        "object": [{"\ud800": 1}, {"kv_transfer_params": "a"}, {"1": float("inf")}],
        "boolean": [True],
    }
    failures = []
    for path, name in names.items():
        for field, schema in schemas[name]["properties"].items():
            kinds = {option.get("type") for option in schema.get("anyOf", [schema])}
            for value in (value for kind in kinds for value in odd.get(kind, ())):
                body = {"model": "model", ROUTES[path].limit: 1, **ROUTES[path].prompt}
                body |= {"stream": True, "vllm_xargs": {"decoding": "threshold", "threshold": 0}}
                response = api.post(path, body | {field: value})
                cut = response.is_success and re.search(r'"error": ?\{', response.text)
                if response.is_server_error or cut:
                    failures.append((path, field, value, response.text[:200]))
    assert failures == []
    assert api.text() == SORT.answer


def test_run_batch_serves_aliases(tmp_path):
    asks = [("careful", 64), ("quick", 64), ("quick", 900), ("quick", 2**70), ("cut", 8)]
    integers = {f"field{index}": {"type": "integer"} for index in range(2000)}
    with (tmp_path / "in").open("w") as file:
        for index, (model, limit) in enumerate(asks):
            body = {"model": model, "messages": CHAT, "max_tokens": limit}
            if model == "cut":
                body["structured_outputs"] = {"json": {"type": "object", "properties": integers}}
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body}), file=file)
    flags = [f"--model={checkpoint_path('tiny-sdar')}", "--dtype=float32"]
    flags += [f"--decoding-config={json.dumps({'aliases': ALIASES})}"]
    run_vllm("run-batch", f"--input-file={tmp_path}/in", f"--output-file={tmp_path}/out", *flags)
    lines = (tmp_path / "out").read_text().splitlines()
    *served, refused, too_large, too_slow = map(json.loads, lines)
    bodies = [line["response"]["body"] for line in served]
    assert [body["model"] for body in bodies] == ["careful", "quick"]
    assert {body["choices"][0]["message"]["content"] for body in bodies} == {SORT.answer}
    assert "max_rows is 3000" in str(refused["error"])
    assert "max_tokens must fit in 64 bits" in str(too_large["error"])
    assert "max_grammar_seconds" in str(too_slow["error"])
