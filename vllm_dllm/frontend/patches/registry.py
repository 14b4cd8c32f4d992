"""Patches to vLLM's tables of configs and models."""

from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel, _ModelInfo
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from vllm_dllm.model_executor.formats.families import MODEL_CLASSES
from vllm_dllm.model_executor.formats.hf_configs import CONFIG_CLASSES


def apply() -> None:
    _register_configs()
    _inspect_models_in_process()


def _register_configs() -> None:
    """Only classes in this table win over a checkpoint's code under --trust-remote-code.

    This relies on plugins being loaded before the first config is read. Delete it when vLLM has
    a public way to register a config class, or ships these model types.
    """
    for config_class in CONFIG_CLASSES:
        _CONFIG_REGISTRY[config_class.model_type] = config_class


class _InspectedInProcess(_LazyRegisteredModel):
    def inspect_model_cls(self) -> _ModelInfo:
        from vllm.platforms import current_platform

        if current_platform.is_cpu():
            return _ModelInfo.from_model_cls(self.load_model_cls())
        return super().inspect_model_cls()


def _inspect_models_in_process() -> None:
    """vLLM inspects a model in a subprocess to keep CUDA untouched, which a CPU does not need.

    It only saves a second import of vLLM at each start, so it can be deleted at any time. It
    relies on our models having been registered, by name, before this call.
    """
    for architecture in MODEL_CLASSES:
        lazy = ModelRegistry.models[architecture]
        ModelRegistry.models[architecture] = _InspectedInProcess(lazy.module_name, lazy.class_name)
