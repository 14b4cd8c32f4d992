"""vLLM's CPU worker, less the set-up that needs its CPU build."""

import ctypes
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import triton
from vllm import envs
from vllm.config import CompilationMode
from vllm.model_executor.layers import utils as layer_utils
from vllm.platforms import current_platform
from vllm.utils.torch_utils import available_cpu_count, set_random_seed
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUModelRunner, CPUWorker, Worker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from vllm_dllm.cpu import experts, layers  # noqa: F401  (they register themselves with vLLM)
from vllm_dllm.cpu.fused_layer import fuse_layers
from vllm_dllm.cpu.linear import pack_weights, plain_weights, unpack_weights
from vllm_dllm.model_executor.runner import DiffusionModelRunner
from vllm_dllm.model_executor.worker import DiffusionWorker

_THREADED_HIDDEN_SIZE = 256


def _keep_freed_memory() -> None:
    """glibc would return each step's tensors to the system, and fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_threshold, 128 << 20)
    libc.mallopt(trim_threshold, 512 << 20)


def _with_plain_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def unpacked(self: "CpuWorker", *args: Any, **kwargs: Any) -> Any:
        with plain_weights(self.get_model()):
            return method(self, *args, **kwargs)

    return unpacked


class CpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's calls an op that this wheel lacks
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        _keep_freed_memory()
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
        self.model_runner = self._make_model_runner()

    def _make_model_runner(self) -> Any:
        if isinstance(triton.language.max, triton.JITFunction):  # imported for a GPU
            raise ValueError(
                "On a CPU, vLLM's sampler needs Triton's interpreter. To run a causal model with "
                "VLLM_ENABLE_V1_MULTIPROCESSING=0, set TRITON_INTERPRET=1 before Python starts."
            )
        topk_topp_sampler.HAS_TRITON = False  # that kernel fails under the interpreter
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
        return CPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        # On a CPU with AMX, vLLM would give small weights to a kernel that only its CPU build has.
        layer_utils.check_cpu_sgl_kernel = lambda *_: False
        threads = torch.get_num_threads()
        super().load_model(*args, **kwargs)
        # vLLM has dropped to one thread by now. That suits only a toy model whose front end is
        # another process, and needs the other cores.
        toy = self.model_config.get_hidden_size() < _THREADED_HIDDEN_SIZE
        if not (toy and envs.VLLM_ENABLE_V1_MULTIPROCESSING):
            torch.set_num_threads(threads)
        pack_weights(self.get_model())
        fuse_layers(self.get_model(), self.vllm_config)

    reload_weights = _with_plain_weights(CPUWorker.reload_weights)
    reset_weights = _with_plain_weights(CPUWorker.reset_weights)
    apply_model = _with_plain_weights(CPUWorker.apply_model)
    compute_weight_checksums = _with_plain_weights(CPUWorker.compute_weight_checksums)
    save_sharded_state = _with_plain_weights(CPUWorker.save_sharded_state)

    def start_weight_update(self) -> None:
        self._check_weight_transfer_engine()
        unpack_weights(self.get_model())
        super().start_weight_update()

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        pack_weights(self.get_model())


class CpuDiffusionModelRunner(DiffusionModelRunner, CPUModelRunner):
    def warming_up_model(self) -> None:
        """Unless the model is compiled, a pass of the most rows would only take time."""
        if self.compilation_config.mode != CompilationMode.NONE:
            super().warming_up_model()


class CpuDiffusionWorker(DiffusionWorker, CpuWorker):
    def _make_model_runner(self) -> Any:
        return CpuDiffusionModelRunner(self.vllm_config, self.device)
