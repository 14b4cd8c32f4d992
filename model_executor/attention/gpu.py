"""Attention on a GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from vllm_dllm.kernels.attention import Batch
from vllm_dllm.model_executor.attention.interface import Attend, WindowAttentionMetadata, batch_of
from vllm_dllm.model_executor.step.slots import upload


def _group(builder: AttentionMetadataBuilder) -> int:
    config = builder.vllm_config
    heads = config.model_config.get_num_attention_heads(config.parallel_config)
    return heads // builder.kv_cache_spec.num_kv_heads


class GpuAttentionBuilder(AttentionMetadataBuilder):
    """FlashAttention where the pattern allows. Elsewhere, and in a full graph, our kernel."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        from vllm_dllm.kernels.attention_triton import TilePlan

        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        scheduler = vllm_config.scheduler_config
        rows = scheduler.max_num_batched_tokens
        self.plan = TilePlan(rows, scheduler.max_num_seqs, _group(self), device)
        self.slots = torch.zeros(rows, dtype=torch.long, device=device)
        self.flash_version = _flash_version(kv_cache_spec)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        visible_end: np.ndarray | None = None,
    ) -> WindowAttentionMetadata:
        common, page_size = common_attn_metadata, self.kv_cache_spec.block_size
        batch, page_table = batch_of(common, visible_end), common.block_table_tensor
        # A full graph reads these buffers, whatever is returned from here.
        self.plan.update(batch)
        slots = self.slots[: common.num_actual_tokens]
        torch.clamp(common.slot_mapping[: len(slots)], min=0, out=slots)
        from_windows = visible_end is not None  # never so during a capture
        if from_windows and self.flash_version and (first := batch.segments()) is not None:
            return WindowAttentionMetadata(slots, self._flash(batch, first, page_table))

        def tiled(query: Tensor, cache: Tensor, scale: float, output: Tensor) -> None:
            self.plan.attend(query, cache, page_table, page_size, scale, output)

        return WindowAttentionMetadata(slots, tiled)

    def _flash(self, batch: Batch, first: np.ndarray, page_table: Tensor) -> Attend:
        """Each run of rows is a non-causal sequence of its own, on its request's pages."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        rows = len(batch.request)
        bounds, lengths = np.append(first, rows), batch.visible_end[first]
        layout = {
            "cu_seqlens_q": upload(bounds.astype(np.int32), self.device),
            "seqused_k": upload(lengths.astype(np.int32), self.device),
            "max_seqlen_q": int(np.diff(bounds).max()),
            "max_seqlen_k": int(lengths.max()),
            "block_table": page_table[upload(batch.request[first], self.device)],
            "fa_version": self.flash_version,
        }

        def flash(query: Tensor, cache: Tensor, scale: float, output: Tensor) -> None:
            keys, values = cache.unflatten(0, (-1, self.kv_cache_spec.block_size)).chunk(2, -1)
            flash_attn_varlen_func(
                query[:rows], keys, values, softmax_scale=scale, out=output[:rows], **layout
            )

        return flash


def _flash_version(spec: Any) -> int | None:
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    if spec.dtype == torch.float32 or spec.block_size % 16 or spec.head_size % 8:
        return None
    return get_flash_attn_version(head_size=spec.head_size)
