"""Sets of intervals, held as one boolean for each position. Shapes are [requests, width]."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Further than any block is long, so "no such position" fails every comparison it should.
FAR = 1 << 20


def _columns(like: Tensor) -> Tensor:
    return torch.arange(like.size(1), device=like.device)[None]


def last_at_or_before(flags: Tensor) -> Tensor:
    return torch.where(flags, _columns(flags), -FAR).cummax(1).values


def first_at_or_after(flags: Tensor) -> Tensor:
    return torch.where(flags, _columns(flags), FAR).flip(1).cummin(1).values.flip(1)


def last_before(flags: Tensor) -> Tensor:
    return F.pad(last_at_or_before(flags)[:, :-1], (1, 0), value=-FAR)


def first_after(flags: Tensor) -> Tensor:
    return F.pad(first_at_or_after(flags)[:, 1:], (0, 1), value=FAR)


def at(values: Tensor, positions: Tensor) -> Tensor:
    return values.gather(1, positions.clamp(0, values.size(1) - 1))


def starts(intervals: Tensor) -> Tensor:
    return intervals & ~F.pad(intervals[:, :-1], (1, 0))


def ends(intervals: Tensor) -> Tensor:
    return intervals & ~F.pad(intervals[:, 1:], (0, 1))


def bounds(intervals: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the interval that holds each position, or the position itself."""
    own = _columns(intervals)
    return (
        torch.where(intervals, last_at_or_before(starts(intervals)), own),
        torch.where(intervals, first_at_or_after(ends(intervals)), own),
    )


def lengths(intervals: Tensor) -> Tensor:
    """Column k holds the length of the k-th interval, or 0."""
    rank = (starts(intervals).cumsum(1) - 1).clamp(min=0)
    return torch.zeros_like(rank).scatter_add_(1, rank, intervals.long())


def union(low: Tensor, high: Tensor, present: Tensor) -> Tensor:
    """Join the closed intervals [low, high] that are present and not empty."""
    reach = torch.full_like(high, -1).scatter_reduce_(
        1, low.clamp(0, low.size(1) - 1), torch.where(present & (low <= high), high, -1), "amax"
    )
    return reach.cummax(1).values >= _columns(low)


def grow(low: Tensor, high: Tensor, ok: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
    """Walk both ends outwards over `ok` positions, bridging up to `gap` misses in a row."""
    own = _columns(ok)
    leftmost = last_at_or_before(own - last_before(ok) > gap + 1)
    rightmost = first_at_or_after(first_after(ok) - own > gap + 1)
    return at(leftmost, low), at(rightmost, high)


def trimmed_union(low: Tensor, high: Tensor, present: Tensor, keep: Tensor) -> Tensor:
    """Move each end inwards to the nearest `keep` position, then join."""
    return union(at(first_at_or_after(keep), low), at(last_at_or_before(keep), high), present)
