"""The patch that clears the KV cache when a diffusion model gets new weights."""

from functools import wraps
from typing import Any

from vllm.v1.engine.core import EngineCore

from vllm_dllm.decoding.defaults import decoding_defaults

_END_AN_UPDATE = ("reload_weights", "finish_weight_update")


def apply() -> None:
    """vLLM clears its cache only in some kinds of pause, and a worker cannot reach the scheduler.

    This relies on an update coming to the workers through here, by name and between two steps.
    Delete it when vLLM tells the scheduler that the weights have changed.
    """
    collective_rpc = EngineCore.collective_rpc

    @wraps(collective_rpc)
    def call_and_clear(self: EngineCore, method: Any, *args: Any, **kwargs: Any) -> Any:
        results = collective_rpc(self, method, *args, **kwargs)
        if method in _END_AN_UPDATE and decoding_defaults(self.vllm_config):
            self.reset_prefix_cache(reset_running_requests=True)
        return results

    EngineCore.collective_rpc = call_and_clear
