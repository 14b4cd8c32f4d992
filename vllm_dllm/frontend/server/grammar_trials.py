"""Compile each new grammar in a process of its own, before the engine sees it.

The engine compiles on threads, which nothing can stop. A process can be given a limit on its time
and its memory, and ends when its client leaves. Only a grammar that passes reaches the engine.
"""

import asyncio
import hashlib
import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from http import HTTPStatus
from tempfile import TemporaryFile
from typing import Any

from vllm.exceptions import GracefulHTTPError
from vllm.utils.cache import LRUCache

from vllm_dllm.frontend.admission import RequestError
from vllm_dllm.frontend.server import trial_process
from vllm_dllm.frontend.server.trial_process import COMPILED, INVALID, MAX_BYTES, QUICK_SECONDS

_QUICK_AT_ONCE, _SLOW_AT_ONCE, _REMEMBERED, _ATTEMPTS = 4, 2, 4096, 3


class GrammarTrials:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._forker: socket.socket | None = None  # to the process from which trials fork
        self._quick, self._slow = map(asyncio.Semaphore, (_QUICK_AT_ONCE, _SLOW_AT_ONCE))
        self._is_slow: LRUCache[Any, bool | None] = LRUCache(_REMEMBERED)  # None: too slow

    @classmethod
    def of(cls, engine: Any) -> "GrammarTrials":
        """`engine` is an AsyncLLM."""
        if "grammar_trials" not in vars(engine):
            engine.grammar_trials = cls(engine.vllm_config, engine.get_tokenizer())
        return engine.grammar_trials

    def fork_now(self) -> None:
        """Before the first request, since a fork of a busy server could inherit a held lock. Any
        later forker is a new interpreter, which takes seconds to import vLLM."""
        self._forker, theirs = socket.socketpair()
        if os.fork() == 0:
            trial_process.fork_trials(theirs, self._config, self._tokenizer)
        theirs.close()

    def _spawn(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, TemporaryFile() as config:
            pickle.dump(self._config, config)
            config.seek(0)
            command = [sys.executable, "-m", trial_process.__name__, str(theirs.fileno())]
            subprocess.Popen(command, stdin=config, pass_fds=[theirs.fileno()])
        return ours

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
        for _ in range(_ATTEMPTS):
            with suppress(ConnectionError):
                verdict = await self._verdict(grammar, seconds)
                if verdict.startswith(INVALID):
                    raise RequestError(verdict[1:].decode())
                if verdict:
                    return verdict == COMPILED
        raise GracefulHTTPError(
            "The process that tries a new schema or grammar was ended. Send the request again.",
            HTTPStatus.SERVICE_UNAVAILABLE,
        )

    async def _verdict(self, grammar: bytes, seconds: float) -> bytes:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._hand_over(theirs)
            theirs.close()
            reader, writer = await asyncio.open_unix_connection(sock=ours.dup())
        try:
            writer.write(pickle.dumps((grammar, seconds)))
            return await reader.read()
        finally:
            writer.close()

    def _hand_over(self, connection: socket.socket) -> None:
        forker = self._forker = self._forker or self._spawn()
        try:
            socket.send_fds(forker, [b"."], [connection.fileno()])
        except ConnectionError:  # it has died, so the next attempt starts another
            forker.close()
            self._forker = None
            raise
