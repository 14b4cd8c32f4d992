"""Patches that bring a report to its answer, and then to its choice in the server's reply.

vLLM builds every choice field by field, with no hook. So each patch to a route watches the
engine's results go into the method that builds the reply, and amends what comes out. They rely on
a choice's index counting the answers prompt by prompt, and on a stream's choice ending with a
finish reason. Delete them when vLLM passes a plugin's data from an answer on to its choice.
"""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.v1.engine.output_processor import RequestState

from vllm_dllm.frontend.choice_reports import FIELD, ChoiceReports
from vllm_dllm.frontend.report import Report, find_report
from vllm_dllm.scheduler.side_channel import received_report


def apply() -> None:
    _attach_to_answers()


def patch_routes() -> None:
    """Only a server of a diffusion model calls this, so that nothing else imports the routes."""
    from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens

    _around(OpenAIServingCompletion, "request_output_to_completion_response", _completion)
    _around(OpenAIServingCompletion, "completion_stream_generator", _stream)
    _around(OpenAIServingChat, "chat_completion_full_generator", _chat)
    _around(OpenAIServingChat, "chat_completion_stream_generator", _stream)
    _around(OpenAIServingChatBatch, "chat_completion_full_generator_batch", _chats)
    _around(ServingTokens, "serve_tokens_full_generator", _tokens)
    _around(ServingTokens, "serve_tokens_stream_generator", _stream)
    _around(OpenAIServingResponses, "responses_full_generator", _response)


def _attach_to_answers() -> None:
    """vLLM sends its own record with the engine's last output, which a stop string preempts.

    This relies on every output of the engine passing through here once, after the detokenizer has
    cut the answer at a stop string. Delete it when an output has a field for a plugin.
    """
    make_request_output = RequestState.make_request_output

    @wraps(make_request_output)
    def make_with_report(
        self: RequestState,
        new_token_ids: Any,
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        kv_transfer_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if news := received_report(kv_transfer_params):
            self.spec_decode_metrics = self.spec_decode_metrics or Report()
            self.spec_decode_metrics.extend(news, self.detokenizer.num_output_tokens())
            kv_transfer_params = None
        usual = new_token_ids, pooling_output, finish_reason, stop_reason, kv_transfer_params
        output = make_request_output(self, *usual, *args, **kwargs)
        # vLLM hands the record to a finished answer only. A trace is read while it grows.
        if news and output is not None and finish_reason is None:
            output.outputs[0].spec_decode_metrics = self.spec_decode_metrics
        return output

    RequestState.make_request_output = make_with_report


def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by `wrapper`, which is given the method and its arguments by name."""
    method = getattr(owner, name)
    signature = inspect.signature(method)

    @wraps(method)
    def with_reports(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, signature.bind(*args, **kwargs).arguments)

    setattr(owner, name, with_reports)


def _watch(given: dict[str, Any]) -> ChoiceReports:
    reports = ChoiceReports(getattr(given["request"], "n", None) or 1)
    given["result_generator"] = reports.watch(given["result_generator"])
    return reports


def _stream(build: Any, given: dict[str, Any]) -> Any:
    reports = _watch(given)
    return reports.add_to_stream(build(**given))


def _completion(build: Any, given: dict[str, Any]) -> Any:
    reports = ChoiceReports(given["request"].n or 1)
    for prompt_index, result in enumerate(given["final_res_batch"]):
        reports.note(result, prompt_index)
    return reports.add_to_reply(build(**given))


async def _chat(build: Any, given: dict[str, Any]) -> Any:
    reports = _watch(given)
    return reports.add_to_reply(await build(**given))


async def _chats(build: Any, given: dict[str, Any]) -> Any:
    reports = ChoiceReports()
    given["generators"] = [reports.watch(each, i) for i, each in enumerate(given["generators"])]
    return reports.add_to_reply(await build(**given))


async def _tokens(build: Any, given: dict[str, Any]) -> Any:
    """This route's choices take no extra field, but it can send JSON that is already made."""
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import RenderedGenerateResponse

    reports = _watch(given)
    reply = await build(**given)
    if not reports.unsent or hasattr(reply, "error"):
        return reply
    rendered = isinstance(reply, RenderedGenerateResponse)
    fields = json.loads(b"".join(reply.parts)) if rendered else reply.model_dump()
    return RenderedGenerateResponse([reports.add_to_json(fields).encode()])


async def _response(build: Any, given: dict[str, Any]) -> Any:
    """A response is one answer, and has no choices. A stream's last event comes from here too."""
    reply = await build(**given)
    result = getattr(given["context"], "last_output", None)
    if result and hasattr(reply, "output") and (report := find_report(result.outputs[0])):
        setattr(reply, FIELD, report.to_json())
    return reply
