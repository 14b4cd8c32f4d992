"""Other processes, without the long wait for an import of vLLM."""

import multiprocessing
import os
from collections.abc import Callable

from scripts.local_server import FORK_SERVER


def meanwhile(function) -> Callable:
    """Call `function` in a fork, on another core. Returns a function that waits for its result."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe(duplex=False)
    process = fork.Process(target=lambda: theirs.send(function()), daemon=True)
    process.start()
    theirs.close()  # so that a failure there raises EOFError here

    def result():
        with ours:
            return ours.recv()

    return result


def _execute(script, environment):
    os.environ |= environment
    exec(script, {})


def run_in_new_process(script, **environment):
    """It has imported vLLM, and has done nothing else."""
    process = FORK_SERVER.Process(target=_execute, args=(script, environment))
    process.start()
    process.join()
    assert process.exitcode == 0
