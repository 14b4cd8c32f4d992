"""A window's shape, worked out here and nowhere else. Integers only.

`place` turns a request's progress into a window, and `segments` declares that window's rows. The
grant, the pages, the worst case, the inputs and the attention plan are all read from those.

The scheduler calls these functions on dataclasses. The worker compiles the same functions and
calls them on the records of its tables, so they keep to plain integer arithmetic.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from vllm_dllm.scheduler.layout import Layout

N = TypeVar("N", default=int)  # a number, or a column of them
ZERO: Any = 0
NONE = -1  # in place of a position
PEEK = 16  # the most positions past its sub-block that a window predicts for lookahead
BLOCKS_STORED_BY_STEP = 1
"""A chunk of prefill stops this many blocks before the open one. The open block's first step stores
the last finished block, which so never costs a pass of its own."""


class Kind(IntEnum):
    WRITE = 0  # only stores keys: a chunk of prefill, or a cache rebuilt after preemption
    NEXT_TOKEN = 1  # one token, left to right: a shifted block's first, or any while `in_order`
    DENOISE = 2  # an ordinary step of the policy
    VERIFY = 3  # checks S2D2's drafts, with causal attention
    DRAFTING = 4  # masks that draft the tokens after a NEXT_TOKEN window. It counts as no step


# The traits of a segment's rows, as bits. A row with none holds its position's token, and keeps its
# key in the cache.
IS_SCRATCH = 1  # its key is not kept
IS_BLIND = 2
"""It holds a mask, to predict its position afresh, and does not see the real row there. On a
shifted model a copy of the row before comes with it, since that row's output is the prediction."""
WHERE_SHADOWED = 4  # only the positions that the policy has shadowed are wanted
TOGETHER = 8  # every position has a row all the same, and those rows see each other


class Segment(NamedTuple):
    """Rows of one kind, for the positions from `start` to `end`."""

    start: int
    end: int
    rows: int
    stride: int  # a row sees to the end of its own block of this size. 1 is causal, 0 is no limit
    visible_end: int  # and never further than this
    traits: int


@dataclass(slots=True)
class Progress:
    """Where a request stands. All positions count from the start of the prompt."""

    known: int = 0  # the prompt and the emitted tokens
    kept: int = 0  # a block-causal model's keys before this are in the cache
    stepped_sub_block: int = NONE  # the start of the sub-block in which the last step was taken
    first_mask: int = 0  # in that sub-block
    span_end: int = 0  # the end of the drafts to verify, which start at `first_mask`
    shadowed: int = 0  # how many positions the policy wants predicted from shadows
    in_order: int = 0  # 1 while it takes one token a step, left to right, and verifies drafts
    # A bidirectional model caches the canvas as it was at its block's last full pass. These hold
    # that block's start, `known` at that pass, and the start again while the cache has the keys.
    begun_block: int = NONE
    known_at_full_pass: int = 0
    cached_block: int = NONE


@dataclass(slots=True)
class Window(Generic[N]):
    """The rows of one step of one request."""

    kind: N = ZERO
    # The bounds of its segments: stored rows, causal rows, and rows that see the whole window.
    start: N = ZERO
    store_end: N = ZERO
    causal_end: N = ZERO
    end: N = ZERO
    peek_end: N = ZERO  # if not past `end`, the rows exist already and only their logits are read
    probe_start: N = ZERO
    probe_end: N = ZERO
    shadow_rows: N = ZERO
    shadows_together: N = ZERO  # 1 if the whole sub-block has shadows, which see each other
    origin: N = ZERO
    store_stride: N = ZERO
    peek_stride: N = ZERO
    visible_end: N = ZERO
    scratch: N = ZERO  # 1 if only its stored rows write the cache
    stale: N = ZERO  # 1 if it reads a bidirectional model's keys from an earlier pass
    shift: N = ZERO  # 1 if the row before a position predicts it
    # What its rows hold: the known tokens, the policy's sub-block, and masks or fixed text.
    known: N = ZERO
    block_start: N = ZERO
    sub_start: N = ZERO
    sub_end: N = ZERO
    canvas_start: N = ZERO
    canvas_end: N = ZERO
    fresh: N = ZERO  # 1 on the sub-block's first step


def segments(window: Window) -> tuple[Segment, ...]:
    """Every kind of row, in the order of the rows. Any segment may be empty."""
    store_end, causal_end, end = window.store_end, window.causal_end, window.end
    own, peek_end = IS_SCRATCH * window.scratch, max(end, window.peek_end)
    asks_again = IS_SCRATCH | IS_BLIND
    return (
        # Final tokens.
        _span(window.start, store_end, window.store_stride, store_end, 0),
        # An open block or a canvas: its causal part, and then the rest.
        _span(store_end, causal_end, 1, causal_end, own),
        _span(causal_end, end, 0, window.visible_end, own),
        # Peeks: the rows of later blocks, whose predictions serve only to guess.
        _span(end, peek_end, window.peek_stride, peek_end, own),
        # Probes: masks that see only the positions before their own.
        _span(window.probe_start, window.probe_end, 1, end, asks_again),
        # Shadows: masks at filled positions.
        Segment(
            window.sub_start,
            window.sub_end if window.shadow_rows else window.sub_start,
            window.shadow_rows,
            1 if causal_end == end else 0,
            window.visible_end,
            asks_again | WHERE_SHADOWED | TOGETHER * window.shadows_together,
        ),
    )


def _span(start: int, end: int, stride: int, visible_end: int, traits: int) -> Segment:
    """With one row for each position."""
    return Segment(start, end, end - start, stride, visible_end, traits)


def visible_end(window: Window, segment: Segment, position: int) -> int:
    """The row at `position` sees the positions before this, and itself."""
    if not segment.stride:
        return segment.visible_end
    if segment.traits & IS_BLIND:
        return position
    return min(floor(window, position, segment.stride) + segment.stride, segment.visible_end)


def count_rows(window: Window) -> int:
    rows = 0
    for segment in segments(window):
        rows += segment.rows
    return rows


def reach(window: Window) -> int:
    """Positions of KV cache that `window` touches."""
    return max(window.end, window.visible_end)


def floor(grid: Layout | Window, position: int, size: int) -> int:
    """The start of the block of `size` that holds `position`."""
    return position - (position - grid.origin) % size


def place(window: Window, layout: Layout, at: Progress) -> None:
    """Make a blank `window` the request's next one."""
    window.kind, window.known, window.shift = Kind.DENOISE, at.known, layout.shifts_masks
    window.origin = layout.origin
    window.block_start = floor(layout, at.known, layout.block)
    block_end = min(window.block_start + layout.block, layout.context)
    window.sub_start = floor(layout, at.known, layout.sub_block)
    window.sub_end = min(window.sub_start + layout.sub_block, block_end, layout.decoded_end)
    window.fresh = at.stepped_sub_block != window.sub_start
    if layout.bidirectional:
        _place_on_canvas(window, layout, at, block_end)
    else:
        _place_after_cache(window, layout, at, block_end)
    if at.shadowed and window.kind == Kind.DENOISE and not window.fresh:
        # On a shifted model the row before a shadow predicts it, so that row has a shadow too.
        window.shadow_rows = at.shadowed * (1 + window.shift)
        if layout.shadows_together:
            window.shadow_rows, window.shadows_together = window.sub_end - window.sub_start, True


def _place_on_canvas(window: Window, layout: Layout, at: Progress, block_end: int) -> None:
    """A bidirectional model's window: the whole sequence, less what its cache mode has kept."""
    window.canvas_start = layout.prompt_length
    window.canvas_end = min(layout.end, window.block_start + max(layout.canvas, layout.block))
    window.visible_end = window.end = window.canvas_end + layout.suffix_length
    if at.cached_block == window.block_start:
        window.start = window.store_end = window.causal_end = window.block_start - window.shift
        window.stale = True
        if layout.keeps_canvas:
            window.end = block_end
    elif at.begun_block == window.block_start and layout.keeps_prefix:
        # After preemption the cache must be what it was, so its last full pass runs again.
        window.kind, window.known = Kind.WRITE, at.known_at_full_pass


def _place_after_cache(window: Window, layout: Layout, at: Progress, block_end: int) -> None:
    """A block-causal model's window. A block's keys are final only once it has run with no mask in
    it, so the window begins with any finished block whose keys are not yet kept."""
    window.start, window.store_stride = at.kept, layout.store_stride
    window.canvas_start = window.store_end = window.block_start
    window.canvas_end = block_end
    end_with_block(window, block_end)
    first_mask = at.known if window.fresh else at.first_mask
    opens_block = layout.opens_blocks and at.known == window.block_start
    if at.in_order or layout.left_to_right or opens_block:
        window.kind, window.fresh, window.shift = Kind.NEXT_TOKEN, True, layout.shifts_tokens
        first_mask = at.known
        window.store_end, window.sub_start, window.sub_end = at.known, at.known, at.known + 1
        predict_in_order(window, at.known, at.known + 1)
    elif not window.fresh and at.span_end > first_mask:
        window.kind, window.shift = Kind.VERIFY, layout.shifts_tokens
        predict_in_order(window, first_mask, at.span_end)
    elif layout.causal_blocks:
        window.causal_end = block_end
    elif layout.causal_draft:
        window.causal_end = first_mask
    if window.kind != Kind.DENOISE and window.shift and at.kept == first_mask:
        # The row that predicts the first position must run again.
        window.start = floor(layout, at.kept - 1, layout.store_stride)


def place_drafting(window: Window, layout: Layout, known: int) -> None:
    """Make a blank `window` the masks that follow `known` tokens. It may have nothing to predict.

    Where an unshifted model was trained on blocks that open with a real token, the window starts
    with a scratch copy of the last known one.
    """
    window.kind, window.known, window.shift = Kind.DRAFTING, known, layout.shifts_masks
    window.fresh, window.scratch = True, True
    window.sub_start = known + window.shift
    window.start = window.store_end = window.block_start = window.sub_start - layout.opens_blocks
    window.canvas_start, window.canvas_end = (
        window.start,
        min(known + layout.drafting_masks, layout.context),
    )
    window.visible_end = window.end = window.canvas_end
    window.causal_end = window.end if layout.causal_blocks else window.start
    window.sub_end = min(window.end + window.shift, layout.answer_end - 1)


def predict_in_order(window: Window, first: int, end: int) -> None:
    """End `window` with causal rows that predict the positions from `first` to `end`. The last
    of those needs no row of its own, and an unshifted model predicts each from a probe."""
    window.causal_end = window.visible_end = window.end = max(end - 1, window.store_end)
    if not window.shift:
        window.probe_start, window.probe_end = first, end


def peek(window: Window, layout: Layout, wanted_end: int) -> None:
    """Have a denoising `window` also predict the sub-blocks before `wanted_end`."""
    if window.sub_end == layout.answer_end:
        return
    size = layout.sub_block
    end = min(floor(layout, wanted_end + size - 1, size), window.sub_end + PEEK // size * size)
    if layout.bidirectional:
        # The canvas has the rows already. With a cache, no guess can leave its block.
        block_end = window.block_start + layout.block
        end = min(end, window.canvas_end, block_end if layout.keeps_prefix else end)
    window.peek_end = min(end, layout.end)
    window.peek_stride = 1 if layout.causal_blocks else layout.block


def store_only(window: Window, end: int) -> None:
    """Make `window` a WRITE of the positions from its start to `end`."""
    window.kind, window.probe_end, window.shadow_rows = Kind.WRITE, window.probe_start, 0
    window.store_end = window.causal_end = window.visible_end = window.end = end


def end_with_block(window: Window, end: int) -> None:
    """Follow its stored rows with a block, whose rows see each other."""
    window.causal_end, window.visible_end, window.end = window.store_end, end, end


def cut_prefill(window: Window, block: int, limit: int, behind: int) -> None:
    """If `window` has over `limit` rows, cut it to a WRITE of the whole blocks that fit. The last
    `behind` blocks before the open one are left for a later window."""
    end = floor(window, min(window.start + limit, window.store_end - behind * block), block)
    if count_rows(window) > limit and end > window.start:
        store_only(window, end)


def advance(at: Progress, layout: Layout, ran: Window) -> None:
    """Record what a pass of `ran` left in the cache."""
    if not layout.bidirectional:
        at.kept = min(ran.end, ran.block_start)
        return
    if at.begun_block != ran.block_start:
        at.begun_block, at.known_at_full_pass = ran.block_start, ran.known
    at.cached_block = ran.block_start if layout.keeps_prefix else NONE
