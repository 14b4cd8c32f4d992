"""`vllm_dllm.score`, beside the loop that LLaDA's authors evaluate with, in `transformers`.

As there, each pair runs alone, in batches of 16 masked copies, with the head on every row.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import vllm_dllm
from vllm_dllm.config.hardware import torch_device
from vllm_dllm.frontend.scoring.masks import draw_masks
from vllm_dllm.frontend.scoring.texts import Pair
from vllm_dllm.tools.bench import shapes
from vllm_dllm.tools.bench.measure import Result, now, peak_mib, reset_peak
from vllm_dllm.tools.engine import running_engine

LOOP_BATCH, REPEATS = 16, 3


class Task(NamedTuple):
    name: str
    pairs: list[Pair]
    samples: int


def _task(name: str, prompt_length: int, choices: int, length: int, samples: int) -> Task:
    draw = partial(random.Random(0).choices, range(shapes.END))
    prompt = draw(k=prompt_length)
    return Task(name, [Pair(prompt, draw(k=length)) for _ in range(choices)], samples)


TASKS = (
    _task("llada shape, 16 tokens after 48, 16 samples", 48, choices=1, length=16, samples=16),
    _task("llada shape, 4 one-token choices after 128", 128, choices=4, length=1, samples=1),
)
_WARM_UP = _task("", 8, choices=1, length=4, samples=2)


def _measure(runner: str, run: Callable[[Task], tuple[int, int]]) -> Iterator[Result]:
    """`run` returns its passes, summed over copies, and their rows."""
    run(_WARM_UP)
    for task in TASKS:
        tokens, runs = sum(len(pair.continuation) for pair in task.pairs), []
        for _ in range(REPEATS):
            reset_peak()
            started, counts = now(), run(task)
            runs.append(
                Result(task.name, runner, tokens, now() - started, None, *counts, peak_mib())
            )
        yield sorted(runs, key=lambda result: result.seconds)[REPEATS // 2]


def measure_score(folder: Path, dtype: torch.dtype) -> list[Result]:
    limits: dict[str, Any] = {"max_num_batched_tokens": 8192, "kv_cache_memory_bytes": 256 << 20}
    with running_engine(str(folder), dtype=dtype, use_tqdm_on_load=False, **limits) as llm:
        totals = llm.llm_engine.engine_core.engine_core.scheduler.decoding_stats.totals["score"]

        def run(task: Task) -> tuple[int, int]:
            passes, rows = totals["forward_passes"], totals["rows"]
            prompts, continuations, _ = zip(*task.pairs, strict=True)
            vllm_dllm.score(llm, prompts, continuations, samples=task.samples)
            return totals["forward_passes"] - passes, totals["rows"] - rows

        return list(_measure("vllm-dllm", run))


def measure_authors_loop(folder: Path, dtype: torch.dtype) -> list[Result]:
    import transformers

    from vllm_dllm.reference.transformers_model import TransformersModel, load_backbone

    transformers.logging.disable_progress_bar()
    network = TransformersModel(load_backbone(folder, dtype).to(torch_device()))

    def run(task: Task) -> tuple[int, int]:
        for pair in task.pairs:
            looped_bound(network, shapes.MASK, pair, task.samples)
        rows = sum(pair.positions.stop for pair in task.pairs)
        return task.samples * len(task.pairs), task.samples * rows

    return list(_measure("authors' loop", run))


@torch.inference_mode()
def looped_bound(network: Any, mask_id: int, pair: Pair, samples: int) -> float:
    device, total = network.lm_head.weight.device, 0.0
    text = torch.tensor(pair.prompt + pair.continuation, device=device)
    masks = draw_masks(pair.positions, samples, np.random.default_rng(0))
    weights = torch.zeros(len(masks), len(text))
    for row, (mask, weight) in enumerate(masks.items()):
        weights[row, list(mask)] = weight
    for batch in weights.to(device).split(LOOP_BATCH):
        masked, positions = batch > 0, torch.arange(len(text), device=device)[None]
        embeds = network.embed_tokens(torch.where(masked, mask_id, text))
        sees_all = masked.new_ones(1, 1, len(text), len(text))
        output = network.backbone(
            inputs_embeds=embeds, position_ids=positions, attention_mask=sees_all, use_cache=False
        )
        logits = network.lm_head(output.last_hidden_state)[masked]
        losses = F.cross_entropy(logits, text.expand_as(masked)[masked], reduction="none")
        total -= (losses * batch[masked]).sum().item()
    return total
