"""Decode the same made-up requests twice, to hold compiled programs against their plain twins.

It compares what passes give, and not the tables, whose spare rows take writes in any order. A wrong
state shows in a later pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import ProgramName
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.warm_up import made_up_passes

_REQUESTS, _GUESSES, _PASSES = (2, 5), (0, 2), 8  # the two batches are padded to different counts
_STATES = 61  # made-up hidden states
_STEADY_STEPS = 3  # they stay the same for this long, so that some guesses hit and some miss


class _Pass(NamedTuple):
    integers: list[np.ndarray]
    embeddings: Tensor  # the rows that a policy wrote

    def is_like(self, other: "_Pass") -> bool:
        if not all(map(np.array_equal, self.integers, other.integers)):
            return False
        # Sums may be taken in another order, and the result then rounds either way.
        rounding = max(2 * torch.finfo(self.embeddings.dtype).eps, 1e-4)
        scale = float(self.embeddings.abs().max()) if len(self.embeddings) else 0
        return torch.allclose(self.embeddings, other.embeddings, rtol=0, atol=rounding * scale)


class Trial:
    def __init__(self, denoiser: Denoiser, settings: Sequence[Mapping[str, Any]]) -> None:
        """Makes the first run, with the programs that the denoiser has now."""
        self._denoiser = denoiser
        self._settings = [each for n, each in enumerate(settings) if each not in settings[:n]]
        self.programs: set[ProgramName | None] = set()
        """The names of those that it runs."""
        hidden, random = denoiser.head.hidden, torch.Generator().manual_seed(0)
        states = torch.randn(_STATES, hidden.size(1), generator=random, device="cpu")
        # Through a trained head, these sizes give every confidence from 0 to 1.
        sizes = 2 ** torch.linspace(0, 6, _STATES, device="cpu")
        self._states = (states * sizes[:, None]).to(hidden)
        self._expected = list(self._passes())

    def goes_alike(self) -> bool:
        pairs = list(zip_longest(self._expected, self._passes()))
        return all(first and second and first.is_like(second) for first, second in pairs)

    def _passes(self) -> Iterator[_Pass]:
        denoiser = self._denoiser
        for values, requests, guesses in product(self._settings, _REQUESTS, _GUESSES):
            samplings = [Sampling(temperature=seed % 2, seed=seed) for seed in range(requests)]
            passes = made_up_passes(denoiser, values, samplings, guesses, self._launch, _PASSES)
            for step, outcome in passes:
                inputs = denoiser.embeddings.inputs[: len(step.input_ids)].cpu()
                integers = [step.input_ids, outcome.taken, outcome.remarks.phase, *outcome.blocks]
                yield _Pass(integers, inputs[inputs.any(1)])

    def _launch(self, step: Step) -> None:
        denoiser, windows = self._denoiser, step.windows
        by_window = 7 * windows.request + 3 * (windows.step // _STEADY_STEPS)
        chosen = (23 * step.rows.position + by_window.repeat(windows.rows)) % _STATES
        denoiser.embeddings.inputs[: len(chosen)] = 0
        before, after = denoiser.policy_launches(step)
        self.programs.update(launch.name for launch in before + after if launch.key)
        after = denoiser.head.plan(step, denoiser.tables) + after
        denoiser.run(before, lambda: self._states[torch.from_numpy(chosen)], after)
