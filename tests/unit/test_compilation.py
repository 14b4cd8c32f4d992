"""The policies' compiled programs against their plain twins. On a CPU, Inductor emits C++."""

import random
from dataclasses import replace

import pytest
import torch
from torch._inductor import cpp_builder
from torch._inductor.codecache import PyCodeCache

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.model_executor.compilation import inductor, policies
from vllm_dllm.model_executor.compilation.policies import PolicyCompiler
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import GraphLauncher
from vllm_dllm.policies.fixed import Fixed
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing.checks import random_jobs
from vllm_dllm.testing.simulator import (
    CONTEXT,
    NOISY_MODEL,
    made_up_denoiser,
    made_up_model,
    simulate,
)

REQUESTS, WIDTH = 12, 8


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


def model_for(name):
    return NOISY_MODEL if name == "renoise" else made_up_model(bidirectional=False, shifted=False)


def graphed_denoiser(name):
    model = model_for(name)
    embeddings = made_up_denoiser(model, REQUESTS, WIDTH).embeddings
    buckets = Buckets.for_graphs(REQUESTS, len(embeddings.inputs) - 1, [WIDTH])
    launcher = GraphLauncher(torch.device("cpu"))
    denoiser = Denoiser(model, embeddings, torch.clone, launcher, buckets, CONTEXT, WIDTH)
    denoiser.add_policy(name)
    return denoiser


def defaults_for(name):
    return DecodingDefaults(model_for(name), {"decoding": name, "block_length": WIDTH})


def compiled_denoiser(name, cache=None, settings=None):
    """And why each program that stays plain does."""
    denoiser, usual = graphed_denoiser(name), [defaults_for(name).resolve({})]
    return denoiser, PolicyCompiler(denoiser, cache).compile(name, settings or usual)


def assert_decodes_as_plain(denoiser, name, jobs):
    """Returns the kinds of compiled program that ran, with their counts of windows."""
    ran, launcher, defaults = set(), denoiser.launcher, defaults_for(name)

    def noting(key, program):
        return lambda: (ran.add((key[0].kind, key[1])), program())

    launcher.compiled = {key: noting(key, run) for key, run in launcher.compiled.items()}
    plain = simulate(defaults, jobs)
    for guesses, count in ((0, len(jobs)), (0, 1), (7, len(jobs)), (2, 3)):
        batch = [replace(job, values={**job.values, "lookahead": guesses}) for job in jobs[:count]]
        assert simulate(defaults, batch, denoiser) == plain[:count]
    return ran


@pytest.mark.parametrize("name", [*BUILT_IN, "klass"])
def test_compiled_programs_take_the_plain_ones_steps_for_random_options(baselines, cache, name):
    jobs = random_jobs(defaults_for(name), name, REQUESTS, random.Random(0))
    jobs = [job for job in jobs if job.values["sub_block"] == WIDTH]
    denoiser, faults = compiled_denoiser(name, cache, [job.values for job in jobs])
    assert faults == {}
    ran = assert_decodes_as_plain(denoiser, name, jobs)
    kinds = ["step", "check", "guess", *["embedding"] * (name == "asrd")]
    assert ran == {(kind, count) for kind in kinds for count in (4, REQUESTS)}


def test_a_second_start_compiles_only_what_has_changed(cache, monkeypatch):
    compiled_denoiser("fixed", cache)
    monkeypatch.setattr(inductor, "compile_trace", lambda _: 1 / 0)
    monkeypatch.setattr(cpp_builder, "run_compile_cmd", lambda *_, **__: 1 / 0)
    PyCodeCache.cache_clear()  # a new process has loaded no module
    denoiser, faults = compiled_denoiser("fixed", cache)
    jobs = random_jobs(defaults_for("fixed"), "fixed", 4, random.Random(1))
    assert faults == {} and assert_decodes_as_plain(denoiser, "fixed", jobs)

    def least_sure_first(self, block, prediction, options, step=Fixed.step):
        step(self, block, replace(prediction, confidence=1 - prediction.confidence), options)

    monkeypatch.setattr(Fixed, "step", least_sure_first)
    reasons = compiled_denoiser("fixed", cache)[1].values()
    assert list(reasons) == ["does not compile: ZeroDivisionError: division by zero"] * 3


def refusing(trace):
    raise RuntimeError("no such\n kernel")


def crashing(trace):
    return lambda *_: [][0]


def wrong(trace):
    for node in trace.graph.graph.find_nodes(op="call_function", target=torch.ops.aten.lt.Tensor):
        node.target = torch.ops.aten.le.Tensor
    trace.graph.recompile()
    return trace.graph


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (refusing, "does not compile: RuntimeError: no such kernel"),
        (crashing, "fails when it is compiled: IndexError: list index out of range"),
        (wrong, "gives other results than its plain twin"),
    ],
)
@pytest.mark.parametrize("kind", ["step", "check", "guess"])
def test_only_a_faulty_program_stays_plain(monkeypatch, compiler, reason, kind):
    """The other programs' traces run as they are, which takes no compiling."""
    kinds = iter(["check", "guess", "step"])

    def compile_or_load(trace, cache):
        return compiler(trace) if next(kinds) == kind else trace.graph

    monkeypatch.setattr(policies, "compile_or_load", compile_or_load)
    denoiser, faults = compiled_denoiser("fixed")
    assert faults == {f"the {kind} of fixed for blocks of {WIDTH}": reason}
    jobs = random_jobs(defaults_for("fixed"), "fixed", 4, random.Random(1))
    ran = assert_decodes_as_plain(denoiser, "fixed", jobs)
    assert {each for each, _ in ran} == {"step", "check", "guess"} - {kind}
