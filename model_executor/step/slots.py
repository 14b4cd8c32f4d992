"""Per-request state, indexed by a slot that a request holds until it finishes."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.policies.base import Field


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def grown(array: np.ndarray, capacity: int) -> np.ndarray:
    added = np.zeros((capacity - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate([array, added])


class StateTable:
    """One [slots, columns] device tensor for each field."""

    def __init__(
        self, fields: Mapping[str, Field], capacity: int, width: int, device: torch.device
    ) -> None:
        self.fields = fields
        self.tensors = {
            name: torch.zeros(capacity, field.size or width, dtype=field.dtype, device=device)
            for name, field in fields.items()
        }

    def grow(self, capacity: int) -> None:
        for name, old in self.tensors.items():
            self.tensors[name] = torch.cat([old, old.new_zeros(capacity - len(old), old.size(1))])

    def clear(self, slot: int) -> None:
        """Other fields are reset with each block, the first included."""
        for name, field in self.fields.items():
            if field.outlives_block:
                self.tensors[name][slot] = field.initial

    def read(
        self, slots: Tensor, width: int, fresh: Tensor | None, stale: Tensor | None
    ) -> dict[str, Tensor]:
        """`fresh` is [requests, 1], true where a block begins. `stale` is [requests, width],
        true there too and past a block's end. Each is None if it would be all false."""
        state = {}
        for name, field in self.fields.items():
            state[name] = self.tensors[name][:, : field.size or width].index_select(0, slots)
            reset = fresh if field.size else stale
            if reset is not None and not field.outlives_block:
                state[name].masked_fill_(reset, field.initial)
        return state

    def write(self, slots: Tensor, state: Mapping[str, Tensor]) -> None:
        for name, stored in self.tensors.items():
            stored[:, : state[name].size(1)].index_copy_(0, slots, state[name].to(stored.dtype))
