"""Attention over a paged cache, where each row has its own `Sight`.

A row sees its request's cached keys from `visible_start` to `visible_end`, except one hole. A
*scratch* row, whose key never enters the cache, also sees rows of this pass: one run of them except
a gap, and its own group. That one rule covers every kind of attention, sliding layers,
verification, guesses and shadows.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SCRATCH = -1  # in place of a row's index among its request's cached keys
TILE_ROWS = 256
BUCKET_KEYS = 1 << 13  # keys gathered at once: bounds the scratch memory, and suits a CPU's cache


class Sight(NamedTuple):
    """What each row attends to. Every field is [rows].

    The first five are indices among its request's cached keys, and the rest are rows of the pass.
    Only a scratch row uses more than the first three.
    """

    own_key: np.ndarray  # where its key is stored, which it can see, or SCRATCH
    visible_start: np.ndarray  # 0, except in a sliding layer
    visible_end: np.ndarray
    hole_start: np.ndarray
    hole_end: np.ndarray
    run_start: np.ndarray
    run_end: np.ndarray
    gap_start: np.ndarray
    gap_end: np.ndarray
    group_start: np.ndarray
    group_end: np.ndarray


OWN_KEY, VISIBLE_START, VISIBLE_END, HOLE_START, HOLE_END = range(5)
RUN_START, RUN_END, GAP_START, GAP_END, GROUP_START, GROUP_END = range(5, len(Sight._fields))


class Radius(NamedTuple):
    """How many positions to each side a row can see in a sliding layer."""

    before: int
    after: int
    from_canvas: bool = False  # a canvas's rows all count `before` from its start


class Batch(NamedTuple):
    """The rows of one pass, on the host."""

    row_counts: np.ndarray  # [requests]
    sight: np.ndarray  # [fields of Sight, rows], in int32

    @classmethod
    def causal(cls, row_counts: np.ndarray, starts: np.ndarray) -> "Batch":
        """`starts` is the index of each request's first key."""
        sight = np.zeros((len(Sight._fields), row_counts.sum()), np.int32)
        rows, first_rows = Sight(*sight), row_counts.cumsum() - row_counts
        rows.own_key[:] = np.arange(sight.shape[1]) + (starts - first_rows).repeat(row_counts)
        rows.visible_end[:] = rows.own_key + 1
        return cls(row_counts, sight)

    @classmethod
    def empty(cls) -> "Batch":
        return cls.causal(*np.zeros((2, 0), np.int64))

    def within(self, start: np.ndarray, end: np.ndarray, positions: np.ndarray) -> "Batch":
        """Each row then sees only the positions from its `start` to its `end`. All three are
        [rows]. It relies on a run or a group of rows having consecutive positions."""
        sight = self.sight.copy()
        np.minimum(sight[VISIBLE_END], end, out=sight[VISIBLE_END], casting="unsafe")
        sight[VISIBLE_START] = start.clip(0, sight[VISIBLE_END])
        for first, stop in (sight[RUN_START : RUN_END + 1], sight[GROUP_START : GROUP_END + 1]):
            offset = first - positions.take(first, mode="clip")  # from a position to its row
            first[:] = (start + offset).clip(first, stop)
            stop[:] = (end + offset).clip(first, stop)
        return Batch(self.row_counts, sight)

    @property
    def request(self) -> np.ndarray:
        return np.arange(len(self.row_counts)).repeat(self.row_counts)

    def cells(self, slots: np.ndarray, pages: np.ndarray, page_size: int) -> np.ndarray:
        """Where in the cache each row's key goes. `slots` is each request's row of `pages`.
        A scratch row's goes to vLLM's null page, which no request reads."""
        own_key = Sight(*self.sight).own_key
        page, place = np.divmod(own_key, page_size)
        cells = pages[slots[self.request], page].astype(np.int64) * page_size + place
        return cells * (own_key != SCRATCH)


class Bucket(NamedTuple):
    """Tiles of a similar size, padded into one dense batch."""

    rows: Tensor | slice  # tile after tile; padding repeats a tile's last row
    cells: Tensor  # [tiles, keys]; padding repeats the first key, never another request's
    scratch: Tensor | None  # [tiles, keys]: the rows whose keys follow those of the cells
    bias: Tensor | None  # [tiles, 1, group * rows or 1, keys]


def plan_buckets(
    batch: Batch,
    pages: np.ndarray,  # [requests, pages]
    page_size: int,
    dtype: torch.dtype,
    group: int,  # query heads for each KV head
) -> list[Bucket]:
    """Cut each request's rows into *tiles*, and batch the tiles by size. It runs once for a pass,
    and every layer uses the result."""
    request, sight = batch.request, Sight(*batch.sight)
    offset = np.arange(len(request)) - (batch.row_counts.cumsum() - batch.row_counts)[request]
    first = np.flatnonzero(offset % TILE_ROWS == 0)
    heights = np.diff(first, append=len(request))
    lowest = np.minimum.reduceat(sight.visible_start, first)
    widths = np.maximum.reduceat(sight.visible_end, first) - lowest
    has_scratch = np.minimum.reduceat(sight.own_key, first) == SCRATCH
    # Tiles share a class if their rows are within 1.4 times of each other, and their keys within 2
    # times.
    size_class = np.ceil(2 * np.log2(heights)) * 64 + np.ceil(np.log2(np.maximum(widths, 128)))
    size_class = 2 * size_class + has_scratch
    buckets = []
    for size in np.unique(size_class):
        similar = np.flatnonzero(size_class == size)
        most_keys = (widths + has_scratch * heights)[similar].max()
        parts = min(len(similar), -(-len(similar) * most_keys // BUCKET_KEYS))
        for tiles in np.array_split(similar, parts):
            height, width = heights[tiles, None], widths[tiles, None]
            rows = first[tiles, None] + np.minimum(np.arange(height.max()), height - 1)
            cells = _cells(pages[request[first[tiles]]], lowest[tiles, None], width, page_size)
            own = batch.sight[:, rows]  # a copy, whose keys then count from its tile's lowest
            own[VISIBLE_START : HOLE_END + 1] -= lowest[tiles, None]
            if has_scratch[tiles[0]]:
                scratch, by_row = _with_scratch(Sight(*own), rows, cells.size(1))
                bias: Tensor | None = by_row.to(dtype).repeat(1, 1, group, 1)
            else:
                scratch, bias = None, _bias(Sight(*own), cells.size(1), dtype, group)
            buckets.append(Bucket(_as_index(rows.ravel()), cells, scratch, bias))
    return buckets


def _cells(pages: np.ndarray, lowest: np.ndarray, width: np.ndarray, page_size: int) -> Tensor:
    keys = np.arange(width.max())
    page, place = np.divmod((lowest + keys * (keys < width)) * (width > 0), page_size)
    return torch.from_numpy(np.take_along_axis(pages, page, 1).astype(np.int64) * page_size + place)


def _as_index(rows: np.ndarray) -> Tensor | slice:
    """A run of rows needs no copy."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else torch.from_numpy(rows)


def _bias(sight: Sight, keys: int, dtype: torch.dtype, group: int) -> Tensor | None:
    """For tiles with no scratch row, and so no hole. Each field of `sight` is [tiles, rows]."""
    start, end, slides = sight.visible_start, sight.visible_end, sight.visible_start.any()
    if not slides and (end >= keys).all():
        return None
    if alike := not slides and (end == end[:, :1]).all():
        end = end[:, :1]
    # Every row of the bias is a slice of this ramp: minus infinity, zeros, and minus infinity.
    ramp = torch.tensor([-torch.inf, 0.0, -torch.inf], dtype=dtype).repeat_interleave(keys)
    slices = ramp.unfold(0, keys, 1)
    bias = slices.index_select(0, torch.from_numpy(2 * keys - end.ravel()))
    if slides:
        bias += slices.index_select(0, torch.from_numpy(keys - start.ravel()))
    bias = bias.view(len(end), 1, -1, keys)
    return bias if alike or group == 1 else bias.repeat(1, 1, group, 1)


def _with_scratch(sight: Sight, rows: np.ndarray, cached: int) -> tuple[Tensor, Tensor]:
    """The scratch rows that [tiles, rows] may see, and the bias over the cached keys and those."""
    first = np.where(sight.own_key == SCRATCH, sight.group_start, rows[:, -1:])
    runs = sight.run_start < sight.run_end
    first = np.minimum(first, np.where(runs, sight.run_start, first)).min(1, keepdims=True)
    end = np.maximum(sight.run_end * runs, sight.group_end).max(1, keepdims=True)
    scratch = first + np.arange((end - first).max())

    own = Sight(*(field[..., None] for field in sight))
    key, row = np.arange(cached), scratch[:, None]
    in_cache = (key >= own.visible_start) & (key < own.visible_end)
    in_cache &= (key < own.hole_start) | (key >= own.hole_end)
    in_run = (row >= own.run_start) & (row < own.run_end)
    in_run &= (row < own.gap_start) | (row >= own.gap_end)
    in_pass = in_run | ((row >= own.group_start) & (row < own.group_end))
    bias = np.where(np.concatenate([in_cache, in_pass], axis=2), np.float32(0), -np.inf)
    return torch.from_numpy(np.minimum(scratch, end - 1)), torch.from_numpy(bias[:, None])


def write(key: Tensor, value: Tensor, cache: Tensor, cells: Tensor) -> None:
    entries = torch.cat([key, value], dim=-1)
    # `index_copy_` moves one element at a time, so wider elements are faster.
    cache.view(torch.int64).index_copy_(0, cells, entries.view(torch.int64))


def attend(
    buckets: list[Bucket],
    query: Tensor,  # [rows, heads, head size]
    key: Tensor,  # [rows, kv heads, head size]
    value: Tensor,
    cache: Tensor,  # [cells, kv heads, 2 * head size]: each key, then its value
    scale: float,
    output: Tensor,  # like query
) -> None:
    if any(bucket.scratch is not None for bucket in buckets):
        entries = torch.cat([key, value], dim=-1)
    for rows, cells, scratch, bias in buckets:
        gathered = _gather(cache, cells)
        if scratch is not None:
            gathered = torch.cat([gathered, _gather(entries, scratch)], dim=1)
        keys, values = gathered.transpose(1, 2).chunk(2, dim=-1)
        queries = query[rows].unflatten(0, (len(cells), -1)).transpose(1, 2)
        # The heads of a group become rows of one product, which a short block needs to be fast.
        grouped = queries.reshape(*keys.shape[:2], -1, keys.size(3))
        attended = F.scaled_dot_product_attention(grouped, keys, values, bias, scale=scale)
        output[rows] = attended.reshape(queries.shape).transpose(1, 2).flatten(0, 1)


def _gather(entries: Tensor, index: Tensor) -> Tensor:
    return entries.index_select(0, index.flatten()).unflatten(0, index.shape)
