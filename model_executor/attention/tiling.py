"""Share a pass's rows and keys out between FlashAttention and our kernel, on the host."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from vllm_dllm.kernels.attention import SCRATCH, Sight
from vllm_dllm.kernels.attention_triton import TILE_FIELDS
from vllm_dllm.model_executor.attention.flash import SEQUENCE_ROWS
from vllm_dllm.model_executor.compiled import compiled

T = TypeVar("T")


class Plan(NamedTuple, Generic[T]):
    """A plan's sections, in order. Those of FlashAttention are empty without it."""

    cell: T  # [rows]
    entry: T  # [rows]: where in the page table the row's page belongs
    page: T  # [rows]
    sight: T  # [fields of Sight, rows]
    tile_count: T
    tiles: T
    cu_seqlens_q: T
    seqused_k: T
    sequence_slot: T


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
    """Padding and scratch rows write the null page, and enter it in the table's last row."""
    rows, (table_rows, table_width) = len(plan.cell), table_shape
    for field in range(len(sight)):
        for row in range(sight.shape[1]):
            plan.sight[field * rows + row] = sight[field, row]
    plan.entry.fill((table_rows - 1) * table_width)
    first = 0
    for request, slot in enumerate(slots):
        for row in range(first, first + row_counts[request]):
            key = sight[0, row]
            if key != SCRATCH:
                plan.page[row] = pages[slot, key // page_size]
                plan.cell[row] = plan.page[row] * page_size + key % page_size
                plan.entry[row] = slot * table_width + key // page_size
        first += row_counts[request]


@compiled
def share_out(
    plan: Plan[np.ndarray], row_counts: np.ndarray, slots: np.ndarray, spare: int, tile_rows: int
) -> None:
    """FlashAttention takes a request's rows as sequences, while it has enough left to cover the
    rest of the pass. That rest, and the padding, become sequences whose result is ignored."""
    rows, most = len(plan.cell), len(plan.seqused_k)
    fields = plan.sight.reshape(-1, rows)
    sight = Sight(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])
    plan.cu_seqlens_q.fill(rows)
    plan.sequence_slot.fill(spare)
    first = covered = sequences = 0
    for request, slot in enumerate(slots):
        end = first + row_counts[request]
        needed = _runs(end - first) + _runs(rows - end)
        for start in range(first, end, SEQUENCE_ROWS):
            stop, shared = min(start + SEQUENCE_ROWS, end), 0
            if covered == start and (start > first or sequences + needed <= most):
                shared = _shared_keys(sight, start, stop)
                plan.cu_seqlens_q[sequences], plan.sequence_slot[sequences] = start, slot
                # Rows that share no key are given one, and our kernel ignores what comes of it.
                plan.seqused_k[sequences] = max(shared, 1)
                sequences, covered = sequences + 1, stop
            for tile in range(start, stop, tile_rows):
                _add_tile(plan, sight, tile, min(tile + tile_rows, stop), slot, shared)
        first = end
    for tile in range(first, rows, tile_rows):
        _add_tile(plan, sight, tile, min(tile + tile_rows, rows), spare, 0)
    for start in range(covered, rows if most else 0, SEQUENCE_ROWS):
        plan.cu_seqlens_q[sequences], plan.seqused_k[sequences] = start, 1
        sequences += 1


@compiled
def _runs(rows: int) -> int:
    return -(-rows // SEQUENCE_ROWS)


@compiled
def _shared_keys(sight: Sight, first: int, end: int) -> int:
    shared = sight.visible_end[first]
    for row in range(first, end):
        shared = min(shared, sight.visible_end[row])
        if sight.hole_start[row] < sight.hole_end[row]:
            shared = min(shared, sight.hole_start[row])
    return shared


@compiled
def _add_tile(
    plan: Plan[np.ndarray], sight: Sight, first: int, end: int, slot: int, first_key: int
) -> None:
    """Unless FlashAttention has left these rows nothing to attend to."""
    last_key, first_scratch, last_scratch = 0, len(plan.cell), 0
    for row in range(first, end):
        last_key = max(last_key, sight.visible_end[row])
        if sight.own_key[row] == SCRATCH:
            first_scratch, last_scratch = min(first_scratch, row), max(last_scratch, row + 1)
        if sight.run_start[row] < sight.run_end[row]:
            first_scratch = min(first_scratch, sight.run_start[row])
            last_scratch = max(last_scratch, sight.run_end[row])
    if first_key == 0 or first_key < last_key or last_scratch:
        tile = first, end - first, slot, first_key, last_key, first_scratch, last_scratch
        for field, value in enumerate(tile):
            plan.tiles[plan.tile_count[0] * TILE_FIELDS + field] = value
        plan.tile_count[0] += 1
