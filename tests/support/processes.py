"""Other processes, without the long wait for an import of vLLM."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import forkserver

from scripts.local_server import FORK_SERVER
from tests.support.shortcuts import collect_less_garbage, take_shortcuts

FORK = multiprocessing.get_context("fork")


def meanwhile(function) -> Callable:
    """Call `function` in a fork, on another core. Returns a function that waits for its result."""
    ours, theirs = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: theirs.send(function()), daemon=True)
    process.start()
    theirs.close()  # so that a failure there raises EOFError here

    def result():
        with ours:
            return ours.recv()

    return result


def run_in_new_process(script, **environment):
    """It has imported vLLM, and has done nothing else."""
    assert _exit_status(script, environment, FORK_SERVER) == 0


def call_in_bare_process(function, *args):
    """It has imported nothing, so vLLM has chosen no platform there."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=collect_less_garbage) as pool:
        return pool.submit(function, *args).result()


def run_under_interpreter(script, **environment):
    """The same, but Triton's kernels run on the CPU there."""
    assert _interpreter().submit(_exit_status, script, environment).result() == 0


def import_ahead():
    """Start the two processes that those fork from. They import vLLM while other tests run."""
    forkserver.ensure_running()
    _interpreter()


@cache
def _interpreter():
    """Triton reads its variable when it is imported."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    pool.submit(_execute, "import scripts.preload", environment)
    return pool


def _exit_status(script, environment, context=FORK):
    process = context.Process(target=_execute, args=(script, environment))
    process.start()
    process.join()
    return process.exitcode


def _execute(script, environment):
    os.environ |= environment
    take_shortcuts()
    try:
        exec(script, {})
    finally:  # vLLM ends its engine in an exit hook, and this process runs none
        for child in multiprocessing.active_children():
            child.terminate()
