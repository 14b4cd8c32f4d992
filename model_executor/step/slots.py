"""Per-request state, in tables of a fixed size. A graph may hold their addresses."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.scheduler.limits import AHEAD

MAX_LANES = 512

UsedBy = Callable[[int], Any]


def _every_request(slot: int) -> bool:
    return True


class Slots:
    """A running request has a *slot*, which is its row in every table. A preempted request's rows
    are copied to the CPU, from the tables whose `used_by` is true of its slot.

    Some tables go on after the spare row, with a row for each *lane*. A lane holds the state of one
    guess.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.spare = capacity
        """The row that padding reads and writes."""
        self.lanes = self.spare_lane = min(MAX_LANES, capacity * (AHEAD + 1))
        self.first_lane_row = self.spare + 1
        self.of: dict[str, int] = {}  # the slot of each running request
        self._free = list(reversed(range(capacity)))
        self._tables: list[tuple[Any, UsedBy]] = []
        self._suspended: dict[str, list[tuple[Any, Any]]] = {}

    def array(
        self, *shape: int, dtype: Any, used_by: UsedBy = _every_request, lanes: bool = False
    ) -> np.ndarray:
        array = np.zeros((self.capacity + 1 + lanes * self.lanes, *shape), dtype)
        self._tables.append((array, used_by))
        return array

    def records(self, dtype: np.dtype) -> Any:
        """Returns `Records` of that type."""
        return self.array(dtype=dtype)

    def tensor(
        self,
        *shape: int,
        dtype: torch.dtype,
        used_by: UsedBy = _every_request,
        device: str | None = None,
        lanes: bool = False,
    ) -> Tensor:
        """Only the spare row is initialised, so on a CPU the unused rows take no memory."""
        rows = self.capacity + 1 + lanes * self.lanes
        tensor = torch.empty(rows, *shape, dtype=dtype, device=device or self.device)
        tensor[self.spare] = 0
        self._tables.append((tensor, used_by))
        return tensor

    def take(self, req_id: str) -> tuple[int, bool]:
        """Returns the slot, and whether it now holds the state of a preempted request."""
        slot = self.of[req_id] = self._free.pop()
        saved = self._suspended.pop(req_id, None)
        for table, row in saved or ():
            table[slot] = row
        return slot, saved is not None

    def suspend(self, req_id: str) -> None:
        if (slot := self.of.get(req_id)) is None:
            return
        saved = [(table, _copy(table[slot])) for table, used_by in self._tables if used_by(slot)]
        self.release(req_id)
        self._suspended[req_id] = saved

    def release(self, req_id: str) -> None:
        self._suspended.pop(req_id, None)
        if req_id in self.of:
            self._free.append(self.of.pop(req_id))

    @property
    def held(self) -> int:
        """Requests that have state here, running or preempted."""
        assert len(self.of) + len(self._free) == self.capacity
        return len(self.of) + len(self._suspended)


def _copy(row: Any) -> Any:
    return row.to("cpu", copy=True) if isinstance(row, Tensor) else row.copy()
