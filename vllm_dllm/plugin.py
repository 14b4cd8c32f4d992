"""The entry point that vLLM calls in each of its processes."""

from functools import cache


@cache
def register() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import register_model_config

    from vllm_dllm import patches
    from vllm_dllm.model_executor.config import DiffusionConfigHook
    from vllm_dllm.model_executor.families import FAMILIES

    for architecture, family in FAMILIES.items():
        model_class = f"vllm_dllm.model_executor.models.{family.model_class}"
        ModelRegistry.register_model(architecture, model_class)
        register_model_config(architecture, DiffusionConfigHook)
    patches.apply()
