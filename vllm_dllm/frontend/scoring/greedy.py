"""Whether greedy decoding gives a continuation, which tasks such as LAMBADA count as accuracy."""

from collections.abc import Sequence
from typing import Any

from vllm_dllm.frontend.scoring.copies import BATCH_COPIES, Batch, Estimator
from vllm_dllm.frontend.scoring.offline import read, run_batch
from vllm_dllm.frontend.scoring.texts import LEFT_TO_RIGHT, Pair


def are_greedy(llm: Any, estimator: Estimator, pairs: Sequence[Pair], adapter: Any) -> list[bool]:
    if not estimator.model.bidirectional:
        method = estimator.method._replace(name=LEFT_TO_RIGHT)
        causal = Estimator(estimator.config, estimator.defaults, method)
        return [all(r.rank == 1 for r in own) for own in read(llm, causal, pairs, adapter)]
    parts = (pairs[first : first + BATCH_COPIES] for first in range(0, len(pairs), BATCH_COPIES))
    return [verdict for part in parts for verdict in _unmask(llm, estimator, part, adapter)]


def _unmask(llm: Any, estimator: Estimator, pairs: Sequence[Pair], adapter: Any) -> list[bool]:
    """Each round fills the most confident mask. A pair leaves at its first wrong token."""
    verdicts = [True] * len(pairs)
    masks = {index: set(pair.positions) for index, pair in enumerate(pairs)}
    while masks := {index: left for index, left in masks.items() if left and verdicts[index]}:
        batch = Batch(estimator)
        for index, left in masks.items():
            batch.add(pairs[index], [dict.fromkeys(left, 1.0)])
        for index, readings in zip(masks, run_batch(llm, batch, adapter, 1), strict=True):
            filled = max(readings, key=lambda reading: reading.top_logprob)
            verdicts[index] = filled.rank == 1
            masks[index].remove(filled.position)
    return verdicts
