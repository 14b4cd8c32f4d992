"""Seeded property checks of a policy, over random options, prompts and kinds of model."""

import itertools
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import check_option_names
from vllm_dllm.model_executor.recorder import NotCapturable
from vllm_dllm.model_executor.unseeded import UnseededDraw
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Option
from vllm_dllm.policies.registry import policy_class
from vllm_dllm.testing.simulator import NOISY_MODEL, Job, made_up_denoiser, made_up_model, simulate


def check_policy(name: str, seed: int = 0, requests: int = 6) -> None:
    """Raise AssertionError unless the installed policy `name` keeps its contract.

    It must end within its `max_steps`, leave no mask, never touch the prompt or a streamed
    token, and give a request the same steps alone, in a batch and with lookahead. A CUDA graph
    must be able to hold its step, so it must not read a tensor's value into Python.
    """
    check_option_names(name)
    rng, checked = random.Random(seed), 0
    masked = itertools.starmap(made_up_model, itertools.product((True, False), repeat=2))
    for model in (*masked, NOISY_MODEL):
        if model is NOISY_MODEL and checked:  # it is for a policy that takes no other
            break
        family = {"decoding": name, "block_length": rng.choice([4, 8, 12])}
        defaults = DecodingDefaults(model, family)
        jobs = random_jobs(defaults, name, requests, rng)
        if not jobs:  # the policy refuses this kind of model
            continue
        checked += len(jobs)
        _check_capturable(defaults, jobs)
        ahead = simulate(defaults, [_with_lookahead(job, rng.randint(1, 16)) for job in jobs])
        for job, batched, early in zip(jobs, simulate(defaults, jobs), ahead, strict=True):
            assert defaults.model.mask_id not in batched.tokens, f"left a mask, with {job.values}"
            assert [batched] == simulate(defaults, [job]), (
                f"gave other tokens in a batch than alone, with {job.values}"
            )
            assert early == batched, f"took other steps with lookahead, with {job.values}"
    assert checked, "refused every model and every option that was tried"


def _with_lookahead(job: Job, guesses: int) -> Job:
    return replace(job, values={**job.values, "lookahead": guesses})


def _check_capturable(defaults: DecodingDefaults, jobs: list[Job]) -> None:
    denoiser = made_up_denoiser(defaults.model, requests=2, width=8)
    for job in jobs:
        denoiser.add_policy(job.values["decoding"])
        try:
            denoiser.check_seeded(job.values)
            denoiser.check_capturable(job.values)
        except UnseededDraw as reason:
            raise AssertionError(f"{reason}") from reason
        except NotCapturable as reason:
            message = f"{reason}, which a CUDA graph cannot hold, with {job.values}"
            raise AssertionError(message) from reason


def random_jobs(defaults: DecodingDefaults, name: str, count: int, rng: random.Random) -> list[Job]:
    jobs = []
    for _ in range(10 * count):
        keys = {"decoding": name, **random_options(policy_class(name).options, rng)}
        if defaults.model.bidirectional:
            keys["block_length"] = rng.choice([1, 5, 8, 16])
            keys["cache"] = rng.choice(["dual", "prefix", "none"])
            keys["refresh_below"] = rng.choice([0, 0.8])
        # Prompts may hold the mask token.
        prompt = rng.choices(range(defaults.model.tokenizer_size), k=rng.randint(1, 20))
        sampling = Sampling(temperature=rng.choice([0.0, 1.0]), seed=rng.getrandbits(32))
        with suppress(ValueError):
            jobs.append(Job(prompt, rng.randint(1, 24), defaults.resolve(keys), sampling))
    return jobs[:count]


def random_options(declared: Mapping[str, Option], rng: random.Random) -> dict[str, Any]:
    """About half of the options, with the ends of their ranges among the values."""
    keys: dict[str, Any] = {}
    for name, option in declared.items():
        if isinstance(option, Choice):
            keys[name] = rng.choice(option.names)
        elif isinstance(option, Flag):
            keys[name] = rng.random() < 0.5
        elif isinstance(option, Integer | Number) and rng.random() < 0.5:
            low, high = max(option.low, -4), min(option.high, 4 + abs(option.default))
            value = rng.choice([low, high, *(rng.uniform(low, high) for _ in range(6))])
            keys[name] = round(value) if isinstance(option, Integer) else value
    return {name: value for name, value in keys.items() if declared[name].parse(value) is not None}
