"""Time the passes of one engine, ours or vLLM's own, once every prompt has been read."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from vllm_dllm.tools.bench.engine import counting_rows, model_runner
from vllm_dllm.tools.bench.measure import PassSize, now, wrapped


@dataclass(frozen=True)
class Load:
    requests: int
    prompt_length: int
    new_tokens: int
    sampled: bool
    keys: dict[str, Any] | None  # None for an engine that is not ours


@dataclass(frozen=True)
class Run:
    tokens: int
    seconds: float  # of the whole run
    steady_seconds: float  # from when every request has its first token
    steady_passes: Counter[PassSize]

    @property
    def seconds_a_pass(self) -> float:
        return self.steady_seconds / self.steady_passes.total()


def run_load(llm: Any, load: Load, while_steady: AbstractContextManager[Any] | None = None) -> Run:
    engine, tokens = llm.llm_engine, Counter[str]()

    def step() -> None:
        for output in engine.step():
            if count := len(output.outputs[0].token_ids):
                tokens[output.request_id] += count

    _send(llm, load)
    started = now()
    while len(tokens) < load.requests:
        step()
    with while_steady or nullcontext(), _counting_passes(model_runner(llm)) as passes:
        steady_from = now()
        while engine.has_unfinished_requests():
            step()
        ended = now()
    return Run(tokens.total(), ended - started, ended - steady_from, passes)


def _send(llm: Any, load: Load) -> None:
    llm.reset_prefix_cache()
    params = SamplingParams(
        max_tokens=load.new_tokens,
        temperature=1.0 if load.sampled else 0.0,
        top_p=0.95 if load.sampled else 1.0,
        ignore_eos=True,
        output_kind=RequestOutputKind.DELTA,
        extra_args=load.keys,
    )
    rng, ordinary_ids = random.Random(0), range(llm.model_config.get_vocab_size() - 2)
    for index in range(load.requests):
        ids = rng.choices(ordinary_ids, k=load.prompt_length)
        llm.llm_engine.add_request(str(index), {"type": "token", "prompt_token_ids": ids}, params)


@contextmanager
def _counting_passes(runner: Any) -> Iterator[Counter[PassSize]]:
    if hasattr(runner, "denoiser"):  # its scheduler knows only the most rows that a pass may use
        with counting_rows(runner.denoiser) as passes:
            yield passes
        return
    passes = Counter[PassSize]()

    def execute(original: Callable[..., Any], scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if rows := scheduled.total_num_scheduled_tokens:
            passes[PassSize(rows, rows)] += 1
        return original(scheduled, *args, **kwargs)

    with wrapped(runner, "execute_model", execute):
        yield passes


def busy_seconds_a_pass(llm: Any, load: Load) -> float:
    """How long the device works. The profiler slows the host, so its run gives only this."""
    kind = model_runner(llm).device.type.upper()
    profiler = torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)])
    run = run_load(llm, load, while_steady=profiler)
    assert profiler.profiler and profiler.profiler.kineto_results
    spans = [
        (event.start_ns(), event.start_ns() + event.duration_ns())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type().name == kind and not event.is_user_annotation()
    ]
    return covered(spans) / 1e9 / run.steady_passes.total()


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union. Kernels on different streams overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
