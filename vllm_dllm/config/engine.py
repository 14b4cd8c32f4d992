"""Set vLLM up for a diffusion model, before the engine starts."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm.config import CUDAGraphMode, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_dllm import checkpoints
from vllm_dllm.config.decoding import ENGINE_OPTIONS, DecodingDefaults, parse_options
from vllm_dllm.config.presets import expand_preset
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.config.unsupported import refuse_unsupported
from vllm_dllm.kernels import switches
from vllm_dllm.model_executor.formats import folder
from vllm_dllm.model_executor.formats.families import Family, family_of

logger = init_logger("vllm.dllm")

ATTENTION_BACKEND = "vllm_dllm.model_executor.attention.backend.WindowAttentionBackend"
_SCHEDULER = "vllm_dllm.scheduler.scheduler.WindowScheduler"
_GPU_WORKER = "vllm_dllm.model_executor.worker.DiffusionWorker"
_GRAPH_ROWS = (4, 8, 16, *range(32, 512, 32), *range(512, 2048, 128), *range(2048, 8193, 512))


def decoding_defaults(config: VllmConfig) -> DecodingDefaults | None:
    """None unless the model is one of ours."""
    return model_defaults(config.model_config)


def model_defaults(model_config: ModelConfig) -> DecodingDefaults | None:
    return getattr(model_config, "decoding_defaults", None)


class DiffusionConfigHook(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        family = family_of(model_config.architecture, model_config.model)
        if family.context and model_config.original_max_model_len is None:
            model_config.max_model_len = min(model_config.max_model_len, family.context)
        if family.mask_token and model_config.tokenizer == model_config.model:
            # Or the tokenizer would be the checkpoint's slow copy of one in transformers.
            model_config.trust_remote_code = False
        # These files hold sampling values that the authors' own samplers never read.
        if model_config.generation_config == "auto":
            model_config.generation_config = "vllm"
            overrides = model_config.override_generation_config
            model_config.override_generation_config = {**family.sampling, **overrides}

    @staticmethod
    def verify_and_update_config(config: VllmConfig) -> None:
        refuse_unsupported(config, _SCHEDULER, _worker_class())
        switches.disabled()  # an unknown name is refused before the model loads
        model_config = config.model_config
        family = family_of(model_config.architecture, model_config.model)
        _check_files(config)
        server = _take_server_keys(config)
        family_keys = {**family.decoding, "block_length": _block_length(family, model_config)}
        defaults = DecodingDefaults(_traits(family, model_config), family_keys, server)
        values = defaults.resolve({})
        aliases = list(defaults.aliases)
        # Not a field of the config, so vLLM sends it to its processes and does not hash it.
        model_config.decoding_defaults = defaults

        config.scheduler_config.scheduler_cls = _SCHEDULER
        if current_platform.is_cpu() and config.scheduler_config.async_scheduling is None:
            config.scheduler_config.async_scheduling = False  # there is no device to overlap with
        config.attention_config = replace(
            config.attention_config, backend=AttentionBackendEnum.CUSTOM
        )
        config.parallel_config.worker_cls = _worker_class()
        wants_graphs = config.optimization_level > 0 and not model_config.enforce_eager
        if current_platform.is_cuda_alike() and wants_graphs:
            _choose_graphs(config)
        if family.bidirectional:
            config.cache_config.enable_prefix_caching = False  # the prompt's keys see the canvas
        else:
            _align_pages(config, values["block_length"])
        logger.info(
            "Diffusion model: family %s, decoding %s, block length %d, cache %s.",
            family.name,
            values["decoding"],
            values["block_length"],
            values.get("cache", "exact"),
        )
        if aliases:
            logger.info("Aliases: %s.", ", ".join(aliases))
        _warn_of_the_cpu(model_config)


def _take_server_keys(config: VllmConfig) -> dict[str, Any]:
    """Out of `additional_config`, which is part of the key of vLLM's compile cache."""
    others = dict(config.additional_config)
    server = others.pop("decoding", {})
    if not isinstance(server, dict):
        raise ValueError('additional_config["decoding"] must be like {"decoding": "asrd"}.')
    config.additional_config = others
    return expand_preset(server)


def _check_files(config: VllmConfig) -> None:
    model, tokenizer = Path(config.model_config.model), Path(config.model_config.tokenizer)
    if model.is_dir() and config.load_config.load_format in ("auto", "hf", "safetensors"):
        folder.check_weights(model)
    if tokenizer.is_dir():
        folder.check_tokenizer(tokenizer)


def _warn_of_the_cpu(model_config: ModelConfig) -> None:
    """A broken driver looks the same as no GPU, and the server would start all the same."""
    toy = Path(model_config.model).resolve().parent == Path(checkpoints.__file__).resolve().parent
    if current_platform.is_cpu() and not toy:
        logger.warning(
            "\n%s\nNO GPU WAS FOUND, so %s RUNS ON THE CPU, far more slowly.\n"
            "If this machine has a GPU, check nvidia-smi and CUDA_VISIBLE_DEVICES.\n%s",
            "=" * 80,
            model_config.model,
            "=" * 80,
        )


def _choose_graphs(config: VllmConfig) -> None:
    """vLLM's defaults expect one row a request, and a window has a block of them."""
    compilation = config.compilation_config
    if compilation.cudagraph_mode is None:
        compilation.cudagraph_mode = CUDAGraphMode.FULL
    chosen = (
        compilation.prefill_cudagraph_capture_token_sizes,
        compilation.max_prefill_cudagraph_capture_tokens,
        compilation.cudagraph_capture_sizes,
        compilation.max_cudagraph_capture_size,
    )
    if all(choice is None for choice in chosen):
        most = min(config.scheduler_config.max_num_batched_tokens, _GRAPH_ROWS[-1])
        smaller = [rows for rows in _GRAPH_ROWS if rows < most]
        compilation.prefill_cudagraph_capture_token_sizes = [*smaller, most]


def _worker_class() -> str:
    if current_platform.is_cuda_alike():
        return _GPU_WORKER
    if worker := getattr(current_platform, "diffusion_worker_cls", None):
        return worker
    raise ValueError(
        f"vllm-dllm cannot run diffusion models on {type(current_platform).__name__}. It needs "
        "a GPU, or its own CPU platform: vLLM's standard wheel on a machine with no GPU."
    )


def _block_length(family: Family, model_config: ModelConfig) -> Any:
    if family.bidirectional:
        return family.block_length
    fallback = getattr(model_config.hf_config, "bd_size", family.block_length)
    stated = {"block_length": getattr(model_config.hf_config, "block_size", fallback)}
    return parse_options(stated, ENGINE_OPTIONS, "the config")["block_length"]


def _traits(family: Family, model_config: ModelConfig) -> ModelTraits:
    tokenizer = cached_tokenizer_from_config(model_config)
    vocab, vocab_size = tokenizer.get_vocab(), model_config.get_vocab_size()
    mask_id = getattr(model_config.hf_config, "mask_token_id", None)
    if mask_id is None:
        mask_id = vocab.get(family.mask_token, getattr(tokenizer, "mask_token_id", None))
    if not isinstance(mask_id, int) or not 0 <= mask_id < vocab_size:
        raise ValueError(
            f"No usable mask token: the config's mask_token_id is {mask_id}, and the tokenizer "
            f"has no {family.mask_token or 'mask token'}. Give an id below {vocab_size} with "
            "--hf-overrides '{\"mask_token_id\": N}'."
        )
    declared = model_config.try_get_generation_config().get("eos_token_id")
    ends = {tokenizer.eos_token_id, *map(vocab.get, family.end_tokens)}
    ends |= set(declared if isinstance(declared, list) else [declared])
    return ModelTraits(
        bidirectional=family.bidirectional,
        shifted=family.shifted,
        mask_id=mask_id,
        end_ids=tuple(sorted(end for end in ends if end is not None and end < vocab_size)),
        vocab_size=vocab_size,
        tokenizer_size=min(max(vocab.values()) + 1, vocab_size),
    )


def _align_pages(config: VllmConfig, block_length: int) -> None:
    """A page must hold whole blocks, or a prefix hit could end inside one."""
    cache = config.cache_config
    if not cache.user_specified_block_size:
        unit = math.lcm(16, block_length)  # FlashAttention needs the 16
        cache.block_size += -cache.block_size % unit
        cache.user_specified_block_size = True
    elif cache.block_size % block_length:
        raise ValueError(
            f"--block-size {cache.block_size} must be a multiple of the model's block length, "
            f"{block_length}."
        )
