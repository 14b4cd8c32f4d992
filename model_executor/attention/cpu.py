"""Attention on a CPU: our kernel, or torch's dense one on keys gathered from their pages."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_dllm.kernels.attention import Batch, attend, plan_buckets
from vllm_dllm.kernels.cpu.attention import PagedPass, suits_kernel
from vllm_dllm.model_executor.attention.interface import (
    WindowAttentionBuilder,
    WindowAttentionMetadata,
)


class KernelMetadata(WindowAttentionMetadata):
    def __init__(self, cells: Tensor, paged: PagedPass) -> None:
        super().__init__(cells, paged.attend, write=lambda *_: None)  # `attend` writes the cache
        self.paged = paged


class CpuAttentionBuilder(WindowAttentionBuilder):
    """The host is the device, so a plan needs no upload and stays here."""

    def plan(self, batch: Batch, slots: np.ndarray, pages: np.ndarray, rows: int) -> np.ndarray:
        page_size = self.kv_cache_spec.block_size
        cells = batch.cells(slots, pages, page_size)
        self._planned = self._prepare(batch, pages[slots], torch.from_numpy(cells))
        return np.zeros(0, np.int64)

    def metadata(self, rows: int) -> WindowAttentionMetadata:
        return self._planned

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> WindowAttentionMetadata:
        """A causal pass that vLLM's runner laid out: another model's, or a dummy one."""
        common = common_attn_metadata
        row_counts = np.diff(common.query_start_loc_cpu.numpy().astype(np.int64))
        starts = common.seq_lens_cpu_upper_bound.numpy()[: len(row_counts)] - row_counts
        batch = Batch.causal(row_counts, starts)
        # A dummy pass's cells are -1. Page 0 is vLLM's null page, which no request reads.
        cells = common.slot_mapping[: row_counts.sum()].clamp(min=0)
        return self._prepare(batch, common.block_table_tensor.numpy(), cells)

    def _prepare(self, batch: Batch, pages: np.ndarray, cells: Tensor) -> WindowAttentionMetadata:
        spec = self.kv_cache_spec
        if suits_kernel(batch, spec.dtype, self.group):
            paged = PagedPass(batch, pages, cells.numpy(), spec.block_size, self.group)
            return KernelMetadata(cells, paged)
        buckets = plan_buckets(batch, pages, spec.block_size, spec.dtype, self.group)
        return WindowAttentionMetadata(cells, partial(attend, buckets))
