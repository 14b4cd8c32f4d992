"""Admit the requests that score text: `prompt_logprobs`, and the copies that `score` sends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import VllmConfig

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.frontend.capacity import positions_in_the_cache, rows_in_a_pass
from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.scheduler.scoring import Scoring

COPY_KEY = "vllm_dllm_copy"
STATS_NAME = "score"  # in the metrics, where a policy's name would be


@dataclass(frozen=True)
class Copy:
    """One masked copy of a scored text, whose tokens but `last_token` are the request's prompt.

    It travels in `extra_args` as an object, which a client's JSON cannot forge.
    """

    positions: Sequence[int]
    targets: Sequence[int]
    last_token: int
    masks: bool = False  # or else the positions are read left to right
    guidance: float = 0.0
    prompt_length: int = 0


def is_copy(params: Any) -> bool:
    return isinstance((params.extra_args or {}).get(COPY_KEY), Copy)


def scoring_of(copy: Copy, length: int, config: VllmConfig, defaults: DecodingDefaults) -> Scoring:
    model, context = defaults.model, config.model_config.max_model_len
    origin = 0
    if not copy.masks:
        block, reach = 0, length
    elif model.bidirectional:
        block = reach = length
    else:
        block = defaults.resolve({})["block_length"]
        origin = copy.prompt_length if model.pattern.blocks_follow_prompt else 0
        reach = max(length, min(length + (origin - length) % block, context))
    return Scoring(
        copy.positions,
        copy.targets,
        length,
        copy.last_token,
        model.pattern.shifts_tokens,
        block,
        reach,
        guidance=copy.guidance,
        prompt_length=copy.prompt_length,
        origin=origin,
    )


def prompt_scoring(request: Any, config: VllmConfig, defaults: DecodingDefaults) -> Scoring | None:
    """What a generating request's `prompt_logprobs` ask for, if anything."""
    params, prompt = request.sampling_params, request.prompt_token_ids
    if params.prompt_logprobs is None or len(prompt) < 2:
        return None
    first = 1 + (params.prompt_logprob_start or 0)
    copy = Copy(list(range(first, len(prompt))), prompt[first:], prompt[-1])
    return replace(scoring_of(copy, len(prompt), config, defaults), generates=True)


def check_room(scoring: Scoring, config: VllmConfig, name: str) -> None:
    context = config.model_config.max_model_len
    budget, pool = rows_in_a_pass(config), positions_in_the_cache(config)
    if scoring.length > context:
        raise ValueError(
            f"{name} has {scoring.length} tokens, and the context has room for {context}."
        )
    if scoring.narrowest_pass > budget:
        raise ValueError(
            f"{name} needs {scoring.narrowest_pass} rows in one forward pass, and the budget is "
            f"{budget}. Shorten it, or raise --max-num-batched-tokens."
        )
    if scoring.reach > pool:
        raise ValueError(
            f"{name} needs {scoring.reach} positions of KV cache, and the cache has "
            f"{pool}. Shorten it, or raise --kv-cache-memory-bytes."
        )


def admit_copy(
    request: Any, config: VllmConfig, defaults: DecodingDefaults, customer: str, alias: str
) -> None:
    """It checks nothing, since `check_room` has passed the text that this is a copy of."""
    params, known = request.sampling_params, len(request.prompt_token_ids)
    scoring = scoring_of(params.extra_args[COPY_KEY], known + 1, config, defaults)
    # It generates nothing, but the scheduler reads every request's size from a layout.
    if defaults.model.bidirectional:
        layout = Layout(known, 1, scoring.reach, 1, 1, blocks_follow_prompt=True, cache="none")
    else:
        block = defaults.resolve({})["block_length"]
        layout = Layout(known, 1, scoring.reach, block, block, scoring.shifted)
    values = {"decoding": STATS_NAME, "report": False}
    decoding = DecodingParams(layout, values, customer=customer, alias=alias, scoring=scoring)
    params.extra_args = decoding.as_extra_args()
    params.prompt_logprob_start, params.skip_reading_prefix_cache = scoring.reusable, False
    request.cache_salt = salted(request.cache_salt, causal=not scoring.block)


def salted(salt: str | None, causal: bool) -> str | None:
    """Pages written under another attention pattern must hash differently."""
    if causal or salt:
        return f"{'causal' if causal else 'block'}:{salt or ''}"
    return None
