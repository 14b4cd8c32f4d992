"""Patches on a request's way in."""

from functools import wraps
from typing import Any

from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.input_processor import InputProcessor

from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.frontend import admission
from vllm_dllm.model_executor.formats.families import FAMILIES


def apply() -> None:
    _check_requests()
    _check_streams_early()
    _take_suffix()


def _check_requests() -> None:
    """The public hook, a logits processor's `validate_params`, sees no prompt and no config."""
    process_inputs = InputProcessor.process_inputs

    @wraps(process_inputs)
    def process_and_admit(
        self: InputProcessor, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        defaults = decoding_defaults(self.vllm_config)
        if defaults is None:
            return process_inputs(self, request_id, prompt, params, *args, **kwargs)
        checked = admission.check_params(params, defaults, self.tokenizer)
        request = process_inputs(self, request_id, prompt, params, *args, **kwargs)
        admission.admit(request, checked, defaults, self.vllm_config)
        return request

    InputProcessor.process_inputs = process_and_admit


def _check_streams_early() -> None:
    """vLLM checks a streamed request after it has sent status 200. This call comes before."""
    log_inputs = BaseServing._log_inputs

    @wraps(log_inputs)
    def log_and_check(
        self: BaseServing, request_id: str, inputs: Any, params: Any, *args: Any, **kwargs: Any
    ) -> None:
        log_inputs(self, request_id, inputs, params, *args, **kwargs)
        streamed = getattr(params, "output_kind", None) == RequestOutputKind.DELTA
        if streamed and self.model_config.architecture in FAMILIES:
            self.engine_client.input_processor.process_inputs(
                request_id, inputs, params, ("generate",)
            )

    BaseServing._log_inputs = log_and_check


def _take_suffix() -> None:
    """The public hook can only fold a suffix into the prompt. Ours follows the answer."""
    render_completion = OnlineRenderer.render_completion

    @wraps(render_completion)
    async def render_with_suffix_as_option(
        self: OnlineRenderer, request: Any, **kwargs: Any
    ) -> Any:
        if request.suffix is not None and self.model_config.architecture in FAMILIES:
            request.vllm_xargs = {**(request.vllm_xargs or {}), "suffix": request.suffix}
            request.suffix = None
        return await render_completion(self, request, **kwargs)

    OnlineRenderer.render_completion = render_with_suffix_as_option
