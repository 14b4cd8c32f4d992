"""The GPU path: what can be shown without a GPU, and, with `-m gpu`, the rest."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from importlib.metadata import EntryPoint

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.copies import DREAM, FAST, IDLM, LLADA, LLADA2, NEMOTRON, SDAR
from tests.support.engines import FOR_MASKS, Case, engine_on
from tests.support.gpu_twins import gpu_attention
from tests.support.processes import run_under_interpreter
from tests.support.recorded import cuda_graphs, recorded_engine_on
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.kernels import switches
from vllm_dllm.model_executor import startup
from vllm_dllm.model_executor.compilation import policies as compilation
from vllm_dllm.model_executor.step import adjustments, turns
from vllm_dllm.model_executor.step.head import RESAMPLED
from vllm_dllm.model_executor.step.head import SAMPLED as SAMPLED_ROWS
from vllm_dllm.policies import Flag, registry
from vllm_dllm.policies.fixed import Fixed
from vllm_dllm.scheduler import scheduler
from vllm_dllm.tools.checks.answers import answer_all, compare_answers

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("name", [LLADA, DREAM, SDAR, FAST, NEMOTRON])
def test_recorded_graphs_give_the_reference_under_padding_preemption_and_overlap(small_copy, name):
    wide = name in (LLADA, DREAM)
    limits = {"num_gpu_blocks_override": 11, "block_size": 16, "max_model_len": 128}
    limits |= {"max_num_seqs": 6, "max_num_batched_tokens": 160, "disable_log_stats": False}
    with recorded_engine_on(small_copy(name), {"block_length": 8}, **limits) as engine:
        cases = engine.random_cases(12, seed=7, longest_prompt=12)
        for index, case in enumerate(cases):
            case.max_tokens, case.sampling["ignore_eos"] = 36, True
            if index % 3:  # the others have options for which no graph was captured
                case.keys = {key: case.keys[key] for key in ("decoding", "lookahead")}
                case.keys["tokens_per_step"] = 2
            if index % 4 == 0:
                case.sampling |= {"frequency_penalty": 0.5, "logit_bias": {70: 2.0}}
            if wide:  # only a sliding canvas asks for more pages as it goes
                case.keys |= {"block_length": [8, 4, 12][index % 3], "canvas": 8, "sub_block": 4}
        cases.insert(0, Case([5], 18, {"decoding": "fixed", "lookahead": 16}, {"ignore_eos": True}))
        engine.assert_matches_reference(cases)
        assert engine.preemptions() > 2
        assert engine.calls.tally(engine.runner.denoiser.launcher)["replay"] > 200
        assert sum(t["accepted_guesses"] for t in engine.scheduler.decoding_stats.totals.values())
        engine.assert_idle()


def test_traced_programs_in_the_graphs_give_the_reference(small_copy, monkeypatch):
    """The traces run as they are. tests/unit/test_compilation.py runs Inductor's code for them."""
    monkeypatch.setattr(startup, "compiles_policies", lambda *_: True)
    monkeypatch.setattr(compilation, "compile_or_load", lambda trace, _: trace.graph)
    limits = {"max_num_seqs": 6, "max_num_batched_tokens": 256}
    with recorded_engine_on(small_copy(SDAR), {"policies": "asrd,s2d2"}, **limits) as engine:
        launcher = engine.runner.denoiser.launcher
        assert engine.llm.collective_rpc("uncompiled_programs") == [{}]
        assert len(launcher.compiled) == (4 + 3) * 2 and set(launcher.compiled) < set(
            launcher.graphs
        )
        keys = [{"decoding": name, "lookahead": n} for name in ("asrd", "s2d2") for n in (0, 3, 7)]
        engine.assert_matches_reference([Case([3, 4, 5], 20, own) for own in keys])
        totals = engine.scheduler.decoding_stats.totals
        assert not any(own["uncaptured_passes"] for own in totals.values())


class Picky(Fixed):
    """It refuses its own defaults, and needs two of the head's tables to grow."""

    options = Fixed.options | {"consent": Flag(False)}
    wants_divergence, wants_top_k = True, 3

    def check(self, values):
        if not values["consent"]:
            raise ValueError("Give consent.")


def test_a_policy_that_refuses_its_defaults_moves_nothing_later(small_copy, monkeypatch):
    entry = EntryPoint("picky", f"{__name__}:Picky", "vllm_dllm.policies")
    monkeypatch.setattr(registry, "_installed", lambda: {"picky": entry})
    keys, limits = {"policies": "fixed,picky"}, {"max_num_seqs": 4, "max_model_len": 64}
    with recorded_engine_on(small_copy(LLADA), keys, 64, **limits) as engine:
        first, second = (Case([n] * 5, 8, {"decoding": "fixed"}) for n in (40, 50))
        expected = engine.assert_matches_reference([first])
        picky = Case(first.prompt, 8, {"decoding": "picky", "consent": True})
        engine.assert_matches_reference([picky], expected)
        engine.assert_matches_reference([second])


def test_requests_with_penalties_take_turns_at_the_tables(small_copy, monkeypatch):
    for module in (adjustments, scheduler):
        monkeypatch.setattr(module, "MOST_ADJUSTED", 2)
    monkeypatch.setattr(turns, "TURN", 3)
    limits = {"num_gpu_blocks_override": 14, "block_size": 16, "max_model_len": 64}
    limits |= {"max_num_seqs": 8, "disable_log_stats": False}
    with recorded_engine_on(small_copy(SDAR), {}, 128, **limits) as engine:
        cases = engine.random_cases(8, seed=3, longest_prompt=12)
        for index, case in enumerate(cases[1:]):
            case.max_tokens, bias = 30, {40 + index: 3.0}
            case.sampling |= {"frequency_penalty": 0.7, "repetition_penalty": 1.3}
            case.sampling |= {"logit_bias": bias, "min_tokens": 30}
        engine.assert_matches_reference(cases)
        assert len(engine.runner.denoiser.head.adjustments._seen) == 3 and engine.preemptions()
        engine.assert_idle()


@pytest.fixture(scope="class")
def recorded(small_copy):
    limits = {"max_num_seqs": 128, "max_num_batched_tokens": 2048}
    with recorded_engine_on(small_copy(SDAR), {"trace": False}, **limits) as engine:
        yield engine


def calls_in_steady_passes(engine, cases, passes=2):
    core, tallies = engine.llm.llm_engine, []
    for index, case in enumerate(cases):
        core.add_request(str(index), {"type": "token", "prompt_token_ids": [3]}, case.params())
    for number in range(1 + passes):
        engine.calls.made.clear()
        with engine.calls if number else nullcontext():
            core.step()
        tallies.append(engine.calls.tally(engine.runner.denoiser.launcher))
    core.abort_request([str(index) for index in range(len(cases))])
    engine.assert_idle()
    return tallies[1:]


def test_i_dlm_verifies_and_drafts_in_one_pass_inside_the_graphs(small_copy):
    with recorded_engine_on(small_copy(IDLM), max_num_seqs=4, max_num_batched_tokens=64) as engine:
        sampling = {"ignore_eos": True, "allowed_token_ids": [40, 50], "temperature": 2.0}
        cases = [Case([3] * length, 30, {}, sampling) for length in (1, 5, 9)]
        for tally in calls_in_steady_passes(engine, cases, passes=3):
            assert tally["upload"] == tally["read back"] == 1
            assert set(tally) == {"upload", "read back", "replay", "__getitem__", "__setitem__"}
        engine.assert_matches_reference(cases)
        totals = engine.scheduler.decoding_stats.totals["s2d2"]
        totals.clear()
        report = engine.run(cases[:1])[0].spec_decode_metrics
    assert totals["uncaptured_passes"] == 0
    assert report.forward_passes == 30 - report.accepted_drafts < 20
    # A pass has the last token, at most three drafts, and three masks.
    assert totals["rows"] + totals["lookahead_rows"] <= 7 * report.forward_passes


def steady_cases(count, policies, sampling):
    keys = [{"decoding": policies[i % len(policies)]} for i in range(count)]
    return [Case([3], 40, own, sampling | {"ignore_eos": True}) for own in keys]


class TestSteadyPass:
    SAMPLED = {"temperature": 1.0, "top_p": 0.9}

    @pytest.mark.parametrize(
        ("policies", "most"), [*(([name], 12) for name in FOR_MASKS), (FOR_MASKS, 30)]
    )
    def test_a_few_calls_at_any_size_greedy_or_sampled(self, recorded, policies, most):
        totals = set()
        for count, sampling in ((len(policies), {}), (128, self.SAMPLED), (9, {})):
            cases = steady_cases(count, policies, sampling)
            for tally in calls_in_steady_passes(recorded, cases):
                assert tally["upload"] == tally["read back"] == 1
                assert set(tally) == {"upload", "read back", "replay", "__getitem__", "__setitem__"}
                totals.add(tally.total())
        assert max(totals) <= most
        # Sampled drafts under verification take one more replay of the head.
        assert max(totals) - min(totals) <= ("s2d2" in policies)

    @pytest.mark.parametrize("sampling", [{}, SAMPLED])
    @pytest.mark.parametrize("policy", FOR_MASKS)
    def test_a_guess_adds_only_replays(self, recorded, policy, sampling):
        cases, totals = (
            steady_cases(3, [policy], sampling),
            recorded.scheduler.decoding_stats.totals,
        )
        for case in cases:
            case.keys["lookahead"] = 3
        totals[policy].clear()
        for tally in calls_in_steady_passes(recorded, cases, passes=4):
            assert tally["upload"] == tally["read back"] == 1
            assert set(tally) == {"upload", "read back", "replay", "__getitem__", "__setitem__"}
            assert tally.total() <= 12 + 3 * 3  # to embed, to check and to guess
        assert totals[policy]["guesses"] > 0 == totals[policy]["uncaptured_passes"]

    def test_drafts_from_text_stay_in_the_graphs(self, recorded):
        case = Case([3], 40, {"decoding": "s2d2"}, {"allowed_token_ids": [*range(32, 90)]})
        totals = recorded.scheduler.decoding_stats.totals["s2d2"]
        case.keys["prediction"] = text = recorded.run([case])[0].text
        totals.clear()
        assert recorded.run([case])[0].text == text
        assert (totals["forward_passes"], totals["uncaptured_passes"]) == (1, 0)

    def test_sampled_verification_reads_the_heads_weights_twice(self, recorded, monkeypatch):
        head, products = recorded.runner.denoiser.head, []
        monkeypatch.setattr(head, "slice_rows", 100)
        compute = head.compute_logits
        monkeypatch.setattr(head, "compute_logits", lambda x: products.append(len(x)) or compute(x))
        launch = head.idle_launch(SAMPLED_ROWS | RESAMPLED, 1024, captured=True)
        recorded.runner.builder._run([launch])
        assert products == [1024, 1024]

    def test_biases_and_minimum_lengths_add_no_call(self, recorded):
        plain = calls_in_steady_passes(recorded, steady_cases(1, ["fixed"], {}))
        cases = steady_cases(40, ["fixed"], {"logit_bias": {5: 1.0}, "min_tokens": 30})
        assert calls_in_steady_passes(recorded, cases) == plain

    def test_only_options_past_the_servers_leave_the_graphs(self, recorded):
        totals = recorded.scheduler.decoding_stats.totals["asrd"]
        recorded.run([Case([3], 8, {"decoding": "asrd", "anchors": 4, "threshold": 0.1})])
        assert totals["uncaptured_passes"] == 0
        recorded.run([Case([3], 8, {"decoding": "asrd", "anchors": 200})])
        assert totals["uncaptured_passes"] > 0

    def test_overlap_wastes_no_pass(self, recorded):
        ending = {"logit_bias": {recorded.defaults.model.end_ids[0]: 100}, "min_tokens": 5}
        cases = [Case([3] * 5, 30, {"decoding": "s2d2"}, ending), Case([3], 9, {})]
        for case in cases:
            recorded.calls.made.clear()
            with recorded.calls:
                recorded.run([case])
                recorded.llm.llm_engine.step()
            uploads = recorded.calls.tally(recorded.runner.denoiser.launcher)["upload"]
            assert uploads == len(recorded.reference(case).steps)


def test_a_capture_that_only_measures_returns_its_memory_and_keeps_no_graph(small_copy):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 32}
    with recorded_engine_on(small_copy(SDAR), {"policies": "fixed"}, **limits) as engine:
        launcher = engine.runner.denoiser.launcher
        assert ("inputs", 16) in launcher.graphs
        with cuda_graphs(engine.calls):
            assert engine.runner.capture_model(profile_only=True) == 1 << 20
        assert not launcher.graphs


def test_vllms_dummy_passes_see_the_ids_that_it_drew(small_copy):
    with engine_on(small_copy(SDAR)) as engine, torch.inference_mode():
        engine.runner._dummy_run(32, skip_attn=True, is_profile=True, randomize_inputs=True)
        assert len(engine.model_state.inputs_embeds[:32].unique(dim=0)) > 16


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable)
        if is_new and result.ndim == 3:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_the_profile_reserves_the_policies_worst_case_and_lookups_are_contiguous(small_copy):
    limits = {"max_num_seqs": 24, "max_model_len": 512, "max_num_batched_tokens": 1024}
    with engine_on(small_copy(LLADA), {"trace": False}, **limits) as engine:
        with torch.inference_mode(), LargestTensor() as profiled:
            engine.runner.builder.profile()
        lookups = []
        table = engine.runner.model.model.embed_tokens
        table.register_forward_pre_hook(lambda _, ids: lookups.append(ids[0].is_contiguous()))
        keys = {"decoding": "asrd", "threshold": 0, "probe_direction": "random", "block_length": 4}
        narrow = [Case([3], 4, keys | {"anchors": 256}) for _ in range(23)]
        policy, live = engine.runner.denoiser.runner("asrd").policy, LargestTensor()

        def watched(*args, embed=policy.embed):
            with live:
                return embed(*args)

        policy.embed = watched
        engine.run([Case([3], 500, keys | {"block_length": 500}), *narrow])
        engine.run([Case([3], 4, keys | {"anchors": 1}) for _ in range(3)])
        engine.run([Case([3], 64, keys | {"block_length": 32, "lookahead": 16})] * 8)
    assert 0 < live.largest <= profiled.largest and all(lookups)


def test_the_engine_matches_the_reference_through_the_triton_kernel(small_copy):
    """The GPU's metadata builder and attention kernel, on the host under the interpreter."""
    script = f"""
from tests.support.engines import Case, engine_on
from vllm_dllm.kernels import attention_triton
from vllm_dllm.model_executor.attention import backend as attention
attention_triton.MAX_SPLITS = 2  # the interpreter runs each program in turn
attention.CpuAttentionBuilder = attention.GpuAttentionBuilder
with engine_on({str(small_copy(SDAR))!r}, max_num_seqs=2, max_num_batched_tokens=32) as engine:
    keys = [{{"decoding": "s2d2"}}, {{"decoding": "asrd"}}]
    engine.assert_matches_reference([Case(list(range(18)), 4, k) for k in keys])
    assert isinstance(engine.runner.backbone.kinds[0].attention, attention.GpuAttentionBuilder)
"""
    # vLLM's kernel for that write is compiled, not Triton's.
    run_under_interpreter(script, VLLM_DLLM_DISABLE="fused_write")


@pytest.mark.no_engine
def test_vllm_accepts_our_configuration_for_its_cuda_platform():
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-m", "tests.support.cuda_config", str(checkpoint_path("tiny-sdar"))]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(printed.splitlines()[-1]) == {
        "platform": "cuda",
        "worker": "vllm_dllm.model_executor.worker.DiffusionWorker",
        "graphs": "FULL",
        "graphs at -O0": "NONE",
        "largest graph": 3000,
        "page": 64,
        "async": True,
        "builder": "GpuAttentionBuilder",
        "backend objections": [],
    }


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("mode", ["PIECEWISE", "FULL"])
@pytest.mark.parametrize("name", [DREAM, SDAR, LLADA2])
def test_the_engine_under_graphs_matches_the_reference(small_copy, name, mode):
    graphed = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": mode}}
    with engine_on(small_copy(name), **graphed) as engine:
        engine.assert_matches_reference(engine.random_cases(20, seed=1))


@pytest.mark.parametrize("card", [False, pytest.param(True, marks=[pytest.mark.gpu, needs_gpu])])
@pytest.mark.parametrize("name", [DREAM, SDAR])
def test_bfloat16_through_flash_attention_answers_as_our_kernel_does(small_copy, name, card):
    """Float32 never reaches FlashAttention. With no card, this runs on its dense stand-in."""
    prompts, answers = [{"prompt_token_ids": list(range(40, end))} for end in (41, 59, 140)], []
    for disabled in ("", "flash_attention"):
        os.environ[switches.VARIABLE] = disabled
        args = {"dtype": "bfloat16", "enforce_eager": not card or bool(disabled)}
        attention = nullcontext() if card else gpu_attention()
        with attention, engine_on(small_copy(name), {"block_length": 4}, **args) as own:
            uses_flash = own.runner.backbone.kinds[0].attention.attention.flash is not None
            if not (disabled or uses_flash):
                pytest.skip("this card has no FlashAttention 3 or 4")
            assert uses_flash != bool(disabled)
            answers.append(answer_all(own.llm, prompts, ["fixed", "asrd"], lookahead=2))
    assert not (verdict := compare_answers(*answers, torch.bfloat16)).failed, verdict


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_flash_attention_solves_the_bundled_tasks(name):
    with engine_on(checkpoint_path(name), dtype="bfloat16", enforce_eager=False) as engine:
        tokenizer, problems = engine.llm.get_tokenizer(), draw_problems(40)
        answers = engine.run([Case(tokenizer.encode(p.prompt), 64, {}) for p in problems])
    assert sum(p.accepts(a.text) for p, a in zip(problems, answers, strict=True)) >= 34


@pytest.mark.gpu
@needs_gpu
def test_the_default_start_sizes_the_cache_after_capture(small_copy):
    sized = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.1, "enforce_eager": False}
    with engine_on(small_copy(SDAR), **sized) as engine:
        engine.assert_matches_reference(engine.random_cases(20, seed=1))
