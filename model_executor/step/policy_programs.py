"""A policy on the device: its state, and the programs that alter embeddings and take a step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dllm.model_executor.step.conditioning import Conditioner
from vllm_dllm.model_executor.step.head import TOKEN_PROBABILITY, Head, extras_of
from vllm_dllm.model_executor.step.launcher import floats
from vllm_dllm.model_executor.step.planes import BLOCK, LINK
from vllm_dllm.model_executor.step.policy_plans import Header
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import UNSURE
from vllm_dllm.policies.base import Block, Policy, Prediction
from vllm_dllm.policies.options import Options


class NextToken(Policy):
    """The policy of a left-to-right step, whose token is final at once."""

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        block.commit(block.masked, prediction.candidate)


class Embeddings(NamedTuple):
    lookup: Callable[[Tensor], Tensor]
    inputs: Tensor  # [rows + 1, hidden size]: the backbone's input, and a row for padding
    conditioner: Conditioner | None = None


class Plan(NamedTuple):
    """What the host sent for one run of a program."""

    planes: Tensor  # [planes, windows, width]. They start with those of `Blocks` before `reads`
    numbers: Sequence[int]  # which of the pass's planes each of those is
    header: Header[Tensor]
    options: Options
    extra: Tensor  # [windows, the program's own]

    def plane(self, number: int) -> Tensor:
        return self.planes[self.numbers.index(number)]


class PolicyPrograms:
    def __init__(
        self,
        policy: Policy,
        slots: Slots,
        head: Head,
        embeddings: Embeddings,
        width: int,
        tracing: bool,
    ) -> None:
        self.policy, self.slots = policy, slots
        self._head, self._embeddings, self._tracing = head, embeddings, tracing
        self.alters_embeddings = type(policy).embed is not Policy.embed
        verifies = type(policy).passes is not Policy.passes and not policy.model.bidirectional
        self.remembers = verifies or policy.wants_divergence
        """Whether its requests may need the hidden states of their last step."""
        self.extras = extras_of(policy, tracing)
        self.spare_input_row = len(embeddings.inputs) - 1
        self.mark_names: list[str] = []
        self.chosen = slots.array(dtype=bool)
        """By slot, whether the request chose this policy."""
        chosen = self.chosen.__getitem__
        self._state = {
            name: slots.tensor(*field.shape(width), dtype=field.dtype, used_by=chosen, lanes=True)
            for name, field in policy.fields.items()
        }

    def add(self, slot: int) -> None:
        for name, field in self.policy.fields.items():
            if field.outlives_block:  # the other fields are reset at a block's first step
                self._state[name][slot] = field.initial

    def embed(self, plan: Plan) -> None:
        altered = self.embedded(plan, plan.header.state_row)
        rows = plan.plane(LINK.input_row).flatten()
        self._embeddings.inputs.index_copy_(0, rows, altered.flatten(0, 1))

    def step(self, plan: Plan) -> Tensor:
        """Returns the fields of `Blocks`, and then those of `Remarks`."""
        header = plan.header
        block = self.block(plan.planes, header, header.slot)
        prediction = self.prediction(plan.plane(LINK.entry))
        unsure = is_unsure(block, prediction, header)
        target = header.target.masked_fill(unsure, self.slots.spare)
        outcome = self.take_step(block, prediction, plan.options, target)
        self.remember(plan, target == header.slot)
        return torch.cat([outcome, self.remarks(block, prediction, unsure * UNSURE)])

    def block(self, planes: Tensor, header: Header[Tensor], state_rows: Tensor) -> Block:
        """The policy's view of the windows. `state_rows` is [windows, 1]."""
        tokens = planes[BLOCK.tokens]
        masked, pending, answer, span, shadowed = planes[BLOCK.masked : BLOCK.reads] > 0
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

    def embedded(self, plan: Plan, state_rows: Tensor) -> Tensor:
        block = self.block(plan.planes, plan.header, state_rows)
        altered = self.policy.embed(block, self._lookup(block.tokens), self._lookup, plan.options)
        return altered.to(self._embeddings.inputs.dtype)

    def _lookup(self, tokens: Tensor) -> Tensor:
        # A sharded embedding table's kernel reads its ids as one contiguous run.
        embeds = self._embeddings.lookup(tokens.flatten().contiguous())
        return embeds.unflatten(0, tokens.shape).float()

    def prediction(self, entries: Tensor) -> Prediction:
        """Gather the head's predictions at [windows, width] `entries`."""
        read = self._head.predictions.index_select(1, entries.flatten()).unflatten(1, entries.shape)
        prediction = Prediction(*read[:2].long(), *read[2:])
        if top_k := self.policy.wants_top_k:
            tokens, prediction.top_probabilities = self._head.ranked[entries][..., :top_k].unbind(2)
            prediction.top_tokens = tokens.long()
        if self.extras & TOKEN_PROBABILITY:
            prediction.token_probability = self._head.extras[0].take(entries)
        if self.policy.wants_divergence:
            prediction.divergence = self._head.extras[1].take(entries)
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

    def remember(self, plan: Plan, where: Tensor) -> None:
        """Keep this step's hidden states, for the windows in [windows, 1] `where`."""
        if self.remembers:
            targets = plan.plane(LINK.memory_row) * where  # the others write the pool's spare row
            self._head.memories.keep(targets, plan.plane(LINK.predicting_row))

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


def is_unsure(block: Block, prediction: Prediction, header: Header[Tensor]) -> Tensor:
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
