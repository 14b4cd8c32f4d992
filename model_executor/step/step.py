"""One pass of a batch, as the CPU sees it: its plan, and then its outcome."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.step.rows import PassRows, Rows
from vllm_dllm.model_executor.step.windows import by_column


class Blocks(NamedTuple):
    """The open blocks. Every field is [windows, width], and all but `tokens` are 0 or 1."""

    tokens: np.ndarray
    masked: np.ndarray
    pending: np.ndarray
    answer: np.ndarray
    span: np.ndarray
    shadowed: np.ndarray
    reads: np.ndarray  # the step needs this position's logits


# A pass's blocks are one array of [planes, windows, width], which starts with those fields.
PLANES = len(Blocks._fields)
TOKENS, MASKED, PENDING, ANSWER, SPAN, SHADOWED, READS = range(PLANES)
# Then come each position's prediction, the row that predicts it, and the row that holds it.
PLACE, PREDICTING_ROW, INPUT_ROW = range(PLANES, PLANES + 3)
# For a policy that compares steps: the hidden state of its last one, and where this one's goes.
PREVIOUS_ROW, MEMORY_ROW = range(PLANES + 3, PLANES + 5)
ASSUMED = PLANES + 5  # from here, in a pass with guesses: the outcome that the next window assumes
UNREAD, PADDING, CERTAIN, FIRST_READ = range(4)  # places in the head's table of predictions


class Remarks(NamedTuple):
    """What a policy's step reads back beside its blocks. The last four come only in a trace."""

    candidate: np.ndarray
    phase: np.ndarray
    missed: np.ndarray  # the window was a guess, and a wrong one
    marks: np.ndarray | None = None  # one bit for each of the policy's marks
    confidence: np.ndarray | None = None  # the bits of a float32
    top: np.ndarray | None = None
    token_probability: np.ndarray | None = None  # also as bits


class Reads(NamedTuple):
    """The positions that need logits. Every field is [positions]."""

    window: np.ndarray
    column: np.ndarray  # past the block's length if the window only peeks at it
    row: np.ndarray  # of the hidden states


class Group(NamedTuple):
    """Windows whose policy runs as one program."""

    policy: int
    members: np.ndarray  # their places in the pass
    width: int
    chained: bool  # their requests look ahead


@dataclass
class Outcome:
    blocks: Blocks
    remarks: Remarks
    taken: np.ndarray  # [windows]: the request took this step. The others count for nothing
    written: np.ndarray  # [windows, width]: committed, or edited
    emitted: np.ndarray  # [windows, width]: newly final
    tokens: np.ndarray  # the emitted tokens, request after request


@dataclass
class Step:
    """A request's windows stand together, with the real one first."""

    records: np.ndarray  # of the windows. Every array below has an entry for each, or for each row
    rows: Rows
    input_ids: np.ndarray
    planes: np.ndarray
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
    def real_rows(self) -> np.ndarray:
        """Those of each window that the pass would have without lookahead."""
        windows = self.windows
        peeking = np.maximum(windows.peek_end - windows.end, 0)
        return (windows.rows - peeking) * (windows.depth == 0)
