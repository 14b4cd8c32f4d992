"""The shipped checks, on our policies and on policies that break each rule."""

import random

import pytest
import torch

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.policies import Integer, Policy, top
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing import check_policy
from vllm_dllm.testing.simulator import Job, made_up_model, simulate


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", BUILT_IN)
def test_our_policies_keep_the_contract(name, seed):
    check_policy(name, seed)


class Stalls(Policy):
    def step(self, block, prediction, options):
        block.commit(block.masked & (prediction.confidence > 2), prediction.candidate)


class KeepsMasks(Policy):
    def step(self, block, prediction, options):
        block.commit(block.masked, block.tokens)


class Rewrites(Policy):
    def step(self, block, prediction, options):
        block.commit(top(prediction.confidence, block.masked, 1), prediction.candidate)
        block.tokens = torch.where(block.masked, block.tokens, (block.tokens + 1) % 20)


class Peeks(Policy):
    def step(self, block, prediction, options):
        block.commit(block.masked, (prediction.candidate + len(block.tokens)) % 20)


class ReadsAValue(Policy):
    def step(self, block, prediction, options):
        if block.masked.sum().item():
            block.commit(block.masked, prediction.candidate)


class SizesByValues(Policy):
    def step(self, block, prediction, options):
        block.commit(block.masked, prediction.candidate + 0 * len(block.tokens[block.masked]))


class AssignsANumber(Policy):
    def step(self, block, prediction, options):
        chosen = top(prediction.confidence, block.masked, 1)
        chosen[torch.arange(len(chosen)), block.masked.int().argmax(1)] = True
        block.commit(chosen & block.masked, prediction.candidate)


class Draws(Policy):
    def noise(self, block, prediction):
        return block.uniform()

    def step(self, block, prediction, options):
        block.commit(top(self.noise(block, prediction), block.masked, 1), prediction.candidate)


class DrawsUnseeded(Draws):
    def noise(self, block, prediction):
        return torch.rand_like(prediction.confidence)


class DrawsInPython(Draws):
    def noise(self, block, prediction):
        return prediction.confidence * random.choice([-1, 1])


class TakesOurName(Draws):
    options = {"cache": Integer(1)}


def test_a_policy_draws_from_its_requests_seed(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "draws", Draws)
    check_policy("draws")
    family = {"decoding": "draws", "block_length": 8}
    defaults = DecodingDefaults(made_up_model(False, False), family)
    jobs = [Job([1, 2], 16, defaults.resolve({}), Sampling(seed=seed)) for seed in (0, 0, 1)]
    first, again, other = (run.tokens for run in simulate(defaults, jobs))
    assert first == again != other


def test_an_option_cannot_take_one_of_the_engines_names(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "clashes", TakesOurName)
    defaults = DecodingDefaults(made_up_model(False, False), {"decoding": "fixed"})
    for use in (check_policy, lambda name: defaults.resolve({"decoding": name})):
        with pytest.raises(ValueError, match="an option named cache, and the engine reserves"):
            use("clashes")


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        (DrawsUnseeded, r"draws with torch's rand_like.*block\.uniform"),
        (DrawsInPython, "draws with Python's random"),
        (AssignsANumber, "assigns a Python number by index"),
        (ReadsAValue, "reads a tensor's value into Python, with item, which a CUDA graph cannot"),
        (SizesByValues, "size depends on values"),
        (Stalls, "did not end"),
        (KeepsMasks, "left a mask"),
        (Rewrites, "changed the prompt or a streamed token"),
        (Peeks, "other tokens in a batch"),
    ],
)
def test_the_checks_catch_a_broken_policy(monkeypatch, policy, complaint):
    monkeypatch.setitem(BUILT_IN, "broken", policy)
    with pytest.raises(AssertionError, match=complaint):
        check_policy("broken")


@pytest.mark.parametrize(
    ("keys", "baseline"),
    [
        ({"decoding": "asrd", "guidance": 0, "verify": False, "threshold": 0.9}, "threshold"),
        (
            {"decoding": "asrd", "guidance": 0, "window": 1, "threshold": 0.9},
            "threshold",
        ),
        ({"decoding": "dico", "seed_threshold": 1, "use_margin": False}, "fixed"),
        ({"decoding": "s2d2", "router": "min_span", "min_span": 99}, "threshold"),
    ],
)
def test_a_method_with_its_parts_off_is_its_baseline(keys, baseline):
    family = {"decoding": baseline, "block_length": 8}
    defaults, rng = DecodingDefaults(made_up_model(False, False), family), random.Random(0)
    prompts = [rng.choices(range(28), k=rng.randint(1, 12)) for _ in range(8)]

    def tokens(keys):
        jobs = [Job(prompt, 24, defaults.resolve(keys), Sampling()) for prompt in prompts]
        return [run.tokens for run in simulate(defaults, jobs)]

    assert tokens(keys) == tokens({}) != tokens({"decoding": keys["decoding"]})
