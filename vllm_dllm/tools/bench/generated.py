"""The code that Inductor would generate on a GPU for the policies' programs. It needs no card."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from triton.backends.compiler import GPUTarget

from vllm_dllm.model_executor.compilation.inductor import compile_trace
from vllm_dllm.model_executor.compilation.tracing import Trace

_CUDA = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
)


class Generated(NamedTuple):
    source: str  # a Python module, with Triton kernels and the function that launches them

    @property
    def kernels(self) -> list[str]:
        """The source of each Triton kernel."""
        return re.findall(r"async_compile\.triton\('\w+', '''(.*?)'''", self.source, re.DOTALL)

    @property
    def call(self) -> str:
        """The function's body, less its comments."""
        body = self.source.partition("def call(")[2].partition("return ()")[0]
        return re.sub(r"#.*", "", body)

    @property
    def launches(self) -> int:
        """Of Triton kernels, and of those calls to torch that Inductor could not fuse."""
        return len(re.findall(r"\.run\(|(?:aten|extern_kernels)\.[\w.]+\(|\.copy_\(", self.call))


class _Stop(BaseException):
    """Carries the source out, past the compiler's own handlers, before anything is loaded."""


def generate_for_a_gpu(trace: Trace) -> Generated:
    """`trace` was made on the CPU. Call this in a process of its own, since Inductor remembers the
    made-up card."""
    for node in trace.graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", _CUDA)
    trace.graph.recompile()
    windows, *tables = trace.examples
    with trace.mode:
        tables = [
            table.new_empty_strided(table.shape, table.stride(), device=_CUDA) for table in tables
        ]
    try:
        with _made_up_card():
            compile_trace(trace._replace(examples=[windows, *tables]))
    except _Stop as stop:
        return Generated(*stop.args)
    raise RuntimeError("Inductor generated no code.")


@contextmanager
def _made_up_card() -> Iterator[None]:
    def stop(lowering: Any) -> None:
        raise _Stop(lowering.codegen()[0].value)

    target = GPUTarget("cuda", 90, _H100.warp_size)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    with ExitStack() as stack:
        for replacement in (
            patch.object(CudaInterface, "get_device_properties", lambda *_: _H100),
            patch.object(CudaInterface, "get_compute_capability", lambda *_: target.arch),
            patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
            patch("torch.cuda.get_device_properties", lambda *_: _H100),
            patch("torch.cuda.get_device_capability", lambda *_: (_H100.major, _H100.minor)),
            patch("torch._inductor.scheduler.has_triton", lambda: True),
            patch.object(GraphLowering, "compile_to_module", stop),
            torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            stack.enter_context(replacement)
        yield
