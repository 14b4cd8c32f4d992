"""Attention on a CPU: torch's dense kernel, on keys gathered from their pages."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_dllm.kernels.attention import Batch, attend, plan_buckets
from vllm_dllm.model_executor.attention.interface import (
    WindowAttentionBuilder,
    WindowAttentionMetadata,
    batch_of,
)


class CpuAttentionBuilder(WindowAttentionBuilder):
    """The host is the device, so a plan needs no upload and stays here."""

    def plan(self, batch: Batch, slots: np.ndarray, pages: np.ndarray, rows: int) -> np.ndarray:
        page_size = self.kv_cache_spec.block_size
        cells = batch.cells(slots, pages, page_size)
        self._planned = self._prepare(batch, pages[slots], torch.from_numpy(cells))
        return np.empty(0, np.int64)

    def metadata(self, rows: int) -> WindowAttentionMetadata:
        return self._planned

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        visible_end: np.ndarray | None = None,
    ) -> WindowAttentionMetadata:
        common = common_attn_metadata
        batch = batch_of(common, visible_end)
        # A dummy pass's cells are -1. Page 0 is vLLM's null page, which no request reads.
        cells = common.slot_mapping[: len(batch.request)].clamp(min=0)
        return self._prepare(batch, common.block_table_tensor.numpy(), cells)

    def _prepare(self, batch: Batch, pages: np.ndarray, cells: Tensor) -> WindowAttentionMetadata:
        spec = self.kv_cache_spec
        buckets = plan_buckets(batch, pages, spec.block_size, spec.dtype, self.group)

        def attend_in_buckets(query: Tensor, cache: Tensor, scale: float, output: Tensor) -> None:
            attend(query, cache, buckets, scale, output)

        return WindowAttentionMetadata(cells, attend_in_buckets)
