"""A policy on the host: its requests' options, and the launches of its programs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vllm_dllm.model_executor.step import policy_plans
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.chains import ChainPrograms
from vllm_dllm.model_executor.step.launcher import Launch, ProgramName, float_bits, floats
from vllm_dllm.model_executor.step.planes import ASSUMED, BLOCK, BLOCK_PLANES, LINK
from vllm_dllm.model_executor.step.policy_plans import HEADER_FIELDS, Header, PassPlan
from vllm_dllm.model_executor.step.policy_programs import Plan, PolicyPrograms
from vllm_dllm.model_executor.step.records import Records
from vllm_dllm.model_executor.step.step import Group, Step
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Options, largest_value

_NO_EXTRA = np.zeros((0, 0), np.int64)
Answers = dict[tuple[str, str | None], float]


class ProgramSpec(NamedTuple):
    """A program, with the shapes of its plan and of its result."""

    kind: str
    run: Callable[[Plan], Tensor | None]
    planes: np.ndarray  # those of the pass that are packed into its plan
    result_planes: int = 0
    idle_extra: Callable[[int], np.ndarray] = lambda width: _NO_EXTRA  # one window's, by width


class PolicyRunner:
    def __init__(
        self,
        name: str,
        programs: PolicyPrograms,
        chains: ChainPrograms,
        buckets: Buckets,
        result_planes: int,
    ) -> None:
        self.name, self.policy, self.programs = name, programs.policy, programs
        self.buckets, self._slots = buckets, programs.slots
        block = BLOCK[: BLOCK.reads]
        stepping = [*block, LINK.entry]
        if programs.remembers:
            stepping += [LINK.predicting_row, LINK.memory_row]
        self._embed = ProgramSpec("embedding", programs.embed, np.array([*block, LINK.input_row]))
        self._step = ProgramSpec("step", programs.step, np.array(stepping), result_planes)
        checking, forecasts = np.array([*stepping, *ASSUMED]), policy_plans.idle_forecasts
        self._check = ProgramSpec("check", chains.check, checking, result_planes, forecasts)
        self._guess = ProgramSpec(
            "guess", chains.guess, checking[:0], BLOCK_PLANES + 1, policy_plans.idle_upcoming
        )
        count, chosen = len(self.policy.options), programs.chosen.__getitem__
        self._options = self._slots.array(count, dtype=np.float32, used_by=chosen)
        self._option_bits = self._slots.array(count, dtype=np.int64, used_by=chosen)
        self._spares = policy_plans.padding(self._slots).view(np.int64)
        # What `any_chose` and `largest` returned while the graphs were captured.
        self._captured_answers: Answers = {}

    def add(self, slot: int, values: Mapping[str, Any]) -> None:
        self._options[slot] = self._encode(values)
        self._option_bits[slot] = float_bits(self._options[slot])
        self.programs.add(slot)

    def _encode(self, values: Mapping[str, Any]) -> list[float]:
        return [option.encode(values[name]) for name, option in self.policy.options.items()]

    def plan_embedding(self, plan: PassPlan, group: Group) -> Launch:
        return self._launch(self._embed, plan.step, group, plan.headers, _NO_EXTRA)

    def plan_step(self, plan: PassPlan, group: Group) -> Launch:
        if group.chained:
            return self._launch(self._check, plan.step, group, plan.headers, plan.forecasts)
        return self._launch(self._step, plan.step, group, plan.headers, _NO_EXTRA)

    def plan_guesses(self, plan: PassPlan, group: Group) -> Iterator[tuple[np.ndarray, Launch]]:
        """For a chained group of real windows: the members and the launch of each depth."""
        quotas = plan.step.windows.quota[group.members]
        for depth in range(1, quotas.max() + 1):
            deep = group._replace(members=group.members[quotas >= depth])
            headers = policy_plans.headers_to_guess(plan.headers, depth, self._slots.first_lane_row)
            yield deep.members, self._launch(self._guess, plan.step, deep, headers, plan.upcoming)

    def _launch(
        self,
        spec: ProgramSpec,
        step: Step,
        group: Group,
        headers: Records[Header],
        extra: np.ndarray,
    ) -> Launch:
        """`headers` and `extra` are by window of the pass."""
        members, count = group.members, self.buckets.count(len(group.members), group.width)
        options = self._options.take(step.slots.take(members), axis=0)
        parts = headers, step.planes, extra
        launch = self._pack(spec, members, count, group.width, *parts, options, {})
        return launch if self._suits_graphs(options) else launch._replace(key=None)

    def _suits_graphs(self, options: np.ndarray) -> bool:
        """Whether the captured graphs serve a batch with these [requests, options] values. A graph
        that was captured for a larger value, or for more choices, does."""
        declared, captured = self.policy.options, self._captured_answers.items()
        return all(largest_value(declared, options, *asked) <= most for asked, most in captured)

    def idle_launches(
        self,
        count: int,
        width: int,
        settings: Sequence[Mapping[str, Any]],
        captured: bool = False,
        chained: bool = True,
    ) -> Iterator[Launch]:
        """Every program, for a batch that has all of `settings`. An *idle* launch has a plan that
        is all padding, for a profile or a capture."""
        specs = [self._embed, self._step] if self.programs.alters_embeddings else [self._step]
        chained = chained and not self.policy.model.pattern.self_conditions
        if chained and count <= self.buckets.most_members(width, chained):
            specs += [self._check, self._guess]
        known = np.array([self._encode(values) for values in settings], np.float32)
        self._option_bits[self._slots.spare] = float_bits(known[0])
        members, headers = np.zeros(1, np.int64), policy_plans.idle_header(self._slots, width)
        planes = policy_plans.idle_planes(width, self.programs.spare_input_row)
        for spec in specs:
            parts = headers, planes, spec.idle_extra(width)
            answers = self._captured_answers if captured else {}
            yield self._pack(spec, members, count, width, *parts, known, answers)

    def _pack(
        self,
        spec: ProgramSpec,
        members: np.ndarray,
        count: int,
        width: int,
        headers: Records[Header],
        planes: np.ndarray,
        extra: np.ndarray,
        known_options: np.ndarray,
        answers: Answers,
    ) -> Launch:
        parts = headers, planes, spec.planes, extra, spec.idle_extra(width).size
        plan = policy_plans.pack(members, count, width, *parts, self._option_bits, self._spares)
        result = (spec.result_planes, count, width) if spec.result_planes else None
        run = partial(self._unpack_and_run, spec, width, known_options, answers)
        name = ProgramName(self.name, spec.kind, width)
        return Launch((name, count), run, plan.reshape(count, -1), result, name)

    def _unpack_and_run(
        self,
        spec: ProgramSpec,
        width: int,
        known_options: np.ndarray,
        answers: Answers,
        plan: Tensor,
    ) -> Tensor | None:
        # `len` would fix a compiled program to one count of windows, and `size` does not.
        numbers, count, declared = spec.planes.tolist(), plan.size(0), self.policy.options
        sizes = len(numbers) * width, HEADER_FIELDS, len(declared), spec.idle_extra(width).size
        planes, fields, values, extra = plan.flatten().split([count * size for size in sizes])
        options = Options(
            declared, known_options, floats(values).view(count, len(declared)), answers
        )
        header = Header(*fields.view(-1, count, 1))
        planes, extra = planes.view(len(numbers), count, width), extra.view(count, sizes[-1])
        return spec.run(Plan(planes, numbers, header, options, extra))

    def every_branch(self, usual: Mapping[str, Any], largest: int = 1) -> list[Mapping[str, Any]]:
        """A batch of these takes every branch that `any_chose` decides, and raises each number to
        `largest` if it may go that far."""
        settings = [usual]
        for name, option in self.policy.options.items():
            values: Sequence[Any] = ()
            if isinstance(option, Choice):
                values = option.names
            elif isinstance(option, Flag):
                values = [True]
            elif isinstance(option, Integer | Number):
                values = [min(option.high, max(usual[name], largest))]
            settings += [{**usual, name: value} for value in values]
        return settings
