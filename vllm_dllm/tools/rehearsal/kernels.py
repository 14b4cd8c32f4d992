"""In place of compiled kernels: Triton's, FlashAttention's and vLLM's own.

The Python that launches them is real, and allocates what it would. A stand-in notes the launch and
checks its tensors' device. Only the head's have an effect, which is to make up predictions.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor

from vllm_dllm.model_executor.attention import flash
from vllm_dllm.tools.bench.shapes import vocabulary
from vllm_dllm.tools.rehearsal.device import Device

GREEDY_TOKEN, DRAWN_TOKEN = map(vocabulary(512).index, "ab")
"""What the head predicts in a launch with no sampling, and in any other."""

# Those of vLLM's kernels that write only to their arguments, by their library.
_IN_PLACE = {
    "_C": "rms_norm fused_add_rms_norm rotary_embedding silu_and_mul gelu_tanh_and_mul",
    "_moe_C": "moe_align_block_size moe_sum",
}


class Kernels:
    def __init__(self, device: Device) -> None:
        self._device, self._random = device, torch.Generator().manual_seed(0)

    def launch(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._device.launch(name, [*args, *kwargs.values()])

    def triton_launcher(self, kernel: Any, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            self.launch(kernel.__name__, *args, **kwargs)
            if kernel.__module__.endswith("head_triton") and "results" in kernel.arg_names:
                given = dict(zip(kernel.arg_names, args, strict=False))
                self._predict(given["results"].twin, greedy=given["settings"] is None)

        return launch

    def _predict(self, results: Tensor, greedy: bool) -> None:
        with torch._C._DisableTorchDispatch():
            results.uniform_(0.3, 1, generator=self._random)
            results[:, :2] = GREEDY_TOKEN if greedy else DRAWN_TOKEN

    def get_scheduler_metadata(self, batch_size: int, **kwargs: Any) -> Tensor:
        self.launch("get_scheduler_metadata", **kwargs)
        return kwargs["cache_seqlens"].new_empty(1 + 2 * (batch_size + -batch_size % 4))

    def flash_attn_varlen_func(
        self, q: Tensor, out: Tensor, num_splits: int, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        splits = q.new_empty((num_splits * (num_splits > 1), *q.shape), dtype=torch.float32)
        self.launch("flash_attn_varlen_func", q, out, splits, **kwargs)
        return out, q.new_empty((q.size(1), len(q)), dtype=torch.float32)

    def grouped_topk(
        self, scores: Tensor, groups: int, top_groups: int, count: int, *rest: Any
    ) -> tuple[Tensor, Tensor]:
        self.launch("grouped_topk", scores, *rest)
        new = partial(scores.new_empty, (len(scores), count))
        return new(dtype=torch.float32), new(dtype=torch.int32)

    def view_of_host(self, tensor: Tensor) -> Tensor:
        """Pinned memory as the device sees it, which takes none of its own."""
        with torch._C._DisableTorchDispatch():
            return self._device.adopt(tensor.detach(), size=0)


@contextmanager
def kernels_on(device: Device) -> Iterator[None]:
    import vllm._custom_ops  # noqa: F401  (first, or it would take the stand-ins for torch's ops)
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    kernels = Kernels(device)
    compiled: dict[tuple[str, str], Any] = {
        (library, name): partial(kernels.launch, name)
        for library, names in _IN_PLACE.items()
        for name in names.split()
    }
    compiled["_C", "get_cuda_view_from_cpu_tensor"] = partial(kernels.view_of_host)
    compiled["_moe_C", "grouped_topk"] = partial(kernels.grouped_topk)
    attention = SimpleNamespace(
        get_scheduler_metadata=kernels.get_scheduler_metadata,
        flash_attn_varlen_func=kernels.flash_attn_varlen_func,
        reshape_and_cache_flash=partial(kernels.launch, "reshape_and_cache_flash"),
    )

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        return kernels.triton_launcher(kernel, grid)

    def route(gate: Any, x: Tensor) -> Any:  # vLLM would build one of several kernels for the card
        kernels.launch("router", x, gate.weight)
        return gate._return(x.new_empty((len(x), gate.output_size), dtype=torch.float32))

    # Gemma imports vLLM's compiler only to tag its parts, and that import needs every real kernel.
    compiler: Any = SimpleNamespace(set_model_tag=nullcontext, model_tag="backbone")
    sys.modules["vllm.compilation.backends"] = compiler
    with ExitStack() as stack:
        for (library, name), kernel in compiled.items():
            stack.enter_context(
                patch.object(getattr(torch.ops, library), name, kernel, create=True)
            )
        stack.enter_context(patch.object(triton.JITFunction, "__getitem__", launcher))
        stack.enter_context(patch.object(GateLinear, "forward", route))
        stack.enter_context(patch.object(flash, "vllm_kernels", lambda: attention))
        yield
