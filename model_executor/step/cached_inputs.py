"""The inputs that made a bidirectional request's cache, to make it again after preemption.

Usually those are final tokens and masks, which the history has. A refresh also saw a block that was
partly filled, and a policy may have altered its embeddings. So that block's inputs are kept.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.records import Records
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.tables import (
    Request,
    RequestTables,
)
from vllm_dllm.model_executor.step.windows import (
    Windows,
)
from vllm_dllm.scheduler.geometry import Kind


class CachedInputs:
    def __init__(self, slots: Slots, tables: RequestTables, inputs: Tensor) -> None:
        self._tables, self._inputs = tables, inputs
        self._kept = slots.array(2, dtype=object)  # a position, and the inputs from there on

    def exchange(self, step: Step, alters_embeddings: Sequence[bool]) -> None:
        """Call it between the embeddings and the backbone, which may overwrite its inputs."""
        for window in step.records[_writing_caches(step.records, self._tables.requests)]:
            slot, first, (position, kept) = window.slot, window.first_row, (0, None)
            if window.kind == Kind.WRITE:
                position, kept = self._kept[slot]
                if kept is not None:
                    self._inputs[first + position :][: len(kept)].copy_(kept, non_blocking=True)
                continue
            if not window.fresh or alters_embeddings[window.policy]:
                position = window.sub_start
                rows = self._inputs[first + position : first + window.sub_end]
                kept = torch.empty_like(rows, device="cpu", pin_memory=rows.is_cuda)
                kept.copy_(rows, non_blocking=True)
            self._kept[slot, 0], self._kept[slot, 1] = position, kept


@compiled
def _writing_caches(windows: Windows, requests: Records[Request]) -> np.ndarray:
    """[windows]: whether it runs a whole canvas, whose keys later steps will use."""
    writing = np.zeros(len(windows), np.bool_)
    for index, window in enumerate(windows):
        writing[index] = requests[window.slot].keeps_prefix and not window.stale
    return writing
