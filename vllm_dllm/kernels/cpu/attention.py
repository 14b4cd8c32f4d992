"""Attention that reads keys where they lie in their pages. `kernels/attention.py` has its twin.

A *query* is one head of one row, and each lane of a vector holds one. So the softmax and each
row's `Sight` need no work across lanes, and no query's result depends on another's. A thread takes
a *tile* of one request's queries that share a KV head, and goes through their keys in chunks.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels.attention import (
    GAP_END,
    GAP_START,
    GROUP_END,
    GROUP_START,
    HOLE_END,
    HOLE_START,
    RUN_END,
    RUN_START,
    VISIBLE_END,
    VISIBLE_START,
    Batch,
    Sight,
)
from vllm_dllm.kernels.cpu.threads import (
    DTYPES,
    Floats,
    Ints,
    Longs,
    Values,
    inlined,
    launch,
    own_share,
    thread_count,
    thread_number,
)
from vllm_dllm.kernels.cpu.vectors import (
    LANES,
    Vector,
    as_numbers,
    at,
    exp,
    filled,
    load,
    maximum,
    store,
    transpose,
    vectors,
    where,
)
from vllm_dllm.kernels.switches import enabled

BLOCKS = 4  # vectors of queries in a tile
TILE = BLOCKS * LANES
CHUNK = 32  # keys that are in float32 at once. With a tile's queries, they suit the first cache.
STRIP = 8  # sums that a product keeps in registers. It divides CHUNK and LANES.
MATRIX_QUERIES = 256
_FIELDS = len(Sight._fields)
_LOWEST = -1e30  # a query's top score before it has seen a key

Vectors = Any  # a pointer to vectors


def suits_kernel(batch: Batch, dtype: torch.dtype, group: int) -> bool:
    """Intel's matrix unit outruns any vectors on a long window, and only torch can reach it."""
    has_matrix_unit = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    if has_matrix_unit and batch.row_counts.max(initial=0) * group >= MATRIX_QUERIES:
        return False
    return dtype in DTYPES and enabled("cpu_attention")


class PagedPass:
    """The plan of one pass, which every layer uses. It also writes the pass's keys to the cache."""

    def __init__(
        self,
        batch: Batch,
        pages: np.ndarray,  # [requests, pages]
        cells: np.ndarray,  # [rows]: where each row's key goes
        page_size: int,
        group: int,  # query heads for each KV head
    ) -> None:
        ends = batch.row_counts.cumsum() * group
        tiles = [
            (request, first, min(TILE, end - first))
            for request, (start, end) in enumerate(pairwise([0, *ends.tolist()]))
            for first in range(start, end, TILE)
        ]
        self.rows, self._group = len(cells), group
        self._keys = int(batch.sight[VISIBLE_END].max(initial=0))
        width = -(-self._keys // page_size)
        if width > pages.shape[1] or batch.sight[RUN_START:].max(initial=0) > self.rows:
            raise IndexError("A row sees beyond its request's pages, or beyond the pass.")
        self._tables = (  # kept, since the kernels get only their addresses
            np.array(tiles, np.int64),
            np.ascontiguousarray(batch.sight.T, np.int32),
            np.ascontiguousarray(pages[:, :width], np.int32),
            np.ascontiguousarray(cells, np.int64),
        )
        last_page = int(self._tables[2].max(initial=0))
        self._cells_needed = max((last_page + 1) * page_size, int(cells.max(initial=0)) + 1)
        *addresses, self._cells = (table.ctypes.data for table in self._tables)
        self._plan = *addresses, len(tiles), width, page_size, group

    def attend(
        self,
        query: Tensor,  # [rows, heads, head size]
        key: Tensor,  # [rows, kv heads, head size]
        value: Tensor,
        cache: Tensor,  # [cells, kv heads, 2 * head size]
        scale: float,
        output: Tensor,  # like query
    ) -> None:
        product = torch.cat([query, key, value], dim=1)
        output.copy_(self.attend_product(product.flatten(1), cache, scale).view_as(output))

    def attend_product(self, product: Tensor, cache: Tensor, scale: float) -> Tensor:
        """A row of `product` has its queries, keys and values. Returns [rows, heads * size]."""
        (cells, kv_heads, entry), dtype, rows = cache.shape, cache.dtype, self.rows
        size, width = entry // 2, self._group * kv_heads * entry // 2
        fits = product.shape == (rows, width + kv_heads * entry) and cells >= self._cells_needed
        if not (
            fits and product.dtype == dtype and product.is_contiguous() and cache.stride(2) == 1
        ):
            raise ValueError(f"The plan does not fit {product.shape} and {cache.shape}.")
        output = product.new_empty((rows, width))
        layer = product.data_ptr(), cache.data_ptr(), *cache.stride()[:2], kv_heads, size
        launch(_write, dtype, rows * kv_heads * entry, *layer, self._cells, rows, self._group)
        work = rows * width * max(self._keys, CHUNK) // LANES
        launch(_attend, dtype, work, *layer, output.data_ptr(), *self._plan, scale)
        return output


@inlined
def _write(
    product: Values,
    cache: Values,
    cell_stride: int,
    head_stride: int,
    kv_heads: int,
    size: int,
    cells: Longs,
    rows: int,
    group: int,
) -> None:
    for row in own_share(rows):
        for head in range(kv_heads):
            key = at(product, ((row * (group + 2) + group) * kv_heads + head) * size)
            entry = at(cache, cells[row] * cell_stride + head * head_stride)
            _copy_entry(key, at(key, kv_heads * size), size, entry, size)


@inlined
def _copy_entry(key: Values, value: Values, size: int, entry: Any, room: int) -> None:
    """The key and then the value, each padded with zeros to `room`."""
    for i in range(0, size, LANES):
        store(entry, i, room, load(key, i, size))
        store(at(entry, room), i, room, load(value, i, size))


@inlined
def _attend(
    product: Values,
    cache: Values,
    cell_stride: int,
    head_stride: int,
    kv_heads: int,
    size: int,
    output: Values,
    tiles: Longs,  # [tiles, 3]: the request, the first query, and the count of queries
    sight: Ints,  # [rows, fields]
    pages: Ints,
    tile_count: int,
    pages_each: int,
    page_size: int,
    group: int,
    scale: float,
) -> None:
    room, heads = (size + LANES - 1) // LANES * LANES, group * kv_heads
    width = (heads + 2 * kv_heads) * size
    # For each block: its queries and its weighted values as [room], its sights, and its softmax.
    queries, sums, sights = (
        vectors(BLOCKS * room),
        vectors(BLOCKS * room),
        vectors(BLOCKS * _FIELDS),
    )
    tops, totals = vectors(BLOCKS), vectors(BLOCKS)
    entries, scores = as_numbers(vectors(CHUNK * 2 * room // LANES)), vectors(CHUNK)

    # The threads take turns, since a request's later tiles see more keys.
    for task in range(thread_number(), tile_count * kv_heads, thread_count()):
        tile, head = at(tiles, task // kv_heads * 3), task % kv_heads
        own_pages, first, count = at(pages, tile[0] * pages_each), tile[1], tile[2]
        blocks = (count + LANES - 1) // LANES

        for index in range(blocks * LANES):  # spare lanes repeat the last query
            block, lane = index // LANES, index % LANES
            row, member = divmod(first + min(index, count - 1), group)
            query = at(product, row * width + (head * group + member) * size)
            for i in range(0, room, LANES):
                queries[block * room + i + lane] = load(query, i, size) * scale
                sums[block * room + i + lane] = filled(0)
            for field in range(_FIELDS):
                as_numbers(at(sights, block * _FIELDS + field))[lane] = sight[row * _FIELDS + field]
            tops[block], totals[block] = filled(_LOWEST), filled(0)
        for i in range(0, blocks * room, LANES):
            transpose(at(queries, i))

        for in_cache, start, end in _reach(sight, first // group, (first + count - 1) // group + 1):
            # Chunks lie on one grid, so that no query's rounding depends on its tile.
            for chunk in range(start - in_cache * (start % CHUNK), end, CHUNK):
                keys = min(CHUNK, end - chunk)
                for index in range(keys):
                    if in_cache:
                        page, place = divmod(chunk + index, page_size)
                        cell = own_pages[page] * page_size + place
                        key, to_value = at(cache, cell * cell_stride + head * head_stride), size
                    else:
                        key = at(product, (chunk + index) * width + (heads + head) * size)
                        to_value = kv_heads * size
                    _copy_entry(key, at(key, to_value), size, at(entries, index * 2 * room), room)
                for block in range(blocks):
                    own_sums = at(sums, block * room)
                    _score(scores, at(queries, block * room), entries, keys, room)
                    _hide(scores, at(sights, block * _FIELDS), in_cache, chunk, keys)
                    fade = _soften(scores, keys, at(tops, block), at(totals, block))
                    _weigh(own_sums, fade, scores, at(entries, room), keys, room)

        for block in range(blocks):
            share = 1 / totals[block]
            for i in range(block * room, (block + 1) * room):
                sums[i] = sums[i] * share
        for i in range(0, blocks * room, LANES):
            transpose(at(sums, i))
        for index in range(count):
            row, member = divmod(first + index, group)
            result = at(output, (row * heads + head * group + member) * size)
            for i in range(0, size, LANES):
                store(result, i, size, sums[index // LANES * room + i + index % LANES])


@inlined
def _reach(sight: Ints, first: int, end: int) -> tuple[tuple[bool, int, int], ...]:
    """Of these rows together: which cached keys they see, and then which rows of the pass."""
    first_key, end_key, first_row, end_row = 1 << 31, 0, 1 << 31, 0
    for row in range(first, end):
        own = at(sight, row * _FIELDS)
        first_key, end_key = min(first_key, own[VISIBLE_START]), max(end_key, own[VISIBLE_END])
        for start, stop in ((own[RUN_START], own[RUN_END]), (own[GROUP_START], own[GROUP_END])):
            if start < stop:
                first_row, end_row = min(first_row, start), max(end_row, stop)
    return (True, first_key, end_key), (False, first_row, end_row)


@inlined
def _score(scores: Vectors, queries: Vectors, entries: Floats, keys: int, room: int) -> None:
    """It runs on to the end of a strip. Nothing reads those scores."""
    held = vectors(STRIP)
    for first in range(0, keys, STRIP):
        for j in range(STRIP):
            held[j] = filled(0)
        for i in range(room):
            for j in range(STRIP):
                held[j] += queries[i] * entries[(first + j) * 2 * room + i]
        for j in range(STRIP):
            scores[first + j] = held[j]


@inlined
def _hide(scores: Vectors, sight: Vectors, in_cache: bool, first: int, keys: int) -> None:
    key = filled(first)
    for index in range(keys):
        if in_cache:
            seen = (key < sight[HOLE_START]) | (key >= sight[HOLE_END])
            seen = seen & (key >= sight[VISIBLE_START]) & (key < sight[VISIBLE_END])
        else:
            seen = (key < sight[GAP_START]) | (key >= sight[GAP_END])
            seen = seen & (key >= sight[RUN_START]) & (key < sight[RUN_END])
            seen = seen | ((key >= sight[GROUP_START]) & (key < sight[GROUP_END]))
        scores[index] = where(seen, scores[index], -math.inf)
        key += 1


@inlined
def _soften(scores: Vectors, keys: int, top: Vectors, total: Vectors) -> Vector:
    """Turns the scores into weights. Returns the factor for the sums of earlier chunks."""
    highest = top[0]
    for index in range(keys):
        highest = maximum(scores[index], highest)
    fade = exp(top[0] - highest)
    weights = total[0] * fade
    for index in range(keys):
        scores[index] = exp(scores[index] - highest)
        weights += scores[index]
    top[0], total[0] = highest, weights
    return fade


@inlined
def _weigh(
    sums: Vectors, fade: Vector, weights: Vectors, values: Floats, keys: int, room: int
) -> None:
    held = vectors(STRIP)
    for first in range(0, room, STRIP):
        for j in range(STRIP):
            held[j] = sums[first + j] * fade
        for index in range(keys):
            for j in range(STRIP):
                held[j] += weights[index] * values[index * 2 * room + first + j]
        for j in range(STRIP):
            sums[first + j] = held[j]
