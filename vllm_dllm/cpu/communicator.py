"""What data-parallel ranks of an MoE exchange, which vLLM's CPU communicator lacks."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class UnevenCpuCommunicator(CpuCommunicator):
    """Each rank brings its own number of rows, and `sizes` has them all."""

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        assert dim == 0 and sizes is not None
        if isinstance(input_, list):
            return [self._gather_rows(tensor, sizes) for tensor in input_]
        return self._gather_rows(input_, sizes)

    def _gather_rows(self, rows: Tensor, sizes: list[int]) -> Tensor:
        padded = rows.new_zeros(max(sizes), *rows.shape[1:])  # Gloo gathers only equal shapes
        padded[: len(rows)] = rows
        by_rank = self.all_gather(padded, dim=0).chunk(self.world_size)
        return torch.cat([part[:size] for part, size in zip(by_rank, sizes, strict=True)])

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        assert dim == 0 and sizes is not None
        return self.all_reduce(input_.clone()).split(sizes)[self.rank_in_group]
