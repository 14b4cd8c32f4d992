"""The GPU's step program on a CPU engine: recorded once at start, and replayed on fixed buffers."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count

import pytest
import torch
from torch.overrides import TorchFunctionMode
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests.support.engines import engine_on
from tests.support.gpu_twins import gpu_attention
from vllm_dllm.model_executor import runner as runner_module
from vllm_dllm.model_executor.recorder import record, recording
from vllm_dllm.model_executor.runner import DiffusionModelRunner


class Calls(TorchFunctionMode):
    """Counts graph replays, and the torch calls between them."""

    def __init__(self):
        super().__init__()
        self.made, self.replaying = [], False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if not self.replaying and name not in ("__get__", "__len__"):  # those ask for a shape
            self.made.append((name, args))
        return func(*args, **(kwargs or {}))

    def replay(self, recorded):
        self.made.append(("replay", ()))
        self.replaying = True
        recorded.replay()
        self.replaying = False

    def tally(self, launcher):
        """By name, with the copies to and from pinned memory told apart."""
        names = Counter()
        for name, args in self.made:
            target = args[0].data_ptr() if name == "copy_" else None
            name = "upload" if target == launcher._plans.device.data_ptr() else name
            names["read back" if target == launcher._outputs.host.data_ptr() else name] += 1
        return names


class Graph:
    """In place of `torch.cuda.CUDAGraph`."""

    def __init__(self, calls):
        self.calls, self.recorded = calls, None

    @contextmanager
    def capturing(self, pool, stream):
        """In place of `torch.cuda.graph`."""
        assert (pool, stream) == (BackboneGraphs.pool, BackboneGraphs.capture_stream)
        with recording() as self.recorded:
            yield

    def replay(self):
        self.calls.replay(self.recorded)


class BackboneGraphs:
    """In place of the manager of vLLM's full graphs, which needs CUDA."""

    pool, capture_stream = "the pool", "the stream"

    def __init__(self, runner, sizes, calls):
        self.sizes, self.graphs, self.backbone = sizes, {}, runner.backbone
        self.hidden = torch.zeros_like(runner.model_state.inputs_embeds)
        for rows in sizes:
            runner.builder._run([self.backbone.idle_inputs(rows)])

            def forward(rows=rows):
                self.hidden[:rows] = runner.model(**self.backbone.model_inputs(rows))

            with self.backbone.forward_context(self.dispatch(1, rows)):
                self.graphs[rows] = partial(calls.replay, record(forward)), get_forward_context()

    def needs_capture(self):
        return True

    def dispatch(self, num_reqs, num_tokens, *_, **__):
        rows = next(size for size in self.sizes if size >= num_tokens)
        return BatchExecutionDescriptor(CUDAGraphMode.FULL, rows, num_reqs=None)

    def run_fullgraph(self, shape):
        replay, context_of_capture = self.graphs[shape.num_tokens]
        with override_forward_context(context_of_capture):
            replay()
        return self.hidden[: shape.num_tokens]


@contextmanager
def recorded_engine_on(folder, decoding=None, max_num_batched_tokens=1024, flash_version=3, **args):
    """Overlap is on, as on a GPU. The engine's `calls` counts what runs outside graphs."""
    args = {"async_scheduling": True, "max_num_batched_tokens": max_num_batched_tokens} | args
    with gpu_attention(flash_version), pytest.MonkeyPatch.context() as patch:
        patch.setattr(DiffusionModelRunner, "uses_graphs", True)
        with engine_on(folder, decoding, **args) as engine, torch.inference_mode():
            runner, engine.calls = engine.runner, Calls()
            sizes = [size for size in (16, 64, 128, 256, 512) if size < max_num_batched_tokens]
            sizes.append(max_num_batched_tokens)
            runner.cudagraph_manager = BackboneGraphs(runner, sizes, engine.calls)
            runner.compilation_config.prefill_cudagraph_capture_token_sizes = sizes
            with cuda_graphs(engine.calls):
                runner.capture_model()
            yield engine


@contextmanager
def cuda_graphs(calls):
    """The runner's own capture then runs. Each look at the card finds 1 MiB less of it free."""
    free = count(1 << 30, -(1 << 20))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GPUModelRunner, "capture_model", lambda *_, **__: 0)
        patch.setattr(runner_module, "graph_capture", lambda *_: nullcontext())
        patch.setattr(runner_module, "capture_pool", lambda pool, _: nullcontext(pool))
        patch.setattr(torch.cuda, "CUDAGraph", partial(Graph, calls))
        patch.setattr(torch.cuda, "graph", Graph.capturing)
        patch.setattr(torch.accelerator, "get_memory_info", lambda: (next(free), 1 << 30))
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        yield
