"""Check a request in the front end, where an error costs no other request anything."""

from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from vllm_dllm.decoding import DecodingDefaults
from vllm_dllm.scheduler.ticket import Ticket
from vllm_dllm.scheduler.windows import Layout

_VLLM_KEYS = {"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"}
# Sampling parameters that we do not honour, each with the value that means "not asked for".
_UNSUPPORTED = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logprobs": None,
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


def check_params(params: SamplingParams, defaults: DecodingDefaults) -> dict[str, Any]:
    """Return the request's resolved decoding options."""
    for name, unset in _UNSUPPORTED.items():
        value = getattr(params, name)
        if value != unset and not (isinstance(value, list) and not value):
            raise RequestError(f"Diffusion models do not support {name}.", parameter=name)
    keys = {k: v for k, v in (params.extra_args or {}).items() if k not in _VLLM_KEYS}
    try:
        return defaults.resolve(keys)
    except ValueError as error:
        raise RequestError(str(error)) from None


def admit(
    request: EngineCoreRequest,
    values: dict[str, Any],
    defaults: DecodingDefaults,
    config: VllmConfig,
) -> None:
    """Give the request its ticket, its family's stop tokens and its place in the prefix cache."""
    if request.resumable:
        raise RequestError("Diffusion models do not support streaming input.")
    params, context = request.sampling_params, config.model_config.max_model_len
    layout = defaults.layout(values, len(request.prompt_token_ids), params.max_tokens, context)
    layout = _fit(layout, config)
    if params.min_tokens > layout.max_tokens:
        raise RequestError(
            f"min_tokens must be at most {layout.max_tokens}, the room that is left."
        )
    params.max_tokens = layout.max_tokens
    params.extra_args = {**(params.extra_args or {}), **Ticket(layout, values).as_extra_args()}

    ends = set(defaults.model.end_ids)
    params.all_stop_token_ids.update(ends)
    if not params.ignore_eos:
        params.stop_token_ids = sorted({*params.stop_token_ids, *ends} - {params.eos_token_id})
    params.__post_init__()  # it caches the set of stop tokens

    # Pages written under another attention pattern must hash differently.
    if layout.causal_cache or request.cache_salt:
        pattern = "causal" if layout.causal_cache else "block"
        request.cache_salt = f"{pattern}:{request.cache_salt or ''}"


def _fit(layout: Layout, config: VllmConfig) -> Layout:
    """Refuse what could never be scheduled. An answer with no limit is cut to what can be."""
    cache, scheduler = config.cache_config, config.scheduler_config
    budget = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    pool = (cache.num_gpu_blocks - 1) * cache.block_size  # vLLM keeps one page for itself
    context = layout.context - layout.spare_rows
    if layout.prompt_length >= context:
        raise RequestError(
            f"The prompt has {layout.prompt_length} tokens, and must have fewer than {context}: "
            f"verifying takes the last {layout.spare_rows} positions of the context."
        )
    if layout.prompt_length + layout.max_tokens >= context:
        room = min(context, pool - layout.spare_rows, budget if layout.bidirectional else context)
        context = room if room > layout.prompt_length else context
        layout = replace(layout, max_tokens=context - layout.prompt_length)
    layout = replace(layout, context=context)

    if layout.widest_window > budget:
        raise RequestError(
            f"This request needs {layout.widest_window} rows in one forward pass, and the "
            f"budget is {budget}. Ask for less, or raise --max-num-batched-tokens."
        )
    if (needed := layout.end + layout.spare_rows) > pool:
        raise RequestError(
            f"This request needs {needed} positions of KV cache, and the cache has {pool}. "
            "Ask for less, or raise --kv-cache-memory-bytes."
        )
    return layout
