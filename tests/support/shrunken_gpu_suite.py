"""`vllm-dllm bench gpu` on any device: small shapes, and every runner in this process.

On a CPU vLLM's own runners need Triton's interpreter. Run it in a process of its own.
"""

from dataclasses import replace
from functools import partial

import torch

from vllm_dllm.tools.bench.gpu.published import SHAPES
from vllm_dllm.tools.bench.gpu.suite import Scale
from vllm_dllm.tools.cli import bench, bench_gpu
from vllm_dllm.tools.cli.main import main

SMALL = {
    **dict.fromkeys(["hidden_size", "intermediate_size"], 128),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_group", "topk_group"], 2),
    "head_dim": 64,
    "vocab_size": 288,
    "moe_intermediate_size": 64,
    "num_experts": 16,
}


def run(*flags):
    for name, shape in SHAPES.items():
        sizes = {key: SMALL.get(key, size) for key, size in shape.sizes.items()}
        SHAPES[name] = replace(shape, sizes=sizes, block_length=4, tokens_per_step=2)
    bench.torch_device = lambda: torch.device("cuda")
    bench.Scale = partial(Scale, (1, 2), prompt_length=4, new_tokens=8, repeats=1, matrix_side=256)
    bench_gpu.in_own_process = lambda function, *args: function(*args)
    return main(["bench", "gpu", "--layers=2", *flags])
