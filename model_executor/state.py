"""Connects the denoiser to vLLM's model runner, as its model state and its sampler."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.interface import ModelSpecificAttnMetadata
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.states import RequestState

from vllm_dllm.config.decoding import MAX_BLOCK_LENGTH
from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.config.sampling import Sampling
from vllm_dllm.model_executor.reporting.journal import Journal, count_events
from vllm_dllm.model_executor.reporting.logprobs import LogprobKeeper
from vllm_dllm.model_executor.step import rows
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.graphs import cuda_recorder
from vllm_dllm.model_executor.step.slots import upload
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.scheduler.messages import DenoisedOutput, WindowedOutput, extend
from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.scheduler.windows import Window


class _VisibleEnd(ModelSpecificAttnMetadata):
    def __init__(self, visible_end: np.ndarray) -> None:
        self.visible_end = visible_end

    def get_extra_attn_kwargs(self, attn_metadata_builder: Any, num_reqs: int) -> dict[str, Any]:
        return {"visible_end": self.visible_end}


class DiffusionModelState(DefaultModelState):
    """`step` is None in vLLM's own profiling and warm-up passes, which have no windows."""

    supports_prompt_embeds = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        defaults = decoding_defaults(self.vllm_config)
        assert defaults is not None
        width = defaults.resolve({})["block_length"]
        graphs = self.vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        self.denoiser = Denoiser(
            defaults.model,
            self.model.embed_input_ids,
            self.model.compute_logits,
            capacity=self.max_num_reqs,
            width=MAX_BLOCK_LENGTH if defaults.model.bidirectional else width,
            device=self.device,
            recorder=cuda_recorder if graphs and self.device.type == "cuda" else None,
        )
        self.journal, self.logprobs = Journal(defaults.operator["trace"]), LogprobKeeper()
        self._infills: dict[str, DecodingParams] = {}
        self.inputs_embeds = torch.zeros(
            self.max_num_tokens, self.inputs_embeds_size, dtype=self.dtype, device=self.device
        )
        self.step: Step | None = None
        self._windows: dict[str, Window[int]] = {}
        # Every tensor-parallel rank must give an unseeded request the same seed.
        replica = self.vllm_config.parallel_config.data_parallel_index
        self._seeds = np.random.default_rng([(self.model_config.seed or 0) % 2**32, replica])

    def begin_step(self, scheduled: WindowedOutput, requests: RequestState) -> None:
        self._requests, self._windows = requests, scheduled.windows
        for req_id in scheduled.finished_req_ids:
            for keeper in (self.denoiser, self.journal, self.logprobs):
                keeper.remove(req_id)
        for request in scheduled.scheduled_new_reqs:
            decoding = DecodingParams.of(request.sampling_params)
            if request.req_id not in self.denoiser.slots:  # else it resumes after preemption
                self._admit(request, decoding)
            if decoding.suffix:
                self._infills[request.req_id] = decoding
        # The runner assumes that every row's key is kept. Move it back to where they are.
        for req_id in scheduled.scheduled_cached_reqs.req_ids:
            index = requests.req_id_to_index[req_id]
            requests.num_computed_tokens.stage_write_elem(index, scheduled.windows[req_id].start)
        requests.num_computed_tokens.apply_write()

    def _admit(self, request: NewRequestData, decoding: DecodingParams) -> None:
        params, width = request.sampling_params, decoding.layout.sub_block
        sampling = Sampling.from_params(params, fallback_seed=int(self._seeds.integers(2**63)))
        self.denoiser.add(request.req_id, decoding.values, sampling, request.prompt_len)
        if decoding.values["report"]:
            self.journal.add(request.req_id, width)
        if (count := params.logprobs) is not None:
            self.logprobs.add(request.req_id, count % (self.denoiser.model.vocab_size + 1), width)

    def _place_suffixes(self) -> None:
        """A suffix goes past the answer's end, in the runner's own record of the tokens."""
        while self._infills:
            req_id, decoding = self._infills.popitem()
            tokens = self._requests.all_token_ids.gpu[self._requests.req_id_to_index[req_id]]
            suffix = upload(np.array(decoding.suffix, np.int32), self.device)
            tokens[decoding.layout.end : decoding.layout.positions] = suffix

    def preprocess_state(self, input_batch: InputBatch, *args: Any) -> None:
        if not self._windows:
            return

        def history(request: np.ndarray, position: np.ndarray) -> Tensor:
            tokens = self._requests.all_token_ids.gpu
            cell = input_batch.idx_mapping_np[request] * tokens.size(1) + position
            return tokens.take(upload(cell, self.device)).long()

        self._place_suffixes()
        windows = rows.stack([self._windows[req_id] for req_id in input_batch.req_ids])
        self.step = Step(self.denoiser, input_batch.req_ids, windows, history)
        input_batch.positions[: input_batch.num_tokens] = upload(
            self.step.rows.position, self.device
        )
        self.inputs_embeds[: input_batch.num_tokens] = self.step.input_embeddings()

    def prepare_attn(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self.step is not None:
            kwargs["model_specific_attn_metadata"] = _VisibleEnd(self.step.rows.visible_end)
        return super().prepare_attn(*args, **kwargs)

    def prepare_inputs(self, input_batch: InputBatch, req_states: RequestState) -> dict[str, Any]:
        input_batch.logits_indices = slice(None)  # the sampler chooses the rows itself
        return self.prepare_dummy_inputs(input_batch.num_reqs, input_batch.num_tokens_after_padding)

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return {"input_ids": None, "inputs_embeds": self.inputs_embeds[:num_tokens]}

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        return DiffusionSampler(self), None

    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        self.denoiser.head.profile(hidden_states)
        return True

    def end_step(self, output: ModelRunnerOutput) -> DenoisedOutput:
        step, self.step, self._windows = self.step, None, {}
        if step is None:
            return extend(output, DenoisedOutput)
        outcome, emitted = step.read_back(), output.sampled_token_ids
        if logprobs := self.logprobs.collect(step, outcome, emitted):
            output.logprobs = LogprobsLists(*logprobs)
        return extend(
            output,
            DenoisedOutput,
            progress=step.progress(outcome),
            counts=count_events(step, outcome),
            notes=self.journal.notes(step, outcome, emitted),
        )


class DiffusionSampler:
    """Takes hidden states where vLLM's sampler takes logits."""

    penalties_state = SimpleNamespace(output_bin_counts=None)

    def __init__(self, state: DiffusionModelState) -> None:
        self.state = state

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        """The denoiser keeps requests by id, so that they survive preemption."""

    def apply_staged_writes(self) -> None:
        """Nothing is staged."""

    def __call__(self, hidden_states: Tensor, input_batch: InputBatch) -> SamplerOutput:
        zeros = torch.zeros(input_batch.num_reqs, dtype=torch.int32, device=hidden_states.device)
        step = self.state.step
        tokens, counts = step.finish(hidden_states) if step else (zeros.long()[:, None], zeros)
        return SamplerOutput(tokens, None, None, num_sampled=counts.int(), num_rejected=zeros)
