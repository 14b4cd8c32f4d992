"""The denoising loop for all running requests. Nothing in this folder imports vLLM.

A pass is three calls. `plan` works out on the CPU, from the last pass's outcome, all that the
device needs. `launch` uploads that and starts the device. `settle` takes in the read-back.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.model_executor.recorder import record
from vllm_dllm.model_executor.step import blocks, drafts, groups, noise, rows, windows
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.cached_inputs import CachedInputs
from vllm_dllm.model_executor.step.chains import ChainPrograms, Lanes
from vllm_dllm.model_executor.step.conditioning import SelfConditioning
from vllm_dllm.model_executor.step.head import Head
from vllm_dllm.model_executor.step.launcher import Launch, Launcher
from vllm_dllm.model_executor.step.lookahead import Lookahead
from vllm_dllm.model_executor.step.planes import (
    BLOCK,
    BLOCK_PLANES,
    LINK,
    Blocks,
)
from vllm_dllm.model_executor.step.policy_plans import PassPlan
from vllm_dllm.model_executor.step.policy_programs import Embeddings, NextToken, PolicyPrograms
from vllm_dllm.model_executor.step.policy_runner import PolicyRunner
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import (
    TAKEN,
    Outcome,
    Remarks,
    Step,
)
from vllm_dllm.model_executor.step.tables import (
    RequestTables,
)
from vllm_dllm.model_executor.unseeded import refuse_unseeded_draws
from vllm_dllm.policies.base import Policy
from vllm_dllm.policies.registry import policy_class
from vllm_dllm.scheduler.params import DecodingParams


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
        inputs, conditioner = embeddings.inputs, embeddings.conditioner
        self.conditioning = conditioner and SelfConditioning(
            conditioner, inputs, slots, buckets, width
        )
        self.head = Head(
            model, compute_logits, inputs[:-1], slots, buckets, width, self.conditioning
        )
        self.tables = RequestTables.create(slots, context, width, model.vocab_size)
        self._blocks = slots.array(BLOCK_PLANES, width, dtype=np.int32, lanes=True)
        self.lookahead = Lookahead(self.tables, slots, self._blocks)
        self._lanes = Lanes(slots, width)
        self._cached_inputs = CachedInputs(slots, self.tables, embeddings.inputs)
        untraced = 0 if tracing else len(Remarks._field_defaults)
        self._result_planes = BLOCK_PLANES + len(Remarks._fields) - untraced
        self._guessers: list[np.ndarray] = []  # the members of each launch that is guessing
        self.weights_version = 0
        """Rises when the weights are replaced. Each request then drops what the old weights
        drafted, at its next step."""
        self._version_of = slots.array(dtype=np.int64)
        self.runners: list[PolicyRunner] = []
        self._runner_index: dict[str, int] = {}
        self.missed_graphs = False
        """Whether the last pass ran a program for which no graph had been captured."""
        # Each draft is verified by a window of its own, one position wide.
        widths = (1, *(buckets.widths if model.pattern.is_causal_model else ()))
        in_order = replace(buckets, max_requests=slots.capacity + slots.lanes, widths=widths)
        self._add_runner("left-to-right decoding", NextToken(model), in_order)

    def _add_runner(self, name: str, policy: Policy, buckets: Buckets) -> int:
        programs = PolicyPrograms(
            policy, self.slots, self.head, self.embeddings, self.width, self.tracing
        )
        self.head.reserve_extras(programs.extras, policy.wants_top_k)
        if programs.remembers:
            self.head.memories.open_pool(long_blocks=self.model.bidirectional)
        chains = ChainPrograms(programs, self._lanes)
        self.runners.append(PolicyRunner(name, programs, chains, buckets, self._result_planes))
        return len(self.runners) - 1

    def add_policy(self, name: str) -> None:
        """Only at start-up: this can move the head's tables, whose addresses the graphs hold."""
        if name not in self._runner_index:
            policy = policy_class(name)(self.model)
            self._runner_index[name] = self._add_runner(name, policy, self.buckets)

    def index_of(self, name: str) -> int:
        """A policy's index in `runners`."""
        return self._runner_index[name]

    def runner(self, name: str) -> PolicyRunner:
        return self.runners[self.index_of(name)]

    def check_capturable(self, values: Mapping[str, Any]) -> None:
        """Raises NotCapturable if a graph could not hold the programs of this policy."""
        for program in self._trial_programs(values["decoding"], [values]):
            record(program)

    def check_seeded(self, values: Mapping[str, Any]) -> None:
        """Raises UnseededDraw if the policy draws random numbers of its own, in any branch."""
        name = values["decoding"]
        for program in self._trial_programs(name, self.runner(name).every_branch(values)):
            refuse_unseeded_draws(program)

    def _trial_programs(
        self, name: str, settings: Sequence[Mapping[str, Any]]
    ) -> Iterator[Callable[[], object]]:
        for launch in self.runner(name).idle_launches(2, self.width, settings):
            yield partial(launch.program, torch.from_numpy(launch.plan).to(self.slots.device))

    def launches_to_capture(
        self, settings: Mapping[str, Sequence[Mapping[str, Any]]]
    ) -> Iterator[Launch]:
        """Every program of the policies in `settings`, in every shape, the largest first."""
        for count, width in self.buckets.group_shapes():
            for name, own in settings.items():
                yield from self.runner(name).idle_launches(count, width, own, captured=True)
        if not self.model.bidirectional:
            runner = self.runners[groups.NEXT_TOKEN]
            for count, width in runner.buckets.group_shapes():
                yield from runner.idle_launches(count, width, [{}], captured=True, chained=False)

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
        remembered = None if resumes else self._begin(slot, decoding, sampling, tokens)
        self.head.memories.add(req_id, slot, remembered)
        if self.head.adjustments.adjusted[slot]:
            self.head.adjustments.turns.join(slot)
        self.tables.start_from(slot, kept, tokens)
        if not resumes:
            at = self.tables.progress[slot]
            known = self.tables.history[slot, : at.known]
            at.in_order = drafts.goes_in_order(self.tables, slot, known)
        self.lookahead.forget(slot)
        return slot, resumes

    def _begin(
        self, slot: int, decoding: DecodingParams, sampling: Sampling, prompt: Sequence[int]
    ) -> int:
        """Returns how many hidden states the request must remember from step to step."""
        values, policy = decoding.values, self.index_of(decoding.values["decoding"])
        if self.conditioning:  # a guess would lack the prediction that its step takes in
            decoding = replace(decoding, lookahead=0)
        self.tables.add(slot, decoding, policy, sampling.ends_at, self.model.closing_ids)
        self.lookahead.quotas.add(slot)
        self._version_of[slot] = self.weights_version

        runner = self.runners[policy]
        for other in self.runners:
            other.programs.chosen[slot] = other is runner
        runner.add(slot, values)
        passes = runner.policy.passes(values)
        resamples = passes.verifies and (sampling.temperature > 0 or passes.resamples_greedy)
        from_filtered = values["confidence_from"] == "sampling"
        self.head.add(slot, sampling, len(prompt), from_filtered, resamples, runner.programs.extras)
        self.head.temper(slot, partial(runner.policy.step_temperature, values))
        remembers = resamples or runner.policy.wants_divergence
        return decoding.layout.sub_block if remembers else 0

    def remove(self, req_id: str, preempted: bool = False) -> None:
        self.head.memories.remove(req_id, preempted)
        if req_id in self.slots.of:
            self.head.adjustments.turns.leave(self.slots.of[req_id])
        if preempted:
            self.slots.suspend(req_id)
        else:
            self.slots.release(req_id)

    def plan(
        self,
        granted: np.ndarray,
        grants: np.ndarray,
        capacities: np.ndarray,
        bitmasks: Mapping[int, np.ndarray],
        other_rows: int = 0,
    ) -> Step | None:
        """Returns the next pass's plan, or None if no request can run.

        `granted` holds the requests' slots. For each, `grants` has its rows and `capacities` its
        positions of KV cache. `bitmasks` is by slot. The pass also holds `other_rows`, which score
        text.
        """
        tables, mask_id = self.tables, self.model.mask_id
        if self.weights_version:
            outdated = granted[self._version_of[granted] != self.weights_version]
            tables.reopen(outdated)
            self.lookahead.forget(outdated)
            self._version_of[outdated] = self.weights_version
        head = self.head
        if waiting := head.memories.assign_rows() + head.adjustments.assign_rows(tables.history):
            capacities = capacities * ~np.isin(granted, waiting)  # so they sit this pass out
        budget = len(self.head.hidden) - other_rows
        chosen = windows.choose(tables, granted, grants, capacities, budget)
        if not len(chosen):
            return None
        chosen = windows.for_python(self.lookahead.extend(chosen, capacities, budget))
        grouped = groups.group(chosen, tables.requests, [each.buckets for each in self.runners])
        width = max((group.width for group in grouped), default=1)
        texts = tables.history, tables.assumed, tables.is_fixed
        planes = blocks.gather(chosen, self._blocks, *texts, width, mask_id)
        by_window = blocks.read_frontiers(planes, chosen, bitmasks)
        laid_out = rows.lay_out(chosen, planes[BLOCK.shadowed])
        planes[LINK.input_row] = len(self.embeddings.inputs) - 1  # the padding's, unless set below
        ids = rows.input_ids(chosen, laid_out.position, laid_out.holds, planes, *texts, mask_id)
        if self.model.pattern.noisy_blocks:
            tokens = self.model.tokenizer_size
            noise.fill_masks(chosen, planes, laid_out.position, ids, head.seeds, tokens)
        reads = blocks.find_reads(chosen, laid_out.predicts, planes, bool(self.conditioning))
        self.head.memories.link(chosen, planes)
        return Step(chosen, laid_out, ids, planes, reads, grouped, by_window)

    def launch(self, step: Step, inputs: Launch, backbone: Callable[[], Tensor]) -> None:
        """`inputs` fills `embeddings.inputs`, and `backbone` gives the hidden states for them."""
        embeddings, steps = self.policy_launches(step)
        if self.conditioning:
            embeddings += self.conditioning.plan(step.records, step.rows)
        before, after = [inputs, *embeddings], [*self.head.plan(step, self.tables), *steps]

        def run_backbone() -> Tensor:
            if self.model.bidirectional:
                altering = [runner.programs.alters_embeddings for runner in self.runners]
                self._cached_inputs.exchange(step, altering)
            return backbone()

        self.run(before, run_backbone, after)
        self.missed_graphs = any(map(self.launcher.missed_graph, before + after))

    def run(
        self, before: Sequence[Launch], backbone: Callable[[], Tensor], after: Sequence[Launch] = ()
    ) -> None:
        launcher = self.launcher
        launcher.upload([*before, *after])
        for _ in before:
            launcher.run_next()
        hidden = backbone()
        self.head.hidden[: len(hidden)] = hidden
        for _ in after:
            launcher.run_next()
        launcher.read_back()

    def policy_launches(self, step: Step) -> tuple[list[Launch], list[Launch]]:
        """Those that come before the backbone, and those that come after the head."""
        plan = PassPlan(step, self.tables, self.head)
        return self._plan_embeddings(plan), self._plan_policies(plan)

    def _plan_embeddings(self, plan: PassPlan) -> list[Launch]:
        return [
            self.runners[group.policy].plan_embedding(plan, group)
            for group in plan.step.groups
            if self.runners[group.policy].programs.alters_embeddings
        ]

    def _plan_policies(self, plan: PassPlan) -> list[Launch]:
        """Every check comes before any guess, because a guess overwrites the lanes' state, which
        the checks compare with."""
        steps, guesses = [], list[tuple[np.ndarray, Launch]]()
        for group in plan.step.groups:
            runner = self.runners[group.policy]
            steps.append(runner.plan_step(plan, group))
            if group.chained and not plan.step.windows.depth[group.members[0]]:
                guesses += runner.plan_guesses(plan, group)
        self._guessers = [members for members, _ in guesses]
        return steps + [launch for _, launch in guesses]

    def settle(self, step: Step) -> Outcome:
        """Wait for the pass's read-back, and move every request on."""
        self.launcher.wait()
        results, count = self.launcher.results(), len(step.groups)
        planes = np.zeros((self._result_planes, *step.planes.shape[1:]), np.int32)
        for group, result in zip(step.groups, results, strict=False):
            blocks.scatter(planes, group.members, result)
        after, remarks = Blocks(*planes[:BLOCK_PLANES]), Remarks(*planes[BLOCK_PLANES:])
        if step.bitmasks:
            blocks.commit_frontiers(step, after, remarks.candidate)
        taken, mask_id = remarks.verdict[:, 0] == TAKEN, self.model.mask_id
        written, emitted = blocks.take_in(
            self.tables, step.records, step.planes, planes, taken, self._blocks, mask_id
        )
        billed_rows = self.lookahead.billed_rows(step.records, taken)
        outcome = Outcome(after, remarks, taken, written, emitted, billed_rows)
        self.head.memories.take_in(step.records, step.planes, taken)
        self.head.adjustments.keep_previous_blocks(step, taken)
        self.lookahead.take_in(step, outcome, zip(self._guessers, results[count:], strict=True))
        if self.model.bidirectional and len(unsure := step.slots[outcome.unsure]):
            self.tables.refresh(unsure)
            self.lookahead.forget(unsure)
        return outcome
