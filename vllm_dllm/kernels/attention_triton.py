"""`attention.attend` as one kernel over the paged cache, for any `visible_end`."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_dllm.kernels.attention import Batch

QUERIES, KEYS = 64, 32  # a program's tile. Its queries are rows times heads of one KV head.


@triton.jit
def window_attention_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    page_table: tl.tensor,
    tiles: tl.tensor,  # [tiles, 4]: first row, rows, request, the first row's own key
    visible_ends: tl.tensor,
    scale: float,
    query_stride: int,
    output_stride: int,
    slot_stride: int,
    table_stride: int,
    GROUP: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    offset, member = tl.arange(0, QUERIES) // GROUP_PADDED, tl.arange(0, QUERIES) % GROUP_PADDED
    live = (offset < tl.load(tile + 1)) & (member < GROUP)
    row, own = (tl.load(tile) + offset).to(tl.int64), tl.load(tile + 3) + offset
    pages = page_table + tl.load(tile + 2).to(tl.int64) * table_stride
    end = tl.load(visible_ends + row, live, 0)
    reach = tl.max(tl.where(live, tl.maximum(end, own + 1), 0))

    dims = tl.arange(0, HEAD_PADDED)[None, :]
    place, used = (kv_head * GROUP + member)[:, None] * HEAD + dims, live[:, None] & (dims < HEAD)
    q = tl.load(query + row[:, None] * query_stride + place, used, 0.0)
    largest = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, HEAD_PADDED), tl.float32)
    for first in range(0, reach, KEYS):
        key = first + tl.arange(0, KEYS)
        slot = tl.load(pages + key // PAGE, key < reach, 0).to(tl.int64) * PAGE + key % PAGE
        stored = cache + slot[:, None] * slot_stride + kv_head * 2 * HEAD + dims
        present = (key < reach)[:, None] & (dims < HEAD)
        k, v = tl.load(stored, present, 0.0), tl.load(stored + HEAD, present, 0.0)
        sees = (key[None, :] < end[:, None]) | (key[None, :] == own[:, None])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(sees, scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        largest = raised
    mixed = mixed / tl.where(live, total, 1.0)[:, None]
    tl.store(output + row[:, None] * output_stride + place, mixed.to(output.dtype.element_ty), used)


class TilePlan:
    """The kernel's inputs, in buffers that never move, so that a CUDA graph can replay it."""

    def __init__(self, max_rows: int, max_requests: int, group: int, device: torch.device) -> None:
        self.group, self.group_padded = group, triton.next_power_of_2(group)
        self.tile_rows = QUERIES // self.group_padded
        self.visible_end = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self.tiles = self.visible_end.new_zeros(self._most_tiles(max_rows, max_requests), 4)

    def _most_tiles(self, rows: int, requests: int) -> int:
        return rows // self.tile_rows + requests

    def update(self, batch: Batch) -> None:
        first, heights = batch.tiles(self.tile_rows)
        table = np.zeros(self.tiles.shape, np.int32)  # a tile with no rows does nothing
        table[: len(first)] = np.stack(
            [first, heights, batch.request[first], batch.own_key[first]], axis=1
        )
        ends = torch.from_numpy(batch.visible_end.astype(np.int32))
        self.tiles.copy_(torch.from_numpy(table), non_blocking=True)
        self.visible_end[: len(ends)].copy_(ends, non_blocking=True)

    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        page_table: Tensor,
        page_size: int,
        scale: float,
        output: Tensor,
    ) -> None:
        """The grid depends on the padded shapes alone."""
        grid = min(self._most_tiles(len(query), len(page_table)), len(self.tiles)), cache.size(1)
        strides = (tensor.stride(0) for tensor in (query, output, cache, page_table))
        head = query.size(-1)
        window_attention_kernel[grid](
            *(query, cache, output, page_table, self.tiles, self.visible_end),
            scale * math.log2(math.e),
            *strides,
            *(self.group, self.group_padded, head, max(16, triton.next_power_of_2(head))),
            *(page_size, QUERIES, KEYS),
        )
