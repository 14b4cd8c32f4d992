"""vLLM's worker, passing windows to the model state and progress back to the scheduler."""

from typing import Any

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from vllm_dllm.config.engine import ATTENTION_BACKEND
from vllm_dllm.scheduler.messages import DenoisedOutput, WindowedOutput


class DiffusionWorker(Worker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        register_backend(AttentionBackendEnum.CUSTOM, ATTENTION_BACKEND)
        super().load_model(*args, **kwargs)

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if isinstance(scheduler_output, WindowedOutput):
            runner = self.model_runner
            runner.model_state.begin_step(scheduler_output, runner.req_states)
        return super().execute_model(scheduler_output)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> DenoisedOutput:
        # Only vLLM's warm-up sends a grammar, and it would be applied to hidden states.
        return self.model_runner.model_state.end_step(super().sample_tokens(None).get_output())
