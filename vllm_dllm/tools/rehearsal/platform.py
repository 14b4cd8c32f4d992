"""vLLM's CUDA platform, in a process that has no driver."""

import sys
from types import ModuleType

import torch

_PLATFORM = "vllm.platforms.cuda.NonNvmlCudaPlatform"  # it asks `torch.cuda` about the card
# They link to NVIDIA's driver, so they cannot be loaded.
_EXTENSIONS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)


def enter_cuda_platform() -> None:
    """For good, since vLLM's modules look at the platform when they are imported. Call it again
    for each new card."""
    for extension in _EXTENSIONS:
        sys.modules.setdefault(f"vllm.{extension}", ModuleType("absent"))
    sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]  # as if not built
    for query in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, query, lambda capability: False)
    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = lambda: _PLATFORM
    platform = type(vllm.platforms.current_platform)
    if not _PLATFORM.endswith(platform.__name__):
        raise RuntimeError("A rehearsal needs a new process, where vLLM has chosen no platform.")
    platform.dist_backend = "gloo"
    platform.get_device_capability.cache_clear()
