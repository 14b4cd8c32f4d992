"""Learn what a checkpoint is, as soon as vLLM has read its config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm import ModelRegistry
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_dllm.config.traits import NO_MASK, ModelTraits
from vllm_dllm.model_executor.formats import folder
from vllm_dllm.model_executor.formats.families import MODEL_CLASSES, Family
from vllm_dllm.model_executor.formats.hf_configs import CONFIG_CLASSES
from vllm_dllm.model_executor.formats.identify import Identity, identify
from vllm_dllm.policies.registry import policy_class


def is_ours(model_config: ModelConfig) -> bool:
    """So is an architecture that nobody knows under one of our model types, which we refuse."""
    architecture = model_config.architecture
    is_unknown = architecture not in ModelRegistry.get_supported_archs()
    has_our_type = isinstance(model_config.hf_config, CONFIG_CLASSES)
    return architecture in MODEL_CLASSES or (is_unknown and has_our_type)


def identity_of(model_config: ModelConfig, said: Any = None) -> Identity:
    """The first call also gives `model_config` the family's context and sampling defaults."""
    if not hasattr(model_config, "diffusion_identity"):
        _prepare_the_tokenizer(model_config)
        identity = identity_as(model_config.architecture, model_config, said)
        _apply_defaults(identity.family, model_config)
        model_config.diffusion_identity = identity
    return model_config.diffusion_identity


def identity_as(architecture: str, model_config: ModelConfig, said: Any = None) -> Identity:
    name = model_config.model
    name = os.path.abspath(name) if Path(name).is_dir() else name
    config, vocab = model_config.hf_config.to_dict(), {}
    if not model_config.skip_tokenizer_init:  # that is refused later, by name
        tokenizer = cached_tokenizer_from_config(model_config)
        vocab, config["chat_template"] = (
            tokenizer.get_vocab(),
            getattr(tokenizer, "chat_template", None),
        )
    return identify(architecture, config, vocab, name, said)


def _prepare_the_tokenizer(model_config: ModelConfig) -> None:
    if model_config.skip_tokenizer_init:
        return
    if Path(model_config.tokenizer).is_dir():
        folder.check_tokenizer(Path(model_config.tokenizer))
    is_converted = model_config.architecture == "BlockDiffusionForCausalLM"
    if model_config.tokenizer == model_config.model and not is_converted:
        # Or the tokenizer would be the checkpoint's slow copy of one in transformers.
        model_config.trust_remote_code = False


def _apply_defaults(family: Family, model_config: ModelConfig) -> None:
    if family.context and model_config.original_max_model_len is None:
        model_config.max_model_len = min(model_config.max_model_len, family.context)
    # These files hold sampling values that the authors' own samplers never read.
    if model_config.generation_config == "auto":
        model_config.generation_config = "vllm"
        overrides = model_config.override_generation_config
        model_config.override_generation_config = {**family.sampling, **overrides}


def decoding_of(family: Family, model_config: ModelConfig) -> Mapping[str, Any]:
    """The family's defaults, with those that the checkpoint states."""
    if not family.states_its_options:
        return family.decoding
    name, stated = family.decoding["decoding"], model_config.try_get_generation_config()
    stated |= stated.get("sampler_config") or {}
    own = {key: stated[key] for key in policy_class(name).options if stated.get(key) is not None}
    return {**family.decoding, name: own}


def _mask_id(family: Family, model_config: ModelConfig, tokenizer: Any, vocab: Any) -> int:
    if family.pattern.noisy_blocks:
        return NO_MASK
    vocab_size = model_config.get_vocab_size()
    mask_id = getattr(model_config.hf_config, "mask_token_id", None)
    if mask_id is None:
        mask_id = vocab.get(family.mask_token, getattr(tokenizer, "mask_token_id", None))
    if not isinstance(mask_id, int) or not 0 <= mask_id < vocab_size:
        raise ValueError(
            f"No usable mask token: the config's mask_token_id is {mask_id}, and the tokenizer "
            f"has no {family.mask_token or 'mask token'}. Give an id below {vocab_size} with "
            "--hf-overrides '{\"mask_token_id\": N}'."
        )
    return mask_id


def traits_of(family: Family, model_config: ModelConfig) -> ModelTraits:
    tokenizer = cached_tokenizer_from_config(model_config)
    vocab, vocab_size = tokenizer.get_vocab(), model_config.get_vocab_size()
    if missing := [token for token in family.closing_tokens if token not in vocab]:
        raise ValueError(f"The tokenizer lacks {missing[0]}, which ends a text of {family.name}.")
    declared = model_config.try_get_generation_config().get("eos_token_id")
    ends = {tokenizer.eos_token_id, *map(vocab.get, family.end_tokens)}
    ends |= set(declared if isinstance(declared, list) else [declared])
    starts = (getattr(tokenizer, f"{role}_token_id", None) for role in ("bos", "cls", "eos"))
    traits = ModelTraits(
        pattern=family.pattern,
        mask_id=_mask_id(family, model_config, tokenizer, vocab),
        end_ids=tuple(sorted(end for end in ends if end is not None and end < vocab_size)),
        vocab_size=vocab_size,
        tokenizer_size=min(max(vocab.values()) + 1, vocab_size),
        start_id=next((token for token in starts if token is not None), None),
        closing_ids=tuple(vocab[token] for token in family.closing_tokens),
        end_texts=family.end_texts,
    )
    traits.give_an_end(tokenizer)
    return traits
