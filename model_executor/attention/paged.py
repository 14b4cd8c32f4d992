"""Attention on a GPU, from buffers that never move, so that a full CUDA graph can hold it.

FlashAttention takes each run of a request's rows, with the keys that all of them see. Our kernel
then carries on from its result, over the few keys that only some rows see: a later block's, the
drafts before a verified one, a guess's. With no FlashAttention, our kernel takes every key.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels import attention_triton
from vllm_dllm.kernels.attention import Batch, Sight
from vllm_dllm.kernels.attention_triton import TILE_FIELDS
from vllm_dllm.model_executor.attention import tiling
from vllm_dllm.model_executor.attention.flash import FlashAttention, Sequences, most_sequences
from vllm_dllm.model_executor.attention.tiling import Plan


class Shape(NamedTuple):
    """Of one layer on one rank."""

    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: torch.dtype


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
        self._tile_rows = attention_triton.tile_rows(shape.heads // shape.kv_heads, shape.head_size)
        self._sections = lru_cache(self._lay_out_sections)
        self.flash: FlashAttention | None = None
        if flash_version:
            most = most_sequences(max_rows, max_requests)
            self.flash = FlashAttention(flash_version, max_flash_splits, *shape, most, device)

        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        # The last slot is the padding's, and all its pages are the null page.
        self._table_shape = max_requests + 1, max_pages
        self.pages = zeros(*self._table_shape)
        self._page_numbers = torch.arange(max_pages, device=device)
        self.cells = zeros(max_rows).long()
        self._loaded = zeros(self._sections(max_rows)[-1].stop + 1)
        self._block_table = zeros(self._sizes(max_rows).seqused_k, max_pages)

    def _sizes(self, rows: int) -> Plan[int]:
        # Each request, and the padding, can end in a tile that is not full.
        tiles = min(rows, rows // self._tile_rows + self.max_requests + 1)
        runs = most_sequences(rows, self.max_requests) if self.flash else 0
        sight = len(Sight._fields) * rows
        return Plan(rows, rows, rows, sight, 1, TILE_FIELDS * tiles, runs + 1, runs, runs)

    def _lay_out_sections(self, rows: int) -> Plan[slice]:
        """Where each section of a plan lies, in int32s. Each starts at a multiple of 16 bytes, or
        Triton would compile again for its address."""
        sections, start = [], 0
        for size in self._sizes(rows):
            sections.append(slice(start, start + size))
            start += size + -size % 4
        return Plan(*sections)

    def plan(self, batch: Batch, slots: np.ndarray, pages: np.ndarray, rows: int) -> np.ndarray:
        sections = self._sections(rows)
        flat = np.zeros(-(-sections[-1].stop // 2), np.int64)
        own = flat.view(np.int32)
        plan = Plan(*(own[section] for section in sections))
        table = self.shape.page_size, self._table_shape
        tiling.place_keys(plan, *batch, slots, pages, *table)
        tiling.share_out(plan, batch.row_counts, slots, *table, self._tile_rows)
        return flat

    def _on_device(self, rows: int) -> tuple[Plan[Tensor], Sequences]:
        plan = Plan(*(self._loaded[section] for section in self._sections(rows)))
        block_table = self._block_table[: len(plan.seqused_k)]
        return plan, Sequences(plan.cu_seqlens_q, plan.seqused_k, block_table)

    def load(self, plan: Tensor, rows: int) -> None:
        loaded, sequences = self._on_device(rows)
        self._loaded[: 2 * len(plan)].copy_(plan.view(torch.int32))
        self.cells[:rows].copy_(loaded.cell)
        # Each row enters the page that it writes in the page table, so that needs no upload.
        self.pages.view(-1).scatter_(0, loaded.entry.long(), loaded.page)
        if self.flash:
            entries = loaded.sequence_entry[:, None] + self._page_numbers
            torch.take(self.pages, entries, out=sequences.block_table)
            self.flash.schedule(sequences, rows)

    def layer(self, rows: int) -> "Layer":
        plan, sequences = self._on_device(rows)
        table, sight = plan.tiles.view(-1, TILE_FIELDS), plan.sight.view(-1, rows)
        tiles = attention_triton.Tiles(plan.tile_count, table, sight, self.pages)
        splits = 1
        if self.splits_keys and not self.flash:
            splits = attention_triton.split_count(rows, self._tile_rows, self.shape.kv_heads)
        return Layer(self.flash, sequences, tiles, self.shape.page_size, splits)


@dataclass(frozen=True)
class Layer:
    """Attends for any layer, by whichever plan of its count of rows was loaded last."""

    flash: FlashAttention | None
    sequences: Sequences
    tiles: attention_triton.Tiles
    page_size: int
    splits: int

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, scale: float, output: Tensor
    ) -> None:
        lse = None
        if self.flash:
            lse = self.flash.attend(query, cache, self.sequences, scale, output)
        attention_triton.attend(
            query, key, value, cache, self.tiles, self.page_size, scale, output, self.splits, lse
        )
