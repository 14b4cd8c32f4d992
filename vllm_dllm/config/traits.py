"""What decoding needs to know about a model."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Pattern:
    """How a family was trained to attend and to predict. The engine goes by nothing else."""

    context: Literal["causal", "block", "everything"]
    """What a token of the prompt or of a finished block sees: the tokens before it, its own block
    too, or everything. Only in the last case do masks lie past the open block."""
    blocks_follow_prompt: bool = False
    """Blocks are counted from the prompt's end. Otherwise they are counted from position 0."""
    causal_blocks: bool = False
    """A position of the open block sees only those before it."""
    shifts_tokens: bool = False
    """The row of a final token predicts the next position."""
    shifts_masks: bool = False
    """In the open block, row `i - 1` predicts position `i`. Otherwise row `i` does."""
    noisy_blocks: bool = False
    """An open position holds a new random token in each step, where other families have a mask. So
    a block is decoded whole, even past the answer's end, and no earlier row opens it."""
    self_conditions: bool = False
    """The rows of the open block also take in what the last step predicted for them."""

    @classmethod
    def of(cls, bidirectional: bool, shifted: bool) -> "Pattern":
        """The pattern of one of the four common kinds of model."""
        context: Literal["block", "everything"] = "everything" if bidirectional else "block"
        return cls(context, bidirectional, shifts_tokens=shifted, shifts_masks=shifted)

    @property
    def bidirectional(self) -> bool:
        return self.context == "everything"

    @property
    def is_causal_model(self) -> bool:
        """With no masks in its input, it is an ordinary autoregressive model."""
        return self.context == "causal"

    @property
    def opens_blocks(self) -> bool:
        """A block's first token comes from the block before, in a step of its own."""
        return self.shifts_tokens and not (self.bidirectional or self.noisy_blocks)

    @property
    def shares_prefixes(self) -> bool:
        """A prefix's keys depend neither on what follows it nor on where the prompt ends."""
        return self.is_causal_model or not (self.bidirectional or self.blocks_follow_prompt)


BLOCK_CAUSAL = Pattern("block")
NO_MASK = -1


@dataclass(frozen=True)
class ModelTraits:
    pattern: Pattern
    mask_id: int
    """NO_MASK on a model with noisy blocks."""
    end_ids: tuple[int, ...]
    vocab_size: int
    """Rows of the output head."""
    tokenizer_size: int
    """Ids from here up have no token, and are never drawn."""
    start_id: int | None = None
    """What stands for an empty prompt: the token that starts a text, or else one that ends it."""
    closing_ids: tuple[int, ...] = ()
    """What ended every text that it was trained on, and so follows the canvas."""
    end_texts: tuple[str, ...] = ()
    """What ends an answer, where that is not one token."""

    @property
    def bidirectional(self) -> bool:
        """Every position sees the whole canvas. Otherwise finished blocks are cached exactly."""
        return self.pattern.bidirectional

    @property
    def mask_column(self) -> slice:
        """Of the logits. It is empty if there is no mask."""
        return slice(self.mask_id, self.mask_id + 1)

    def give_an_end(self, tokenizer: Any) -> None:
        """A grammar ends with its tokenizer's end token, and an encoder's tokenizer names none."""
        if tokenizer.eos_token_id is None and self.end_ids:
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(self.end_ids[0])

    def left_open(self, prompt: list[int]) -> list[int]:
        """`prompt`, less the closing tokens that a tokenizer has put after it."""
        length = len(prompt) - len(self.closing_ids)
        return prompt[:length] if length > 0 and (*prompt[length:],) == self.closing_ids else prompt

    @property
    def shifted(self) -> bool:
        """In the open block, row `i - 1` predicts position `i`. Otherwise row `i` does."""
        return self.pattern.shifts_masks
