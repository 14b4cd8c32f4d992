"""A prompt's way to the engine: one admission, off the event loop, and then its answers."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMError
from vllm.sampling_params import RequestOutputKind

from vllm_dllm.config.vllm_hooks import ROUTING
from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.frontend.report import Canvas, find_report
from vllm_dllm.frontend.scored_requests import is_copy
from vllm_dllm.frontend.server.exchange import Exchange
from vllm_dllm.frontend.server.grammar_trials import GrammarTrials
from vllm_dllm.frontend.server.live import CHUNK_KINDS, canvas_json, send_leftover_canvases
from vllm_dllm.frontend.worker_checks import WorkerChecks
from vllm_dllm.scheduler.params import DecodingParams

ADMITTED = "vllm_dllm_admitted"
"""A prompt with this key holds the finished request, so it is not processed a second time."""
Outputs = AsyncGenerator[Any, None]


def start_admission(
    exchange: Exchange, engine: Any, prompt: Any, params: Any, options: Mapping[str, Any]
) -> asyncio.Task[Any]:
    """`engine` is an AsyncLLM, and `options` are the keywords of its `generate`."""
    routing = {name: options[name] for name in ROUTING if name in options}
    admission = asyncio.create_task(_admit(exchange, engine, prompt, params, routing))
    # After one prompt's refusal nobody awaits the others, and asyncio would log their errors.
    admission.add_done_callback(lambda task: task.cancelled() or task.exception())
    exchange.admissions.append(admission)
    return admission


async def _admit(
    exchange: Exchange, engine: Any, prompt: Any, params: Any, routing: dict[str, Any]
) -> Any:
    origin, defaults = exchange.origin, decoding_defaults(engine.vllm_config)
    assert origin is not None and defaults is not None
    async with exchange.turn:
        await WorkerChecks.of(engine).run_async(engine, routing.get("lora_request"))
        grammar = params.structured_outputs
        if grammar and not grammar.all_constraints_none():
            seconds = defaults.under(origin.alias).operator["max_grammar_seconds"]
            is_slow = await GrammarTrials.of(engine).check(grammar, seconds)
            origin = replace(origin, slow_grammar=is_slow)
        origin.attach_to(params)
        process = engine.input_processor.process_inputs
        request = await asyncio.to_thread(process, "", prompt, params, ("generate",), **routing)
    exchange.prompt_lengths.append(len(request.prompt_token_ids))
    decoding = DecodingParams.of(request.sampling_params)
    exchange.suffix_length = len(decoding.suffix)
    if decoding.live and exchange.path not in CHUNK_KINDS:
        raise RequestError(f"live needs a stream of {' or '.join(CHUNK_KINDS)}.", "live")
    return request


def submit(
    generate: Any, exchange: Exchange | None, engine: Any, prompt: Any, params: Any, **options: Any
) -> Outputs:
    """`generate` is vLLM's own method. The admission starts now, before the result is read."""
    if exchange is None or exchange.origin is None:  # a program that runs an AsyncLLM itself
        return _checked_by_workers(generate, engine, prompt, params, options)
    if is_copy(params):  # its route has checked the text, and bills for it
        exchange.origin.attach_to(params)
        return _failing_on_abort(generate(engine, prompt, params, **options))
    early, exchange.admitted_early = exchange.admitted_early, None
    admission = early or start_admission(exchange, engine, prompt, params, options)
    first_choice = (len(exchange.admissions) - 1) * params.n

    async def answers() -> Outputs:
        request = await admission
        outputs = generate(engine, {**prompt, ADMITTED: request}, params, **options)
        if exchange.only_scores:
            outputs = _failing_on_abort(outputs)
        billed = len(request.prompt_token_ids) + exchange.suffix_length
        prompt_logprobs, started, counted = None, False, dict[int, int]()
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    # vLLM merges the outputs that wait to be read, and keeps only the first one's
                    # prompt logprobs. They are the same for all the answers.
                    prompt_logprobs = prompt_logprobs or output.prompt_logprobs
                    output.prompt_logprobs = prompt_logprobs
                    if exchange.bill and not started:
                        exchange.bill.add_prompt_tokens(billed)
                    started = True
                    _note(exchange, output, first_choice, counted, params.output_kind)
                    _note_canvases(exchange, output, first_choice, engine)
                    yield output
                    if exchange.canvases:
                        choices = range(first_choice, first_choice + params.n)
                        await send_leftover_canvases(exchange, options["request_id"], choices)
        except VLLMError as error:
            exchange.failure = _status_of(error)
            raise

    return answers()


def _note(
    exchange: Exchange, output: Any, first_choice: int, counted: dict[int, int], kind: Any
) -> None:
    """`counted` holds how many tokens of each answer are on the bill."""
    for answer in output.outputs:
        length = len(answer.token_ids)
        if exchange.bill:
            exchange.bill.add_answer_tokens(length - counted.get(answer.index, 0))
        if kind != RequestOutputKind.DELTA:
            counted[answer.index] = length
        if answer.finish_reason is not None and (report := find_report(answer)):
            exchange.reports[first_choice + answer.index] = report
            exchange.prediction_usage.update(report.prediction_usage)


def _note_canvases(exchange: Exchange, output: Any, first_choice: int, engine: Any) -> None:
    for answer in output.outputs:
        if (report := find_report(answer)) and (canvas := report.canvas):
            if answer.finish_reason is not None:  # nothing that was still open is part of it
                canvas = Canvas(canvas.start, [], [])
            shown = canvas_json(canvas, engine.get_tokenizer())
            exchange.canvases[first_choice + answer.index] = shown


async def _checked_by_workers(
    generate: Any, engine: Any, prompt: Any, params: Any, options: dict[str, Any]
) -> Outputs:
    await WorkerChecks.of(engine).run_async(engine, options.get("lora_request"))
    async with aclosing(generate(engine, prompt, params, **options)) as outputs:
        async for output in outputs:
            yield output


async def _failing_on_abort(outputs: Outputs) -> Outputs:
    async with aclosing(outputs):
        async for output in outputs:
            if any(answer.finish_reason == "abort" for answer in output.outputs):
                raise GracefulHTTPError(
                    "The server paused or stopped before the text was scored. Send it again.",
                    HTTPStatus.SERVICE_UNAVAILABLE,
                )
            yield output


def _status_of(error: Exception) -> int:
    from vllm.entrypoints.serve import create_error_response

    return create_error_response(error).error.code
