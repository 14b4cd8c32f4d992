"""A light client of /v1/completions."""

import json
from typing import Any, NamedTuple

import aiohttp

Body = dict[str, Any]
HANG_SECONDS = 300
OPERATORS_KEY = "key-of-the-operator"


class Reply(NamedTuple):
    status: int
    """An error inside a stream gives its own code."""
    choices: dict[int, tuple[str, int]]
    """Each answer's text, and how many logprobs came with it."""
    error: str = ""
    aborted: bool = False


def _bearing(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def connect(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url,
        timeout=aiohttp.ClientTimeout(total=HANG_SECONDS),
        connector=aiohttp.TCPConnector(limit=0),
        headers=_bearing(OPERATORS_KEY),
    )


async def complete(
    http: aiohttp.ClientSession, body: Body, drop: bool = False, key: str = OPERATORS_KEY
) -> Reply:
    """With `drop`, hang up after the first chunk."""
    async with http.post("/v1/completions", json=body, headers=_bearing(key)) as response:
        if response.status != 200:
            return Reply(response.status, {}, await response.text())
        if not body.get("stream"):
            return _join([await response.json()])
        if drop:
            await response.content.readline()
            response.close()
            return Reply(200, {})
        lines = (await response.read()).splitlines()
    return _join([json.loads(line[6:]) for line in lines if line.startswith(b"data: {")])


def _join(chunks: list[Body]) -> Reply:
    choices: dict[int, tuple[str, int]] = {}
    for chunk in chunks:
        if "error" in chunk:
            return Reply(chunk["error"]["code"], {}, str(chunk))
        for choice in chunk["choices"]:
            text, logprobs = choices.get(choice["index"], ("", 0))
            logprobs += len(choice["logprobs"]["tokens"]) if choice.get("logprobs") else 0
            choices[choice["index"]] = text + choice["text"], logprobs
    ends = {choice["finish_reason"] for chunk in chunks for choice in chunk["choices"]}
    return Reply(200, choices, aborted="abort" in ends)
