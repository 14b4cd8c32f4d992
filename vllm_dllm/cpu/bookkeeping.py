"""NumPy stand-ins for the Triton kernels with which the model runner keeps its books.

Each takes its kernel's launch arguments, in order. Arguments that matter only to
speculative decoding or context parallelism, which the host does not run, go unnamed.
"""

import ctypes
import warnings
from functools import cache
from typing import Any

import numpy as np
import vllm.v1.worker.cpu.shm  # noqa: F401  (must patch torch before the runner is imported)
from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels


def _ragged(bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each element of the runs that `bounds` delimits: its run, and its offset in it."""
    run = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    return run, np.arange(bounds[-1]) - bounds[run]


def _table(addresses: Tensor, strides: Tensor, group: int, rows: int) -> np.ndarray:
    """The kernels get block tables by address, one for each cache group."""
    pointer = ctypes.cast(int(addresses.numpy()[group]), ctypes.POINTER(ctypes.c_int32))
    return np.ctypeslib.as_array(pointer, (rows, int(strides[group])))


def apply_write(
    output: Tensor,
    stride: Any,
    rows: Tensor,
    starts: Tensor,
    contents: Tensor,
    ends: Tensor,
    *_: Any,
    MULTI_GROUP: bool,
    **__: Any,
) -> None:
    if MULTI_GROUP:
        raise NotImplementedError("The CPU platform runs models with one kind of KV cache.")
    write, offset = _ragged(np.append(0, ends.numpy()))
    cells = rows.numpy().astype(np.int64)[write] * stride + starts.numpy()[write] + offset
    output.numpy().reshape(-1)[cells] = contents.numpy()


def prepare_prefill_inputs(
    input_ids: Tensor,
    _next_tokens: Tensor,
    _next_stride: int,
    _lookahead: int,
    requests: Tensor,
    query_start: Tensor,
    all_token_ids: Tensor,
    _stride: int,
    prefill_lengths: Tensor,
    computed: Tensor,
    **_: Any,
) -> None:
    run, offset = _ragged(query_start.numpy()[: len(requests) + 1])
    request = requests.numpy()[run]
    start = computed.numpy()[request]
    rows = np.flatnonzero(start < prefill_lengths.numpy()[request])
    input_ids.numpy()[rows] = all_token_ids.numpy()[request[rows], (start + offset)[rows]]


def prepare_pos_seq_lens(
    positions: Tensor,
    seq_lens: Tensor,
    requests: Tensor,
    query_start: Tensor,
    computed: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    bounds, start = query_start.numpy()[: len(requests) + 1], computed.numpy()[requests.numpy()]
    run, offset = _ragged(bounds)
    positions.numpy()[: len(run)] = start[run] + offset
    seq_lens.zero_().numpy()[: len(start)] = start + np.diff(bounds)


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    prefill_lengths: Tensor,
    _drafts: Tensor,
    _stride: int,
    _logit_bounds: Tensor,
    logit_rows: Tensor,
    **_: Any,
) -> None:
    request = requests.numpy()
    last_rows = logit_rows.numpy()[:] = query_start.numpy()[1 : len(request) + 1] - 1
    decoding = seq_lens.numpy()[: len(request)] > prefill_lengths.numpy()[request]
    input_ids.numpy()[last_rows[decoding]] = last_sampled.numpy()[request[decoding], 0]


def post_update(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    _counts_stride: int,
    sampled: Tensor,
    _sampled_stride: int,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start: Tensor,
    all_token_ids: Tensor,
    _stride: int,
    total_lengths: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    request, counts, totals = requests.numpy(), num_sampled.numpy(), total_lengths.numpy()
    run, offset = _ragged(np.append(0, counts.cumsum()))
    owner, tokens = request[run], sampled.numpy()[run, offset]
    all_token_ids.numpy()[owner, totals[owner] + offset] = tokens
    last_sampled.numpy()[owner, 0] = tokens
    if token_counts is not None:
        np.add.at(token_counts.numpy(), (owner, tokens), 1)
    totals[request] += counts
    computed.numpy()[request] += (
        np.diff(query_start.numpy()[: len(request) + 1]) - num_rejected.numpy()
    )


def gather_block_tables(
    requests: Tensor,
    sources: Tensor,
    targets: Tensor,
    strides: Tensor,
    page_counts: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    request, (groups, capacity) = requests.numpy(), page_counts.shape
    for group in range(groups):
        used = page_counts.numpy()[group, request].max()
        source = _table(sources, strides, group, capacity)
        _table(targets, strides, group, len(request))[:, :used] = source[request, :used]


def compute_slot_mappings(
    _capacity: int,
    requests: Tensor,
    query_start: Tensor,
    positions: Tensor,
    tables: Tensor,
    strides: Tensor,
    page_sizes: Tensor,
    _enabled: Tensor,
    _sharded: Tensor,
    slots: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    run, _offset = _ragged(query_start.numpy()[: len(requests) + 1])
    request = requests.numpy()[run]
    for group, size in enumerate(page_sizes.tolist()):
        page, within = np.divmod(positions.numpy()[: len(run)], size)
        table = _table(tables, strides, group, request.max() + 1)
        slots.numpy()[group, : len(run)] = table[request, page].astype(np.int64) * size + within


STAND_INS = {
    f"vllm.v1.worker.gpu.{module}._{function.__name__}_kernel": function
    for module, function in [
        ("buffer_utils", apply_write),
        ("input_batch", prepare_prefill_inputs),
        ("input_batch", prepare_pos_seq_lens),
        ("input_batch", combine_sampled_and_draft_tokens),
        ("input_batch", post_update),
        ("block_table", gather_block_tables),
        ("block_table", compute_slot_mappings),
    ]
}


@cache
def register() -> None:
    with warnings.catch_warnings():  # vLLM's search for the kernels trips over torch's aliases
        warnings.simplefilter("ignore", FutureWarning)
        register_kernels(STAND_INS)
