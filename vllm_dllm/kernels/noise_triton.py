"""`noise.draw`'s race, for use inside a kernel."""

import triton
import triton.language as tl

from vllm_dllm.kernels import noise

GOLDEN, FIRST_MIX, SECOND_MIX = map(tl.constexpr, noise.MULTIPLIERS)


@triton.jit
def race(weights: tl.tensor, key: tl.tensor, FIRST_CLOCK: tl.constexpr) -> tl.tensor:
    """The index of the winner, which has some weight if any has."""
    index = tl.arange(0, weights.shape[0])
    x = (key + (index + (FIRST_CLOCK + 1))).to(tl.uint64, bitcast=True) * GOLDEN
    x = (x ^ (x >> 30)) * FIRST_MIX
    x = (x ^ (x >> 27)) * SECOND_MIX
    uniform = (((x ^ (x >> 31)) >> 41).to(tl.float32) + 0.5) * 2.0**-23
    speed = tl.where(weights > 0, weights / -tl.log(uniform), -1.0)
    return tl.min(tl.where(speed == tl.max(speed), index, weights.shape[0] - 1))
