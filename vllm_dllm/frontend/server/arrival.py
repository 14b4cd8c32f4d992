"""Note what a parsed request asks for, on any route, before vLLM renders its prompt."""

import asyncio
from dataclasses import replace
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils import random_uuid

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.frontend.capacity import characters_in_the_context
from vllm_dllm.frontend.origin import Origin
from vllm_dllm.frontend.server.access import Tenant
from vllm_dllm.frontend.server.bodies import check_numbers, check_sizes
from vllm_dllm.frontend.server.exchange import Exchange, current_exchange
from vllm_dllm.frontend.server.request_fields import ROUTES, check_fields

# vLLM turns a Messages request into a chat request. This maps the chat's names to the client's.
_MESSAGES_NAMES = {"response_format": "output_config", "thinking_token_budget": "thinking"}
_PATHS = {model: path for path, model in ROUTES.items()}


async def note_arrival(serving: Any, request: Any, defaults: DecodingDefaults) -> None:
    """`serving` is the object of vLLM's that handles the route."""
    exchange = current_exchange.get()
    if tenant := exchange and exchange.tenant:
        _keep_to_the_tenant(request, tenant)
    alias = request.model if request.model in defaults.aliases else ""
    if exchange is None or exchange.bill is None:  # in run-batch, no gate has seen the body
        current_exchange.set(exchange := Exchange())
        _check_as_the_gate_does(serving, request, defaults.under(alias))
    else:
        exchange.bill.set_alias(alias)  # /invocations takes the model's name from a header
    renamed = _MESSAGES_NAMES if hasattr(serving, "create_messages") else {}
    origin = Origin.of_http(request, alias, renamed)
    if "max_tokens" not in (exchange.field_names or ()):
        origin = replace(origin, sent=origin.sent - {"max_tokens"})
    exchange.origin = replace(origin, customer=random_uuid(), tenant=tenant.tag if tenant else "")

    if hasattr(serving, "models"):
        exchange.model_name = request.model or serving.models.model_name()

    fields = vars(request)
    check_numbers(fields)
    _check_greedy_n(serving, fields)
    if fields.get("suffix") is not None:  # vLLM can only fold a suffix into the prompt
        request.vllm_xargs = {**(request.vllm_xargs or {}), "suffix": request.suffix}
        request.suffix = None
    if "label_token_ids" in fields:
        exchange.only_scores = True
        await asyncio.to_thread(_tokenize_items, request, serving.engine_client.get_tokenizer())


def _keep_to_the_tenant(request: Any, tenant: Tenant) -> None:
    request.model = tenant.check_model(request.model)
    if hasattr(request, "previous_response_id"):  # a response is stored under its request's id
        if request.previous_response_id:
            tenant.check_response(request.previous_response_id)
        request.request_id += tenant.tag


def _check_as_the_gate_does(serving: Any, request: Any, defaults: DecodingDefaults) -> None:
    extra = request.model_extra or {}
    sent = {name: value for name, value in request if name in {*request.model_fields_set, *extra}}
    tokenizer = cached_tokenizer_from_config(serving.model_config)
    check_sizes(sent, characters_in_the_context(serving.model_config.max_model_len, tokenizer))
    check_fields(_PATHS.get(type(request), ""), sent, defaults)


def _check_greedy_n(serving: Any, fields: dict[str, Any]) -> None:
    n = fields.get("n") or 1
    default = getattr(serving, "default_sampling_params", {}).get("temperature")
    if n > 1 and fields.get("temperature") is None and default == 0:
        raise RequestError(
            f"n is {n}, but this server decodes greedily by default, so the answers would all be "
            "the same. Send a temperature above 0.",
            "n",
        )


def _tokenize_items(request: Any, tokenizer: Any) -> None:
    """vLLM's /generative_scoring would do this on the event loop."""

    def tokens_of(text: Any, special: bool = False) -> Any:
        return tokenizer.encode(text, add_special_tokens=special) if isinstance(text, str) else text

    request.query = request.query and tokens_of(request.query, request.add_special_tokens)
    request.items = list(map(tokens_of, request.items))
