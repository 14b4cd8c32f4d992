"""The benchmark compares like with like. Its speeds are not tested."""

import json

import pytest
import torch

from tests.stored import assert_keeps_fields
from tests.support.copies import LLADA, SDAR
from tests.support.engines import FOR_MASKS, Case, engine_on
from tests.support.processes import run_under_interpreter
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.tools.bench import llama_cpp, scoring, shapes, suites
from vllm_dllm.tools.bench.engine import measure_engine
from vllm_dllm.tools.bench.loops import PaddedBatch, measure_loop
from vllm_dllm.tools.bench.measure import Workload, in_own_process
from vllm_dllm.tools.bench.scratch import measure_scratch
from vllm_dllm.tools.cli import bench
from vllm_dllm.tools.cli.main import main

PROMPTS = [list(range(3, 3 + length)) for length in (2, 8, 13)]


@pytest.mark.parametrize(("name", "cache"), [(LLADA, "none"), (LLADA, "dual"), (SDAR, None)])
def test_every_runner_decodes_the_same_tokens(small_copy, name, cache):
    keys = {"decoding": "threshold", "threshold": 0.9, "block_length": 4}
    keys |= {"cache": cache} if cache else {}
    workload = Workload("small", PROMPTS, 12, keys)
    with engine_on(small_copy(name), {"trace": False}) as engine:
        cases = [Case(prompt, 12, keys, {"ignore_eos": True}) for prompt in PROMPTS]
        answers, model = engine.run(cases), engine.defaults.model
        engine.reference(cases[0])
        ours, limit = measure_engine(engine.llm, workload)
    assert ours.tokens == sum(len(answer.token_ids) for answer in answers) == 36
    assert limit.runner == "limit" and limit.seconds > 0
    assert ours.forward_passes == sum(a.spec_decode_metrics.forward_passes for a in answers)
    assert all(0 < share < 1 for share in ours.shares.values()) and len(ours.shares) == 4

    engine.network.lm_head.weight.data[model.tokenizer_size :] = 0  # the loops ban no such id
    batch = PaddedBatch(engine.network, model, PROMPTS, workload)
    assert batch.decode(cached=cache != "none") == [list(a.token_ids) for a in answers]
    alone = measure_loop(engine.network, model, workload, "loop", 1, cache != "none")
    assert alone.tokens == 36 and alone.forward_passes >= ours.forward_passes


@pytest.fixture
def shrunken(monkeypatch):
    """The real shape, small, and every runner in this process."""
    sizes = {"HIDDEN": 128, "MLP": 128, "HEADS": 4, "VOCAB": 512, "END": 510, "MASK": 511}
    for name, size in sizes.items():
        monkeypatch.setattr(shapes, name, size)
    monkeypatch.setattr(suites, "in_own_process", lambda function, *args: function(*args))


@pytest.mark.skipif(not llama_cpp.is_available(), reason="llama.cpp is not installed")
def test_llama_cpp_loads_the_real_shape(shrunken, tmp_path):
    folder = shapes.write_real_shape("llada", 1, tmp_path / "llada")
    workload = Workload("small", [[0] * 32], 32, {"block_length": 32, "tokens_per_step": 1})
    result = llama_cpp.measure_llama_cpp(folder, torch.bfloat16, workload)
    assert (result.tokens, result.rows) == (32, 32 * 64) and result.seconds > 0


def test_the_command_writes_its_results(shrunken, tmp_path, capsys):
    arguments = ["bench", "block-causal", "--layers=1", f"--json={tmp_path}/bench.json"]
    assert main(arguments) == 0 and "ours / this" in capsys.readouterr().out
    written = json.loads((tmp_path / "bench.json").read_bytes())
    assert_keeps_fields(written, "1/bench.json")
    rows = written["rows"]
    assert {row["runner"] for row in rows} == {
        "vllm-dllm",
        "limit",
        "research loop",
        "padded batch",
    }
    for row in rows:  # lookahead may save our engine some
        passes = row["forward_passes"] / row["tokens"]
        assert passes <= 0.5 if row["runner"] in ("vllm-dllm", "limit") else passes == 0.75


def test_the_scoring_suite_times_both_runners(shrunken, monkeypatch, capsys):
    small = scoring._task("small", 8, choices=2, length=4, samples=2)  # of the shrunken vocabulary
    monkeypatch.setattr(scoring, "TASKS", [small])
    monkeypatch.setattr(scoring, "_WARM_UP", small)
    assert main(["bench", "scoring", "--layers=1"]) == 0
    assert "authors' loop" in capsys.readouterr().out


def test_with_no_gpu_its_suite_is_refused_or_left_out(monkeypatch, capsys):
    monkeypatch.setattr(bench, "torch_device", lambda: torch.device("cpu"))
    assert main(["bench", "gpu"]) == 2 and "needs a GPU" in capsys.readouterr().err
    monkeypatch.setattr(bench, "SUITES", ("gpu",))
    assert main(["bench"]) == 0 and "Left out the suite 'gpu'" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="`bench gpu` itself runs there")
def test_the_gpu_suite_runs_on_small_shapes(tmp_path):
    script = f"""
from tests.support.shrunken_gpu_suite import run
assert run("--json={tmp_path}/bench.json") == 1
"""
    run_under_interpreter(script)
    shapes = json.loads((tmp_path / "bench.json").read_bytes())["gpu"]
    upstream = ["vLLM diffusion"]
    assert [list(shape["failures"]) for shape in shapes] == [upstream, upstream, [], upstream]
    assert "need a GPU" in shapes[0]["failures"]["vLLM diffusion"]
    assert [len(shape["ratios"]) for shape in shapes] == [12, 10, 12, 7]
    assert {row["policy"] for row in shapes[0]["rows"] if row["lookahead"]} == set(FOR_MASKS)
    assert {row["policy"] for row in shapes[3]["rows"]} == set(BUILT_IN)
    for shape in shapes[:3]:
        causal = [row for row in shape["rows"] if row["runner"] == "vLLM causal"]
        assert [row["rows_per_pass"] for row in causal] == [1, 2, 1, 2]


@pytest.mark.no_engine
def test_the_sampler_needs_under_256_mib_at_256_requests():
    assert 32 < in_own_process(measure_scratch, torch.float32) < 256
