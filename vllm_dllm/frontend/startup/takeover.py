"""The checkpoints that vLLM serves in its own way, unless the user asks for our decoding."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from vllm.config import ModelConfig

from vllm_dllm.frontend.startup.checkpoint import identity_as
from vllm_dllm.model_executor.formats.families import FAMILIES
from vllm_dllm.model_executor.formats.hf_configs import expect


class Takeover(NamedTuple):
    family: str  # one of those that have our name for the architecture
    expects: Mapping[str, Any] = {}
    overrides: Callable[[Any], dict[str, Any]] = lambda hf_config: {}
    declared: str | None = None  # the only architecture of its model type that we take
    unasked: str | None = None  # a family of that architecture which needs no asking


_BY_MODEL_TYPE = {
    # `ar_mode` keeps vLLM's diffusion scheduler out.
    "nemotron_labs_diffusion": Takeover(
        "nemotron",
        {"dlm_paradigm": "bidirectional", "sliding_window": None},
        lambda _: {"ar_mode": True},
    ),
    # So does a `canvas_length` of None.
    "diffusion_gemma": Takeover(
        "diffusiongemma",
        {"use_bidirectional_attention": "vision", "tie_word_embeddings": True},
        lambda config: {"canvas_length": None, "block_size": config.canvas_length},
    ),
    "modernbert": Takeover(
        "modernbert", declared="ModernBertForMaskedLM", unasked="modernbert-chat"
    ),
}


def takeover_overrides(model_config: ModelConfig, asked: bool) -> Any:
    """The `hf_overrides` that make the checkpoint ours, or None if it stays vLLM's."""
    takeover = _BY_MODEL_TYPE.get(model_config.hf_config.model_type)
    if takeover is None or takeover.declared not in (None, *model_config.architectures):
        return None
    (ours,) = FAMILIES[takeover.family].architectures
    if not asked:
        if takeover.unasked is None or model_config.runner_type != "generate":
            return None
        if identity_as(ours, model_config).family != FAMILIES[takeover.unasked]:
            return None
    expect(model_config.hf_text_config.to_dict(), takeover.expects)
    given = model_config.hf_overrides
    own = {"architectures": [ours], **takeover.overrides(model_config.hf_config)}
    return partial(_update_after, given, own) if callable(given) else {**given, **own}


def _update_after(overrides: Any, own: dict[str, Any], hf_config: Any) -> Any:
    hf_config = overrides(hf_config)
    hf_config.update(own)
    return hf_config
