"""Time this device's passes at start-up, so that `lookahead=auto` knows what a guess costs."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.kernels.attention import SCRATCH, Sight
from vllm_dllm.model_executor.backbone import Backbone
from vllm_dllm.model_executor.ranks import on_each_rank
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.quotas import Costs
from vllm_dllm.model_executor.step.rows import PassRows
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.warm_up import made_up_passes

SIZES, REPEATS = (4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192), 3
_BLOCK, _KEYS, _GUESSES = 32, 1024, 2  # of the made-up requests
# A GPU times every size. A CPU stops once a pass takes this many times the quickest, since from
# there a dense model's time grows with its rows.
_STEEP = 3
# With experts it grows only until all of them are in use, and then flattens. So a CPU goes on until
# a pass takes this many seconds.
_TOO_SLOW_WITH_EXPERTS = 0.5


def measure_costs(
    denoiser: Denoiser, backbone: Backbone, settings: Mapping[str, Sequence[Mapping[str, Any]]]
) -> Costs:
    """`settings` is `StepBuilder.settings`. Every rank must call this, and all get one answer."""
    guesses, steps = [np.inf] * len(denoiser.runners), []
    for name, (usual, *_) in settings.items():
        step, with_guesses = (_seconds_of_step(denoiser, usual, n) for n in (0, _GUESSES))
        if np.isfinite(with_guesses):  # they may not fit in a pass
            guesses[denoiser.index_of(name)] = max(0, with_guesses - step) / _GUESSES
            steps.append(step)

    keys = _lend_pages(backbone)
    sizes, bare, with_keys, with_later_keys = np.array([*_time_sizes(denoiser, backbone, keys)]).T
    passes = dict(zip(sizes.tolist(), (bare + min(steps, default=0)).tolist(), strict=True))
    return Costs.of(
        passes, guesses, (with_keys - bare) / keys, (with_later_keys - with_keys) / keys
    )


def _seconds_of_step(denoiser: Denoiser, values: Mapping[str, Any], guesses: int) -> float:
    """One request's pass, less the backbone and the head: the host's work and the policy's."""

    def launch(step: Step) -> None:
        before, after = denoiser.policy_launches(step)
        denoiser.run(before, lambda: denoiser.head.hidden[:0], after)

    times, started = [np.inf], time.perf_counter()
    for step, _ in made_up_passes(denoiser, values, [Sampling()], guesses, launch, 1 + REPEATS):
        if len(step.records) > guesses:
            times.append(time.perf_counter() - started)
        started = time.perf_counter()
    return max(on_each_rank(min(times)))


def _lend_pages(backbone: Backbone) -> int:
    """Let the first slot read pages that no request has yet. Returns how many keys they hold."""
    config, size = backbone.config, backbone.page_size
    most = (config.cache_config.num_gpu_blocks - 1) * size
    keys = min(_KEYS, config.model_config.max_model_len, most)
    backbone.admit(0, range(1, 1 + -(-keys // size)), kept=keys)
    return keys


def _time_sizes(denoiser: Denoiser, backbone: Backbone, keys: int) -> Iterator[tuple[float, ...]]:
    """For each size: a pass with no cached key, with `keys`, and with those after its block."""
    has_experts, quickest = backbone.config.model_config.is_moe, np.inf
    for rows in sorted({min(size, len(denoiser.head.hidden)) for size in SIZES}):
        bare = _seconds_of_pass(denoiser, backbone, _made_up_rows(denoiser, rows, 0, 0))
        cached = later = _seconds_of_pass(
            denoiser, backbone, _made_up_rows(denoiser, rows, keys, 0)
        )
        if denoiser.model.bidirectional:
            later = _seconds_of_pass(denoiser, backbone, _made_up_rows(denoiser, rows, keys, 1))
        yield rows, bare, cached, later
        quickest = min(quickest, bare)
        enough = max(_STEEP * quickest, _TOO_SLOW_WITH_EXPERTS * has_experts)
        if denoiser.slots.device.type == "cpu" and bare > enough:
            return


def _made_up_rows(denoiser: Denoiser, count: int, keys: int, hole: int) -> PassRows:
    """Blocks of scratch rows, which write no page. Each sees itself, and the cached `keys` from
    `hole` on. Random tokens reach as many experts as text does."""
    sight = np.zeros((len(Sight._fields), count), np.int32)
    rows = Sight(*sight)
    rows.own_key[:], rows.visible_end[:], rows.hole_end[:] = SCRATCH, keys, hole
    rows.group_start[:] = np.arange(count) // _BLOCK * _BLOCK
    rows.group_end[:] = np.minimum(rows.group_start + _BLOCK, count)
    ids = np.random.default_rng(0).integers(denoiser.model.tokenizer_size, size=count)
    return PassRows.made_up(ids, np.zeros(count, np.int64), sight)


def _seconds_of_pass(denoiser: Denoiser, backbone: Backbone, rows: PassRows) -> float:
    """The backbone, and the head on half of the rows. The best of a few, on the slowest rank."""
    inputs, run = backbone.plan(rows, [""])
    read = denoiser.buckets.read_rows(-(-len(rows.input_ids) // 2), rare=False)
    reads, times = denoiser.head.idle_launch(0, read), []
    for _ in range(REPEATS):
        started = time.perf_counter()
        denoiser.run([inputs], run, [reads])
        denoiser.launcher.wait()
        times.append(time.perf_counter() - started)
    return max(on_each_rank(min(times)))
