"""Attention on a GPU, from buffers that never move, so that a full CUDA graph can hold it.

FlashAttention takes each run of a request's rows, with the keys that all of them see. Our kernel
then carries on from its result, over the few keys that only some rows see: a later block's, the
drafts before a verified one, a row's own. With no FlashAttention, our kernel takes every key.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels import attention_triton
from vllm_dllm.kernels.attention import Batch
from vllm_dllm.model_executor.attention.flash import SEQUENCE_ROWS, FlashAttention, Sequences

T = TypeVar("T")


class Shape(NamedTuple):
    """Of one layer on one rank."""

    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: torch.dtype


class _Plan(NamedTuple, Generic[T]):
    """A plan's sections, in order. Those of FlashAttention are empty without it."""

    cell: T  # [rows]
    entry: T  # [rows]: where in the page table the row's page belongs
    page: T  # [rows]
    visible_end: T  # [rows]
    tile_count: T
    tiles: T
    cu_seqlens_q: T
    seqused_k: T
    sequence_slot: T


class PagedAttention:
    def __init__(
        self,
        shape: Shape,
        max_rows: int,
        max_requests: int,
        max_pages: int,  # of one request
        device: torch.device,
        flash_version: int | None,
        max_flash_splits: int,
        splits_keys: bool,
    ) -> None:
        self.shape, self.max_requests, self.splits_keys = shape, max_requests, splits_keys
        self._group = shape.heads // shape.kv_heads
        self._tile_rows = attention_triton.tile_rows(self._group)
        self.flash: FlashAttention | None = None
        if flash_version:
            most = self._most_runs(max_rows, SEQUENCE_ROWS)
            self.flash = FlashAttention(flash_version, max_flash_splits, *shape, most, device)

        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        # The last slot is the padding's, and all its pages are the null page.
        self.pages = zeros(max_requests + 1, max_pages)
        self.cells = zeros(max_rows).long()
        self._loaded = zeros(self._sections(max_rows)[-1].stop)
        self._block_table = zeros(self._sizes(max_rows).sequence_slot, max_pages)

    def _most_runs(self, rows: int, height: int) -> int:
        """Each request, and the padding, can end in a run that is not full."""
        return min(rows, rows // height + self.max_requests + 1)

    def _sizes(self, rows: int) -> _Plan[int]:
        tiles = self._most_runs(rows, self._tile_rows)
        runs = self._most_runs(rows, SEQUENCE_ROWS) if self.flash else 0
        return _Plan(rows, rows, rows, rows, 1, 6 * tiles, runs + 1, runs, runs)

    def _sections(self, rows: int) -> _Plan[slice]:
        """Each starts at a multiple of 16 bytes, or Triton would compile again for its address."""
        sections, start = [], 0
        for size in self._sizes(rows):
            sections.append(slice(start, start + size))
            start += size + -size % 4
        return _Plan(*sections)

    def plan(self, batch: Batch, slots: np.ndarray, pages: np.ndarray, rows: int) -> np.ndarray:
        sections, used = self._sections(rows), len(batch.request)
        flat = np.zeros(sections[-1].stop, np.int64)
        plan = _Plan(*(flat[section] for section in sections))
        page_size, padded = self.shape.page_size, batch.padded(rows)
        slot = np.append(slots, self.max_requests)[padded.request]
        plan.cell[:used] = batch.cells(slots, pages, page_size)
        plan.page[:] = plan.cell // page_size
        plan.entry[:] = slot * self.pages.shape[1]
        plan.entry[:used] += batch.own_key // page_size
        plan.visible_end[:] = padded.visible_end

        first, heights = padded.tiles(self._tile_rows)
        last_key = np.maximum.reduceat(np.maximum(padded.visible_end, padded.own_key + 1), first)
        first_key = np.zeros_like(first)
        if self.flash:
            starts, _ = padded.tiles(SEQUENCE_ROWS)
            shared = np.minimum.reduceat(padded.visible_end, starts)
            plan.cu_seqlens_q[:] = rows
            plan.cu_seqlens_q[: len(starts)] = starts
            # Rows that share no key are given one, and our kernel ignores what comes of it.
            plan.seqused_k[: len(starts)] = np.maximum(shared, 1)
            plan.sequence_slot[:] = self.max_requests
            plan.sequence_slot[: len(starts)] = slot[starts]
            first_key = shared[np.searchsorted(starts, first, side="right") - 1]
        tiles = np.array([first, heights, slot[first], padded.own_key[first], first_key, last_key])
        unfinished = tiles.T[(first_key < last_key) | (first_key == 0)]
        plan.tile_count[0] = len(unfinished)
        plan.tiles[: unfinished.size] = unfinished.ravel()
        return flat

    def _on_device(self, rows: int) -> tuple[_Plan[Tensor], Sequences]:
        plan = _Plan(*(self._loaded[section] for section in self._sections(rows)))
        block_table = self._block_table[: len(plan.seqused_k)]
        return plan, Sequences(plan.cu_seqlens_q, plan.seqused_k, block_table)

    def load(self, plan: Tensor, rows: int) -> None:
        sections, (loaded, sequences) = self._sections(rows), self._on_device(rows)
        self._loaded[: len(plan)].copy_(plan)
        self.cells[:rows].copy_(plan[sections.cell])
        # Every page that a request did not start with is written by one of its rows.
        self.pages.view(-1).scatter_(0, plan[sections.entry], loaded.page)
        if self.flash:
            slots = plan[sections.sequence_slot]
            torch.index_select(self.pages, 0, slots, out=sequences.block_table)
            self.flash.schedule(sequences, rows)

    def layer(self, rows: int) -> "Layer":
        plan, sequences = self._on_device(rows)
        table = plan.tiles.view(-1, 6)
        tiles = attention_triton.Tiles(plan.tile_count, table, plan.visible_end, self.pages)
        splits = 1
        if self.splits_keys and not self.flash:
            splits = attention_triton.split_count(rows, self._group, self.shape.kv_heads)
        return Layer(self.flash, sequences, tiles, self.shape.page_size, splits)


@dataclass(frozen=True)
class Layer:
    """Attends for any layer, by whichever plan of its count of rows was loaded last."""

    flash: FlashAttention | None
    sequences: Sequences
    tiles: attention_triton.Tiles
    page_size: int
    splits: int

    def __call__(self, query: Tensor, cache: Tensor, scale: float, output: Tensor) -> None:
        lse = None
        if self.flash:
            lse = self.flash.attend(query, cache, self.sequences, scale, output)
        attention_triton.attend(
            query, cache, self.tiles, self.page_size, scale, output, self.splits, lse
        )
