"""The series that diffusion models add to vLLM's /metrics."""

import time
from collections.abc import Iterable
from typing import Any

from prometheus_client import Counter, Histogram
from vllm.v1.metrics.loggers import AggregateStatLoggerBase

from vllm_dllm.scheduler.side_channel import take_counts
from vllm_dllm.scheduler.stats import PHASE

EVENTS = {
    "forward_passes": "Forward passes, counted once for each request in them.",
    "rows": "Rows of those passes that a request asked for, or that gave it a step.",
    "tokens": "Tokens that the engine sent out.",
    "uncaptured_passes": "Those of the forward passes in which part of the step had no graph.",
    "remasks": "Tokens that a policy masked again.",
    "verifications": "Passes that verified drafts.",
    "drafts": "Draft tokens under verification.",
    "accepted_drafts": "Draft tokens that verification kept.",
    "guesses": "Later steps that lookahead ran early.",
    "accepted_guesses": "Guesses that proved right, and so cost no pass.",
    "lookahead_rows": "The other rows: guesses and drafts that the engine tried unasked, in vain.",
    "refreshes": "Steps from a stale cache that were discarded for a pass over the whole canvas.",
}


_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class DecodingMetrics(AggregateStatLoggerBase):
    """What the engine counts, by policy and alias."""

    def __init__(self, vllm_config: Any, engine_indexes: list[int]) -> None:
        labels = ["model_name", "engine", "policy", "alias"]
        self._model_name = vllm_config.model_config.served_model_name
        self._counters = {
            event: Counter(f"vllm:dllm_{event}", meaning, labels)
            for event, meaning in EVENTS.items()
        }
        self._phases = Counter("vllm:dllm_phase_steps", "Steps by phase.", [*labels, "phase"])

    def log_engine_initialized(self) -> None:
        """vLLM requires this method."""

    def record(
        self,
        scheduler_stats: Any,
        iteration_stats: Any,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        """The counts are by `DecodingParams.stats_key`. Prometheus drops an empty label."""
        for key, events in (take_counts(scheduler_stats) or {}).items():
            policy, _, alias = key.partition("@")
            labels = self._model_name, str(engine_idx), policy, alias
            for event, count in events.items():
                if event.startswith(PHASE):
                    self._phases.labels(*labels, event.removeprefix(PHASE)).inc(count)
                else:
                    self._counters[event].labels(*labels).inc(count)


class TenantMetrics:
    """What the server counts of its HTTP requests, by alias."""

    def __init__(self, model_name: str, aliases: Iterable[str]) -> None:
        labels, self.model_name = ["model_name", "alias"], model_name
        self.requests = Counter("vllm:dllm_requests", "Requests, served or not.", labels)
        self.refusals = Counter(
            "vllm:dllm_refusals", "Requests that ended in an error.", [*labels, "status"]
        )
        self.prompt_tokens = Counter(
            "vllm:dllm_prompt_tokens", "Tokens of prompts, suffixes and scored texts.", labels
        )
        self.answer_tokens = Counter("vllm:dllm_answer_tokens", "Tokens of answers.", labels)
        self.seconds = Histogram(
            "vllm:dllm_request_seconds", "Time to a served reply's end.", labels, buckets=_SECONDS
        )
        for alias in ("", *aliases):  # a series that starts at 0 shows its first increase
            for series in (self.requests, self.prompt_tokens, self.answer_tokens, self.seconds):
                series.labels(model_name, alias)
            self.refusals.labels(model_name, alias, "400")


class Bill:
    """One request's entries. Tokens are counted as they come, in case its client leaves."""

    def __init__(self, metrics: TenantMetrics) -> None:
        self._metrics, self._arrived = metrics, time.monotonic()
        self._labels = metrics.model_name, ""

    def set_alias(self, alias: str) -> None:
        self._labels = self._metrics.model_name, alias

    def add_prompt_tokens(self, count: int) -> None:
        self._metrics.prompt_tokens.labels(*self._labels).inc(count)

    def add_answer_tokens(self, count: int) -> None:
        self._metrics.answer_tokens.labels(*self._labels).inc(count)

    def close(self, status: int | None) -> None:
        metrics, labels = self._metrics, self._labels
        metrics.requests.labels(*labels).inc()
        if status and status >= 400:
            metrics.refusals.labels(*labels, str(int(status))).inc()
        else:
            metrics.seconds.labels(*labels).observe(time.monotonic() - self._arrived)
