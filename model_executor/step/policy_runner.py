"""A policy as two programs on the device: one alters embeddings, and one takes the step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels.recorder import record
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.head import UNREAD, Head
from vllm_dllm.model_executor.step.launcher import Launch, float_bits, floats
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import Blocks, Group, Remarks, Step
from vllm_dllm.model_executor.step.windows import by_column
from vllm_dllm.policies.base import Block, Policy, Prediction
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Options, largest_value

_PLANES = len(Blocks._fields)
# An option can size a tensor or a loop. The profile takes it as far as this.
_LARGEST_PROFILED_OPTION = 256


class _Header(NamedTuple):
    """One [requests, 1] tensor for each field."""

    slot: Tensor
    first_step: Tensor  # of this policy, for the request
    fresh: Tensor
    start: Tensor
    length: Tensor
    filled_before: Tensor
    canvas_length: Tensor
    greedy: Tensor
    seed: Tensor
    step: Tensor


class Opening(Policy):
    """A shifted block-causal model's first token of a block is final at once."""

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        block.commit(block.masked, prediction.candidate)


class Embeddings(NamedTuple):
    lookup: Callable[[Tensor], Tensor]
    inputs: Tensor  # [rows + 1, hidden size]: the backbone's input, and a row for padding


class PolicyRunner:
    """Keeps the state and the options of the requests that chose `policy`."""

    def __init__(
        self,
        policy: Policy,
        slots: Slots,
        buckets: Buckets,
        head: Head,
        embeddings: Embeddings,
        width: int,
        tracing: bool,
    ) -> None:
        self.policy, self._slots, self._buckets = policy, slots, buckets
        self._head, self._embeddings, self._tracing = head, embeddings, tracing
        self.alters_embeddings = type(policy).embed is not Policy.embed
        self.mark_names: list[str] = []
        self.chosen = slots.array(dtype=np.bool_)
        self._started = slots.array(dtype=np.bool_)
        chosen = self.chosen.__getitem__
        self._options = slots.array(len(policy.options), dtype=np.float32, used_by=chosen)
        self._state = {
            name: slots.tensor(field.size or width, dtype=field.dtype, used_by=chosen)
            for name, field in policy.fields.items()
        }
        # What the graphs asked of the options that they were captured for, and the answers.
        self._assumed: dict[tuple[str, str | None], float] = {}

    def add(self, slot: int, values: Mapping[str, Any]) -> None:
        self._started[slot], self._options[slot] = False, self._encode(values)
        for name, field in self.policy.fields.items():
            # The first step resets the others, but it sees only as many columns as it is wide.
            if field.outlives_block and not field.size:
                self._state[name][slot] = field.initial

    def _encode(self, values: Mapping[str, Any]) -> list[float]:
        return [option.encode(values[name]) for name, option in self.policy.options.items()]

    def plan(self, step: Step, group: Group, places: np.ndarray) -> Launch:
        """`places` is [requests, width]: where the head leaves each position's prediction."""
        launch = self._plan(step, group, places, self._step)
        self._started[step.slots[group.members]] = True
        return launch

    def plan_embedding(self, step: Step, group: Group, rows: np.ndarray) -> Launch:
        """`rows` is [requests, width]: each position's row of the backbone's input."""
        return self._plan(step, group, rows, self._embed)

    def _plan(self, step: Step, group: Group, links: np.ndarray, program: Any) -> Launch:
        count, width = self._buckets.count(len(group.members), group.width), group.width
        members = np.resize(group.members, count)  # padding repeats them, and writes nowhere
        slots, windows = step.slots[members], by_column(step.records[members])
        cells = np.array([plane[members, :width] for plane in (*step.blocks[:-1], links)])
        header = np.array(
            [
                slots,
                ~self._started[slots],
                windows.fresh,
                windows.sub_start,
                windows.sub_end - windows.sub_start,
                windows.sub_start - windows.canvas_start,
                windows.canvas_end - windows.canvas_start,
                self._head.greedy[slots],
                self._head.seeds[slots],
                windows.step,
            ]
        )
        header[0, len(group.members) :] = self._slots.spare
        if program == self._embed:
            cells[-1, len(group.members) :] = len(self._embeddings.inputs) - 1
        options = self._options[slots]
        launch = self._launch(program, cells, header, options, options, {})
        return launch if self._suits_graphs(options) else launch._replace(key=None)

    def _suits_graphs(self, options: np.ndarray) -> bool:
        """A graph made for a larger value, or for more choices, serves a batch as well."""
        declared, assumed = self.policy.options, self._assumed.items()
        return all(largest_value(declared, options, *asked) <= most for asked, most in assumed)

    def _launch(
        self,
        program: Any,
        cells: np.ndarray,
        header: np.ndarray,
        options: np.ndarray,
        known_options: np.ndarray,
        answers: dict[tuple[str, str | None], float],
    ) -> Launch:
        _, count, width = cells.shape
        plan = np.concatenate([cells, header, float_bits(options)], axis=None)
        remarks = len(Remarks._fields) - (0 if self._tracing else len(Remarks._field_defaults))
        result = (_PLANES + remarks, count, width) if program == self._step else None

        def run(plan: Tensor) -> Tensor | None:
            sizes = cells.size, header.size, options.size
            planes, fields, values = plan.split(sizes)
            *block_planes, links = planes.view(cells.shape)
            own = _Header(*fields.view(len(header), count, 1))
            values = floats(values).view(options.shape)
            chosen = Options(self.policy.options, known_options, values, answers)
            return program(self._block(block_planes, own), chosen, own.slot[:, 0], links)

        return Launch((program, count, width), run, plan, result)

    def idle_launches(
        self, count: int, width: int, settings: Sequence[Mapping[str, Any]], captured: bool = False
    ) -> Iterator[Launch]:
        """For a batch that holds all of `settings`, with plans that are all padding."""
        known = np.array([self._encode(values) for values in settings], np.float32)
        cells = np.zeros((_PLANES, count, width), np.int64)
        blocks = Blocks(*cells)
        blocks.masked[:] = blocks.answer[:] = 1
        spare = self._slots.spare
        header = np.array([[spare, 1, 1, 0, width, 0, width, 1, 0, 0]] * count).T
        options, answers = known[np.arange(count) % len(known)], self._assumed if captured else {}
        launch = partial(self._launch, header=header, options=options, known_options=known)
        if self.alters_embeddings:
            cells[-1] = len(self._embeddings.inputs) - 1
            yield launch(self._embed, cells, answers=answers)
        cells[-1] = UNREAD
        yield launch(self._step, cells, answers=answers)

    def costliest_settings(self, usual: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """A batch of these takes every branch that `any_chose` and `largest` decide."""
        settings = [usual]
        for name, option in self.policy.options.items():
            values: Sequence[Any] = ()
            if isinstance(option, Choice):
                values = option.names
            elif isinstance(option, Flag):
                values = [True]
            elif isinstance(option, Integer | Number):
                values = [min(option.high, max(usual[name], _LARGEST_PROFILED_OPTION))]
            settings += [{**usual, name: value} for value in values]
        return settings

    def check_capturable(self, values: Mapping[str, Any], width: int) -> None:
        """Raises NotCapturable if a graph could not hold the policy's step."""
        for launch in self.idle_launches(2, width, [values]):
            plan = torch.from_numpy(launch.plan).to(self._slots.device)
            record(partial(launch.program, plan))

    def _block(self, planes: Sequence[Tensor], header: _Header) -> Block:
        tokens, masked, pending, answer, span = planes
        width, slots = tokens.size(1), header.slot[:, 0]
        first_step, fresh = header.first_step > 0, header.fresh > 0
        # Columns past the block's end may still hold an earlier, wider block.
        unset = fresh | (torch.arange(width, device=tokens.device) >= header.length)
        state = {}
        for name, field in self.policy.fields.items():
            reset = first_step if field.outlives_block else fresh if field.size else unset
            stored = self._state[name][:, : field.size or width].index_select(0, slots)
            state[name] = stored.masked_fill_(reset, field.initial)
        return Block(
            tokens=tokens,
            masked=masked > 0,
            pending=pending > 0,
            answer=answer > 0,
            span=span > 0,
            state=SimpleNamespace(**state),
            start=header.start,
            length=header.length,
            filled_before=header.filled_before,
            canvas_length=header.canvas_length,
            greedy=header.greedy > 0,
            seed=header.seed,
            step=header.step,
        )

    def _lookup(self, tokens: Tensor) -> Tensor:
        # A sharded embedding table's kernel reads its ids as one contiguous run.
        embeds = self._embeddings.lookup(tokens.flatten().contiguous())
        return embeds.unflatten(0, tokens.shape).float()

    def _embed(self, block: Block, options: Options, slots: Tensor, rows: Tensor) -> None:
        inputs = self._embeddings.inputs
        altered = self.policy.embed(block, self._lookup(block.tokens), self._lookup, options)
        inputs.index_copy_(0, rows.flatten(), altered.flatten(0, 1).to(inputs.dtype))

    def _prediction(self, places: Tensor) -> Prediction:
        read = self._head.predictions.index_select(1, places.flatten()).unflatten(1, places.shape)
        prediction = Prediction(*read[:2].long(), *read[2:])
        if top_k := self.policy.wants_top_k:
            tokens, prediction.top_probabilities = self._head.ranked[places][..., :top_k].unbind(2)
            prediction.top_tokens = tokens.long()
        return prediction

    def _step(self, block: Block, options: Options, slots: Tensor, places: Tensor) -> Tensor:
        """Returns the fields of `Blocks`, and then those of `Remarks`."""
        policy, prediction = self.policy, self._prediction(places)
        candidate = prediction.candidate
        policy.step(block, prediction, options)
        for name, field in policy.fields.items():
            stored, value = self._state[name], getattr(block.state, name)
            stored[:, : value.size(1)].index_copy_(0, slots, value.to(field.dtype))

        reads = policy.reads(block) & block.answer
        planes = [block.tokens, block.masked, block.pending, block.answer, block.span, reads]
        none = torch.zeros_like(candidate)
        planes += [candidate, none + policy.phase(block) if policy.phases else none]
        if self._tracing:
            marks = policy.marks(block)
            self.mark_names = list(marks)
            bits = sum((where.long() << bit for bit, where in enumerate(marks.values())), none)
            planes += [bits, prediction.confidence.view(torch.int32)]
        return torch.stack([plane.long() for plane in planes])
