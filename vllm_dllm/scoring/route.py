"""POST /v1/likelihood: `vllm_dllm.score` on the server."""

import asyncio
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict
from vllm import envs
from vllm.entrypoints.serve.utils.api_utils import (
    load_aware_call,
    validate_json_request,
    with_cancellation,
)
from vllm.utils import random_uuid

from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.frontend.origin import Origin, current_origin
from vllm_dllm.scoring.copies import Batch, Estimator, log_likelihood
from vllm_dllm.scoring.texts import DEFAULT_SAMPLES, Pair, checked_method, encode_pairs

router = APIRouter()
Texts = str | list[int] | list[str | list[int]]


class LikelihoodRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    model: str | None = None
    prompts: Texts
    continuations: Texts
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
    origin, name = current_origin.get(), f"likelihood-{random_uuid()}"
    assert origin is not None  # the check of the model notes it
    current_origin.set(replace(origin, customer=name))

    # Tokenising and drawing masks would hold up every other client's stream.
    estimator, pairs = await asyncio.to_thread(_prepare, request, engine, origin)
    batches = estimator.batches(pairs)
    totals: list[float] = []
    while batch := await asyncio.to_thread(next, batches, None):
        outputs = await _run(engine, batch, f"{name}-{len(totals)}", adapter, request.cache_salt)
        totals += map(log_likelihood, await asyncio.to_thread(batch.readings, outputs))
    response = LikelihoodResponse(
        model=serving.models.model_name(adapter),
        method=estimator.method.name,
        log_likelihoods=totals,
        continuation_tokens=[len(pair.continuation) for pair in pairs],
    )
    return JSONResponse(response.model_dump(mode="json"))


def _prepare(
    request: LikelihoodRequest, engine: Any, origin: Origin
) -> tuple[Estimator, list[Pair]]:
    defaults = decoding_defaults(engine.vllm_config)
    assert defaults is not None
    defaults = defaults.aliases[origin.alias] if origin.alias else defaults
    model, tokenizer = defaults.model, engine.renderer.get_tokenizer()
    method = checked_method(model, request.method, request.samples, request.seed, request.guidance)
    pairs = encode_pairs(request.prompts, request.continuations, tokenizer, model.vocab_size)
    if len(pairs) > (most := envs.VLLM_MAX_COMPLETION_PROMPTS):
        raise ValueError(f"A request may hold {most} pairs, and this one has {len(pairs)}.")
    estimator = Estimator(engine.vllm_config, defaults, method)
    estimator.check(pairs)
    return estimator, pairs


async def _run(engine: Any, batch: Batch, name: str, adapter: Any, salt: str | None) -> list[Any]:
    """If the client leaves or one copy fails, vLLM aborts the copies as their tasks end."""

    async def run_one(index: int, prompt: dict[str, Any], params: Any) -> Any:
        prompt |= {"cache_salt": salt} if salt else {}
        outputs = engine.generate(prompt, params, f"{name}-{index}", lora_request=adapter)
        return [output async for output in outputs][-1]

    tasks = []
    try:
        for index, inputs in enumerate(batch.inputs()):
            tasks.append(asyncio.create_task(run_one(index, *inputs)))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
