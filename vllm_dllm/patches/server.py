"""Patches to the API server and `vllm run-batch`: aliases, checks before a reply, and stopping.

Only `_serve_aliases` is applied in every process. It applies the others when a diffusion model
is served, so that nothing else imports the routes.
"""

from contextlib import suppress
from functools import cache, wraps
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry, OpenAIServingModels
from vllm.exceptions import GracefulHTTPError
from vllm.sampling_params import RequestOutputKind

from vllm_dllm.config.engine import model_defaults
from vllm_dllm.frontend.bodies import check_body
from vllm_dllm.frontend.origin import Origin, current_origin
from vllm_dllm.patches import adapters, reports

# vLLM turns a Messages request into a chat request. These are the first's names for the second's.
_MESSAGES_NAMES = {"response_format": "output_config", "thinking_token_budget": "thinking"}


def apply() -> None:
    _serve_aliases()


@cache
def patch_routes() -> None:
    _note_origins()
    _answer_as_the_alias()
    _check_before_replying()
    _check_responses_before_replying()
    _take_suffix()
    _fail_requests_at_shutdown()
    reports.patch_routes()
    adapters.patch_routes()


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


def _note_origins() -> None:
    """Check a request's body, and note what it asked for before vLLM rewrites that.

    This relies on every route awaiting `_check_model` first, in the task that goes on to call
    `generate`. Delete it when the check of `SamplingParams` is given the HTTP request.
    """
    from vllm.entrypoints.serve.engine.serving import BaseServing

    check_model = BaseServing._check_model

    @wraps(check_model)
    async def check_and_note(self: BaseServing, request: Any) -> Any:
        if defaults := model_defaults(self.model_config):
            check_body(request)
            alias = request.model if request.model in defaults.aliases else ""
            renamed = _MESSAGES_NAMES if hasattr(self, "create_messages") else {}
            current_origin.set(Origin.of_http(request, alias, renamed))
        return await check_model(self, request)

    BaseServing._check_model = check_and_note


def _answer_as_the_alias() -> None:
    """A reply names the alias that made it, where vLLM would give the first served name.

    It relies on `_note_origins` in the same task, and goes when `_serve_aliases` does.
    """
    model_name = OpenAIServingModels.model_name

    @wraps(model_name)
    def alias_or_model_name(self: OpenAIServingModels, *args: Any, **kwargs: Any) -> str:
        origin = current_origin.get()
        return origin.alias if origin and origin.alias else model_name(self, *args, **kwargs)

    OpenAIServingModels.model_name = alias_or_model_name


def _check_before_replying() -> None:
    """vLLM checks a stream when it is first read, which is after status 200 has gone out.

    This relies on the routes calling `generate` before they start their reply. Delete it when
    vLLM checks a streamed request before that.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    @wraps(generate)
    def check_and_generate(
        self: AsyncLLM, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if origin := current_origin.get():
            origin.attach_to(sampling_params)
            if sampling_params.output_kind == RequestOutputKind.DELTA:
                _try_inputs(self, prompt, sampling_params, kwargs)
        return generate(self, prompt, sampling_params, *args, **kwargs)

    AsyncLLM.generate = check_and_generate


def _check_responses_before_replying() -> None:
    """The same for /v1/responses, which calls `generate` only from inside its reply.

    It relies on this generator being made, with keywords, before the reply starts.
    """
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    generate = OpenAIServingResponses._generate_with_builtin_tools

    @wraps(generate)
    def check_and_generate(self: OpenAIServingResponses, **kwargs: Any) -> Any:
        if origin := current_origin.get():
            params = kwargs["sampling_params"]
            origin.attach_to(params)
            _try_inputs(self.engine_client, kwargs["engine_input"], params, kwargs)
        return generate(self, **kwargs)

    OpenAIServingResponses._generate_with_builtin_tools = check_and_generate


def _try_inputs(engine: Any, prompt: Any, params: Any, kwargs: dict[str, Any]) -> None:
    routing = {name: kwargs.get(name) for name in ("lora_request", "data_parallel_rank")}
    engine.input_processor.process_inputs("check", prompt, params, ("generate",), **routing)


def _take_suffix() -> None:
    """The public hook can only fold a suffix into the prompt. Ours follows the answer.

    This relies on a completion being rendered before its `SamplingParams` are made. Delete it
    when those have a field for the suffix.
    """
    from vllm.renderers.online_renderer import OnlineRenderer

    render_completion = OnlineRenderer.render_completion

    @wraps(render_completion)
    async def render_with_suffix_as_option(
        self: OnlineRenderer, request: Any, **kwargs: Any
    ) -> Any:
        if request.suffix is not None and model_defaults(self.model_config):
            request.vllm_xargs = {**(request.vllm_xargs or {}), "suffix": request.suffix}
            request.suffix = None
        return await render_completion(self, request, **kwargs)

    OnlineRenderer.render_completion = render_with_suffix_as_option


def _fail_requests_at_shutdown() -> None:
    """Tell the open requests that the engine is gone, or the server waits for them for ever.

    vLLM's output handler would, but `shutdown` cancels it from another thread, sometimes before
    it has. This relies on `shutdown` returning once the engine is gone, while the event loop
    still runs. Delete it when `shutdown` itself fails the open requests.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    shutdown = AsyncLLM.shutdown

    @wraps(shutdown)
    def shut_down_and_tell(self: AsyncLLM, *args: Any, **kwargs: Any) -> None:
        shutdown(self, *args, **kwargs)
        handler = getattr(self, "output_handler", None)
        if handler is not None and model_defaults(self.model_config):
            error = GracefulHTTPError("The server is stopping.", HTTPStatus.SERVICE_UNAVAILABLE)
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                handler.get_loop().call_soon_threadsafe(
                    self.output_processor.propagate_error, error
                )

    AsyncLLM.shutdown = shut_down_and_tell
