"""The patch that exports our metrics."""

from functools import wraps
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerManager

from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.frontend.metrics import DecodingMetrics
from vllm_dllm.scheduler.side_channel import take_counts


def apply() -> None:
    """Export our counters, which ride in the scheduler's statistics.

    A stat logger plugin would override --disable-log-stats for every model. This relies on
    vLLM's `__init__` clearing the registry before ours fill it, and on `record` being the first
    reader of `ec_connector_stats`. Delete it when a logger plugin can apply to one model only.
    """
    initialise, record = StatLoggerManager.__init__, StatLoggerManager.record

    @wraps(initialise)
    def initialise_with_ours(
        self: StatLoggerManager, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        initialise(self, vllm_config, *args, **kwargs)
        if decoding_defaults(vllm_config):
            self.decoding_metrics = DecodingMetrics(vllm_config.model_config.served_model_name)

    @wraps(record)
    def record_with_ours(
        self: StatLoggerManager, scheduler_stats: Any, *args: Any, **kwargs: Any
    ) -> None:
        if (counts := take_counts(scheduler_stats)) is not None:
            self.decoding_metrics.record(kwargs.get("engine_idx") or 0, counts)
        record(self, scheduler_stats, *args, **kwargs)

    StatLoggerManager.__init__, StatLoggerManager.record = initialise_with_ours, record_with_ours
