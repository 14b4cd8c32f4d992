"""The host's time for a pass of 128 requests, and the part of it for which a GPU would wait.

The requests run once for real. Then they run again with the GPU's plans and with no device at all:
each pass is handed the results of the first run. Figures are the best of several such runs.

A CPU would need minutes to attend over long prompts, so there the backbone's output is noise. Those
prompts share all but their last tokens, so that the prefix cache holds them.
"""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from vllm_dllm.model_executor.attention.paged import PagedAttention, Shape
from vllm_dllm.model_executor.reporting.output import StepInFlight
from vllm_dllm.model_executor.step.launcher import GraphLauncher
from vllm_dllm.tools.bench.measure import wrapped
from vllm_dllm.tools.engine import running_engine

REQUESTS, ROWS, PREFILLS, PASSES, OWN_TOKENS = 128, 8192, 3, 20, 24


class Workload(NamedTuple):
    toy: str
    keys: dict[str, Any]
    shared_tokens: int = 0  # with which every prompt starts
    runs: int = 60


WORKLOADS = {
    "fixed": Workload("tiny-sdar", {"decoding": "fixed"}),
    "asrd": Workload("tiny-llada", {"decoding": "asrd", "threshold": 1, "cache": "dual"}),
    "s2d2-long": Workload("tiny-sdar", {"decoding": "s2d2", "causal_cache": True}, 8000, runs=10),
}


def start_requests(llm: Any, workload: Workload, count: int) -> list[str]:
    from vllm import SamplingParams

    rng, keys = random.Random(0), workload.keys
    params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, extra_args=keys)
    shared = rng.choices(range(400), k=workload.shared_tokens)
    for index in range(count):
        own = rng.choices(range(400), k=rng.randint(8, OWN_TOKENS))
        prompt = {"type": "token", "prompt_token_ids": shared + own}
        llm.llm_engine.add_request(str(index), prompt, params)
    for _ in range(PREFILLS):
        llm.llm_engine.step()
    return [str(index) for index in range(count)]


def run_passes(llm: Any, workload: Workload, seconds: dict[str, float]) -> None:
    engine, names = llm.llm_engine, start_requests(llm, workload, REQUESTS)
    seconds.clear()
    seconds["host"] = -time.perf_counter()
    for _ in range(PASSES):
        engine.step()
    seconds["host"] += time.perf_counter()
    assert len(engine.engine_core.engine_core.scheduler.running) == REQUESTS
    engine.abort_request(names)


def without_a_device(runner: Any) -> GraphLauncher:
    device, attention = torch.device("cpu"), runner.backbone.kinds[0].attention
    shape = Shape(2, 2, 64, attention.kv_cache_spec.block_size, runner.dtype)
    pages = -(-runner.max_model_len // shape.page_size)
    paged = PagedAttention(shape, ROWS, REQUESTS, pages, device, 3, 32, splits_keys=True)
    attention.plan = paged.plan
    runner.backbone.run = lambda *_: runner.denoiser.head.hidden[:0]
    launcher: Any = GraphLauncher(device)
    launcher.run_next = launcher.read_back = launcher._plans.upload = lambda *_: None
    runner.denoiser.launcher = launcher
    return launcher


def host_milliseconds(llm: Any, workload: Workload) -> dict[str, float]:
    """`host` is all of it, and `idle` is `settle`, `plan` and the upload."""
    runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
    results, seconds, runs = [], defaultdict[str, float](float), []

    def keep(read: Callable[[], Any]) -> Any:
        results.append(read())
        return results[-1]

    def start_idling(method: Callable[..., Any], *args: Any) -> Any:
        seconds["idle"] -= time.perf_counter()
        return method(*args)

    def stop_idling(method: Callable[..., Any], *args: Any) -> None:
        method(*args)
        seconds["idle"] += time.perf_counter()

    if workload.shared_tokens:
        hidden = runner.denoiser.head.hidden
        runner.backbone.run = lambda shape, _: torch.randn_like(hidden[: shape.num_tokens])
        llm.llm_engine.abort_request(start_requests(llm, workload, 1))  # it fills the prefix cache
    with wrapped(runner.denoiser.launcher, "results", keep):
        run_passes(llm, workload, seconds)
    launcher, settle = without_a_device(runner), StepInFlight._take_in_results
    with (
        patch.object(
            StepInFlight, "_take_in_results", lambda step: start_idling(stop_idling, settle, step)
        ),
        wrapped(runner.denoiser, "plan", start_idling),
        wrapped(launcher, "upload", stop_idling),
    ):
        for _ in range(workload.runs):
            with patch.object(launcher, "results", iter(results).__next__):
                run_passes(llm, workload, seconds)
            runs.append(dict(seconds))
    return {part: 1000 * min(run[part] for run in runs) / PASSES for part in seconds}


def engine_arguments(workload: Workload) -> dict[str, Any]:
    limits: dict[str, Any] = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": ROWS}
    if workload.shared_tokens:
        return limits | {"hf_overrides": {"max_position_embeddings": ROWS}, "block_size": 64}
    return limits | {"enable_prefix_caching": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, help="one workload in place of all")
    only = parser.parse_args().only
    for name in [only] if only else WORKLOADS:
        workload = WORKLOADS[name]
        with running_engine(workload.toy, **engine_arguments(workload)) as llm:
            torch.set_num_threads(1)
            ms = host_milliseconds(llm, workload)
        print(f"{name}: {ms['host']:.2f} ms a pass, of which a GPU waits for {ms['idle']:.2f}")


if __name__ == "__main__":
    main()
