"""A policy as two programs on the device: one alters embeddings, and one takes the step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.model_executor.step import policy_plans
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.head import TOKEN_PROBABILITY, Head, extras_of
from vllm_dllm.model_executor.step.launcher import Launch, ProgramName, float_bits, floats
from vllm_dllm.model_executor.step.policy_plans import Header, PassPlan
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import (
    INPUT_ROW,
    MEMORY_ROW,
    PLACE,
    PLANES,
    PREDICTING_ROW,
    READS,
    UNSURE,
    Group,
    Remarks,
)
from vllm_dllm.policies.base import Block, Policy, Prediction
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Options, largest_value

_NO_EXTRA = np.zeros((0, 0), np.int64)
Answers = dict[tuple[str, str | None], float]
# A program's plan packs only the planes that it needs: those before READS, and then these.
_PACKED_INPUT_ROW = READS  # to embed
PACKED_PLACE, _PACKED_PREDICTING_ROW, _PACKED_MEMORY_ROW = range(READS, READS + 3)  # to step


class NextToken(Policy):
    """The policy of a left-to-right step, whose token is final at once."""

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        block.commit(block.masked, prediction.candidate)


class Embeddings(NamedTuple):
    lookup: Callable[[Tensor], Tensor]
    inputs: Tensor  # [rows + 1, hidden size]: the backbone's input, and a row for padding


class Program(NamedTuple):
    kind: str
    run: Callable[[Tensor, Header, Options, Tensor], Tensor | None]  # takes the parts of a plan
    planes: np.ndarray  # which of the pass's planes are packed into its plan
    result_planes: int = 0
    extra_width: Callable[[int], int] = lambda width: 0  # of a window's row of `extra`, by width


class PolicyRunner:
    """Keeps the state and the options of the requests that chose `policy`."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        slots: Slots,
        buckets: Buckets,
        head: Head,
        embeddings: Embeddings,
        width: int,
        tracing: bool,
    ) -> None:
        self.name, self.policy, self.slots, self.buckets = name, policy, slots, buckets
        self._head, self._embeddings, self._tracing = head, embeddings, tracing
        self.alters_embeddings = type(policy).embed is not Policy.embed
        verifies = type(policy).passes is not Policy.passes and not policy.model.bidirectional
        self.remembers = verifies or policy.wants_divergence
        """Whether its requests may need the hidden states of their last step."""
        self.extras = extras_of(policy, tracing)
        untraced = 0 if tracing else len(Remarks._field_defaults)
        self.result_planes = PLANES + len(Remarks._fields) - untraced
        self._embed_program = Program(
            "embedding", self._embed, np.array([*range(READS), INPUT_ROW])
        )
        memory_planes = [PREDICTING_ROW, MEMORY_ROW] if self.remembers else []
        self.step_planes = np.array([*range(READS), PLACE, *memory_planes])
        self._step_program = Program("step", self._step, self.step_planes, self.result_planes)
        self.mark_names: list[str] = []
        self.chosen = slots.array(dtype=np.bool_)
        """By slot, whether the request chose this policy."""
        chosen = self.chosen.__getitem__
        self._options = slots.array(len(policy.options), dtype=np.float32, used_by=chosen)
        self._option_bits = slots.array(len(policy.options), dtype=np.int64, used_by=chosen)
        self._state = {
            name: slots.tensor(*field.shape(width), dtype=field.dtype, used_by=chosen, lanes=True)
            for name, field in policy.fields.items()
        }
        self._spares = np.array([slots.spare, slots.lanes, slots.lanes])
        # What `any_chose` and `largest` returned while the graphs were captured.
        self._captured_answers: Answers = {}

    def add(self, slot: int, values: Mapping[str, Any]) -> None:
        self._options[slot] = self._encode(values)
        self._option_bits[slot] = float_bits(self._options[slot])
        for name, field in self.policy.fields.items():
            if field.outlives_block:  # the other fields are reset at a block's first step
                self._state[name][slot] = field.initial

    def _encode(self, values: Mapping[str, Any]) -> list[float]:
        return [option.encode(values[name]) for name, option in self.policy.options.items()]

    def plan(self, plan: PassPlan, group: Group) -> Launch:
        return self.launch(self._step_program, plan, group)

    def plan_embedding(self, plan: PassPlan, group: Group) -> Launch:
        return self.launch(self._embed_program, plan, group)

    def launch(
        self,
        program: Program,
        plan: PassPlan,
        group: Group,
        extra: np.ndarray = _NO_EXTRA,
        headers: np.ndarray | None = None,
    ) -> Launch:
        """`extra` and `headers` have an entry for each window of the pass."""
        members, count = group.members, self.buckets.count(len(group.members), group.width)
        options = self._options.take(plan.step.slots.take(members), axis=0)
        parts = plan.headers if headers is None else headers, plan.step.planes, extra
        launch = self._launch(program, members, count, group.width, *parts, options, {})
        return launch if self._suits_graphs(options) else launch._replace(key=None)

    def _suits_graphs(self, options: np.ndarray) -> bool:
        """Whether the captured graphs serve a batch with these [requests, options] values. A graph
        that was captured for a larger value, or for more choices, does."""
        declared, captured = self.policy.options, self._captured_answers.items()
        return all(largest_value(declared, options, *asked) <= most for asked, most in captured)

    def _launch(
        self,
        program: Program,
        members: np.ndarray,
        count: int,
        width: int,
        headers: np.ndarray,
        planes: np.ndarray,
        extra: np.ndarray,
        known_options: np.ndarray,
        answers: Answers,
    ) -> Launch:
        parts = headers, planes, program.planes, extra, program.extra_width(width)
        plan = policy_plans.pack(members, count, width, *parts, self._option_bits, self._spares)
        result = (program.result_planes, count, width) if program.result_planes else None
        run = partial(self._run, program, width, known_options, answers)
        name = ProgramName(self.name, program.kind, width)
        return Launch((name, count), run, plan.reshape(count, -1), result, name)

    def _run(
        self,
        program: Program,
        width: int,
        known_options: np.ndarray,
        answers: Answers,
        plan: Tensor,
    ) -> Tensor | None:
        # `len` would fix a compiled program to one count of windows, and `size` does not.
        planes, count, declared = len(program.planes), plan.size(0), self.policy.options
        sizes = planes * width, len(Header._fields), len(declared), program.extra_width(width)
        packed, fields, values, extra = plan.flatten().split([count * size for size in sizes])
        options = Options(
            declared, known_options, floats(values).view(count, len(declared)), answers
        )
        header = Header(*fields.view(-1, count, 1))
        packed, extra = packed.view(planes, count, width), extra.view(count, sizes[-1])
        return program.run(packed, header, options, extra)

    def idle_launches(
        self, count: int, width: int, settings: Sequence[Mapping[str, Any]], captured: bool = False
    ) -> Iterator[Launch]:
        """For a batch that holds all of `settings`, with plans that are all padding."""
        if self.alters_embeddings:
            yield self.idle_launch(self._embed_program, count, width, settings, captured)
        yield self.idle_launch(self._step_program, count, width, settings, captured)

    def idle_launch(
        self,
        program: Program,
        count: int,
        width: int,
        settings: Sequence[Mapping[str, Any]],
        captured: bool,
        extra: np.ndarray = _NO_EXTRA,
    ) -> Launch:
        known = np.array([self._encode(values) for values in settings], np.float32)
        self._option_bits[self.slots.spare] = float_bits(known[0])
        parts = policy_plans.idle(self.slots, width, spare_row=len(self._embeddings.inputs) - 1)
        answers = self._captured_answers if captured else {}
        members = np.zeros(1, np.int64)
        return self._launch(program, members, count, width, *parts, extra, known, answers)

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

    def _embed(self, packed: Tensor, header: Header, options: Options, _: Tensor) -> None:
        altered = self.embedded(packed, header, options, header.state_row)
        rows = packed[_PACKED_INPUT_ROW].flatten()
        self._embeddings.inputs.index_copy_(0, rows, altered.flatten(0, 1))

    def _step(self, packed: Tensor, header: Header, options: Options, _: Tensor) -> Tensor:
        """Returns the fields of `Blocks`, and then those of `Remarks`."""
        block = self.block(packed, header, header.slot)
        prediction = self.prediction(packed[PACKED_PLACE])
        unsure = is_unsure(block, prediction, header)
        target = header.target.masked_fill(unsure, self.slots.spare)
        outcome = self.take_step(block, prediction, options, target)
        self.remember(packed, target == header.slot)
        return torch.cat([outcome, self.remarks(block, prediction, unsure * UNSURE)])

    def block(self, planes: Tensor, header: Header, state_rows: Tensor) -> Block:
        """The policy's view of the windows. `planes` starts with the fields of `Blocks` before
        `reads`, and `state_rows` is [windows, 1]."""
        tokens, (masked, pending, answer, span, shadowed) = planes[0], planes[1:READS] > 0
        width, fresh, rows = tokens.size(1), header.fresh > 0, state_rows[:, 0]
        state = {
            name: self._state[name][:, : field.columns or width].index_select(0, rows)
            for name, field in self.policy.fields.items()
        }
        if per_block := [item for item in self.policy.fields.items() if not item[1].outlives_block]:
            # Columns past the block's end may still hold an earlier, wider block.
            unset = fresh | (torch.arange(width, device=tokens.device) >= header.length)
            for name, field in per_block:
                state[name].masked_fill_(
                    _like(fresh if field.columns else unset, state[name]), field.initial
                )
        return Block(
            tokens=tokens,
            masked=masked,
            pending=pending,
            answer=answer,
            span=span,
            state=SimpleNamespace(**state),
            start=header.start,
            length=header.length,
            filled_before=header.filled_before,
            canvas_length=header.canvas_length,
            greedy=header.greedy > 0,
            seed=header.seed,
            step=header.step,
            shadowed=shadowed,
        )

    def embedded(
        self, planes: Tensor, header: Header, options: Options, state_rows: Tensor
    ) -> Tensor:
        block = self.block(planes, header, state_rows)
        altered = self.policy.embed(block, self._lookup(block.tokens), self._lookup, options)
        return altered.to(self._embeddings.inputs.dtype)

    def _lookup(self, tokens: Tensor) -> Tensor:
        # A sharded embedding table's kernel reads its ids as one contiguous run.
        embeds = self._embeddings.lookup(tokens.flatten().contiguous())
        return embeds.unflatten(0, tokens.shape).float()

    def prediction(self, places: Tensor) -> Prediction:
        """Gather the head's predictions at [windows, width] `places`."""
        read = self._head.predictions.index_select(1, places.flatten()).unflatten(1, places.shape)
        prediction = Prediction(*read[:2].long(), *read[2:])
        if top_k := self.policy.wants_top_k:
            tokens, prediction.top_probabilities = self._head.ranked[places][..., :top_k].unbind(2)
            prediction.top_tokens = tokens.long()
        if self.extras & TOKEN_PROBABILITY:
            prediction.token_probability = self._head.extras[0].take(places)
        if self.policy.wants_divergence:
            prediction.divergence = self._head.extras[1].take(places)
        return prediction

    def take_step(
        self,
        block: Block,
        prediction: Prediction,
        options: Options,
        targets: Tensor,
        skips: Tensor | None = None,
    ) -> Tensor:
        """Run the policy's step, and store its new state in the rows `targets`. Returns the fields
        of `Blocks`. The state of the windows in `skips` stays as it was."""
        policy, count = self.policy, targets.size(0)
        before = {} if skips is None else {k: v.clone() for k, v in vars(block.state).items()}
        policy.step(block, replace(prediction), options)
        for name, field in policy.fields.items():
            stored, value = self._state[name], getattr(block.state, name).to(field.dtype)
            expected = count, *field.shape(block.tokens.size(1))
            if not _fits(value, count, stored):
                raise ValueError(
                    f"The field {name!r} must have the shape {expected}, not {tuple(value.shape)}. "
                    "Declare a further dimension as in Field(dtype, size=(None, 4))."
                )
            if skips is not None:
                value = before[name][:, : value.size(1)].where(_like(skips, value), value)
            put_rows(stored, targets, value)
        shadowed = block.shadowed & block.filled
        reads = (policy.reads(block) & block.answer) | shadowed
        flags = torch.stack(
            [block.masked, block.pending, block.answer, block.span, shadowed, reads]
        )
        return torch.cat([block.tokens[None], flags]).long()

    def remember(self, packed: Tensor, where: Tensor) -> None:
        """Keep this step's hidden states, for the windows in [windows, 1] `where`."""
        if self.remembers:
            targets = packed[_PACKED_MEMORY_ROW] * where  # the others write the pool's spare row
            self._head.memories.keep(targets, packed[_PACKED_PREDICTING_ROW])

    def remarks(self, block: Block, prediction: Prediction, verdict: Tensor) -> Tensor:
        """[fields of Remarks, windows, width]"""
        policy, none = self.policy, torch.zeros_like(prediction.candidate)
        planes = [prediction.candidate, none + policy.phase(block) if policy.phases else none]
        planes.append(none + verdict)
        if self._tracing:
            marks = policy.marks(block)
            self.mark_names = list(marks)
            bits = sum((where.long() << bit for bit, where in enumerate(marks.values())), none)
            planes += [bits, prediction.confidence.view(torch.int32), prediction.top]
            judged = prediction.token_probability
            planes.append(none if judged is None else judged.view(torch.int32))
        return torch.stack([plane.long() for plane in planes])


def is_unsure(block: Block, prediction: Prediction, header: Header) -> Tensor:
    """[windows, 1]: whether it has masks, and none of them reaches `refresh_below`."""
    reaches = block.masked & ~(prediction.confidence < floats(header.refresh_below))
    return block.masked.any(1, keepdim=True) & ~reaches.any(1, keepdim=True)


def put_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """Write the first columns of [windows, 1] `rows`. Compiled code that wrote to a slice of the
    table would copy all of it."""
    if values.size(1) == table.size(1):
        table.index_copy_(0, rows[:, 0], values)
    else:
        table[rows, torch.arange(values.size(1), device=table.device)] = values


def _like(flags: Tensor, state: Tensor) -> Tensor:
    """[windows, columns] `flags`, to broadcast over any further dimensions of `state`."""
    return flags.view(*flags.shape, *[1] * (state.ndim - 2))


def _fits(value: Tensor, count: int, stored: Tensor) -> bool:
    if value.ndim != stored.ndim or value.shape[2:] != stored.shape[2:]:
        return False
    return value.size(0) == count and value.size(1) <= stored.size(1)
