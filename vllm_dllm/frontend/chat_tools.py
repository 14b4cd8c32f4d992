"""Refuse tools, or earlier calls of them, that a chat template would leave out of the prompt."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_dllm.frontend.admission import RequestError

_NAME = "vllm_dllm_probe"
_QUESTION = {"role": "user", "content": "Hello."}
_TOOL = {"name": _NAME, "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _NAME, "arguments": {}}}
_CALLED = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Done.", "tool_call_id": _CALL["id"]},
]


def check_tools_are_shown(
    render: Callable[..., str], conversation: Sequence[Any], tools: Sequence[Any] | None
) -> None:
    """`render(conversation, tools=...)` applies the request's template."""

    def drops(probe: list[Any], offered: Any) -> bool:
        try:
            return _NAME not in render(probe, tools=offered)
        except VLLMValidationError:  # it has rules for tools, so it knows of them
            return False

    if tools and drops([_QUESTION], [{"type": "function", "function": _TOOL}]):
        raise _refusal("tools", "tools")
    has_calls = any(message.get("tool_calls") for message in conversation)
    if has_calls and drops([_QUESTION, *_CALLED], tools):
        raise _refusal("tool_calls", "messages")


def _refusal(dropped: str, field: str) -> RequestError:
    return RequestError(
        f"The chat template drops {dropped}, so the model would never see them. Leave them out, "
        "or serve the model with a --chat-template that prints them.",
        field,
    )
