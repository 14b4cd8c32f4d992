"""The threads that compile grammars, in place of vLLM's one pool."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.v1.request import Request

from vllm_dllm.scheduler.params import DecodingParams


class Compilers:
    """Slow grammars have threads of their own, so that a small one never waits behind them."""

    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(4, "grammar")
        self._slow = ThreadPoolExecutor(2, "slow-grammar", initializer=_yield_to_other_threads)

    def submit(self, compile_grammar: Callable[..., Any], request: Request, *args: Any) -> Future:
        def compile_if_wanted() -> Any:
            return None if request.is_finished() else compile_grammar(request, *args)

        is_slow = DecodingParams.of(request.sampling_params).slow_grammar
        return (self._slow if is_slow else self._quick).submit(compile_if_wanted)

    def shutdown(self, **options: Any) -> None:
        self._quick.shutdown(**options)
        self._slow.shutdown(**options)


def _yield_to_other_threads() -> None:
    """Give this thread the lowest priority. On Linux that leaves the other threads as they are."""
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
