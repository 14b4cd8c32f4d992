"""The calls into vLLM's compiled kernels: FlashAttention, and the fused write of the cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_dllm.kernels.launches import one_launch

# The most rows of one sequence. Two of FlashAttention 4's tiles, and a multiple of ours.
SEQUENCE_ROWS = 256
# The most rows times splits of the keys. Each takes a float32 copy of a row's output, and a pass of
# many rows fills the card unsplit.
SPLIT_ROWS = 2048
# With more sequences, version 3 schedules its work in another way and never splits it.
MAX_SEQUENCES = 992


class Sequences(NamedTuple):
    """Runs of rows, each with the keys that all its rows see. Spare ones have no row."""

    cu_seqlens_q: Tensor  # [sequences + 1]
    seqused_k: Tensor  # [sequences]
    block_table: Tensor  # [sequences, pages]


def most_sequences(rows: int, max_requests: int) -> int:
    """The sequences in a pass of `rows`. Even an empty one costs time, so a large batch gets one
    for every four rows. Our kernel takes any request past that."""
    requests = min(max_requests, max(64, rows // 4))
    return min(rows, requests + rows // SEQUENCE_ROWS + 1, MAX_SEQUENCES)


def usable_version(dtype: torch.dtype, head_size: int, page_size: int) -> int | None:
    """3, 4 or None. vLLM's own backend runs only those two in a full graph for any batch."""
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    if dtype == torch.float32 or page_size % 16 or head_size % 8 or head_size > 512:
        return None
    version = get_flash_attn_version(head_size=head_size)
    return version if version == 4 or (version == 3 and head_size <= 256) else None


def vllm_kernels() -> Any:
    """The module of vLLM's compiled kernels, which holds them only on a GPU."""
    from vllm.v1.attention.backends import fa_utils

    return fa_utils


class FlashAttention:
    """Every argument that is not a tensor depends on the padded count of rows alone, so a graph can
    replay the call for any batch of that size."""

    def __init__(
        self,
        version: int,
        max_splits: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        page_size: int,
        dtype: torch.dtype,
        max_sequences: int,
        device: torch.device,
    ) -> None:
        self.version, self.max_splits, self.page_size = version, max_splits, page_size
        self._shape = {
            "num_heads_q": heads,
            "num_heads_kv": kv_heads,
            "headdim": head_size,
            "qkv_dtype": dtype,
            "page_size": page_size,
        }
        # Version 3 keeps up to four numbers for each sequence, and a counter.
        self._schedule = torch.zeros(4 * (max_sequences + 3) + 1, dtype=torch.int32, device=device)
        self._schedules: dict[int, Tensor] = {}

    def _bounds(self, sequences: Sequences, rows: int) -> dict[str, Any]:
        """We set the splits, since version 4 would count the empty sequences as work."""
        splits = max(1, min(self.max_splits, SPLIT_ROWS // rows))
        return {
            "cu_seqlens_q": sequences.cu_seqlens_q,
            "max_seqlen_q": min(rows, SEQUENCE_ROWS),
            "max_seqlen_k": sequences.block_table.size(1) * self.page_size,
            "causal": False,
            "num_splits": splits,
        }

    def schedule(self, sequences: Sequences, rows: int) -> None:
        """Version 3 shares out its work once for a pass, and not again in every layer."""
        if self.version != 3:
            return
        schedule = one_launch(vllm_kernels().get_scheduler_metadata)(
            batch_size=len(sequences.seqused_k),
            cache_seqlens=sequences.seqused_k,
            **self._bounds(sequences, rows),
            **self._shape,
        )
        self._schedules[rows] = self._schedule[: len(schedule)].copy_(schedule)

    def attend(
        self, query: Tensor, cache: Tensor, sequences: Sequences, scale: float, output: Tensor
    ) -> Tensor:
        """Returns the log-sum-exp of each row's scores, as [heads, rows]."""
        keys, values = _paged(cache, self.page_size)
        _, lse = one_launch(vllm_kernels().flash_attn_varlen_func)(
            q=query,
            k=keys,
            v=values,
            out=output,
            seqused_k=sequences.seqused_k,
            block_table=sequences.block_table,
            softmax_scale=scale,
            return_softmax_lse=True,
            scheduler_metadata=self._schedules[len(query)] if self.version == 3 else None,
            fa_version=self.version,
            **self._bounds(sequences, len(query)),
        )
        return lse


class FusedWrite:
    def __init__(self, page_size: int, device: torch.device) -> None:
        self.page_size = page_size
        self._scale = torch.ones((), dtype=torch.float32, device=device)  # read only for FP8

    def __call__(self, key: Tensor, value: Tensor, cache: Tensor, cells: Tensor) -> None:
        one_launch(vllm_kernels().reshape_and_cache_flash)(
            key, value, *_paged(cache, self.page_size), cells, "auto", self._scale, self._scale
        )


def _paged(cache: Tensor, page_size: int) -> tuple[Tensor, ...]:
    """The keys and the values, each [pages, page size, kv heads, head size].

    A view through one dimension gives a lone KV head the aligned stride that Hopper needs.
    """
    return cache.view(-1).view(-1, page_size, *cache.shape[1:]).chunk(2, dim=-1)
