"""Patches on the way out: reports and metrics."""

from functools import wraps
from typing import Any

from vllm.v1.engine.output_processor import RequestState
from vllm.v1.metrics.loggers import StatLoggerManager

from vllm_dllm.config.engine import decoding_defaults
from vllm_dllm.frontend.metrics import DecodingMetrics
from vllm_dllm.frontend.report import Report
from vllm_dllm.scheduler.stats import KEY


def apply() -> None:
    _attach_reports()
    _export_metrics()


def _attach_reports() -> None:
    """vLLM sends its own record with the engine's last output, which a stop string preempts."""
    make_request_output = RequestState.make_request_output

    @wraps(make_request_output)
    def make_with_report(
        self: RequestState,
        new_token_ids: Any,
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        kv_transfer_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        reported = kv_transfer_params and KEY in kv_transfer_params
        if reported:
            self.spec_decode_metrics = self.spec_decode_metrics or Report()
            self.spec_decode_metrics.extend(
                kv_transfer_params[KEY], self.detokenizer.num_output_tokens()
            )
            kv_transfer_params = None
        usual = new_token_ids, pooling_output, finish_reason, stop_reason, kv_transfer_params
        output = make_request_output(self, *usual, *args, **kwargs)
        if reported and output is not None:
            output.outputs[0].spec_decode_metrics = self.spec_decode_metrics
        return output

    RequestState.make_request_output = make_with_report


def _export_metrics() -> None:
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
        if KEY in (getattr(scheduler_stats, "ec_connector_stats", None) or ()):
            counts = scheduler_stats.ec_connector_stats[KEY]
            scheduler_stats.ec_connector_stats = None
            self.decoding_metrics.record(kwargs.get("engine_idx") or 0, counts)
        record(self, scheduler_stats, *args, **kwargs)

    StatLoggerManager.__init__, StatLoggerManager.record = initialise_with_ours, record_with_ours
