"""Set vLLM up for a diffusion model, before the engine starts."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_dllm import checkpoints
from vllm_dllm.config.moved_hooks import moved_overrides, moved_patches, refuse_moved
from vllm_dllm.config.vllm_hooks import ENGINE_OVERRIDES, PLUGIN_PATCHES
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import ENGINE_OPTIONS, parse_options
from vllm_dllm.decoding.presets import expand_preset
from vllm_dllm.frontend.flags import decoding_in
from vllm_dllm.frontend.startup.checkpoint import decoding_of, identity_of, traits_of
from vllm_dllm.frontend.startup.unsupported import refuse_unsupported
from vllm_dllm.kernels import switches
from vllm_dllm.model_executor import graph_mode
from vllm_dllm.model_executor.attention import PLAIN_CACHE_DTYPES
from vllm_dllm.model_executor.formats import folder

logger = init_logger("vllm.dllm")

_SCHEDULER = "vllm_dllm.scheduler.scheduler.WindowScheduler"
_GPU_WORKER = "vllm_dllm.model_executor.worker.DiffusionWorker"


class DiffusionConfigHook(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(config: VllmConfig) -> None:
        refuse_moved(moved_patches(PLUGIN_PATCHES))
        refuse_moved(moved_overrides(ENGINE_OVERRIDES))
        refuse_unsupported(config, _SCHEDULER, _worker_class())
        switches.disabled()  # an unknown name is refused before the model loads
        model_config = config.model_config
        family, evidence = identity_of(model_config)
        _check_weights(config)
        _check_quantisation(model_config)
        others, server = split_decoding(config.additional_config)
        config.additional_config = others  # it is part of the key of vLLM's compile cache
        server.pop("family", None)
        block = parse_options({"block_length": family.block_length}, ENGINE_OPTIONS, "the config")
        traits = traits_of(family, model_config)
        defaults = DecodingDefaults(traits, {**block, **decoding_of(family, model_config)}, server)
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
        graph_mode.choose(config)
        if not family.pattern.shares_prefixes:
            config.cache_config.enable_prefix_caching = False
        if family.pattern.context == "block":
            _align_pages(config, values["block_length"])
        _keep_the_cache_unquantised(config)
        logger.info(
            "Diffusion model: family %s (by %s), decoding %s, block length %d, cache %s.",
            family.name,
            evidence,
            values["decoding"],
            values["block_length"],
            values.get("cache", "exact"),
        )
        if values.get("cache") == "none":
            logger.info(
                "Each step runs the whole canvas, as the model's authors do. For several times the "
                "speed, with an approximate cache, add --decoding-config fast."
            )
        if aliases:
            logger.info("Aliases: %s.", ", ".join(aliases))
        _warn_of_the_cpu(model_config)


def split_decoding(additional_config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """What else it holds, and the server's decoding keys."""
    others = {key: value for key, value in additional_config.items() if key != "decoding"}
    return others, expand_preset(decoding_in(additional_config))


def _check_weights(config: VllmConfig) -> None:
    model = Path(config.model_config.model)
    if model.is_dir() and config.load_config.load_format in ("auto", "hf", "safetensors"):
        folder.check_weights(model)


def _check_quantisation(model_config: ModelConfig) -> None:
    """The standard wheel has kernels for vLLM's methods only on a GPU."""
    stated = getattr(model_config.hf_config, "quantization_config", None) or {}
    only_the_cache = isinstance(stated, dict) and stated.get("config_groups") == {}
    is_vllms = model_config.quantization in get_args(QuantizationMethods)
    if current_platform.is_cpu() and is_vllms and not only_the_cache:
        raise ValueError(
            f"A CPU cannot run weights that are quantised with {model_config.quantization}. Use a "
            "GPU, or a checkpoint that is not quantised, with no --quantization."
        )


def check_cache_dtype(asked: str, model_config: ModelConfig) -> None:
    """`asked` is the user's own word, before vLLM reads a checkpoint's KV scales into `auto`."""
    own = str(model_config.dtype).removeprefix("torch.")
    if asked not in PLAIN_CACHE_DTYPES:
        raise ValueError(
            f"Diffusion models do not support --kv-cache-dtype {asked}: their attention has no "
            "quantised KV cache. Leave the flag out."
        )
    if asked not in ("auto", own):
        logger.warning("The KV cache has the model's type, %s, and not %s.", own, asked)


def _keep_the_cache_unquantised(config: VllmConfig) -> None:
    """Under `auto`, each layer would take the type of a quantised checkpoint's KV scales."""
    model = config.model_config
    own = str(model.dtype).removeprefix("torch.")
    quantisation = getattr(model.hf_config, "quantization_config", None) or {}
    has_scales = isinstance(quantisation, dict) and quantisation.get("kv_cache_scheme")
    if has_scales and own == "float32":  # vLLM has no name for a cache of that type
        raise ValueError(
            "This checkpoint has a kv_cache_scheme, which we can leave unused only in 16 bits. "
            "Give --dtype bfloat16 or float16."
        )
    config.cache_config.cache_dtype = own if has_scales else "auto"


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


def _worker_class() -> str:
    if current_platform.is_cuda_alike():
        return _GPU_WORKER
    if worker := getattr(current_platform, "diffusion_worker_cls", None):
        return worker
    raise ValueError(
        f"vllm-dllm cannot run diffusion models on {type(current_platform).__name__}. It needs "
        "a GPU, or its own CPU platform: vLLM's standard wheel on a machine with no GPU."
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
