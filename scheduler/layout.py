"""What never changes in a request: its blocks, its canvas and its cache. Integers only."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    prompt_length: int
    max_tokens: int
    context: int  # no block goes past this
    block: int
    sub_block: int
    shifts_tokens: bool = False  # this field and the next four copy the model's `Pattern`
    shifts_masks: bool = False
    blocks_follow_prompt: bool = False
    causal_blocks: bool = False
    noisy_blocks: bool = False
    cache: str | None = None  # the option `cache`. None on a block-causal model
    refresh_below: float = 0.0  # the option of that name
    canvas: int = 0  # how far a bidirectional model's masks reach from the open block's start
    suffix_length: int = 0  # of the text that follows the answer on the canvas
    fixed_length: int = 0  # how many of the answer's tokens `blanks` gives
    fixed_opening: int = 0  # how many of those come before the first blank
    verifies: bool = False  # this field and the next two copy the policy's `Passes`
    causal_cache: bool = False
    causal_draft: bool = False
    shadows: bool = False  # its policy may ask for shadow rows
    shadows_together: bool = False
    left_to_right: bool = False  # every token comes from the model's causal mode
    drafting_masks: int = 0  # and these draft the next ones

    @property
    def bidirectional(self) -> bool:
        return self.cache is not None

    @property
    def opens_blocks(self) -> bool:
        """As in `Pattern`."""
        return self.shifts_tokens and not (self.bidirectional or self.noisy_blocks)

    @property
    def keeps_prefix(self) -> bool:
        """A bidirectional model reuses the keys before its block."""
        return self.cache in ("prefix", "dual")

    @property
    def keeps_canvas(self) -> bool:
        """A bidirectional model also reuses the keys after its block."""
        return self.cache == "dual"

    @property
    def refreshes(self) -> bool:
        """Any step may be discarded, and run again on the whole canvas."""
        return self.keeps_prefix and self.refresh_below > 0

    @property
    def first_open(self) -> int:
        """The first position that the model writes."""
        return self.prompt_length + self.fixed_opening

    @property
    def answer_end(self) -> int:
        return self.prompt_length + self.max_tokens

    @property
    def origin(self) -> int:
        """Blocks are counted from here."""
        return self.prompt_length if self.blocks_follow_prompt else 0

    @property
    def store_stride(self) -> int:
        """A stored row sees to the end of its own block of this size."""
        return 1 if self.causal_cache else self.block

    @property
    def end(self) -> int:
        """The end of the last block."""
        return min(self.answer_end + (self.origin - self.answer_end) % self.block, self.context)

    @property
    def decoded_end(self) -> int:
        """What lies past this stays masked."""
        return self.end if self.noisy_blocks else self.answer_end

    @property
    def is_off_grid(self) -> bool:
        """Whether its blocks may be out of line with the pages, so that a page ends inside a block.

        A page that is full of the answer's tokens may then not hold their final keys yet, so the
        prefix cache must neither take nor give the answer's pages.
        """
        return self.blocks_follow_prompt and self.block > 1
