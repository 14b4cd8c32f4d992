"""The engine's own denoising step, around a made-up model whose hidden states are its logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.decoding import DecodingDefaults
from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.model_executor.step import rows
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.graphs import Record
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.scheduler.windows import Cursor, Progress

VOCAB, CONTEXT = 32, 256


def made_up_model(bidirectional: bool, shifted: bool) -> ModelTraits:
    return ModelTraits(bidirectional, shifted, 29, (28,), vocab_size=VOCAB, tokenizer_size=30)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    values: Mapping[str, Any]
    sampling: Sampling


@dataclass
class _Run:
    job: Job
    cursor: Cursor
    steps_left: int
    tokens: list[int] = field(default_factory=list)
    kept: int = 0


def simulate(
    defaults: DecodingDefaults,
    jobs: list[Job],
    recorder: Callable[[], Record] | None = None,
    device: str = "cpu",
) -> list[list[int]]:
    """Decode `jobs` as one batch. Raises AssertionError if a step breaks the policy's contract."""
    table = torch.randn(VOCAB + CONTEXT, VOCAB, generator=torch.Generator().manual_seed(0))
    table = table.to(device)
    width = max(job.values["block_length"] for job in jobs)
    denoiser = Denoiser(
        defaults.model, table.__getitem__, torch.clone, 2, width, table.device, recorder
    )
    runs = {}
    for index, job in enumerate(jobs):
        layout = defaults.layout(job.values, len(job.prompt), job.max_tokens, CONTEXT)
        bound = defaults.most_steps(job.values, layout)
        runs[str(index)] = _Run(job, Cursor(layout), bound, list(job.prompt))
        denoiser.add(str(index), job.values, job.sampling, len(job.prompt))
    while live := {
        req_id: run
        for req_id, run in runs.items()
        if len(run.tokens) < len(run.job.prompt) + run.job.max_tokens
    }:
        _step(denoiser, live, table[VOCAB:])
    return [run.tokens[len(run.job.prompt) :][: run.job.max_tokens] for run in runs.values()]


def _step(denoiser: Denoiser, live: dict[str, _Run], by_position: Tensor) -> None:
    runs = list(live.values())
    windows = [run.cursor.window(run.kept, len(run.tokens)) for run in runs]
    history = np.array([run.tokens + [0] * (CONTEXT - len(run.tokens)) for run in runs])
    step = Step(
        denoiser,
        list(live),
        rows.stack(windows),
        lambda request, position: torch.from_numpy(history[request, position]).to(denoiser.device),
    )
    # A row depends on its position, its input and the other inputs of its own request.
    parts = step.input_embeddings().split([window.rows for window in windows])
    mixed = torch.cat([part + (3 * part.mean(0)).sin() for part in parts])
    position = torch.from_numpy(step.rows.position)
    tokens, counts = step.finish((2 * by_position[position] + mixed) * 2)
    progress = step.progress(step.read_back())
    blocks = denoiser.blocks.tensors["tokens"].tolist()
    for index, (run, window) in enumerate(zip(runs, windows, strict=True)):
        sent = run.tokens[window.sub_start :]
        assert blocks[step.slots[index]][: len(sent)] == sent, (
            f"changed the prompt or a streamed token, with {run.job.values}"
        )
        assert counts[index] >= 0, f"reopened a streamed position, with {run.job.values}"
        run.tokens += tokens[index, : counts[index]].tolist()
        run.kept = run.cursor.advance(window, len(run.tokens), Progress(*progress[index]))
        run.steps_left -= 1
        assert run.steps_left >= 0, f"did not end within max_steps, with {run.job.values}"
