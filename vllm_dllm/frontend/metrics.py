"""The counters that diffusion models add to vLLM's /metrics."""

from collections.abc import Mapping

from prometheus_client import Counter

from vllm_dllm.scheduler.stats import PHASE

EVENTS = {
    "forward_passes": "Forward passes, counted once for each request in them.",
    "rows": "Rows of the real windows in those passes.",
    "tokens": "Tokens that the engine sent out.",
    "uncaptured_passes": "Those of the forward passes in which part of the step had no graph.",
    "remasks": "Tokens that a policy masked again.",
    "verifications": "Passes that verified drafts.",
    "drafts": "Draft tokens under verification.",
    "accepted_drafts": "Draft tokens that verification kept.",
    "guesses": "Later steps that lookahead ran early.",
    "accepted_guesses": "Guesses that proved right, and so cost no pass.",
    "lookahead_rows": "Rows for guesses and for drafts from text, beside the other rows.",
}


class DecodingMetrics:
    def __init__(self, model_name: str) -> None:
        labels = ["model_name", "engine", "policy", "alias"]
        self._model_name = model_name
        self._counters = {
            event: Counter(f"vllm:dllm_{event}", meaning, labels)
            for event, meaning in EVENTS.items()
        }
        self._phases = Counter("vllm:dllm_phase_steps", "Steps by phase.", [*labels, "phase"])

    def record(self, engine: int, counts: Mapping[str, Mapping[str, int]]) -> None:
        """`counts` is keyed by `DecodingParams.stats_key`. Prometheus drops an empty label."""
        for key, events in counts.items():
            policy, _, alias = key.partition("@")
            labels = self._model_name, str(engine), policy, alias
            for event, count in events.items():
                if event.startswith(PHASE):
                    self._phases.labels(*labels, event.removeprefix(PHASE)).inc(count)
                else:
                    self._counters[event].labels(*labels).inc(count)
