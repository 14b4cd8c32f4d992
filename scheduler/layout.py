"""The geometry of a request: its blocks, its canvas and its cache. Integers only."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The geometry of one request."""

    prompt_length: int
    max_tokens: int
    context: int  # no block goes past this
    block: int
    sub_block: int
    shifted: bool
    cache: str | None = None  # None on block-causal models
    canvas: int = 0
    suffix_length: int = 0
    verifies: bool = False
    causal_cache: bool = False
    causal_draft: bool = False

    @property
    def bidirectional(self) -> bool:
        return self.cache is not None

    @property
    def keeps_prefix(self) -> bool:
        """A bidirectional model reuses the keys before its block."""
        return self.cache in ("prefix", "dual")

    @property
    def keeps_canvas(self) -> bool:
        """It reuses those after its block too."""
        return self.cache == "dual"

    @property
    def answer_end(self) -> int:
        return self.prompt_length + self.max_tokens

    @property
    def spare_rows(self) -> int:
        """Rows past the block: a position-aligned model verifies each draft with a mask."""
        return self.block if self.verifies and not self.shifted else 0

    def floor(self, position: int, size: int) -> int:
        origin = self.prompt_length if self.bidirectional else 0
        return position - (position - origin) % size

    @property
    def end(self) -> int:
        """The end of the last block."""
        last = self.floor(self.answer_end - 1, self.block)
        return min(last + self.block, self.context)

    @property
    def positions(self) -> int:
        """Positions of KV cache that the request holds at the most."""
        return self.end + self.suffix_length + self.spare_rows

    @property
    def widest_window(self) -> int:
        """Rows that one pass must be able to take."""
        if self.bidirectional:
            return self.positions
        return min(self.end, 2 * self.block) + self.spare_rows

    def reach(self, known: int) -> int:
        """Positions of KV cache that the windows of the block after `known` tokens can touch."""
        span = max(self.canvas, self.block) if self.bidirectional else self.block
        end = min(self.floor(known, self.block) + span, self.end)
        return end + self.suffix_length + self.spare_rows
