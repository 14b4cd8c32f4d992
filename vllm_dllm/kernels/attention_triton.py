"""`attention.attend` over the paged cache, for any `Sight`.

A tile is a few rows of one request. Which tiles there are is read on the device, so a launch
depends on the count of rows alone, and a CUDA graph can replay it for any batch of that size.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_dllm.kernels.launches import one_launch

QUERIES = 64  # in one program: its rows times the query heads of one KV head
QUERY_NUMBERS = 8192  # in those, or else its sums would outgrow the registers
KEY_BYTES = 16 << 10  # of the keys that a program holds at once
MAX_SPLITS = 32
MIN_SPLIT_KEYS = 128
# Enough programs to fill a large card. More would mostly find no tile.
PROGRAMS = 1024
# After FlashAttention a pass has little left to do, or nothing, so one wave of programs does it.
RESUMING_PROGRAMS = 128
TILE_FIELDS = 9
_TILE_FIELDS = tl.constexpr(TILE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiles(NamedTuple):
    """Every field is int32."""

    used: Tensor  # [1]: how many of the tiles in the table
    # [tiles, TILE_FIELDS]: the first row, the rows and the request's slot. Then the start and the
    # end of its cached keys, of those among them that FlashAttention took, and of its scratch rows.
    table: Tensor
    sight: Tensor  # [fields of Sight, rows]. A row that sees no key comes out as zeros.
    pages: Tensor  # [slots, pages]


@triton.jit
def _accumulate(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sees: tl.tensor,
    scale: float,
    largest: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One more batch of keys for a running softmax."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
    scores = tl.where(sees, scores, float("-inf"))
    raised = tl.maximum(largest, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
    mixed = mixed * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    return raised, total * decay + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["lse_head_stride", "rows"])
def attend_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,  # under SPLIT, [rows, heads, splits, head size] in float32
    lse: tl.tensor,  # read under RESUME, in base e; written under SPLIT, in base 2
    tile_count: tl.tensor,
    tiles: tl.tensor,
    sight: tl.tensor,
    page_table: tl.tensor,
    scale: float,
    query_stride: int,
    query_head_stride: int,
    key_stride: int,
    value_stride: int,
    rows: int,
    lse_head_stride: int,
    table_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    RESUME: tl.constexpr,
) -> None:
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    offset, member = tl.arange(0, QUERIES) // GROUP_PADDED, tl.arange(0, QUERIES) % GROUP_PADDED
    head, dims = kv_head * GROUP + member, tl.arange(0, HEAD_PADDED)[None, :]
    for index in range(tl.program_id(0), tl.load(tile_count), tl.num_programs(0)):
        tile = tiles + _TILE_FIELDS * index
        row = (tl.load(tile) + offset).to(tl.int64)
        live = (offset < tl.load(tile + 1)) & (member < GROUP)
        used = live[:, None] & (dims < HEAD)
        pages = page_table + tl.load(tile + 2).to(tl.int64) * table_stride
        first, last = tl.load(tile + 3), tl.load(tile + 4)
        taken_start = tl.load(tile + 5)
        taken = tl.load(tile + 6) - taken_start
        last -= taken  # the loop counts only the keys that are left
        visible_start = tl.load(sight + rows + row, live, 0)[:, None]
        visible_end = tl.load(sight + 2 * rows + row, live, 0)[:, None]
        hole_start = tl.load(sight + 3 * rows + row, live, 0)[:, None]
        hole_end = tl.load(sight + 4 * rows + row, live, 0)[:, None]
        run_start = tl.load(sight + 5 * rows + row, live, 0)[:, None]
        run_end = tl.load(sight + 6 * rows + row, live, 0)[:, None]
        gap_start = tl.load(sight + 7 * rows + row, live, 0)[:, None]
        gap_end = tl.load(sight + 8 * rows + row, live, 0)[:, None]
        group_start = tl.load(sight + 9 * rows + row, live, 0)[:, None]
        group_end = tl.load(sight + 10 * rows + row, live, 0)[:, None]
        q = tl.load(
            query + (row * query_stride + head * query_head_stride)[:, None] + dims, used, 0.0
        )
        place = row * (KV_HEADS * GROUP) + head

        largest = tl.full((QUERIES,), -1e30, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, HEAD_PADDED), tl.float32)
        if RESUME:
            begun = live & (taken > 0)
            earlier = tl.load(lse + head * lse_head_stride + row, begun, 0.0)
            largest = tl.where(begun, earlier * _LOG2_E, largest)
            total = tl.where(begun, 1.0, total)
            stored = output + place[:, None] * HEAD + dims
            mixed = tl.load(stored, used & begun[:, None], 0.0).to(tl.float32)
        if SPLIT:
            share = tl.maximum(tl.cdiv(last - first, splits * KEYS) * KEYS, MIN_SPLIT_KEYS)
            first += split * share
            last = tl.minimum(last, first + share)

        for start in range(first, last, KEYS):
            counted = start + tl.arange(0, KEYS)
            key, is_left = tl.where(counted < taken_start, counted, counted + taken), counted < last
            cell = tl.load(pages + key // PAGE, is_left, 0).to(tl.int64) * PAGE + key % PAGE
            pair = cache + (cell[:, None] * KV_HEADS + kv_head) * (2 * HEAD) + dims
            present = is_left[:, None] & (dims < HEAD)
            k, v = tl.load(pair, present, 0.0), tl.load(pair + HEAD, present, 0.0)
            at = key[None, :]
            sees = is_left[None, :] & (at >= visible_start) & (at < visible_end)
            sees &= (at < hole_start) | (at >= hole_end)
            largest, total, mixed = _accumulate(q, k, v, sees, scale, largest, total, mixed)

        last = tl.where(split == 0, tl.load(tile + 8), 0)  # one split takes the scratch rows
        for start in range(tl.load(tile + 7), last, KEYS):
            other = (start + tl.arange(0, KEYS)).to(tl.int64)
            present, within = (other < last)[:, None] & (dims < HEAD), kv_head * HEAD + dims
            k = tl.load(keys + other[:, None] * key_stride + within, present, 0.0)
            v = tl.load(values + other[:, None] * value_stride + within, present, 0.0)
            seen = other[None, :]
            sees = (seen >= run_start) & (seen < run_end) & ((seen < gap_start) | (seen >= gap_end))
            sees |= (seen >= group_start) & (seen < group_end)
            largest, total, mixed = _accumulate(q, k, v, sees, scale, largest, total, mixed)

        divisor = tl.where(total > 0, total, 1.0)
        if SPLIT:
            place = place * splits + split
            tl.store(lse + place, largest + tl.log2(divisor), live)
            used = used & (total > 0)[:, None]
        result = (mixed / divisor[:, None]).to(output.dtype.element_ty)
        tl.store(output + place[:, None] * HEAD + dims, result, used)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor,
    lses: tl.tensor,  # -1e30 where a split saw no key, and wrote no part
    output: tl.tensor,
    splits: int,
    MAX_SPLITS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_PADDED: tl.constexpr,
) -> None:
    """One program for each head of each row."""
    place, dims = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_PADDED)
    split = tl.arange(0, MAX_SPLITS)
    lse = tl.load(lses + place * splits + split, split < splits, -1e30)
    written = lse > -1e29
    weights = tl.where(written, tl.exp2(lse - tl.max(lse)), 0.0)
    stored = parts + (place * splits + split)[:, None] * HEAD + dims[None, :]
    part = tl.load(stored, written[:, None] & (dims < HEAD)[None, :], 0.0)
    mixed = tl.sum(part * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(output + place * HEAD + dims, mixed.to(output.dtype.element_ty), dims < HEAD)


def tile_rows(group: int, head_size: int) -> int:
    queries = max(16, min(QUERIES, QUERY_NUMBERS // triton.next_power_of_2(head_size)))
    return max(1, queries // triton.next_power_of_2(group))


def split_count(rows: int, tile_rows: int, kv_heads: int) -> int:
    """Enough for one request of `rows` to keep the card busy on a long context."""
    programs = triton.cdiv(rows, tile_rows) * kv_heads
    return max(1, min(MAX_SPLITS, PROGRAMS // 4 // programs))


@one_launch
def attend(
    query: Tensor,  # [rows, heads, head size]
    key: Tensor,  # [rows, kv heads, head size], each row contiguous
    value: Tensor,
    cache: Tensor,  # [cells, kv heads, 2 * head size], contiguous
    tiles: Tiles,
    page_size: int,
    scale: float,
    output: Tensor,  # like query, contiguous
    splits: int = 1,
    lse: Tensor | None = None,  # [heads, rows]
) -> None:
    """With `lse`, `output` already holds the attention to the keys that FlashAttention took."""
    assert query.stride(2) == 1 and cache.is_contiguous() and output.is_contiguous()
    assert key[0].is_contiguous() and value[0].is_contiguous()
    assert lse is None or (splits == 1 and (lse.stride(1) == 1 or lse.size(1) == 1))
    (rows, heads, head), kv_heads = query.shape, cache.size(1)
    group, head_padded = heads // kv_heads, max(16, triton.next_power_of_2(head))
    group_padded, resumes, parts = triton.next_power_of_2(group), lse is not None, output
    if splits > 1:
        parts = query.new_empty((rows, heads, splits, head), dtype=torch.float32)
        lse = query.new_empty((rows, heads, splits), dtype=torch.float32)
    most = RESUMING_PROGRAMS if resumes else PROGRAMS
    programs = min(len(tiles.table), max(1, most // (kv_heads * splits)))
    attend_kernel[programs, kv_heads, splits](
        *(query, key, value, cache, parts, lse, *tiles),
        scale=scale,
        query_stride=query.stride(0),
        query_head_stride=query.stride(1),
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        rows=rows,
        lse_head_stride=0 if lse is None else lse.stride(0),
        table_stride=tiles.pages.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        GROUP_PADDED=group_padded,
        HEAD=head,
        HEAD_PADDED=head_padded,
        PAGE=page_size,
        QUERIES=tile_rows(group, head) * group_padded,
        KEYS=max(16, min(64, KEY_BYTES // (head_padded * cache.element_size()))),
        MIN_SPLIT_KEYS=MIN_SPLIT_KEYS,
        SPLIT=splits > 1,
        RESUME=resumes,
        num_stages=2,
    )
    if splits > 1:
        merge_kernel[(rows * heads,)](parts, lse, output, splits, MAX_SPLITS, head, head_padded)
