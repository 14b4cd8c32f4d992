"""Patches to the API server and `vllm run-batch`: aliases, checks before a reply, and stopping.

Only `_serve_aliases` is applied in every process. It applies the others when a diffusion model
is served, so that nothing else imports the routes.
"""

import json
import time
from collections.abc import Awaitable
from functools import cache, wraps
from typing import Any

from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry
from vllm.exceptions import VLLMValidationError

from vllm_dllm.config.moved_hooks import moved_patches, refuse_moved
from vllm_dllm.config.vllm_hooks import ROUTE_PATCHES
from vllm_dllm.decoding.defaults import model_defaults
from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.frontend.patches import adapters, gemma_tools, reports
from vllm_dllm.frontend.server.exchange import current_exchange
from vllm_dllm.frontend.server.submission import start_admission


def apply() -> None:
    _serve_aliases()


@cache
def patch_routes() -> None:
    refuse_moved(moved_patches(ROUTE_PATCHES))
    _note_arrivals()
    _admit_before_replying()
    _admit_responses_early()
    _reply_with_token_ids()
    _drain_at_shutdown()
    reports.patch_routes()
    adapters.patch_routes()
    gemma_tools.patch_routes()


def _serve_aliases() -> None:
    """Add the aliases to the served names. vLLM's own extra names all mean the same thing.

    This relies on the registry sharing its list of names with `OpenAIServingModels`, and being
    built before any request. Delete it when a served name can carry default parameters.
    """
    initialise = OpenAIModelRegistry.__init__

    @wraps(initialise)
    def initialise_with_aliases(self: OpenAIModelRegistry, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if defaults := model_defaults(self.model_config):
            patch_routes()
            for alias in defaults.aliases:
                if self.is_base_model(alias):
                    raise ValueError(f"Alias {alias!r}: the model is served under that name.")
                self.base_model_paths.append(BaseModelPath(alias, self.model_config.model))

    OpenAIModelRegistry.__init__ = initialise_with_aliases


def _note_arrivals() -> None:
    """Note what a request asked for, before vLLM rewrites that.

    This relies on every route awaiting `_check_model` first, in the task that goes on to call
    `generate`. Delete it when the check of `SamplingParams` is given the HTTP request.
    """
    from vllm.entrypoints.serve.engine.serving import BaseServing

    from vllm_dllm.frontend.server.arrival import note_arrival

    check_model = BaseServing._check_model

    @wraps(check_model)
    async def note_and_check(self: BaseServing, request: Any) -> Any:
        if defaults := model_defaults(self.model_config):
            await note_arrival(self, request, defaults)
        return await check_model(self, request)

    BaseServing._check_model = note_and_check


async def _once_admitted(creating: Awaitable[Any]) -> Any:
    """A route returns a stream without reading it, so a refusal would come after status 200."""
    try:
        reply = await creating
    except VLLMValidationError as error:
        origin = getattr(current_exchange.get(), "origin", None)
        # vLLM has lowered the limit to the room that is left, and then blames the client for it.
        if (
            origin
            and origin.max_tokens != 0
            and (error.parameter, error.value) == ("max_tokens", 0)
        ):
            raise RequestError("The prompt fills the whole context. Shorten it.") from None
        raise
    if exchange := current_exchange.get():
        await exchange.admitted()
    return reply


def _admit_before_replying() -> None:
    """This relies on completions, chats, messages and responses all being made inside this call.

    Delete it when vLLM checks a streamed request before it starts the reply.
    """
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing

    create = GenerateBaseServing._with_kv_transfer_rejection_cleanup

    @wraps(create)
    async def create_once_admitted(self: Any, awaitable: Any, *args: Any, **kwargs: Any) -> Any:
        return await create(self, _once_admitted(awaitable), *args, **kwargs)

    GenerateBaseServing._with_kv_transfer_rejection_cleanup = create_once_admitted


def _admit_responses_early() -> None:
    """/v1/responses calls `generate` only from inside its reply, which is too late to refuse.

    This relies on this generator being made, with keywords, before the reply starts, and on its
    first call of `generate` being for that prompt. It goes with `_admit_before_replying`.
    """
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    generate = OpenAIServingResponses._generate_with_builtin_tools

    @wraps(generate)
    def admit_and_generate(self: OpenAIServingResponses, **kwargs: Any) -> Any:
        if exchange := current_exchange.get():
            inputs = self.engine_client, kwargs["engine_input"], kwargs["sampling_params"]
            exchange.admitted_early = start_admission(exchange, *inputs, kwargs)
        return generate(self, **kwargs)

    OpenAIServingResponses._generate_with_builtin_tools = admit_and_generate


def _reply_with_token_ids() -> None:
    """The route that takes token ids shares neither that call, nor the base class of the replies.

    Its choices take no extra field, so this relies on it sending JSON that is already made.
    Delete it when it shares both.
    """
    from vllm.entrypoints.scale_out.token_in_token_out import protocol
    from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens

    from vllm_dllm.frontend.server.replies import add_report, name_the_alias

    serve_tokens = ServingTokens.serve_tokens

    @wraps(serve_tokens)
    async def serve_and_amend(self: ServingTokens, *args: Any, **kwargs: Any) -> Any:
        reply = await _once_admitted(serve_tokens(self, *args, **kwargs))
        exchange = current_exchange.get()
        if not (exchange and exchange.origin and (exchange.reports or exchange.origin.alias)):
            return reply
        if isinstance(reply, protocol.RenderedGenerateResponse):
            fields = json.loads(b"".join(reply.parts))
        elif isinstance(reply, protocol.GenerateResponseBase):
            fields = reply.model_dump()
        else:  # a stream, or an error
            return reply
        name_the_alias(fields, exchange)
        for choice in fields["choices"]:
            add_report(choice, exchange)
        return protocol.RenderedGenerateResponse([json.dumps(fields).encode()])

    ServingTokens.serve_tokens = serve_and_amend


def _drain_at_shutdown() -> None:
    """Let the open requests finish while there is time.

    vLLM drains only the engine, which takes nothing new, so a request that submits its work in
    parts could not finish. This relies on `shutdown` running in a thread, while the event loop
    still runs. Delete it when vLLM drains HTTP requests.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    shutdown = AsyncLLM.shutdown

    @wraps(shutdown)
    def drain_and_shut_down(self: AsyncLLM, timeout: float | None = None) -> None:
        if timeout and (gate := getattr(self, "gate", None)):
            started = time.monotonic()
            gate.drain(timeout)
            timeout = max(1.0, timeout - (time.monotonic() - started))
        shutdown(self, timeout)

    AsyncLLM.shutdown = drain_and_shut_down
