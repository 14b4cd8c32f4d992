"""Check the body of an HTTP request, on any route, before vLLM renders its prompt."""

import re
from typing import Any

from pydantic import BaseModel
from vllm.sampling_params import SamplingParams

from vllm_dllm.frontend.admission import RequestError, refuse
from vllm_dllm.frontend.sampling_fields import BEAM_SEARCH_INSTEAD, refused_fields

_SURROGATE = re.compile("[\ud800-\udfff]")


def check_body(request: BaseModel) -> None:
    fields = vars(request)
    for name in request.model_fields_set & fields.keys():
        if _holds_broken_text(fields[name]):
            raise RequestError(f"{name} holds half of a surrogate pair, which is not text.", name)
        if type(fields[name]) is int and not -(2**63) <= fields[name] < 2**63:
            raise RequestError(f"{name} must fit in 64 bits.", name)
    # Beam search sends one-token requests of its own, so no later check sees this one.
    if fields.get("use_beam_search"):
        refuse({"use_beam_search": BEAM_SEARCH_INSTEAD, **refused_fields(request)})


def _holds_broken_text(value: Any) -> bool:
    """JSON can spell it, and neither the tokenizer nor the engine's messages can carry it."""
    pending = [value]
    while pending:
        match pending.pop():
            case str(text) if not text.isascii() and _SURROGATE.search(text):
                return True
            case list(items):
                pending += (item for item in items if type(item) is not int)
            case dict(items):
                pending += (*items, *items.values())
            case BaseModel() as model:
                pending += vars(model).values()
            case SamplingParams() as params:
                pending += (params.stop, params.bad_words, params.extra_args)
    return False
