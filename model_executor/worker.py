"""vLLM's worker, with the model runner of diffusion models."""

from typing import Any

from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.gpu_worker import Worker

from vllm_dllm.config.moved_hooks import moved_overrides, moved_patches, refuse_moved
from vllm_dllm.config.vllm_hooks import CPU_OVERRIDES, CPU_PATCHES, WORKER_OVERRIDES
from vllm_dllm.model_executor import graph_mode
from vllm_dllm.model_executor.adapters import adapter_fault
from vllm_dllm.model_executor.attention import ATTENTION_BACKEND
from vllm_dllm.model_executor.models.base import Weights
from vllm_dllm.model_executor.ranks import check_ranks_agree
from vllm_dllm.model_executor.reloading import check_checkpoint
from vllm_dllm.model_executor.runner import DiffusionModelRunner


class DiffusionWorker(Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Here, since vLLM could rename any other method, and then never call it.
        refuse_moved(moved_overrides(WORKER_OVERRIDES))
        if current_platform.is_cpu():
            refuse_moved([*moved_overrides(CPU_OVERRIDES), *moved_patches(CPU_PATCHES)])
        super().__init__(*args, **kwargs)

    def _make_model_runner(self) -> DiffusionModelRunner:
        return DiffusionModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        check_ranks_agree(self.vllm_config)
        register_backend(AttentionBackendEnum.CUSTOM, ATTENTION_BACKEND)
        super().load_model(*args, **kwargs)
        # Our tables must survive sleep mode, which offloads this pool but may discard the weights'.
        with self._maybe_get_memory_pool_context(tag="runtime"):
            self.model_runner.build_denoiser()

    def compile_or_warm_up_model(self) -> Any:
        graph_mode.check(self.vllm_config)  # vLLM may have lowered it, for attention or the model
        with self.model_runner.warming_up():
            times = super().compile_or_warm_up_model()
        self.model_runner.try_the_model()
        return times

    def reload_weights(
        self,
        weights_iterator: Weights | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if weights_iterator is None:
            check_checkpoint(self.get_model(), self.vllm_config, weights_path)
        self.model_runner.before_new_weights()
        super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)

    def start_weight_update(self) -> None:
        self.model_runner.before_new_weights()
        super().start_weight_update()

    def failed_policies(self) -> dict[str, str]:
        return self.model_runner.builder.failed

    def uncompiled_programs(self) -> dict[str, str]:
        return self.model_runner.builder.uncompiled

    def check_adapter(
        self, name: str, lora_id: int, path: str, reloads: bool
    ) -> tuple[str | None, str | None]:
        """Why a request cannot use this LoRA adapter, if so, and the version of its folder that is
        in memory, if the request will use that. A loaded one needs no files."""
        if lora_id in self.list_loras() and not reloads:
            return None, self.model_runner.adapters.versions.get(lora_id, "unknown")
        return adapter_fault(name, path, self.model_runner.lora_manager._adapter_manager), None

    def add_lora(self, lora_request: LoRARequest) -> bool:
        lora = lora_request
        adapter = lora.lora_name, lora.lora_int_id, lora.lora_path, lora.load_inplace
        # A subclass brings its own tensors, which an RL framework has made in this process.
        if type(lora) is LoRARequest and (fault := self.check_adapter(*adapter)[0]):
            raise ValueError(fault)
        if lora.load_inplace or lora.lora_int_id not in self.list_loras():
            self.model_runner.adapters.note_loading(lora)
        return super().add_lora(lora_request)
