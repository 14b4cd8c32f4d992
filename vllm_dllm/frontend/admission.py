"""Check a request in the front end, where an error costs no other request anything."""

import math
from bisect import bisect_right
from dataclasses import replace
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils import random_uuid
from vllm.v1.engine import EngineCoreRequest

from vllm_dllm.config.decoding import DecodingDefaults
from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.scheduler.windows import Layout

_VLLM_KEYS = {"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"}
# Sampling parameters that we do not honour, each with the value that means "not asked for".
_UNSUPPORTED = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logprob_token_ids": None,
    "prompt_logprobs": None,
    "prompt_logprob_token_ids": None,
    "structured_outputs": None,
    "allowed_token_ids": None,
    "bad_words": None,
    "thinking_token_budget": None,
    "trace_decode_token_ids": None,
}


class RequestError(VLLMValidationError, ValueError):
    """HTTP 400 from the server, and a ValueError offline."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        VLLMValidationError.__init__(self, message, parameter=parameter)


class Checked(NamedTuple):
    values: dict[str, Any]
    suffix: list[int]


def check_params(params: SamplingParams, defaults: DecodingDefaults, tokenizer: Any) -> Checked:
    """All that can be checked without the prompt."""
    for name, unset in _UNSUPPORTED.items():
        value = getattr(params, name)
        if value != unset and not (isinstance(value, list) and not value):
            raise RequestError(f"Diffusion models do not support {name}.", parameter=name)
    if not all(map(math.isfinite, (params.logit_bias or {}).values())):
        raise RequestError("logit_bias must hold finite numbers.", parameter="logit_bias")
    keys = {k: v for k, v in (params.extra_args or {}).items() if k not in _VLLM_KEYS}
    suffix = _suffix_tokens(keys.pop("suffix", ""), defaults, tokenizer)
    try:
        values = defaults.resolve(keys, params.max_tokens)
    except ValueError as error:
        raise RequestError(str(error)) from None
    if values["report"] and params.n > 1:
        raise RequestError("report describes one answer, so n must be 1.", parameter="n")
    return Checked(values, suffix)


def _suffix_tokens(text: Any, defaults: DecodingDefaults, tokenizer: Any) -> list[int]:
    if text == "":
        return []
    if not defaults.model.bidirectional:
        raise RequestError(
            "suffix needs a bidirectional model. This one is block-causal, and cannot see "
            "what follows a block.",
            parameter="suffix",
        )
    try:
        return tokenizer.encode(text.encode().decode(), add_special_tokens=False)
    except (AttributeError, UnicodeError):
        raise RequestError("suffix must be text.", parameter="suffix") from None


def admit(
    request: EngineCoreRequest, checked: Checked, defaults: DecodingDefaults, config: VllmConfig
) -> None:
    """Give the request its decoding, its family's stop tokens and its place in the prefix cache."""
    if request.resumable or request.prompt_embeds is not None:
        raise RequestError("Diffusion models do not support streaming input or prompt_embeds.")
    params, (values, suffix) = request.sampling_params, checked
    layout = defaults.layout(
        values, len(request.prompt_token_ids), params.max_tokens, config.model_config.max_model_len
    )
    layout = _fit(layout, len(suffix), values, defaults, config)
    if params.min_tokens > layout.max_tokens:
        raise RequestError(
            f"min_tokens must be at most {layout.max_tokens}, the room that is left."
        )
    params.max_tokens = layout.max_tokens
    decoding = DecodingParams(layout, values, suffix, customer=random_uuid())
    params.extra_args = {**(params.extra_args or {}), **decoding.as_extra_args()}

    ends = set(defaults.model.end_ids)
    params.all_stop_token_ids.update(ends)
    if not params.ignore_eos:
        params.stop_token_ids = sorted({*params.stop_token_ids, *ends} - {params.eos_token_id})
    params.__post_init__()  # it caches the set of stop tokens

    # Pages written under another attention pattern must hash differently.
    if layout.causal_cache or request.cache_salt:
        pattern = "causal" if layout.causal_cache else "block"
        request.cache_salt = f"{pattern}:{request.cache_salt or ''}"


def _fit(
    asked: Layout,
    suffix_length: int,
    values: dict[str, Any],
    defaults: DecodingDefaults,
    config: VllmConfig,
) -> Layout:
    """Refuse what could never be served. An answer with no limit is cut to what can be."""
    cache, scheduler = config.cache_config, config.scheduler_config
    budget = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    pool = (cache.num_gpu_blocks - 1) * cache.block_size  # vLLM keeps one page for itself
    context, step_cap = asked.context - asked.spare_rows, defaults.operator["max_steps"]

    def with_room_for(tokens: int) -> Layout:
        layout = replace(asked, max_tokens=tokens, context=context)
        if suffix_length:  # the canvas is exactly the gap
            gap_end = asked.prompt_length + tokens
            return replace(layout, context=gap_end, canvas=tokens, suffix_length=suffix_length)
        return layout

    def obstacle(tokens: int) -> str | None:
        layout = with_room_for(tokens)
        if (needed := asked.prompt_length + tokens + suffix_length) > context:
            kept = f" Verifying drafts takes {asked.spare_rows} more." if asked.spare_rows else ""
            return f"needs {needed} positions, and the context has room for {context}.{kept}"
        if layout.widest_window > budget:
            return (
                f"needs {layout.widest_window} rows in one forward pass, and the budget is "
                f"{budget}. Ask for less, or raise --max-num-batched-tokens."
            )
        if layout.positions > pool:
            return (
                f"needs {layout.positions} positions of KV cache, and the cache has {pool}. "
                "Ask for less, or raise --kv-cache-memory-bytes."
            )
        if (steps := defaults.most_steps(values, layout)) > step_cap:
            return f"can take {steps} steps, and max_steps is {step_cap}. Lower max_tokens."
        return None

    tokens = asked.max_tokens
    if asked.prompt_length + tokens >= asked.context:  # what vLLM makes of no max_tokens
        fitting = bisect_right(range(1, tokens + 1), False, key=lambda n: bool(obstacle(n)))
        tokens = max(1, fitting)
    if reason := obstacle(tokens):
        raise RequestError(f"This request {reason}")
    return with_room_for(tokens)
