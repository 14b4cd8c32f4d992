"""Compile the Triton that Inductor generated, as it would on a card. It needs no GPU."""

import re
from types import SimpleNamespace

import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget


def compile_generated(sources, architecture):
    """Call it in a process of its own. Returns each kernel's count of configurations."""
    target, counts = GPUTarget("cuda", architecture, 32), []
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    triton_helpers.set_driver_to_gpu = lambda: None
    for source in sources:
        source = source.replace("cc=90, major=9", f"cc={architecture}, major={architecture // 10}")
        kernel = getattr(PyCodeCache.load(source), re.search(r"def (triton_\w+)", source)[1])
        kernel.precompile(warm_cache_only=True)
        assert all(each.compile_meta["cc"] == architecture for each in kernel.compile_results)
        counts.append(len(kernel.compile_results))
    return counts
