"""The entropy-bounded sampler (EB-Sampler), as a policy in a package of its own.

Rank the masks, and commit the longest prefix whose entropies, less the largest of them,
sum to at most `entropy_bound`. One position always fits.
"""

import torch

from vllm_dllm.policies import ORDER, Block, Number, Options, Policy, Prediction, priority, top


class EntropyBounded(Policy):
    options = {"entropy_bound": Number(0.35, low=0), "order": ORDER}

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        # Tensors are [requests, width], and options [requests, 1].
        score = torch.where(block.masked, priority(prediction, options), -torch.inf)
        order = score.argsort(dim=1, descending=True, stable=True)
        entropy = prediction.entropy.gather(1, order)
        excess = entropy.cumsum(1) - entropy.cummax(1).values
        count = (excess <= options.entropy_bound).cumprod(1).sum(1, keepdim=True)
        block.commit(top(score, block.masked, count), prediction.candidate)
