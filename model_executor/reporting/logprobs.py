"""A token's logprobs are those of the pass that last wrote it.

That pass can be long past when the token is sent, so its hidden state is kept until then:
on the host, where requests with long blocks cannot exhaust the device's memory.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels import statistics
from vllm_dllm.model_executor.step import rows
from vllm_dllm.model_executor.step.outcome import Outcome
from vllm_dllm.model_executor.step.slots import upload
from vllm_dllm.model_executor.step.step import Step

# The token and the likeliest ones, their logprobs, the token's rank, each request's first row.
Logprobs = tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]


@dataclass
class _Wanted:
    count: int
    width: int
    hidden: Tensor | None = None


class LogprobKeeper:
    def __init__(self) -> None:
        self._wanted: dict[str, _Wanted] = {}

    def add(self, req_id: str, count: int, width: int) -> None:
        self._wanted[req_id] = _Wanted(count, width)

    def remove(self, req_id: str) -> None:
        self._wanted.pop(req_id, None)

    def collect(
        self, step: Step, outcome: Outcome[np.ndarray], emitted: list[list[int]]
    ) -> Logprobs | None:
        if not self._wanted:
            return None
        self._keep(step, outcome)
        tokens: list[int] = []
        w, hidden, first_rows, count = step.windows, [], [], 0
        for index, req_id in enumerate(step.req_ids):
            first_rows.append(len(tokens))
            if (wanted := self._wanted.get(req_id)) and emitted[index]:
                assert wanted.hidden is not None
                first = w.known[index] - w.sub_start[index]
                hidden.append(wanted.hidden[first : first + len(emitted[index])])
                tokens += emitted[index]
                count = max(count, wanted.count)
        if not tokens:
            return None
        size = step.denoiser.head.slice_rows
        parts = zip(torch.cat(hidden).split(size), torch.tensor(tokens).split(size), strict=True)
        columns = zip(*(_rank(step, *part, count) for part in parts), strict=True)
        ids, logprobs, ranks = (torch.cat(column).cpu().numpy() for column in columns)
        return ids, logprobs, ranks, first_rows

    def _keep(self, step: Step, outcome: Outcome[np.ndarray]) -> None:
        # Masks too: S2D2 can commit a draft one pass after the pass that predicted it.
        open_or_new = (outcome.masked | outcome.written) > 0
        for group in step.groups:
            for read, index in zip(group.read, group.members, strict=True):
                if wanted := self._wanted.get(step.req_ids[index]):
                    columns = np.flatnonzero(read & open_or_new[index, : len(read)])
                    request, shifted = np.full_like(columns, index), step.denoiser.model.shifted
                    row = rows.predicting_rows(step.windows, request, columns, shifted)
                    states = step.hidden[upload(row, step.device)].cpu()
                    if wanted.hidden is None:
                        wanted.hidden = states.new_zeros(wanted.width, states.size(1))
                    wanted.hidden[columns] = states


def _rank(step: Step, hidden: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    head, tokens = step.denoiser.head, tokens.to(step.device)[:, None]
    logits = statistics.allowed_logits(head.compute_logits(hidden.to(step.device)), head.model)
    logprobs = logits.log_softmax(-1)
    ids = torch.cat([tokens, logprobs.topk(min(count, head.model.tokenizer_size - 1)).indices], 1)
    ranks = (logprobs > logprobs.gather(1, tokens)).sum(1) + 1
    return ids.int(), logprobs.gather(1, ids), ranks
