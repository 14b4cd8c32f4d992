"""Time this device's passes at start-up, so that `lookahead=auto` knows what a row costs."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_world_group

from vllm_dllm.kernels.attention import SCRATCH, Sight
from vllm_dllm.model_executor.backbone import Backbone
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.quotas import Costs
from vllm_dllm.model_executor.step.rows import PassRows

SIZES, REPEATS = (4, 16, 32, 64, 128, 256, 512, 1024), 3
# Stop timing once a pass takes this many times the quickest. From there, time grows with rows.
_STEEP = 3
# An allowance for planning and settling a pass, which the timed launches leave out.
_HOST_SECONDS = 3e-4


def measure_costs(
    denoiser: Denoiser, backbone: Backbone, settings: Mapping[str, Sequence[Mapping[str, Any]]]
) -> Costs:
    """`settings` is `StepBuilder.settings`. Every rank must call this, and all get one answer."""
    head, buckets, passes = denoiser.head, denoiser.buckets, dict[int, float]()
    for rows in sorted({min(size, len(head.hidden)) for size in SIZES}):
        inputs, run = backbone.plan(_made_up_rows(rows, denoiser.model.tokenizer_size), [""])
        reads = head.idle_launch(0, buckets.read_rows(-(-rows // 2), rare=False))
        passes[rows] = _HOST_SECONDS + _seconds(
            denoiser, partial(denoiser.run, [inputs], run, [reads])
        )
        if passes[rows] > _STEEP * min(passes.values()):
            break

    guesses = [np.inf] * len(denoiser.runners)
    for name, usual in settings.items():
        index, width = denoiser.index_of(name), buckets.width(min(usual[0]["sub_block"], 32))
        links = denoiser.chains[index].idle_launches(buckets.count(1, width), width, usual[:1])
        guesses[index] = _seconds(denoiser, partial(denoiser.launcher.run_all, list(links)))
    return Costs.of(passes, guesses)


def _made_up_rows(count: int, vocab_size: int) -> PassRows:
    """Scratch rows, which need no page. Random tokens reach as many experts as text does."""
    sight = np.zeros((len(Sight._fields), count), np.int32)
    Sight(*sight).own_key[:], Sight(*sight).group_end[:] = SCRATCH, count
    ids, first = np.random.default_rng(0).integers(vocab_size, size=count), np.zeros(1, np.int64)
    return PassRows(first, first, first + count, ids, np.zeros(count, np.int64), sight)


def _seconds(denoiser: Denoiser, run: Callable[[], None]) -> float:
    """The best of a few runs, on the slowest rank."""
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        run()
        denoiser.launcher.wait()
        times.append(time.perf_counter() - started)
    agreed, world = torch.tensor([min(times)], dtype=torch.float64, device="cpu"), get_world_group()
    if world.world_size > 1:
        torch.distributed.all_reduce(agreed, torch.distributed.ReduceOp.MAX, world.cpu_group)
    return agreed.item()
