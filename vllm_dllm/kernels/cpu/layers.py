"""What lies between a layer's products: norms, rotations and SwiGLU. vLLM's layers are the twins.

Each works in float32, and reads its input from memory once.
"""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dllm.kernels.cpu.threads import Longs, Values, inlined, is_given, launch, own_share
from vllm_dllm.kernels.cpu.vectors import LANES, at, exp, filled, load, store, sum_of
from vllm_dllm.kernels.launches import one_launch


class Heads(NamedTuple):
    """A row of the attention's first product holds its queries, then its keys, then its values."""

    queries: int
    keys: int
    size: int


class HeadNorms(NamedTuple):
    query_weight: Tensor
    key_weight: Tensor
    epsilon: float


def _address(tensor: Tensor, dtype: torch.dtype, count: int) -> int:
    """Of a tensor that a kernel takes to be `count` numbers in a row."""
    if tensor.dtype != dtype or tensor.numel() != count or not tensor.is_contiguous():
        raise ValueError(f"A kernel needs {count} contiguous {dtype}, not {tensor.shape}.")
    return tensor.data_ptr()


@one_launch
def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    x = summed = x.contiguous()
    dtype, count, width, normed = x.dtype, x.numel(), x.size(-1), torch.empty_like(x)
    added = 0
    if residual is not None:
        residual, summed = residual.contiguous(), torch.empty_like(x)
        added = _address(residual, dtype, count)
    tensors = x.data_ptr(), added, _address(weight, dtype, width), summed.data_ptr()
    launch(_rms_norm, dtype, count, *tensors, normed.data_ptr(), count // width, width, epsilon)
    return normed, summed


@inlined
def _rms_norm(
    x: Values,
    residual: Values,
    weight: Values,
    summed: Values,
    normed: Values,
    rows: int,
    width: int,
    epsilon: float,
) -> None:
    for row in own_share(rows):
        start, end = row * width, (row + 1) * width
        if is_given(residual):
            for i in range(start, end, LANES):
                store(summed, i, end, load(x, i, end) + load(residual, i, end))
        _normalise(at(summed, start), at(normed, start), weight, width, epsilon)


@inlined
def _normalise(source: Values, target: Values, weight: Values, width: int, epsilon: float) -> None:
    squares = filled(0)
    for i in range(0, width, LANES):
        x = load(source, i, width)
        squares += x * x
    factor = 1 / math.sqrt(sum_of(squares) / width + epsilon)
    for i in range(0, width, LANES):
        store(target, i, width, load(source, i, width) * factor * load(weight, i, width))


@one_launch
def swiglu(x: Tensor) -> Tensor:
    """Each row holds its gates, and then what they scale."""
    x, width = x.contiguous(), x.size(-1) // 2
    result = x.new_empty((*x.shape[:-1], width))
    count = result.numel()
    launch(_swiglu, x.dtype, 2 * count, x.data_ptr(), result.data_ptr(), count // width, width)
    return result


@inlined
def _swiglu(x: Values, result: Values, rows: int, width: int) -> None:
    for row in own_share(rows):
        gates, ups = at(x, 2 * row * width), at(x, (2 * row + 1) * width)
        for i in range(0, width, LANES):
            gate = load(gates, i, width)
            scaled = gate * load(ups, i, width) / (1 + exp(0 - gate))
            store(at(result, row * width), i, width, scaled)


@one_launch
def rotate(
    product: Tensor,  # [rows, a width that starts with the queries and the keys]
    heads: Heads,
    positions: Tensor,  # [rows]
    angles: Tensor,  # [positions, rotated size]: the cosines, then the sines
    norms: HeadNorms | None = None,
) -> None:
    """In place, normalise each query and key, and then turn its two halves, as GPT-NeoX does."""
    (rows, width), (limit, rotated), dtype = product.shape, angles.shape, product.dtype
    if rotated > heads.size or (heads.queries + heads.keys) * heads.size > width:
        raise ValueError(f"Rows of {width} do not hold {heads}, with {rotated} rotated.")
    query_weight = key_weight = 0
    if norms:
        query_weight = _address(norms.query_weight, dtype, heads.size)
        key_weight = _address(norms.key_weight, dtype, heads.size)
    is_outside = ctypes.c_int64()
    launch(
        _rotate,
        dtype,
        rows * width,
        _address(product, dtype, rows * width),
        _address(positions, torch.int64, rows),
        _address(angles, dtype, limit * rotated),
        query_weight,
        key_weight,
        ctypes.addressof(is_outside),
        rows,
        width,
        *heads,
        limit,
        rotated // 2,
        norms.epsilon if norms else 0,
    )
    if is_outside:
        raise IndexError(f"A position is outside the rotary table, which has {limit}.")


@inlined
def _rotate(
    product: Values,
    positions: Longs,
    angles: Values,
    query_weight: Values,
    key_weight: Values,
    is_outside: Longs,
    rows: int,
    width: int,
    queries: int,
    keys: int,
    size: int,
    limit: int,
    half: int,
    epsilon: float,
) -> None:
    for row in own_share(rows):
        if not 0 <= positions[row] < limit:
            is_outside[0] = 1
            return
        cosines = at(angles, 2 * half * positions[row])
        for head in range(queries + keys):
            lows = at(product, row * width + head * size)
            highs = at(lows, half)
            if is_given(query_weight):
                weight = query_weight if head < queries else key_weight
                _normalise(lows, lows, weight, size, epsilon)
            for i in range(0, half, LANES):
                cos, sin = load(cosines, i, half), load(at(cosines, half), i, half)
                low, high = load(lows, i, half), load(highs, i, half)
                store(lows, i, half, low * cos - high * sin)
                store(highs, i, half, high * cos + low * sin)
