"""Patches to vLLM's tables of configs and models."""

from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel, _ModelInfo
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from vllm_dllm.model_executor.formats.families import FAMILIES
from vllm_dllm.model_executor.formats.hf_configs import CONFIG_CLASSES


def apply() -> None:
    _register_configs()
    _inspect_models_in_process()


def _register_configs() -> None:
    """Only classes in this table win over a checkpoint's code under --trust-remote-code."""
    for config_class in CONFIG_CLASSES:
        _CONFIG_REGISTRY[config_class.model_type] = config_class


class _InspectedInProcess(_LazyRegisteredModel):
    def inspect_model_cls(self) -> _ModelInfo:
        from vllm.platforms import current_platform

        if current_platform.is_cpu():
            return _ModelInfo.from_model_cls(self.load_model_cls())
        return super().inspect_model_cls()


def _inspect_models_in_process() -> None:
    """vLLM imports itself again in a subprocess to keep CUDA untouched. The host has no CUDA."""
    for architecture in FAMILIES:
        lazy = ModelRegistry.models[architecture]
        ModelRegistry.models[architecture] = _InspectedInProcess(lazy.module_name, lazy.class_name)
