"""Patches on a request's way into the engine, online and offline."""

from functools import wraps
from typing import Any

from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.v1.engine.input_processor import InputProcessor

from vllm_dllm.config.engine import decoding_defaults, model_defaults
from vllm_dllm.frontend import admission
from vllm_dllm.frontend.sampling_fields import BEAM_SEARCH_INSTEAD


def apply() -> None:
    _check_requests()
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
        checked = admission.check_params(
            params, defaults, self.tokenizer, self.model_config.max_model_len
        )
        request = process_inputs(self, request_id, prompt, params, *args, **kwargs)
        admission.admit(request, checked, self.vllm_config)
        return request

    InputProcessor.process_inputs = process_and_admit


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
