"""Turn pairs of texts into the engine's requests, and their logprobs into log-likelihoods."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from vllm.config import VllmConfig
from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.frontend.scored_requests import COPY_KEY, Copy, check_room, scoring_of
from vllm_dllm.frontend.scoring.masks import draw_masks, mask_count
from vllm_dllm.frontend.scoring.texts import BOUND, Method, Pair

# Enough to fill the engine, and few enough to bound the front end's memory.
BATCH_COPIES, BATCH_TOKENS, PAIR_TOKENS = 1024, 1 << 19, 1 << 21

Weights = dict[int, float]
"""One copy of a text: what the logprob at each position counts for."""


class Reading(NamedTuple):
    """One token of a continuation, in one copy."""

    position: int
    weight: float
    logprob: float
    rank: int
    top_logprob: float  # that of the likeliest token, if `inputs` asked for it


class _Request(NamedTuple):
    """A copy that several pairs can share, such as the one-token choices of a question."""

    tokens: list[int]
    prompt_length: int
    reads: dict[tuple[int, int], list[tuple[int, float]]]  # (position, token): (pair, weight)


class Estimator:
    def __init__(self, config: VllmConfig, defaults: DecodingDefaults, method: Method) -> None:
        self.config, self.defaults, self.method = config, defaults, method
        self.model, self.block = defaults.model, defaults.resolve({})["block_length"]

    def check(self, pairs: Sequence[Pair]) -> None:
        """Refuse them all before any is run."""
        for index, pair in enumerate(pairs):
            if pair.continuation:
                self._check(pair, f"Pair {index}")

    def _check(self, pair: Pair, name: str) -> None:
        copy = self.copy(pair.positions, pair.continuation, pair.tokens[-1], len(pair.prompt))
        scoring = scoring_of(copy, len(pair.tokens), self.config, self.defaults)
        check_room(scoring, self.config, name)
        limits, passes = (
            self.defaults.operator,
            len(scoring.masked_blocks()) if scoring.block else 1,
        )
        if passes > limits["max_steps"]:
            raise ValueError(
                f"{name} takes {passes} steps, and max_steps is {limits['max_steps']}. "
                "Shorten the continuation."
            )
        copies = 1
        if self.method.name == BOUND:
            copies = mask_count(max(1, *map(len, self._spans(pair))), self.method.samples)
        if copies > (most := max(1, PAIR_TOKENS // scoring.length)):
            raise ValueError(
                f"{name} has {scoring.length} tokens, so samples must be at most {most}."
            )
        if (rows := copies * scoring.rows) > limits["max_rows"]:
            advice = "Lower samples, or shorten the text." if copies > 1 else "Shorten the text."
            raise ValueError(
                f"{name} can take {rows} rows, and max_rows is {limits['max_rows']}. {advice}"
            )

    def copy(
        self, positions: Sequence[int], targets: Sequence[int], last_token: int, prompt_length: int
    ) -> Copy:
        masks = self.method.name == BOUND
        return Copy(positions, targets, last_token, masks, self.method.guidance, prompt_length)

    def _spans(self, pair: Pair) -> list[range]:
        """The parts of the continuation that are masked independently: one for each block."""
        if self.model.bidirectional:
            return [pair.positions]
        first, end = pair.positions.start, pair.positions.stop
        start = first if self.model.pattern.blocks_follow_prompt else first - first % self.block
        edges = pairwise(range(start, end + self.block, self.block))
        return [range(max(low + self.model.shifted, first), min(high, end)) for low, high in edges]

    def weights(self, pair: Pair) -> list[Weights]:
        """One for each copy of the pair's text."""
        if not (positions := pair.positions):
            return []
        if self.method.name != BOUND:
            return [dict.fromkeys(positions, 1.0)]
        # Continuations of one prompt and length get the same masks, which steadies a comparison.
        prompt_hash = zlib.crc32(np.array(pair.prompt, "<i4").tobytes())
        rng = np.random.default_rng([self.method.seed, prompt_hash, len(positions)])
        spans = self._spans(pair)
        # The tokens that open a shifted model's blocks are never masked.
        copies = [dict.fromkeys(set(positions).difference(*spans), 1.0)]
        for span in spans:
            masks = draw_masks(span, self.method.samples, rng)
            copies += [{} for _ in range(len(masks) - len(copies))]
            for copy, (mask, weight) in zip(copies, masks.items(), strict=False):
                copy |= dict.fromkeys(mask, weight)
        return copies

    def batches(self, pairs: Sequence[Pair]) -> Iterator["Batch"]:
        batch = Batch(self)
        for pair in pairs:
            if len(batch.requests) >= BATCH_COPIES or batch.tokens >= BATCH_TOKENS:
                yield batch
                batch = Batch(self)
            batch.add(pair, self.weights(pair))
        yield batch


class Batch:
    """Give `inputs` to the engine, and its outputs to `readings`."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._pair_count = estimator, 0
        self.requests: dict[Any, _Request] = {}
        self.tokens = 0  # of all its copies

    def add(self, pair: Pair, copies: Sequence[Mapping[int, float]]) -> None:
        tokens = pair.tokens
        text = np.array(tokens, np.int32)
        for weights in copies:
            # The key leaves out the tokens that no logprob of this copy depends on.
            seen, read = text.copy(), np.array(sorted(weights), np.int32)
            seen[read if self._estimator.model.bidirectional else read[read == len(text) - 1]] = -1
            key = seen.tobytes(), read.tobytes(), len(pair.prompt)
            request = self.requests.setdefault(key, _Request(tokens, len(pair.prompt), {}))
            for position, weight in weights.items():
                readers = request.reads.setdefault((position, tokens[position]), [])
                readers.append((self._pair_count, weight))
        self._pair_count += 1
        self.tokens += len(tokens) * len(copies)

    def inputs(self, likeliest: int = 0) -> Iterator[tuple[dict[str, Any], SamplingParams]]:
        for tokens, prompt_length, reads in self.requests.values():
            positions, targets = zip(*sorted(reads), strict=True)
            copy = self._estimator.copy(positions, targets, tokens[-1], prompt_length)
            params = SamplingParams(
                max_tokens=1,
                prompt_logprobs=likeliest,
                flat_logprobs=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
                extra_args={COPY_KEY: copy},
                skip_clone=True,
            )
            yield {"type": "token", "prompt_token_ids": tokens[:-1]}, params

    def readings(self, outputs: Sequence[Any]) -> list[list[Reading]]:
        """For each pair, those of all its copies."""
        readings: list[list[Reading]] = [[] for _ in range(self._pair_count)]
        for request, output in zip(self.requests.values(), outputs, strict=True):
            flat, reads = output.prompt_logprobs, sorted(request.reads)
            logprobs = np.reshape(flat.logprobs[:], (len(reads), -1)).tolist()
            ranks = flat.ranks[:][:: len(logprobs[0])]
            for read, row, rank in zip(reads, logprobs, ranks, strict=True):
                for index, weight in request.reads[read]:
                    readings[index].append(Reading(read[0], weight, row[0], rank, max(row)))
        return readings


def log_likelihood(readings: Sequence[Reading]) -> float:
    return math.fsum(reading.weight * reading.logprob for reading in readings)
