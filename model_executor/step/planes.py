"""A pass's blocks are one array of [planes, windows, width]. This names the planes."""

from typing import Generic, NamedTuple, TypeVar

from vllm_dllm.model_executor.compiled import compiled

P = TypeVar("P")  # a plane, its number in the array, or one position's value in it


class Blocks(NamedTuple, Generic[P]):
    """The open blocks, as in the policies' `Block`. All but `tokens` hold 0 or 1."""

    tokens: P
    masked: P
    pending: P
    answer: P
    span: P
    shadowed: P
    reads: P  # the step needs this position's logits


class Links(NamedTuple, Generic[P]):
    """Where the device has what belongs to each position."""

    entry: P  # of `Head.predictions`
    predicting_row: P  # the pass's row whose output predicts it
    input_row: P  # the pass's row that has its token as input
    previous_row: P  # of `Memories.states`: its hidden state from the last step
    memory_row: P  # of the pool there, which will keep this step's


BLOCK_PLANES = len(Blocks._fields)
USUAL_PLANES = BLOCK_PLANES + len(Links._fields)
BLOCK = Blocks(*range(BLOCK_PLANES))
LINK = Links(*range(BLOCK_PLANES, USUAL_PLANES))
# Only in a pass with guesses: the outcome that the next window assumes.
ASSUMED = Blocks(*range(USUAL_PLANES, USUAL_PLANES + BLOCK_PLANES))


@compiled
def open_position(mask_id: int) -> Blocks[int]:
    """What a new block holds past the known tokens, which have no flag."""
    return Blocks(tokens=mask_id, masked=1, pending=0, answer=1, span=0, shadowed=0, reads=1)
