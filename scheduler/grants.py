"""How many rows to grant a request in the next pass. Integers only.

The worker picks the window itself. Under async scheduling a grant is made while the last pass
still runs, so it is an estimate, and the worker makes up the difference or lets the request wait.
"""

from dataclasses import dataclass

from vllm_dllm.scheduler.layout import Layout


@dataclass(slots=True)
class Demand:
    layout: Layout
    widest_window: int
    last_turn: int
    kept: int = 0  # keys before this are in the cache
    next_rows: int = 0
    sat_out: bool = False  # its last grant was too small
    positions: int = 0  # that its pages hold
    reach: int = 0  # the positions that it needs while it has fewer than `reach_until` tokens
    reach_until: int = 0

    def start_from(self, kept: int, known: int, is_new: bool) -> None:
        """It has the keys before `kept` from the prefix cache. This grant must not be too small,
        since vLLM offers the pages of a first window to other requests at once."""
        layout, self.kept, self.sat_out = self.layout, kept, False
        self.next_rows = layout.reach(known) - kept - is_new * layout.spare_rows
        self.positions = self.reach_until = 0

    def rows(self, in_flight: int) -> int:
        """`in_flight` is the grant of a pass whose outcome is not known yet."""
        layout = self.layout
        if not in_flight or self.sat_out or (layout.bidirectional and not layout.keeps_canvas):
            return self.next_rows
        return max(self.next_rows - in_flight, min(self.next_rows, layout.block + layout.shifted))

    def chunk(self, known: int, in_flight: int, limit: int) -> int:
        """Whole blocks of a block-causal prefill that fit `limit`, or 0."""
        layout = self.layout
        if layout.bidirectional:
            return 0
        unwritten = layout.floor(known, layout.block) - layout.block - self.kept - in_flight
        return max(0, min(limit, unwritten)) // layout.block * layout.block

    def positions_needed(self, known: int, in_flight: int) -> int:
        if in_flight:  # that pass may finish the block
            known += self.layout.block
        if known >= self.reach_until:
            self.reach = self.layout.reach(known)
            self.reach_until = self.layout.floor(known, self.layout.block) + self.layout.block
        return self.reach
