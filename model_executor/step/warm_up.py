"""Decode made-up requests at start-up, with no backbone: to warm the step up, test and time it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import Launch
from vllm_dllm.model_executor.step.step import Outcome, Step


def made_up_passes(
    denoiser: Denoiser,
    values: Mapping[str, Any],
    samplings: Sequence[Sampling],
    guesses: int,
    launch: Callable[[Step], None],
    most_passes: int,
) -> Iterator[tuple[Step, Outcome]]:
    """One request for each sampling that finds a slot. Each has these options, and a few blocks."""
    context, defaults = denoiser.tables.history.shape[1], DecodingDefaults(denoiser.model, {})
    length = min(max(2 * values["sub_block"], 32), context - 1, len(denoiser.head.hidden) // 4)
    layout = defaults.layout(values, 1, max(1, length), context)
    decoding = replace(defaults.params(values, layout), lookahead=guesses)
    requests = {f"made up {n}": each for n, each in enumerate(samplings[: denoiser.slots.capacity])}
    try:
        added = [denoiser.add(name, decoding, each, [0], kept=0) for name, each in requests.items()]
        slots = np.array([slot for slot, _ in added])
        # With no grant, each window takes the rows that are left.
        grants, capacities = np.zeros_like(slots), np.full_like(slots, context)
        for _ in range(most_passes):
            if (step := denoiser.plan(slots, grants, capacities, {})) is None:
                return
            launch(step)
            yield step, denoiser.settle(step)
    finally:
        for name in reversed(requests):
            denoiser.remove(name)
        denoiser.lookahead.quotas.forget_hits()


def warm_up(denoiser: Denoiser) -> None:
    """So that no real request waits for Numba's compiler. This one samples, has a penalty and looks
    ahead, so that it reaches the compiled loops of each."""
    denoiser.add_policy("fixed")
    keys = {"decoding": "fixed", "block_length": min(2, denoiser.width)}
    values = DecodingDefaults(denoiser.model, keys).resolve({})
    sampling = Sampling(temperature=1.0, presence_penalty=1.0)
    no_inputs = Launch(None, lambda plan: None, np.zeros(0, np.int64))

    def launch(step: Step) -> None:
        rows = len(step.pass_rows.input_ids)
        denoiser.launch(step, no_inputs, lambda: denoiser.head.hidden[:rows].clone())

    for step, _ in made_up_passes(denoiser, values, [sampling], 1, launch, most_passes=2):
        denoiser.lookahead.to_approve(step.slots.copy())
        denoiser.lookahead.assumable(step.slots[0])
