"""What vLLM's own passes need of a diffusion model: its profile, its warm-up and its captures."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.states import RequestState


class DiffusionModelState(DefaultModelState):
    """The backbone always takes embeddings, since a policy may alter them."""

    supports_prompt_embeds = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shape = self.max_num_tokens + 1, self.inputs_embeds_size  # the last row is for padding
        self.inputs_embeds = torch.zeros(shape, dtype=self.dtype, device=self.device)

    def prepare_inputs(self, input_batch: InputBatch, req_states: RequestState) -> dict[str, Any]:
        # vLLM may have drawn these ids at random, so that its tuning reaches every expert.
        ids = input_batch.input_ids
        self.inputs_embeds[: len(ids)] = self.model.embed_input_ids(ids)
        return self.prepare_dummy_inputs(input_batch.num_reqs, input_batch.num_tokens_after_padding)

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return {"input_ids": None, "inputs_embeds": self.inputs_embeds[:num_tokens]}

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        """Skips the head, since `_IdleSampler` reads no logits."""
        return hidden_states

    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        return _IdleSampler(), None

    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        return True  # the model runner profiles the head and the policies itself


class _IdleSampler:
    """Takes the place of vLLM's sampler, and frees its tables. Only vLLM's warm-up calls it."""

    penalties_state = SimpleNamespace(output_bin_counts=None)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        pass

    def apply_staged_writes(self) -> None:
        pass

    def __call__(self, hidden_states: Tensor, input_batch: InputBatch) -> SamplerOutput:
        zeros = torch.zeros(input_batch.num_reqs, dtype=torch.int32, device=hidden_states.device)
        return SamplerOutput(
            zeros.long()[:, None], None, None, num_sampled=zeros, num_rejected=zeros
        )
