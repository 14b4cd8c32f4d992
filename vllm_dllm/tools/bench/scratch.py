"""The most memory that the sampler needs, at 256 requests and a real vocabulary."""

import numpy as np
import torch

from vllm_dllm.config.hardware import torch_device
from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import BLOCK_CAUSAL, ModelTraits
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import GraphLauncher, Launch
from vllm_dllm.model_executor.step.policy_programs import Embeddings
from vllm_dllm.scheduler.params import DecodingParams
from vllm_dllm.tools.bench import shapes
from vllm_dllm.tools.bench.measure import peak_mib, reset_peak

REQUESTS, BLOCK, HIDDEN = 256, 32, 64  # the head's input width does not touch its scratch


@torch.inference_mode()
def measure_scratch(dtype: torch.dtype) -> float:
    """In MiB. Most requests are greedy, and some take each of the costlier paths."""
    device, count = torch_device(), REQUESTS * BLOCK
    model = ModelTraits(BLOCK_CAUSAL, shapes.MASK, (shapes.END,), shapes.VOCAB, shapes.VOCAB)
    weight = torch.randn(HIDDEN, shapes.VOCAB, dtype=dtype, device=device)
    hidden = torch.randn(2 * count + 1, HIDDEN, dtype=dtype, device=device)
    denoiser = Denoiser(
        model,
        Embeddings(hidden.__getitem__, hidden),
        lambda states: states @ weight,
        GraphLauncher(device),
        Buckets(REQUESTS),
        context=3 * BLOCK,
        width=BLOCK,
    )
    defaults = DecodingDefaults(model, {"decoding": "fixed", "block_length": BLOCK})
    for slot in range(REQUESTS):
        costly = slot < 4
        sampling = Sampling(1.0, top_p=0.9, logit_bias={0: 1.0}) if costly else Sampling()
        values = defaults.resolve({"decoding": "s2d2"} if costly else {})
        decoding = DecodingParams(defaults.layout(values, 1, BLOCK - 1, 3 * BLOCK), values)
        denoiser.add_policy(values["decoding"])
        denoiser.add(str(slot), decoding, sampling, [0], kept=0)

    before, no_inputs = reset_peak(), Launch(None, lambda plan: None, np.zeros(0, np.int64))
    for slots in (np.arange(REQUESTS), np.arange(4)):  # drafts, and then their verification
        room = np.full(len(slots), 2 * BLOCK)
        step = denoiser.plan(slots, room, room, {})
        assert step is not None
        denoiser.launch(step, no_inputs, lambda: hidden[:-1])
        denoiser.settle(step)
    return peak_mib() - before
