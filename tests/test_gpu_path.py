"""The GPU path: what can be shown without a GPU, and, with `-m gpu`, the rest."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.copies import DREAM, LLADA2, SDAR
from tests.engines import Case, engine_on
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.config.decoding import DecodingDefaults
from vllm_dllm.model_executor.step import graphs
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing.checks import random_jobs
from vllm_dllm.testing.simulator import made_up_model, simulate

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def mixed_jobs(per_policy):
    defaults = DecodingDefaults(
        made_up_model(False, False), {"decoding": "fixed", "block_length": 8}
    )
    rng = random.Random(0)
    return defaults, [
        job for name in BUILT_IN for job in random_jobs(defaults, name, per_policy, rng)
    ]


def test_a_policy_step_is_one_graph_with_no_host_read_on_buffers_that_stay_put():
    """Tracing on fake tensors fails at any read of a value. The replay runs none of our code."""
    replays = []

    def record(program, buffers):
        graph = make_fx(program, tracing_mode="fake")(*buffers)
        addresses = [buffer.data_ptr() for buffer in buffers]

        def replay():
            assert [buffer.data_ptr() for buffer in buffers] == addresses
            replays.append(graph)
            return graph(*buffers)

        return replay

    defaults, jobs = mixed_jobs(3)
    assert simulate(defaults, jobs, lambda: record) == simulate(defaults, jobs)
    assert len(replays) > 3 * len(set(replays)) >= 3 * len(BUILT_IN)


def test_shapes_past_the_limit_run_eagerly(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    recorded = []

    def record(program, buffers):
        recorded.append(program)
        return lambda: program(*buffers)

    defaults, jobs = mixed_jobs(3)
    assert simulate(defaults, jobs, lambda: record) == simulate(defaults, jobs)
    assert len(recorded) == len(BUILT_IN)


def test_the_engines_buffers_keep_their_addresses(small_copy):
    with engine_on(small_copy(SDAR)) as engine:
        state, cases = engine.model_state, engine.random_cases(10, seed=0)

        def addresses():
            engine.run(cases)
            tables = [state.denoiser.blocks, *(lane.state for lane in state.denoiser.lanes)]
            tensors = [tensor for table in tables for tensor in table.tensors.values()]
            inputs = state.prepare_dummy_inputs(1, 4)["inputs_embeds"]
            return [tensor.data_ptr() for tensor in (inputs, *tensors)]

        assert addresses() == addresses()


def test_the_engine_matches_the_reference_through_the_triton_kernel(small_copy):
    """The GPU's metadata builder and attention kernel, on the host under the interpreter."""
    script = f"""
from tests.engines import Case, engine_on
from vllm_dllm.model_executor.attention import backend as attention
attention.CpuAttentionBuilder = attention.GpuAttentionBuilder
with engine_on({str(small_copy(SDAR))!r}) as engine:
    keys = [{{"decoding": "s2d2"}}, {{"decoding": "asrd"}}]
    engine.assert_matches_reference([Case(list(range(21)), 6, k) for k in keys])
    (builder,) = engine.worker.model_runner.attn_groups[0][0].metadata_builders
    assert builder.plan.tiles.any()
"""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_vllm_accepts_our_configuration_for_its_cuda_platform():
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-m", "tests.cuda_config", str(checkpoint_path("tiny-sdar"))]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(printed.splitlines()[-1]) == {
        "platform": "cuda",
        "worker": "vllm_dllm.model_executor.worker.DiffusionWorker",
        "graphs": "PIECEWISE",
        "largest graph": 2048,
        "async": False,
        "builder": "GpuAttentionBuilder",
        "backend objections": [],
    }


@pytest.mark.gpu
@needs_gpu
def test_cuda_graphs_give_the_eager_tokens():
    defaults, jobs = mixed_jobs(6)
    eager = simulate(defaults, jobs, device="cuda")
    assert simulate(defaults, jobs, graphs.cuda_recorder, "cuda") == eager


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("mode", ["PIECEWISE", "FULL"])
@pytest.mark.parametrize("name", [DREAM, SDAR, LLADA2])
def test_the_engine_under_graphs_matches_the_reference(small_copy, name, mode):
    graphed = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": mode}}
    with engine_on(small_copy(name), **graphed) as engine:
        engine.assert_matches_reference(engine.random_cases(20, seed=1))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_flash_attention_solves_the_bundled_tasks(name):
    with engine_on(checkpoint_path(name), dtype="bfloat16", enforce_eager=False) as engine:
        tokenizer, problems = engine.llm.get_tokenizer(), draw_problems(40)
        answers = engine.run([Case(tokenizer.encode(p.prompt), 64, {}) for p in problems])
    assert sum(p.accepts(a.text) for p, a in zip(problems, answers, strict=True)) >= 34
