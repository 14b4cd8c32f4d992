"""The engine's own denoising step, around a made-up model of one layer of attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import NO_MASK, ModelTraits, Pattern
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.kernels import attention
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import Launch, Launcher
from vllm_dllm.model_executor.step.policy_programs import Embeddings
from vllm_dllm.model_executor.step.step import Outcome, Step

VOCAB, CONTEXT = 32, 256
NOISY_MODEL = ModelTraits(Pattern("block", noisy_blocks=True), NO_MASK, (28,), VOCAB, 30)


def made_up_model(bidirectional: bool, shifted: bool) -> ModelTraits:
    pattern = Pattern.of(bidirectional, shifted)
    return ModelTraits(pattern, 29, (28,), vocab_size=VOCAB, tokenizer_size=30)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    values: Mapping[str, Any]
    sampling: Sampling
    prediction: Sequence[int] = ()


@dataclass
class Run:
    tokens: list[int] = field(default_factory=list)
    steps: list[list[int]] = field(default_factory=list)
    """The block after each step."""
    passes: int = field(default=0, compare=False)


def made_up_denoiser(model: ModelTraits, requests: int, width: int) -> Denoiser:
    table = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
    embeddings = Embeddings(table.__getitem__, torch.zeros(requests * CONTEXT + 1, VOCAB))
    return Denoiser(model, embeddings, torch.clone, Launcher(), Buckets(requests), CONTEXT, width)


def simulate(
    defaults: DecodingDefaults, jobs: list[Job], denoiser: Denoiser | None = None
) -> list[Run]:
    """Decode `jobs` as one batch. Raises AssertionError if a step breaks the policy's contract."""
    width = max(job.values["block_length"] for job in jobs)
    denoiser = denoiser or made_up_denoiser(defaults.model, len(jobs), width)
    network, bounds, runs = _Network(denoiser), [], [Run() for _ in jobs]
    for slot, job in enumerate(jobs):
        layout = defaults.layout(job.values, len(job.prompt), job.max_tokens, CONTEXT)
        bounds.append((defaults.most_steps(job.values, layout), layout.shadows))
        decoding = defaults.params(job.values, layout, job.prediction)
        denoiser.add_policy(job.values["decoding"])
        denoiser.add(str(slot), decoding, job.sampling, job.prompt, 0)

    slots, room = np.arange(len(jobs)), np.full(len(jobs), CONTEXT)
    while step := denoiser.plan(slots, room, room, {}):
        network.launch(step)
        outcome = denoiser.settle(step)
        for index in np.flatnonzero(outcome.taken):
            slot, window = step.slots[index], step.records[index]
            _check_step(step, outcome, index, jobs[slot].values, *bounds[slot])
            block = outcome.blocks.tokens[index, : window.sub_end - window.sub_start]
            runs[slot].steps.append(block.tolist())
            runs[slot].passes += not window.depth
    for run, job, tokens in zip(runs, jobs, denoiser.tables.history.tolist(), strict=False):
        run.tokens = tokens[len(job.prompt) :][: job.max_tokens]
    for slot in reversed(range(len(jobs))):  # so that the next batch gets its slots in order
        denoiser.remove(str(slot))
    return runs


def _check_step(
    step: Step,
    outcome: Outcome,
    index: int,
    given: Mapping[str, Any],
    most_steps: int,
    has_shadows: bool,
) -> None:
    windows, blocks = step.windows, outcome.blocks
    sent = index, slice(windows.known[index] - windows.sub_start[index])
    reopened = blocks.masked[sent] | blocks.pending[sent]
    assert not reopened.any(), f"reopened a streamed position, with {given}"
    assert (blocks.tokens[sent] == step.blocks.tokens[sent]).all(), (
        f"changed the prompt or a streamed token, with {given}"
    )
    assert has_shadows or not blocks.shadowed[index].any(), (
        f"set block.shadowed, though its shadow_rows asks for none, with {given}"
    )
    assert windows.step[index] < most_steps, f"did not end within max_steps, with {given}"


class _Network:
    """Its hidden states are its logits. A row depends on its position, its input and the mean of
    the inputs that it sees. That mean is taken in float64, so its rounding decides nothing."""

    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser, requests = denoiser, denoiser.slots.capacity
        self._by_position = torch.randn(CONTEXT, VOCAB, generator=torch.Generator().manual_seed(1))
        self._pages = 1 + np.arange(requests)[:, None]  # one each, after the null page
        self._cache = torch.zeros((1 + requests) * CONTEXT, 1, 2 * VOCAB, dtype=torch.float64)

    def launch(self, step: Step) -> None:
        lookup, inputs, _ = self._denoiser.embeddings
        inputs = inputs[: len(step.input_ids)]

        def embed(ids: Tensor) -> None:
            inputs[:] = lookup(ids)

        def backbone() -> Tensor:
            position = torch.from_numpy(step.rows.position)
            return 4 * self._by_position[position] + 2 * (
                inputs + (3 * self._mix(step, inputs)).sin()
            )

        self._denoiser.launch(step, Launch(None, embed, step.input_ids), backbone)

    def _mix(self, step: Step, inputs: Tensor) -> Tensor:
        rows, values = step.pass_rows, inputs.double()[:, None]
        batch, keys = attention.Batch(rows.counts, rows.sight), torch.zeros_like(values)
        cells = batch.cells(rows.slots, self._pages, CONTEXT)
        attention.write(keys, values, self._cache, torch.from_numpy(cells))
        buckets = attention.plan_buckets(batch, self._pages[rows.slots], CONTEXT, values.dtype, 1)
        mixed = torch.empty_like(values)
        attention.attend(buckets, keys, keys, values, self._cache, 1.0, mixed)
        return mixed[:, 0].float()
