"""Decode one made-up request at start-up, so that no real one waits for Numba's compiler."""

import numpy as np

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.model_executor.step import rows
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.launcher import Launch


def rehearse(denoiser: Denoiser) -> None:
    """The request samples, has a penalty and looks ahead, so that it reaches the compiled loops of
    each. No backbone runs."""
    context, slot = denoiser.cursors.history.shape[1], np.zeros(1, np.int64)
    block = min(2, denoiser.width)
    keys = {"decoding": "fixed", "block_length": block, "lookahead": 1}
    defaults = DecodingDefaults(denoiser.model, keys)
    values = defaults.resolve({})
    layout = defaults.layout(values, 1, min(2, context - 1), context)
    sampling = Sampling(temperature=1.0, presence_penalty=1.0)
    slot[0], _ = denoiser.add("", defaults.params(values, layout), sampling, [0], kept=0)

    grant, no_inputs = np.array([len(denoiser.head.hidden)]), Launch(None, lambda _: None, slot)
    while step := denoiser.plan(slot, grant, np.array([context]), {}):
        denoiser.launch(step, no_inputs, lambda: denoiser.head.hidden[:0])
        denoiser.settle(step)
        denoiser.lookahead.assumed_tokens(slot[0])
        rows.predicting_rows(step.records, step.pass_rows.places[:0], slot[:0])
    denoiser.remove("")
