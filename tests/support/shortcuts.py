"""Waits that check nothing, taken out of a process that starts many engines."""

import gc
import sys
import time
from types import SimpleNamespace

import psutil

GARBAGE_BYTES = 1 << 30
_collect, _resident_after_collection = gc.collect, GARBAGE_BYTES


def collect_less_garbage():
    """vLLM and torch make millions of objects, which each full collection visits."""
    gc.set_threshold(100_000)
    gc.collect = _collect_if_memory_grew  # vLLM asks for ten with each engine


def take_shortcuts():
    if "vllm" not in sys.modules:  # no test here needs it
        return
    from vllm.model_executor.models import registry
    from vllm.transformers_utils import repo_utils

    from vllm_dllm.checkpoints import TOY_ARGUMENTS
    from vllm_dllm.model_executor import costs

    collect_less_garbage()
    # It would import itself again, in a new process, to look at each of its own models.
    registry._run_in_subprocess = lambda look: look()
    # It waits two seconds before it reads a refused config again.
    repo_utils.time = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    costs.REPEATS = 1  # an engine times its passes when it starts
    TOY_ARGUMENTS["kv_cache_memory_bytes"] = 64 << 20  # and it clears its cache


def _collect_if_memory_grew(*_):
    global _resident_after_collection
    if _resident() < _resident_after_collection + GARBAGE_BYTES:
        return _collect(0)
    found = _collect()
    _resident_after_collection = _resident()
    return found


def _resident():
    return psutil.Process().memory_info().rss
