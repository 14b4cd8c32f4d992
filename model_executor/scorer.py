"""Score given text. Its rows join a step's, and its head runs on the scored positions alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors

from vllm_dllm.kernels.logprobs import rank_tokens
from vllm_dllm.model_executor.step import rows
from vllm_dllm.model_executor.step.head import Head
from vllm_dllm.model_executor.step.records import as_records
from vllm_dllm.model_executor.step.rows import MASK, PassRows, Rows
from vllm_dllm.model_executor.step.windows import WINDOW, PassWindow, Windows
from vllm_dllm.scheduler.geometry import Window, count_rows
from vllm_dllm.scheduler.messages import DenoisedOutput
from vllm_dllm.scheduler.scoring import Cursor, Scoring


@dataclass
class _Job:
    """One request's text, over all the passes that score it."""

    slot: int
    cursor: Cursor
    text: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    likeliest: int  # how many top tokens to report at each position
    parts: list[list[Tensor]] = field(default_factory=list)  # each pass's ids, logprobs and ranks
    unprompted: Tensor | None = None  # under guidance, the hidden states with the prompt masked

    @property
    def hides_prompt(self) -> bool:
        return bool(self.cursor.scoring.guidance) and self.unprompted is None


class _Turn(NamedTuple):
    """A job's share of the pass in flight."""

    req_id: str
    job: _Job
    window: Window
    reads: slice  # of the request's positions and targets
    predicting: np.ndarray  # the row for each of those, among the rows that score


class Scored(NamedTuple):
    """What one request did in a pass."""

    req_id: str
    rows: int
    kept: int
    tokens: list[int]
    logprobs: LogprobsTensors | None  # all of them, after its last pass


class Scorer:
    """In a pass: `plan`, then the backbone, then `read`."""

    def __init__(self, head: Head) -> None:
        self._head = head
        self.jobs: dict[str, _Job] = {}
        self._turns: list[_Turn] = []

    def add(
        self,
        req_id: str,
        slot: int,
        scoring: Scoring,
        prompt: Sequence[int],
        kept: int,
        likeliest: int,
    ) -> None:
        """A `likeliest` of -1 asks for every token. A preempted request starts again."""
        model = self._head.model
        text = np.full(max(scoring.length, scoring.reach), model.mask_id)
        text[: scoring.length] = [*prompt[: scoring.length - 1], scoring.last_token]
        reads = np.array(scoring.positions), np.array(scoring.targets)
        likeliest %= model.vocab_size + 1
        self.jobs[req_id] = _Job(slot, Cursor(scoring, kept), text, *reads, likeliest)

    def split(self, grants: dict[str, int]) -> tuple[dict[str, int], dict[str, int]]:
        """The grants of the requests that generate, and of those that score."""
        if not self.jobs:
            return grants, {}
        scoring = {req_id: rows for req_id, rows in grants.items() if req_id in self.jobs}
        return {req_id: rows for req_id, rows in grants.items() if req_id not in scoring}, scoring

    def plan(self, grants: Mapping[str, int], first_request: int) -> PassRows:
        """The rows that score. These requests follow `first_request` others in the pass."""
        jobs = [self.jobs[req_id] for req_id in grants]
        windows = [job.cursor.window(n) for job, n in zip(jobs, grants.values(), strict=True)]
        records: Windows = as_records(WINDOW, *cast(list[PassWindow], windows))
        laid_out, input_ids = rows.lay_out(records, np.zeros((len(jobs), 0), np.int32)), []
        for index, (req_id, job, window) in enumerate(zip(grants, jobs, windows, strict=True)):
            record, reads = records[index], _reads(job, window)
            record.request, record.slot = first_request + index, job.slot
            own = np.arange(record.first_row, record.first_row + record.rows)
            predicting = np.zeros(window.end + 2, np.int64)  # by position
            np.maximum.at(predicting, laid_out.predicts[own], own)
            read = job.positions[reads]
            self._turns.append(_Turn(req_id, job, window, reads, predicting[read]))
            input_ids.append(_input_ids(job, window, laid_out, own, read, self._head.model.mask_id))
        return PassRows.of(records, laid_out, np.concatenate(input_ids))

    def read(self, first_row: int) -> list[Scored]:
        """Read the pass, whose scoring rows start at `first_row`. It waits for the device, and
        every tensor-parallel rank must call it."""
        turns, self._turns = self._turns, []
        predicting = first_row + np.concatenate([turn.predicting for turn in turns])
        index = torch.from_numpy(predicting).to(self._head.hidden.device)
        states = self._head.hidden[index].split([len(turn.predicting) for turn in turns])
        reading = []
        for turn, hidden in zip(turns, states, strict=True):
            if turn.job.hides_prompt:
                turn.job.unprompted = hidden.clone()
            elif len(hidden):
                reading.append((turn, _guided(hidden, turn.job)))
        for likeliest in sorted({turn.job.likeliest for turn, _ in reading}):
            self._collect([pair for pair in reading if pair[0].job.likeliest == likeliest])
        return [self._advance(turn) for turn in turns]

    def _collect(self, reading: list[tuple[_Turn, Tensor]]) -> None:
        head, likeliest = self._head, reading[0][0].job.likeliest
        targets = [turn.job.targets[turn.reads] for turn, _ in reading]
        hidden = torch.cat([hidden for _, hidden in reading])
        tokens = torch.from_numpy(np.concatenate(targets)).to(hidden.device)

        def rank(logits: Tensor, own: Tensor) -> list[Tensor]:
            return [table.cpu() for table in rank_tokens(logits, own[:, None], likeliest)]

        parts = head.sliced_logits(hidden, tokens, rank)
        sizes = [len(own) for own in targets]
        tables = [torch.cat(table).split(sizes) for table in zip(*parts, strict=True)]
        for (turn, _), *part in zip(reading, *tables, strict=True):
            turn.job.parts.append(part)

    def _advance(self, turn: _Turn) -> Scored:
        cursor, scoring, count = turn.job.cursor, turn.job.cursor.scoring, count_rows(turn.window)
        cursor.advance(turn.window)
        # Generation will write these keys again, so the prefix cache must not have them.
        kept = 0 if scoring.generates else cursor.kept
        if not cursor.done:
            return Scored(turn.req_id, count, kept, [], None)
        del self.jobs[turn.req_id]
        logprobs = LogprobsTensors(*map(torch.cat, zip(*turn.job.parts, strict=True)))
        tokens = [] if scoring.generates else [scoring.last_token]  # vLLM ends a request on a token
        return Scored(turn.req_id, count, kept, tokens, logprobs)


def add_scores(output: DenoisedOutput, scored: Sequence[Scored]) -> None:
    """Append the requests that scored to those that generated."""
    for request in scored:
        output.add_undenoised(request.req_id, request.tokens)
        for column, value in zip(output.progress, (request.rows, 0, request.kept, 1), strict=True):
            column.append(value)
        output.scored[request.req_id] = request.rows
        if request.logprobs is not None:
            output.prompt_logprobs_dict[request.req_id] = request.logprobs


def _reads(job: _Job, window: Window) -> slice:
    """Those of the job's positions that `window` predicts."""
    if job.cursor.scoring.block:
        return slice(*np.searchsorted(job.positions, [window.store_end, window.end]))
    return slice(*np.searchsorted(job.positions, [window.start + 1, window.end + 1]))


def _input_ids(
    job: _Job, window: Window, laid_out: Rows, own: np.ndarray, read: np.ndarray, mask_id: int
) -> np.ndarray:
    """For the window's `own` rows, which predict the positions `read`."""
    scoring = job.cursor.scoring
    input_ids = np.where(laid_out.holds[own] == MASK, mask_id, job.text[laid_out.position[own]])
    if scoring.block:
        # As in generation, a shifted model has a block's first token before it sees the block.
        input_ids[read[read >= window.store_end + window.shift] - window.start] = mask_id
    if job.hides_prompt:
        input_ids[: scoring.prompt_length] = mask_id
    return input_ids


def _guided(hidden: Tensor, job: _Job) -> Tensor:
    """Classifier-free guidance. The head is linear, so mixing its inputs mixes the logits."""
    if job.unprompted is None:
        return hidden
    mixed = torch.lerp(job.unprompted.float(), hidden.float(), 1 + job.cursor.scoring.guidance)
    return mixed.to(hidden.dtype)
