"""Keep the workers from planning different passes, and then waiting for each other."""

from importlib.metadata import version
from typing import Any, TypeVar

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group

from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.kernels import switches
from vllm_dllm.policies.registry import loadable_policies

T = TypeVar("T")


def on_each_rank(value: T) -> list[T]:
    """Every rank's `value`. Every rank must call this."""
    world = get_world_group()
    by_rank = [value] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(by_rank, value, world.cpu_group)
    return by_rank


def on_any_rank(fault: str | None) -> str | None:
    """The first fault that a rank has, so that all of them act on it."""
    return next(filter(None, on_each_rank(fault)), None)


def check_ranks_agree(config: VllmConfig) -> None:
    """Each node has its own flags, variables and packages. Every rank must call this."""
    if get_world_group().world_size == 1:
        return
    by_rank = on_each_rank(_settings(config))
    for rank, settings in enumerate(by_rank):
        differences = [
            f"{name} is {first} on rank 0 and {settings.get(name)} on rank {rank}"
            for name, first in by_rank[0].items()
            if settings.get(name) != first
        ]
        if differences:
            raise ValueError(f"Every node needs the same settings, but {'; '.join(differences)}.")


def _settings(config: VllmConfig) -> dict[str, Any]:
    """All that decides a pass's rows or tokens, and does not come from the scheduler."""
    model, scheduler = config.model_config, config.scheduler_config
    defaults = decoding_defaults(config)
    assert defaults is not None
    return {
        "the version of vllm-dllm": version("vllm-dllm"),
        "the model": (defaults.model, defaults.family),
        "--decoding-config": defaults.server,
        "the list of policies": defaults.operator["policies"] or list(loadable_policies()),
        switches.VARIABLE: sorted(switches.disabled()),
        "--seed": model.seed,
        "--dtype": model.dtype,
        "--max-model-len": model.max_model_len,
        "--max-num-seqs": scheduler.max_num_seqs,
        "--max-num-batched-tokens": scheduler.max_num_batched_tokens,
        "--block-size": config.cache_config.block_size,
    }
