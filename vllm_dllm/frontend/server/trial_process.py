"""The processes in which grammars are tried: one that forks, and one for each trial.

A trial answers on its socket with COMPILED, or with INVALID and the reason. Any other text means
that it reached a limit, and silence that something else ended it.
"""

import faulthandler
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

import psutil
from vllm.plugins import load_general_plugins
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.request import get_structured_output_key

from vllm_dllm.scheduler.json_grammars import make_json_strict

QUICK_SECONDS = 0.25
"""Of processor time. A grammar that needs more is tried again, in a queue for slow ones."""
MAX_BYTES = 4 << 30
"""Of address space, beyond what the server itself has."""
COMPILED, INVALID = b"+", b"-"


def fork_trials(server: socket.socket, config: Any, tokenizer: Any) -> NoReturn:
    """Fork one trial for each connection that the server sends, until the server has gone."""
    try:
        gc.disable()  # it would finalise the server's objects, and copy their pages
        signal.set_wakeup_fd(-1)
        for stop in (signal.SIGTERM, signal.SIGINT):  # a draining server still needs trials
            signal.signal(stop, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no trial stays a zombie
        os.closerange(3, server.fileno())
        os.closerange(server.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        manager = None
        while connections := socket.recv_fds(server, 1, 1)[1]:
            manager = manager or _load_backends(config)
            if os.fork() == 0:
                server.close()  # or the server could not tell that this process had died
                _run_trial(socket.socket(fileno=connections[0]), manager, config, tokenizer)
            os.close(connections[0])
    finally:
        os._exit(0)


def _load_backends(config: Any) -> Any:
    """Each reads the whole vocabulary, which no trial should pay for."""
    manager, chosen = StructuredOutputManager(config), config.structured_outputs_config.backend
    make_json_strict(manager)
    for backend in ("xgrammar", "guidance") if chosen == "auto" else (chosen,):
        with suppress(Exception):  # a trial that needs this backend gets the same error
            manager._get_backend(backend)
    return manager


def _run_trial(server: socket.socket, manager: Any, config: Any, tokenizer: Any) -> NoReturn:
    try:
        grammar, seconds = pickle.load(server.makefile("rb"))
        if seconds > QUICK_SECONDS:
            os.nice(19)
        threading.Thread(target=_exit_with_the_client, args=(server,), daemon=True).start()
        most = psutil.Process().memory_info().vms + MAX_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        # The limits end a trial with a signal, and no Python can run then. These write from C.
        faulthandler.enable(server.fileno(), all_threads=False)
        faulthandler.register(signal.SIGPROF, server.fileno(), all_threads=False, chain=True)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        server.sendall(_verdict(pickle.loads(grammar), manager, config, tokenizer))
    finally:
        os._exit(0)


def _exit_with_the_client(server: socket.socket) -> None:
    with suppress(OSError):
        server.recv(1)
    os._exit(0)


def _verdict(structured: Any, manager: Any, config: Any, tokenizer: Any) -> bytes:
    try:
        params = SamplingParams(structured_outputs=structured)
        params.verify(config.model_config, None, config.structured_outputs_config, tokenizer)
        backend = manager._get_backend(structured._backend)
        backend.compile_grammar(*get_structured_output_key(structured))
    except MemoryError:
        return b"out of memory"
    except Exception as error:  # each backend raises its own kinds
        return INVALID + f"Invalid structured outputs: {error!s:.2000}".encode(errors="replace")
    return COMPILED


def main() -> None:
    """In a new interpreter. Its argument is the server's socket, and its input is vLLM's config."""
    load_general_plugins()
    config = pickle.load(sys.stdin.buffer)
    tokenizer = cached_tokenizer_from_config(config.model_config)
    fork_trials(socket.socket(fileno=int(sys.argv[1])), config, tokenizer)


if __name__ == "__main__":
    main()
