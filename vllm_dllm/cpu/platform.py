"""vLLM's CPU platform, less the compiled kernels that only its CPU build has."""

import ctypes
import os
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

from vllm_dllm.config.hardware import has_native_bfloat16

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MIN_CACHE_BYTES = 256 << 20
_OMP_PAUSE_HARD = 2


class StandardWheelCpuPlatform(CpuPlatform):
    diffusion_worker_cls = "vllm_dllm.cpu.worker.CpuDiffusionWorker"
    simple_compile_backend = "eager"  # so that no C++ compiler is needed
    # vLLM places a Ray worker only on an accelerator. `ray start --num-gpus N` declares some.
    ray_device_key = "GPU"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """What `dtype=auto` chooses from. Emulated bfloat16 is several times slower."""
        return [torch.bfloat16, torch.float32] if has_native_bfloat16() else [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """The standard wheel's kernels are for CUDA."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        from vllm_dllm.model_executor.attention import ATTENTION_BACKEND

        return ATTENTION_BACKEND

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_dllm.cpu.lora.CpuPunicaWrapper"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_dllm.cpu.communicator.UnevenCpuCommunicator"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode
        from vllm.config.utils import is_runtime_default

        compilation = vllm_config.compilation_config
        if is_runtime_default(compilation.mode):  # compiling takes minutes, and a C++ compiler
            compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        _survive_fork()
        if vllm_config.model_config is None:
            return
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _default_cache_bytes(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            if vllm_config.num_speculative_tokens:
                raise ValueError(
                    "Speculative decoding and vLLM's own diffusion models need a GPU. The "
                    "plugin's CPU platform does not run draft tokens."
                )
            # Not a diffusion model, so it needs vLLM's own sampler, under Triton's interpreter.
            vllm_config.scheduler_config.async_scheduling = False
            vllm_config.parallel_config.worker_cls = "vllm_dllm.cpu.worker.CpuWorker"
            os.environ["TRITON_INTERPRET"] = "1"
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm_dllm.cpu import bookkeeping

        bookkeeping.register()


def _default_cache_bytes(config: "VllmConfig") -> int:
    """Two whole contexts, where vLLM would take most of the machine's memory."""
    model, parallel = config.model_config, config.parallel_config
    per_layer = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    return max(
        MIN_CACHE_BYTES, 2 * model.max_model_len * model.get_num_layers(parallel) * per_layer
    )


@cache
def _survive_fork() -> None:
    """Stop OpenMP's threads before vLLM forks its engine, or the child would wait for them."""
    pause = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    os.register_at_fork(before=lambda: pause(_OMP_PAUSE_HARD))
