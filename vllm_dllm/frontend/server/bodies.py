"""The limits on what a request's body may hold. docs/tenants.md lists them."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from vllm_dllm.frontend.admission import RequestError

MAX_TEXT_CHARS = 1 << 20
"""Of any one text, unless the context can hold more."""
MAX_GRAMMAR_CHARS = 1 << 20
MAX_WORD_CHARS = 4096
MAX_VALUES = 100_000
"""In the whole body. Numbers are not counted, since token ids are cheap to check."""
MAX_MESSAGES = 4096
MAX_PROMPTS_TIMES_N = 1024

# vLLM bounds a prompt before it tokenizes it. It does not bound these.
_TOKENIZED = {"suffix", "prediction", "query", "items", "prompts", "continuations"}
_WORDS = {"stop", "stop_sequences", "bad_words"}
_GRAMMARS = {"structured_outputs", "response_format", "tools", "text", "output_config"}
_NESTED = ("sampling_params", "vllm_xargs", "extra_args")
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_sizes(fields: Mapping[str, Any], context_chars: int) -> None:
    """`context_chars` is the length past which no text can fit in the context."""
    _check_fields(fields, context_chars, MAX_VALUES)
    for name in ("messages", "input", "items"):
        if isinstance(fields.get(name), list) and len(fields[name]) > MAX_MESSAGES:
            raise RequestError(
                f"{name} has {len(fields[name])} entries, and the limit is {MAX_MESSAGES}.", name
            )


def check_numbers(fields: Mapping[str, Any]) -> None:
    """`fields` are a parsed request's, since a client may write a number as a string or a float."""
    for name, value in fields.items():
        _check_width(name, value)
    n, prompt = (
        getattr(fields.get("sampling_params"), "n", fields.get("n")) or 1,
        fields.get("prompt"),
    )
    is_many = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
    prompts = len(fields["prompt"]) if is_many else 1  # vLLM limits this count by itself
    if n > 1 and n * prompts > MAX_PROMPTS_TIMES_N:
        raise RequestError(
            f"n asks for {n * prompts} answers in all, and the limit is {MAX_PROMPTS_TIMES_N}.", "n"
        )


def _check_fields(fields: Mapping[str, Any], context_chars: int, room: int) -> int:
    """Returns how much is left of the `room` for values."""
    if len(fields) > room:
        raise RequestError(f"The body holds more than {MAX_VALUES} values.")
    room -= len(fields)
    for name, value in fields.items():
        if len(name) > MAX_WORD_CHARS or _SURROGATE.search(name):
            raise RequestError(f"{name[:80]!a} cannot be the name of a field.")
        if name in _NESTED and isinstance(value, dict):
            rest = {key: each for key, each in value.items() if key not in _NESTED}
            room = _check_fields(rest, context_chars, room)
            for inner in value.keys() - rest.keys():  # deeper than this, no route nests them
                room = _check_value(inner, value[inner], context_chars, room)
        else:
            room = _check_value(name, value, context_chars, room)
    return room


def _check_width(name: str, value: Any) -> None:
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise RequestError(f"{name} must fit in 64 bits.", name)


def _check_value(name: str, value: Any, context_chars: int, room: int) -> int:
    _check_width(name, value)
    longest = MAX_WORD_CHARS if name in _WORDS else max(MAX_TEXT_CHARS, context_chars)
    pending, chars = [value], 0
    while pending:
        parts: list[Any] = []
        match pending.pop():
            case str(text):
                _check_text(name, text, longest, context_chars)
                chars += len(text)
            case list(items):
                parts = [item for item in items if type(item) not in (int, float)]
            case dict(items) if name == "logit_bias":  # it may name every token
                _check_text(name, "".join(items), 8 * MAX_TEXT_CHARS, context_chars)
            case dict(items):
                parts = [*items, *items.values()]
            case BaseModel() as model:
                parts = list(vars(model).values())
        if (room := room - len(parts)) < 0:
            raise RequestError(f"With {name}, the body holds more than {MAX_VALUES} values.", name)
        pending += parts
    if name in _GRAMMARS and chars > MAX_GRAMMAR_CHARS:
        raise RequestError(
            f"{name} has {chars} characters, and the limit is {MAX_GRAMMAR_CHARS}.", name
        )
    return room


def _check_text(name: str, text: str, longest: int, context_chars: int) -> None:
    # A prediction's object holds a few short words of its own.
    if name in _TOKENIZED and len(text) > max(context_chars, len("content")):
        raise RequestError(f"{name} is longer than the context.", name)
    if len(text) > longest:
        raise RequestError(
            f"{name} holds a text of {len(text)} characters, and the limit is {longest}.", name
        )
    # JSON can spell it, and neither the tokenizer nor the engine's messages can carry it.
    if not text.isascii() and _SURROGATE.search(text):
        raise RequestError(f"{name} holds half of a surrogate pair, which is not text.", name)
