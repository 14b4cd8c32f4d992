"""The suite `kernels`: what each policy's compiled programs launch in a pass on a GPU."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_dllm.config.traits import ModelTraits, Pattern
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.model_executor.compilation.policies import trace_launch
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import GraphLauncher
from vllm_dllm.model_executor.step.policy_programs import Embeddings
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.tools.bench.generated import Generated, generate_for_a_gpu
from vllm_dllm.tools.bench.gpu.published import Shape
from vllm_dllm.tools.bench.gpu.suite import GUESSES

SHAPE = "LLaDA2.0-mini"  # it has wide blocks, which fuse less
_REQUESTS, _ROWS = 256, 2048

Programs = Mapping[str, Generated]  # by kind: embedding, step, check and guess


class KernelCount(NamedTuple):
    decoding: str
    lookahead: int
    kernels: int

    @property
    def goal(self) -> int:
        alone, with_guesses = (60, 800) if self.decoding == "dico" else (25, 350)
        return with_guesses if self.lookahead else alone


@torch.inference_mode()
def generate_programs(shape: Shape) -> dict[str, Programs]:
    """For each built-in policy, with its default options."""
    vocab, hidden, width = shape.sizes["vocab_size"], shape.sizes["hidden_size"], shape.block_length
    pattern = Pattern("block", noisy_blocks=True)  # it takes every policy
    model = ModelTraits(pattern, vocab - 1, (vocab - 2,), vocab, vocab)
    table, inputs = (torch.empty(n, hidden, dtype=torch.bfloat16) for n in (vocab, _ROWS + 1))
    embeddings = Embeddings(partial(F.embedding, weight=table), inputs)
    launcher, buckets = GraphLauncher(inputs.device), Buckets.for_graphs(_REQUESTS, _ROWS, [width])
    denoiser = Denoiser(model, embeddings, torch.clone, launcher, buckets, _ROWS, width)

    programs: dict[str, Programs] = {}
    for name in BUILT_IN:
        denoiser.add_policy(name)
        values = DecodingDefaults(model, {"decoding": name, "block_length": width}).resolve({})
        launches = denoiser.runner(name).idle_launches(buckets.count(1, width), width, [values])
        programs[name] = {
            launch.name.kind: generate_for_a_gpu(trace_launch(launcher, launch))
            for launch in launches
            if launch.name
        }
    return programs


def count_kernels(by_policy: Mapping[str, Programs]) -> list[KernelCount]:
    """With guesses, the count is that of a pass in which every one of them has found its rows."""
    counts = []
    for name, programs in by_policy.items():
        of = {"embedding": 0} | {kind: code.launches for kind, code in programs.items()}
        chain = (1 + GUESSES) * (of["embedding"] + of["check"]) + GUESSES * of["guess"]
        counts.append(KernelCount(name, 0, of["embedding"] + of["step"]))
        counts.append(KernelCount(name, GUESSES, chain))
    return counts
