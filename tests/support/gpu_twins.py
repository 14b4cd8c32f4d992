"""Dense stand-ins for the GPU's attention kernels, which assert each kernel's contract.

Under `gpu_attention()`, an engine on the CPU plans, loads and attends as it would on a GPU.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from vllm_dllm.kernels import attention_triton
from vllm_dllm.kernels.attention import Sight
from vllm_dllm.kernels.launches import one_launch
from vllm_dllm.model_executor.attention import flash


def _is_index(tensor, *shape):
    return tensor.dtype == torch.int32 and tensor.is_contiguous() and tensor.shape == shape


def _is_aligned(tensor):
    """Hopper's copy engine takes only addresses and strides that are multiples of 16 bytes."""
    strides = [stride * tensor.element_size() for stride in tensor.stride()[:-1]]
    return tensor.stride(-1) == 1 and not any(n % 16 for n in (tensor.data_ptr(), *strides))


def _scores(query, keys, scale):
    """[rows, heads, size] and [keys, kv heads, size] -> [kv heads, group, rows, keys]."""
    grouped = query.float().unflatten(1, (keys.size(1), -1)).permute(1, 2, 0, 3)
    return grouped @ keys.float().permute(1, 2, 0)[:, None] * scale


def _mix(weights, values):
    return (weights @ values.float().transpose(0, 1)[:, None]).flatten(0, 1).transpose(0, 1)


def get_scheduler_metadata(
    batch_size,
    max_seqlen_q,
    max_seqlen_k,
    num_heads_q,
    num_heads_kv,
    headdim,
    cache_seqlens,
    qkv_dtype,
    cu_seqlens_q,
    page_size,
    causal,
    num_splits,
):
    """As long as the real one, and a digest of all that it must share with the call."""
    assert _is_index(cache_seqlens, batch_size) and _is_index(cu_seqlens_q, batch_size + 1)
    assert cache_seqlens.any(), "the scheduler divides by the count of keys"
    vectors = 1 + (num_splits > 1) + causal
    facts = (max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, qkv_dtype, page_size)
    digest = hash((*facts, num_splits, *cache_seqlens.tolist(), *cu_seqlens_q.tolist())) % 2**31
    return torch.full((1 + vectors * (batch_size + -batch_size % 4),), digest, dtype=torch.int32)


def flash_attn_varlen_func(
    q,
    k,
    v,
    max_seqlen_q,
    cu_seqlens_q,
    max_seqlen_k,
    seqused_k,
    softmax_scale,
    causal,
    block_table,
    return_softmax_lse,
    out,
    scheduler_metadata,
    num_splits,
    fa_version,
):
    """It takes float32 too, so that an engine's tokens can be compared exactly."""
    (rows, heads, size), (pages, page_size, kv_heads, _), count = q.shape, k.shape, len(seqused_k)
    assert q.dtype == k.dtype == v.dtype == out.dtype and all(map(_is_aligned, (q, k, v, out)))
    assert out.shape == q.shape and k.shape == v.shape == (pages, page_size, kv_heads, size)
    assert heads % kv_heads == 0 and size % 8 == 0 and page_size % 16 == 0
    assert size <= (256 if fa_version == 3 else 512)
    assert _is_index(cu_seqlens_q, count + 1) and _is_index(seqused_k, count)
    assert _is_index(block_table, count, block_table.size(1))
    assert block_table.min() >= 0 and block_table.max() < pages
    assert max_seqlen_k <= block_table.size(1) * page_size
    assert not causal and return_softmax_lse and 0 < num_splits <= 256
    if fa_version == 3:
        assert count <= 992, "with more sequences it never splits"
        shape = (max_seqlen_q, max_seqlen_k, heads, kv_heads, size)
        rest = (seqused_k, q.dtype, cu_seqlens_q, page_size, causal, num_splits)
        assert torch.equal(scheduler_metadata, get_scheduler_metadata(count, *shape, *rest))
    else:
        assert fa_version == 4 and scheduler_metadata is None

    bounds, lse = cu_seqlens_q.tolist(), torch.full((heads, rows), torch.nan)
    assert bounds[0] == 0 and bounds[-1] <= rows
    out.fill_(torch.nan)
    for index, length in enumerate(seqused_k.tolist()):
        first, end = bounds[index : index + 2]
        assert 0 <= end - first <= max_seqlen_q and 0 <= length <= max_seqlen_k
        if first < end:
            assert length, "the versions disagree on the log-sum-exp of no key"
            own = block_table[index, : -(-length // page_size)]
            keys, values = (cache[own].flatten(0, 1)[:length] for cache in (k, v))
            scores = _scores(q[first:end], keys, softmax_scale)
            lse[:, first:end] = scores.logsumexp(-1).flatten(0, 1)
            out[first:end] = _mix(scores.softmax(-1), values)
    return out, lse


def reshape_and_cache_flash(
    key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
):
    assert kv_cache_dtype == "auto" and k_scale.dtype == v_scale.dtype == torch.float32
    assert slot_mapping.dtype == torch.int64 and slot_mapping.is_contiguous()
    assert key_cache.stride() == value_cache.stride() and slot_mapping.min() >= 0
    page, place = slot_mapping // key_cache.size(1), slot_mapping % key_cache.size(1)
    for new, cache in ((key, key_cache), (value, value_cache)):
        assert new.dtype == cache.dtype and new.shape == (len(slot_mapping), *cache.shape[2:])
        assert new[0].is_contiguous() and cache.stride(3) == 1
        cache[page, place] = new


@one_launch
def attend_in_tiles(query, key, value, cache, tiles, page_size, scale, output, splits=1, lse=None):
    """`attention_triton.attend`, which the interpreter runs too slowly for an engine."""
    assert query.stride(2) == 1 and cache.is_contiguous() and output.is_contiguous()
    assert key[0].is_contiguous() and value[0].is_contiguous()
    assert tiles.sight.size(1) == len(query) and int(tiles.used) <= len(tiles.table)
    most_rows = attention_triton.tile_rows(query.size(1) // cache.size(1), query.size(2))
    if lse is None:
        output.fill_(torch.nan)
    entries = torch.cat([key, value], -1)
    for first, height, slot, *bounds in tiles.table[: tiles.used].tolist():
        cached, taken, scratch = range(*bounds[:2]), range(*bounds[2:4]), bounds[4:]
        assert 0 < height <= most_rows and (lse is not None or not taken)
        assert not taken or (taken[0] in cached and taken[-1] in cached)
        rows, at = slice(first, first + height), torch.arange(cached.start, cached.stop)
        at = at[(at < taken.start) | (at >= taken.stop)]
        other = torch.arange(scratch[0], max(scratch))
        if not len(at) + len(other):
            output[rows] = 0
            continue
        cells = tiles.pages[slot, at // page_size] * page_size + at % page_size
        keys, values = torch.cat([cache[cells], entries[other]]).chunk(2, -1)
        own = Sight(*tiles.sight[:, rows, None])
        in_cache = (at >= own.visible_start) & (at < own.visible_end)
        in_cache &= (at < own.hole_start) | (at >= own.hole_end)
        in_pass = (other >= own.run_start) & (other < own.run_end)
        in_pass &= (other < own.gap_start) | (other >= own.gap_end)
        in_pass |= (other >= own.group_start) & (other < own.group_end)
        sees = torch.cat([in_cache, in_pass], 1)
        scores = _scores(query[rows], keys, scale).masked_fill(~sees, -torch.inf)
        if not taken:
            output[rows] = _mix(scores.softmax(-1), values)
            continue
        earlier = lse[:, rows].unflatten(0, (cache.size(1), -1))[..., None]
        weights = torch.cat([earlier, scores], -1).softmax(-1)
        kept = weights[..., :1].flatten(0, 1).transpose(0, 1)
        output[rows] = kept * output[rows] + _mix(weights[..., 1:], values)


COMPILED = SimpleNamespace(
    get_scheduler_metadata=get_scheduler_metadata,
    flash_attn_varlen_func=flash_attn_varlen_func,
    reshape_and_cache_flash=reshape_and_cache_flash,
)


@contextmanager
def dense_kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash, "vllm_kernels", lambda: COMPILED)
        patch.setattr(attention_triton, "attend", attend_in_tiles)
        yield


@contextmanager
def gpu_attention(flash_version=3):
    """Start and run the engine inside this. With no version, our kernel's twin takes every key."""
    from vllm_dllm.model_executor.attention import backend

    with dense_kernels(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "CpuAttentionBuilder", backend.GpuAttentionBuilder)
        patch.setattr(flash, "usable_version", lambda *_: flash_version)
        yield
