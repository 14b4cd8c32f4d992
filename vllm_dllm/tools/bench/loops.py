"""The loop of a research repository: `transformers`, with one block of a batch at a time.

As there, the head runs on every row of a pass. Kinder than there, the softmax covers the
block alone, and the loop stops after the block in which every answer has ended.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.reference.passes import Keys, joined
from vllm_dllm.reference.transformers_model import TransformersModel
from vllm_dllm.tools.bench.measure import Result, Workload, now, peak_mib, reset_peak


class PaddedBatch:
    """Prompts are padded on the left, so that all answers' blocks line up."""

    def __init__(
        self,
        network: TransformersModel,
        model: ModelTraits,
        prompts: Sequence[list[int]],
        workload: Workload,
    ) -> None:
        self.network, self.model, self.workload = network, model, workload
        self.block, device = workload.keys["block_length"], network.lm_head.weight.device
        whole = [len(p) if model.bidirectional else len(p) - len(p) % self.block for p in prompts]
        self.first, pads = max(whole), [max(whole) - length for length in whole]
        self.prompt_ends = [pad + len(p) for pad, p in zip(pads, prompts, strict=True)]
        reach = max(self.prompt_ends) + workload.new_tokens - self.first
        width = self.first + reach + -reach % self.block
        padded = [
            ([0] * pad + p + [model.mask_id] * width)[:width]
            for pad, p in zip(pads, prompts, strict=True)
        ]
        self.tokens = torch.tensor(padded, device=device)
        self.positions = torch.arange(width, device=device) - self.tokens.new_tensor(pads)[:, None]
        self.passes = self.rows = 0

    def _forward(
        self, rows: slice, past: Keys | None = None, past_columns: Tensor | None = None
    ) -> tuple[Tensor, Keys]:
        own = keys = self.positions[:, rows]
        if past_columns is not None:
            keys = torch.cat([self.positions[:, past_columns], own], dim=1)
        sees = (keys[:, None] >= 0) | (own[..., None] < 0)
        if not self.model.bidirectional:
            sees &= keys[:, None] // self.block <= own[..., None] // self.block
        embeds = self.network.embed_tokens(self.tokens[:, rows])
        hidden, written = self.network(embeds, own.clamp(min=0), sees[:, None], past)
        self.passes, self.rows = self.passes + len(own), self.rows + own.numel()
        return self.network.lm_head(hidden), written

    def _commit(self, block: slice, logits: Tensor) -> None:
        logits[..., self.model.mask_id] = -torch.inf
        confidence, candidates = logits.float().softmax(-1).max(-1)
        masked, keys = self.tokens[:, block] == self.model.mask_id, self.workload.keys
        confidence = confidence.masked_fill(~masked, -1)
        best = confidence.topk(keys.get("tokens_per_step", 1)).indices
        chosen = (confidence > keys.get("threshold", 1)).scatter(1, best, True) & masked
        self.tokens[:, block] = torch.where(chosen, candidates, self.tokens[:, block])

    def _answers(self) -> list[list[int]]:
        """So far. Each is cut at its end token, and at the first mask."""
        answers = []
        for row, start in zip(self.tokens.tolist(), self.prompt_ends, strict=True):
            answer = [*row[start : start + self.workload.new_tokens], self.model.mask_id]
            answer = answer[: answer.index(self.model.mask_id)]
            ends = [i for i, token in enumerate(answer) if token in self.model.end_ids]
            answers.append(
                answer if self.workload.to_the_limit or not ends else answer[: ends[0] + 1]
            )
        return answers

    @torch.inference_mode()
    def decode(self, cached: bool) -> list[list[int]]:
        columns = torch.arange(self.tokens.size(1), device=self.tokens.device)
        past: Keys | None = None
        seen: Tensor | None = None
        kept, answers = 0, self._answers()
        for start in range(self.first, len(columns), self.block):
            block = slice(start, start + self.block)
            if self.model.bidirectional:
                past = None
            elif start > kept:  # a pass of its own stores what is finished
                _, written = self._forward(slice(kept, start), past, seen)
                past = joined(past, written)
                kept, seen = start, columns[:start]
            while (self.tokens[:, block] == self.model.mask_id).any():
                if self.model.bidirectional and past is None:
                    logits, written = self._forward(slice(None))
                    logits = logits[:, block]
                    if cached:
                        seen = columns[(columns < start) | (columns >= block.stop)]
                        past = [(k[:, :, seen], v[:, :, seen]) for k, v in written]
                else:
                    logits, _ = self._forward(block, past, seen)
                self._commit(block, logits)
            if start == self.first:
                self.first_block_at = now()
            answers = self._answers()
            ended = all(answer and answer[-1] in self.model.end_ids for answer in answers)
            if ended and not self.workload.to_the_limit:
                break
        return answers


def measure_loop(
    network: TransformersModel,
    model: ModelTraits,
    workload: Workload,
    runner: str,
    batch_size: int = 1,
    cached: bool = False,
) -> Result:
    """`cached` is the dual cache. A block-causal model always has its exact one."""
    reset_peak()
    started, tokens, passes, rows, waited = now(), 0, 0, 0, 0.0
    for first in range(0, len(workload.prompts), batch_size):
        prompts = workload.prompts[first : first + batch_size]
        batch, sent_at = PaddedBatch(network, model, prompts, workload), now()
        tokens += sum(map(len, batch.decode(cached)))
        passes, rows = passes + batch.passes, rows + batch.rows
        waited += (batch.first_block_at - sent_at) * len(prompts) / len(workload.prompts)
    return Result(workload.name, runner, tokens, now() - started, waited, passes, rows, peak_mib())
