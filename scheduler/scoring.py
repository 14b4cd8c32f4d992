"""The windows that score given text. Integers only.

They depend on no outcome, so the scheduler and the worker each follow them with a `Cursor`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_dllm.scheduler.geometry import Window, count_rows, cut_prefill, predict_in_order
from vllm_dllm.scheduler.grants import Demand


@dataclass(frozen=True)
class Scoring:
    """Read the logprob of each of `targets` at its place in `positions`, which ascend."""

    positions: Sequence[int]
    targets: Sequence[int]
    length: int  # of the text
    last_token: int  # sent apart, since vLLM refuses a prompt that fills the context
    shifted: bool
    block: int  # the positions of one such block are masked together. 0: left to right
    reach: int  # positions of KV cache that the windows may touch
    generates: bool = False  # the request then starts afresh, on the same pages
    guidance: float = 0.0  # if not 0, a pass with the prompt masked comes first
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
        """The keys before this may come from the prefix cache."""
        first = self.positions[0]
        if not self.block:
            return first - 1
        return max(0, self._block_start(first) - self.shifted * self.block)

    @property
    def rows(self) -> int:
        """Of all its passes, without the prefix cache."""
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
    """A window has rows of plain text, whose keys are kept, and then masks, whose keys are not."""

    def __init__(self, scoring: Scoring, kept: int) -> None:
        self.scoring, self.kept = scoring, kept
        self.blocks_left = scoring.masked_blocks()[::-1] if scoring.block else []

    @property
    def done(self) -> bool:
        if self.scoring.block:
            return not self.blocks_left
        return self.kept == self.scoring.length - 1

    def window(self, limit: int) -> Window:
        """The next one, cut to `limit` rows. It has none if it cannot be."""
        scoring, kept = self.scoring, self.kept
        window = self._of_block(limit) if scoring.block else self._left_to_right(limit)
        return window if count_rows(window) <= limit else self._storing(kept)

    def advance(self, window: Window) -> None:
        self.kept = window.store_end
        if self.scoring.block and window.end > window.store_end:
            self.blocks_left.pop()

    def _storing(self, end: int) -> Window:
        window = Window(start=self.kept, shift=self.scoring.shifted, origin=self.scoring.origin)
        window.store_end = window.causal_end = window.visible_end = window.end = end
        window.store_stride = self.scoring.block or 1
        return window

    def _left_to_right(self, limit: int) -> Window:
        """Each row leads to the next token's logprob. An unshifted model needs a probe for that."""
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
        """To a bidirectional model the whole text is one block."""
        scoring, window = self.scoring, self._storing(self.blocks_left[-1])
        window.visible_end = window.end = min(window.end + scoring.block, scoring.reach)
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
    """The scheduler's side: follows the passes, and holds logprobs until a token can carry them."""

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
