"""Share a pass's rows and keys out between FlashAttention and our kernel, on the host."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from vllm_dllm.kernels.attention import (
    GROUP_END,
    GROUP_START,
    HOLE_END,
    HOLE_START,
    OWN_KEY,
    RUN_END,
    RUN_START,
    SCRATCH,
    VISIBLE_END,
    VISIBLE_START,
)
from vllm_dllm.kernels.attention_triton import TILE_FIELDS
from vllm_dllm.model_executor.attention.flash import SEQUENCE_ROWS
from vllm_dllm.model_executor.compiled import compiled, copy

T = TypeVar("T")
_NO_KEY = 1 << 31


class Plan(NamedTuple, Generic[T]):
    """A plan's sections, in order. Those of FlashAttention are empty without it."""

    cell: T  # [rows]: where in the cache the row's key goes
    entry: T  # [rows]: where in the page table the row's page belongs
    page: T  # [rows]
    sight: T  # [fields of Sight, rows]
    tile_count: T  # [1]
    tiles: T  # [tiles, TILE_FIELDS]
    cu_seqlens_q: T  # [sequences + 1]
    seqused_k: T  # [sequences]
    sequence_entry: T  # [sequences]: where in the page table its first page is


@compiled
def place_keys(
    plan: Plan[np.ndarray],
    row_counts: np.ndarray,
    sight: np.ndarray,
    slots: np.ndarray,
    pages: np.ndarray,
    page_size: int,
    table_shape: tuple[int, int],
) -> None:
    """Fill in the plan's `cell`, `entry`, `page` and `sight`. Padding and scratch rows write the
    null page, and enter it in the page table's last row."""
    rows, (table_rows, table_width) = len(plan.cell), table_shape
    for field in range(len(sight)):
        copy(sight[field], plan.sight[field * rows :])
    plan.entry.fill((table_rows - 1) * table_width)
    first = 0
    for request, slot in enumerate(slots):
        own_pages = pages[slot]
        index = page_start = 0
        for row in range(first, first + row_counts[request]):
            key = sight[OWN_KEY, row]
            if key != SCRATCH:
                if not page_start <= key < page_start + page_size:  # division is slow
                    index = key // page_size
                    page_start = index * page_size
                plan.page[row] = own_pages[index]
                plan.cell[row] = own_pages[index] * page_size + key - page_start
                plan.entry[row] = slot * table_width + index
        first += row_counts[request]


@compiled
def share_out(
    plan: Plan[np.ndarray],
    row_counts: np.ndarray,
    slots: np.ndarray,
    page_size: int,
    table_shape: tuple[int, int],
    tile_rows: int,
) -> None:
    """Fill in FlashAttention's sequences and our kernel's tiles.

    A request's rows become sequences only while enough sequences are left to cover the rest of the
    pass. Our kernel alone attends for the rows after that, and the padding. They are covered by
    sequences whose result is ignored.
    """
    rows, most = len(plan.cell), len(plan.seqused_k)
    sight, tiles, count = plan.sight.reshape(-1, rows), plan.tiles.reshape(-1, TILE_FIELDS), 0
    plan.cu_seqlens_q.fill(rows)
    spare, table_width = table_shape[0] - 1, table_shape[1]
    plan.sequence_entry.fill(spare * table_width)
    first = covered = sequences = 0
    for request, slot in enumerate(slots):
        end = first + row_counts[request]
        needed = _runs(end - first) + _runs(rows - end)
        for start in range(first, end, SEQUENCE_ROWS):
            stop, shared = min(start + SEQUENCE_ROWS, end), (0, 0)
            if covered == start and (start > first or sequences + needed <= most):
                shared = _shared_keys(sight, start, stop, page_size)
                plan.cu_seqlens_q[sequences] = start
                plan.sequence_entry[sequences] = slot * table_width + shared[0] // page_size
                # Rows that share no key are given one, and our kernel ignores what comes of it.
                plan.seqused_k[sequences] = max(shared[1] - shared[0], 1)
                sequences, covered = sequences + 1, stop
            for tile in range(start, stop, tile_rows):
                count += _add_tile(
                    tiles, count, sight, tile, min(tile + tile_rows, stop), slot, shared
                )
        first = end
    for tile in range(first, rows, tile_rows):
        count += _add_tile(tiles, count, sight, tile, min(tile + tile_rows, rows), spare, (0, 0))
    plan.tile_count[0] = count
    for start in range(covered, rows if most else 0, SEQUENCE_ROWS):
        plan.cu_seqlens_q[sequences], plan.seqused_k[sequences] = start, 1
        sequences += 1


@compiled
def _runs(rows: int) -> int:
    return -(-rows // SEQUENCE_ROWS)


@compiled
def _shared_keys(sight: np.ndarray, first: int, end: int, page_size: int) -> tuple[int, int]:
    """The bounds of some keys that every row from `first` to `end` sees. They start with a page."""
    start, stop = 0, _NO_KEY
    for row in range(first, end):
        start, stop = max(start, sight[VISIBLE_START, row]), min(stop, sight[VISIBLE_END, row])
        if sight[HOLE_START, row] < sight[HOLE_END, row]:
            stop = min(stop, sight[HOLE_START, row])
    start += -start % page_size
    return (start, stop) if start < stop else (0, 0)


@compiled
def _add_tile(
    tiles: np.ndarray,
    at: int,
    sight: np.ndarray,
    first: int,
    end: int,
    slot: int,
    taken: tuple[int, int],
) -> bool:
    """Returns False if FlashAttention has `taken` all that these rows have to attend to."""
    first_key, last_key = _NO_KEY, 0
    first_scratch, last_scratch = sight.shape[1], 0
    for row in range(first, end):
        first_key = min(first_key, sight[VISIBLE_START, row])
        last_key = max(last_key, sight[VISIBLE_END, row])
        if sight[OWN_KEY, row] == SCRATCH:
            first_scratch = min(first_scratch, sight[GROUP_START, row])
            last_scratch = max(last_scratch, sight[GROUP_END, row])
            if sight[RUN_START, row] < sight[RUN_END, row]:
                first_scratch = min(first_scratch, sight[RUN_START, row])
                last_scratch = max(last_scratch, sight[RUN_END, row])
    if last_key and (first_key, last_key) == taken and not last_scratch:
        return False
    tile = first, end - first, slot, first_key, last_key, *taken, first_scratch, last_scratch
    for field, value in enumerate(tile):
        tiles[at, field] = value
    return True
