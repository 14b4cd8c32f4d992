"""vLLM's worker, with the model runner of diffusion models."""

from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.gpu_worker import Worker

from vllm_dllm.config.engine import ATTENTION_BACKEND
from vllm_dllm.model_executor.runner import DiffusionModelRunner


class DiffusionWorker(Worker):
    def _make_model_runner(self) -> DiffusionModelRunner:
        return DiffusionModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        register_backend(AttentionBackendEnum.CUSTOM, ATTENTION_BACKEND)
        super().load_model(*args, **kwargs)
        # Not while the weights load: sleep mode would discard these tables with them.
        self.model_runner.build_denoiser()

    def compile_or_warm_up_model(self) -> Any:
        with self.model_runner.warming_up():
            return super().compile_or_warm_up_model()
