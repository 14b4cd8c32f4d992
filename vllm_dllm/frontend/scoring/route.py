"""POST /v1/likelihood: `vllm_dllm.score` on the server."""

import asyncio
from typing import Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict
from vllm import envs
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest
from vllm.entrypoints.serve.utils.api_utils import (
    load_aware_call,
    validate_json_request,
    with_cancellation,
)
from vllm.utils import random_uuid

from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.frontend.scoring.copies import Batch, Estimator, log_likelihood
from vllm_dllm.frontend.scoring.texts import DEFAULT_SAMPLES, Pair, checked_method, encode_pairs
from vllm_dllm.frontend.server.exchange import current_exchange
from vllm_dllm.frontend.worker_checks import WorkerChecks

router = APIRouter()
_COPIES_AT_ONCE = 128  # enough for a few passes, even of very short texts
Texts = str | list[int] | list[str | list[int]]


class LikelihoodRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    model: str | None = None
    prompts: Texts | None = None
    messages: list[dict[str, Any]] | None = None
    continuations: Texts | None = None
    samples: int = DEFAULT_SAMPLES
    seed: int = 0
    method: str | None = None
    guidance: float = 0.0
    cache_salt: str | None = None


class LikelihoodResponse(BaseModel):
    model: str
    method: str
    log_likelihoods: list[float]
    continuation_tokens: list[int]


@router.post(
    "/v1/likelihood",
    dependencies=[Depends(validate_json_request)],
    response_model=LikelihoodResponse,
)
@with_cancellation
@load_aware_call
async def create_likelihood(request: LikelihoodRequest, raw_request: Request) -> Any:
    serving = raw_request.app.state.openai_serving_completion
    if error := await serving._check_model(request):
        return JSONResponse(error.model_dump(), error.error.code)
    engine, adapter = serving.engine_client, serving._maybe_get_adapters(request)
    exchange, name = current_exchange.get(), f"likelihood-{random_uuid()}"
    assert exchange and exchange.origin and exchange.bill  # from the gate and the check above
    alias = exchange.origin.alias
    await WorkerChecks.of(engine).run_async(engine, adapter)

    await _render_messages(request, serving.online_renderer)
    # Tokenising and drawing masks would hold up every other client's stream.
    estimator, pairs = await asyncio.to_thread(_prepare, request, engine, alias)
    exchange.bill.add_prompt_tokens(sum(len(pair.tokens) for pair in pairs))
    batches = estimator.batches(pairs)
    totals: list[float] = []
    while batch := await asyncio.to_thread(next, batches, None):
        outputs = await _run(engine, batch, f"{name}-{len(totals)}", adapter, request.cache_salt)
        totals += map(log_likelihood, await asyncio.to_thread(batch.readings, outputs))
    response = LikelihoodResponse(
        model=alias or serving.models.model_name(adapter),
        method=estimator.method.name,
        log_likelihoods=totals,
        continuation_tokens=[len(pair.continuation) for pair in pairs],
    )
    return JSONResponse(response.model_dump(mode="json"))


async def _render_messages(request: LikelihoodRequest, renderer: Any) -> None:
    """They become the prompt, as on the chat route. A last one from the assistant is the
    continuation, unless the request has others."""
    if (request.prompts is None) == (request.messages is None):
        raise ValueError("Send either prompts or messages.")
    messages = request.messages or []
    if request.continuations is None and messages and messages[-1].get("role") == "assistant":
        request.continuations = messages.pop().get("content")
    if request.continuations is None:
        raise ValueError("Send continuations, or messages that end with the assistant's text.")
    if request.messages is not None:
        if not messages:
            raise ValueError("messages has no turn for the continuation to follow.")
        chat = TokenizeChatRequest(messages=messages)
        _, (rendered,) = await renderer.preprocess_chat(chat, chat.messages)
        request.prompts = rendered["prompt_token_ids"]


def _prepare(request: LikelihoodRequest, engine: Any, alias: str) -> tuple[Estimator, list[Pair]]:
    defaults = decoding_defaults(engine.vllm_config)
    assert defaults is not None
    defaults = defaults.under(alias)
    model, tokenizer = defaults.model, engine.renderer.get_tokenizer()
    method = checked_method(model, request.method, request.samples, request.seed, request.guidance)
    most = envs.VLLM_MAX_COMPLETION_PROMPTS
    for texts in (request.prompts, request.continuations):
        if isinstance(texts, list) and len(texts) > most and not isinstance(texts[0], int):
            raise ValueError(f"A request may hold {most} pairs, and this one has {len(texts)}.")
    pairs = encode_pairs(request.prompts, request.continuations, tokenizer, model)
    estimator = Estimator(engine.vllm_config, defaults, method)
    estimator.check(pairs)
    return estimator, pairs


async def _run(engine: Any, batch: Batch, name: str, adapter: Any, salt: str | None) -> list[Any]:
    """Only a few copies are in the engine at a time, so that sending them never holds up others.

    If the client leaves or one copy fails, vLLM aborts the copies as their tasks end.
    """
    outputs: list[Any] = [None] * len(batch.requests)
    unsent = enumerate(batch.inputs())

    async def run_in_turn() -> None:
        for index, (prompt, params) in unsent:
            prompt |= {"cache_salt": salt} if salt else {}
            results = engine.generate(prompt, params, f"{name}-{index}", lora_request=adapter)
            outputs[index] = [output async for output in results][-1]

    tasks = []
    try:
        for _ in range(min(len(outputs), _COPIES_AT_ONCE)):
            tasks.append(asyncio.create_task(run_in_turn()))
            await asyncio.sleep(0)
        await asyncio.gather(*tasks)
        return outputs
    finally:
        for task in tasks:
            task.cancel()
