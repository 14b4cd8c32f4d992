"""The denoising loop for all running requests. Nothing in this folder imports vLLM.

A step is three calls. `plan` works out on the CPU, from the last step's outcome, all that the
device needs. `launch` uploads that and starts the device. `settle` takes in the read-back.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.model_executor.step import blocks, rows
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.head import FIRST_READ, Head
from vllm_dllm.model_executor.step.launcher import Launch, Launcher
from vllm_dllm.model_executor.step.policy_runner import Embeddings, Opening, PolicyRunner
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import Blocks, Group, Outcome, Remarks, Step
from vllm_dllm.model_executor.step.windows import Cursors, Kind
from vllm_dllm.policies.base import Policy
from vllm_dllm.policies.registry import policy_class
from vllm_dllm.scheduler.params import DecodingParams

OPENING, NO_POLICY = 0, -1


class Denoiser:
    def __init__(
        self,
        model: ModelTraits,
        embeddings: Embeddings,
        compute_logits: Callable[[Tensor], Tensor],
        launcher: Launcher,
        buckets: Buckets,
        context: int,
        width: int,
        tracing: bool = False,
    ) -> None:
        """`width` is the longest block that a request can have."""
        self.model, self.embeddings, self.launcher = model, embeddings, launcher
        self.buckets, self.width, self.tracing = buckets, width, tracing
        self.slots = slots = Slots(buckets.max_requests, embeddings.inputs.device)
        hidden = torch.zeros_like(embeddings.inputs[:-1])
        self.head = Head(model, compute_logits, hidden, slots, buckets, width)
        self.cursors = Cursors(slots)
        self.history = np.zeros((slots.capacity, context), np.int32)
        """By position: the prompt, the emitted tokens, and the suffix of an infill."""
        self._blocks = slots.array(len(Blocks._fields), width, dtype=np.int32)
        self._ends_at = slots.array(model.vocab_size, dtype=np.bool_)
        self._steps_taken = self.cursors.progress["steps_taken"]
        self.weights_version = 0
        """When it rises, each request drops what the old weights drafted, at its next step."""
        self._version_of = slots.array(dtype=np.int64)
        self._policy_of = slots.array(dtype=np.int64)
        self.runners: list[PolicyRunner] = []
        self._runner_index: dict[str, int] = {}
        self.missed_graphs = False
        """Whether the last step ran a program for which no graph had been captured."""
        self._add_runner(Opening(model))

    def _add_runner(self, policy: Policy) -> int:
        parts = self.slots, self.buckets, self.head, self.embeddings, self.width, self.tracing
        self.head.rank_at_least(policy.wants_top_k)
        self.runners.append(PolicyRunner(policy, *parts))
        return len(self.runners) - 1

    def runner(self, name: str) -> PolicyRunner:
        if name not in self._runner_index:
            self._runner_index[name] = self._add_runner(policy_class(name)(self.model))
        return self.runners[self._runner_index[name]]

    def add(
        self,
        req_id: str,
        decoding: DecodingParams,
        sampling: Sampling,
        tokens: Sequence[int],
        kept: int,
    ) -> tuple[int, bool]:
        """Returns the request's slot, and whether it resumes after preemption."""
        slot, resumes = self.slots.take(req_id)
        layout, values = decoding.layout, decoding.values
        self.history[slot, : len(tokens)] = tokens
        self.history[slot, layout.end : layout.end + len(decoding.suffix)] = decoding.suffix
        if not resumes:
            self.cursors.add(slot, layout)
            self._version_of[slot] = self.weights_version
            self._choose_policy(slot, values, sampling, layout.prompt_length)
            self._ends_at[slot] = False
            ends = [token for token in sampling.ends_at if 0 <= token < self.model.vocab_size]
            self._ends_at[slot, ends] = True
        self.cursors.start_from(slot, kept, len(tokens))
        return slot, resumes

    def _choose_policy(
        self, slot: int, values: Mapping[str, Any], sampling: Sampling, prompt_length: int
    ) -> None:
        runner = self.runner(values["decoding"])
        self._policy_of[slot] = self._runner_index[values["decoding"]]
        for other in self.runners:
            other.chosen[slot] = other is runner
        runner.add(slot, values)
        passes = runner.policy.passes(values)
        self.head.add(
            slot,
            sampling,
            self.history[slot, :prompt_length],
            from_p=values["confidence_from"] == "sampling",
            resamples=passes.verifies and (sampling.temperature > 0 or passes.resamples_greedy),
            ranks=runner.policy.wants_top_k > 0,
        )

    def repair(self, slot: int, valid_end: int, forced: Sequence[int]) -> None:
        """A constraint keeps the tokens before `valid_end`, and then asks for `forced`."""
        self.history[slot, valid_end : valid_end + len(forced)] = forced
        self.cursors.restart_block(slot, valid_end + len(forced))

    def end(self, slot: int) -> None:
        self.cursors.progress["ended"][slot] = True

    def plan(
        self,
        granted: np.ndarray,
        grants: np.ndarray,
        capacities: np.ndarray,
        bitmasks: Mapping[int, np.ndarray],
        other_rows: int = 0,
    ) -> Step | None:
        """`granted` holds slots, each with its rows in `grants` and its room in the cache in
        `capacities`. `bitmasks` is by slot. The pass also holds `other_rows`, which score text.
        Returns None if no request can run."""
        if self.weights_version:
            self.cursors.reopen(granted[self._version_of[granted] != self.weights_version])
            self._version_of[granted] = self.weights_version
        budget, mask_id = len(self.head.hidden) - other_rows, self.model.mask_id
        windows = self.cursors.choose(granted, grants, capacities, budget)
        if not len(windows):
            return None
        groups = list(self._group(windows))
        width = max((group.width for group in groups), default=1)
        planes = blocks.gather(windows, self._blocks, self.history, width, mask_id)
        by_window = blocks.read_frontiers(Blocks(*planes), windows, bitmasks)
        laid_out = rows.lay_out(windows)
        input_ids, shown_at = rows.input_ids(windows, planes[blocks.TOKENS], self.history, mask_id)
        reads = blocks.find_reads(windows, planes[blocks.READS])
        return Step(windows, laid_out, input_ids, planes, shown_at, reads, groups, by_window)

    def _group(self, windows: np.ndarray) -> Iterator[Group]:
        policies = np.where(windows["kind"] == Kind.OPEN, OPENING, self._policy_of[windows["slot"]])
        policies[windows["kind"] == Kind.WRITE] = NO_POLICY
        lengths = windows["sub_end"] - windows["sub_start"]
        widest_first = np.argsort(-lengths, kind="stable")
        for policy in sorted(set(policies.tolist()) - {NO_POLICY}):
            members = widest_first[policies[widest_first] == policy]
            while len(members):
                width = self.buckets.width(int(lengths[members[0]]))
                count = self.buckets.most_members(width)
                yield Group(policy, members[:count], width)
                members = members[count:]

    def launch(self, step: Step, inputs: Launch, backbone: Callable[[], Tensor]) -> None:
        """`inputs` fills `embeddings.inputs`, and `backbone` gives the hidden states for them."""
        before = [inputs, *self._plan_embeddings(step)]
        after = [*self.head.adjustments.plan_counts(step, self.history), *self.head.plan(step)]
        places = np.zeros_like(step.blocks.reads)
        places[step.reads.request, step.reads.column] = FIRST_READ + np.arange(len(step.reads.row))
        after += [self.runners[group.policy].plan(step, group, places) for group in step.groups]

        launcher = self.launcher
        launcher.upload(before + after)
        for _ in before:
            launcher.run_next()
        hidden = backbone()
        self.head.hidden[: len(hidden)] = hidden
        for _ in after:
            launcher.run_next()
        launcher.read_back()
        self.missed_graphs = any(map(launcher.missed_graph, before + after))

    def launch_backbone(self, inputs: Launch, backbone: Callable[[], Tensor]) -> None:
        """For a pass in which no request denoises."""
        self.launcher.upload([inputs])
        self.launcher.run_next()
        hidden = backbone()
        self.head.hidden[: len(hidden)] = hidden
        self.launcher.read_back()  # so that `wait` covers the upload

    def _plan_embeddings(self, step: Step) -> list[Launch]:
        groups = [group for group in step.groups if self.runners[group.policy].alters_embeddings]
        if not groups:
            return []
        row_of = np.where(step.shown_at < 0, len(self.embeddings.inputs) - 1, step.shown_at)
        return [self.runners[group.policy].plan_embedding(step, group, row_of) for group in groups]

    def settle(self, step: Step) -> Outcome:
        self.launcher.wait()
        results = self.launcher.results()
        count = len(results[0]) if results else blocks.PLANES + 2
        planes = np.zeros((count, *step.planes.shape[1:]), np.int32)
        for group, result in zip(step.groups, results, strict=True):
            blocks.scatter(planes, group.members, result)
        after, remarks = Blocks(*planes[: blocks.PLANES]), Remarks(*planes[blocks.PLANES :])
        if step.bitmasks:
            blocks.commit_frontiers(step, after, remarks.candidate)
        tables = self._blocks, self.history, self._ends_at, self.cursors.layouts
        changes = blocks.take_in(
            step.records, step.planes, planes, *tables, self.cursors.progress, self.model.mask_id
        )
        return Outcome(after, remarks, *changes)
