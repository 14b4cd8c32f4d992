"""The host's time for a pass of 128 requests, and the part of it for which a GPU would wait.

The requests run once for real. Then they run again with the GPU's plans and with no device at all:
each pass is handed the results of the first run. Figures are the best of several such runs.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from vllm_dllm.model_executor.attention.paged import PagedAttention, Shape
from vllm_dllm.model_executor.reporting.output import StepInFlight
from vllm_dllm.model_executor.step.launcher import GraphLauncher
from vllm_dllm.tools.bench.measure import wrapped
from vllm_dllm.tools.engine import running_engine

REQUESTS, ROWS, PREFILLS, PASSES, RUNS = 128, 8192, 3, 20, 60
WORKLOADS: dict[str, dict[str, Any]] = {
    "tiny-sdar": {"decoding": "fixed"},
    "tiny-llada": {"decoding": "asrd", "threshold": 1},
}


def run_passes(llm: Any, keys: dict[str, Any], seconds: dict[str, float]) -> None:
    from vllm import SamplingParams

    engine, rng = llm.llm_engine, random.Random(0)
    params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, extra_args=keys)
    for index in range(REQUESTS):
        prompt = rng.choices(range(400), k=rng.randint(8, 24))
        engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, params)
    for _ in range(PREFILLS):
        engine.step()
    seconds.clear()
    seconds["host"] = -time.perf_counter()
    for _ in range(PASSES):
        engine.step()
    seconds["host"] += time.perf_counter()
    engine.abort_request([str(index) for index in range(REQUESTS)])


def without_a_device(runner: Any) -> GraphLauncher:
    device, attention = torch.device("cpu"), runner.backbone.attention
    shape = Shape(2, 2, 64, attention.kv_cache_spec.block_size, runner.dtype)
    attention.plan = PagedAttention(shape, ROWS, REQUESTS, 64, device, 3, 32, splits_keys=True).plan
    runner.backbone.run = lambda *_: runner.denoiser.head.hidden[:0]
    launcher: Any = GraphLauncher(device)
    launcher.run_next = launcher.read_back = launcher._plans.upload = lambda *_: None
    runner.denoiser.launcher = launcher
    return launcher


def host_milliseconds(llm: Any, keys: dict[str, Any]) -> dict[str, float]:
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

    with wrapped(runner.denoiser.launcher, "results", keep):
        run_passes(llm, keys, seconds)
    launcher, settle = without_a_device(runner), StepInFlight._take_in_results
    with (
        patch.object(
            StepInFlight, "_take_in_results", lambda step: start_idling(stop_idling, settle, step)
        ),
        wrapped(runner.denoiser, "plan", start_idling),
        wrapped(launcher, "upload", stop_idling),
    ):
        for _ in range(RUNS):
            with patch.object(launcher, "results", iter(results).__next__):
                run_passes(llm, keys, seconds)
            runs.append(dict(seconds))
    return {part: 1000 * min(run[part] for run in runs) / PASSES for part in seconds}


def main() -> None:
    limits: dict[str, Any] = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": ROWS}
    for name, keys in WORKLOADS.items():
        with running_engine(name, enable_prefix_caching=False, **limits) as llm:
            torch.set_num_threads(1)
            ms = host_milliseconds(llm, keys)
        print(f"{name}: {ms['host']:.2f} ms a pass, of which a GPU waits for {ms['idle']:.2f}")


if __name__ == "__main__":
    main()
