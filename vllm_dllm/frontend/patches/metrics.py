"""The patch that exports the engine's counters."""

from functools import wraps
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerManager

from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.frontend.server.metrics import DecodingMetrics


def apply() -> None:
    """Put our logger before vLLM's, so that it takes our counters out of the statistics first.

    A stat logger plugin would override --disable-log-stats for every model. This relies on
    vLLM's `__init__` clearing the registry before ours fill it. Delete it when a logger plugin can
    apply to one model only.
    """
    initialise = StatLoggerManager.__init__

    @wraps(initialise)
    def initialise_with_ours(
        self: StatLoggerManager, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        initialise(self, vllm_config, *args, **kwargs)
        if decoding_defaults(vllm_config):
            self.stat_loggers.insert(0, DecodingMetrics(vllm_config, self.engine_indexes))

    StatLoggerManager.__init__ = initialise_with_ours
