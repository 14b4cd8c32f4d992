"""The requests of a load. Each has a seed, so that it has one right answer."""

import random
from contextlib import suppress
from typing import Any

from scripts.load.client import Body
from scripts.load.upsets import ADAPTERS
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.decoding.presets import read_preset
from vllm_dllm.policies.options import Choice, Integer, Number, Option
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing.simulator import made_up_model

ALIASES: dict[str, Body] = {
    "careful": {"decoding": "fixed", "tokens_per_step": 4},
    "quick": {"decoding": "threshold", "threshold": 0.7, "max_rows": 10_000},
}
INVALID: list[Body] = [
    {"vllm_xargs": {"decoding": "best"}},
    {"vllm_xargs": {"decoding": "asrd", "window": 99}},
    {"vllm_xargs": {"decoding": "dico", "density": "NaN"}},
    {"vllm_xargs": {"threshold": [0.5]}},
    {"vllm_xargs": {"max_rows": 10**9}},
    {"model": "quick", "vllm_xargs": {}, "n": 1000, "temperature": 1},
    {"vllm_xargs": {"blanks": ["a", -1]}},
    {"use_beam_search": True},
    {"stop": ["\ud800"]},
    {"max_tokens": 100_000},
    {"prompt": [10**6]},
    {"decoding": "fixed"},
    {"best_of": 3},
]
OVERSIZED: list[Body] = [
    {"suffix": "a b " * 750_000},
    {"prediction": {"type": "content", "content": "a b " * 100_000}},
    {"prompt": "a b " * 2_500_000},
    {"stop": ["a" * 100_000]},
    {"bad_words": ["a b " * 100_000]},
    {"structured_outputs": {"choice": [str(number) for number in range(100_000)]}},
    {"n": 10_000, "temperature": 1},
]
_FAST_CACHE: Body = {key: read_preset("fast")[key] for key in ("cache", "refresh_below")}
_NOT_WITH_BLANKS = {"suffix", "prediction", "structured_outputs", "bad_words"}
_NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
# The share of requests with each feature, and the forms that it takes.
_FEATURES: dict[str, tuple[float, list[Body]]] = {
    "sampled": (
        0.4,
        [
            {"temperature": 1},
            {"temperature": 2, "top_k": 5},
            {"temperature": 0.7, "top_p": 0.9},
            {"temperature": 1, "min_p": 0.1},
        ],
    ),
    "several answers": (0.05, [{"temperature": 1, "n": 2}, {"temperature": 1, "n": 4}]),
    "logprobs": (0.1, [{"logprobs": 0}, {"logprobs": 3}]),
    "stops": (0.1, [{"stop": [","]}, {"ignore_eos": True}, {"min_tokens": 1}]),
    "penalties": (
        0.1,
        [{"presence_penalty": 2}, {"frequency_penalty": -2}, {"repetition_penalty": 1.3}],
    ),
    "constraints": (
        0.08,
        [
            {"structured_outputs": {"regex": r"Sorted: \d+(, \d+)*\."}},
            {"structured_outputs": {"choice": ["yes", "no"]}},
            {"structured_outputs": {"json": _NAMED}},
            {"allowed_token_ids": list(range(20, 60))},
            {"bad_words": ["Sorted"]},
        ],
    ),
}


def valid_bodies(model: str, count: int, run_seed: int) -> list[Body]:
    rng, bodies = random.Random(run_seed), []
    for seed, problem in enumerate(draw_problems(count), start=run_seed * count):
        body: Body = {"model": "model", "prompt": problem.prompt, "seed": seed, "temperature": 0}
        body["max_tokens"] = rng.choices([1, 4, 8, 16, 40], [4, 12, 10, 4, 1])[0]
        if seed % 8 == 7:  # it takes another page in each pass, which causes preemptions
            keys = {"decoding": "fixed", "tokens_per_step": 16, "block_length": 16}
            body |= {"max_tokens": 80, "ignore_eos": True}
            body["vllm_xargs"] = keys | ({"canvas": 16} if model == "tiny-llada" else {})
        elif rng.random() < 0.25:  # with the family's defaults for all that the alias leaves
            body |= {"model": rng.choice(list(ALIASES)), "vllm_xargs": {"trace_id": str(seed)}}
        else:
            body["vllm_xargs"] = _decoding_keys(model == "tiny-llada", rng)
            if rng.random() < 0.1:
                body["model"] = rng.choice(ADAPTERS)
            if model == "tiny-llada" and rng.random() < 0.1:
                body["suffix"] = problem.answer[len(problem.answer) // 2 :]
            if rng.random() < 0.1:
                body["prediction"] = {"type": "content", "content": problem.answer}
        for share, forms in _FEATURES.values():
            body |= rng.choice(forms) if rng.random() < share else {}
        if seed % 8 == 3 and not body.keys() & _NOT_WITH_BLANKS:
            body["vllm_xargs"]["blanks"] = [problem.answer[:5], 3, ", and", 4]
            body["max_tokens"] = 40
        bodies.append(body)
    return bodies


def _decoding_keys(bidirectional: bool, rng: random.Random) -> Body:
    unsuited = ("renoise", "s2d2") if bidirectional else ("renoise",)
    name = rng.choice([name for name in BUILT_IN if name not in unsuited])
    keys: Body = {"decoding": name, "lookahead": rng.choice([0, 2, 7, 16, "auto", "auto"])}
    if name == "asrd" and rng.random() < 0.5:
        keys["verify_from"] = "mask"  # it reads shadow rows
    if name == "fixed":
        keys["tokens_per_step"] = rng.choice([4, 8])
    if bidirectional:  # a sliding canvas grows, so it can be preempted
        cache = rng.choice([{}, {}, {"cache": "prefix"}, {"cache": "dual"}, _FAST_CACHE])
        keys |= {"block_length": rng.choice([4, 8, 16]), "canvas": 16, **cache}
    if rng.random() < 0.2:
        options = BUILT_IN[name].options
        edges = {key: rng.choice(_edges(options[key])) for key in rng.sample(sorted(options), 2)}
        usual = {key: option.default for key, option in options.items()}
        with suppress(ValueError):  # two options can contradict each other
            BUILT_IN[name](made_up_model(bidirectional, False)).check(usual | keys | edges)
            keys |= edges
    return keys


def _edges(option: Option) -> list[Any]:
    match option:
        case Number(exclude_low=True):
            return [option.low + 1e-6, option.high]
        case Number() | Integer():
            return [option.low, option.high]
        case Choice():
            return list(option.names)
    return [True, False]
