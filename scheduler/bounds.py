"""The most rows and pages that a request can need, whatever the model predicts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import NONE, Progress, Window, count_rows, floor
from vllm_dllm.scheduler.layout import Layout


def window_at(layout: Layout, at: Progress) -> Window:
    if layout.prompt_length <= at.known < layout.first_open:
        at.known = layout.first_open  # the worker starts past any fixed opening
    geometry.place(window := Window(), layout, at)
    return window


class Bounds:
    """The worst cases of one request, which size its grants and its pages."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.last_block = floor(layout, layout.answer_end - 1, layout.block)

    def possible_windows(self, known: int, kept: int) -> list[Window]:
        """For the block that follows `known` tokens: its first window, and then the widest of each
        kind that can come later."""
        layout = self.layout
        first = window_at(layout, at := Progress(known, kept))
        shadowed = layout.sub_block * layout.shadows
        if layout.bidirectional:
            geometry.advance(at, layout, first)
            at.stepped_sub_block, at.shadowed = first.sub_start, shadowed
            windows = [first, window_at(layout, at)]
            if layout.refreshes:
                at.begun_block = at.cached_block = NONE
                windows.append(window_at(layout, at))
            return windows
        # With one sub-block, the drafts can reach from the first mask to the block's end.
        whole, start = replace(layout, sub_block=layout.block), first.block_start
        known = min(start + layout.opens_blocks, layout.context - 1)
        later = [Progress(known, kept, start, known, shadowed=shadowed)]
        if layout.verifies:
            later.append(Progress(known, kept, start, known, span_end=first.canvas_end))
        return [first, *(window_at(whole, at) for at in later)]

    def reach(self, known: int) -> int:
        """Positions of KV cache that the windows of the block after `known` tokens can touch."""
        first = window_at(self.layout, Progress(min(known, self.layout.answer_end - 1)))
        return max(geometry.reach(first), first.canvas_end)

    @cached_property
    def positions(self) -> int:
        """Positions of KV cache that the request holds at the most."""
        return self.reach(self.last_block)

    @cached_property
    def widest_window(self) -> int:
        """Rows that one pass must be able to take: the open block's, and those of the block before
        it, whose keys may still have to be stored."""
        return max(
            count_rows(window)
            for start in self._last_blocks
            for window in self.possible_windows(start, max(0, start - self.layout.block))
        )

    @cached_property
    def steady_rows(self) -> int:
        """The rows of a usual step, which is any but its block's first."""
        start = self._last_blocks[0]
        return count_rows(self.possible_windows(start, start)[1])

    @property
    def _last_blocks(self) -> list[int]:
        """The starts of the last two blocks. The context can cut the last short, so either can have
        the widest window."""
        return [max(self.layout.origin, self.last_block - self.layout.block), self.last_block]

    def most_rows(self, steps: Sequence[int]) -> int:
        """`steps` has the most that each sub-block can take. A cache rebuilt after preemption is
        not counted."""
        layout = self.layout
        if not layout.bidirectional:
            start = self._last_blocks[0]
            _, *later = self.possible_windows(start, start)
            return self.last_block + sum(steps) * max(map(count_rows, later))
        rows, each = 0, layout.block // layout.sub_block
        for index, start in enumerate(range(layout.prompt_length, layout.answer_end, layout.block)):
            # A later step runs from the cache, and with a refresh it runs twice.
            first, *later_rows = map(count_rows, self.possible_windows(start, 0))
            rows += first + (sum(steps[index * each : (index + 1) * each]) - 1) * sum(later_rows)
        return rows
