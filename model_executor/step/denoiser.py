"""The state of every unfinished request: its block, its policy's fields and its options."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.model_executor.step.graphs import Record, RecordedSteps
from vllm_dllm.model_executor.step.head import Head
from vllm_dllm.model_executor.step.outcome import advance
from vllm_dllm.model_executor.step.slots import StateTable, grown, upload
from vllm_dllm.policies.base import Block, Field, Policy, Prediction
from vllm_dllm.policies.options import Options
from vllm_dllm.policies.registry import policy_class

OPENING_LANE = 0
_BLOCK_FIELDS = {
    "tokens": Field(torch.long),
    **{name: Field(torch.bool) for name in ("masked", "pending", "answer", "span")},
}


class _Opening(Policy):
    """A shifted block-causal model's first token of a block is final at once."""

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        block.commit(block.masked, prediction.candidate)


class Lane:
    """A policy, with the state and the options of the requests that chose it."""

    def __init__(self, name: str, policy: Policy, denoiser: "Denoiser") -> None:
        capacity, width, device = len(denoiser.steps), denoiser.width, denoiser.device
        self.name, self.policy = name, policy
        self.advance: Callable[[Block, Prediction, Options], Tensor] = partial(advance, policy)
        if denoiser.recorder is not None:
            self.advance = RecordedSteps(self.advance, denoiser.recorder())
        self.state = StateTable(policy.fields, capacity, width, device)
        self.host_options = np.zeros((capacity, len(policy.options)), np.float32)
        self.options = torch.zeros(self.host_options.shape, device=device)

    def grow(self, capacity: int) -> None:
        self.state.grow(capacity)
        self.host_options = grown(self.host_options, capacity)
        self.options = F.pad(self.options, (0, 0, 0, capacity - len(self.options)))

    def add(self, slot: int, values: Mapping[str, Any]) -> None:
        self.state.clear(slot)
        declared = self.policy.options.items()
        self.host_options[slot] = [option.encode(values[name]) for name, option in declared]
        self.options[slot] = upload(self.host_options[slot].copy(), self.options.device)


class Denoiser:
    """Holds every unfinished request's block and policy state, through preemption too."""

    def __init__(
        self,
        model: ModelTraits,
        embed: Callable[[Tensor], Tensor],
        compute_logits: Callable[[Tensor], Tensor],
        capacity: int,
        width: int,
        device: torch.device,
        recorder: Callable[[], Record] | None = None,
    ) -> None:
        """With a `recorder`, each policy's step is recorded as a graph and replayed."""
        self.model, self.embed, self.width, self.device = model, embed, width, device
        self.recorder = recorder
        self.head = Head(model, compute_logits, capacity, width, device)
        self.blocks = StateTable(_BLOCK_FIELDS, capacity, width, device)
        self.slots: dict[str, int] = {}
        self.lane_of = np.zeros(capacity, np.int64)
        self.steps = np.zeros(capacity, np.int64)
        self.reads = np.zeros((capacity, width), np.bool_)
        self.lanes = [Lane("", _Opening(model), self)]
        self._lane_names: dict[str, int] = {}
        self._free = list(range(capacity))

    def add(
        self, req_id: str, values: Mapping[str, Any], sampling: Sampling, prompt_length: int
    ) -> None:
        if not self._free:
            self._grow()
        slot = self.slots[req_id] = self._free.pop()
        name = values["decoding"]
        if name not in self._lane_names:
            self._lane_names[name] = len(self.lanes)
            self.lanes.append(Lane(name, policy_class(name)(self.model), self))
        self.lane_of[slot], self.steps[slot] = self._lane_names[name], 0
        lane = self.lanes[self._lane_names[name]]
        lane.add(slot, values)
        passes = lane.policy.passes(values)
        resamples = passes.verifies and (sampling.temperature > 0 or passes.resamples_greedy)
        from_p = values["confidence_from"] == "sampling"
        self.head.add(slot, sampling, prompt_length, from_p, resamples)

    def remove(self, req_id: str) -> None:
        if req_id in self.slots:
            self._free.append(self.slots.pop(req_id))

    def _grow(self) -> None:
        """Preempted requests keep their slots, so there can be more than run at once."""
        capacity = 2 * len(self.steps)
        self._free = list(range(len(self.steps), capacity))
        self.lane_of, self.steps = grown(self.lane_of, capacity), grown(self.steps, capacity)
        self.reads = grown(self.reads, capacity)
        self.head.grow(capacity)
        self.blocks.grow(capacity)
        for lane in self.lanes:
            lane.grow(capacity)
