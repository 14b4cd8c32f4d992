"""`embedding.guide_and_probe` as one kernel, with a program for each position."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["blends", "pushes"])
def guide_and_probe_kernel(
    embeds: tl.tensor,
    centroids: tl.tensor,
    blends: tl.tensor,
    pushes: tl.tensor,
    output: tl.tensor,
    width: int,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    MIN_NORM: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED)
    real = dims < HIDDEN
    embed = tl.load(embeds + position * HIDDEN + dims, real, 0.0)
    centroid = tl.load(centroids + position // width * HIDDEN + dims, real, 0.0)
    norm = tl.sum(embed * embed)
    blend = tl.load(blends + position)
    push = tl.where(norm >= MIN_NORM, tl.load(pushes + position), 0.0)
    share = tl.sum(embed * centroid) / tl.maximum(norm, MIN_NORM)
    altered = (1 - blend - push * share) * embed + (blend + push) * centroid
    tl.store(output + position * HIDDEN + dims, altered, real)


def guide_and_probe(
    embeds: Tensor, centroid: Tensor, blend: Tensor, push: Tensor, min_squared_norm: float
) -> Tensor:
    requests, width, hidden = embeds.shape
    inputs = [tensor.contiguous() for tensor in (embeds, centroid, blend, push)]
    output = torch.empty_like(inputs[0])
    guide_and_probe_kernel[(requests * width,)](
        *inputs, output, width, hidden, triton.next_power_of_2(hidden), min_squared_norm
    )
    return output
