"""`asrd`, one position at a time."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from vllm_dllm.kernels.noise import Purpose, gaussian
from vllm_dllm.reference.baselines import ReferencePolicy
from vllm_dllm.reference.block import Block


class ASRD(ReferencePolicy):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.cache: deque[int] = deque(maxlen=self.options.anchors)

    def decode(self, block: Block) -> Iterator[None]:
        options = self.options
        last: dict[int, int] = {}
        entropy: dict[int, float] = {}
        streak: Counter[int] = Counter()
        remasks: Counter[int] = Counter()
        anchors: set[int] = set()
        while block.masked or block.pending:
            masks = set(block.masked)
            shadowed = block.pending if options.verify_from == "mask" else set()
            embeds = self._embeddings(block, entropy)
            guesses = block.forward(block.answer - anchors, embeds, shadowed)
            for i, guess in guesses.items():
                entropy[i] = guess.entropy / math.log(block.model.vocab_size)
                streak[i] = streak[i] + 1 if guess.top == last.get(i) else 1
                last[i] = guess.top

            for i in block.pending:
                if guesses[i].top != block.tokens[i]:
                    block.remask(i)
                    remasks[i], streak[i] = remasks[i] + 1, 0

            for i in self.pick(masks, guesses, options.tokens_per_step):
                block.fill(i, guesses[i].candidate)
                if block.tokens[i] != guesses[i].top or options.streak_from == "commit":
                    last[i], streak[i] = block.tokens[i], 1

            for i in sorted(block.filled - anchors):
                if last[i] == block.tokens[i] and streak[i] >= options.window:
                    anchors.add(i)
                    if block.tokens[i] not in block.model.end_ids:
                        self.cache.append(block.tokens[i])

            block.pending = set()
            if options.verify and (block.masked or options.final_check):
                doubtful = block.filled - anchors
                block.pending = {i for i in doubtful if remasks[i] < options.max_remasks}
            yield

    def _embeddings(self, block: Block, entropy: dict[int, float]) -> dict[int, Tensor]:
        if not self.cache:
            return {}
        centroid = block.passes.embed(list(self.cache)).float().mean(0)
        plain, altered = block.passes.embed(block.tokens, block.start).float(), {}
        for i in block.masked:
            weight = self.options.guidance * entropy.get(i, 0)
            altered[i] = (1 - weight) * plain[i] + weight * centroid
        for i in block.pending if self.options.verify_from == "token" else ():
            altered[i] = plain[i] + self.options.probe * self._probe(block, i, plain[i], centroid)
        return altered

    def _probe(self, block: Block, i: int, e: Tensor, centroid: Tensor) -> Tensor:
        if e @ e < 1e-12:
            return 0 * e
        parallel = (centroid @ e) / (e @ e) * e
        orthogonal = centroid - parallel
        if self.options.probe_direction == "random":
            noise = gaussian(block.guesser.key(block.start + i, Purpose.PROBE), len(e))[0]
            return noise * orthogonal.norm() / noise.norm()
        return parallel if self.options.probe_direction == "parallel" else orthogonal
