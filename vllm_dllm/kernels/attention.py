"""Attention over a paged cache, where each row has its own `visible_end`.

A row sees the keys of its request before `visible_end`, and its own key. That one rule
covers causal, block-causal and bidirectional attention, and S2D2's verify pass.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE_ROWS = 256
BUCKET_KEYS = 1 << 13  # keys gathered at once: bounds the scratch memory, and suits a CPU's cache


class Batch:
    """The rows of one pass, on the host. Every array is [rows]."""

    def __init__(
        self, row_counts: np.ndarray, starts: np.ndarray, visible_end: np.ndarray | None
    ) -> None:
        """`starts` is the index of each request's first key. No `visible_end` means causal."""
        self.row_counts, self.starts = row_counts, starts
        self.request = np.repeat(np.arange(len(row_counts)), row_counts)
        first_rows = np.cumsum(row_counts) - row_counts
        self.offset = np.arange(len(self.request)) - first_rows[self.request]
        self.own_key = starts[self.request] + self.offset
        self.visible_end = self.own_key + 1 if visible_end is None else visible_end

    def padded(self, rows: int) -> "Batch":
        """With one more request, of rows that see no key, not even their own."""
        spare = rows - len(self.request)
        return Batch(
            np.append(self.row_counts, spare),
            np.append(self.starts, -spare),
            np.append(self.visible_end, np.zeros(spare, np.int64)),
        )

    def cells(self, slots: np.ndarray, pages: np.ndarray, page_size: int) -> np.ndarray:
        """Where in the cache each row's key goes. `slots` is each request's row of `pages`."""
        page, place = np.divmod(self.own_key, page_size)
        return pages[slots[self.request], page].astype(np.int64) * page_size + place

    def tiles(self, height: int) -> tuple[np.ndarray, np.ndarray]:
        """Cut each request into runs of at most `height` rows: their first rows and lengths."""
        first = np.flatnonzero(self.offset % height == 0)
        return first, np.diff(first, append=len(self.request))


class Bucket(NamedTuple):
    """Tiles of a similar size, padded into one dense batch."""

    rows: Tensor | slice  # tile after tile; padding repeats a tile's last row
    cells: Tensor  # [tiles, keys]; padding repeats the first key, never a stranger's
    bias: Tensor | None  # [tiles, 1, group * rows or 1, keys]


def plan_buckets(
    batch: Batch,
    pages: np.ndarray,  # [requests, pages]
    page_size: int,
    dtype: torch.dtype,
    group: int,  # query heads for each KV head
) -> list[Bucket]:
    """Planned once for a pass, and used by every layer."""
    request, own_key, visible_end = batch.request, batch.own_key, batch.visible_end
    first, heights = batch.tiles(TILE_ROWS)
    widths = np.maximum.reduceat(np.maximum(visible_end, own_key + 1), first)
    size_class = np.ceil(2 * np.log2(heights)) * 64 + np.ceil(np.log2(np.maximum(widths, 128)))
    buckets = []
    for size in np.unique(size_class):
        similar = np.flatnonzero(size_class == size)
        parts = min(len(similar), -(-len(similar) * widths[similar].max() // BUCKET_KEYS))
        for tiles in np.array_split(similar, parts):
            height, width = heights[tiles, None], widths[tiles, None]
            rows = first[tiles, None] + np.minimum(np.arange(height.max()), height - 1)
            keys = np.arange(width.max())
            every_cell = pages[request[first[tiles]], : -(-len(keys) // page_size), None]
            every_cell = every_cell.astype(np.int64) * page_size + np.arange(page_size)
            cells = every_cell.reshape(len(tiles), -1)[:, : len(keys)]
            cells = np.where(keys < width, cells, cells[:, :1])
            bias = _bias(visible_end[rows], own_key[rows], len(keys), dtype, group)
            buckets.append(Bucket(_as_index(rows.ravel()), torch.from_numpy(cells), bias))
    return buckets


def _as_index(rows: np.ndarray) -> Tensor | slice:
    """A run of rows needs no copy."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else torch.from_numpy(rows)


def _bias(
    visible_end: np.ndarray, own_key: np.ndarray, keys: int, dtype: torch.dtype, group: int
) -> Tensor | None:
    """The first two are [tiles, rows]."""
    if (visible_end >= keys).all():
        return None
    sees_itself = (own_key < visible_end).all()
    if alike := sees_itself and (visible_end == visible_end[:, :1]).all():
        visible_end = visible_end[:, :1]
    # Every row of the bias is a window on this one ramp.
    ramp = torch.tensor([0.0, -torch.inf], dtype=dtype).repeat_interleave(keys)
    bias = ramp.unfold(0, keys, 1).index_select(0, torch.from_numpy(keys - visible_end.ravel()))
    if not sees_itself:
        bias.scatter_(1, torch.from_numpy(own_key.reshape(-1, 1)), 0)
    bias = bias.view(len(visible_end), 1, -1, keys)
    return bias if alike or group == 1 else bias.repeat(1, 1, group, 1)


def write(key: Tensor, value: Tensor, cache: Tensor, cells: Tensor) -> None:
    entries = torch.cat([key, value], dim=-1)
    # It copies one element at a time, so wider elements are faster.
    cache.view(torch.int64).index_copy_(0, cells, entries.view(torch.int64))


def attend(
    query: Tensor,  # [rows, heads, head size]
    cache: Tensor,  # [cells, kv heads, 2 * head size]: each key, then its value
    buckets: list[Bucket],
    scale: float,
    output: Tensor,  # like query
) -> None:
    for rows, cells, bias in buckets:
        gathered = cache.index_select(0, cells.flatten()).unflatten(0, cells.shape)
        key, value = gathered.transpose(1, 2).chunk(2, dim=-1)
        queries = query[rows].unflatten(0, (len(cells), -1)).transpose(1, 2)
        # The heads of a group become rows of one product, which a short block needs to be fast.
        grouped = queries.reshape(*key.shape[:2], -1, key.size(3))
        attended = F.scaled_dot_product_attention(grouped, key, value, bias, scale=scale)
        output[rows] = attended.reshape(queries.shape).transpose(1, 2).flatten(0, 1)
