"""The heaviest valid requests of each kind, for the toys with their context of 1,024 tokens."""

import random
from collections.abc import Callable
from typing import NamedTuple

from scripts.load.client import Body
from vllm_dllm.checkpoints.tasks import draw_problems

ASK = {"model": "model", "prompt": draw_problems(2)[1].prompt}
KINDS = ("generation", "scoring", "grammar")


class Heavy(NamedTuple):
    kind: str
    name: str
    body: Callable[[], Body]
    """It is new each time, so that no cache can help."""


def _tokens(length: int) -> list[int]:
    return random.choices(range(20, 200), k=length)


def _generation(name: str, keys: Body, prompts: int = 0, **fields: int) -> Heavy:
    """A neighbour feels the width of a pass, not their number, so these take many tokens a step."""

    def body() -> Body:
        listed = {"prompt": [_tokens(1000) for _ in range(prompts)]} if prompts else {}
        sampling = {"temperature": 1, "ignore_eos": True}
        return ASK | listed | sampling | fields | {"vllm_xargs": {"decoding": "fixed", **keys}}

    return Heavy("generation", name, body)


def _scoring(name: str, pairs: int, length: int, **fields: object) -> Heavy:
    def body() -> Body:
        continuations = [_tokens(length) for _ in range(pairs)]
        return {"prompts": _tokens(8), "continuations": continuations, **fields}

    return Heavy("scoring", name, body)


def _optional_integers(count: int) -> Body:
    prefix = random.randrange(10**6)
    properties = {f"f{prefix}_{index}": {"type": "integer"} for index in range(count)}
    schema = {"type": "object", "properties": properties}
    return ASK | {"max_tokens": 64, "structured_outputs": {"json": schema}}


def _choices(count: int) -> Body:
    names = [f"item {random.randrange(10**6)}" for _ in range(count)]
    return ASK | {"max_tokens": 64, "structured_outputs": {"choice": names}}


def heavy_requests(model: str) -> list[Heavy]:
    if model == "tiny-llada":
        wide = {"cache": "none", "canvas": 1024, "tokens_per_step": 192, "block_length": 192}
        one_block = {"block_length": 1024, "tokens_per_step": 16}
        own = [
            _generation("n=16, cache=none, canvas=1024", wide, n=16, max_tokens=960),
            _generation("max_tokens=1, block_length=1024", one_block, max_tokens=1),
        ]
    else:
        own = [
            _generation("n=1024, max_tokens=64", {"tokens_per_step": 8}, n=1024, max_tokens=64),
            _scoring("1,024 texts of 1,000 tokens, left to right", 1024, 1000),
        ]
    return [
        *own,
        _generation("1,024 prompts of 1,000 tokens", {"tokens_per_step": 8}, 1024, max_tokens=8),
        _scoring("1,000 tokens, samples=2048", 1, 1000, method="bound", samples=2048),
        _scoring("1,024 texts of 16 tokens, samples=128", 1024, 16, method="bound"),
        Heavy("grammar", "4,000 optional integers", lambda: _optional_integers(4000)),
        Heavy("grammar", "a choice of 20,000", lambda: _choices(20_000)),
    ]
