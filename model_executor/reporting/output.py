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
from vllm_dllm.scheduler.messages import DenoisedOutput, Progress


class StepInFlight(AsyncModelRunnerOutput):
    """The next step needs only `settle`. `get_output` can then run while the device is busy."""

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
            self._entry = self._reporter.record(step, self._outcome)
            self._logprobs = self._keeper.collect(step, self._outcome)
        self._next = self._denoiser.cursors.next_windows(self._granted)

    def get_output(self) -> DenoisedOutput:
        self.settle()
        output, step = DenoisedOutput(self.req_ids), self.step
        rows, steps, emitted = np.zeros((3, len(self.req_ids)), np.int64)
        tokens: list[int] = []
        if step is not None:
            outcome, running = self._outcome, step.windows.request
            rows[running], steps[running] = step.windows.rows, step.windows.step
            emitted[running], tokens = outcome.emitted.sum(1), outcome.tokens.tolist()
            ran = [self.req_ids[index] for index in running.tolist()]
            output.counts = self._reporter.counts(step, outcome, self._entry)
            output.notes = self._reporter.notes(ran, step, outcome, self._entry)
            output.logprobs = self._logprobs_lists(running)
            output.missed_graphs = self._missed_graphs
        bounds = accumulate(emitted.tolist(), initial=0)
        output.sampled_token_ids = [tokens[first:end] for first, end in pairwise(bounds)]
        columns = rows, steps, self._next["start"], self._next["rows"]
        output.progress = Progress(*(column.tolist() for column in columns))
        if self._scored:
            add_scores(output, self._scored)
        return output

    def _logprobs_lists(self, running: np.ndarray) -> LogprobsLists | None:
        if self._logprobs is None:
            return None
        *tables, counts = self._logprobs
        by_request = np.zeros(len(self.req_ids), np.int64)
        by_request[running] = counts
        return LogprobsLists(*tables, (by_request.cumsum() - by_request).tolist())

    def get_kv_connector_output(self) -> None:
        """Diffusion models take no connector."""
