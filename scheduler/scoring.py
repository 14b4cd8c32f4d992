"""The windows that score given text. Integers only.

They do not depend on what the model predicts, so the scheduler and the worker each step through
them with a `Cursor` of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_dllm.scheduler.geometry import (
    Window,
    count_rows,
    cut_prefill,
    end_with_block,
    predict_in_order,
    store_only,
)
from vllm_dllm.scheduler.grants import Demand


@dataclass(frozen=True)
class Scoring:
    """Read the logprob of each of `targets` at its place in `positions`, which ascend."""

    positions: Sequence[int]
    targets: Sequence[int]
    length: int  # of the text
    last_token: int  # left out of the prompt, since vLLM refuses one that fills the context
    shifted: bool
    block: int  # the size of the blocks that are masked, one a pass. 0 scores left to right
    reach: int  # positions of KV cache that the windows may touch
    generates: bool = False  # afterwards it generates, from position 0 and on the same pages
    guidance: float = 0.0  # classifier-free. If not 0, a pass with the prompt masked comes first
    prompt_length: int = 0  # only guidance needs it
    origin: int = 0  # blocks are counted from here

    @property
    def narrowest_pass(self) -> int:
        """Rows that one pass must be able to take."""
        if not self.block:
            return 1 if self.shifted else 2
        return min(self.reach, self.block * (1 + self.shifted))

    @property
    def reusable(self) -> int:
        """The keys before this may come from the prefix cache. Later rows must run, for logits."""
        first = self.positions[0]
        if not self.block:
            return first - 1
        return max(0, self._block_start(first) - self.shifted * self.block)

    @property
    def rows(self) -> int:
        """The rows of all its passes, if nothing comes from the prefix cache."""
        if not self.block:
            return self.length - 1 + (0 if self.shifted else self.length - self.positions[0])
        starts = self.masked_blocks()
        return starts[-1] + sum(min(self.block, self.reach - start) for start in starts)

    def masked_blocks(self) -> list[int]:
        """The start of the block that each pass masks."""
        starts = sorted(set(map(self._block_start, self.positions)))
        return starts * 2 if self.guidance else starts

    def _block_start(self, position: int) -> int:
        return position - (position - self.origin) % self.block


class Cursor:
    """How far a text has been scored. Each window has rows of plain text, whose keys are kept, and
    then masks, whose keys are not."""

    def __init__(self, scoring: Scoring, kept: int) -> None:
        self.scoring, self.kept = scoring, kept
        self.blocks_left = scoring.masked_blocks()[::-1] if scoring.block else []

    @property
    def done(self) -> bool:
        if self.scoring.block:
            return not self.blocks_left
        return self.kept == self.scoring.length - 1

    def window(self, limit: int) -> Window:
        """The next window, cut to `limit` rows. If it cannot be cut that far, it is empty."""
        scoring, kept = self.scoring, self.kept
        window = self._of_block(limit) if scoring.block else self._left_to_right(limit)
        return window if count_rows(window) <= limit else self._storing(kept)

    def advance(self, window: Window) -> None:
        self.kept = window.store_end
        if self.scoring.block and window.end > window.store_end:
            self.blocks_left.pop()

    def _storing(self, end: int) -> Window:
        scoring = self.scoring
        shift, stride = int(scoring.shifted), scoring.block or 1
        window = Window(start=self.kept, shift=shift, origin=scoring.origin, store_stride=stride)
        store_only(window, end)
        return window

    def _left_to_right(self, limit: int) -> Window:
        """A shifted model's row predicts the next token. An unshifted one needs a probe for each
        token too, so only half as many fit."""
        scoring, kept = self.scoring, self.kept
        end = min(scoring.length - 1, kept + limit)
        first_read = max(kept, scoring.reusable)
        if scoring.shifted or end <= first_read:
            return self._storing(end)
        room = kept + limit - first_read
        window = self._storing(first_read + min(end - first_read, room // 2))
        predict_in_order(window, first_read + 1, window.end + 1)
        return window

    def _of_block(self, limit: int) -> Window:
        """Masks the next block. To a bidirectional model the whole text is one block."""
        scoring, window = self.scoring, self._storing(self.blocks_left[-1])
        end_with_block(window, min(window.end + scoring.block, scoring.reach))
        # A shifted model predicts a block's first token from the block before.
        cut_prefill(window, scoring.block, limit, behind=scoring.shifted)
        return window


@dataclass(slots=True, kw_only=True)
class ScoringDemand(Demand):
    """The worker runs exactly the rows granted, so none is granted while a pass is in flight."""

    scoring: Scoring
    budget: int
    cursor: Cursor = field(init=False)

    def __post_init__(self) -> None:
        self.cursor = Cursor(self.scoring, 0)

    def start_from(self, kept: int, known: int, is_new: bool) -> None:
        self.cursor, self.kept, self.shared = Cursor(self.scoring, kept), kept, kept
        self.positions = 0

    def rows(self, in_flight: int) -> int:
        return self.chunk(0, in_flight, self.budget)

    def chunk(self, known: int, in_flight: int, limit: int) -> int:
        return 0 if in_flight else count_rows(self.cursor.window(limit))

    def positions_needed(self, known: int, in_flight: int) -> int:
        return self.scoring.reach

    def positions_wanted(self, known: int, in_flight: int) -> int:
        return 0

    def shared_rows(self, rows: int) -> int:
        """How many of the next window's `rows` other requests may read from the prefix cache."""
        window = self.cursor.window(rows)
        return 0 if self.scoring.generates else window.store_end - window.start


class Scores:
    """The scheduler's side of scoring. It follows each request's cursor, and holds its logprobs
    back until it has a token, because vLLM sends no output without one."""

    def __init__(self, demands: dict[str, Demand]) -> None:
        self._demands = demands
        self.unsent: dict[str, Any] = {}

    def add(self, req_id: str, scoring: Scoring, budget: int) -> None:
        usual = self._demands[req_id]
        self._demands[req_id] = ScoringDemand(
            usual.bounds, usual.last_turn, usual.looks_ahead, scoring=scoring, budget=budget
        )

    def take_in(self, output: Any) -> None:
        """`output` is a DenoisedOutput."""
        for req_id, rows in output.scored.items():
            if isinstance(demand := self._demands.get(req_id), ScoringDemand):
                self._advance(req_id, demand, rows)
        finished, output.prompt_logprobs_dict = output.prompt_logprobs_dict, {}
        self.unsent |= {req_id: finished[req_id] for req_id in finished if req_id in self._demands}
        for req_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if tokens and req_id in self.unsent:
                output.prompt_logprobs_dict[req_id] = self.unsent.pop(req_id)

    def _advance(self, req_id: str, demand: ScoringDemand, rows: int) -> None:
        demand.cursor.advance(demand.cursor.window(rows))
        if demand.cursor.done and demand.scoring.generates:
            generating = Demand(demand.bounds, demand.last_turn, demand.looks_ahead)
            self._demands[req_id] = generating
            generating.start_from(0, demand.scoring.length, is_new=True)
