"""Every public field of vLLM's `SamplingParams`, as honoured or refused.

A test fails when vLLM gains a field that is in neither table.
"""

from collections.abc import Collection
from typing import Any, NamedTuple


class Refusal(NamedTuple):
    instead: str
    """What to do instead."""
    unset: Any = None
    """The value that asks for nothing, as None and an empty list or object do."""
    sent_as: tuple[str, ...] = ()
    """The fields of an HTTP request from which vLLM derives this one, the likeliest first."""


HONOURED = frozenset(
    {
        # By the denoising step.
        "allowed_token_ids",
        "bad_words",
        "extra_args",
        "frequency_penalty",
        "logit_bias",
        "logprob_token_ids",
        "logprobs",
        "max_tokens",
        "min_p",
        "min_tokens",
        "presence_penalty",
        "repetition_penalty",
        "seed",
        "structured_outputs",
        "temperature",
        "top_k",
        "top_p",
        # On a block-causal model.
        "prompt_logprob_start",
        "prompt_logprobs",
        # By vLLM's own scheduler and front end, as for any model.
        "detokenize",
        "flat_logprobs",
        "ignore_eos",
        "include_stop_str_in_output",
        "n",
        "output_kind",
        "output_text_buffer_length",
        "repetition_detection",
        "skip_clone",
        "skip_reading_prefix_cache",
        "skip_special_tokens",
        "spaces_between_special_tokens",
        "stop",
        "stop_token_ids",
        "stream_interval",
        "watermarking",  # it applies only to an engine with a watermark, which does not start
    }
)

REFUSED = {
    "prompt_logprob_token_ids": Refusal("score each choice with vllm_dllm.score or /v1/likelihood"),
    "thinking_token_budget": Refusal(
        "limit the whole answer with max_tokens", sent_as=("thinking",)
    ),
    "trace_decode_token_ids": Refusal("put those tokens in the prompt"),
    "routed_experts_prompt_start": Refusal("leave it out, as no routing is returned", unset=0),
}
REFUSED_IF_BIDIRECTIONAL = {
    "prompt_logprobs": Refusal(
        "use vllm_dllm.score, or POST /v1/likelihood, since a bidirectional model has no "
        "left-to-right logprobs of a prompt",
        sent_as=("echo",),
    ),
}
BEAM_SEARCH_INSTEAD = "sample several answers with n and a temperature"


def refused_fields(
    params: Any, sent: Collection[str] = (), bidirectional: bool = False
) -> dict[str, str]:
    """What to do instead of each refused field that `params` sets, under its name among `sent`."""
    found, refusals = {}, REFUSED | (REFUSED_IF_BIDIRECTIONAL if bidirectional else {})
    for field, refusal in refusals.items():
        if asks_for_something(getattr(params, field, None), refusal):
            name = next((name for name in (field, *refusal.sent_as) if name in sent), field)
            found[name] = refusal.instead
    return found


def asks_for_something(value: Any, refusal: Refusal | None) -> bool:
    if value is None or (isinstance(value, list | dict) and not value):
        return False
    return refusal is None or refusal.unset is None or value != refusal.unset
