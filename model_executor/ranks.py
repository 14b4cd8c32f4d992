"""Refuse to start workers that would plan different passes, and then wait for each other."""

from importlib.metadata import version
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group

from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.kernels import switches
from vllm_dllm.policies.registry import loadable_policies


def check_ranks_agree(config: VllmConfig) -> None:
    """Each node has its own flags, variables and packages. Every rank must call this."""
    world = get_world_group()
    if world.world_size == 1:
        return
    by_rank: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(by_rank, _settings(config), world.cpu_group)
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
