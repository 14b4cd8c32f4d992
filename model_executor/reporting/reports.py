"""What a settled pass adds to the metrics, and to the reports that requests asked for."""

from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.groups import NEXT_TOKEN
from vllm_dllm.model_executor.step.step import Outcome, Step
from vllm_dllm.model_executor.step.windows import (
    Source,
)
from vllm_dllm.scheduler.geometry import NONE, Kind
from vllm_dllm.scheduler.limits import AHEAD
from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.scheduler.stats import PHASE

Notes = dict[str, dict[str, list[Any]]]


class Snapshot(NamedTuple):
    """What a pass's reports need from tables that later passes change."""

    stats_keys: np.ndarray  # [windows], as are the next two
    reported: np.ndarray
    live: np.ndarray
    fixed_at: np.ndarray | None  # [emitted tokens]


class Reporter:
    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser, slots = denoiser, denoiser.slots
        self._key_index: dict[str, int] = {}
        self._key_of = slots.array(dtype=np.int64)
        self._reported = slots.array(dtype=np.bool_)
        self._live = slots.array(dtype=np.bool_)
        reported = self._reported.__getitem__
        # The step that last wrote each position, in a ring that spans all that one pass writes.
        self._fixed_at = slots.array(denoiser.width + AHEAD, dtype=np.int64, used_by=reported)

    def add(self, slot: int, decoding: DecodingParams) -> None:
        self._key_of[slot] = self._key_index.setdefault(decoding.stats_key, len(self._key_index))
        self._reported[slot], self._live[slot] = decoding.values["report"], decoding.live

    def record(self, step: Step, outcome: Outcome) -> Snapshot:
        """Call it before the next pass. `counts` and `notes` can then run while that pass does."""
        slots, fixed_at = step.slots, None
        if (reported := self._reported[slots]).any():
            size, emitted = self._fixed_at.shape[1], outcome.emitted
            window, column = np.nonzero(outcome.written)
            position = step.windows.sub_start[window] + column
            self._fixed_at[slots[window], position % size] = step.windows.step[window]
            fixed_at = self._fixed_at[slots[emitted.window], emitted.position % size]
            fixed_at[emitted.is_fixed > 0] = NONE
        return Snapshot(self._key_of[slots], reported, self._live[slots], fixed_at)

    def counts(self, step: Step, outcome: Outcome, snapshot: Snapshot) -> dict[str, dict[str, int]]:
        """How often each event happened, under each request's `stats_key`."""
        events, keys, counts = _events(step, outcome), list(self._key_index), {}
        table = np.array(list(events.values()))
        stepped = outcome.taken & (step.windows.kind != Kind.NEXT_TOKEN)
        for key in set(snapshot.stats_keys.tolist()):
            own = snapshot.stats_keys == key
            found = dict(zip(events, table[:, own].sum(1).tolist(), strict=True))
            if phases := self._denoiser.runners[step.windows.policy[own][0]].policy.phases:
                steps = np.bincount(outcome.remarks.phase[own & stepped, 0], minlength=len(phases))
                found |= {PHASE + name: int(n) for name, n in zip(phases, steps, strict=False)}
            counts[keys[key]] = found
        return counts

    def notes(self, req_ids: list[str], step: Step, outcome: Outcome, snapshot: Snapshot) -> Notes:
        """What the step adds to the report of each request that has `report=true`."""
        notes: Notes = {}
        if snapshot.fixed_at is None:
            return notes
        events = _events(step, outcome)
        bounds = np.searchsorted(outcome.emitted.window, np.arange(len(step.slots) + 1))
        for index in np.flatnonzero(snapshot.reported & (outcome.taken | outcome.unsure)).tolist():
            own = notes.setdefault(req_ids[step.windows.request[index]], {})
            fixed_at = snapshot.fixed_at[bounds[index] : bounds[index + 1]].tolist()
            own.setdefault("fixed_at", []).extend(fixed_at)
            happened = {name: int(values[index]) for name, values in events.items()}
            own.setdefault("events", []).append(happened)
            if self._denoiser.tracing and outcome.taken[index]:
                own.setdefault("frames", []).append(self._frame(step, outcome, index))
            if snapshot.live[index] and outcome.taken[index]:
                own["canvas"] = _open_cells(step, outcome, index)
        return notes

    def _frame(self, step: Step, outcome: Outcome, index: int) -> dict[str, Any]:
        """A request's block after one step. Marks are lists of columns."""
        kind, remarks = step.windows.kind[index], outcome.remarks
        policy = NEXT_TOKEN if kind == Kind.NEXT_TOKEN else step.windows.policy[index]
        runner = self._denoiser.runners[policy]
        assert remarks.marks is not None and remarks.confidence is not None
        assert remarks.top is not None and remarks.token_probability is not None
        start = int(step.windows.sub_start[index])
        own = index, slice(step.windows.sub_end[index] - start)
        before, after, verified = step.blocks, outcome.blocks, kind == Kind.VERIFY
        read, accepted = before.reads[own] > 0, _accepted(step, outcome)[own]
        marks = enumerate(runner.programs.mark_names)
        flags = {name: remarks.marks[own] >> bit & 1 for bit, name in marks}
        flags |= {
            "masked": after.masked[own],
            "pending": after.pending[own],
            "written": outcome.written[own],
            "remasked": after.masked[own] > before.masked[own],
            "shadowed": before.shadowed[own],
            "draft": after.span[own],
            "accepted": accepted,
            "rejected": verified & read & ~accepted,
        }
        phases = runner.policy.phases
        phase = phases[remarks.phase[index, 0]] if phases else ""

        judged = remarks.token_probability[own].view(np.float32)

        def where_read(values: np.ndarray, read: np.ndarray = read) -> list[Any]:
            return [v if was else None for v, was in zip(values.tolist(), read, strict=True)]

        return {
            "start": start,
            "phase": "verify" if verified else phase,
            "shares_pass": bool(step.windows.depth[index]),
            "tokens": after.tokens[own].tolist(),
            "confidence": where_read(remarks.confidence[own].view(np.float32)),
            "candidate": where_read(remarks.candidate[own]),
            "top": where_read(remarks.top[own]),
            "token_probability": where_read(judged, before.shadowed[own]),
            "marks": {name: np.flatnonzero(where).tolist() for name, where in flags.items()},
        }


def _open_cells(step: Step, outcome: Outcome, index: int) -> list[tuple[int | None, bool]]:
    """What is not final of a block after its step: each token or None, and if it is pending."""
    length = step.windows.sub_end[index] - step.windows.sub_start[index]
    tokens, masked, pending = (plane[index, :length].tolist() for plane in outcome.blocks[:3])
    cells = zip(tokens, masked, pending, strict=True)
    still_open = dropwhile(lambda cell: not (cell[1] or cell[2]), cells)
    return [(None, False) if mask else (token, bool(held)) for token, mask, held in still_open]


def _accepted(step: Step, outcome: Outcome) -> np.ndarray:
    """[windows, width]: the drafts that verification kept."""
    before, after = step.blocks, outcome.blocks
    return (before.span > after.masked) & (after.tokens == before.tokens)


def _events(step: Step, outcome: Outcome) -> dict[str, np.ndarray]:
    """[windows] for each event. Guesses and drafts are counted on their request's real window."""
    windows, taken = step.windows, outcome.taken
    real = np.arange(len(taken)) - windows.depth

    def of_real(counts: np.ndarray) -> np.ndarray:
        return np.bincount(real, counts, len(taken)).astype(np.int64)

    is_guess = (windows.depth > 0) & (windows.source == Source.GUESSES)
    is_draft = (windows.depth > 0) & ~is_guess & (windows.kind != Kind.DRAFTING)
    drafts = of_real(is_draft)
    return {
        "remasks": (outcome.blocks.masked > step.blocks.masked).sum(1) * taken,
        "verifications": (windows.kind == Kind.VERIFY) * taken + (drafts > 0),
        "drafts": step.blocks.span.sum(1) * taken + drafts,
        "accepted_drafts": _accepted(step, outcome).sum(1) * taken + of_real(is_draft & taken),
        "guesses": of_real(is_guess),
        "accepted_guesses": of_real(is_guess & taken),
        "lookahead_rows": of_real(windows.rows - outcome.billed_rows),
        "refreshes": outcome.unsure,
    }
