"""Compile every Triton kernel for sm_80, sm_90 and sm_100, at a 7B model's sizes. It needs no GPU.

The real launchers run, so Triton specialises each kernel on its arguments as it would on a card.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support import gpu_twins
from vllm_dllm.config.traits import BLOCK_CAUSAL, ModelTraits
from vllm_dllm.kernels import embedding_triton, head_triton
from vllm_dllm.model_executor.attention import flash
from vllm_dllm.model_executor.attention.paged import Shape
from vllm_dllm.tools.checks.sample_logits import sample_filters
from vllm_dllm.tools.checks.sample_pass import SamplePass, paged_attention

ARCHITECTURES = 80, 90, 100
SHAPE = Shape(28, 4, 128, 16, torch.bfloat16)
WIDE_HEADS = Shape(16, 8, 256, 64, torch.bfloat16), Shape(16, 2, 512, 64, torch.bfloat16)  # Gemma's
MODEL = ModelTraits(BLOCK_CAUSAL, 151666, (), vocab_size=152064, tokenizer_size=151667)


def compile_for(architecture):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )


def compile_and_do_not_launch(kernel, grid):
    def launch(*args, **kwargs):
        compiled = kernel.warmup(*args, grid=grid, **kwargs)
        assert compiled.metadata.shared <= 99 << 10  # the least that any such GPU offers
        launched.add(compiled.hash)

    return launch


def attend(rows, shape=SHAPE, **options):
    SamplePass([], shape, rows).run(paged_attention(shape, torch.device("cpu"), **options))


def launch_all(architecture, rows):
    attend(rows, flash_version={80: None, 90: 3, 100: 4}[architecture])
    attend(rows, splits_keys=True)
    for shape in WIDE_HEADS:
        attend(rows, shape, flash_version=None if architecture == 80 else 4)
    logits, filters = torch.zeros(rows, MODEL.vocab_size).bfloat16(), sample_filters(rows, MODEL)
    head_triton.predict(logits, None if architecture == 80 else filters, MODEL)
    head_triton.resample(logits, logits, filters.key, filters, MODEL)
    embeds, weights = torch.zeros(rows, 4, 3584), torch.zeros(rows, 4)
    embedding_triton.guide_and_probe(embeds, embeds[:, :1], weights, weights, 1e-12)


if __name__ == "__main__":
    launched = set()
    triton.JITFunction.__getitem__ = compile_and_do_not_launch
    flash.vllm_kernels = lambda: gpu_twins.COMPILED
    for architecture in ARCHITECTURES:
        compile_for(architecture)
        launch_all(architecture, rows=16)
        warm = set(launched)
        for rows in (1, 7):
            launch_all(architecture, rows)
        assert launched == warm, "a new count of rows would compile in live traffic"
