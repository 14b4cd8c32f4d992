"""The host's tables, by slot, which follow every running request from window to window."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step import text_index
from vllm_dllm.model_executor.step.records import Records, as_records, record_type
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.scheduler.geometry import NONE, Progress
from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.limits import EXPECTED_MATCH, PROMPT_MATCH
from vllm_dllm.scheduler.params import DecodingParams


@dataclass(frozen=True, kw_only=True)
class Request(Layout):
    """What never changes. `DecodingParams` explains the last four."""

    policy: int  # its index in `Denoiser.runners`
    expected_length: int
    lookahead: int
    constrained: bool
    takes_drafts: bool
    repeats_prompt: bool


@dataclass(slots=True)
class RequestProgress(Progress):
    steps_taken: int = 0
    block_steps: int = 0  # of those, in the sub-block of the last
    ended: int = 0  # its answer is complete, though the scheduler may not know yet
    under_repair: int = 0
    approved_end: int = 0  # a window may assume only tokens before this, which a grammar has seen
    drafts_start: int = 0  # the positions that `RequestTables.drafts` holds tokens for
    drafts_end: int = 0


_REQUEST, _PROGRESS = record_type(Request), record_type(RequestProgress)
OF_PROMPT, OF_EXPECTED = _TEXTS = range(2)


class RequestTables(NamedTuple):
    requests: Records[Request]
    progress: Records[RequestProgress]
    history: np.ndarray  # [slots, context]: the prompt, the emitted tokens, and the fixed text
    is_fixed: np.ndarray  # [slots, context]: text past the prompt that the model does not write
    assumed: np.ndarray  # the same for one pass: the history's end, and what lookahead assumes next
    expected: np.ndarray  # [slots, context]: the text that the client expects as the answer
    text_indexes: np.ndarray  # [slots, texts, rows, context]: see `text_index`
    drafts: np.ndarray  # [slots, width]: the tokens of the last DRAFTING window
    ends_at: np.ndarray  # [slots, vocab]: whether a token ends the answer

    @classmethod
    def create(cls, slots: Slots, context: int, width: int, vocab_size: int) -> "RequestTables":
        requests: Records[Request] = slots.records(_REQUEST)
        indexes = len(_TEXTS), text_index.INDEX_ROWS, context
        return cls(
            requests=requests,
            progress=slots.records(_PROGRESS),
            history=slots.array(context, dtype=np.int32),
            is_fixed=slots.array(context, dtype=np.bool_),
            assumed=slots.array(context, dtype=np.int32, used_by=_is_rebuilt),
            expected=slots.array(
                context, dtype=np.int32, used_by=lambda slot: requests[slot].expected_length
            ),
            text_indexes=slots.array(*indexes, dtype=np.int32, used_by=_is_rebuilt),
            drafts=slots.array(width, dtype=np.int32),
            ends_at=slots.array(vocab_size, dtype=np.bool_),
        )

    def add(
        self,
        slot: int,
        decoding: DecodingParams,
        policy: int,
        ends: Sequence[int],
        closing: Sequence[int],
    ) -> None:
        request = Request(
            **vars(decoding.layout),
            policy=policy,
            expected_length=len(decoding.prediction),
            lookahead=decoding.lookahead,
            constrained=decoding.constrained,
            takes_drafts=decoding.takes_drafts,
            repeats_prompt=decoding.repeats_prompt,
        )
        self.requests[slot] = as_records(_REQUEST, request)[0]
        self.progress[slot] = as_records(_PROGRESS, RequestProgress())[0]
        self.expected[slot, : request.expected_length] = decoding.prediction
        self.is_fixed[slot] = False
        self._fix(slot, request.prompt_length, decoding.blanks)
        self._fix(slot, request.end, [*decoding.suffix, *closing][: request.suffix_length])
        self.ends_at[slot] = False
        self.ends_at[slot, [token for token in ends if 0 <= token < self.ends_at.shape[1]]] = True

    def _fix(self, slot: int, start: int, tokens: Sequence[int]) -> None:
        self.history[slot, start : start + len(tokens)] = tokens
        self.is_fixed[slot, start : start + len(tokens)] = np.not_equal(tokens, NONE)

    def start_from(self, slot: int, kept: int, tokens: Sequence[int]) -> None:
        """The request has new pages, which hold only the keys before `kept`."""
        self.history[slot, : len(tokens)] = tokens
        at, request, indexes = self.progress[slot], self.requests[slot], self.text_indexes[slot]
        at.kept, at.known, at.cached_block = kept, max(len(tokens), request.first_open), NONE
        expected = self.expected[slot, : request.expected_length]
        text_index.build(indexes[OF_EXPECTED], expected, EXPECTED_MATCH)
        if request.repeats_prompt:
            prompt = self.history[slot, : request.prompt_length]
            text_index.build(indexes[OF_PROMPT], prompt, PROMPT_MATCH)

    def repair(self, slot: int, valid_end: int, forced: Sequence[int]) -> None:
        """A constraint keeps the tokens before `valid_end`, and then asks for `forced`."""
        at, known = self.progress[slot], valid_end + len(forced)
        self.history[slot, valid_end:known] = forced
        at.known, at.stepped_sub_block, at.ended = known, NONE, False
        at.under_repair, at.in_order = True, False

    def reopen(self, slots: np.ndarray) -> None:
        """After new weights: mask again what is not yet final, and rebuild a canvas's cache."""
        for slot in slots:
            self.progress[slot].stepped_sub_block = NONE
        self.refresh(slots)

    def refresh(self, slots: Iterable[int]) -> None:
        """Have the next step run the whole canvas."""
        for slot in slots:
            at = self.progress[slot]
            at.begun_block = at.cached_block = NONE


@compiled
def next_open(tables: RequestTables, slot: int, position: int) -> int:
    """The first position from this one on that is not fixed text, or else the answer's end."""
    while position < tables.requests[slot].answer_end and tables.is_fixed[slot, position]:
        position += 1
    return position


def _is_rebuilt(slot: int) -> bool:
    """So a preempted request keeps no copy."""
    return False
