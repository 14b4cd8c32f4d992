"""`renoise`, one position at a time."""

from collections.abc import Iterator
from statistics import fmean

from vllm_dllm.reference.baselines import ReferencePolicy
from vllm_dllm.reference.block import Block


class Renoise(ReferencePolicy):
    def decode(self, block: Block) -> Iterator[None]:
        options, tops = self.options, list[dict[int, int]]()
        for left in range(options.max_denoising_steps, 0, -1):
            cooling = (options.t_max - options.t_min) * left / options.max_denoising_steps
            block.guesser.policy_temperature = options.t_min + cooling
            guesses = block.forward(block.answer)
            top = {i: guess.top for i, guess in guesses.items()}
            earlier = tops[max(0, len(tops) - options.stability_threshold) :]
            steady = sum(top.items() <= each.items() for each in earlier)
            tops.append(top)
            sure = fmean(guess.entropy for guess in guesses.values()) < options.confidence_threshold
            ends = left == 1 or (sure and steady == options.stability_threshold)

            spent = 0.0
            for i in sorted(guesses, key=lambda i: (guesses[i].entropy, i)):
                block.fill(i, top[i] if ends else guesses[i].candidate)
                if spent > options.entropy_bound and not ends:
                    block.remask(i)
                spent += guesses[i].entropy
            block.pending = set() if ends else block.filled
            yield
            if not (block.masked or block.pending):
                return
