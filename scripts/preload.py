"""What every server imports. The process that servers fork from imports it once."""

import gc

import vllm.entrypoints.cli.serve
import vllm.entrypoints.openai.api_server
import vllm.model_executor.models.llama
import vllm.model_executor.models.qwen3
import vllm.v1.engine.async_llm  # noqa: F401
from numba.core.registry import cpu_target

import vllm_dllm.model_executor.worker  # noqa: F401

cpu_target.target_context.refresh()  # Numba loads most of itself here
gc.freeze()
