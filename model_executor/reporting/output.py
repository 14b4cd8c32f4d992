"""A step in flight, and the message that the scheduler gets for it."""

import threading
from itertools import accumulate, pairwise

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists

from vllm_dllm.model_executor.reporting.logprobs import LogprobKeeper
from vllm_dllm.model_executor.reporting.reports import Reporter
from vllm_dllm.model_executor.scorer import Scored, add_scores
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.windows import (
    by_column,
    next_windows,
)
from vllm_dllm.scheduler.messages import DenoisedOutput, ProgressColumns


class StepInFlight(AsyncModelRunnerOutput):
    """A launched pass. The next one waits only for `settle`, so `get_output` can build the
    scheduler's message while the device is busy."""

    def __init__(
        self,
        req_ids: list[str],
        granted: np.ndarray,
        step: Step | None,
        denoiser: Denoiser,
        reporter: Reporter,
        logprobs: LogprobKeeper,
        lock: threading.RLock,
        scored: list[Scored],
    ) -> None:
        """With several workers, vLLM calls `get_output` on another thread. Hence the `lock`."""
        self.req_ids, self._granted, self.step = req_ids, granted, step
        self._denoiser, self._reporter, self._keeper = denoiser, reporter, logprobs
        self._lock, self._settled, self._scored = lock, False, scored
        self.failed: dict[str, str] = {}
        """Why each of these requests was left out of the pass."""
        self._missed_graphs = step is not None and denoiser.missed_graphs

    def settle(self) -> None:
        if self._settled:
            return
        self._denoiser.launcher.wait()
        with self._lock, torch.inference_mode():
            if not self._settled:
                self._take_in_results()
                self._settled = True

    def _take_in_results(self) -> None:
        if (step := self.step) is not None:
            self._outcome = self._denoiser.settle(step)
            self._snapshot = self._reporter.record(step, self._outcome)
            self._logprobs = self._keeper.collect(step, self._outcome)
        self._next = next_windows(self._denoiser.tables, self._granted)
        assumable = self._denoiser.lookahead.to_approve(self._granted)
        self._assumed = {self.req_ids[index]: tokens for index, tokens in assumable.items()}

    def get_output(self) -> DenoisedOutput:
        self.settle()
        output, step = DenoisedOutput(list(self.req_ids), assumed=self._assumed), self.step
        output.failed = self.failed
        rows, steps, emitted = np.zeros((3, len(self.req_ids)), np.int64)
        tokens: list[int] = []
        if step is not None:
            outcome, request = self._outcome, step.windows.request
            rows = self._by_request(step, outcome.billed_rows)
            emitted = np.bincount(request[outcome.emitted.window], minlength=len(self.req_ids))
            # With right guesses a request takes several steps. The last assignment wins.
            steps[request[outcome.taken]] = step.windows.step[outcome.taken]
            tokens = outcome.emitted.token.tolist()
            output.counts = self._reporter.counts(step, outcome, self._snapshot)
            output.notes = self._reporter.notes(self.req_ids, step, outcome, self._snapshot)
            output.logprobs = self._logprobs_lists(step)
            output.missed_graphs = self._missed_graphs
        bounds = accumulate(emitted.tolist(), initial=0)
        output.sampled_token_ids = [tokens[first:end] for first, end in pairwise(bounds)]
        following = by_column(self._next)
        columns = rows, steps, following.start, following.rows
        output.progress = ProgressColumns(*(column.tolist() for column in columns))
        if self._scored:
            add_scores(output, self._scored)
        return output

    def _by_request(self, step: Step, by_window: np.ndarray) -> np.ndarray:
        return np.bincount(step.windows.request, by_window, len(self.req_ids)).astype(np.int64)

    def _logprobs_lists(self, step: Step) -> LogprobsLists | None:
        if self._logprobs is None:
            return None
        *tables, counts = self._logprobs
        by_request = self._by_request(step, counts)
        return LogprobsLists(*tables, (by_request.cumsum() - by_request).tolist())

    def get_kv_connector_output(self) -> None:
        """Diffusion models take no connector."""
