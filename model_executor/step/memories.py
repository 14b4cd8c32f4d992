"""The hidden states of a request's last step, for a policy that compares two steps.

A hidden state takes far less memory than its logits, and the head can compute those again. The
states share one pool, and only a request that needs rows of it takes any.
"""

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.planes import (
    BLOCK,
    LINK,
)
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.windows import (
    Windows,
    length,
)
from vllm_dllm.scheduler.geometry import NONE

_SPARE = 0  # the pool's row for writes that nobody reads. In `_rows` it means none


class Memories:
    def __init__(self, inputs: Tensor, slots: Slots, width: int) -> None:
        """`inputs` is the backbone's input buffer. The hidden states take its shape and dtype."""
        self._slots, self._width, self._pass_rows = slots, width, len(inputs)
        self.states = torch.zeros_like(inputs)
        """The pass's hidden states, and then the pool."""
        self.hidden = self.states
        self._free: list[int] = []
        self._rows = np.full((slots.capacity + 1, width), _SPARE)  # each column's row of the pool
        self._was_read = slots.array(width, dtype=np.bool_)
        self._needed = slots.array(dtype=np.int64)
        self._waiting: dict[int, str] = {}  # by slot, the requests that have no rows yet
        self._saved: dict[str, Tensor] = {}  # of preempted requests, on the CPU

    def open_pool(self, long_blocks: bool) -> None:
        """Allocate the pool, before any capture. With `long_blocks`, a block for every slot would
        be too large, so it has only as many rows as a pass and requests may have to wait."""
        if len(self.states) > self._pass_rows:
            return
        size = self._slots.capacity * self._width
        size = min(size, max(self._pass_rows, self._width)) if long_blocks else size
        self.states = self.states.new_empty(self._pass_rows + 1 + size, self.states.size(1))
        self.states[: self._pass_rows + 1] = 0
        self.hidden = self.states[: self._pass_rows]
        self._free = list(range(size, _SPARE, -1))

    def add(self, req_id: str, slot: int, rows: int | None) -> None:
        """`rows` is how many rows of the pool the request needs, or None if it resumes."""
        if rows is not None:
            self._needed[slot] = rows
        if self._needed[slot]:
            self._waiting[slot] = req_id

    def remove(self, req_id: str, preempted: bool) -> None:
        if not preempted:
            self._saved.pop(req_id, None)
        slot = self._slots.of.get(req_id)
        if slot is None or not self._rows[slot, 0]:
            self._waiting = {own: name for own, name in self._waiting.items() if own != slot}
            return
        rows = self._rows[slot, : self._needed[slot]]
        if preempted:
            self._saved[req_id] = self.states[self._pass_rows + rows].cpu()
        self._free += rows.tolist()
        self._rows[slot] = _SPARE

    def assign_rows(self) -> list[int]:
        """Give out rows in the order of arrival. Returns the slots that must wait for theirs."""
        for slot, req_id in list(self._waiting.items()):
            if (count := int(self._needed[slot])) > len(self._free):
                break
            self._rows[slot, :count] = rows = np.array(self._free[-count:])
            del self._free[-count:], self._waiting[slot]
            if (saved := self._saved.pop(req_id, None)) is not None:
                self.states[self._pass_rows + rows] = saved.to(self.states.device)
        return list(self._waiting)

    def link(self, windows: Windows, planes: np.ndarray) -> None:
        """Fill in the planes `previous_row` and `memory_row`."""
        _link(windows, planes, self._rows, self._was_read, self._pass_rows)

    def keep(self, targets: Tensor, rows: Tensor) -> None:
        """On the device: copy the pass's `rows` to the pool's rows `targets`."""
        states = self.states.index_select(0, rows.flatten())
        self.states.index_copy_(0, self._pass_rows + targets.flatten(), states)

    def take_in(self, windows: Windows, planes: np.ndarray, taken: np.ndarray) -> None:
        """Note which positions the step read, since only those have a state in the pool."""
        _note_reads(windows, planes, taken, self._rows, self._was_read)


@compiled
def _link(
    windows: Windows, planes: np.ndarray, rows: np.ndarray, was_read: np.ndarray, pool: int
) -> None:
    for index, window in enumerate(windows):
        slot = window.slot
        for column in range(length(window) if rows[slot, 0] else 0):
            previous = NONE
            if window.fresh:
                pass
            elif window.depth and planes[BLOCK.reads, index - 1, column]:
                previous = planes[LINK.predicting_row, index - 1, column]
            elif not window.depth and was_read[slot, column]:
                previous = pool + rows[slot, column]
            planes[LINK.previous_row, index, column] = previous
            planes[LINK.memory_row, index, column] = rows[slot, column]


@compiled
def _note_reads(
    windows: Windows, planes: np.ndarray, taken: np.ndarray, rows: np.ndarray, read: np.ndarray
) -> None:
    for index, window in enumerate(windows):
        for column in range(length(window) if taken[index] and rows[window.slot, 0] else 0):
            read[window.slot, column] = planes[BLOCK.reads, index, column]
