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
from vllm_dllm.model_executor.step.step import Blocks, Group, Outcome, Reads, Step
from vllm_dllm.model_executor.step.windows import Cursors, Kind, Windows, cut_prefills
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
        self.cursors = Cursors(model, slots)
        self.history = np.zeros((slots.capacity, context), np.int32)
        """By position: the prompt, the emitted tokens, and the suffix of an infill."""
        self._blocks = slots.array(len(Blocks._fields), width, dtype=np.int32).swapaxes(0, 1)
        self._ends_at = slots.array(model.vocab_size, dtype=np.bool_)
        self._ended = slots.array(dtype=np.bool_)
        self._steps_taken = slots.array(dtype=np.int64)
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
            self._ended[slot], self._steps_taken[slot], self._ends_at[slot] = False, 0, False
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
        self._ended[slot] = False

    def end(self, slot: int) -> None:
        self._ended[slot] = True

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
        running, windows = self._choose_windows(granted, grants, capacities, other_rows)
        if not len(running):
            return None
        slots = granted[running]
        groups = list(self._group(slots, windows))
        width = max((group.width for group in groups), default=1)
        blocks.open_new(self._blocks, self.history, slots, windows, self.model.mask_id)
        current = Blocks(*self._blocks[:, slots, :width])

        by_place = {i: bitmasks[s] for i, s in enumerate(slots.tolist()) if s in bitmasks}
        by_place = blocks.read_frontiers(current, windows, by_place)
        request, column = np.nonzero(current.reads * (windows.kind != Kind.WRITE)[:, None])
        predicting = rows.predicting_rows(windows, request, column, self.model.shifted)

        laid_out = rows.lay_out(windows)
        known = self.history[slots[laid_out.request], laid_out.position]
        input_ids = np.where(laid_out.is_known, known, self.model.mask_id)
        shown = np.flatnonzero(laid_out.column >= 0)
        input_ids[shown] = current.tokens[laid_out.request[shown], laid_out.column[shown]]
        return Step(
            granted=granted,
            running=running,
            slots=slots,
            windows=windows,
            rows=laid_out,
            input_ids=input_ids,
            blocks=current,
            reads=Reads(request, column, predicting),
            groups=groups,
            steps_taken=self._steps_taken[slots],
            bitmasks=by_place,
        )

    def _choose_windows(
        self, granted: np.ndarray, grants: np.ndarray, capacities: np.ndarray, other_rows: int
    ) -> tuple[np.ndarray, Windows]:
        """A grant may have been made before the last outcome was known, so it can be too small.
        Such a window takes rows that the others leave, or else waits for the next pass."""
        windows = self.cursors.next_windows(granted)
        if not self.model.bidirectional and (windows.rows > grants).any():
            windows = cut_prefills(windows, grants, self.cursors.layouts.block[granted])
        runs = ~self._ended[granted] & (windows.start + windows.rows <= capacities)
        if (excess := runs * np.maximum(windows.rows - grants, 0)).any():
            taken = other_rows + (runs * np.minimum(windows.rows, grants)).sum()
            left = len(self.head.hidden) - taken
            runs &= (excess == 0) | (excess.cumsum() <= left)
        running = np.flatnonzero(runs)
        return running, windows if len(running) == len(granted) else windows.take(running)

    def _group(self, slots: np.ndarray, windows: Windows) -> Iterator[Group]:
        policies = np.where(windows.kind == Kind.OPEN, OPENING, self._policy_of[slots])
        policies[windows.kind == Kind.WRITE] = NO_POLICY
        lengths = windows.sub_end - windows.sub_start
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
        shown = np.flatnonzero(step.rows.column >= 0)
        row_of = np.full_like(step.blocks.reads, len(self.embeddings.inputs) - 1)
        row_of[step.rows.request[shown], step.rows.column[shown]] = shown
        return [self.runners[group.policy].plan_embedding(step, group, row_of) for group in groups]

    def settle(self, step: Step) -> Outcome:
        self.launcher.wait()
        outcome = blocks.outcome_of(step, self.launcher.results(), self.model.mask_id)
        slots, windows = step.slots, step.windows
        self._blocks[:, slots, : outcome.written.shape[1]] = outcome.blocks
        self._steps_taken[slots] += windows.kind != Kind.WRITE

        request, column = np.nonzero(outcome.emitted)
        self.history[slots[request], windows.sub_start[request] + column] = outcome.tokens
        known = windows.known + outcome.emitted.sum(1)
        # The scheduler may hear of an end one pass late, and that pass must not be wasted.
        self._ended[slots] = known >= self.cursors.layouts.answer_end[slots]
        self._ended[slots[request[self._ends_at[slots[request], outcome.tokens]]]] = True

        unmasked = blocks.leading_zeros(outcome.blocks.masked)
        first_mask = np.minimum(windows.sub_start + unmasked, windows.sub_end)
        span_end = first_mask + outcome.blocks.span.sum(1)
        self.cursors.advance(slots, windows, known, first_mask, span_end)
        return outcome
