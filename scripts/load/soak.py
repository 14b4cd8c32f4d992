"""Many clients on a cache that is too small for them, with upsets, and then a SIGTERM."""

import asyncio
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from scripts.load.bodies import ALIASES, INVALID, OVERSIZED, valid_bodies
from scripts.load.client import OPERATORS_KEY, Body, Reply, complete, connect
from scripts.load.upsets import ADAPTERS, Upsets, write_adapters
from scripts.local_server import Server, local_server
from vllm_dllm.checkpoints import checkpoint_path

DISTINCT_REQUESTS = 500
STOP_SECONDS = 30
REQUESTS_BETWEEN_UPSETS = 250
_EXPECTED = {"same as alone", "dropped", "invalid"}
_MOST_EXAMPLES = 5
_KEYS = {alias: f"key-of-{alias}" for alias in ALIASES}


class _Soak:
    def __init__(
        self, server: Server, http: aiohttp.ClientSession, upsets: Upsets, requests: int, seed: int
    ) -> None:
        self.server, self.http, self.upsets, self.requests = server, http, upsets, requests
        self.sent_again: Counter[str] = Counter()
        self.alone: list[tuple[Body, Reply]] = []
        self.outcomes: Counter[str] = Counter()
        self.examples: list[dict[str, Any]] = []
        self.warm_mib = 0.0
        self._rng = random.Random(seed)

    async def answer_alone(self, bodies: list[Body]) -> None:
        for body in bodies:
            reply = await complete(self.http, body)
            if reply.status == 200:
                self.alone.append((body, reply))
            else:
                self._count(f"{reply.status} alone", body, reply)

    async def client(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            if number == self.requests // 5:
                self.warm_mib = self.server.resident_mib()
            if number % (gap := min(REQUESTS_BETWEEN_UPSETS, self.requests // 5)) == gap // 2:
                await asyncio.gather(self.upsets.cause("pause"), self.upsets.cause("adapter"))
            kind = {0: "dropped", 5: "invalid"}.get(number % 10)
            body, alone = self._rng.choice(self.alone)
            body = body | {"stream": kind == "dropped" or self._rng.random() < 0.3}
            key, statuses = None, [400, 413] if kind == "invalid" else [200]
            if kind == "invalid" and number % 50 == 15:
                stranger = next(key for alias, key in _KEYS.items() if alias != body["model"])
                key, statuses = self._rng.choice([("wrong", [401]), (stranger, [404])])
            elif kind == "invalid":
                body |= self._rng.choice(OVERSIZED if number % 100 == 5 else INVALID)
            try:
                reply = await self._complete(body, kind, key or _KEYS.get(body["model"]))
            except (TimeoutError, aiohttp.ClientError) as error:
                self._count("no reply", body, repr(error))
                continue
            if reply.status not in statuses:
                kind = f"unexpected {reply.status}"
            self._count(kind or ("same as alone" if reply == alone else "different"), body, reply)

    async def _complete(self, body: Body, kind: str | None, key: str | None) -> Reply:
        """Send it again only if it failed as an upset that it met should make it fail."""
        while True:
            before = dict(self.upsets.counts)
            reply = await complete(self.http, body, kind == "dropped", key or OPERATORS_KEY)
            if reply.status == 503 or reply.aborted:
                upset, cause = "pause", "aborted by a pause" if reply.aborted else "503 when paused"
            elif reply.status == 400 and "adapter" in reply.error:
                upset, cause = "adapter", "400 with its adapter gone"
            else:
                return reply
            if not self.upsets.happened(upset, before):
                return reply
            self.sent_again[cause] += 1
            await self.upsets.wait_for_the_end(upset)

    def _count(self, outcome: str, body: Body, reply: object) -> None:
        self.outcomes[outcome] += 1
        if outcome not in _EXPECTED and len(self.examples) < _MOST_EXAMPLES:
            example = {
                "outcome": outcome,
                "request": f"{body!s:.1000}",
                "reply": f"{reply!s:.1000}",
            }
            self.examples.append(example)


async def stop_under_load(
    server: Server, http: aiohttp.ClientSession, clients: int = 24
) -> dict[str, Any]:
    """Send SIGTERM while every client waits for a long answer."""
    body = {"model": "model", "prompt": "Sort 2 1.", "max_tokens": 224, "ignore_eos": True}
    body["vllm_xargs"] = {"decoding": "fixed"}
    asks = [body | {"stream": index % 2 == 0} for index in range(clients)]
    waiting = [asyncio.create_task(complete(http, ask)) for ask in asks]
    await asyncio.sleep(1)
    busy, started = sum(not task.done() for task in waiting), time.monotonic()
    os.kill(server.pid, signal.SIGTERM)
    while server.is_running() and time.monotonic() - started < STOP_SECONDS:
        await asyncio.sleep(0.1)
    seconds = time.monotonic() - started
    replied, _ = await asyncio.wait(waiting, timeout=1)
    return {
        "busy clients": busy,
        "clients with no reply": clients - sum(task.exception() is None for task in replied),
        "seconds to exit": None if server.is_running() else round(seconds, 1),
    }


async def _load(
    server: Server, model: str, adapters: Path, requests: int, clients: int, seed: int
) -> dict[str, Any]:
    async with connect(server.url) as http:
        soak = _Soak(server, http, upsets := Upsets(http, adapters), requests, seed)
        await soak.answer_alone(valid_bodies(model, min(DISTINCT_REQUESTS, requests // 5), seed))
        started, numbers = time.monotonic(), iter(range(requests))
        await asyncio.gather(*(soak.client(numbers) for _ in range(clients)))
        seconds = time.monotonic() - started
        await complete(http, soak.alone[0][0])  # the gauges are as of the engine's last step
        await asyncio.sleep(0.5)
        return {
            "outcomes": dict(soak.outcomes),
            "examples of faults": soak.examples,
            "pauses": upsets.counts["pause"] // 2,
            "adapters lost": upsets.counts["adapter"] // 2,
            "sent again": dict(soak.sent_again),
            "seconds": round(seconds),
            "accepted guesses": server.metric("vllm:dllm_accepted_guesses_total"),
            "preemptions": server.metric("vllm:num_preemptions_total"),
            "cache in use": server.metric("vllm:kv_cache_usage_perc"),
            "MiB after warm-up": round(soak.warm_mib),
            "MiB at the end": round(server.resident_mib()),
            "SIGTERM": await stop_under_load(server, http),
        }


def run(model: str, requests: int, clients: int, seed: int = 0) -> tuple[dict[str, Any], list[str]]:
    """Returns the figures, and what went wrong."""
    pages = max(20, 3 * clients // 4)  # a request takes two to six
    aliases = {name: own | {"api_keys": [_KEYS[name]]} for name, own in ALIASES.items()}
    keys = {"aliases": aliases, "application_keys": ["trace_id"]}
    flags = [f"--decoding-config={json.dumps(keys)}", f"--num-gpu-blocks-override={pages}"]
    flags += ["--dtype=float32", "--max-model-len=256", "--block-size=16", "--max-num-seqs=64"]
    flags += ["--enable-lora", "--max-loras=2", "--max-lora-rank=8", "--disable-uvicorn-access-log"]
    flags += [f"--api-key={OPERATORS_KEY}"]
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(model, adapters := Path(folder))
        flags += ["--lora-modules", *(f"{name}={adapters / name}" for name in ADAPTERS)]
        with local_server(checkpoint_path(model), *flags, VLLM_SERVER_DEV_MODE="1") as server:
            figures = asyncio.run(_load(server, model, adapters, requests, clients, seed))
    stop = figures["SIGTERM"]
    checks = {
        "no preemption": figures["preemptions"] == 0,
        "leaked pages": figures["cache in use"] > 0,
        "memory grew": figures["MiB at the end"] > 1.05 * figures["MiB after warm-up"],
        "idle at SIGTERM": stop["busy clients"] == 0,
        "hung after SIGTERM": stop["clients with no reply"] or stop["seconds to exit"] is None,
    }
    faults = [outcome for outcome in figures["outcomes"] if outcome not in _EXPECTED]
    return figures, faults + [fault for fault, found in checks.items() if found]
