"""What a settled step adds to the metrics, and to the reports that requests asked for."""

from typing import Any, NamedTuple

import numpy as np

from vllm_dllm.model_executor.step.denoiser import OPENING, Denoiser
from vllm_dllm.model_executor.step.step import Group, Outcome, Step
from vllm_dllm.model_executor.step.windows import Kind
from vllm_dllm.scheduler.stats import PHASE

Notes = dict[str, dict[str, list[Any]]]


class Entry(NamedTuple):
    """What a step's reports need of the state that later steps change."""

    stats_keys: np.ndarray  # [requests]
    reported: np.ndarray  # [requests]
    fixed_at: np.ndarray | None  # [requests, width]


class Reporter:
    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser, slots = denoiser, denoiser.slots
        self._key_index: dict[str, int] = {}
        self._key_of = slots.array(dtype=np.int64)
        self._reported = slots.array(dtype=np.bool_)
        reported = self._reported.__getitem__
        self._fixed_at = slots.array(denoiser.width, dtype=np.int64, used_by=reported)

    def add(self, slot: int, stats_key: str, report: bool) -> None:
        self._key_of[slot] = self._key_index.setdefault(stats_key, len(self._key_index))
        self._reported[slot] = report

    def record(self, step: Step, outcome: Outcome) -> Entry:
        """The part that must be done before the next step. The rest can wait for the device."""
        reported, fixed_at = self._reported[step.slots], None
        if reported.any():
            request, column = np.nonzero(outcome.written)
            self._fixed_at[step.slots[request], column] = step.windows.step[request]
            fixed_at = self._fixed_at[step.slots, : outcome.written.shape[1]]
        return Entry(self._key_of[step.slots], reported, fixed_at)

    def counts(self, step: Step, outcome: Outcome, entry: Entry) -> dict[str, dict[str, int]]:
        """How often each event happened, under each request's `stats_key`."""
        events, keys = _events(step, outcome), list(self._key_index)
        counts: dict[str, dict[str, int]] = {}
        for group in step.groups:
            phases = self._denoiser.runners[group.policy].policy.phases
            own_keys = entry.stats_keys[group.members]
            for key in set(own_keys.tolist()) if group.policy != OPENING else ():
                members = group.members[own_keys == key]
                found = {name: values[members].sum() for name, values in events.items()}
                if phases:
                    steps = np.bincount(outcome.remarks.phase[members, 0], minlength=len(phases))
                    found |= {PHASE + name: n for name, n in zip(phases, steps, strict=False)}
                totals = counts.setdefault(keys[key], {})
                totals |= {name: totals.get(name, 0) + int(n) for name, n in found.items()}
        return counts

    def notes(self, req_ids: list[str], step: Step, outcome: Outcome, entry: Entry) -> Notes:
        """Only for the requests with `report=true`, so the others pay nothing for it."""
        notes: Notes = {}
        if entry.fixed_at is None:
            return notes
        events = _events(step, outcome)
        for group in step.groups:
            for index in group.members[entry.reported[group.members]].tolist():
                own = notes[req_ids[index]] = {
                    "fixed_at": entry.fixed_at[index, outcome.emitted[index]].tolist(),
                    "events": [{name: int(values[index]) for name, values in events.items()}],
                }
                if self._denoiser.tracing:
                    own["frames"] = [self._frame(step, outcome, group, index)]
        return notes

    def _frame(self, step: Step, outcome: Outcome, group: Group, index: int) -> dict[str, Any]:
        """A request's block after the step. Marks are lists of columns."""
        runner, remarks = self._denoiser.runners[group.policy], outcome.remarks
        assert remarks.marks is not None and remarks.confidence is not None
        start = int(step.windows.sub_start[index])
        own = index, slice(step.windows.sub_end[index] - start)
        before, after, verified = step.blocks, outcome.blocks, step.windows.kind == Kind.VERIFY
        read, accepted = before.reads[own] > 0, _accepted(step, outcome)[own]
        flags = {name: remarks.marks[own] >> bit & 1 for bit, name in enumerate(runner.mark_names)}
        flags |= {
            "masked": after.masked[own],
            "pending": after.pending[own],
            "written": outcome.written[own],
            "remasked": after.masked[own] > before.masked[own],
            "draft": after.span[own],
            "accepted": accepted,
            "rejected": verified[index] & read & ~accepted,
        }
        phases = runner.policy.phases
        phase = phases[remarks.phase[index, 0]] if phases else ""
        confidence = remarks.confidence[own].view(np.float32).tolist()
        return {
            "start": start,
            "phase": "verify" if verified[index] else phase,
            "tokens": after.tokens[own].tolist(),
            "confidence": [c if was else None for c, was in zip(confidence, read, strict=True)],
            "marks": {name: np.flatnonzero(where).tolist() for name, where in flags.items()},
        }


def _accepted(step: Step, outcome: Outcome) -> np.ndarray:
    """The drafts that verification kept."""
    before, after = step.blocks, outcome.blocks
    return (before.span > after.masked) & (after.tokens == before.tokens)


def _events(step: Step, outcome: Outcome) -> dict[str, np.ndarray]:
    """[requests] for each event."""
    windows = step.windows
    return {
        "remasks": (outcome.blocks.masked > step.blocks.masked).sum(1),
        "verifications": windows.kind == Kind.VERIFY,
        "drafts": step.blocks.span.sum(1),
        "accepted_drafts": _accepted(step, outcome).sum(1),
    }
