"""How much the heaviest valid requests slow a short one down."""

import asyncio
import json
import random
import sys
import time
from collections.abc import Collection
from statistics import median, quantiles
from typing import Any

import aiohttp

from scripts.load.client import connect
from scripts.load.heavy import ASK, Heavy, heavy_requests
from scripts.load.heavy import KINDS as KINDS
from scripts.local_server import local_server
from vllm_dllm.checkpoints import checkpoint_path

MOST_SLOWDOWN = 3
"""On a bidirectional model a newcomer may also wait for one pass over the whole context, since such
a pass cannot be cut."""
_WHOLE_PASS = {"model": "model", "prompt": [20] * 1023, "max_tokens": 1}
SAMPLES = 16
# A grammar is watched to the end of its answer. The others are steady, and would take minutes.
MOST_SECONDS = {"generation": 8, "scoring": 8, "grammar": 45}
_SHORT = ASK | {"max_tokens": 32, "temperature": 0}
SHORT = {
    "fixed": _SHORT | {"vllm_xargs": {"decoding": "fixed"}},
    "threshold": _SHORT | {"vllm_xargs": {"decoding": "threshold"}},
    "yes or no": _SHORT | {"structured_outputs": {"choice": ["yes", "no"]}},
}
Samples = dict[str, list[float]]


async def _seconds(http: aiohttp.ClientSession, path: str, body: str | None) -> float:
    started, headers = time.monotonic(), {"Content-Type": "application/json"}
    async with http.request("POST" if body else "GET", path, data=body, headers=headers) as reply:
        text = await reply.text()
    if reply.status != 200:
        raise RuntimeError(f"{path} answered a valid request with {reply.status}: {text}")
    return time.monotonic() - started


async def _sample(http: aiohttp.ClientSession, samples: Samples) -> None:
    for name, body in SHORT.items():
        await asyncio.sleep(random.uniform(0, 0.2))  # so as to arrive anywhere in a pass
        samples[name].append(await _seconds(http, "/v1/completions", json.dumps(body)))


async def _seconds_of_a_whole_pass(http: aiohttp.ClientSession) -> float:
    """What a prompt that fills the context adds to a request of one token."""
    seconds = []
    for body in (_WHOLE_PASS, _WHOLE_PASS | {"prompt": [20]}):
        text = json.dumps(body)
        seconds.append(median([await _seconds(http, "/v1/completions", text) for _ in range(7)]))
    return seconds[0] - seconds[1]


async def _beside(
    http: aiohttp.ClientSession, heavy: Heavy, is_bidirectional: bool
) -> dict[str, Any]:
    """The short requests keep coming until the heavy one has ended, or its time is up."""
    before, beside, after = ({name: list[float]() for name in SHORT} for _ in range(3))
    path = "/v1/likelihood" if heavy.kind == "scoring" else "/v1/completions"
    heavy_seconds, health_seconds, first = list[float](), list[float](), json.dumps(heavy.body())

    async def keep_heavy() -> None:
        heavy_seconds.append(await _seconds(http, path, first))
        while True:
            heavy_seconds.append(await _seconds(http, path, json.dumps(heavy.body())))

    async def keep_asking_health() -> None:
        while True:
            health_seconds.append(await _seconds(http, "/health", None))
            await asyncio.sleep(0.1)

    for _ in range(SAMPLES // 2):
        await _sample(http, before)
    deadline = time.monotonic() + MOST_SECONDS[heavy.kind]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_heavy()), group.create_task(keep_asking_health())]
        while len(beside["fixed"]) < SAMPLES or not (heavy_seconds or time.monotonic() > deadline):
            await _sample(http, beside)
        for task in tasks:
            task.cancel()
    await asyncio.sleep(1)  # for the server to drop the heavy one
    for _ in range(SAMPLES // 2):  # on both sides, in case the machine's speed drifts
        await _sample(http, after)

    alone = {name: median(before[name] + after[name]) for name in SHORT}
    wait = await _seconds_of_a_whole_pass(http) if is_bidirectional else 0
    return {
        "limit": {n: round(MOST_SLOWDOWN + wait / alone[n], 2) for n in SHORT},
        "ms of a whole pass": round(1000 * wait),
        "slowdown": {n: round(median(beside[n]) / alone[n], 2) for n in SHORT},
        "90th percentile": {n: round(quantiles(beside[n], n=10)[-1] / alone[n], 1) for n in SHORT},
        "drift of alone": {n: round(median(after[n]) / median(before[n]), 2) for n in SHORT},
        "ms alone": {name: round(1000 * alone[name]) for name in SHORT},
        "samples": len(beside["fixed"]),
        "slowest /health in ms": round(1000 * max(health_seconds)),
        "seconds for the heavy one": round(median(heavy_seconds), 1) if heavy_seconds else None,
    }


async def _measure(url: str, heavies: list[Heavy], is_bidirectional: bool) -> dict[str, Any]:
    async with connect(url) as http:
        await _sample(http, {name: [] for name in SHORT})
        figures = {}
        for heavy in heavies:
            figures[name := f"{heavy.kind}: {heavy.name}"] = await _beside(
                http, heavy, is_bidirectional
            )
            print(name, figures[name]["slowdown"], file=sys.stderr)
        return figures


def run(model: str, kinds: Collection[str] = KINDS) -> tuple[dict[str, Any], list[str]]:
    """Returns the figures, and what went wrong."""
    heavies = [heavy for heavy in heavy_requests(model) if heavy.kind in kinds]
    flags = "--dtype=float32", f"--kv-cache-memory-bytes={256 << 20}"
    with local_server(checkpoint_path(model), *flags) as server:
        figures = asyncio.run(_measure(server.url, heavies, model == "tiny-llada"))
    slow = [
        name
        for name, own in figures.items()
        if any(own["slowdown"][short] > own["limit"][short] for short in SHORT)
    ]
    return figures, [f"too slow beside {name}" for name in slow]
