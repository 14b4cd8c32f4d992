"""Build an engine's config under vLLM's CUDA platform, told that it has an H100."""

import json
import sys
from types import ModuleType

import torch
import vllm.platforms

# The platform imports its compiled kernels, which cannot load without NVIDIA's driver.
if not torch.cuda.is_available():
    for extension in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C"):
        sys.modules[f"vllm.{extension}"] = ModuleType("absent")
    for query in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, query, lambda capability: False)

from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


class H100(NonNvmlCudaPlatform):
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
    device_count = classmethod(lambda cls: 1)


def main(model):
    vllm.platforms.current_platform = H100()
    from vllm import EngineArgs

    from vllm_dllm.model_executor.attention.backend import WindowAttentionBackend as Backend

    config = EngineArgs(model=model, max_num_batched_tokens=3000).create_engine_config()
    objections = Backend.validate_configuration(
        head_size=128,
        dtype=torch.bfloat16,
        kv_cache_dtype="auto",
        block_size=config.cache_config.block_size,
        use_mla=False,
        has_sink=False,
        use_sparse=False,
        use_mm_prefix=False,
        use_per_head_quant_scales=False,
        device_capability=DeviceCapability(9, 0),
        attn_type="decoder",
    )
    unoptimized = EngineArgs(model=model, optimization_level=0).create_engine_config()
    facts = {
        "graphs at -O0": unoptimized.compilation_config.cudagraph_mode.name,
        "platform": config.device_config.device_type,
        "worker": config.parallel_config.worker_cls,
        "graphs": config.compilation_config.cudagraph_mode.name,
        "largest graph": max(config.compilation_config.prefill_cudagraph_capture_token_sizes),
        "page": config.cache_config.block_size,
        "async": config.scheduler_config.async_scheduling,
        "builder": Backend.get_builder_cls().__name__,
        "backend objections": objections,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1])
