"""Compile a trace, or load what an earlier start made of the same one."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch._inductor import CompiledArtifact, config, standalone_compile

from vllm_dllm.config.hardware import describe_hardware
from vllm_dllm.model_executor.compilation.tracing import Trace

OPTIONS: dict[str, Any] = {
    # The tensors are tiny, so a kernel costs its launch. Fuse all that can be fused.
    "aggressive_fusion": True,
    "max_fusion_size": 256,
    "score_fusion_memory_threshold": 0,
    # Round as the plain program does, and alike on every rank: nothing is chosen by timing it.
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "triton.autotune_at_compile_time": False,
    # It would move a read of a table behind the write, which then needs a copy of the whole table.
    "reorder_for_locality": False,
    # These find nothing to gain in a policy, and take seconds.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "cpp.simdlen": 1,  # vector code would make a CPU's compiling half as long again
}


def compile_trace(trace: Trace) -> CompiledArtifact:
    options = {"config_patches": OPTIONS}
    return standalone_compile(trace.graph, list(trace.examples), options=options)


def compile_or_load(trace: Trace, cache: Path | None) -> Callable[..., Any]:
    if cache is None:
        return compile_trace(trace)
    path = cache / _digest(trace)
    # A missing or damaged file is made again. Under other options, its C++ would be built again.
    with suppress(Exception), config.patch(OPTIONS):
        return CompiledArtifact.load(path=str(path))
    shapes = trace.mode.shape_env
    assert shapes is not None
    assumed = len(shapes.guards)
    artifact = compile_trace(trace)
    # A later start could not tell what else the compiler had assumed of the count of windows.
    if len(shapes.guards) == assumed:
        with suppress(OSError, RuntimeError):  # a read-only cache only costs time
            cache.mkdir(parents=True, exist_ok=True)
            artifact.save(path=str(path))
    return artifact


def _digest(trace: Trace) -> str:
    """Of the torch calls and not of the source, so no edit to a policy or its imports is missed."""
    tensors = [(t.shape, t.stride(), t.dtype, t.device) for t in trace.examples]
    constants = [buffer.tolist() for buffer in trace.constants]
    facts = trace.graph.code, tensors, constants, OPTIONS, torch.__version__, describe_hardware()
    return hashlib.sha256(repr(facts).encode()).hexdigest()
