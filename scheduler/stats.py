"""Count passes and events, and send them to the front end with the engine's outputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.scheduler.predictions import PredictionTally
from vllm_dllm.scheduler.side_channel import send_counts, send_report

PHASE = "phase:"  # an event with this prefix counts the steps in one phase of a policy


@dataclass
class _Account:
    counts: Counter[str]  # shared by the requests of one policy and alias
    unsent: dict[str, list[Any]] | None  # notes that await an output. None if it wants no report
    prediction: PredictionTally | None
    passes: int = 0
    rows: int = 0


class DecodingStats:
    def __init__(self) -> None:
        self.totals: dict[str, Counter[str]] = defaultdict(Counter)
        """By policy, then by event, since the engine started."""
        self._published: dict[str, Counter[str]] = defaultdict(Counter)
        self._accounts: dict[str, _Account] = {}
        self._stepped: dict[str, _Account] = {}  # those in this pass, even if it ends them

    def open(self, req_id: str, decoding: DecodingParams) -> None:
        unsent: dict[str, list[Any]] | None = {} if decoding.values["report"] else None
        prediction = PredictionTally(decoding.prediction) if decoding.prediction else None
        self._accounts[req_id] = _Account(self.totals[decoding.stats_key], unsent, prediction)

    def close(self, req_id: str) -> None:
        del self._accounts[req_id]

    def count_pass(self, req_id: str, rows: int, notes: Mapping[str, list[Any]] | None) -> None:
        account = self._stepped[req_id] = self._accounts[req_id]
        account.passes += 1
        account.rows += rows
        account.counts["forward_passes"] += 1
        account.counts["rows"] += rows
        if notes and account.unsent is not None:
            for name, entries in notes.items():
                account.unsent.setdefault(name, []).extend(entries)

    def settle(
        self, counts: Mapping[str, Mapping[str, int]], batches: Iterable[Any], missed_graphs: bool
    ) -> None:
        """Add a pass's `counts` to the totals, and attach the reports and the new counts to
        `batches`, which are its EngineCoreOutputs."""
        if missed_graphs:
            for uncaptured in self._stepped.values():
                uncaptured.counts["uncaptured_passes"] += 1
        for policy, events in counts.items():
            self.totals[policy].update(events)
        batches, stepped, self._stepped = list(batches), self._stepped, {}
        for output in (output for batch in batches for output in batch.outputs):
            if account := stepped.get(output.request_id):
                account.counts["tokens"] += len(output.new_token_ids)
                if account.unsent is not None:
                    news = {
                        "forward_passes": account.passes,
                        "rows": account.rows,
                        **account.unsent,
                    }
                    if tally := account.prediction:
                        news["predicted"] = list(map(tally.accepts, output.new_token_ids))
                        news["prediction_length"] = tally.length
                    send_report(output, news)
                    account.unsent = {}
        for batch in batches:
            if batch.scheduler_stats is not None:
                send_counts(batch.scheduler_stats, self._unpublished())

    def _unpublished(self) -> dict[str, dict[str, int]]:
        """Increments, not totals: each batch of statistics goes to one of many front ends."""
        news = {}
        for policy, events in self.totals.items():
            if increments := events - self._published[policy]:
                news[policy], self._published[policy] = dict(increments), events.copy()
        return news
