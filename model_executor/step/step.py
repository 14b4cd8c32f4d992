"""One denoising step for a batch: inputs before the forward pass, policies after it.

Shapes come from the windows and from the last step's report, both known on the host. The
only read of the device is `Step.read_back`, once the step is over. Nothing here imports vLLM.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.model_executor.step import rows
from vllm_dllm.model_executor.step.denoiser import OPENING_LANE, Denoiser, Lane
from vllm_dllm.model_executor.step.head import Reads
from vllm_dllm.model_executor.step.outcome import Outcome
from vllm_dllm.model_executor.step.slots import upload
from vllm_dllm.policies.base import Block, Policy, Prediction
from vllm_dllm.policies.options import Options
from vllm_dllm.scheduler.windows import Kind


@dataclass
class Group:
    """The requests of one step that share a policy."""

    lane: Lane
    members: np.ndarray  # their places in the batch
    slots: Tensor
    block: Block
    options: Options
    read: np.ndarray  # [members, width]


class Step:
    def __init__(
        self,
        denoiser: Denoiser,
        req_ids: list[str],
        windows: rows.Windows,
        history: Callable[[np.ndarray, np.ndarray], Tensor],
    ) -> None:
        """`history(requests, positions)` looks up prompt tokens and emitted tokens."""
        self.denoiser, self.windows, self.device = denoiser, windows, denoiser.device
        self.req_ids = req_ids
        self.slots = np.fromiter(map(denoiser.slots.__getitem__, req_ids), np.int64, len(req_ids))
        self.rows = rows.lay_out(windows)
        self._history = history
        lane_of = np.where(windows.kind == Kind.OPEN, OPENING_LANE, denoiser.lane_of[self.slots])
        lane_of[windows.kind == Kind.WRITE] = -1
        self.groups = [
            self._gather(denoiser.lanes[lane], np.flatnonzero(lane_of == lane))
            for lane in np.unique(lane_of[lane_of >= 0])
        ]
        self.width = max((group.read.shape[1] for group in self.groups), default=1)
        self._outcome = torch.zeros(
            len(req_ids), len(Outcome._fields), self.width, dtype=torch.uint8, device=self.device
        )

    def _gather(self, lane: Lane, members: np.ndarray) -> Group:
        denoiser, w, slots = self.denoiser, rows.take(self.windows, members), self.slots[members]
        length, settings = w.sub_end - w.sub_start, denoiser.head.settings[slots]
        width = int(length.max())
        columns = [slots, w.fresh, w.sub_start, length, w.sub_start - w.canvas_start]
        columns += [w.canvas_end - w.canvas_start, settings["greedy"], settings["seed"]]
        columns += [denoiser.steps[slots]]
        uploaded = upload(np.stack(columns), self.device)[..., None]
        index, is_fresh, start, size, filled_before, canvas_length, greedy, seed, step = uploaded

        stale = fresh = is_fresh > 0 if w.fresh.any() else None
        if length.min() < width:  # those columns still hold an earlier, wider block
            stale = (is_fresh > 0) | (torch.arange(width, device=self.device) >= size)
        stored = denoiser.blocks.read(index[:, 0], width, fresh, stale)
        read = denoiser.reads[slots, :width]
        if fresh is not None:
            position = w.sub_start[:, None] + np.arange(width)
            opened = (position >= w.known[:, None]) & (position < w.sub_end[:, None])
            opened &= w.fresh[:, None] > 0
            read = np.where(w.fresh[:, None], opened, read)
            known = self._history(members[:, None], np.minimum(position, w.known[:, None] - 1))
            masks = upload(opened, self.device)
            stored["tokens"] = torch.where(fresh, known, stored["tokens"])
            stored["masked"], stored["answer"] = stored["masked"] | masks, stored["answer"] | masks
        block = Block(
            **stored,
            state=SimpleNamespace(**lane.state.read(index[:, 0], width, fresh, stale)),
            start=start,
            length=size,
            filled_before=filled_before,
            canvas_length=canvas_length,
            greedy=greedy > 0,
            seed=seed,
            step=step,
        )
        block.tokens = block.tokens.masked_fill(block.masked & ~block.span, denoiser.model.mask_id)
        options = Options(lane.policy.options, lane.host_options[slots], lane.options[index[:, 0]])
        return Group(lane, members, index[:, 0], block, options, read)

    def input_embeddings(self) -> Tensor:
        """[rows, hidden]"""
        denoiser, layout = self.denoiser, self.rows
        known = self._history(layout.request, np.where(layout.is_known, layout.position, 0))
        ids = known.where(upload(layout.is_known, self.device), denoiser.model.mask_id)
        places = [self._block_rows(group) for group in self.groups]
        for group, (row, cell) in zip(self.groups, places, strict=True):
            ids[row] = group.block.tokens.flatten()[cell]
        embeds = denoiser.embed(ids)
        for group, (row, cell) in zip(self.groups, places, strict=True):
            policy, block = group.lane.policy, group.block
            if type(policy).embed is not Policy.embed:
                altered = policy.embed(
                    block, self._lookup(block.tokens), self._lookup, group.options
                )
                embeds[row] = altered.flatten(0, 1)[cell].to(embeds.dtype)
        return embeds

    def _lookup(self, tokens: Tensor) -> Tensor:
        return self.denoiser.embed(tokens.flatten()).unflatten(0, tokens.shape).float()

    def _block_rows(self, group: Group) -> Tensor:
        """[2, n]: rows of the pass, and the cells of the group's block that they show."""
        member = np.full(len(self.slots), -1)
        member[group.members] = np.arange(len(group.members))
        member = member[self.rows.request]
        row = np.flatnonzero((member >= 0) & (self.rows.column >= 0))
        cell = member[row] * group.read.shape[1] + self.rows.column[row]
        return upload(np.stack([row, cell]), self.device)

    def finish(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Run the policies. Returns the newly final tokens [requests, width], and their counts."""
        self.hidden = hidden
        emitted = torch.zeros(len(self.slots), self.width, dtype=torch.long, device=self.device)
        counts = torch.zeros(len(self.slots), dtype=torch.long, device=self.device)
        self.predictions = self._predict(hidden)
        for group, prediction in zip(self.groups, self.predictions, strict=True):
            block, width = group.block, group.read.shape[1]
            outcome = group.lane.advance(block, prediction, group.options)
            self.denoiser.blocks.write(group.slots, vars(block))
            group.lane.state.write(group.slots, vars(block.state))

            streamed = (self.windows.known - self.windows.sub_start)[group.members]
            members, sent = upload(np.stack([group.members, streamed]), self.device)
            final = ((block.masked | block.pending).cumsum(1) == 0).sum(1)
            counts[members] = final.minimum(block.length[:, 0]) - sent
            unsent = (block.columns + sent[:, None]).clamp(max=width - 1)
            emitted[members, :width] = block.tokens.gather(1, unsent)
            self._outcome[members, :, :width] = outcome
            self.denoiser.steps[self.slots[group.members]] += 1
        return emitted, counts

    def _predict(self, hidden: Tensor) -> list[Prediction]:
        """Run the head once for all groups, on the positions that they read."""
        if not self.groups:
            return []
        denoiser, w = self.denoiser, self.windows
        found = [np.nonzero(group.read) for group in self.groups]
        request = np.concatenate([g.members[f[0]] for g, f in zip(self.groups, found, strict=True)])
        column = np.concatenate([f[1] for f in found])
        slot = self.slots[request]
        reads = Reads(
            slot=slot,
            position=w.sub_start[request] + column,
            column=column,
            step=denoiser.steps[slot],
            verifying=w.kind[request] == Kind.VERIFY,
            row=rows.predicting_rows(w, request, column, denoiser.model.shifted),
        )
        cells = [upload(np.flatnonzero(group.read), self.device) for group in self.groups]
        blocks = [group.block.tokens for group in self.groups]
        drafts = torch.cat([b.flatten()[c] for b, c in zip(blocks, cells, strict=True)])
        flat = denoiser.head.predict(hidden, reads, drafts)
        sizes = [len(cell) for cell in cells]
        parts = [getattr(flat, field.name).split(sizes) for field in fields(Prediction)]
        return [
            Prediction(*(part[i].new_zeros(like.shape).put_(cell, part[i]) for part in parts))
            for i, (like, cell) in enumerate(zip(blocks, cells, strict=True))
        ]

    def read_back(self) -> Outcome[np.ndarray]:
        """The step's one read of the device."""
        outcome = Outcome(*self._outcome.cpu().numpy().swapaxes(0, 1))
        decoded = self.windows.kind != Kind.WRITE
        self.denoiser.reads[self.slots[decoded]] = False
        self.denoiser.reads[self.slots[decoded], : self.width] = outcome.reads[decoded]
        return outcome

    def progress(self, outcome: Outcome[np.ndarray]) -> list[list[int]]:
        """The fields of each request's `Progress`."""
        w, unmasked = self.windows, (outcome.masked.cumsum(1) == 0).sum(1)
        first_mask = np.minimum(w.sub_start + unmasked, w.sub_end)
        return np.stack([first_mask, first_mask + outcome.span.sum(1, np.int64)], axis=1).tolist()
