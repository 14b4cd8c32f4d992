"""One denoising step of a batch, as the CPU sees it: its plan, and then its outcome."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.step.rows import PassRows, Rows
from vllm_dllm.model_executor.step.windows import Windows


class Blocks(NamedTuple):
    """The open blocks. Every field is [requests, width], and all but `tokens` are 0 or 1."""

    tokens: np.ndarray
    masked: np.ndarray
    pending: np.ndarray
    answer: np.ndarray
    span: np.ndarray
    reads: np.ndarray  # the step needs this position's logits


class Remarks(NamedTuple):
    """What a policy's step reads back beside its blocks. The last two come only in a trace."""

    candidate: np.ndarray
    phase: np.ndarray
    marks: np.ndarray | None = None  # one bit for each of the policy's marks
    confidence: np.ndarray | None = None  # the bits of a float32


class Reads(NamedTuple):
    """The positions that need logits. Every field is [positions]."""

    request: np.ndarray
    column: np.ndarray
    row: np.ndarray  # of the hidden states


class Group(NamedTuple):
    """Requests whose policy runs as one program."""

    policy: int
    members: np.ndarray  # their places in the batch
    width: int


@dataclass
class Outcome:
    blocks: Blocks
    remarks: Remarks
    written: np.ndarray  # [requests, width]: committed, or edited
    emitted: np.ndarray  # [requests, width]: newly final
    tokens: np.ndarray  # the emitted tokens, request after request


@dataclass
class Step:
    granted: np.ndarray  # the slots that the scheduler offered a pass
    running: np.ndarray  # which of those run. Every array below is for them
    slots: np.ndarray
    windows: Windows
    rows: Rows
    input_ids: np.ndarray
    blocks: Blocks
    reads: Reads
    groups: list[Group]
    steps_taken: np.ndarray
    bitmasks: dict[int, np.ndarray] = field(default_factory=dict)
    """By place, for each request under repair: the tokens allowed at its first open position."""

    @property
    def pass_rows(self) -> PassRows:
        by_request = self.running, self.slots, self.windows.start, self.windows.rows
        return PassRows(*by_request, self.input_ids, self.rows.position, self.rows.visible_end)
