"""One denoising step for a batch: inputs before the forward pass, policies after it.

Shapes come from the windows and from the last step's report, both known on the host. The
only read of the device is `Step.report`, once the step is over. Nothing here imports vLLM.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.model_executor import rows
from vllm_dllm.model_executor.denoiser import OPENING_LANE, Denoiser, Lane
from vllm_dllm.model_executor.head import Reads
from vllm_dllm.model_executor.slots import upload
from vllm_dllm.policies.base import Block, Policy, Prediction
from vllm_dllm.policies.options import Options
from vllm_dllm.scheduler.windows import Kind


@dataclass
class _Group:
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
        # For each request: which columns it reads next, its first mask, and its span's length.
        self._report = torch.zeros(
            len(req_ids), self.width + 2, dtype=torch.long, device=self.device
        )

    def _gather(self, lane: Lane, members: np.ndarray) -> _Group:
        denoiser, w, slots = self.denoiser, rows.take(self.windows, members), self.slots[members]
        length, settings = w.sub_end - w.sub_start, denoiser.head.settings[slots]
        width = int(length.max())
        columns = [slots, w.fresh, w.sub_start, length, w.sub_start - w.canvas_start]
        columns += [w.visible_end - w.canvas_start, settings["greedy"], settings["seed"]]
        columns += [denoiser.steps[slots]]
        uploaded = upload(np.stack(columns), self.device)[..., None]
        index, is_fresh, start, size, filled_before, canvas_length, greedy, seed, step = uploaded

        fresh = is_fresh > 0 if w.fresh.any() else None
        stored = denoiser.blocks.read(index[:, 0], width, fresh)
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
            state=SimpleNamespace(**lane.state.read(index[:, 0], width, fresh)),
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
        return _Group(lane, members, index[:, 0], block, options, read)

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

    def _block_rows(self, group: _Group) -> Tensor:
        """[2, n]: rows of the pass, and the cells of the group's block that they show."""
        member = np.full(len(self.slots), -1)
        member[group.members] = np.arange(len(group.members))
        member = member[self.rows.request]
        row = np.flatnonzero((member >= 0) & (self.rows.column >= 0))
        cell = member[row] * group.read.shape[1] + self.rows.column[row]
        return upload(np.stack([row, cell]), self.device)

    def finish(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Run the policies. Returns the newly final tokens [requests, width], and their counts."""
        emitted = torch.zeros(len(self.slots), self.width, dtype=torch.long, device=self.device)
        counts = torch.zeros(len(self.slots), dtype=torch.long, device=self.device)
        for group, prediction in zip(self.groups, self._predict(hidden), strict=True):
            block, policy = group.block, group.lane.policy
            policy.step(block, prediction, group.options)
            self.denoiser.blocks.write(group.slots, vars(block))
            group.lane.state.write(group.slots, vars(block.state))

            streamed = (self.windows.known - self.windows.sub_start)[group.members]
            members, sent = upload(np.stack([group.members, streamed]), self.device)
            width = block.tokens.size(1)
            final = _first(block.masked | block.pending, block.length)
            counts[members] = final - sent
            unsent = (block.columns + sent[:, None]).clamp(max=width - 1)
            emitted[members, :width] = block.tokens.gather(1, unsent)
            self._report[members, :width] = (policy.reads(block) & block.answer).long()
            self._report[members, -2] = _first(block.masked, block.length)
            self._report[members, -1] = block.span.sum(1)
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

    def report(self) -> list[list[int]]:
        """Read back what shapes the next step. Returns each request's `Progress`."""
        report, decoded = self._report.cpu().numpy(), self.windows.kind != Kind.WRITE
        self.denoiser.reads[self.slots[decoded]] = False
        self.denoiser.reads[self.slots[decoded], : self.width] = report[decoded, :-2]
        first_mask = self.windows.sub_start + report[:, -2]
        return np.stack([first_mask, first_mask + report[:, -1]], axis=1).tolist()


def _first(flags: Tensor, length: Tensor) -> Tensor:
    """The first true column of each row, or `length`."""
    return (flags.cumsum(1) == 0).sum(1).minimum(length[:, 0])
