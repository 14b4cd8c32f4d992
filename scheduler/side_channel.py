"""How our data rides from the engine to the front end, inside vLLM's own messages.

Those have no field for a plugin. Two fields belong to vLLM's transfer connectors, which diffusion
models refuse, so they carry ours. The front end takes our data out before vLLM reads them.
"""

from typing import Any

_KEY = "vllm_dllm"
ADAPTER_REFUSAL = "The LoRA adapter cannot be served: "
"""Starts the error for an unfit adapter. Only the text of a worker's error reaches the server,
which tells a refusal from a crash by these words."""

Counts = dict[str, dict[str, int]]


def send_report(output: Any, news: dict[str, Any]) -> None:
    """`output` is an EngineCoreOutput, and `news` is what its request's report gains."""
    output.kv_transfer_params = {_KEY: news}


def received_report(kv_transfer_params: dict[str, Any] | None) -> dict[str, Any] | None:
    return kv_transfer_params.get(_KEY) if kv_transfer_params else None


def send_counts(scheduler_stats: Any, counts: Counts) -> None:
    scheduler_stats.ec_connector_stats = {_KEY: counts}


def take_counts(scheduler_stats: Any) -> Counts | None:
    carried = getattr(scheduler_stats, "ec_connector_stats", None)
    if not carried or _KEY not in carried:
        return None
    scheduler_stats.ec_connector_stats = None
    return carried[_KEY]
