"""One pass of a batch, as the CPU sees it: its plan, and then its outcome."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.step.rows import PassRows, Rows
from vllm_dllm.model_executor.step.windows import by_column
from vllm_dllm.scheduler.geometry import Kind


class Blocks(NamedTuple):
    """The open blocks, as in the policies' `Block`. Every field is [windows, width], and all but
    `tokens` are 0 or 1."""

    tokens: np.ndarray
    masked: np.ndarray
    pending: np.ndarray
    answer: np.ndarray
    span: np.ndarray
    shadowed: np.ndarray
    reads: np.ndarray  # the step needs this position's logits


# A pass's blocks are one array of [planes, windows, width]. Its first planes are those fields.
PLANES = len(Blocks._fields)
TOKENS, MASKED, PENDING, ANSWER, SPAN, SHADOWED, READS = range(PLANES)
# Then come a position's place in `Head.predictions`, the pass's row whose output predicts it, and
# the pass's row that has its token as input.
PLACE, PREDICTING_ROW, INPUT_ROW = range(PLANES, PLANES + 3)
# For a policy that compares two steps: where `Memories` has the position's hidden state from the
# last step, and where it will keep this step's.
PREVIOUS_ROW, MEMORY_ROW = range(PLANES + 3, PLANES + 5)
# A pass with guesses has the fields of `Blocks` again: the outcome that the next window assumes.
ASSUMED = PLANES + 5

# Places in `Head.predictions`: all zeros, for a position that is not read; the one that padding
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


class Group(NamedTuple):
    """Windows whose policy runs as one program."""

    policy: int  # its index in `Denoiser.runners`
    members: np.ndarray  # the windows' indices in the pass
    width: int
    chained: bool  # their requests look ahead


@dataclass
class Outcome:
    """What a pass did, once it has been read back."""

    blocks: Blocks
    remarks: Remarks
    taken: np.ndarray  # [windows]: its step counts. False for a wrong guess, a WRITE or a DRAFT
    written: np.ndarray  # [windows, width]: committed, or edited
    emitted: np.ndarray  # [windows, width]: newly final
    tokens: np.ndarray  # the emitted tokens, request after request
    billed_rows: np.ndarray  # [windows]: those that its request asked for, or that gave it a step

    @property
    def unsure(self) -> np.ndarray:
        """[windows]"""
        return self.remarks.verdict[:, 0] == UNSURE


@dataclass
class Step:
    """The plan of one pass. A request's windows stand together: the *real* one, and then those that
    assume a guess or a draft."""

    records: np.ndarray  # [windows] of WINDOW. `windows` is the same by column
    rows: Rows
    input_ids: np.ndarray  # [rows]
    planes: np.ndarray  # [planes, windows, width]
    reads: Reads
    groups: list[Group]
    bitmasks: dict[int, np.ndarray]
    """For each window under repair: the tokens allowed at its first open position."""

    def __post_init__(self) -> None:
        self.windows, self.blocks = by_column(self.records), Blocks(*self.planes[:PLANES])
        self.slots: np.ndarray = self.windows.slot

    @property
    def pass_rows(self) -> PassRows:
        return PassRows.of(self.records, self.rows, self.input_ids)

    @property
    def drafting_rows(self) -> np.ndarray:
        """[rows]: whether it only drafts."""
        return (self.windows.kind == Kind.DRAFT).repeat(self.windows.rows)
