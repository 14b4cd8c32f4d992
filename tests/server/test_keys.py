"""A key opens only its own aliases, and nothing that runs the model is open without one."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from scripts.local_server import local_server
from tests.server.test_routes import CHAT, ROUTES, assert_refused, send
from tests.server.test_tenants import slow_trials, wait_until
from tests.support.servers import SORT, Api
from vllm_dllm.checkpoints import checkpoint_path

OPERATOR, RED, BLUE = "operators-secret", "reds-secret", "blues-secret"
ALIASES = {
    "red": {"api_keys": [RED]},
    "red-slow": {"api_keys": [RED], "decoding": "fixed"},
    "blue": {"api_keys": ["sha256:" + hashlib.sha256(BLUE.encode()).hexdigest()]},
}
OPEN = {"/health", "/ping", "/load", "/version", "/metrics", "/openapi.json", "/docs", "/redoc"}
NO_TOOLS = "{% for message in messages %}{{ message['content'] }}{% endfor %}"  # as LLaDA's


@pytest.fixture(scope="module")
def server():
    flags = [f"--api-key={OPERATOR}", f"--decoding-config={json.dumps({'aliases': ALIASES})}"]
    flags += ["--dtype=float32", "--max-model-len=256", "--block-size=16", "--enable-scale-out"]
    flags += ["--enable-prompt-tokens-details", f"--chat-template={NO_TOOLS}"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--enable-log-requests"]
    routes = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with local_server(checkpoint_path("tiny-sdar"), *flags, **routes) as running:
        yield running


def holder_of(key, server):
    api = Api("tiny-sdar", server)
    api.http.headers.update({"Authorization": f"Bearer {key}"} if key else {})
    return api


def test_only_probes_are_open_without_a_key(server):
    routes = re.findall(r"Route: (\S+), Methods: (.*)", server.log.read_text())
    assert {*ROUTES, "/pause"} <= {path for path, _ in routes}
    for key in (None, "wrong"):
        http = holder_of(key, server).http
        for path, methods in routes:
            method = "POST" if "POST" in methods else methods.split(", ")[0]
            status = http.request(method, re.sub(r"{.*?}", "x", path), content="{}").status_code
            assert status == (200 if path in OPEN else 401), path


@pytest.mark.parametrize("path", ROUTES)
def test_a_key_uses_only_its_own_aliases(server, path):
    red, operator = holder_of(RED, server), holder_of(OPERATOR, server)
    statuses = [send(red, path, model=name).status_code for name in (*ALIASES, "model", "none")]
    assert statuses == [200, 200, 404, 404, 404]
    assert {send(operator, path, model=name).status_code for name in ("blue", "model")} == {200}


def test_a_key_sees_only_its_own_aliases_and_changes_nothing(server):
    blue = holder_of(BLUE, server)
    assert [card["id"] for card in blue.http.get("/v1/models").json()["data"]] == ["blue"]
    unnamed = blue.post("/v1/completions", {"prompt": SORT.prompt, "max_tokens": 2})
    assert unnamed.json()["model"] == "blue"
    scored = {"prompts": "Sort", "continuations": [" 2"]}
    statuses = [blue.post("/v1/likelihood", scored | {"model": m}).status_code for m in ALIASES]
    assert statuses == [404, 404, 200]
    for path in ("/pause", "/reset_prefix_cache", "/collective_rpc", "/v1/load_lora_adapter"):
        assert blue.post(path, {}).status_code == 403
    client = anthropic.Anthropic(base_url=server.url, api_key=BLUE, max_retries=0)
    reply = client.messages.create(model="blue", messages=CHAT, max_tokens=64)
    assert reply.content[0].text == SORT.answer


def test_a_key_has_its_own_prefix_cache_and_stored_responses(server):
    def cached(key, model, **fields):
        reply = send(holder_of(key, server), "/v1/completions", model=model, prompt=ids, **fields)
        return (reply.json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    ids = list(range(30, 80))
    assert [cached(RED, "red"), cached(RED, "red-slow"), cached(BLUE, "blue")] == [0, 48, 0]
    assert cached(OPERATOR, "red") == 0

    red, blue = holder_of(RED, server), holder_of(BLUE, server)
    stored = send(red, "/v1/responses", model="red", store=True).json()["id"]
    assert [api.http.get(f"/v1/responses/{stored}").status_code for api in (red, blue)] == [
        200,
        404,
    ]
    assert send(blue, "/v1/responses", model="blue", previous_response_id=stored).status_code == 404


def test_no_key_is_in_a_log_a_metric_or_a_message(server):
    operator = holder_of(OPERATOR, server)
    texts = [operator.http.get(path).text for path in ("/metrics", "/server_info", "/v1/models")]
    texts.append(operator.http.get("/server_info", params={"config_format": "json"}).text)
    texts.append(send(holder_of(RED, server), "/v1/completions", model="blue").text)
    secrets = [OPERATOR, RED, BLUE, *(hashlib.sha256(k.encode()).hexdigest() for k in (RED, BLUE))]
    for text in (*texts, server.log.read_text()):
        assert [secret for secret in secrets if secret in text] == []


def test_tools_that_the_template_drops_are_refused(server):
    api, function = holder_of(OPERATOR, server), {"name": "sort", "parameters": {"type": "object"}}
    chat, tools = "/v1/chat/completions", [{"type": "function", "function": function}]
    assert_refused(send(api, chat, tools=tools), "template drops tools")
    flat = [{"type": "function", **function}]
    assert_refused(send(api, "/v1/responses", tools=flat), "template drops tools")
    call = {"id": "1", "type": "function", "function": {"name": "sort", "arguments": "{}"}}
    called = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done."}]
    called[1]["tool_call_id"] = "1"
    assert_refused(send(api, chat, messages=CHAT + called), "template drops tool_calls")


def test_grammars_outlive_the_processes_that_try_them(server):
    api = holder_of(OPERATOR, server)

    def choose(*choices):
        fields = {"structured_outputs": {"choice": choices}}
        return send(api, "/v1/completions", limit=16, **fields).json()["choices"][0]["text"]

    # A trial that is killed has met no limit, so its schema is tried again.
    properties = {f"field{index}": {"type": "integer"} for index in range(3000)}
    body = {"prompt": "Sort", "max_tokens": 1, "structured_outputs": {"json": {}}}
    body["structured_outputs"]["json"] = {"type": "object", "properties": properties}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(api.post, "/v1/completions", body)
        wait_until(lambda: slow_trials(server))
        (trial,) = slow_trials(server)
        forker = trial.parent()
        trial.kill()
        assert reply.result().status_code == 200
    forker.kill()
    assert choose("yes", "no") in ("yes", "no")
