"""Build a model of any size on the meta device, where a weight has a shape and no data."""

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.model_loader.utils import initialize_model


def loaded_without_data(config, weights, scratch):
    import vllm_dllm.cpu.experts  # noqa: F401

    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{scratch}/rendezvous", 0, "gloo")
        try:
            initialize_model_parallel()
            with torch.device("meta"):
                model = initialize_model(config)
                model.load_weights(weights.items())
            return model
        finally:
            cleanup_dist_env_and_memory()
