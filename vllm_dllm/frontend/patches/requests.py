"""Patches on a request's way into the engine, online and offline."""

import inspect
from functools import wraps
from typing import Any

from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_dllm.decoding.defaults import decoding_defaults, model_defaults
from vllm_dllm.frontend import admission
from vllm_dllm.frontend.sampling_fields import BEAM_SEARCH_INSTEAD
from vllm_dllm.frontend.server.exchange import current_exchange
from vllm_dllm.frontend.server.submission import ADMITTED, submit
from vllm_dllm.frontend.worker_checks import WorkerChecks


def apply() -> None:
    _check_requests()
    _submit_online()
    _ask_the_workers_offline()
    _refuse_offline_beam_search()


def _check_requests() -> None:
    """Check and admit every request.

    The public hook, a logits processor's `validate_params`, sees no prompt and no config. This
    relies on each request passing through here once before vLLM splits it into its `n` answers,
    and on the result holding its own copy of the parameters. Delete it when a model can check
    and amend a request.
    """
    process_inputs = InputProcessor.process_inputs

    @wraps(process_inputs)
    def process_and_admit(
        self: InputProcessor, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        defaults = decoding_defaults(self.vllm_config)
        if defaults is None:
            return process_inputs(self, request_id, prompt, params, *args, **kwargs)
        if isinstance(prompt, dict) and ADMITTED in prompt:
            prompt[ADMITTED].request_id = request_id
            return prompt[ADMITTED]
        checked = admission.check_params(
            params, defaults, self.tokenizer, self.model_config.max_model_len
        )
        workers = WorkerChecks.of(self)
        admission.check_policy_runs(checked, workers.failed_policies or {})
        prompt = admission.with_a_start(prompt, checked)
        request = process_inputs(self, request_id, prompt, params, *args, **kwargs)
        adapter = workers.salt_of(request.lora_request) if request.lora_request else ""
        admission.admit(request, checked, self.vllm_config, adapter)
        return request

    InputProcessor.process_inputs = process_and_admit


def _submit_online() -> None:
    """vLLM processes a prompt on the event loop, and a stream's only once status 200 has gone out.

    This relies on the routes calling `generate` once for each prompt, in order, before they start
    their reply. Delete it when vLLM processes prompts in a thread, before it replies.
    """
    generate = AsyncLLM.generate

    @wraps(generate)
    def generate_if_admitted(
        self: AsyncLLM, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> Any:
        options["request_id"] = request_id
        if decoding_defaults(self.vllm_config) is None:
            return generate(self, prompt, sampling_params, **options)
        return submit(generate, current_exchange.get(), self, prompt, sampling_params, **options)

    AsyncLLM.generate = generate_if_admitted


def _ask_the_workers_offline() -> None:
    """An adapter that does not fit, or a policy that failed, raises before anything runs.

    This relies on every offline request passing through `add_request`. Delete it when the check
    of a request can call the workers.
    """
    add_request = LLMEngine.add_request
    signature = inspect.signature(add_request)

    @wraps(add_request)
    def check_and_add(self: LLMEngine, *args: Any, **kwargs: Any) -> Any:
        if decoding_defaults(self.vllm_config):
            lora = signature.bind(self, *args, **kwargs).arguments.get("lora_request")
            WorkerChecks.of(self).run(self, lora)
        return add_request(self, *args, **kwargs)

    LLMEngine.add_request = check_and_add


def _refuse_offline_beam_search() -> None:
    """Beam search sends one-token requests of its own, so our check never sees the user's.

    Delete this when a model can tell vLLM that it has no beam search.
    """
    beam_search = BeamSearchOfflineMixin.beam_search

    @wraps(beam_search)
    def search_unless_ours(self: BeamSearchOfflineMixin, *args: Any, **kwargs: Any) -> Any:
        if model_defaults(self.model_config):
            admission.refuse({"beam_search": BEAM_SEARCH_INSTEAD})
        return beam_search(self, *args, **kwargs)

    BeamSearchOfflineMixin.beam_search = search_unless_ours
