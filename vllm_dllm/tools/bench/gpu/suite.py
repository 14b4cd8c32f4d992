"""Run every load on one runner of one shape."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from vllm_dllm.tools.bench.gpu.limit import least_seconds, measure_rates
from vllm_dllm.tools.bench.gpu.published import OURS, UPSTREAM, Shape
from vllm_dllm.tools.bench.shapes import write_without_weights
from vllm_dllm.tools.engine import running_engine

GUESSES = 7


@dataclass(frozen=True)
class Scale:
    requests: tuple[int, ...] = (1, 8, 32, 128)
    prompt_length: int = 32
    new_tokens: int = 128
    repeats: int = 3  # of which the median counts, after one to warm up
    matrix_side: int = 16384  # of the product that measures the device


@dataclass(frozen=True)
class PassResult:
    runner: str
    policy: str | None  # None on vLLM's own runners
    sampled: bool
    requests: int
    tokens_per_second: float
    ms_per_pass: float
    rows_per_pass: float
    share_of_limit: float
    busy_share: float | None = None
    lookahead: int = 0


def measure_runner(shape: Shape, runner: str, scale: Scale, dtype: torch.dtype) -> list[PassResult]:
    from vllm.config import SchedulerConfig

    seats = max(scale.requests)
    if runner == UPSTREAM:  # it takes this many or more for "not given", and then allows only 8
        seats = min(seats, SchedulerConfig.DEFAULT_MAX_NUM_SEQS - 1)
    args: dict[str, Any] = shape.engine_args(runner) | {
        "load_format": "dummy",
        "dtype": dtype,
        "max_num_seqs": seats,
        "max_model_len": 2 * (scale.prompt_length + scale.new_tokens),
        "max_num_batched_tokens": 8192,
        "gpu_memory_utilization": 0.8,  # the profiler and the limit's products need room too
        "use_tqdm_on_load": False,
    }
    with TemporaryDirectory() as workspace:
        folder = write_without_weights(shape.config(runner), Path(workspace) / "model")
        with running_engine(str(folder), is_ours=runner == OURS, **args) as llm:
            llm.apply_model(_draw_weights)
            counts = tuple(min(count, seats) for count in scale.requests)
            return _measure_loads(llm, shape, runner, replace(scale, requests=counts))


@torch.no_grad()
def _draw_weights(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that all logits tie, and all rows choose alike."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.02)
        else:
            weight.fill_(0 if "bias" in name else 1)


def _measure_loads(llm: Any, shape: Shape, runner: str, scale: Scale) -> list[PassResult]:
    from vllm_dllm.tools.bench.engine import model_runner
    from vllm_dllm.tools.bench.gpu.passes import Load, busy_seconds_a_pass, run_load

    rates = measure_rates(scale.matrix_side, model_runner(llm).device, llm.model_config.dtype)
    plain = "fixed" if runner == OURS else None
    settings = [(plain, False, 0), (plain, True, 0)]
    if runner == OURS:
        settings += [(policy, False, 0) for policy in shape.policies]
    if runner == OURS and shape.looks_ahead:
        settings += [(policy, False, GUESSES) for policy in (plain, *shape.policies)]

    results = []
    for policy, sampled, lookahead in settings:
        for requests in scale.requests[:1] if lookahead else scale.requests:
            keys = shape.keys(policy) | {"lookahead": lookahead} if policy else None
            load = Load(requests, scale.prompt_length, scale.new_tokens, sampled, keys)
            _warm_up, *runs = (run_load(llm, load) for _ in range(1 + scale.repeats))
            run = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
            sizes = list(run.steady_passes.elements())
            limit = sum(least_seconds(shape.sizes, rates, size) for size in sizes)
            result = PassResult(
                runner,
                policy,
                sampled,
                requests,
                tokens_per_second=run.tokens / run.seconds,
                ms_per_pass=1000 * run.seconds_a_pass,
                rows_per_pass=sum(size.body_rows for size in sizes) / len(sizes),
                share_of_limit=limit / run.steady_seconds,
                lookahead=lookahead,
            )
            results.append((load, result))

    def with_busy_share(load: Load, result: PassResult) -> PassResult:
        busy_ms = 1000 * busy_seconds_a_pass(llm, load)
        return replace(result, busy_share=busy_ms / result.ms_per_pass)

    # Only now, since a process stays slower once it has been profiled.
    return [with_busy_share(load, r) if r.policy == plain else r for load, r in results]
