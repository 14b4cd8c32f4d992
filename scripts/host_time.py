"""The host's time for a step of 128 requests: all but the backbone, the head and the policy.

It counts this thread's CPU time, on one thread, so other work on the machine matters little.
"""

import random
import time
from collections import defaultdict
from typing import Any

import torch

from vllm_dllm.offline.engine import running_engine

REQUESTS, STEPS = 128, 20
WORKLOADS: dict[str, dict[str, Any]] = {
    "tiny-sdar": {"decoding": "fixed"},
    "tiny-llada": {"decoding": "asrd", "threshold": 1},
}


def count_time(owner: Any, method: str, seconds: dict[str, float], part: str) -> None:
    original = getattr(owner, method)

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.thread_time()
        result = original(*args, **kwargs)
        seconds[part] += time.thread_time() - started
        return result

    setattr(owner, method, timed)


def host_milliseconds(llm: Any, keys: dict[str, Any]) -> float:
    from vllm import SamplingParams

    engine, seconds, rng = llm.llm_engine, defaultdict[str, float](float), random.Random(0)
    runner = engine.model_executor.driver_worker.worker.model_runner
    policy = runner.denoiser.runner(keys["decoding"]).policy
    count_time(engine, "step", seconds, "all")
    count_time(runner.model, "forward", seconds, "device")
    count_time(runner.denoiser.head, "_predict", seconds, "device")
    count_time(policy, "step", seconds, "device")
    count_time(policy, "embed", seconds, "device")
    params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, extra_args=keys)
    for index in range(REQUESTS):
        prompt = rng.choices(range(400), k=rng.randint(8, 24))
        engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, params)
    for step in range(3 + STEPS):
        if step == 3:  # the prompts are in
            seconds.clear()
        engine.step()
    return 1000 * (seconds["all"] - seconds["device"]) / STEPS


def main() -> None:
    for name, keys in WORKLOADS.items():
        with running_engine(name, max_num_seqs=REQUESTS, max_num_batched_tokens=8192) as llm:
            torch.set_num_threads(1)
            print(f"{name}, {keys['decoding']}: {host_milliseconds(llm, keys):.1f} ms a step")


if __name__ == "__main__":
    main()
