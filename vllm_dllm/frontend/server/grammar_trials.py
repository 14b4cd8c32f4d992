"""Compile each new grammar in a process of its own, before the engine sees it.

The engine compiles on threads, which nothing can stop. A process can be given a limit on its time
and its memory, and ends when its client leaves. Only a grammar that passes reaches the engine.
"""

import asyncio
import gc
import hashlib
import os
import pickle
import resource
import signal
import socket
import threading
from contextlib import suppress
from typing import Any, NoReturn

import psutil
from vllm.sampling_params import SamplingParams
from vllm.utils.cache import LRUCache
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.request import get_structured_output_key

from vllm_dllm.frontend.admission import RequestError

QUICK_SECONDS = 0.25
"""Of processor time. A grammar that needs more is tried again, in a queue for slow ones."""
MAX_BYTES = 4 << 30
"""Of address space, beyond what the server itself has."""
_QUICK_AT_ONCE, _SLOW_AT_ONCE, _REMEMBERED = 4, 2, 4096
_COMPILED, _INVALID = b"+", b"-"


class GrammarTrials:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        """Call it before the first request. Trials fork from a copy of the server that is made
        now and has one thread, because a fork of a busy server could inherit a held lock."""
        self._forker, theirs = socket.socketpair()
        if os.fork() == 0:
            _fork_trials(theirs, config, tokenizer)
        theirs.close()
        self._quick, self._slow = map(asyncio.Semaphore, (_QUICK_AT_ONCE, _SLOW_AT_ONCE))
        self._is_slow: LRUCache[Any, bool | None] = LRUCache(_REMEMBERED)  # None: too slow

    async def check(self, structured_outputs: Any, seconds: float) -> bool:
        """Returns whether the grammar is slow to compile, or refuses it."""
        grammar = pickle.dumps(structured_outputs)
        key = hashlib.sha256(grammar).digest(), seconds
        if key not in self._is_slow:
            await self._try(key, grammar, seconds)
        if (is_slow := self._is_slow[key]) is None:
            raise RequestError(
                f"The schema or grammar does not compile within max_grammar_seconds, which is "
                f"{seconds:g}, and {MAX_BYTES >> 30} GiB. Make it smaller. Many optional "
                "properties and long counted repeats cost the most."
            )
        return is_slow

    async def _try(self, key: Any, grammar: bytes, seconds: float) -> None:
        """While it waits its turn, another request with this grammar may get the verdict."""
        verdicts, quick_seconds = self._is_slow, min(seconds, QUICK_SECONDS)
        async with self._quick:
            if key not in verdicts and await self._compiles(grammar, quick_seconds):
                verdicts[key] = False
        if key not in verdicts and seconds > quick_seconds:
            async with self._slow:
                if key not in verdicts and await self._compiles(grammar, seconds):
                    verdicts[key] = True
        if key not in verdicts:
            verdicts[key] = None

    async def _compiles(self, grammar: bytes, seconds: float) -> bool:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._forker, [b"."], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            writer.write(pickle.dumps((grammar, seconds)))
            verdict = await reader.read()  # empty if a limit ended the process
        finally:
            writer.close()
        if verdict.startswith(_INVALID):
            raise RequestError(verdict[1:].decode())
        return verdict == _COMPILED


def _fork_trials(server: socket.socket, config: Any, tokenizer: Any) -> NoReturn:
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
                _run_trial(socket.socket(fileno=connections[0]), manager, config, tokenizer)
            os.close(connections[0])
    finally:
        os._exit(0)


def _load_backends(config: Any) -> Any:
    """Each reads the whole vocabulary, which no trial should pay for."""
    manager, chosen = StructuredOutputManager(config), config.structured_outputs_config.backend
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
        return b""
    except Exception as error:  # each backend raises its own kinds
        return _INVALID + f"Invalid structured outputs: {error!s:.2000}".encode(errors="replace")
    return _COMPILED
