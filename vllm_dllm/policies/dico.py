"""`dico`: Divide and Conquer decoding (arXiv 2602.23792).

Divide commits a few seeds far apart and grows clusters round them. Conquer decodes inside
the clusters in parallel. Finalize fills the rest by logit margin. A step computes all
three phases, and each request keeps the result of its own.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_dllm.policies import intervals
from vllm_dllm.policies.base import Block, Field, Policy, Prediction
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Options
from vllm_dllm.policies.select import PICK_OPTIONS, by_falling_score, invert, parallel_set, top

DIVIDE, CONQUER, FINALIZE = 0, 1, 2


def _any(flags: Tensor) -> Tensor:
    return flags.any(1, keepdim=True)


def _count(flags: Tensor) -> Tensor:
    return flags.sum(1, keepdim=True)


def _mean(values: Tensor, among: Tensor) -> Tensor:
    return (values * among).sum(1, keepdim=True) / _count(among).clamp(min=1)


class DiCo(Policy):
    options = PICK_OPTIONS | {
        "threshold": Number(0.95, 0, 1),
        "unmask_rule": Choice("factor", "threshold"),
        "seeds": Integer(4, 1, 16),
        "seed_threshold": Number(0.3, 0, 1),
        "seed_method": Choice("soft_nms", "segments"),
        "gap": Integer(2, 0, 16),
        "divide_steps": Integer(10, 1),
        "trajectory": Choice("exponential", "linear", "none"),
        "bias_floor": Number(0.05, 0, 1, exclude_low=True),
        "bias_rate": Number(0.5, 0),
        "density": Number(0.6, 0, 1),
        "sure_threshold": Number(0.98, 0, 1),
        "finalize_ratio": Number(0.8, 0, 1),
        "logit_margin": Number(3.0, 0),
        "use_margin": Flag(True),
    }
    fields = {
        "phase": Field(torch.long, DIVIDE, size=1),
        "clusters": Field(torch.bool),
        "rounds": Field(torch.long, size=1),
        "stalls": Field(torch.long, size=1),
        "last_phase": Field(torch.long, size=1),
        "last_seeds": Field(torch.bool),
    }
    phases = ("divide", "conquer", "finalize")

    def phase(self, block: Block) -> Tensor:
        return block.state.last_phase

    def marks(self, block: Block) -> Mapping[str, Tensor]:
        seeds = block.state.last_seeds & (block.state.last_phase == DIVIDE)
        return {"seed": seeds, "cluster": block.state.clusters}

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        state, masks, confidence = block.state, block.masked, prediction.confidence
        score = self._trajectory_weight(block, options) * confidence * masks
        seeds = self._seeds(block, score, options)

        # A phase that would commit nothing hands the same logits on to the next.
        self._end_divide(block, (state.phase == DIVIDE) & ~_any(seeds))
        conquests = self._conquests(block, confidence, options)
        self._end_conquer(block, (state.phase == CONQUER) & ~_any(conquests), options)
        state.phase = torch.where((state.phase == DIVIDE) & ~_any(seeds), FINALIZE, state.phase)

        state.last_phase, state.last_seeds = state.phase, seeds
        dividing, conquering = state.phase == DIVIDE, state.phase == CONQUER
        rest = torch.where(conquering, conquests, self._finals(block, prediction, options))
        block.commit(torch.where(dividing, seeds, rest), prediction.candidate)

        grown = self._grow_from_seeds(
            block, seeds, masks & (score >= options.seed_threshold), options
        )
        moved = self._move_edges(block, masks & (confidence > options.density), options)
        stalled = ~self._advanced(state.clusters, grown, seeds)
        state.clusters = torch.where(dividing, grown, moved & conquering)
        state.rounds = state.rounds + dividing
        state.stalls = (state.stalls + 1) * (dividing & stalled)

        left = state.clusters & block.masked
        divided = (state.stalls >= 2) | (state.rounds >= options.divide_steps)
        self._end_divide(block, dividing & (divided | (_mean(score, left) >= options.density)))
        conquered = ~_any(left) | (_mean(confidence, left) < options.density)
        self._end_conquer(block, conquering & conquered, options)

    def _trajectory_weight(self, block: Block, options: Options) -> Tensor:
        """Falls from 1 at the first mask to a floor, which rises as the canvas fills."""
        filled = block.filled_before + block.length - _count(block.masked)
        floor = options.bias_floor + options.bias_rate * filled / block.canvas_length
        floor = floor.clamp(max=1)
        first = block.masked.int().argmax(1, keepdim=True)
        along = ((block.columns - first) / (block.length - 1 - first).clamp(min=1)).clamp(0, 1)
        weight = torch.where(options.chose("trajectory", "exponential"), floor**along, 1.0)
        return torch.where(options.chose("trajectory", "linear"), 1 - (1 - floor) * along, weight)

    def _seeds(self, block: Block, score: Tensor, options: Options) -> Tensor:
        seeds = torch.zeros_like(block.masked)
        if options.any_chose("seed_method", "soft_nms"):
            seeds = self._soft_nms(block, score, options)
        if options.any_chose("seed_method", "segments"):
            by_segment = self._best_of_segments(block, score, options)
            seeds = torch.where(options.chose("seed_method", "segments"), by_segment, seeds)
        return seeds

    def _soft_nms(self, block: Block, score: Tensor, options: Options) -> Tensor:
        seeds, searching = torch.zeros_like(block.masked), options.seeds > 0
        columns, limit, threshold = block.columns, options.seeds, options.seed_threshold
        suppressed, variance = score, (block.length / 3) ** 2
        for found in range(int(options.largest("seeds"))):
            best, seed = suppressed.max(1, keepdim=True)
            searching = searching & (found < limit) & (best > 0)
            searching &= score.gather(1, seed) >= threshold
            seeds = seeds | (searching & (columns == seed))
            suppressed = suppressed * (1 - torch.exp(-((columns - seed) ** 2) / variance))
        return seeds

    def _best_of_segments(self, block: Block, score: Tensor, options: Options) -> Tensor:
        parts = torch.minimum(options.seeds, _count(block.masked))
        segment = ((block.columns + 1) * parts - 1) // block.length
        best = _rank_in_group(score, block.masked, segment) == 0
        return block.masked & best & (score > options.seed_threshold)

    def _grow_from_seeds(self, block: Block, seeds: Tensor, ok: Tensor, options: Options) -> Tensor:
        clusters = block.state.clusters
        low, high = intervals.grow(*intervals.bounds(clusters), ok, options.gap)
        return clusters | intervals.union(low, high, seeds)

    def _advanced(self, old: Tensor, new: Tensor, seeds: Tensor) -> Tensor:
        """Whether Divide made progress: a seed fell outside the `old` clusters, their number
        changed, or one grew by a tenth."""
        before, after = intervals.lengths(old), intervals.lengths(new)
        longer = (before > 0) & (10 * after >= 11 * before)
        return _any((seeds & ~old) | ((before > 0) != (after > 0)) | longer)

    def _end_divide(self, block: Block, ending: Tensor) -> None:
        state = block.state
        low, high = intervals.bounds(state.clusters)
        trimmed = intervals.trimmed_union(low, high, state.clusters, block.masked)
        state.clusters = torch.where(ending, trimmed, state.clusters)
        following = torch.where(_any(trimmed), CONQUER, FINALIZE)
        state.phase = torch.where(ending, following, state.phase)

    def _conquests(self, block: Block, confidence: Tensor, options: Options) -> Tensor:
        """The masks that Conquer would commit."""
        clusters = block.state.clusters
        inside = clusters & block.masked
        rank = _rank_in_group(confidence, inside, intervals.starts(clusters).cumsum(1))
        chosen = inside & parallel_set(confidence, rank, options)
        fallback = top(confidence, block.masked, 1) & (confidence >= options.density)
        sure = block.masked & (confidence > options.sure_threshold)
        return torch.where(_any(chosen), chosen, fallback) | sure

    def _move_edges(self, block: Block, ok: Tensor, options: Options) -> Tensor:
        clusters = block.state.clusters
        old_low, old_high = intervals.bounds(clusters)
        low, high = intervals.grow(old_low, old_high, ok, options.gap)
        # An edge stops at the next cluster. As in the authors' code, a right edge stops one early.
        previous = intervals.at(intervals.last_before(clusters), old_low)
        following = intervals.at(intervals.first_after(clusters), old_high).minimum(block.length)
        low = low.maximum(intervals.at(intervals.first_at_or_after(ok), previous + 1))
        high = high.minimum(intervals.at(intervals.last_at_or_before(ok), following - 2))
        low, high = low.minimum(old_low), high.maximum(old_high)
        return intervals.trimmed_union(low, high, clusters, block.masked)

    def _end_conquer(self, block: Block, ending: Tensor, options: Options) -> None:
        state = block.state
        filled_share = (block.length - _count(block.masked)) / block.length
        following = torch.where(filled_share > options.finalize_ratio, FINALIZE, DIVIDE)
        state.phase = torch.where(ending, following, state.phase)
        state.clusters = state.clusters & ~ending
        state.rounds, state.stalls = state.rounds * ~ending, state.stalls * ~ending

    def _finals(self, block: Block, prediction: Prediction, options: Options) -> Tensor:
        """The masks that Finalize would commit."""
        clear = prediction.logit_margin > options.logit_margin
        clear |= prediction.confidence > options.sure_threshold
        clear &= block.masked & options.use_margin
        fallback = top(prediction.confidence, block.masked, options.tokens_per_step)
        return torch.where(_any(clear), clear, fallback)


def _rank_in_group(score: Tensor, among: Tensor, group: Tensor) -> Tensor:
    """Rank by falling score within each group. `group` never falls along a row."""
    order = by_falling_score(score, among)
    order = order.gather(1, group.gather(1, order).argsort(dim=1, stable=True))
    return invert(order) - torch.searchsorted(group, group)
