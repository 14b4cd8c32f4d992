"""The engine's own denoising step, around a made-up model whose hidden states are its logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.decoding import DecodingDefaults
from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import Launch, Launcher
from vllm_dllm.model_executor.step.policy_runner import Embeddings
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.scheduler.params import DecodingParams

VOCAB, CONTEXT = 32, 256


def made_up_model(bidirectional: bool, shifted: bool) -> ModelTraits:
    return ModelTraits(bidirectional, shifted, 29, (28,), vocab_size=VOCAB, tokenizer_size=30)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    values: Mapping[str, Any]
    sampling: Sampling


def made_up_denoiser(model: ModelTraits, requests: int, width: int) -> Denoiser:
    table = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
    embeddings = Embeddings(table.__getitem__, torch.zeros(requests * CONTEXT + 1, VOCAB))
    return Denoiser(model, embeddings, torch.clone, Launcher(), Buckets(requests), CONTEXT, width)


def simulate(defaults: DecodingDefaults, jobs: list[Job]) -> list[list[int]]:
    """Decode `jobs` as one batch. Raises AssertionError if a step breaks the policy's contract."""
    width = max(job.values["block_length"] for job in jobs)
    denoiser = made_up_denoiser(defaults.model, len(jobs), width)
    by_position = torch.randn(CONTEXT, VOCAB, generator=torch.Generator().manual_seed(1))
    bounds = []
    for slot, job in enumerate(jobs):
        layout = defaults.layout(job.values, len(job.prompt), job.max_tokens, CONTEXT)
        bounds.append(defaults.most_steps(job.values, layout))
        denoiser.add(str(slot), DecodingParams(layout, job.values), job.sampling, job.prompt, 0)

    slots, room = np.arange(len(jobs)), np.full(len(jobs), CONTEXT)
    while step := denoiser.plan(slots, room, room, {}):
        _run_model(denoiser, step, by_position)
        blocks, windows = denoiser.settle(step).blocks, step.windows
        for index, slot in enumerate(step.slots):
            sent, given = slice(windows.known[index] - windows.sub_start[index]), jobs[slot].values
            reopened = blocks.masked[index, sent] | blocks.pending[index, sent]
            assert not reopened.any(), f"reopened a streamed position, with {given}"
            assert (blocks.tokens[index, sent] == step.blocks.tokens[index, sent]).all(), (
                f"changed the prompt or a streamed token, with {given}"
            )
            assert windows.step[index] < bounds[slot], f"did not end within max_steps, with {given}"
    answers = zip(denoiser.history.tolist(), jobs, strict=True)
    return [tokens[len(job.prompt) :][: job.max_tokens] for tokens, job in answers]


def _run_model(denoiser: Denoiser, step: Step, by_position: Tensor) -> None:
    lookup, inputs = denoiser.embeddings
    inputs = inputs[: len(step.input_ids)]

    def embed(ids: Tensor) -> None:
        inputs[:] = lookup(ids)

    def backbone() -> Tensor:
        # A row depends on its position, its input and the other inputs of its own request.
        parts = inputs.split(step.windows.rows.tolist())
        mixed = torch.cat([part + (3 * part.mean(0)).sin() for part in parts])
        return (2 * by_position[torch.from_numpy(step.rows.position)] + mixed) * 2

    denoiser.launch(step, Launch(None, embed, step.input_ids.astype(np.int64)), backbone)
