"""The head on a GPU. It reads the logits a few times, sorts nothing and stores no distribution.

Each program takes one part of one row, and the next launch combines the parts' results. A part's
size is fixed, so a row's sums are taken in the same order whatever the batch.

Top-k and top-p each keep the logits from some floor up: the highest floor that leaves enough
tokens, or enough weight, above it. Floats can be ordered as integers, so a floor is found one
hexadecimal digit at a time, by weighing what lies above each of the 16 candidates.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import noise, statistics
from vllm_dllm.kernels.noise_triton import race
from vllm_dllm.kernels.statistics import Filters

PART, BUCKET = tl.constexpr(4096), tl.constexpr(noise.BUCKET)
BANNED, NO_TOKEN = tl.constexpr(statistics.BANNED), tl.constexpr(statistics.NO_TOKEN)
LIMIT, HOTTEST = tl.constexpr(statistics.LOGIT_LIMIT), tl.constexpr(statistics.HOTTEST)
NO_WEIGHT, RARE_DRAFT = tl.constexpr(statistics.NO_WEIGHT), tl.constexpr(statistics.RARE_DRAFT)
# The columns of a row's settings.
TEMPERATURE, MIN_P, TOP_K, TOP_P, FROM_P, SETTINGS = map(tl.constexpr, range(6))
# The hexadecimal digits that tell two values of each type apart, once they are in float32.
DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}

# In every kernel, WIDTH is that of a row of logits, ids from SIZE on have no token, and PARTS is
# the count of a row's parts, padded to a power of two.


@triton.jit
def _allowed(
    logits: tl.tensor, ids: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, MASK: tl.constexpr
) -> tl.tensor:
    z = tl.load(logits + ids, ids < WIDTH, 0.0).to(tl.float32)
    z = tl.minimum(tl.maximum(tl.where(z == z, z, -LIMIT), BANNED), LIMIT)
    return tl.where((ids < SIZE) & (ids != MASK), z, NO_TOKEN)


@triton.jit
def _own_ids() -> tl.tensor:
    return tl.program_id(1) * PART + tl.arange(0, PART)


@triton.jit
def _pieces(
    first: tl.tensor, other: tl.constexpr, EACH: tl.constexpr, SIZE: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Load one number for each part or bucket of a row. Each of those covers EACH ids."""
    return tl.load(first + tl.arange(0, N), tl.arange(0, N) * EACH < SIZE, other)


@triton.jit
def _largest(summary: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    return tl.max(_pieces(summary, NO_TOKEN, PART, SIZE, PARTS))


@triton.jit
def _buckets(
    buckets: tl.tensor, row: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    COUNT: tl.constexpr = PARTS * (PART // BUCKET)
    return _pieces(buckets + row * COUNT, 0.0, BUCKET, SIZE, COUNT)


@triton.jit
def _store_buckets(
    buckets: tl.tensor, row: tl.tensor, weights: tl.tensor, PARTS: tl.constexpr
) -> None:
    COUNT: tl.constexpr = PART // BUCKET
    places = (row * PARTS + tl.program_id(1)) * COUNT + tl.arange(0, COUNT)
    tl.store(buckets + places, tl.sum(tl.reshape(weights, (COUNT, BUCKET)), 1))


@triton.jit
def _scaled(z: tl.tensor, largest: tl.tensor, setting: tl.tensor) -> tl.tensor:
    temperature = tl.minimum(tl.load(setting + TEMPERATURE), HOTTEST)
    return tl.maximum((z - largest) / temperature, NO_WEIGHT)


@triton.jit
def _kept(z: tl.tensor, largest: tl.tensor, floor: tl.tensor, setting: tl.tensor) -> tl.tensor:
    """The weights after the filters. The likeliest token's is 1."""
    weights = tl.exp(_scaled(z, largest, setting))
    return tl.where((z >= floor) & (weights >= tl.load(setting + MIN_P)), weights, 0.0)


@triton.jit
def _as_float(rank: tl.tensor) -> tl.tensor:
    """The float that has this `rank` among all floats, from 0 to 2**32. NaNs become infinities."""
    signed = tl.minimum(tl.maximum(rank - (1 << 31), -0x7F800001), 0x7F800000).to(tl.int32)
    return tl.where(signed < 0, signed ^ 0x7FFFFFFF, signed).to(tl.float32, bitcast=True)


@triton.jit
def _found(
    ranks: tl.tensor,
    sums: tl.tensor,
    row: tl.tensor,
    setting: tl.tensor,
    digits: tl.tensor,
    CUT: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """The rank of the floor of CUT, which is TOP_K or TOP_P, to its first `digits` digits. It reads
    the last launch's sums."""
    turn = (row * 2 + (CUT - TOP_K)) * 2 + (digits - 1) % 2
    part, digit = tl.arange(0, PARTS)[:, None], tl.arange(0, 16)
    stored = sums + (turn * PARTS + part) * 16 + digit[None, :]
    above = tl.sum(tl.load(stored, part * PART < SIZE, 0.0), 0)
    needed = tl.load(setting + CUT)
    if CUT == TOP_P:
        needed *= tl.max(above)
    chosen = tl.max(tl.where((above >= needed) & (above > 0), digit, 0))
    return tl.load(ranks + turn) + (chosen.to(tl.int64) << (32 - 4 * digits))


@triton.jit
def _top_k_floor(
    ranks: tl.tensor,
    sums: tl.tensor,
    row: tl.tensor,
    setting: tl.tensor,
    DIGITS: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    rank = tl.full((), 0, tl.int64)
    if tl.load(setting + TOP_K) < SIZE:
        rank = _found(ranks, sums, row, setting, DIGITS, TOP_K, SIZE, PARTS)
    return _as_float(rank)


@triton.jit
def summarise_kernel(
    logits: tl.tensor,
    stride: int,
    summaries: tl.tensor,  # [rows, 5, PARTS]
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MASK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """For each part: its largest logit, that one's id, its second largest, its total weight, and
    the moment that gives the entropy."""
    row, ids = tl.program_id(0).to(tl.int64), _own_ids()
    z = _allowed(logits + row * stride, ids, WIDTH, SIZE, MASK)
    largest = tl.max(z)
    top = tl.min(tl.where(z == largest, ids, PARTS * PART))
    weights = tl.exp(z - largest)
    summary = summaries + row * 5 * PARTS + tl.program_id(1)
    tl.store(summary, largest)
    tl.store(summary + PARTS, top.to(tl.float32))
    tl.store(summary + 2 * PARTS, tl.max(tl.where(ids == top, NO_TOKEN, z)))
    tl.store(summary + 3 * PARTS, tl.sum(weights))
    tl.store(summary + 4 * PARTS, tl.sum(weights * (z - largest)))


@triton.jit
def _write_greedy(
    result: tl.tensor, summary: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """Stores the columns that no filter changes, and returns what the others are made from."""
    peaks = _pieces(summary, NO_TOKEN, PART, SIZE, PARTS)
    tops = _pieces(summary + PARTS, SIZE * 1.0, PART, SIZE, PARTS)
    seconds = _pieces(summary + 2 * PARTS, NO_TOKEN, PART, SIZE, PARTS)
    totals = _pieces(summary + 3 * PARTS, 0.0, PART, SIZE, PARTS)
    moments = _pieces(summary + 4 * PARTS, 0.0, PART, SIZE, PARTS)
    largest = tl.max(peaks)
    top = tl.min(tl.where(peaks == largest, tops, SIZE * 1.0))
    second = tl.max(tl.where(tops == top, seconds, peaks))
    shifts = peaks - largest
    total = tl.sum(tl.exp(shifts) * totals)
    entropy = tl.log(total) - tl.sum(tl.exp(shifts) * (moments + shifts * totals)) / total
    tl.store(result, top)
    tl.store(result + 5, largest - second)
    return top, largest, second, total, entropy, (1 - tl.exp(second - largest)) / total


@triton.jit(do_not_specialize=["digits"])
def narrow_kernel(
    logits: tl.tensor,
    stride: int,
    summaries: tl.tensor,
    settings: tl.tensor,
    # By row and cut, and double-buffered: a launch reads the last one's while it stores its own.
    ranks: tl.tensor,  # [rows, 2, 2]: the digits found before the launch
    sums: tl.tensor,  # [rows, 2, 2, PARTS, 16]: the whole, then what lies above each next digit
    digits: int,
    CUT: tl.constexpr,
    DIGITS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MASK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Weigh what lies above each of the 16 values of the floor's next digit."""
    row = tl.program_id(0).to(tl.int64)
    setting = settings + row * SETTINGS
    UNCUT: tl.constexpr = 1 if CUT == TOP_P else SIZE
    if (tl.load(setting + TEMPERATURE) > 0) & (tl.load(setting + CUT) < UNCUT):
        rank = tl.full((), 0, tl.int64)
        if digits > 0:
            rank = _found(ranks, sums, row, setting, digits, CUT, SIZE, PARTS)
        z = _allowed(logits + row * stride, _own_ids(), WIDTH, SIZE, MASK)
        weights = tl.full((PART,), 1.0, tl.float32)
        if CUT == TOP_P:
            floor = _top_k_floor(ranks, sums, row, setting, DIGITS, SIZE, PARTS)
            weights = _kept(z, _largest(summaries + row * 5 * PARTS, SIZE, PARTS), floor, setting)
        turn = (row * 2 + (CUT - TOP_K)) * 2 + digits % 2
        tl.store(ranks + turn, rank, tl.program_id(1) == 0)
        above = sums + (turn * PARTS + tl.program_id(1)) * 16
        tl.store(above, tl.sum(weights))
        step = tl.full((), 1, tl.int64) << (28 - 4 * digits)
        for digit in tl.static_range(1, 16):
            edge = _as_float(rank + digit * step)
            tl.store(above + digit, tl.sum(tl.where(z >= edge, weights, 0.0)))


@triton.jit
def weigh_kernel(
    logits: tl.tensor,
    stride: int,
    summaries: tl.tensor,
    settings: tl.tensor,
    ranks: tl.tensor,
    sums: tl.tensor,
    floors: tl.tensor,  # [rows]
    buckets: tl.tensor,  # [rows, buckets]: the weight that the filters keep in each
    moments: tl.tensor,  # [rows, PARTS]
    DIGITS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MASK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    setting = settings + row * SETTINGS
    if tl.load(setting + TEMPERATURE) > 0:
        floor = _top_k_floor(ranks, sums, row, setting, DIGITS, SIZE, PARTS)
        if tl.load(setting + TOP_P) < 1:
            rank = _found(ranks, sums, row, setting, DIGITS, TOP_P, SIZE, PARTS)
            floor = tl.maximum(floor, _as_float(rank))
        z = _allowed(logits + row * stride, _own_ids(), WIDTH, SIZE, MASK)
        largest = _largest(summaries + row * 5 * PARTS, SIZE, PARTS)
        weights = _kept(z, largest, floor, setting)
        tl.store(floors + row, floor, tl.program_id(1) == 0)
        _store_buckets(buckets, row, weights, PARTS)
        moment = tl.sum(weights * _scaled(z, largest, setting))
        tl.store(moments + row * PARTS + tl.program_id(1), moment)


@triton.jit(do_not_specialize_on_alignment=["keys"])
def predict_kernel(
    logits: tl.tensor,
    stride: int,
    summaries: tl.tensor,
    floors: tl.tensor,
    buckets: tl.tensor,
    moments: tl.tensor,
    settings: tl.tensor,  # None if every row is greedy
    keys: tl.tensor,
    results: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MASK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    result, summary = results + row * 6, summaries + row * 5 * PARTS
    candidate, largest, second, total, entropy, margin = _write_greedy(result, summary, SIZE, PARTS)
    confidence = 1 / total
    if settings is not None:
        setting = settings + row * SETTINGS
        if tl.load(setting + TEMPERATURE) > 0:
            key, floor = tl.load(keys + row), tl.load(floors + row)
            bucket_weights = _buckets(buckets, row, SIZE, PARTS)
            ids = race(bucket_weights, key, BUCKET) * BUCKET + tl.arange(0, BUCKET)
            z = _allowed(logits + row * stride, ids, WIDTH, SIZE, MASK)
            drawn = tl.min(ids) + race(_kept(z, largest, floor, setting), key, 0)
            logit = tl.max(tl.where(ids == drawn, z, NO_TOKEN))
            candidate, confidence = drawn.to(tl.float32), tl.exp(logit - largest) / total
            if tl.load(setting + FROM_P) > 0:
                kept = tl.sum(bucket_weights)
                moment = tl.sum(_pieces(moments + row * PARTS, 0.0, PART, SIZE, PARTS))
                confidence = _kept(logit, largest, floor, setting) / kept
                entropy = tl.log(kept) - moment / kept
                margin = (1 - _kept(second, largest, floor, setting)) / kept
    tl.store(result + 1, candidate)
    tl.store(result + 2, confidence)
    tl.store(result + 3, entropy)
    tl.store(result + 4, margin)


@triton.jit
def _probability(
    weighed: tl.tuple,
    row: tl.tensor,
    ids: tl.tensor,
    setting: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MASK: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    logits, stride, summaries, floors, buckets = weighed
    z = _allowed(logits + row * stride, ids, WIDTH, SIZE, MASK)
    largest = _largest(summaries + row * 5 * PARTS, SIZE, PARTS)
    total = tl.sum(_buckets(buckets, row, SIZE, PARTS))
    return _kept(z, largest, tl.load(floors + row), setting) / total


@triton.jit
def excess_kernel(
    verifier: tl.tuple,
    drafter: tl.tuple,
    settings: tl.tensor,
    excess: tl.tensor,  # [rows, buckets]
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MASK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0).to(tl.int64), _own_ids()
    setting = settings + row * SETTINGS
    p = _probability(verifier, row, ids, setting, WIDTH, SIZE, MASK, PARTS)
    q = _probability(drafter, row, ids, setting, WIDTH, SIZE, MASK, PARTS)
    _store_buckets(excess, row, tl.maximum(p - q, 0.0), PARTS)


@triton.jit(do_not_specialize_on_alignment=["keys", "drafts"])
def resample_kernel(
    verifier: tl.tuple,
    drafter: tl.tuple,
    settings: tl.tensor,
    excess: tl.tensor,
    keys: tl.tensor,
    drafts: tl.tensor,
    results: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MASK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    result, setting, key = results + row * 7, settings + row * SETTINGS, tl.load(keys + row)
    _, _, summaries, _, buckets = verifier
    _, _, _, total, entropy, margin = _write_greedy(
        result, summaries + row * 5 * PARTS, SIZE, PARTS
    )
    bucket_weights = _buckets(excess, row, SIZE, PARTS)
    if tl.max(bucket_weights) == 0:
        bucket_weights = _buckets(buckets, row, SIZE, PARTS)
    ids = race(bucket_weights, key, BUCKET) * BUCKET + tl.arange(0, BUCKET)
    p = _probability(verifier, row, ids, setting, WIDTH, SIZE, MASK, PARTS)
    q = _probability(drafter, row, ids, setting, WIDTH, SIZE, MASK, PARTS)
    weights = tl.where(tl.max(p - q) > 0, tl.maximum(p - q, 0.0), p)
    tl.store(result + 1, (tl.min(ids) + race(weights, key, 0)).to(tl.float32))
    tl.store(result + 2, 1 / total)
    tl.store(result + 3, entropy)
    tl.store(result + 4, margin)
    draft = tl.load(drafts + row)
    verified = _probability(verifier, row, draft, setting, WIDTH, SIZE, MASK, PARTS)
    drafted = _probability(drafter, row, draft, setting, WIDTH, SIZE, MASK, PARTS)
    tl.store(result + 6, verified / tl.maximum(drafted, RARE_DRAFT))


class _Weighed(NamedTuple):
    logits: Tensor
    stride: int
    summaries: Tensor
    floors: Tensor | None = None
    buckets: Tensor | None = None


class _Launcher:
    def __init__(self, logits: Tensor, model: ModelTraits) -> None:
        self.device, self.rows = logits.device, len(logits)
        self.grid = self.rows, triton.cdiv(model.tokenizer_size, PART.value)
        self.parts = triton.next_power_of_2(self.grid[1])
        self.vocabulary = logits.size(1), model.tokenizer_size, model.mask_id, self.parts

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((self.rows, *shape), dtype=dtype, device=self.device)

    def empty_buckets(self) -> Tensor:
        return self.empty(self.parts * PART.value // noise.BUCKET)

    def weigh(self, logits: Tensor, settings: Tensor | None) -> tuple[_Weighed, Tensor | None]:
        """Also returns the parts' moments, for the entropy after the filters."""
        assert logits.stride(1) == 1
        summarised = logits, logits.stride(0), self.empty(5, self.parts)
        summarise_kernel[self.grid](*summarised, *self.vocabulary)
        if settings is None:
            return _Weighed(*summarised), None
        search = settings, self.empty(2, 2, dtype=torch.long), self.empty(2, 2, self.parts, 16)
        constants = DIGITS[logits.dtype], *self.vocabulary
        for cut in (TOP_K, TOP_P):
            for digits in range(DIGITS[logits.dtype]):
                narrow_kernel[self.grid](*summarised, *search, digits, cut.value, *constants)
        floors, buckets, moments = self.empty(), self.empty_buckets(), self.empty(self.parts)
        weigh_kernel[self.grid](*summarised, *search, floors, buckets, moments, *constants)
        return _Weighed(*summarised, floors, buckets), moments


def predict(logits: Tensor, filters: Filters | None, model: ModelTraits) -> Tensor:
    launcher = _Launcher(logits, model)
    settings, key = (torch.stack(filters[:5], dim=1), filters.key) if filters else (None, None)
    (weighed, moments), results = launcher.weigh(logits, settings), launcher.empty(6)
    predict_kernel[(len(logits),)](*weighed, moments, settings, key, results, *launcher.vocabulary)
    return results


def resample(
    logits: Tensor, draft_logits: Tensor, drafts: Tensor, filters: Filters, model: ModelTraits
) -> Tensor:
    launcher = _Launcher(logits, model)
    settings = torch.stack([statistics.never_greedy(filters.temperature), *filters[1:5]], dim=1)
    both = [tuple(launcher.weigh(each, settings)[0]) for each in (logits, draft_logits)]
    excess, results = launcher.empty_buckets(), launcher.empty(7)
    excess_kernel[launcher.grid](*both, settings, excess, *launcher.vocabulary)
    resample_kernel[(len(logits),)](
        *both, settings, excess, filters.key, drafts.contiguous(), results, *launcher.vocabulary
    )
    return results
