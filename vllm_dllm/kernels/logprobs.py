"""The logprobs that vLLM reports, for generated tokens and for scored ones."""

import torch
from torch import Tensor


def rank_tokens(
    logits: Tensor,  # [rows, vocab]
    tokens: Tensor,  # [rows, 1]
    likeliest: int,
    chosen: Tensor | None = None,  # [rows, ids], padded with -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns ids and their logprobs, both [rows, 1 + count], and each token's rank from 1.

    A row's ids are its token and then the `likeliest`, of which its `chosen` replace the first.
    """
    logprobs, ids = logits.log_softmax(-1, dtype=torch.float32), tokens
    num_chosen = 0 if chosen is None else chosen.size(1)
    if count := max(likeliest, num_chosen):
        others = logprobs.topk(count).indices
        if chosen is not None:
            others[:, :num_chosen] = chosen.where(chosen >= 0, others[:, :num_chosen])
        ids = torch.cat([tokens, others], dim=1)
    reported = logprobs.gather(1, ids)
    ranks = (logprobs > reported[:, :1]).sum(1, dtype=torch.int32) + 1
    return ids.int(), reported, ranks
