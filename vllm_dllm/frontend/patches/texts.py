"""Patches on the way from messages to a prompt, and from an answer's tokens to its text."""

from functools import partial, wraps
from typing import Any

from vllm.renderers import hf
from vllm.renderers.base import BaseRenderer
from vllm.renderers.chat_utils.item_tracker import BaseMultiModalItemTracker
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from vllm_dllm.decoding.defaults import model_defaults
from vllm_dllm.frontend.chat_tools import check_tools_are_shown
from vllm_dllm.frontend.gaps import cut_at_suffix
from vllm_dllm.frontend.startup.checkpoint import identity_of
from vllm_dllm.scheduler.params import DecodingParams


def apply() -> None:
    _refuse_dropped_tools()
    _explain_refused_media()
    _end_infills()


def _refuse_dropped_tools() -> None:
    """A template that knows no tools prints none, and vLLM does not notice.

    This relies on every chat being rendered by this function, which a renderer looks up after
    plugins have loaded. Delete it when vLLM refuses such a request.
    """
    render = hf.safe_apply_chat_template

    @wraps(render)
    def check_and_render(
        model_config: Any, tokenizer: Any, conversation: Any, **options: Any
    ) -> Any:
        if model_defaults(model_config):
            as_text = partial(render, model_config, tokenizer, **options | {"tokenize": False})
            check_tools_are_shown(as_text, conversation, options.get("tools"))
        return render(model_config, tokenizer, conversation, **options)

    hf.safe_apply_chat_template = check_and_render


def _explain_refused_media() -> None:
    """vLLM would say that the model is not multimodal, though it is on vLLM's own path.

    This relies on a chat's media being counted before they are fetched, and on a prompt's needing
    the renderer's processor. Delete it when a model can word that refusal.
    """
    count, get_processor = BaseMultiModalItemTracker._validate_add, BaseRenderer.get_mm_processor

    def refuse(model_config: Any) -> None:
        if model_defaults(model_config) and identity_of(model_config).family.takes_media_in_vllm:
            raise ValueError(
                "With vllm-dllm's decoding, this model reads only text. For images and video, use "
                "vLLM's own path: start it with no --decoding and no decoding config."
            )

    @wraps(count)
    def refuse_or_count(self: Any, modality: Any) -> Any:
        refuse(self.model_config)
        return count(self, modality)

    @wraps(get_processor)
    def refuse_or_get(self: Any) -> Any:
        refuse(self.model_config)
        return get_processor(self)

    BaseMultiModalItemTracker._validate_add = refuse_or_count
    BaseRenderer.get_mm_processor = refuse_or_get


def _end_infills() -> None:
    """A stop string must match whole, and a suffix may be repeated in part or be too short to tell.

    This relies on a request ending when `update` returns a string, and on a stream holding back
    `stop_buffer_length` characters. Delete it when a request can bring its own rule for stopping.
    """
    create = IncrementalDetokenizer.from_new_request.__func__

    @wraps(create)
    def create_with_suffix(cls: type, tokenizer: Any, request: Any) -> Any:
        detokenizer, params = create(cls, tokenizer, request), request.sampling_params
        suffix = DecodingParams.suffix_of(params)
        if suffix and params.min_tokens < params.max_tokens:
            return cut_at_suffix(detokenizer, tokenizer, suffix, params.max_tokens)
        return detokenizer

    IncrementalDetokenizer.from_new_request = classmethod(create_with_suffix)
