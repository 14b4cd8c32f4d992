"""`klass`: KL-adaptive stability sampling (shkim0116/KLASS).

It commits the masks that are confident, and whose whole distribution has stopped moving.
"""

import torch

from vllm_dllm.policies import Block, Field, Integer, Number, Options, Policy, Prediction, top

LONGEST_HISTORY = 8


class KLASS(Policy):
    options = {
        "threshold": Number(0.9, 0, 1),
        "kl_threshold": Number(0.01, 0),
        "history": Integer(2, 1, LONGEST_HISTORY),
        "tokens_per_step": Integer(1, 1),
    }
    # Each position's last divergences, the newest first.
    fields = {"recent": Field(torch.float32, torch.inf, size=(None, LONGEST_HISTORY))}
    wants_divergence = True

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        assert prediction.divergence is not None
        recent = torch.cat([prediction.divergence[..., None], block.state.recent[..., :-1]], dim=2)
        block.state.recent = recent
        too_old = torch.arange(LONGEST_HISTORY, device=recent.device) >= options.history[..., None]
        stable = ((recent < options.kl_threshold[..., None]) | too_old).all(2)

        ready = block.masked & stable & (prediction.confidence > options.threshold)
        best = top(prediction.confidence, block.masked, options.tokens_per_step)
        block.commit(ready.where(ready.any(1, keepdim=True), best), prediction.candidate)
