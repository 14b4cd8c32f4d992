"""`fixed` and `threshold`. A policy's `decode` yields after each forward pass."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from vllm_dllm.reference.block import Block, Guesses


def by_confidence(positions: set[int], guesses: Guesses) -> list[int]:
    return sorted(positions, key=lambda i: (-guesses[i].confidence, i))


class ReferencePolicy:
    """One instance serves one request, so it holds what outlives a block."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = SimpleNamespace(**options)

    def decode(self, block: Block) -> Iterator[None]:
        raise NotImplementedError

    def parallel_set(self, positions: set[int], guesses: Guesses) -> list[int]:
        ranked = by_confidence(positions, guesses)
        if self.options.unmask_rule == "threshold":
            return [i for i in ranked if guesses[i].confidence > self.options.threshold]
        fitting = [
            k
            for k, i in enumerate(ranked, start=1)
            if (k + 1) * (1 - guesses[i].confidence) < self.options.factor
        ]
        return ranked[: max(fitting, default=0)]

    def pick(self, positions: set[int], guesses: Guesses, count: int) -> list[int]:
        chosen = self.parallel_set(positions, guesses)
        return chosen if len(chosen) >= count else by_confidence(positions, guesses)[:count]


class Fixed(ReferencePolicy):
    def decode(self, block: Block) -> Iterator[None]:
        while block.masked:
            guesses = block.forward(block.masked)
            ranked = sorted((self._rank(i, guesses), i) for i in block.masked)
            block.commit([i for _, i in ranked[: self.options.tokens_per_step]], guesses)
            yield

    def _rank(self, i: int, guesses: Guesses) -> float:
        return {
            "confidence": -guesses[i].confidence,
            "entropy": guesses[i].entropy,
            "margin": -guesses[i].margin,
            "left_to_right": i,
        }[self.options.order]


class Threshold(ReferencePolicy):
    def decode(self, block: Block) -> Iterator[None]:
        options, maskless_steps = self.options, 0
        while block.masked or block.pending:
            began_with_masks = bool(block.masked)
            guesses = block.forward(block.masked | block.pending)
            edits = [
                i
                for i in block.pending
                if guesses[i].candidate != block.tokens[i]
                and guesses[i].confidence > options.edit_threshold
            ]
            block.commit(edits, guesses)
            if began_with_masks:
                yield from self.unmask(block, guesses)
            else:
                maskless_steps += 1
            settled = not began_with_masks and not edits
            ended = not block.masked and (settled or maskless_steps >= options.edit_steps)
            block.pending = block.filled if options.edit_threshold < 1 and not ended else set()
            yield

    def unmask(self, block: Block, guesses: Guesses) -> Iterator[None]:
        """Commit from a pass's guesses. Yields before each further pass that this takes."""
        block.commit(self.pick(block.masked, guesses, self.options.tokens_per_step), guesses)
        yield from ()
