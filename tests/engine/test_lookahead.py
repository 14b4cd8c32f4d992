"""Lookahead changes the count of passes, and nothing else."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.support.copies import DREAM, FAST, LLADA, SDAR
from tests.support.engines import Case, engine_on
from tests.support.grammars import COMPACT, constrained
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problem, draw_problems
from vllm_dllm.model_executor.step.quotas import Costs
from vllm_dllm.policies import Field, Policy, top
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing import check_policy

FLAT, STEEP = {4: 1.0, 200: 1.0}, {4: 1.0, 200: 50.0}  # seconds for a pass of so many rows


class Moody(Policy):
    """Its state outlives blocks, follows the predictions exactly, and reaches its embeddings."""

    fields = {
        "doubt": Field(torch.float32, size=1, outlives_block=True),
        "age": Field(torch.long),
    }

    def embed(self, block, embeds, lookup, options):
        return embeds * (1 + 0.25 * (block.state.age == 2))[..., None]

    def step(self, block, prediction, options):
        state = block.state
        state.doubt = state.doubt + prediction.entropy.sum(1, keepdim=True)
        count = 1 + (state.doubt // 8 % 2).long()
        block.commit(top(prediction.confidence, block.masked, count), prediction.candidate)
        state.age = state.age + block.filled


@pytest.fixture(scope="module", autouse=True)
def moody():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BUILT_IN, "moody", Moody)
        yield


def with_keys(cases, **keys):
    return [replace(case, keys=case.keys | keys) for case in cases]


def passes(answers):
    return sum(answer.spec_decode_metrics.forward_passes for answer in answers)


def steps_of(answer):
    frames = answer.spec_decode_metrics.frames
    return [(frame["start"], frame["phase"], frame["tokens"], frame["marks"]) for frame in frames]


def assert_alike(cases, early, plain):
    for case, ours, theirs in zip(cases, early, plain, strict=True):
        report, expected = ours.spec_decode_metrics, theirs.spec_decode_metrics
        assert (ours.token_ids, report.fixed_at) == (theirs.token_ids, expected.fixed_at)
        assert steps_of(ours) == steps_of(theirs)
        assert (report.drafts, report.remasks) == (expected.drafts, expected.remasks)
        if "logprobs" not in case.sampling:
            continue
        for row, other, token in zip(ours.logprobs, theirs.logprobs, ours.token_ids, strict=True):
            assert row[token].logprob == pytest.approx(other[token].logprob, abs=2e-3)


@pytest.mark.parametrize("name", [LLADA, DREAM, SDAR, FAST])
def test_every_policy_takes_the_same_steps_on_every_kind_of_model(small_copy, name):
    """With logprobs and penalties, under overlap, and in a cache small enough to preempt."""
    limits = {"num_gpu_blocks_override": 40, "block_size": 16, "async_scheduling": True}
    with engine_on(small_copy(name), {"block_length": 4}, max_num_seqs=12, **limits) as engine:
        cases, rng = engine.random_cases(20, seed=21), random.Random(0)
        for case in cases:
            case.sampling |= rng.choice([{}, {"logprobs": 1}, {"frequency_penalty": 0.7}])
            case.keys["lookahead"] = rng.choice([1, 2, 7, 16])
            if case.keys["lookahead"] == 16:  # or a few slow passes would outlast all the others
                case.max_tokens = min(case.max_tokens, 18)
        assert any("logprobs" in case.sampling for case in cases)
        early, plain = engine.run(cases), engine.run(with_keys(cases, lookahead=0))
        engine.assert_idle()
    assert_alike(cases, early, plain)
    for policy in {case.keys["decoding"] for case in cases} - {"asrd"}:
        own = [a for a, case in zip(early, cases, strict=True) if case.keys["decoding"] == policy]
        reports = [answer.spec_decode_metrics for answer in own]
        assert 0 < sum(r.accepted_guesses for r in reports) < sum(r.guesses for r in reports)
    for answer in early:
        report = answer.spec_decode_metrics
        assert report.accepted_guesses == sum(frame["shares_pass"] for frame in report.frames)


@pytest.mark.no_engine
@pytest.mark.parametrize("seed", range(2))
def test_a_stateful_outside_policy_passes_the_shipped_checks(seed):
    check_policy("moody", seed)


@pytest.mark.no_engine
def test_the_shipped_checks_catch_state_that_is_kept_outside_fields(monkeypatch):
    class Counts(Policy):
        def step(self, block, prediction, options):
            self.calls = getattr(self, "calls", 0) + 1
            chosen = top(prediction.confidence, block.masked, 1)
            block.commit(chosen, (prediction.candidate + self.calls) % 20)

    monkeypatch.setitem(BUILT_IN, "counts", Counts)
    with pytest.raises(AssertionError, match="took other steps with lookahead"):
        check_policy("counts", requests=1)


class Toy:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        limits = {"max_num_batched_tokens": 4096, "structured_outputs_config": COMPACT}
        with engine_on(checkpoint_path(cls.name), cls.decoding, **limits, **cls.args) as engine:
            yield engine

    @staticmethod
    def cases(engine, policy, count=12):
        prompts = [engine.llm.get_tokenizer().encode(p.prompt) for p in draw_problems(count)]
        return [Case(prompt, 64, {"decoding": policy}) for prompt in prompts]

    def fewer_passes(self, engine, policy):
        cases = self.cases(engine, policy)
        early, plain = engine.run(with_keys(cases, lookahead=7)), engine.run(cases)
        assert_alike(cases, early, plain)
        return passes(plain) / passes(early)


class TestTinyLlada(Toy):
    name, decoding, args = "tiny-llada", {}, {}

    def test_fixed_takes_a_third_of_the_passes(self, engine):
        assert self.fewer_passes(engine, "fixed") >= 3

    @pytest.mark.parametrize("cache", ["prefix", "none"])
    def test_it_pays_in_every_cache_mode(self, engine, cache):
        cases = with_keys(self.cases(engine, "fixed", 2), cache=cache, block_length=8)
        early, plain = engine.run(with_keys(cases, lookahead=4)), engine.run(cases)
        assert_alike(cases, early, plain)
        assert passes(plain) > 2 * passes(early)


class TestTinySdar(Toy):
    name, decoding, args = "tiny-sdar", {"block_length": 4}, {"async_scheduling": True}

    @pytest.mark.parametrize(
        ("policy", "factor"),
        [("fixed", 3.5), ("threshold", 1.7), ("dico", 1.6), ("s2d2", 1.5), ("asrd", 1.5)],
    )
    def test_each_policy_takes_fewer_passes(self, engine, policy, factor):
        assert self.fewer_passes(engine, policy) >= factor

    def test_s2d2_verifies_one_round_and_drafts_the_next_in_one_pass(self, engine):
        (answer,) = engine.run(with_keys(self.cases(engine, "s2d2", 1), lookahead=1))
        frames = answer.spec_decode_metrics.frames
        shared = [(a["phase"], b["phase"]) for a, b in pairwise(frames) if b["shares_pass"]]
        assert ("verify", "") in shared and len(shared) > len(frames) / 3

    def test_guesses_go_on_while_a_grammar_approves_and_never_past_a_refusal(self, engine):
        prompt = draw_problem("sort", "test", random.Random(0)).prompt
        prompt = engine.llm.get_tokenizer().encode(prompt)
        fitting, misfit = r"Sorted: (\d+, )+\d+\.", r"Sorted: (\d+, ){5}(7, )+\d+\."
        for regex, sampling in ((fitting, {}), (misfit, {"temperature": 1.0})):
            own = sampling | constrained({"regex": regex})
            cases = [Case(prompt, 48, {"decoding": name}, own) for name in ("fixed", "s2d2")]
            early, plain = engine.run(with_keys(cases, lookahead=7)), engine.run(cases)
            assert_alike(cases, early, plain)
            assert passes(plain) > (3 if regex == fitting else 1) * passes(early)

    def test_auto_guesses_only_where_rows_are_cheap_and_guesses_hit(self, engine):
        def guesses_a_pass(seconds, count, policy="fixed", of_guess=0.01):
            quotas.costs = Costs.of(seconds, np.full(8, of_guess))
            answers = engine.run(with_keys(self.cases(engine, policy, count), lookahead="auto"))
            return sum(a.spec_decode_metrics.guesses for a in answers) / passes(answers)

        quotas = engine.runner.denoiser.lookahead.quotas
        measured = quotas.costs
        assert np.isfinite(measured.of_guess[1:6]).all() and (measured.of_pass > 0).all()
        assert guesses_a_pass(FLAT, 1) > 3
        assert guesses_a_pass(STEEP, 1) == guesses_a_pass(FLAT, 1, of_guess=1.0) == 0
        assert guesses_a_pass({4: 1.0, 32: 1.0}, 32) < 0.05  # a full batch, until it drains
        quotas.costs = measured

    def test_rows_are_billed_if_they_were_asked_for_or_gave_a_step(self, engine, monkeypatch):
        totals = engine.scheduler.decoding_stats.totals["threshold"]
        cases = self.cases(engine, "threshold", 1)
        totals.clear()
        costs = Costs.of(FLAT, np.full(8, 0.01))
        monkeypatch.setattr(engine.runner.denoiser.lookahead.quotas, "costs", costs)
        counts = []
        for lookahead in (0, 16, "auto"):
            engine.llm.reset_prefix_cache()
            engine.run(with_keys(cases, lookahead=lookahead))
            counts.append(totals.copy())
            totals.clear()
        plain, asked, unasked = counts
        assert plain["lookahead_rows"] == plain["guesses"] == asked["lookahead_rows"] == 0
        assert unasked["lookahead_rows"] > 0 and asked["rows"] > 2 * plain["rows"]
        assert 0.8 * plain["rows"] < unasked["rows"] <= plain["rows"]
        assert asked["forward_passes"] + asked["accepted_guesses"] == plain["forward_passes"]


def test_under_a_tight_budget_every_real_window_runs_as_it_would_alone():
    limits = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "async_scheduling": False}
    with engine_on(checkpoint_path("tiny-sdar"), {"block_length": 4}, **limits) as engine:
        cases = Toy.cases(engine, "fixed", 4)
        plain, waits = engine.run(cases), []
        for greedy in (0, 16):
            engine.llm.reset_prefix_cache()
            before = engine.scheduler.current_step
            answers = engine.run([*with_keys(cases[:3], lookahead=greedy), cases[3]])
            waits.append(engine.scheduler.current_step - before)
            assert_alike(cases, answers, plain)
    assert waits[1] <= waits[0] and passes(answers[:3]) < passes(plain[:3])
