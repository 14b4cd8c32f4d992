"""Check a request in the front end, where an error costs no other request anything."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils import random_uuid
from vllm.v1.engine import EngineCoreRequest

from vllm_dllm.config.sampling import Sampling, is_constrained
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import UNLIMITED_ROWS, parse_options
from vllm_dllm.decoding.presets import normalise
from vllm_dllm.frontend.blanks import BLANKS, Blanks
from vllm_dllm.frontend.capacity import (
    characters_in_the_context,
    positions_in_the_cache,
    rows_in_a_pass,
)
from vllm_dllm.frontend.origin import ORIGIN_KEY, Origin
from vllm_dllm.frontend.prediction import PREDICTION, predicted_text
from vllm_dllm.frontend.sampling_fields import refused_fields
from vllm_dllm.frontend.scored_requests import admit_copy, is_copy, prompt_scoring, salted
from vllm_dllm.policies.options import Flag
from vllm_dllm.scheduler.bounds import Bounds
from vllm_dllm.scheduler.layout import Layout

_LIVE = {"live": Flag(False)}
_VLLM_KEYS = {"kv_cache_report_mode", "session_id"}
# Without a connector vLLM ignores these, unless they are malformed.
_DROPPED_KEYS = {"kv_transfer_params", "ec_transfer_params", ORIGIN_KEY}


class RequestError(VLLMValidationError, ValueError):
    """HTTP 400 from the server, and a ValueError offline."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        VLLMValidationError.__init__(self, message, parameter=parameter)


@dataclass(frozen=True)
class Checked:
    origin: Origin
    defaults: DecodingDefaults  # with the alias's keys
    values: dict[str, Any] = field(default_factory=dict)
    suffix: list[int] = field(default_factory=list)
    prediction: list[int] = field(default_factory=list)
    stop_ids: list[int] = field(default_factory=list)
    """As sent. vLLM adds those of the checkpoint's generation config."""
    blanks: Blanks | None = None
    live: bool = False


def refuse(instead: Mapping[str, str]) -> None:
    """Raise one error for all of these fields, if there are any."""
    if instead:
        listed = "; nor ".join(f"{name} (instead, {advice})" for name, advice in instead.items())
        raise RequestError(f"This diffusion model does not take {listed}.", next(iter(instead)))


def check_params(
    params: SamplingParams, defaults: DecodingDefaults, tokenizer: Any, context: int
) -> Checked:
    """All that can be checked without the prompt."""
    origin = Origin.of_params(params)
    defaults = defaults.under(origin.alias)
    copy = is_copy(params)  # a masked copy of a scored text reads logprobs on any kind of model
    refuse(refused_fields(params, origin.sent, defaults.model.bidirectional and not copy))
    if copy:
        return Checked(origin, defaults)
    if not all(map(math.isfinite, (params.logit_bias or {}).values())):
        raise RequestError("logit_bias must hold finite numbers.", parameter="logit_bias")
    not_ours = {*_VLLM_KEYS, *_DROPPED_KEYS, *defaults.operator["application_keys"]}
    keys = {k: v for k, v in normalise(params.extra_args or {}).items() if k not in not_ours}
    tokenize = partial(_tokens_of, tokenizer=tokenizer, context=context)
    suffix, prediction = keys.pop("suffix", ""), keys.pop(PREDICTION, origin.prediction)
    with _naming(BLANKS):
        blanks = Blanks.parse(keys.pop(BLANKS), tokenize, context) if BLANKS in keys else None
    with _naming(None):
        live = parse_options({"live": keys.pop("live", False)}, _LIVE, "a request")["live"]
        values = defaults.resolve(keys, len(blanks.tokens) if blanks else params.max_tokens)
        predicted = "" if prediction is None else predicted_text(prediction)
    if live and params.output_kind == RequestOutputKind.FINAL_ONLY:
        raise RequestError("live needs a stream. Send stream too.", "live")
    if suffix != "" and not defaults.model.bidirectional:
        raise RequestError(
            "suffix needs a bidirectional model. This one is block-causal, and cannot see "
            "what follows a block.",
            parameter="suffix",
        )
    texts = tokenize("suffix", suffix), tokenize(PREDICTION, predicted)
    return Checked(origin, defaults, values, *texts, list(params.stop_token_ids), blanks, live)


@contextmanager
def _naming(parameter: str | None) -> Iterator[None]:
    """Turn any ValueError into a refusal."""
    try:
        yield
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(str(error), parameter) from None


def check_policy_runs(checked: Checked, failed_policies: Mapping[str, str]) -> None:
    if reason := failed_policies.get(name := checked.values.get("decoding", "")):
        raise RequestError(f"The policy {name} failed when the engine started: {reason}")


def _tokens_of(name: str, text: Any, tokenizer: Any, context: int) -> list[int]:
    if text == "":
        return []
    try:
        text.encode()
    except (AttributeError, UnicodeError):
        raise RequestError(f"{name} must be text.", parameter=name) from None
    if len(text) <= characters_in_the_context(context, tokenizer):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        if len(tokens) <= context:
            return tokens
    raise RequestError(f"{name} is longer than the context of {context} tokens.", parameter=name)


def with_a_start(prompt: Any, checked: Checked) -> Any:
    """An infill or `blanks` may begin the text. vLLM needs a prompt, so the start token stands for
    none."""
    is_empty = prompt == "" or (isinstance(prompt, dict) and prompt.get("prompt_token_ids") == [])
    if not (is_empty and (checked.suffix or checked.blanks)):
        return prompt
    return {**(prompt or {"type": "token"}), "prompt_token_ids": [checked.defaults.model.start_id]}


def admit(request: EngineCoreRequest, checked: Checked, config: VllmConfig, adapter: str) -> None:
    """Give the request its decoding, its family's stop tokens and its place in the prefix cache.
    `adapter` tells the weights of its LoRA adapter from others."""
    if request.resumable or request.prompt_embeds is not None:
        raise RequestError("Diffusion models do not support streaming input or prompt_embeds.")
    origin, defaults, values = checked.origin, checked.defaults, checked.values
    suffix, prediction, blanks = checked.suffix, checked.prediction, checked.blanks
    params = request.sampling_params
    customer = origin.customer or random_uuid()
    if origin.tenant or adapter or request.cache_salt:
        request.cache_salt = f"{origin.tenant}:{adapter}:{request.cache_salt or ''}"
    if is_copy(params):
        admit_copy(request, config, defaults, customer, origin.alias)
        return
    request.prompt_token_ids = defaults.model.left_open(request.prompt_token_ids)
    # vLLM limits `stop_token_ids` each time that it reads them, so the model's own stay out.
    params.all_stop_token_ids.update(defaults.model.end_ids)
    params.stop_token_ids = checked.stop_ids
    if blanks:
        with _naming(BLANKS):
            _make_room_for(blanks, request, checked, config)
    _stop_at(defaults.model.end_texts, params)
    scoring = prompt_scoring(request, config, defaults)
    layout = defaults.layout(
        values, len(request.prompt_token_ids), params.max_tokens, config.model_config.max_model_len
    )
    layout = blanks.laid_out(layout) if blanks else layout
    layout = _fit(layout, params, checked, config, scoring.rows if scoring else 0)
    if params.min_tokens > layout.max_tokens:
        raise RequestError(
            f"min_tokens must be at most {layout.max_tokens}, the room that is left."
        )
    params.max_tokens = layout.max_tokens
    if suffix and not params.detokenize and params.min_tokens < params.max_tokens:
        raise RequestError(
            "An infill is cut where its text reaches the suffix, so it needs detokenize. For a "
            "gap of an exact length, set min_tokens to max_tokens.",
            parameter="suffix",
        )
    # The worker keeps top_k in 32 bits.
    params.top_k = min(params.top_k, defaults.model.vocab_size)
    decoding = defaults.params(
        # The report carries a prediction's counts, and the canvas.
        values | {"report": True} if prediction or checked.live else values,
        layout,
        prediction,
        suffix=suffix,
        blanks=blanks.tokens if blanks else (),
        live=checked.live,
        customer=customer,
        alias=origin.alias,
        scoring=scoring,
        constrained=is_constrained(params),
        slow_grammar=origin.slow_grammar,
    )
    # The keys as they were typed stop here. The engine gets only their checked form.
    kept = {k: v for k, v in (params.extra_args or {}).items() if k in _VLLM_KEYS}
    params.extra_args = kept | decoding.as_extra_args()
    _check_something_is_allowed(Sampling.from_params(params), defaults.model)

    request.cache_salt = salted(request.cache_salt, layout.causal_cache)
    if scoring:  # it writes the prompt's keys twice, so it can share no page with another
        params.skip_reading_prefix_cache = True


def _make_room_for(blanks: Blanks, request: Any, checked: Checked, config: VllmConfig) -> None:
    """The list sets the answer's length, and nothing may end the answer before its last text."""
    params, origin, length = request.sampling_params, checked.origin, len(blanks.tokens)
    clashes = {
        "suffix": checked.suffix,
        PREDICTION: checked.prediction,
        "structured output, a required tool call or bad_words of several tokens": (
            is_constrained(params)
        ),
        "stop, unless its last item is open": params.stop and blanks.fixed_end == length,
    }
    if clash := next((name for name, given in clashes.items() if given), None):
        raise ValueError(f"blanks cannot be combined with {clash}.")
    blanks.check_stops(Sampling.from_params(params).ends_at)
    context = config.model_config.max_model_len
    around = len(request.prompt_token_ids) + len(checked.defaults.model.closing_ids)
    blanks.check_room(context - around, context)
    limits = {origin.max_tokens_name: origin.max_tokens if origin.states_max_tokens else None}
    if origin.customer:  # as in vLLM, only a server has this limit
        limits["max_new_tokens"] = config.model_config.get_diff_sampling_param().get("max_tokens")
    for name, limit in limits.items():
        if limit is not None and limit < length:
            raise ValueError(f"blanks makes an answer of {length} tokens, and {name} is {limit}.")
    params.max_tokens, params.min_tokens = length, max(params.min_tokens, blanks.fixed_end)


def _stop_at(end_texts: tuple[str, ...], params: SamplingParams) -> None:
    if end_texts and params.detokenize and not params.ignore_eos:
        params.stop = [*params.stop, *end_texts]
        if not params.include_stop_str_in_output:
            params.output_text_buffer_length = max(map(len, params.stop)) - 1


def _check_something_is_allowed(sampling: Sampling, model: ModelTraits) -> None:
    if not (sampling.allowed_ids or sampling.bad_words):
        return
    left = set(sampling.allowed(model.vocab_size)[: model.tokenizer_size].nonzero()[0].tolist())
    if not left - {model.mask_id, *(sampling.stop_ids if sampling.min_tokens else ())}:
        raise RequestError(
            "allowed_token_ids, bad_words and min_tokens leave no token that can be drawn.",
            parameter="allowed_token_ids",
        )


def _fit(
    asked: Layout, params: SamplingParams, checked: Checked, config: VllmConfig, scored_rows: int
) -> Layout:
    """Refuse what could never be served, or cut it to what can be if it or the operator allows."""
    origin, defaults, values = checked.origin, checked.defaults, checked.values
    suffix_length = len(checked.suffix) + len(defaults.model.closing_ids)
    answers, constrained = params.n, is_constrained(params)
    budget, pool = rows_in_a_pass(config), positions_in_the_cache(config)
    context, limit = asked.context, origin.max_tokens_name
    if checked.blanks:
        limit = "the length of blanks"
    step_cap, row_cap = defaults.operator["max_steps"], defaults.operator["max_rows"]

    def with_room_for(tokens: int) -> Layout:
        layout = replace(asked, max_tokens=tokens)
        if layout.bidirectional and (suffix_length or checked.blanks):  # it is the whole canvas
            gap_end = asked.prompt_length + tokens
            return replace(layout, context=gap_end, canvas=tokens, suffix_length=suffix_length)
        return layout

    def obstacle(tokens: int) -> str | None:
        layout = with_room_for(tokens)
        if (needed := asked.prompt_length + tokens + suffix_length) > context:
            return f"needs {needed} positions, and the context has room for {context}. " + (
                f"Lower {limit}, or shorten the prompt." if tokens > 1 else "Shorten the prompt."
            )
        bounds = Bounds(layout)
        if bounds.widest_window > budget:
            return (
                f"needs {bounds.widest_window} rows in one forward pass, and the budget is "
                f"{budget}. Ask for less, or raise --max-num-batched-tokens."
            )
        if bounds.positions > pool:
            return (
                f"needs {bounds.positions} positions of KV cache, and the cache has {pool}. "
                "Ask for less, or raise --kv-cache-memory-bytes."
            )
        if (steps := defaults.most_steps(values, layout, constrained)) > step_cap:
            advice = f"Lower {limit}." if tokens > 1 else "Choose a policy that takes fewer."
            return f"can take {steps} steps, and max_steps is {step_cap}. {advice}"
        if row_cap == UNLIMITED_ROWS:
            return None
        rows = answers * (scored_rows + defaults.most_rows(values, layout, constrained))
        if rows > row_cap:
            advice = _how_to_save_rows(layout, answers, limit)
            return f"can take {rows} rows, and max_rows is {row_cap}. {advice}"
        return None

    # As on any model in vLLM, an answer ends where the context does.
    tokens = max(1, min(asked.max_tokens, context - asked.prompt_length - suffix_length))
    if (reason := obstacle(tokens)) is None:
        return with_room_for(tokens)
    if checked.blanks:
        raise RequestError(f"With blanks, this request {reason}", BLANKS)
    lengths = range(1, min(tokens, context))
    longest = bisect_right(lengths, False, key=lambda length: bool(obstacle(length)))
    may_cut = origin.max_tokens is None or defaults.operator["clamp_max_tokens"]
    if longest and may_cut:
        return with_room_for(longest)
    if longest:
        raise RequestError(
            f"This request {reason} The largest {limit} that fits is {longest}.", limit
        )
    if may_cut or tokens == 1:
        raise RequestError(f"With an answer of one token, this request {obstacle(1)}")
    raise RequestError(f"This request {reason} It does not fit even if {limit} is 1.")


def _how_to_save_rows(layout: Layout, answers: int, limit: str) -> str:
    lower = [limit] * (layout.max_tokens > 1) + ["n"] * (answers > 1)
    if layout.bidirectional:
        lower += ["canvas", "block_length"]
    cache = ", use cache=dual" if layout.cache in ("none", "prefix") else ""
    return (
        f"Lower {' or '.join(lower)}{cache}, or shorten the prompt."
        if lower
        else "Shorten the prompt."
    )
