"""The real client libraries, asking the server for structured output and for tools."""

import re
import runpy
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.server.test_routes import assert_refused, send
from tests.support import ROOT

QUESTION = "Write as JSON: Ivy is 47, a nurse from Seoul who has a cat and likes golf."
MESSAGES = [{"role": "user", "content": QUESTION}]


class Visit(pydantic.BaseModel):
    """The toys never saw this shape."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Seoul", "東京"]


def tool(strict):
    function = {"name": "book", "parameters": Visit.model_json_schema(), "strict": strict}
    return {"type": "function", "function": function}


def test_the_example_parses_a_pydantic_model(api):
    example = runpy.run_path(str(ROOT / "examples/structured_output.py"))
    person = example["main"](api.server.url)
    assert (person.name, person.age, person.job) == ("Ivy", 47, "nurse")


def test_the_responses_route_parses_one(api):
    reply = api.client.responses.parse(
        model="model", input=QUESTION, text_format=Visit, max_output_tokens=96
    )
    assert isinstance(reply.output_parsed, Visit)


@pytest.mark.parametrize("choice", [{"type": "function", "function": {"name": "book"}}, "required"])
@pytest.mark.parametrize("strict", [True, None])
def test_a_forced_tool_call(api, choice, strict):
    reply = api.chat(QUESTION, tools=[tool(strict)], tool_choice=choice, max_tokens=128)
    call = reply.choices[0].message.tool_calls[0].function
    assert call.name == "book" and Visit.model_validate_json(call.arguments)


def test_a_forced_tool_call_on_the_responses_route(api):
    book = {"type": "function", **tool(True)["function"]}
    reply = api.client.responses.create(
        model="model", input=QUESTION, tools=[book], tool_choice="required", max_output_tokens=128
    )
    call = next(item for item in reply.output if item.type == "function_call")
    assert call.name == "book" and Visit.model_validate_json(call.arguments)


def test_a_tool_that_the_model_does_not_call_leaves_the_answer_alone(api):
    reply = api.chat(QUESTION, tools=[tool(True)], max_tokens=64)
    assert reply.choices[0].message.content == api.text(f"book {QUESTION}")


def test_the_labels_and_hints_of_agents_and_sdks_are_taken(api):
    codex = {"client_metadata": {"turn": "1"}, "prompt_cache_key": "a", "store": False}
    codex |= {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    codex |= {"tool_choice": "auto", "parallel_tool_calls": False, "text": {"verbosity": "low"}}
    hints = {
        "/v1/responses": codex,
        "/v1/chat/completions": {"verbosity": "low", "keep_alive": 60, "foo": ""},
        "/v1/messages": {"context_management": {"edits": []}, "metadata": {"user_id": "a"}},
    }
    for path, fields in hints.items():
        assert send(api, path, **fields).status_code == 200, path
    assert_refused(send(api, "/v1/responses", colour="red"), "list it in application_keys")


def test_anthropics_client_with_any_tool(api):
    client = anthropic.Anthropic(base_url=api.server.url, api_key="-", max_retries=0)
    book = {"name": "book", "input_schema": Visit.model_json_schema(), "strict": True}
    reply = client.messages.create(
        model="model", messages=MESSAGES, max_tokens=128, tools=[book], tool_choice={"type": "any"}
    )
    use = next(block for block in reply.content if block.type == "tool_use")
    assert use.name == "book" and Visit.model_validate(use.input)


def test_no_refused_token_is_streamed(api):
    extra = {"structured_outputs": {"regex": "[a-z]{30}"}, "presence_penalty": 0.1}
    for policy in api.policies:
        with api.complete(QUESTION, {"decoding": policy}, extra, stream=True) as stream:
            assert re.fullmatch("[a-z]{30}", "".join(chunk.choices[0].text for chunk in stream))


def test_a_dead_end_gets_its_reason(api):
    extra = {"structured_outputs": {"regex": "[0-9]+"}, "allowed_token_ids": [64]}
    with pytest.raises(openai.BadRequestError, match="No token of this model's vocabulary"):
        api.complete(QUESTION, extra=extra)
