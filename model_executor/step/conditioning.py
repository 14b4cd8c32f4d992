"""Self-conditioning: each row of a canvas is told what the last step predicted there.

That prediction is kept as a *soft embedding*, the mean of all embeddings under its probabilities.
The head makes it while it has the logits. The model mixes it in after a policy's own changes.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.launcher import Launch
from vllm_dllm.model_executor.step.rows import OWN_TOKEN, Rows
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.windows import Windows, length


class Conditioner(NamedTuple):
    """The model's part."""

    soft_embeddings: Callable[[Tensor], Tensor]  # from [rows, vocab] logits
    mix: Callable[[Tensor, Tensor], Tensor]  # the rows' embeddings, and their soft ones


class SelfConditioning:
    def __init__(
        self, model: Conditioner, inputs: Tensor, slots: Slots, buckets: Buckets, width: int
    ) -> None:
        """`inputs` is the backbone's input buffer, with its last row for padding."""
        self._model, self._inputs, self._buckets = model, inputs, buckets
        self.stride = width + 1  # so that even the narrowest spare slot has two cells
        table = slots.tensor(self.stride, inputs.size(1), dtype=inputs.dtype)
        self._cells = table.flatten(0, 1)
        self._zeros = slots.spare * self.stride
        self.spare_cell = self._zeros + 1
        """The one that padding writes."""

    def keep(self, logits: Tensor, cells: Tensor) -> None:
        self._cells.index_copy_(0, cells, self._model.soft_embeddings(logits))

    def plan(self, windows: Windows, rows: Rows) -> list[Launch]:
        plan = _canvas_rows(windows, rows, self.stride, self._zeros)
        if not (count := plan.shape[1]):
            return []
        launch = self.idle_launch(self._buckets.read_rows(count, rare=True))
        launch.plan[:, :count] = plan
        return [launch]

    def idle_launch(self, rows: int) -> Launch:
        idle = np.array([[len(self._inputs) - 1], [self._zeros]])
        return Launch(("conditioning", rows), self._mix, idle.repeat(rows, axis=1))

    def launches_to_capture(self) -> Iterator[Launch]:
        return map(self.idle_launch, self._buckets.rare_reads[::-1])

    def _mix(self, plan: Tensor) -> None:
        rows, cells = plan
        own = self._inputs.index_select(0, rows), self._cells.index_select(0, cells)
        self._inputs.index_copy_(0, rows, self._model.mix(*own))


@compiled
def _canvas_rows(windows: Windows, rows: Rows, stride: int, zeros: int) -> np.ndarray:
    """[2, rows]: each row of a canvas, and the cell of its soft embedding. A block's first step has
    none. Nor has a shadow, which must not learn its position's token."""
    plan, count = np.empty((2, len(rows.position)), np.int64), 0
    for window in windows:
        for row in range(window.first_row, window.first_row + window.rows):
            if rows.on_canvas[row]:
                column = rows.position[row] - window.sub_start
                is_own = rows.holds[row] == OWN_TOKEN and 0 <= column < length(window)
                plan[0, count] = row
                plan[1, count] = window.slot * stride + column
                if window.fresh or not is_own:
                    plan[1, count] = zeros
                count += 1
    return plan[:, :count]
