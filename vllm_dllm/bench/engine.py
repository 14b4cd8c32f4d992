"""Measure this engine, and its limit: the same matrix products with nothing around them."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from vllm import SamplingParams
from vllm.model_executor.layers.linear import LinearBase

from vllm_dllm.bench.measure import Result, Stopwatch, Workload, now, peak_mib, reset_peak


def model_runner(llm: Any) -> Any:
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def _serve(llm: Any, workload: Workload) -> tuple[int, float, float]:
    """Returns the tokens, the seconds, and the mean seconds to a request's first token."""
    engine = llm.llm_engine
    llm.reset_prefix_cache()
    params = SamplingParams(
        max_tokens=workload.new_tokens,
        temperature=0,
        ignore_eos=workload.to_the_limit,
        extra_args=workload.keys,
    )
    unsent, sent_at = enumerate(workload.prompts), {}

    def send(count: int | None) -> None:
        for index, prompt in islice(unsent, count):
            sent_at[str(index)] = now()
            engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, params)

    started, tokens, waited = now(), 0, 0.0
    send(workload.clients)
    while engine.has_unfinished_requests():
        outputs, moment = engine.step(), now()
        waited += sum(moment - sent_at.pop(output.request_id, moment) for output in outputs)
        answers = [output.outputs[0] for output in outputs if output.finished]
        tokens += sum(len(answer.token_ids) for answer in answers)
        send(len(answers))
    return tokens, now() - started, waited / len(workload.prompts)


def measure_engine(llm: Any, workload: Workload) -> list[Result]:
    """Returns the engine's result, then the limit's."""
    runner, watch = model_runner(llm), Stopwatch()
    short = [prompt[:16] for prompt in workload.prompts[:2]]
    _serve(llm, replace(workload, prompts=short, new_tokens=4))
    stats = llm.llm_engine.engine_core.engine_core.scheduler.decoding_stats
    totals, denoiser = stats.totals[workload.keys["decoding"]], runner.denoiser
    before, body_rows, head_rows = totals.copy(), Counter[int](), Counter[int]()

    def count_rows(step: Any, *_: Any) -> None:
        body_rows[len(step.input_ids)] += 1
        head_rows[len(step.reads.row)] += 1

    with ExitStack() as timers:
        timers.enter_context(watch.timing(denoiser, "launch", "launch", count_rows))
        timers.enter_context(watch.timing(runner.backbone, "run", "model"))
        # In a graph these parts cannot be told from the host's, and count there.
        timers.enter_context(watch.timing(denoiser.head, "_predict", "logits"))
        policy = denoiser.runner(workload.keys["decoding"]).policy
        timers.enter_context(watch.timing(policy, "step", "policy"))
        timers.enter_context(watch.timing(policy, "embed", "policy"))
        reset_peak()
        tokens, seconds, first_token = _serve(llm, workload)
    shares = {part: watch.seconds(part) / seconds for part in ("model", "logits", "policy")}
    shares["host"] = 1 - sum(shares.values())
    passes, rows = (totals[name] - before[name] for name in ("forward_passes", "rows"))
    ours = Result(
        workload.name, "vllm-dllm", tokens, seconds, first_token, passes, rows, peak_mib(), shares
    )
    limit = _products_alone(runner, body_rows, head_rows)
    return [ours, Result(workload.name, "limit", tokens, limit, None, passes, rows)]


@torch.inference_mode()
def _products_alone(runner: Any, body_rows: Counter[int], head_rows: Counter[int]) -> float:
    """Through the engine's own kernels and weights, so the limit gains all that it gains."""
    layers = [module for module in runner.model.modules() if isinstance(module, LinearBase)]

    def noise(rows: int, width: int) -> torch.Tensor:
        return torch.randn(rows, width, device=runner.device).to(runner.dtype)

    seconds = 0.0
    for rows, passes in body_rows.items():
        inputs = {size: noise(rows, size) for size in {layer.input_size for layer in layers}}
        repeats, started = min(passes, 4), now()
        for layer in layers * repeats:
            layer.quant_method.apply(layer, inputs[layer.input_size])
        seconds += (now() - started) * passes / repeats
    for rows, passes in head_rows.items():
        hidden = noise(rows, runner.model_state.inputs_embeds_size)
        chunks = hidden.tensor_split(runner.denoiser.head.chunk_count(rows))
        repeats, started = min(passes, 4), now()
        for chunk in chunks * repeats:
            runner.model.compute_logits(chunk)
        seconds += (now() - started) * passes / repeats
    return seconds
