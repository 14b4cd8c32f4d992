"""The host's time for a pass of 128 requests, and the part of it for which a GPU would wait.

It counts this thread's CPU time, on one thread, so other work on the machine matters little.
"""

import random
import time
from collections import defaultdict
from typing import Any

import torch

from vllm_dllm.model_executor.attention.paged import PagedAttention, Shape
from vllm_dllm.model_executor.step.launcher import GraphLauncher
from vllm_dllm.offline.engine import running_engine

REQUESTS, STEPS, ROWS = 128, 20, 8192
WORKLOADS: dict[str, dict[str, Any]] = {
    "tiny-sdar": {"decoding": "fixed"},
    "tiny-llada": {"decoding": "asrd", "threshold": 1},
}


class Clock:
    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)

    def count(self, owner: Any, method: str, part: str) -> None:
        original = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.thread_time()
            result = original(*args, **kwargs)
            self.seconds[part] += time.thread_time() - started
            return result

        setattr(owner, method, timed)


def plan_as_on_a_gpu(runner: Any, clock: Clock) -> None:
    """Also make the GPU's attention plan, and copy all plans into one buffer as for an upload."""
    cpu, device = runner.backbone.attention, torch.device("cpu")
    shape, launcher = (
        Shape(2, 2, 64, cpu.kv_cache_spec.block_size, runner.dtype),
        GraphLauncher(device),
    )
    gpu = PagedAttention(shape, ROWS, REQUESTS, 64, device, 3, 32, splits_keys=True)
    clock.count(cpu, "plan", "the CPU's attention")
    plan_on_cpu = cpu.plan

    def plan(*args: Any) -> Any:
        plan_on_cpu(*args)
        return gpu.plan(*args)

    cpu.plan, cpu.load, runner.denoiser.launcher = plan, lambda *_: None, launcher


def host_milliseconds(llm: Any, keys: dict[str, Any]) -> tuple[float, float]:
    """All but the device's work, and then `settle`, `plan` and the upload alone."""
    from vllm import SamplingParams

    from vllm_dllm.model_executor.reporting.output import StepInFlight

    engine, clock, rng = llm.llm_engine, Clock(), random.Random(0)
    runner = engine.model_executor.driver_worker.worker.model_runner
    plan_as_on_a_gpu(runner, clock)
    clock.count(engine, "step", "all")
    clock.count(runner.backbone, "run", "device")
    clock.count(runner.denoiser.launcher, "run_next", "device")
    clock.count(runner.denoiser.launcher, "read_back", "device")
    clock.count(StepInFlight, "_take_in_results", "idle")
    for owner, method in (
        (runner.denoiser, "plan"),
        (runner.backbone, "plan"),
        (runner.denoiser, "launch"),
    ):
        clock.count(owner, method, "idle")
    params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, extra_args=keys)
    for index in range(REQUESTS):
        prompt = rng.choices(range(400), k=rng.randint(8, 24))
        engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, params)
    for step in range(3 + STEPS):
        if step == 3:  # the prompts are in
            clock.seconds.clear()
        engine.step()
    ms = {part: 1000 * seconds / STEPS for part, seconds in clock.seconds.items()}
    elsewhere = ms["device"] + ms["the CPU's attention"]
    return ms["all"] - elsewhere, ms["idle"] - elsewhere


def main() -> None:
    for name, keys in WORKLOADS.items():
        with running_engine(name, max_num_seqs=REQUESTS, max_num_batched_tokens=ROWS) as llm:
            torch.set_num_threads(1)
            host, idle = host_milliseconds(llm, keys)
        print(f"{name}, {keys['decoding']}: {host:.2f} ms a pass, and a GPU waits for {idle:.2f}")


if __name__ == "__main__":
    main()
