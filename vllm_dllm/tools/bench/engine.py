"""Measure this engine, and its limit: the same matrix products with nothing around them."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import Any

import torch
from vllm import SamplingParams
from vllm.model_executor.layers.linear import LinearBase

from vllm_dllm.tools.bench.measure import (
    PassSize,
    Result,
    Stopwatch,
    Workload,
    now,
    peak_mib,
    reset_peak,
    seconds_of,
    wrapped,
)


def model_runner(llm: Any) -> Any:
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def _serve(
    llm: Any, workload: Workload, after_step: Callable[[], None] | None = None
) -> tuple[int, float, float]:
    """Returns the tokens, the seconds, and the mean seconds to a request's first token. The clock
    stands still during `after_step`."""
    engine = llm.llm_engine
    llm.reset_prefix_cache()
    params = SamplingParams(
        max_tokens=workload.new_tokens,
        temperature=0,
        ignore_eos=workload.to_the_limit,
        extra_args=workload.keys,
    )
    unsent, sent_at, paused = enumerate(workload.prompts), {}, 0.0

    def send(count: int | None) -> None:
        for index, prompt in islice(unsent, count):
            sent_at[str(index)] = perf_counter() - paused
            engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, params)

    started, tokens, waited = now(), 0, 0.0
    send(workload.clients)
    while engine.has_unfinished_requests():
        outputs = engine.step()
        moment = perf_counter() - paused  # a wait for the GPU would end overlap
        if after_step:
            after_step()
            paused = perf_counter() - moment
        waited += sum(moment - sent_at.pop(output.request_id, moment) for output in outputs)
        answers = [output.outputs[0] for output in outputs if output.finished]
        tokens += sum(len(answer.token_ids) for answer in answers)
        send(len(answers))
    return tokens, now() - paused - started, waited / len(workload.prompts)


def measure_lookahead(llm: Any, workload: Workload) -> list[Result]:
    """`auto`, no guess, and for one client seven. They take turns, since a machine drifts."""
    stats = llm.llm_engine.engine_core.engine_core.scheduler.decoding_stats
    totals, runs = stats.totals[workload.keys["decoding"]], defaultdict[Any, list[Result]](list)
    alone = (workload.clients or len(workload.prompts)) == 1
    turns = ["auto", 0, *[7] * alone]
    for lookahead in chain(*(turns[:: (-1) ** turn] for turn in range(workload.repeats))):
        before, keys = totals.copy(), workload.keys | {"lookahead": lookahead}
        measured = _serve(llm, replace(workload, keys=keys))
        added, runner = (
            totals - before,
            "vllm-dllm" if lookahead == "auto" else f"lookahead={lookahead}",
        )
        counts = added["forward_passes"], added["rows"] + added["lookahead_rows"]
        runs[lookahead].append(Result(workload.name, runner, *measured, *counts))
    return [sorted(own, key=lambda r: r.seconds)[len(own) // 2] for own in runs.values()]


def measure_engine(llm: Any, workload: Workload) -> list[Result]:
    """Returns the engine's result, then the limit's."""
    runner, watch = model_runner(llm), Stopwatch()
    short = [prompt[:16] for prompt in workload.prompts[:2]]
    _serve(llm, replace(workload, prompts=short, new_tokens=4))
    stats = llm.llm_engine.engine_core.engine_core.scheduler.decoding_stats
    totals, denoiser = stats.totals[workload.keys["decoding"]], runner.denoiser
    before, limits = totals.copy(), list[float]()

    def time_limit() -> None:
        limits.append(_products_alone(runner, passes_by_size))
        passes_by_size.clear()

    # A shared CPU's speed drifts by more than the gap that we measure, so there each pass is
    # followed at once by its own products. On a GPU, that would end the overlap.
    after_step = time_limit if runner.device.type == "cpu" else None
    with counting_rows(denoiser) as passes_by_size, _timing_parts(runner, watch):
        reset_peak()
        tokens, seconds, first_token = _serve(llm, workload, after_step)
    shares = {part: watch.seconds(part) / seconds for part in ("model", "logits", "policy")}
    shares["host"] = 1 - sum(shares.values())
    added = totals - before
    passes, rows = added["forward_passes"], added["rows"] + added["lookahead_rows"]
    ours = Result(
        workload.name, "vllm-dllm", tokens, seconds, first_token, passes, rows, peak_mib(), shares
    )
    time_limit()
    return [ours, Result(workload.name, "limit", tokens, sum(limits), None, passes, rows)]


@contextmanager
def counting_rows(denoiser: Any) -> Iterator[Counter[PassSize]]:
    passes = Counter[PassSize]()

    def launch(original: Callable[..., None], step: Any, *args: Any) -> None:
        passes[PassSize(len(step.input_ids), len(step.reads.row))] += 1
        original(step, *args)

    with wrapped(denoiser, "launch", launch):
        yield passes


@contextmanager
def _timing_parts(runner: Any, watch: Stopwatch) -> Iterator[None]:
    """Each launch belongs to one part, so it can be timed from outside even as a graph."""
    launcher, predict = runner.denoiser.launcher, runner.denoiser.head._predict
    parts = deque[str]()

    def upload(original: Callable[..., None], launches: Sequence[Any]) -> None:
        parts.append("model")  # the first launch fills the backbone's inputs
        for launch in launches[1:]:
            parts.append("logits" if getattr(launch.program, "func", None) == predict else "policy")
        original(launches)

    with (
        wrapped(launcher, "upload", upload),
        wrapped(launcher, "run_next", lambda run: watch.time(parts.popleft(), run)),
        wrapped(runner.backbone, "run", partial(watch.time, "model")),
    ):
        yield


def _product(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """On a CPU it skips vLLM's dispatch, as the engine does."""
    if hasattr(layer, "cpu_linear"):
        linear, weight = layer.cpu_linear, layer.weight
        return lambda x: linear(x, weight, None)
    return partial(layer.quant_method.apply, layer)


@torch.inference_mode()
def _products_alone(runner: Any, passes_by_size: Counter[PassSize]) -> float:
    """Through the engine's own kernels and weights, so the limit gains all that it gains."""
    layers = [module for module in runner.model.modules() if isinstance(module, LinearBase)]
    body_rows, head_rows = Counter[int](), Counter[int]()
    for size, passes in passes_by_size.items():
        body_rows[size.body_rows] += passes
        head_rows[size.head_rows] += passes
    del head_rows[0]

    def noise(rows: int, width: int) -> torch.Tensor:
        return torch.randn(rows, width, device=runner.device).to(runner.dtype)

    products = [(_product(layer), layer.input_size) for layer in layers]

    def body(inputs: dict[int, torch.Tensor]) -> None:
        for product, width in products:
            product(inputs[width])

    def head(hidden: torch.Tensor) -> None:
        for chunk in hidden.tensor_split(runner.denoiser.head.chunk_count(len(hidden))):
            runner.model.compute_logits(chunk)

    seconds = 0.0
    for rows, passes in body_rows.items():
        inputs = {size: noise(rows, size) for size in {layer.input_size for layer in layers}}
        seconds += passes * seconds_of(partial(body, inputs), repeats=min(passes, 4))
    for rows, passes in head_rows.items():
        hidden = noise(rows, runner.model_state.inputs_embeds_size)
        seconds += passes * seconds_of(partial(head, hidden), repeats=min(passes, 4))
    return seconds
