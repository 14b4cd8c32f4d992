"""LoRA's products, one adapter at a time. vLLM's CPU version copies an adapter for every row."""

from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class CpuPunicaWrapper(PunicaWrapperCPU):
    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        indices = self.token_lora_indices  # -1 for a row with no adapter
        used = indices[indices >= 0].unique().tolist()
        self._rows_by_adapter = {index: (indices == index).nonzero()[:, 0] for index in used}

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **kwargs: Any,
    ) -> None:
        """A fused layer has one pair of factors for each slice of its output `y`."""
        parts = y[:, : sum(output_slices)].split(list(output_slices), dim=1)
        for index, rows in self._rows_by_adapter.items():
            inputs = x[rows].to(lora_a_stacked[0].dtype)
            for part, a, b in zip(parts, lora_a_stacked, lora_b_stacked, strict=True):
                update = inputs @ a[index, 0].T @ b[index, 0].T
                part.index_add_(0, rows, update.to(y.dtype), alpha=scale)
