"""Compile every Triton kernel for sm_80 and sm_90, at a 7B model's sizes. It needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vllm_dllm.kernels import attention_triton, embedding_triton, statistics_triton

KERNELS = [
    (
        attention_triton.window_attention_kernel,
        "*bf16 *bf16 *bf16 *i32 *i32 *i32 fp32 i32 i32 i32 i32",
        [7, 8, 128, 128, 16, attention_triton.QUERIES, attention_triton.KEYS],
    ),
    (
        statistics_triton.summarise_kernel,
        "*bf16 *i64 *fp32 i32 i32 i32",
        [statistics_triton.TILE, statistics_triton.BANNED, statistics_triton.LOGIT_LIMIT],
    ),
    (embedding_triton.guide_and_probe_kernel, "*fp32 " * 5 + "i32", [3584, 4096, 1e-12]),
]

if __name__ == "__main__":
    for kernel, types, constants in KERNELS:
        types = types.split() + ["constexpr"] * len(constants)
        signature = dict(zip(kernel.arg_names, types, strict=True))
        values = dict(zip(kernel.arg_names[-len(constants) :], constants, strict=True))
        for architecture in (80, 90):
            target = GPUTarget("cuda", architecture, 32)
            compiled = triton.compile(ASTSource(kernel, signature, values), target)
            assert compiled.metadata.shared <= 99 << 10  # the least that any such GPU offers
