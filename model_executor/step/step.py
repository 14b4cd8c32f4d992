"""One pass of a batch, as the CPU sees it: its plan, and then its outcome."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.step.planes import BLOCK_PLANES, Blocks
from vllm_dllm.model_executor.step.rows import PassRows, Rows
from vllm_dllm.model_executor.step.windows import Windows, by_column
from vllm_dllm.scheduler.geometry import Kind

# Entries of `Head.predictions`: all zeros, for a position that is not read; the one that padding
# writes; a prediction that leaves no doubt; and the first of the pass's reads.
UNREAD, PADDING, CERTAIN, FIRST_READ = range(4)
# What became of a window's step. It was taken; the window was a wrong guess; or it read stale keys
# and was too unsure, so that a pass over the whole canvas must take its place.
TAKEN, MISSED, UNSURE = range(3)


class Remarks(NamedTuple):
    """What a policy's step reads back beside its blocks. Every field is [windows, width], and the
    last four come only while tracing."""

    candidate: np.ndarray
    phase: np.ndarray
    verdict: np.ndarray  # TAKEN, MISSED or UNSURE
    marks: np.ndarray | None = None  # one bit for each of the policy's marks
    confidence: np.ndarray | None = None  # the bits of a float32
    top: np.ndarray | None = None
    token_probability: np.ndarray | None = None  # also as bits


class Reads(NamedTuple):
    """The positions that need logits. Every field is [positions]."""

    window: np.ndarray  # its index in the pass
    column: np.ndarray  # past the block's length if the window only peeks at it
    row: np.ndarray  # of the hidden states


class Emitted(NamedTuple):
    """The tokens that a pass made final, request after request. Every field is [tokens]."""

    window: np.ndarray  # its index in the pass
    position: np.ndarray  # fixed text can lie outside that window's block
    token: np.ndarray
    is_fixed: np.ndarray


class Group(NamedTuple):
    """Windows whose policy runs as one program."""

    policy: int  # its index in `Denoiser.runners`
    members: np.ndarray  # the windows' indices in the pass
    width: int
    chained: bool  # their requests have guesses


@dataclass
class Outcome:
    """What a pass did, once it has been read back."""

    blocks: Blocks[np.ndarray]
    remarks: Remarks
    taken: np.ndarray  # [windows]: its step counts. False for a wrong guess, a WRITE or DRAFTING
    written: np.ndarray  # [windows, width]: committed, or edited
    emitted: Emitted
    billed_rows: np.ndarray  # [windows]: those that its request asked for, or that gave it a step

    @property
    def unsure(self) -> np.ndarray:
        """[windows]"""
        return self.remarks.verdict[:, 0] == UNSURE


@dataclass
class Step:
    """The plan of one pass, in which each window takes a step. A request's windows stand together,
    with the real one first."""

    records: Windows  # `windows` is the same by column
    rows: Rows
    input_ids: np.ndarray  # [rows]
    planes: np.ndarray  # [planes, windows, width]
    reads: Reads
    groups: list[Group]
    bitmasks: dict[int, np.ndarray]
    """For each window under repair: the tokens allowed at its first open position."""

    def __post_init__(self) -> None:
        self.windows, self.blocks = by_column(self.records), Blocks(*self.planes[:BLOCK_PLANES])
        self.slots = self.windows.slot

    @property
    def pass_rows(self) -> PassRows:
        return PassRows.of(self.records, self.rows, self.input_ids)

    @property
    def drafting_rows(self) -> np.ndarray:
        """[rows]: whether it only drafts."""
        return (self.windows.kind == Kind.DRAFTING).repeat(self.windows.rows)
