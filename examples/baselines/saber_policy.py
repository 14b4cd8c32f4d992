"""`saber`: adaptive acceleration with backtracking (zhaoyMa/Saber).

It commits the masks that are surer than the tokens so far were on average. Then it masks again the
few tokens whose confidence has fallen the most since the last step.
"""

import torch
from torch import Tensor

from vllm_dllm.policies import Block, Field, Integer, Options, Policy, Prediction, top

COMMITS_A_REMASK = 8


class Saber(Policy):
    options = {"tokens_per_step": Integer(2, 1)}
    fields = {
        "last_confidence": Field(torch.float32),
        "committed_at": Field(torch.float32),  # the confidence of a position's last commit, or 0
        # The sum and the count of those in earlier blocks.
        "earlier": Field(torch.float32, size=2, outlives_block=True),
    }

    def reads(self, block: Block) -> Tensor:
        return block.answer

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        state, confidence, least = block.state, prediction.confidence, options.tokens_per_step
        total, count = (state.earlier + _sum_and_count(state.committed_at)).split(1, dim=1)
        bar = torch.where(count > 0, total / count, 1.0)
        commits = (block.masked & (confidence > bar)).sum(1, keepdim=True).maximum(least)
        chosen = top(confidence, block.masked, commits)
        block.commit(chosen, prediction.candidate)
        state.committed_at = confidence.where(chosen, state.committed_at)

        goes_on = block.masked.any(1, keepdim=True)
        remasks = (least // 2).maximum(-(-commits // COMMITS_A_REMASK)).minimum(commits - 1)
        block.remask(top(state.last_confidence - confidence, block.filled, remasks * goes_on))
        block.pending = block.filled & goes_on
        state.last_confidence = confidence
        state.earlier = state.earlier + _sum_and_count(state.committed_at) * ~goes_on


def _sum_and_count(confidences: Tensor) -> Tensor:
    return torch.stack([confidences.sum(1), (confidences > 0).sum(1)], dim=1)
