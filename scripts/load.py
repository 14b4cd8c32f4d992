"""Load a server of its own with mixed, dropped and invalid requests: `python -m scripts.load`."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import aiohttp

from scripts.local_server import Server, local_server
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.policies.registry import BUILT_IN

Body = dict[str, Any]
HANG_SECONDS = 300
INVALID: list[Body] = [
    {"vllm_xargs": {"decoding": "best"}},
    {"vllm_xargs": {"decoding": "asrd", "window": 99}},
    {"vllm_xargs": {"decoding": "dico", "density": "NaN"}},
    {"vllm_xargs": {"threshold": [0.5]}},
    {"presence_penalty": 0.5},
    {"prompt_logprobs": 1},
    {"max_tokens": 100_000},
    {"prompt": [10**6]},
]


def _valid_bodies(model: str, count: int) -> list[Body]:
    bidirectional = model == "tiny-llada"
    policies = [name for name in BUILT_IN if name != "s2d2" or not bidirectional]
    rng, bodies = random.Random(0), []
    for problem in draw_problems(count):
        keys: Body = {"decoding": rng.choice(policies)}
        if keys["decoding"] == "fixed":
            keys["tokens_per_step"] = rng.choice([2, 4])
        if bidirectional:  # a sliding canvas grows, so it can be preempted
            keys |= {"block_length": 16, "canvas": 16, "cache": rng.choice(["dual", "prefix"])}
        body = {"model": "model", "prompt": problem.prompt, "max_tokens": 64, "temperature": 0}
        bodies.append(body | {"vllm_xargs": keys})
    return bodies


async def _complete(http: aiohttp.ClientSession, body: Body, drop: bool = False) -> tuple[int, str]:
    async with http.post("/v1/completions", json=body) as response:
        if response.status != 200:
            return response.status, await response.text()
        if not body.get("stream"):
            return 200, (await response.json())["choices"][0]["text"]
        text = ""
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    return 500, str(chunk)
                text += chunk["choices"][0]["text"]
                if drop:
                    response.close()
                    break
        return 200, text


async def _load(server: Server, model: str, requests: int, clients: int) -> dict[str, Any]:
    bodies, rng = _valid_bodies(model, min(200, requests // 5)), random.Random(1)
    outcomes: Counter[str] = Counter()
    memory = []

    async def client(http: aiohttp.ClientSession, numbers: Iterator[int]) -> None:
        for number in numbers:
            if number == requests // 5:
                memory.append(server.resident_mib())
            index, kind = rng.randrange(len(bodies)), {0: "dropped", 5: "invalid"}.get(number % 10)
            body = bodies[index] | {"stream": kind == "dropped" or rng.random() < 0.5}
            body |= rng.choice(INVALID) if kind == "invalid" else {}
            try:
                status, text = await _complete(http, body, drop=kind == "dropped")
            except TimeoutError:
                outcomes["hung"] += 1
                continue
            if status != (400 if kind == "invalid" else 200):
                outcomes[f"unexpected {status}"] += 1
            else:
                outcomes[kind or ("same as alone" if text == alone[index] else "different")] += 1

    timeout = aiohttp.ClientTimeout(total=HANG_SECONDS)
    connector = aiohttp.TCPConnector(limit=clients)
    async with aiohttp.ClientSession(server.url, timeout=timeout, connector=connector) as http:
        alone = [(await _complete(http, body))[1] for body in bodies]
        started, numbers = time.monotonic(), iter(range(requests))
        await asyncio.gather(*(client(http, numbers) for _ in range(clients)))
        seconds = time.monotonic() - started
        await _complete(http, bodies[0])  # the gauges are as of the engine's last step
    await asyncio.sleep(0.5)
    return {
        "outcomes": dict(outcomes),
        "seconds": round(seconds),
        "preemptions": server.metric("vllm:num_preemptions_total"),
        "cache in use": server.metric("vllm:kv_cache_usage_perc"),
        "MiB after warm-up": round(memory[0]),
        "MiB at the end": round(server.resident_mib()),
    }


def run(model: str, requests: int, clients: int) -> tuple[dict[str, Any], list[str]]:
    """Returns the figures, and what went wrong."""
    flags = "--dtype=float32 --max-model-len=256 --num-gpu-blocks-override=40 --max-num-seqs=64"
    with local_server(checkpoint_path(model), "--block-size=16", *flags.split()) as server:
        figures = asyncio.run(_load(server, model, requests, clients))
    faults = [
        kind for kind in figures["outcomes"] if kind not in ("same as alone", "dropped", "invalid")
    ]
    faults += ["no preemption"] * (figures["preemptions"] == 0)
    faults += ["leaked pages"] * (figures["cache in use"] > 0)
    faults += ["memory grew"] * (figures["MiB at the end"] > 1.05 * figures["MiB after warm-up"])
    return figures, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="tiny-sdar")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    args = parser.parse_args()
    if args.requests < 10 or args.clients < 1:
        parser.error("it needs at least 10 requests and one client")
    figures, faults = run(args.model, args.requests, args.clients)
    print(json.dumps(figures, indent=2))
    print(f"FAILED: {', '.join(faults)}" if faults else "Passed.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
