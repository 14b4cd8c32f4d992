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


class Bucket(NamedTuple):
    """Tiles of a similar size, padded into one dense batch."""

    rows: Tensor  # [tiles, rows]; padding repeats the tile's last row
    slots: Tensor  # [tiles, keys]; padding repeats the first key, never a stranger's
    bias: Tensor | None  # [tiles, 1, rows, keys]


def plan_buckets(
    row_counts: np.ndarray,  # [requests]
    starts: np.ndarray,  # [requests]: the index of the first row's key
    visible_end: np.ndarray,  # [rows]
    page_table: Tensor,  # [requests, pages]
    page_size: int,
    dtype: torch.dtype,
) -> list[Bucket]:
    """Planned once for a pass, and used by every layer."""
    request = np.repeat(np.arange(len(row_counts)), row_counts)
    offset = np.arange(len(request)) - (np.cumsum(row_counts) - row_counts)[request]
    own_key = starts[request] + offset
    first = np.flatnonzero(offset % TILE_ROWS == 0)
    heights = np.diff(first, append=len(request))
    widths = np.maximum.reduceat(np.maximum(visible_end, own_key + 1), first)
    size_class = np.ceil(2 * np.log2(heights)) * 64 + np.ceil(np.log2(np.maximum(widths, 128)))

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(page_table.device, non_blocking=True)

    buckets = []
    for size in np.unique(size_class):
        similar = np.flatnonzero(size_class == size)
        parts = min(len(similar), -(-len(similar) * widths[similar].max() // BUCKET_KEYS))
        for tiles in np.array_split(similar, parts):
            height, width = heights[tiles, None], widths[tiles, None]
            rows = first[tiles, None] + np.minimum(np.arange(height.max()), height - 1)
            keys = np.arange(width.max())
            stored = on_device(np.where(keys < width, keys, 0))
            pages = page_table[on_device(request[first[tiles], None]), stored // page_size]
            bias = None
            if (visible_end[rows] < len(keys)).any():
                key, end, own = map(on_device, (keys, visible_end[rows], own_key[rows]))
                sees = (key < end[..., None]) | (key == own[..., None])
                bias = torch.where(sees, 0.0, -torch.inf).to(dtype)[:, None]
            slots = pages.long() * page_size + stored % page_size
            buckets.append(Bucket(on_device(rows), slots, bias))
    return buckets


def attend(
    query: Tensor,  # [rows, heads, head size]
    cache: Tensor,  # [slots, kv heads, 2 * head size]: each key, then its value
    buckets: list[Bucket],
    scale: float,
    output: Tensor,  # like query
) -> None:
    for rows, slots, bias in buckets:
        gathered = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        key, value = gathered.transpose(1, 2).chunk(2, dim=-1)
        queries = query.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            queries, key, value, bias, scale=scale, enable_gqa=True
        )
        output.index_copy_(0, rows.flatten(), attended.transpose(1, 2).flatten(0, 1))
