"""The head on a CPU. NumPy's calls cost less than torch's, and it selects and sorts faster."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import noise, statistics
from vllm_dllm.kernels.cpu.head import greedy
from vllm_dllm.kernels.statistics import Filters

# A row up to this long is sorted, together with others. A longer one is *wide*: it is worked on
# alone, and at most this many of its weights are sorted.
SORTED = 1024
LEAST_WEIGHT = 1e-37  # selection is slow among many zeros, so they are dropped first


def predict(logits: Tensor, filters: Filters | None, model: ModelTraits) -> Tensor:
    result = greedy(logits, model, columns=6)
    if filters is None:
        return torch.from_numpy(result)
    top, columns = result[:, 0].astype(np.intp), [column.numpy() for column in filters]
    z = _shifted(logits, top, model)

    def sample(rows: np.ndarray) -> None:
        temperature, min_p, top_k, top_p, from_p, key = (column[rows] for column in columns)
        own, each = z[rows], np.arange(len(rows))
        weights = _kept(own, temperature, min_p, top_k, top_p)
        buckets = _bucket_sums(weights)
        drawn = _draw(weights, buckets, key)
        result[rows, 1] = drawn
        result[rows, 2] *= np.exp(own[each, drawn])
        if from_p.any():
            total, temperature = buckets.sum(1), np.minimum(temperature, statistics.HOTTEST)
            entropy = np.log(total) - _dot(weights[:, : z.shape[1]], own) / temperature / total
            confidence = weights[each, drawn] / total
            weights[each, top[rows]] = 0
            figures = np.array([confidence, entropy, (1 - weights.max(1)) / total]).T
            result[rows[from_p > 0], 2:5] = figures[from_p > 0]

    _for_rows(sample, np.flatnonzero(columns[0]), z.shape[1])
    return torch.from_numpy(result)


def resample(
    logits: Tensor, draft_logits: Tensor, drafts: Tensor, filters: Filters, model: ModelTraits
) -> Tensor:
    result, of_drafter = greedy(logits, model, columns=7), greedy(draft_logits, model, columns=6)
    z = _shifted(logits, result[:, 0].astype(np.intp), model)
    drafted = _shifted(draft_logits, of_drafter[:, 0].astype(np.intp), model)
    columns = [column.numpy() for column in (*filters, drafts)]

    def sample(rows: np.ndarray) -> None:
        temperature, min_p, top_k, top_p, _, key, draft = (column[rows] for column in columns)
        settings = statistics.never_greedy(temperature), min_p, top_k, top_p
        p, q = _kept(z[rows], *settings), _kept(drafted[rows], *settings)
        p /= p.sum(1, keepdims=True)
        q /= q.sum(1, keepdims=True)
        excess, each = statistics.residual(p, q), np.arange(len(rows))
        result[rows, 1] = _draw(excess, _bucket_sums(excess), key)
        result[rows, 6] = p[each, draft] / np.maximum(q[each, draft], statistics.RARE_DRAFT)

    _for_rows(sample, np.arange(len(z)), z.shape[1])
    return torch.from_numpy(result)


def _for_rows(work: Callable[[np.ndarray], None], rows: np.ndarray, width: int) -> None:
    """Wide rows go to threads, since NumPy uses one core but releases the GIL on long arrays."""
    if width > SORTED:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(work, rows[:, None]))
    elif len(rows):
        work(rows)


def _shifted(logits: Tensor, tops: np.ndarray, model: ModelTraits) -> np.ndarray:
    """The allowed logits less those of the ids `tops`."""
    if logits.dtype != torch.float32:
        # Allocated by NumPy: glibc seldom reuses torch's aligned blocks, so they would pile up.
        logits = torch.from_numpy(np.empty(logits.shape, np.float32)).copy_(logits)
    z = statistics.allowed_logits(logits, model).numpy()
    logits -= torch.from_numpy(z[np.arange(len(z)), tops, None])
    return z


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[:, None, :] @ second[:, :, None])[:, 0, 0]


def _kept(
    z: np.ndarray, temperature: np.ndarray, min_p: np.ndarray, top_k: np.ndarray, top_p: np.ndarray
) -> np.ndarray:
    """The weights after the filters, padded to whole buckets. The likeliest token's is 1."""
    rows, width = z.shape
    weights = np.empty((rows, width + -width % noise.BUCKET), np.float32)
    weights[:, width:], real = 0, weights[:, :width]
    with np.errstate(over="ignore"):
        np.divide(z, np.minimum(temperature, statistics.HOTTEST)[:, None], out=real)
    np.exp(real, out=real)
    floor = min_p.copy()
    cut = np.flatnonzero((top_k < width) | (top_p < 1))
    if width > SORTED:
        for row in cut:
            floor[row] = _select_floor(weights[row], min_p[row], top_k[row], top_p[row])
    elif len(cut):
        floor[cut] = _sort_floors(real[cut], min_p[cut], top_k[cut], top_p[cut])
    if floor.any():
        weights *= weights >= floor[:, None]
    return weights


def _sort_floors(
    weights: np.ndarray, min_p: np.ndarray, top_k: np.ndarray, top_p: np.ndarray
) -> np.ndarray:
    """The least weight that the filters keep, in each of many narrow rows."""
    weights.sort()
    each, place = np.arange(len(weights)), -top_k.clip(1, weights.shape[1]).astype(np.intp)
    floor = np.maximum(min_p, weights[each, place])
    if (top_p >= 1).all():
        return floor
    ranked = (weights * (weights >= floor[:, None]))[:, ::-1]
    running = ranked.cumsum(1, dtype=np.float64)
    last = (running >= top_p[:, None] * running[:, -1:]).argmax(1)
    return np.where(top_p < 1, ranked[each, last], floor)


def _select_floor(weights: np.ndarray, min_p: float, top_k: float, top_p: float) -> float:
    """The same for one wide row, of which only a few weights are ever sorted."""
    floor, count = max(min_p, LEAST_WEIGHT), max(int(top_k), 1)
    if count <= len(weights) // noise.BUCKET:
        # The `count` highest group maxima are `count` weights, so top-k's floor is no lower.
        peaks = weights.reshape(noise.BUCKET, -1).max(0)
        floor = max(floor, np.partition(peaks, -count)[-count])
    weights = weights[weights >= floor]
    if count < len(weights):
        floor = np.partition(weights, -count)[-count]
        weights = weights[weights >= floor]
    if top_p >= 1:
        return floor
    # The first cut is near the top, where most nuclei end. Each later one halves what is left.
    needed, heavier = float(top_p) * float(weights.sum()), SORTED
    while len(weights) > SORTED:
        weights.partition(-heavier)
        if (mass := float(weights[-heavier:].sum())) >= needed:
            weights = weights[-heavier:]
        else:
            weights, needed = weights[:-heavier], needed - mass
        heavier = len(weights) // 2
    ranked = np.sort(weights)[::-1]
    return ranked[np.searchsorted(ranked[:-1].cumsum(dtype=np.float64), needed)]


def _bucket_sums(weights: np.ndarray) -> np.ndarray:
    return np.einsum("ijk->ij", weights.reshape(len(weights), -1, noise.BUCKET))


def _draw(weights: np.ndarray, bucket_sums: np.ndarray, key: np.ndarray) -> np.ndarray:
    """`noise.draw`, bit for bit in its noise."""
    golden, first_mix, second_mix = map(np.uint64, noise.MULTIPLIERS)
    clock = np.arange(1, noise.BUCKET + bucket_sums.shape[1] + 1, dtype=np.uint64)
    x = key.view(np.uint64)[:, None] * golden + clock * golden
    x ^= x >> 30
    x *= first_mix
    x ^= x >> 27
    x *= second_mix
    x >>= 41  # the last round of mixing changes only bits that are dropped
    clocks = -np.log((x.view(np.int64).astype(np.float32) + 0.5) * 2.0**-23)
    bucket = (bucket_sums / clocks[:, noise.BUCKET :]).argmax(1)
    inside = weights.reshape(len(weights), -1, noise.BUCKET)[np.arange(len(weights)), bucket]
    return bucket * noise.BUCKET + (inside / clocks[:, : noise.BUCKET]).argmax(1)
