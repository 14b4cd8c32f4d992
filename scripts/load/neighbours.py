"""How much the heaviest valid requests slow a short one down."""

import asyncio
import random
import time
from statistics import median
from typing import Any

import aiohttp

from scripts.load.client import Body, complete, connect
from scripts.local_server import local_server
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems

MOST_SLOWDOWN = 4
SAMPLES = 15
_ASK = {"model": "model", "prompt": draw_problems(2)[1].prompt}
SHORT = {
    name: _ASK | {"max_tokens": 32, "temperature": 0, "vllm_xargs": {"decoding": name}}
    for name in ("fixed", "threshold")
}
_HEAVY = _ASK | {"temperature": 1, "ignore_eos": True}
# A neighbour feels the width of a pass, not their number, so these take many tokens a step.
_WIDE = {"decoding": "fixed", "cache": "none", "canvas": 1024, "tokens_per_step": 192}
HEAVY: dict[str, dict[str, Body]] = {
    "tiny-llada": {
        "n=16, cache=none, canvas=1024, max_tokens=960": (
            _HEAVY | {"n": 16, "max_tokens": 960, "vllm_xargs": _WIDE | {"block_length": 192}}
        ),
        "max_tokens=1, block_length=1024": (
            _HEAVY | {"max_tokens": 1, "vllm_xargs": {"block_length": 1024, "tokens_per_step": 16}}
        ),
    },
    "tiny-sdar": {
        "n=512, max_tokens=64": (
            _HEAVY
            | {"n": 512, "max_tokens": 64}
            | {"vllm_xargs": {"decoding": "fixed", "tokens_per_step": 8}}
        ),
    },
}


async def _seconds(http: aiohttp.ClientSession, body: Body) -> float:
    started = time.monotonic()
    reply = await complete(http, body)
    if reply.status != 200:
        raise RuntimeError(f"A valid request got status {reply.status}: {reply.error}")
    return time.monotonic() - started


async def _sample(http: aiohttp.ClientSession, samples: dict[str, list[float]]) -> None:
    for name, body in SHORT.items():
        await asyncio.sleep(random.uniform(0, 0.1))  # so as to arrive anywhere in a pass
        samples[name].append(await _seconds(http, body))


async def _beside(http: aiohttp.ClientSession, heavy: Body) -> dict[str, Any]:
    """The short requests keep coming until the heavy one has ended, and it is sent again."""
    alone: dict[str, list[float]] = {name: [] for name in SHORT}
    beside: dict[str, list[float]] = {name: [] for name in SHORT}
    heavy_seconds: list[float] = []

    async def keep_heavy() -> None:
        while not heavy_seconds or len(beside["fixed"]) < SAMPLES:
            heavy_seconds.append(await _seconds(http, heavy))

    for _ in range(SAMPLES // 2):
        await _sample(http, alone)
    task = asyncio.create_task(keep_heavy())
    while not task.done():
        await _sample(http, beside)
    await task
    while len(alone["fixed"]) < SAMPLES:  # on both sides, in case the machine's speed drifts
        await _sample(http, alone)
    return {
        "slowdown": {n: round(median(beside[n]) / median(alone[n]), 2) for n in SHORT},
        "ms alone": {name: round(1000 * median(alone[name])) for name in SHORT},
        "samples": len(beside["fixed"]),
        "seconds for the heavy one": round(median(heavy_seconds), 1),
    }


async def _measure(url: str, model: str) -> dict[str, Any]:
    async with connect(url) as http:
        for body in SHORT.values():
            await _seconds(http, body)
        return {name: await _beside(http, heavy) for name, heavy in HEAVY[model].items()}


def run(model: str) -> tuple[dict[str, Any], list[str]]:
    """Returns the figures, and what went wrong."""
    with local_server(checkpoint_path(model), "--dtype=float32") as server:
        figures = asyncio.run(_measure(server.url, model))
    slow = [name for name, f in figures.items() if max(f["slowdown"].values()) > MOST_SLOWDOWN]
    return figures, [f"too slow beside {name}" for name in slow]
