"""vLLM's CPU worker, less the set-up that needs its CPU build."""

import os
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import available_cpu_count, set_random_seed
from vllm.v1.worker.cpu_worker import CPUModelRunner, CPUWorker, Worker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

import vllm_dllm.host.experts  # noqa: F401  (registers itself with vLLM)
from vllm_dllm.host.linear import pack_weights
from vllm_dllm.model_executor.worker import DiffusionWorker

_THREADED_HIDDEN_SIZE = 256


class HostWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)  # CPUWorker binds memory with a missing op
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        parallel = self.parallel_config
        if "OMP_NUM_THREADS" not in os.environ:
            workers = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
            torch.set_num_threads(max(1, available_cpu_count() // workers))
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        threads = torch.get_num_threads()
        super().load_model(*args, **kwargs)
        # vLLM drops to one thread here, which suits a GPU's host and a toy model.
        if self.model_config.get_hidden_size() >= _THREADED_HIDDEN_SIZE:
            torch.set_num_threads(threads)
        pack_weights(self.model_runner.model)


class HostDiffusionWorker(DiffusionWorker, HostWorker):
    pass
