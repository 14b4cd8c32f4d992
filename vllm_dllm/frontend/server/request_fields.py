"""Every field of every route that generates or scores: it is honoured, is a label, or is refused.

A test fails when one of vLLM's request models gains a field that is in no table here.
"""

from collections.abc import Collection, Mapping
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.generate.generative_scoring.serving import GenerativeScoringRequest
from vllm.entrypoints.openai.chat_completion.protocol import (
    BatchChatCompletionRequest,
    ChatCompletionRequest,
)
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.sampling_params import SamplingParams

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import decoding_keys
from vllm_dllm.frontend import sampling_fields
from vllm_dllm.frontend.admission import RequestError, refuse
from vllm_dllm.frontend.prediction import PREDICTION
from vllm_dllm.frontend.sampling_fields import BEAM_SEARCH_INSTEAD, Refusal, asks_for_something

_BATCH, _TOKENS, _INVOCATIONS = (
    "/v1/chat/completions/batch",
    "/inference/v1/generate",
    "/invocations",
)
ROUTES: dict[str, Any] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatCompletionRequest,
    _BATCH: BatchChatCompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": AnthropicMessagesRequest,
    _TOKENS: GenerateRequest,
    "/generative_scoring": GenerativeScoringRequest,
    _INVOCATIONS: None,  # it takes the body of a chat or of a completion
    "/v1/likelihood": None,  # ours, which forbids any other field
}

HONOURED = sampling_fields.HONOURED - {"watermarking"} | frozenset(
    # The prompt, and how it is rendered.
    """add_generation_prompt add_special_tokens chat_template chat_template_kwargs
    continue_final_message documents input instructions item_first items messages
    previous_response_id prompt query reasoning reasoning_effort suffix system token_ids
    truncate_prompt_tokens truncation truncation_side""".split()
    # The answer.
    + """label_token_ids max_completion_tokens max_output_tokens max_tool_calls output_config
    parallel_tool_calls reasoning_ended reasoning_parser_kwargs response_format sampling_params
    stop_sequences text thinking tool_choice tools vllm_xargs""".split()
    # The reply.
    + """apply_softmax background echo enable_response_messages include include_reasoning
    output_mode parse_context return_prompt_text return_token_ids return_tokens_as_token_ids
    return_weight_versions stream stream_options top_logprobs""".split()
    # The service.
    + "cache_salt model priority request_id session_id".split()
)
LABELS = frozenset(
    # Records and billing.
    """access_programs billing_policy client_metadata diagnostics metadata safety_identifier store
    user user_profile_id workspace_id""".split()
    # Caches and routing.
    + """betas cache_control cache_prompt fallback_credit_token fallbacks inference_geo keep_alive
    prompt_cache_key prompt_cache_options prompt_cache_retention server_timeout_minutes
    service_tier speed storage_routing""".split()
    # What a provider may do, and need not.
    + "context_management stream_options token_offsets verbosity".split()
)
"""Clients send these as labels or hints. An answer is right without them."""

_NO_MEDIA = "leave it out, as this model reads only text"
_NO_TRANSFER = "leave it out, as there is no transfer between engines"
_FOR_RENDER = "send it to the route's /render"
_NO_BEAMS = "leave it out, as there is no beam search"
REFUSED = sampling_fields.REFUSED | {
    "use_beam_search": Refusal(BEAM_SEARCH_INSTEAD),
    "best_of": Refusal(BEAM_SEARCH_INSTEAD, unset=1),
    "length_penalty": Refusal(_NO_BEAMS, unset=1),
    "early_stopping": Refusal(_NO_BEAMS),
    "guided_decoding_backend": Refusal("start the server with --structured-outputs-config"),
    "prompt_embeds": Refusal("send the prompt as text or token ids"),
    "previous_input_messages": Refusal("put the earlier messages in input"),
    "kv_transfer_params": Refusal(_NO_TRANSFER),
    "ec_transfer_params": Refusal(_NO_TRANSFER),
    "content_parts": Refusal(_NO_MEDIA),
    "features": Refusal(_NO_MEDIA),
    "media_io_kwargs": Refusal(_NO_MEDIA),
    "mm_processor_kwargs": Refusal(_NO_MEDIA),
    "mm_payload": Refusal(_NO_MEDIA, unset="tensors"),
    "encode_media_fragment": Refusal(_NO_MEDIA),
    "return_prompt_features": Refusal(_NO_MEDIA),
    "return_mm_kwargs": Refusal(_NO_MEDIA),
    "return_token_offsets": Refusal(_FOR_RENDER),
    "watermarking": Refusal("leave it out, as tokens are not drawn left to right"),
    "modalities": Refusal("leave it out, as this model writes only text", unset=["text"]),
    "functions": Refusal("send them as tools"),
    "function_call": Refusal("send tool_choice"),
}


def check_fields(path: str, fields: Mapping[str, Any], defaults: DecodingDefaults) -> None:
    """`fields` are as the client sent them. vLLM would drop those that it does not know."""
    if path == _INVOCATIONS and fields.keys() & {"messages", "prompt"}:
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    if ROUTES.get(path) is None:
        return
    asked = [
        name
        for name, value in fields.items()
        if value is not False and value != "" and asks_for_something(value, REFUSED.get(name))
    ]
    refuse({name: REFUSED[name].instead for name in asked if name in REFUSED})
    _refuse_unknown(path, asked, {*_known(path), *LABELS}, defaults)
    if path == _TOKENS and isinstance(params := fields.get("sampling_params"), dict):
        _refuse_unknown(path, params, SamplingParams.__struct_fields__, defaults)


def _known(path: str) -> set[str]:
    model = ROUTES[path]
    names = set(model.model_fields)
    if path == _BATCH:  # vLLM turns each conversation into a chat request
        names |= ChatCompletionRequest.model_fields.keys() - {"stream", "tools"}
    takes_predictions = "vllm_xargs" in names and model.model_config.get("extra") == "allow"
    return names | {PREDICTION} if takes_predictions else names


def _refuse_unknown(
    path: str, sent: Collection[str], known: Collection[str], defaults: DecodingDefaults
) -> None:
    for name in sent:
        key = name.strip().lower()
        if name in known or key in defaults.operator["application_keys"]:
            continue
        if path != "/generative_scoring" and key in decoding_keys():
            place = "sampling_params.extra_args" if path == _TOKENS else "vllm_xargs"
            raise RequestError(
                f'{name} is a decoding key, so send it as "{place}": {{"{name}": ...}}.', name
            )
        raise RequestError(
            f"{path} does not take the field {name!r:.80}. Leave it out, or have the operator "
            "list it in application_keys, which makes the server ignore it.",
            name[:80],
        )
