"""What a client sent, which vLLM has forgotten by the time it checks the request."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vllm_dllm.frontend.prediction import PREDICTION

ORIGIN_KEY = "vllm_dllm_origin"
# The names for an answer's limit. Messages sets both of the first two, and chat prefers the second.
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_VLLMS_DEFAULT = 16
_ASKS_FOR_NOTHING = (None, "auto", "none")


@dataclass(frozen=True)
class Origin:
    """It travels in `extra_args` as an object, which a client's JSON cannot forge."""

    max_tokens: int | None
    """As sent. vLLM replaces a limit that is missing or too long with the context's room."""
    max_tokens_name: str = "max_tokens"
    alias: str = ""
    sent: frozenset[str] = frozenset()
    """The names of the request's fields that ask for something."""
    customer: str = ""
    """The same for all the prompts and answers of one HTTP request, which are shared out as one."""
    tenant: str = ""
    """The tag of the key's holder, who has a prefix cache of their own."""
    slow_grammar: bool = False
    """Its trial showed that its grammar takes long to compile."""
    prediction: Any = None
    """OpenAI's field, which vLLM does not know."""

    @property
    def states_max_tokens(self) -> bool:
        """Offline, a limit that equals vLLM's default cannot be told from none."""
        return self.max_tokens_name in self.sent or self.max_tokens not in (None, _VLLMS_DEFAULT)

    @classmethod
    def of_http(cls, request: Any, alias: str, renamed: Mapping[str, str]) -> "Origin":
        """`request` is the body of any route, in which vLLM has `renamed` some fields."""
        fields = vars(request)
        sent = frozenset(
            renamed.get(name, name)
            for name in request.model_fields_set & fields.keys()
            if fields[name] is not False and fields[name] not in _ASKS_FOR_NOTHING
        )
        origin = cls(None, alias=alias, prediction=(request.model_extra or {}).get(PREDICTION))
        if "sampling_params" in fields:  # the route that takes token ids
            given = request.is_sampling_param_provided("max_tokens")
            return replace(origin, max_tokens=request.sampling_params.max_tokens if given else None)
        limits = {name: fields[name] for name in _LIMITS if fields.get(name) is not None}
        if not limits:
            return replace(origin, sent=sent)
        limit = limits.get("max_completion_tokens", next(iter(limits.values())))
        name = next(name for name in limits if limits[name] == limit)
        return replace(origin, max_tokens=limit, max_tokens_name=name, sent=sent)

    @classmethod
    def of_params(cls, params: Any) -> "Origin":
        """Offline there is no HTTP request, and the `SamplingParams` are as the user wrote them."""
        attached = (params.extra_args or {}).get(ORIGIN_KEY)
        return attached if isinstance(attached, cls) else cls(params.max_tokens)

    def attach_to(self, params: Any) -> None:
        params.extra_args = {**(params.extra_args or {}), ORIGIN_KEY: self}
