"""Muon for the layers' matrices and AdamW for the rest, with a state file to resume from."""

from pathlib import Path

import torch
from torch import Tensor

from vllm_dllm.reference.model import DenseModel

MUON_RATE, ADAM_RATE, WARMUP_STEPS = 0.01, 0.004, 50


def orthogonalise(matrices: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration. torch's own runs in bfloat16, slow on most CPUs."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if tall else x


@torch.no_grad()
def muon_step(matrices: list[Tensor], momenta: list[Tensor], rate: float) -> None:
    for matrix, momentum in zip(matrices, momenta, strict=True):
        assert matrix.grad is not None
        momentum.lerp_(matrix.grad, 0.08)
        update = orthogonalise(matrix.grad.lerp(momentum, 0.92))
        scale = max(1, matrix.size(0) / matrix.size(1)) ** 0.5
        matrix.mul_(1 - 0.03 * rate).sub_(update, alpha=rate * scale)


class Optimizer:
    def __init__(self, model: DenseModel, steps: int, state_file: Path) -> None:
        self.model, self.steps, self.state_file = model, steps, state_file
        self.matrices: list[Tensor] = [p for p in model.layers.parameters() if p.ndim == 2]
        others = [p for p in model.parameters() if all(p is not m for m in self.matrices)]
        self.adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True)
        self.momenta, self.done = [torch.zeros_like(m) for m in self.matrices], 0
        if state_file.exists():
            weights, adam_state, self.momenta, self.done = torch.load(state_file)
            model.load_state_dict(weights)
            self.adam.load_state_dict(adam_state)

    def step(self) -> None:
        """The rates warm up, hold for half of the steps, and then fall in a straight line."""
        self.done += 1
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        schedule = min(self.done / WARMUP_STEPS, 1.0, 0.02 + 2 * (1 - self.done / self.steps))
        self.adam.param_groups[0]["lr"] = ADAM_RATE * schedule
        self.adam.step()
        muon_step(self.matrices, self.momenta, MUON_RATE * schedule)
        self.model.zero_grad()

    def save(self) -> None:
        state = self.model.state_dict(), self.adam.state_dict(), self.momenta, self.done
        partial = self.state_file.with_suffix(".partial")
        torch.save(state, partial)
        partial.replace(self.state_file)
