"""The real engine, from its front end to its attention, started on a `Device`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from vllm_dllm.kernels import switches
from vllm_dllm.tools.bench.gpu.published import OURS, REHEARSED
from vllm_dllm.tools.bench.shapes import write_without_weights
from vllm_dllm.tools.rehearsal.cards import Card
from vllm_dllm.tools.rehearsal.device import Device
from vllm_dllm.tools.rehearsal.driver import VirtualMemory, driver_of
from vllm_dllm.tools.rehearsal.faults import MovedBuffer
from vllm_dllm.tools.rehearsal.graphs import check_buffers
from vllm_dllm.tools.rehearsal.kernels import kernels_on
from vllm_dllm.tools.rehearsal.platform import enter_cuda_platform

# All that differs from the defaults. Compiling needs a card, so the backbone calls vLLM's own
# fused kernels, the experts are its Triton ones, and its warm-ups of other kernels are left out.
_ARGUMENTS: dict[str, Any] = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "use_tqdm_on_load": False,
    "compilation_config": {"mode": 0},
    "kernel_config": {
        "moe_backend": "triton",
        "enable_jit_warmup": False,
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
    },
}


class Rehearsal:
    """An engine that has started."""

    def __init__(self, llm: Any, device: Device) -> None:
        self.llm, self.device = llm, device
        self._first_late_buffer = device.next_number()

    @property
    def runner(self) -> Any:
        return self.llm.llm_engine.model_executor.driver_worker.worker.model_runner

    def check_nothing_moved(self) -> None:
        """Call it while no request runs. It covers the graphs that no pass has replayed too."""
        for captured in self.device.captures:
            check_buffers(captured, self.device)
        for number, buffer in self.device.buffers.items():
            if number > self._first_late_buffer:
                raise MovedBuffer(f"A {buffer.name} was made after start-up, and is still held.")


@contextmanager
def on_card(card: Card) -> Iterator[Device]:
    """Meanwhile, torch and vLLM take it that this machine has `card`."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM switches Triton off, for want of a driver
    os.environ[switches.VARIABLE] = switches.setting_without("compile")
    device = Device(card)
    with torch.compiler.set_stance("force_eager"), driver_of(device):
        enter_cuda_platform()
        with kernels_on(device):
            yield device


@contextmanager
def rehearsal_of(model: str, card: Card, **args: Any) -> Iterator[Rehearsal]:
    """`model` is one of `REHEARSED`. `args` are those of `vllm.LLM`, but the defaults are those of
    `vllm serve`."""
    with ExitStack() as stack:
        device = stack.enter_context(on_card(card))
        from vllm import EngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils import vmm_driver

        from vllm_dllm.model_executor.runner import DiffusionModelRunner
        from vllm_dllm.tools.engine import running_engine

        vmm_driver.get_vmm_driver.cache_clear()
        stack.enter_context(
            patch.object(vmm_driver, "CudaVmmDriver", lambda: VirtualMemory(device))
        )
        record = _replaying_with_values(DiffusionModelRunner._record)
        stack.enter_context(patch.object(DiffusionModelRunner, "_record", record))
        folder = Path(stack.enter_context(TemporaryDirectory())) / model
        write_without_weights(REHEARSED[model].config(OURS), folder)
        rows = EngineArgs.get_batch_defaults(world_size=1)[0][UsageContext.OPENAI_API_SERVER]
        args = _ARGUMENTS | {"max_num_batched_tokens": rows} | args
        llm = stack.enter_context(running_engine(str(folder), **args))
        yield Rehearsal(llm, device)


def _replaying_with_values(record: Callable[..., Any]) -> Callable[..., Any]:
    """A `Graph` cannot see the program that it captures, so this hands it over."""

    def recorded(runner: Any, program: Callable[[], None]) -> Callable[[], None]:
        graph = record(runner, program).__self__
        return lambda: graph.replay_with_values(program)

    return recorded
