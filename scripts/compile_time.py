"""The seconds that compiling the built-in policies adds to a first start, and to a second.

It needs no GPU, but a C++ compiler: on a CPU, Inductor emits C++ in place of Triton.
"""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.frontend.settings import usable_policies
from vllm_dllm.model_executor.compilation.policies import PolicyCompiler
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import GraphLauncher
from vllm_dllm.model_executor.step.warm_up import warm_up
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing.simulator import CONTEXT, made_up_denoiser, made_up_model
from vllm_dllm.tools.bench.measure import in_own_process
from vllm_dllm.tools.tables import print_table

REQUESTS, WIDTH = 64, 32


@torch.inference_mode()
def seconds_by_policy(cache: Path) -> dict[str, str]:
    model = made_up_model(bidirectional=False, shifted=False)
    embeddings = made_up_denoiser(model, REQUESTS, WIDTH).embeddings
    buckets = Buckets.for_graphs(REQUESTS, len(embeddings.inputs) - 1, [WIDTH])
    launcher = GraphLauncher(torch.device("cpu"))
    denoiser = Denoiser(model, embeddings, torch.clone, launcher, buckets, CONTEXT, WIDTH)
    defaults = DecodingDefaults(model, {"decoding": "fixed", "block_length": WIDTH})
    policies = [name for name in usable_policies(defaults) if name in BUILT_IN]
    for name in policies:
        denoiser.add_policy(name)
    warm_up(denoiser)
    compiler, seconds = PolicyCompiler(denoiser, cache), {}
    for name in policies:
        values = defaults.resolve({"decoding": name})
        started = time.perf_counter()
        if faults := compiler.compile(name, [values]):
            raise RuntimeError(f"Some programs stayed plain: {faults}")
        seconds[name] = time.perf_counter() - started
    return {name: f"{s:.0f}" for name, s in (seconds | {"all": sum(seconds.values())}).items()}


def main() -> None:
    with TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
        starts = [
            {"start": start} | in_own_process(seconds_by_policy, Path(folder, "ours"))
            for start in ("first", "second")
        ]
    print_table(starts)


if __name__ == "__main__":
    main()
