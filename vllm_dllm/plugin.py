"""The entry point that vLLM calls in each of its processes."""

import logging
import multiprocessing
import os
from functools import cache, partial

from vllm_dllm.config.vllm_version import SUPPORTED_VLLM, is_supported_vllm
from vllm_dllm.kernels.switches import VARIABLE


def declare_variable() -> None:
    """vLLM warns of a `VLLM_` variable that it does not list, and hashes those that it does."""
    from vllm import envs

    if VARIABLE in os.environ:
        envs.environment_variables[VARIABLE] = partial(os.getenv, VARIABLE)


@cache
def register() -> None:
    import vllm

    if not is_supported_vllm():
        if multiprocessing.parent_process() is None:
            logging.getLogger("vllm.dllm").warning(
                "vllm-dllm needs vLLM %s, and this is %s. Diffusion models are switched off. "
                "Other models are not affected.",
                SUPPORTED_VLLM,
                vllm.__version__,
            )
        return

    from vllm.model_executor.models.config import register_model_config

    from vllm_dllm.frontend import patches
    from vllm_dllm.frontend.startup.config_hook import DiffusionConfigHook
    from vllm_dllm.model_executor.formats.families import MODEL_CLASSES
    from vllm_dllm.model_executor.formats.hf_configs import register_tokenizers

    for architecture, model_class in MODEL_CLASSES.items():
        path = f"vllm_dllm.model_executor.models.{model_class}"
        vllm.ModelRegistry.register_model(architecture, path)
        register_model_config(architecture, DiffusionConfigHook)
    register_tokenizers()
    declare_variable()
    patches.apply()
