"""The most memory that the sampler needs, at 256 requests and a real vocabulary."""

import numpy as np
import torch

from vllm_dllm.bench import shapes
from vllm_dllm.bench.measure import peak_mib, reset_peak
from vllm_dllm.config.hardware import torch_device
from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.model_executor.step.head import Head, Reads

REQUESTS, BLOCK, HIDDEN = 256, 32, 64  # the head's input width does not touch its scratch


@torch.inference_mode()
def measure_scratch(dtype: torch.dtype) -> float:
    """In MiB. Most requests are greedy, and some take each of the costlier paths."""
    device, count = torch_device(), REQUESTS * BLOCK
    model = ModelTraits(False, False, shapes.MASK, (shapes.END,), shapes.VOCAB, shapes.VOCAB)
    weight = torch.randn(HIDDEN, shapes.VOCAB, dtype=dtype, device=device)
    head = Head(model, lambda hidden: hidden @ weight, REQUESTS, BLOCK, device)
    for slot in range(REQUESTS):
        costly = slot < 4
        sampling = Sampling(1.0, top_p=0.9, logit_bias={0: 1.0}) if costly else Sampling()
        head.add(slot, sampling, 0, from_p=costly, resamples=costly)
    slots, columns = np.divmod(row := np.arange(count), BLOCK)
    hidden = torch.randn(count, HIDDEN, dtype=dtype, device=device)
    drafts, before = torch.zeros(count, dtype=torch.long, device=device), reset_peak()
    for verifying in (False, True):
        head.predict(
            hidden, Reads(slots, columns, columns, columns, np.full(count, verifying), row), drafts
        )
    return peak_mib() - before
