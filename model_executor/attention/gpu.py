"""Builds `PagedAttention` from vLLM's config, and serves vLLM's dummy passes with it."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from vllm_dllm.kernels.attention import Batch, write
from vllm_dllm.kernels.switches import enabled
from vllm_dllm.model_executor.attention import flash
from vllm_dllm.model_executor.attention.interface import (
    WindowAttentionBuilder,
    WindowAttentionMetadata,
    Write,
)
from vllm_dllm.model_executor.attention.paged import PagedAttention, Shape


class GpuAttentionBuilder(WindowAttentionBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    requires_block_table_width = True

    def __init__(self, *args: Any, block_table_width: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, spec = self.vllm_config, self.kv_cache_spec
        heads = self.group * spec.num_kv_heads
        version = None
        if enabled("flash_attention"):
            version = flash.usable_version(spec.dtype, spec.head_size, spec.block_size)
        self.attention = PagedAttention(
            Shape(heads, spec.num_kv_heads, spec.head_size, spec.block_size, spec.dtype),
            max_rows=config.scheduler_config.max_num_batched_tokens,
            max_requests=config.scheduler_config.max_num_seqs,
            max_pages=block_table_width,
            device=self.device,
            flash_version=version,
            max_flash_splits=config.attention_config.flash_attn_max_num_splits_for_cuda_graph,
            splits_keys=enabled("split_keys"),
        )
        self._write: Write = write
        if enabled("fused_write"):
            self._write = flash.FusedWrite(spec.block_size, self.device)

    def admit(self, slot: int, pages: np.ndarray) -> None:
        if len(pages):
            async_tensor_h2d(pages.astype(np.int32), out=self.attention.pages[slot, : len(pages)])

    def plan(self, batch: Batch, slots: np.ndarray, pages: np.ndarray, rows: int) -> np.ndarray:
        return self.attention.plan(batch, slots, pages, rows)

    def load(self, plan: Tensor, rows: int) -> None:
        self.attention.load(plan, rows)

    def metadata(self, rows: int) -> WindowAttentionMetadata:
        cells = self.attention.cells[:rows]
        return WindowAttentionMetadata(cells, self.attention.layer(rows), self._write)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> WindowAttentionMetadata:
        """All of a dummy pass is padding. It launches what a real pass of its size does."""
        rows, none = common_attn_metadata.num_actual_tokens, np.empty(0, np.int64)
        plan = self.plan(Batch.empty(), none, np.empty((0, 1), np.int32), rows)
        self.load(async_tensor_h2d(plan, self.device), rows)
        return self.metadata(rows)
