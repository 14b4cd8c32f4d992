"""Run the `gpu` suite of `bench`, and print two tables for each shape."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from vllm_dllm.tools.bench.gpu.published import SHAPES
from vllm_dllm.tools.bench.gpu.ratios import SHAPE_WITH_GOALS, Ratio, ratios_of
from vllm_dllm.tools.bench.gpu.suite import PassResult, Scale, measure_runner
from vllm_dllm.tools.bench.measure import in_own_process
from vllm_dllm.tools.tables import print_table


def run_shape(name: str, layers: int | None, dtype: torch.dtype, scale: Scale) -> dict[str, Any]:
    """Returns its record. A runner that fails, as on a card too small for it, stops no other."""
    shape = SHAPES[name]
    if layers:
        shape = replace(shape, sizes=shape.sizes | {"num_hidden_layers": layers})
    # Passes are timed from the first token on, and a whole block may come at once.
    counts = tuple(count for count in scale.requests if count <= shape.most_requests)
    scale = replace(
        scale, requests=counts, new_tokens=max(scale.new_tokens, 2 * shape.block_length)
    )
    layers = shape.sizes["num_hidden_layers"]
    print(f"{name}'s shape: {layers} layers, with random weights.\n", flush=True)
    results, failures = [], {}
    for runner in shape.runners:
        try:
            results += in_own_process(measure_runner, shape, runner, scale, dtype)
        except Exception as error:
            failures[runner] = f"{type(error).__name__}: {error}"
            print(f"{runner} failed on this shape. {failures[runner]}\n", flush=True)
    ratios = list(ratios_of(results))
    print_table([_shown_result(result) for result in results])
    print_table([_shown_ratio(r, scale.requests, name == SHAPE_WITH_GOALS) for r in ratios])
    return {
        "shape": name,
        "layers": layers,
        "requests": list(scale.requests),
        "rows": [asdict(result) for result in results],
        "ratios": {ratio.name: ratio.values for ratio in ratios},
        "failures": failures,
    }


def _shown_result(result: PassResult) -> dict[str, str]:
    return {
        "runner": result.runner,
        "policy": result.policy or "",
        "guesses": str(result.lookahead or ""),
        "drawn": "top_p 0.95" if result.sampled else "greedy",
        "requests": str(result.requests),
        "tokens/s": f"{result.tokens_per_second:.0f}",
        "ms a pass": f"{result.ms_per_pass:.2f}",
        "rows a pass": f"{result.rows_per_pass:.0f}",
        "GPU busy": "" if result.busy_share is None else f"{result.busy_share:.0%}",
        "of the limit": f"{result.share_of_limit:.0%}",
    }


def _shown_ratio(ratio: Ratio, requests: Sequence[int], with_goal: bool) -> dict[str, str]:
    shown = {"ratio, by requests": ratio.name} | dict.fromkeys(map(str, requests), "")
    shown |= {str(n): f"{value:.2f}" for n, value in zip(requests, ratio.values, strict=False)}
    if with_goal or ratio.goal.on_any_shape:
        goal = ratio.goal
        bound = f"at most {goal.at_most}" if goal.at_most else f"at least {goal.at_least}"
        shown["goal"] = bound + (", for one request" if goal.one_request_only else "")
        shown["met"] = "yes" if ratio.meets_goal else "NO"
    return shown
