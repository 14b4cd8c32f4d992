"""How many rows to grant a request in the next pass. Integers only.

The worker picks the window itself. Under async scheduling a grant is made while the last pass
still runs, so it is an estimate, and the worker makes up the difference or lets the request wait.
"""

from dataclasses import dataclass

from vllm_dllm.scheduler.bounds import Bounds, window_at
from vllm_dllm.scheduler.geometry import (
    BLOCKS_STORED_BY_STEP,
    Kind,
    Progress,
    count_rows,
    cut_prefill,
    floor,
)
from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.limits import AHEAD


@dataclass(slots=True)
class Demand:
    """What the scheduler knows of one request's need for rows and pages."""

    bounds: Bounds
    last_turn: int  # the scheduler's step in which it last ran
    looks_ahead: bool = False
    kept: int = 0  # keys before this are in the cache
    shared: int = 0  # keys before this have been offered to the prefix cache
    next_rows: int = 0  # of its next window, as the worker last reported
    sat_out: bool = False  # it missed the last pass, because its grant was too small
    positions: int = 0  # how many positions its pages hold
    reach: int = 0  # `positions_needed`, cached until the request has `reach_until` tokens
    reach_until: int = 0

    @property
    def layout(self) -> Layout:
        return self.bounds.layout

    def start_from(self, kept: int, known: int, is_new: bool) -> None:
        """Start or resume, with the keys before `kept` from the prefix cache.

        The first grant must cover any window that the worker may pick. vLLM offers that window's
        pages to other requests at once, so it has to run in this pass.
        """
        self.kept, self.shared, self.sat_out = kept, kept, False
        possible = self.bounds.possible_windows(known, kept)
        self.next_rows = max(map(count_rows, possible[:1] if is_new else possible))
        self.positions = self.reach_until = 0

    def rows(self, in_flight: int) -> int:
        """The rows to grant. `in_flight` is the grant of a pass whose outcome is not known yet.

        That pass is running `next_rows`, so what follows is the rest of a prefill, or a usual step.
        """
        if not in_flight or self.sat_out:
            return self.next_rows
        return max(self.next_rows - in_flight, min(self.next_rows, self.bounds.steady_rows))

    def chunk(self, known: int, in_flight: int, limit: int) -> int:
        """The rows of as many whole blocks of a block-causal prefill as fit `limit`, or 0."""
        layout = self.layout
        window = window_at(layout, Progress(known, self.kept + in_flight))
        cut_prefill(window, layout.block, limit, BLOCKS_STORED_BY_STEP)
        return count_rows(window) if window.kind == Kind.WRITE else 0

    def positions_needed(self, known: int, in_flight: int) -> int:
        """Positions of KV cache that the next window can touch."""
        layout = self.layout
        if in_flight:  # that pass may finish the block
            known += layout.block
        if known >= self.reach_until:
            self.reach = self.bounds.reach(known)
            self.reach_until = floor(layout, known, layout.block) + layout.block
        return self.reach

    def positions_wanted(self, known: int, in_flight: int) -> int:
        """Positions of KV cache that guesses in later blocks need, or 0 if no more are needed."""
        ahead = known + AHEAD * (2 if in_flight else 1) + self.layout.block
        if not self.looks_ahead or self.positions >= min(ahead, self.bounds.positions):
            return 0
        return self.bounds.reach(ahead)
