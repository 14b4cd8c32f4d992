"""Scoring through the server."""

import pytest
from tokenizers import Tokenizer

from tests.engine.test_startup import config_of
from tests.support.likelihoods import Definitions, close_to
from tests.support.servers import CONTEXT, SORT
from vllm_dllm.checkpoints import checkpoint_path


def likelihood(api, **body):
    return api.post("/v1/likelihood", {"prompts": SORT.prompt, **body})


def encode(api, text):
    return Tokenizer.from_file(str(checkpoint_path(api.name) / "tokenizer.json")).encode(text).ids


def test_the_server_scores_as_the_definitions_do(api):
    definitions = Definitions(config_of(api.name))
    prompt, answer = encode(api, SORT.prompt), encode(api, SORT.answer)
    continuations = [answer[:3], answer[5:8], []]
    reply = likelihood(api, continuations=continuations, method="bound", model="careful").json()
    expected = [definitions.bound(prompt, own) for own in continuations]
    assert reply.pop("log_likelihoods") == close_to(expected)
    assert reply == {"model": "careful", "method": "bound", "continuation_tokens": [3, 3, 0]}
    assert api.server.metric("vllm:dllm_rows_total", policy="score") > 0

    reply = likelihood(api, continuations=[SORT.answer, SORT.answer[::-1]], samples=8).json()
    assert reply["method"] == ("bound" if api.name == "tiny-llada" else "left_to_right")
    assert reply["log_likelihoods"][0] > reply["log_likelihoods"][1]


def test_messages_are_scored_under_the_chat_template(api):
    asked = [{"role": "user", "content": SORT.prompt}]
    prompt = api.post("/tokenize", {"messages": asked}).json()["tokens"]
    expected = likelihood(api, prompts=prompt, continuations="Sorted:").json()
    answered = [*asked, {"role": "assistant", "content": "Sorted:"}]
    for body in ({"messages": asked, "continuations": "Sorted:"}, {"messages": answered}):
        assert api.post("/v1/likelihood", body).json() == expected
    for body, named in (
        ({"messages": asked}, "Send continuations"),
        ({"messages": answered, "prompts": "a"}, "either prompts or messages"),
        ({"messages": answered[1:]}, "no turn"),
        ({"messages": [{"content": 1}], "continuations": "a"}, "messages"),
    ):
        reply = api.post("/v1/likelihood", body)
        assert reply.status_code == 400 and named in reply.text


def test_echo_has_logprobs_on_a_block_causal_model_alone(api):
    body = {"model": "model", "prompt": SORT.prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    reply = api.post("/v1/completions", body)
    if api.name == "tiny-llada":
        assert reply.status_code == 400 and "/v1/likelihood" in reply.json()["error"]["message"]
        return
    prompt, definitions = encode(api, SORT.prompt), Definitions(config_of(api.name))
    expected = [definitions.left_to_right(prompt[:i], [prompt[i]]) for i in range(1, len(prompt))]
    first, *others = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None and others == close_to(expected)
    chunks = list(api.complete(echo=True, logprobs=0, stream=True))
    assert chunks[0].choices[0].logprobs.token_logprobs[1 : len(prompt)] == close_to(expected)
    assert "".join(chunk.choices[0].text for chunk in chunks) == SORT.prompt + api.text()


def test_the_route_names_what_is_wrong(api):
    refused = [
        ({"continuations": [[5] * CONTEXT]}, 400, "the context has room for 256"),
        ({"continuations": SORT.answer, "method": "bound", "model": "quick"}, 400, "max_rows is"),
        ({"continuations": "a", "samples": 10**6}, 400, "samples must be"),
        ({"continuations": "a", "guidance": float("inf")}, 400, "guidance"),
        ({"continuations": "\ud800"}, 400, "continuations"),
        ({"continuations": [[-1]]}, 400, "token id -1"),
        ({"continuations": ["a"] * 1025}, 400, "1024 pairs"),
        ({"continuation": "a"}, 400, "continuation"),
        ({"continuations": "a", "model": "other"}, 404, "does not exist"),
    ]
    for body, status, cause in refused:
        reply = likelihood(api, **body)
        assert reply.status_code == status and cause in reply.json()["error"]["message"], body
    assert SORT.accepts(api.text())


def test_every_streamed_choice_echoes_the_prompts_logprobs(api):
    if api.name != "tiny-sdar":
        pytest.skip("only a block-causal model has them")
    ask = {"n": 16, "temperature": 0.8, "echo": True, "logprobs": 1, "max_tokens": 8}
    first_chunks = {}
    for chunk in api.complete(xargs={"decoding": "fixed"}, stream=True, **ask):
        first_chunks.setdefault(chunk.choices[0].index, chunk.choices[0].logprobs.token_logprobs)
    assert len(first_chunks) == 16
    assert [index for index, logprobs in first_chunks.items() if None in logprobs[1:]] == []
