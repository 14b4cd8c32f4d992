"""The block that a reference policy works on. Positions count from its start."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from vllm_dllm.reference.guess import Guess, Guesser
from vllm_dllm.reference.passes import BlockCausalPasses, Passes

Guesses = Mapping[int, Guess]


class Block:
    def __init__(
        self,
        passes: Passes,
        guesser: Guesser,
        known: list[int],
        span: range,  # the block, or the sub-block, in the sequence
        attended_end: int,
        canvas: range,
    ) -> None:
        self.passes, self.guesser, self.model = passes, guesser, passes.model
        self.start, self.length, self.canvas = span.start, len(span), canvas
        self._before, self._attended_end = known[: span.start], attended_end
        self.tokens = passes.up_to(known, span.stop)[span.start :]
        self.answer = {
            at - span.start for at in span if at >= len(known) and at not in passes.fixed
        }
        self.masked = set(self.answer)
        self.pending: set[int] = set()
        self.guesses: Guesses = {}  # of the last forward pass
        self.awaits_verification = False
        passes.remember(None)

    @property
    def filled(self) -> set[int]:
        return self.answer - self.masked

    def commit(self, positions: Iterable[int], guesses: Guesses) -> None:
        for i in list(positions):
            self.fill(i, guesses[i].candidate)

    def fill(self, i: int, token: int) -> None:
        self.tokens[i] = token
        self.masked.discard(i)

    def remask(self, i: int) -> None:
        self.tokens[i] = self.model.mask_id
        self.masked.add(i)

    def forward(
        self,
        read: set[int],
        embeds: Mapping[int, Tensor] | None = None,
        shadowed: Iterable[int] = (),
    ) -> Guesses:
        """One forward pass, with `embeds` in place of those positions' own embeddings."""
        tokens = self.passes.up_to(self._before + self.tokens, self._attended_end)
        altered = {self.start + i: embedding for i, embedding in (embeds or {}).items()}
        first_mask = self.start + min(self.masked, default=self.length)
        hidden = self.passes.draft(tokens, altered, first_mask)[self.start - self.passes.start :]
        for i in shadowed:
            hidden[i] = self.passes.shadow(tokens, self.start + i)
        self.passes.remember(hidden)
        order = sorted(read)
        logits = self.passes.network.lm_head(hidden[order])
        self.guesses = {
            i: self.guesser.guess(z, self.start + i, self._said(self.tokens[:i]))
            for i, z in zip(order, logits, strict=True)
        }
        best = max((self.guesses[i].confidence for i in self.masked & read), default=1)
        if self.passes.was_stale and best < self.passes.options["refresh_below"]:
            self.passes.keys = None
            return self.forward(read, embeds, shadowed)
        return self.guesses

    def continuation(self, tokens: list[int]) -> Guess:
        """What follows the block's opening `tokens`, at block size one."""
        assert isinstance(self.passes, BlockCausalPasses)
        logits = self.passes.network.lm_head(self.passes.next_token(self._before + tokens))
        return self.guesser.guess(logits, self.start + len(tokens), self._said(tokens))

    def _said(self, opening: list[int]) -> list[int]:
        answer = (self._before + opening)[len(self.guesser.prompt) :]
        return [token for token in answer if token != self.model.mask_id]

    def commit_frontier(self, frontier: int) -> None:
        """After a step under repair: fill the first open position, and settle what precedes
        the next mask."""
        if frontier in self.masked and not self.awaits_verification:
            self.fill(frontier, self.guesses[frontier].candidate)
        settled = set(range(min(self.masked, default=self.length)))
        self.answer, self.pending = self.answer - settled, self.pending - settled
