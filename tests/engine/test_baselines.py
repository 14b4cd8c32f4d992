"""The policies in examples/baselines, and the parts of the interface that they need."""

import json
import math

import pytest
import torch

from tests.engine.test_lookahead import assert_alike, with_keys
from tests.support import ROOT
from tests.support.baselines import BASELINES, PACKAGE
from tests.support.copies import DREAM, FAST, LLADA, SDAR
from tests.support.engines import Case, engine_on
from tests.support.recorded import recorded_engine_on
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.policies import Field, Policy, top
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing import check_policy
from vllm_dllm.testing.simulator import made_up_model

THEIRS = json.loads((ROOT / "tests/published/samplers/baselines.json").read_bytes())
ENDLESS = {"ignore_eos": True}


pytestmark = pytest.mark.usefixtures("baselines")


@pytest.mark.no_engine
@pytest.mark.parametrize("name", BASELINES)
def test_each_keeps_the_contract_and_imports_only_the_public_interface(name):
    check_policy(name)
    source = (PACKAGE / f"{BASELINES[name].partition(':')[0]}.py").read_text()
    ours = [line for line in source.splitlines() if "vllm_dllm" in line]
    assert all(line.startswith("from vllm_dllm.policies import ") for line in ours)


def test_each_gives_the_tokens_of_its_authors_code_in_as_many_steps(small_copy):
    with engine_on(small_copy(LLADA)) as engine:
        for run in THEIRS["runs"]:
            answers = engine.run([Case(p, 32, run["keys"], ENDLESS) for p in THEIRS["prompts"]])
            assert [list(answer.token_ids) for answer in answers] == run["tokens"], run["keys"]
            assert [len(answer.spec_decode_metrics.frames) for answer in answers] == run["steps"]


@pytest.mark.parametrize("name", [DREAM, SDAR])
def test_graphs_preemption_and_lookahead_change_no_step(small_copy, name):
    keys = {"klass": {"kl_threshold": 0.3, "threshold": 0.5}, "wino": {}, "saber": {}}
    decoding = {"block_length": 8, "policies": list(keys)} | (
        {"canvas": 8} if name == DREAM else {}
    )
    cases = [
        Case([5 + seed] * 9, 36, {"decoding": policy, **own}, ENDLESS | sampling | {"seed": seed})
        for seed, sampling in enumerate([{}, {"temperature": 1.0, "frequency_penalty": 0.5}])
        for policy, own in keys.items()
    ]
    with engine_on(small_copy(name), decoding) as engine:
        alone = [engine.run([case])[0] for case in cases]
    limits = {"num_gpu_blocks_override": 11, "block_size": 16, "max_model_len": 64}
    limits |= {"max_num_seqs": 6, "max_num_batched_tokens": 160, "disable_log_stats": False}
    with recorded_engine_on(small_copy(name), decoding, **limits) as engine:
        assert_alike(cases, engine.run(with_keys(cases, lookahead=2)), alone)
        assert engine.preemptions() > 0
        totals = engine.scheduler.decoding_stats.totals
        assert not any(totals[policy]["uncaptured_passes"] for policy in keys)


class Watcher(Policy):
    """Fills one mask a step, and shows the test what it was told."""

    wants_top_k, wants_divergence = 258, True
    fields = {"last": Field(torch.float32, size=(None, 258))}
    seen = []

    def step(self, block, prediction, options):
        now = torch.zeros_like(block.state.last)
        now.scatter_(2, prediction.top_tokens, prediction.top_probabilities)
        self.seen.append((now, block.state.last, prediction.divergence, block.masked))
        block.state.last = now
        block.commit(top(prediction.confidence, block.masked, 1), prediction.candidate)


@pytest.mark.parametrize("name", [LLADA, FAST])
def test_the_divergence_is_exact_and_only_those_who_ask_hold_memory(small_copy, monkeypatch, name):
    monkeypatch.setitem(BUILT_IN, "watcher", Watcher)
    limits = {"max_num_batched_tokens": 64, "max_model_len": 64, "max_num_seqs": 8}
    with engine_on(small_copy(name), {"block_length": 16}, **limits) as engine:
        memories, watched = engine.runner.denoiser.head.memories, {"decoding": "watcher"}
        free = len(memories._free)
        engine.run([Case([7] * 16, 2, {"decoding": "fixed"})])
        assert len(memories._free) == free

        Watcher.seen.clear()
        penalised = ENDLESS | {"presence_penalty": 1.0}
        engine.run([Case([7] * 16, 16, watched, penalised)])
        (_, _, first, masks), *later = Watcher.seen
        assert (first[masks] == math.inf).all()
        for now, last, divergence, masks in later:
            expected = (torch.xlogy(now, now) - torch.xlogy(now, last)).sum(2)
            torch.testing.assert_close(divergence[masks], expected[masks], atol=1e-3, rtol=1e-3)

        if name == LLADA:  # more of them than the pool has rows for, so some wait
            keys = {"decoding": "klass", "block_length": 32, "kl_threshold": 0.3}
            cases = [Case([first], 32, keys, ENDLESS) for first in range(40, 80)]
            memories._free = memories._free[:64]
            assert engine.tokens(cases[:6]) == [engine.tokens([case])[0] for case in cases[:6]]


@pytest.mark.no_engine
def test_a_field_of_the_wrong_shape_and_an_undeclared_shadow_are_named(monkeypatch):
    class Flat(Watcher):
        wants_top_k, fields = 4, {"likeliest": Field(torch.float32)}

        def step(self, block, prediction, options):
            block.state.likeliest = prediction.top_probabilities

    class Undeclared(Policy):
        def step(self, block, prediction, options):
            block.commit(top(prediction.confidence, block.masked, 1), prediction.candidate)
            block.pending = block.shadowed = block.filled & block.masked.any(1, keepdim=True)

    class Deep(Flat):
        fields = {"likeliest": Field(torch.float32, size=(32, 4))}

        def step(self, block, prediction, options):
            super().step(block, prediction, options)
            block.commit(block.masked, prediction.candidate)

    for policy in (Flat, Undeclared, Deep):
        monkeypatch.setitem(BUILT_IN, policy.__name__.lower(), policy)
    with pytest.raises(
        ValueError, match=r"'likeliest' must have the shape \(2, 8\), not \(2, 8, 4"
    ):
        check_policy("flat")
    with pytest.raises(AssertionError, match="shadow_rows asks for none"):
        check_policy("undeclared")
    check_policy("deep")


@pytest.mark.no_engine
@pytest.mark.parametrize(("shifted", "rows_each"), [(False, 1), (True, 2)])
def test_max_rows_counts_the_shadows(shifted, rows_each):
    def most_rows(verify_from):
        keys = {"decoding": "asrd", "verify_from": verify_from, "max_remasks": 1}
        values = defaults.resolve(keys)
        return defaults.most_rows(values, defaults.layout(values, 10, 8, 100))

    defaults = DecodingDefaults(
        made_up_model(True, shifted), {"decoding": "fixed", "block_length": 8}
    )
    assert most_rows("mask") - most_rows("token") == (2 * 8 - 1) * 8 * rows_each
