"""`dico`, with clusters as a list of closed intervals."""

import math
from collections.abc import Iterable, Iterator, Mapping

from vllm_dllm.reference.baselines import ReferencePolicy, by_confidence
from vllm_dllm.reference.block import Block, Guesses

Cluster = tuple[int, int]
Scores = Mapping[int, float]


def merge(clusters: Iterable[Cluster]) -> list[Cluster]:
    merged: list[Cluster] = []
    for low, high in sorted(clusters):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return merged


def inside(cluster: Cluster, positions: Iterable[int]) -> set[int]:
    return {i for i in positions if cluster[0] <= i <= cluster[1]}


def trim(clusters: Iterable[Cluster], masks: set[int]) -> list[Cluster]:
    return [(min(left), max(left)) for c in clusters if (left := inside(c, masks))]


class DiCo(ReferencePolicy):
    phase: str

    def decode(self, block: Block) -> Iterator[None]:
        self.block = block
        self._start_divide()
        while block.masked:
            self.step(block.forward(block.masked))
            yield

    def step(self, guesses: Guesses) -> None:
        scores = self._scores(guesses)
        seeds = self._seeds(scores)
        if self.phase == "divide" and not seeds:
            self._end_divide()
        if self.phase == "conquer" and not self._conquests(guesses):
            self._end_conquer()
        if self.phase == "divide" and not seeds:
            self.phase = "finalize"

        if self.phase == "divide":
            self._divide(seeds, scores, guesses)
        elif self.phase == "conquer":
            self._conquer(guesses)
        else:
            self._finalize(guesses)

    def _scores(self, guesses: Guesses) -> Scores:
        options, block = self.options, self.block
        first = min(block.masked)
        filled = block.start + block.length - block.canvas.start - len(block.masked)
        floor = min(1, options.bias_floor + options.bias_rate * filled / len(block.canvas))
        scores = {}
        for i in sorted(block.masked):
            t = (i - first) / max(1, block.length - 1 - first)
            weights = {"exponential": floor**t, "linear": 1 - (1 - floor) * t, "none": 1}
            scores[i] = weights[options.trajectory] * guesses[i].confidence
        return scores

    def _seeds(self, scores: Scores) -> list[int]:
        options, length, seeds = self.options, self.block.length, []
        if options.seed_method == "segments":
            n = min(options.seeds, len(scores))
            for k in range(n):
                part = sorted(inside((k * length // n, (k + 1) * length // n - 1), scores))
                seeds += [max(part, key=scores.__getitem__)] if part else []
            return [j for j in seeds if scores[j] > options.seed_threshold]
        u = dict(scores)
        for _ in range(options.seeds):
            j = max(u, key=u.__getitem__)
            if u[j] <= 0 or scores[j] < options.seed_threshold:
                break
            seeds.append(j)
            u = {i: u[i] * (1 - math.exp(-((i - j) ** 2) / (length / 3) ** 2)) for i in u}
        return seeds

    def _walk(self, end: int, path: range, ok: set[int]) -> int:
        misses = 0
        for i in path:
            end, misses = (i, 0) if i in ok else (end, misses + 1)
            if misses > self.options.gap:
                break
        return end

    def _grow(self, cluster: Cluster, ok: set[int], above: int, below: int) -> Cluster:
        low, high = cluster
        leftwards, rightwards = range(low - 1, above, -1), range(high + 1, below)
        return self._walk(low, leftwards, ok), self._walk(high, rightwards, ok)

    def _mean_in_clusters(self, values: Scores) -> float:
        left = [values[i] for c in self.clusters for i in inside(c, self.block.masked)]
        return sum(left) / max(1, len(left))

    def _start_divide(self) -> None:
        self.phase, self.rounds, self.stalls = "divide", 0, 0
        self.clusters: list[Cluster] = []

    def _divide(self, seeds: list[int], scores: Scores, guesses: Guesses) -> None:
        options, old = self.options, self.clusters
        ok = {i for i in scores if scores[i] >= options.seed_threshold}
        homes = [next((c for c in old if inside(c, [j])), None) for j in seeds]
        starts = [home or (j, j) for j, home in zip(seeds, homes, strict=True)]
        self.clusters = merge(old + [self._grow(c, ok, -1, self.block.length) for c in starts])
        self.block.commit(seeds, guesses)
        self.rounds += 1
        longer = any(
            10 * (new[1] - new[0] + 1) >= 11 * (was[1] - was[0] + 1)
            for was, new in zip(old, self.clusters, strict=False)
        )
        advanced = None in homes or len(self.clusters) != len(old) or longer
        self.stalls = 0 if advanced else self.stalls + 1
        dense = self._mean_in_clusters(scores) >= options.density
        if self.stalls >= 2 or self.rounds >= options.divide_steps or dense:
            self._end_divide()

    def _end_divide(self) -> None:
        self.clusters = trim(self.clusters, self.block.masked)
        self.phase = "conquer" if self.clusters else "finalize"

    def _conquests(self, guesses: Guesses) -> set[int]:
        options, masks = self.options, self.block.masked
        chosen = {i for c in self.clusters for i in self.parallel_set(inside(c, masks), guesses)}
        best = by_confidence(masks, guesses)[0]
        if not chosen and guesses[best].confidence >= options.density:
            chosen = {best}
        return chosen | {i for i in masks if guesses[i].confidence > options.sure_threshold}

    def _conquer(self, guesses: Guesses) -> None:
        block, old, density = self.block, self.clusters, self.options.density
        confidence = {i: guesses[i].confidence for i in block.masked}
        ok = {i for i in confidence if confidence[i] > density}
        block.commit(self._conquests(guesses), guesses)
        previous_ends = [-1] + [high for _, high in old[:-1]]
        next_starts = [low for low, _ in old[1:]] + [block.length]
        grown = [
            self._grow(cluster, ok, previous, following - 1)
            for cluster, previous, following in zip(old, previous_ends, next_starts, strict=True)
        ]
        self.clusters = merge(trim(grown, block.masked))
        if not self.clusters or self._mean_in_clusters(confidence) < density:
            self._end_conquer()

    def _end_conquer(self) -> None:
        block = self.block
        self._start_divide()
        if (block.length - len(block.masked)) / block.length > self.options.finalize_ratio:
            self.phase = "finalize"

    def _finalize(self, guesses: Guesses) -> None:
        options, masks = self.options, self.block.masked
        clear = [
            i
            for i in (masks if options.use_margin else [])
            if guesses[i].logit_margin > options.logit_margin
            or guesses[i].confidence > options.sure_threshold
        ]
        self.block.commit(
            clear or by_confidence(masks, guesses)[: options.tokens_per_step], guesses
        )
