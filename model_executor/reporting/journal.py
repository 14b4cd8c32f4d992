"""What a finished step adds to the metrics, and to the reports that requests asked for."""

from typing import Any

import numpy as np

from vllm_dllm.model_executor.step.outcome import Outcome
from vllm_dllm.model_executor.step.step import Group, Step
from vllm_dllm.policies.base import Prediction
from vllm_dllm.scheduler.stats import PHASE
from vllm_dllm.scheduler.windows import Kind

Notes = dict[str, dict[str, list[Any]]]


def count_events(step: Step, outcome: Outcome[np.ndarray]) -> dict[str, dict[str, int]]:
    counts = {}
    for group in (group for group in step.groups if group.lane.name):
        w, members, phases = step.windows, group.members, group.lane.policy.phases
        counts[group.lane.name] = {
            "remasks": int(outcome.remasked[members].sum()),
            "verifications": int((w.kind[members] == Kind.VERIFY).sum()),
            "drafts": int((w.span_end - w.span_start)[members].sum()),
            "accepted_drafts": int(outcome.accepted[members].sum()),
        }
        for index, name in enumerate(phases):
            counts[group.lane.name][PHASE + name] = int((outcome.phase[members, 0] == index).sum())
    return counts


class Journal:
    """Follows only the requests with `report=true`, so the others pay nothing for it."""

    def __init__(self, tracing: bool) -> None:
        self._tracing = tracing
        self._fixed_at: dict[str, np.ndarray] = {}

    def add(self, req_id: str, width: int) -> None:
        self._fixed_at[req_id] = np.zeros(width, np.int64)

    def remove(self, req_id: str) -> None:
        self._fixed_at.pop(req_id, None)

    def notes(self, step: Step, outcome: Outcome[np.ndarray], emitted: list[list[int]]) -> Notes:
        notes: Notes = {}
        if not self._fixed_at:
            return notes
        w = step.windows
        for group, prediction in zip(step.groups, step.predictions, strict=True):
            frames = _frames(step, group, prediction, outcome) if self._tracing else None
            for member, index in enumerate(group.members.tolist()):
                if (fixed_at := self._fixed_at.get(req_id := step.req_ids[index])) is None:
                    continue
                number = step.denoiser.steps[step.slots[index]] - 1
                fixed_at[np.flatnonzero(outcome.written[index])] = number
                first = w.known[index] - w.sub_start[index]
                notes[req_id] = {"fixed_at": fixed_at[first : first + len(emitted[index])].tolist()}
                if frames:
                    notes[req_id]["frames"] = [frames[member]]
        return notes


def _frames(
    step: Step, group: Group, prediction: Prediction, outcome: Outcome[np.ndarray]
) -> list[dict[str, Any]]:
    """For each member, its block after the step. Marks are lists of columns."""
    w, block, policy = step.windows, group.block, group.lane.policy
    tokens, confidence = block.tokens.tolist(), prediction.confidence.tolist()
    own_marks = {name: where.cpu().numpy() for name, where in policy.marks(block).items()}
    frames = []
    for member, index in enumerate(group.members):
        length = w.sub_end[index] - w.sub_start[index]
        masked, verified = outcome.masked[index], w.kind[index] == Kind.VERIFY
        read = group.read[member]
        flags = {name: where[member] for name, where in own_marks.items()} | {
            "masked": masked,
            "pending": outcome.pending[index],
            "written": outcome.written[index],
            "remasked": outcome.remasked[index],
            "draft": outcome.span[index],
            "accepted": outcome.accepted[index],
            "rejected": verified & read & (outcome.accepted[index, : len(read)] == 0),
        }
        phase = policy.phases[outcome.phase[index, 0]] if policy.phases else ""
        frames.append(
            {
                "start": int(w.sub_start[index]),
                "phase": "verify" if verified else phase,
                "tokens": tokens[member][:length],
                "confidence": [confidence[member][i] if read[i] else None for i in range(length)],
                "marks": {name: np.flatnonzero(f[:length]).tolist() for name, f in flags.items()},
            }
        )
    return frames
