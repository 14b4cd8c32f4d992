"""`s2d2`. Each draft gets a causal pass of its own here, where the engine needs one in all."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from vllm_dllm.kernels.noise import Purpose, uniform
from vllm_dllm.reference.baselines import Threshold
from vllm_dllm.reference.block import Block, Guesses

Context = tuple[int, ...]


class Texts(NamedTuple):
    """While an answer repeats one of these, each step draws one token from left to right.
    The engine takes many such steps in a pass, with the text as their drafts."""

    prediction: Sequence[int]
    prompt: Sequence[int]

    def are_repeated_by(self, answer: list[int]) -> bool:
        if len(answer) < len(self.prediction) and answer == list(self.prediction[: len(answer)]):
            return True
        return _goes_on(self.prediction, answer, 2) or _goes_on(self.prompt, answer, 4)


def _goes_on(text: Sequence[int], answer: list[int], count: int) -> bool:
    """Whether the answer's last `count` tokens stand in `text`, with another after them."""
    runs = (list(text[end - count : end]) for end in range(count, len(text)))
    return answer[-count:] in runs


class S2D2(Threshold):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.switch = False
        self.rewards: dict[tuple[Context, bool], list[float]] = defaultdict(list)

    def unmask(self, block: Block, guesses: Guesses) -> Iterator[None]:
        masks, fewest = set(block.masked), self.options.tokens_per_step
        span = list(takewhile(masks.__contains__, range(min(masks), block.length)))
        entropy = [guesses[i].entropy / math.log(block.model.vocab_size) for i in span]
        context = self._context(block, entropy)
        verify = self._route(span, context, self._score(span, entropy, masks, guesses))
        if verify:
            block.awaits_verification = True
            yield
            block.awaits_verification = False
            self._verify(block, span, guesses)
        if (owed := fewest - len(masks - block.masked)) > 0:
            block.commit(self.pick(block.masked, guesses, owed), guesses)
        self.rewards[context, verify].append(len(masks - block.masked) / (1 + verify))

    def _verify(self, block: Block, span: list[int], drafts: Guesses) -> None:
        options, guesser = self.options, block.guesser
        for i in span:
            draft, verdict = drafts[i].candidate, block.continuation(block.tokens[:i])
            p, q, position = drafts[i].p, verdict.p, block.start + i
            if guesser.sampling.temperature == 0 and options.greedy_accept == "match":
                accepted, replacement = draft == verdict.top, verdict.top
            else:
                ratio = float(q[draft] / p[draft].clamp(min=1e-12))
                u = float(uniform(guesser.key(position, Purpose.ACCEPT)))
                accepted = u < min(1.0, ratio) ** options.tempering
                excess = (q - p).clamp(min=0)
                replacement = guesser.draw(
                    excess if excess.any() else q, position, Purpose.RESIDUAL
                )
            block.fill(i, draft if accepted else replacement)
            if not accepted:
                return

    def _score(
        self, span: list[int], entropy: list[float], masks: set[int], guesses: Guesses
    ) -> float:
        options, theta = self.options, self.options.estimator_param
        expected, survival = 0.0, 1.0
        for i, h in zip(span, entropy, strict=True):
            by_entropy = options.estimator == "entropy"
            survival *= math.exp(-theta * h) if by_entropy else guesses[i].margin > theta
            expected += survival
        confident = sum(guesses[i].confidence > options.threshold for i in masks)
        return expected - options.cost * (confident if options.score == "dynamic" else 1)

    def _context(self, block: Block, entropy: list[float]) -> Context:
        n = self.options.bandit_bins
        shares = (
            (len(entropy) - 1, max(1, block.length - 1)),
            (block.length - len(block.masked), block.length),
            (sum(entropy), len(entropy)),
        )
        return tuple(min(n - 1, int(n * part // whole)) for part, whole in shares)

    def _route(self, span: list[int], context: Context, score: float) -> bool:
        options = self.options
        self.switch = score >= options.score_off if self.switch else score > options.score_on
        return {
            "always": True,
            "min_span": len(span) >= options.min_span,
            "score": score >= options.score_threshold,
            "hysteresis": self.switch,
            "bandit": self._bound(context, True) >= self._bound(context, False),
        }[options.router]

    def _bound(self, context: Context, verify: bool) -> float:
        decisions = 1 + sum(map(len, self.rewards.values()))
        if not (rewards := self.rewards[context, verify]):
            return math.inf
        bonus = self.options.bandit_explore * math.sqrt(math.log(decisions) / len(rewards))
        return sum(rewards) / len(rewards) + bonus


def gives_causal_output(options: Mapping[str, Any]) -> bool:
    """Whether every token is verified exactly, against causal keys."""
    if options["decoding"] != "s2d2" or options["edit_threshold"] < 1:
        return False
    verifies_all = options["router"] == "always" and options["tokens_per_step"] == 1
    exactly = options["tempering"] == 1 and options["greedy_accept"] == "match"
    return verifies_all and exactly and options["causal_cache"]
