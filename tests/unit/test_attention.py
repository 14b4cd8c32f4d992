"""Attention's plans, with dense twins in place of the GPU's kernels. No engine runs here."""

import inspect
import random
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import gpu_twins
from vllm_dllm.kernels.attention import SCRATCH, Sight
from vllm_dllm.model_executor.attention.flash import FusedWrite, most_sequences
from vllm_dllm.model_executor.attention.paged import Shape
from vllm_dllm.model_executor.recorder import record
from vllm_dllm.tools.checks.sample_pass import (
    MAX_REQUESTS,
    WINDOWS,
    SamplePass,
    cached,
    paged_attention,
    scratch,
    sliding,
)

SHAPE, CPU = Shape(6, 2, 16, 16, torch.float32), torch.device("cpu")
EVERY_WINDOW = list(WINDOWS.values())
every_kernel = pytest.mark.parametrize("flash_version", [3, 4, None])


@pytest.fixture(autouse=True)
def twins():
    with gpu_twins.dense_kernels():
        yield


def random_windows(rng, rows):
    """Any pattern at all, in up to `rows` rows."""
    windows = []
    while rows and len(windows) < MAX_REQUESTS and rng.random() < 0.9:
        count, start = min(rows, rng.choice([1, 1, 4, 17, 257])), rng.randrange(200)
        ends = [rng.randint(key + 1, start + count) for key in range(start, start + count)]
        window = cached(start, rng.choice([ends, [start + count] * count]))
        kept = rng.choice([count, rng.randint(1, count)])
        for row in range(kept, count):
            hole = sorted(rng.choices(range(start + count), k=2))
            run, gap = (sorted(rng.choices(range(kept, count + 1), k=2)) for _ in range(2))
            (window[row],) = scratch((row, row + 1), rng.randint(0, start + count), hole, run, gap)
        highest = [row[2] if row[0] == SCRATCH else row[0] for row in window]
        starts = [rng.randint(0, most) for most in highest]
        windows.append(rng.choice([window, sliding(window, starts)]))
        rows -= count
    return windows


def test_the_cpus_attention_is_dense_attention_row_by_row():
    sample = SamplePass(EVERY_WINDOW[:6] + EVERY_WINDOW[7:], SHAPE, 256)
    batch, output, cache = sample.batch, sample.expected(), sample.cache.unflatten(0, (-1, 16))
    query, key, value = sample.split(sample.product)
    sight, entries = Sight(*batch.sight), torch.cat([key, value], -1)
    for row, request in enumerate(batch.request):
        stored = cache[sample.pages[sample.slots[request]]].flatten(0, 1)
        (writing,) = ((batch.request == request) & (sight.own_key != SCRATCH)).nonzero()
        stored[sight.own_key[writing]] = entries[writing]
        own = Sight(*batch.sight[:, row])
        in_cache = {*range(own.visible_start, own.visible_end)}
        in_cache -= {*range(own.hole_start, own.hole_end)}
        in_pass = {*range(own.run_start, own.run_end)} - {*range(own.gap_start, own.gap_end)}
        in_pass |= {*range(own.group_start, own.group_end)}
        seen = torch.cat([stored[list(in_cache)], entries[list(in_pass)]])
        keys, values = seen.transpose(0, 1).chunk(2, -1)
        dense = F.scaled_dot_product_attention(query[row, :, None], keys, values, enable_gqa=True)
        torch.testing.assert_close(output[row], dense[:, 0])


@every_kernel
@pytest.mark.parametrize("rows", [1, 8, 544])
def test_one_recording_serves_every_batch_of_its_size(flash_version, rows):
    paged, write = paged_attention(SHAPE, CPU, flash_version), FusedWrite(16, CPU)
    empty = SamplePass([], SHAPE, rows)
    plan, product, cache = empty.plan(paged), empty.product, empty.cache
    output = torch.empty(rows, SHAPE.heads, SHAPE.head_size)

    def layer():
        query, key, value = empty.split(product)
        paged.load(plan, rows)
        write(key, value, cache, paged.cells[:rows])
        paged.layer(rows)(query, key, value, cache, empty.scale, output)

    recording = record(layer)
    assert not output.any() and cache[16:].isnan().all()  # only the null page was touched
    rng = random.Random(rows)
    batches = [random_windows(rng, rows) for _ in range(8)]
    batches += [[cached(7, [8])] * min(rows, MAX_REQUESTS), EVERY_WINDOW if rows == 544 else []]
    for windows in batches:
        SamplePass(EVERY_WINDOW[1:3], SHAPE, 32).run(paged)  # a pass of another size
        sample = SamplePass(windows, SHAPE, rows)
        plan.copy_(sample.plan(paged))
        product.copy_(sample.product)
        cache.copy_(sample.cache)
        recording.replay()
        torch.testing.assert_close(output, sample.expected())


@pytest.mark.parametrize("name", list(vars(gpu_twins.COMPILED)))
def test_each_twin_takes_what_vllms_function_takes(name):
    vllm = Path(find_spec("vllm").origin).parent
    assert name in (vllm / "v1/attention/backends/fa_utils.py").read_text()
    ours = list(inspect.signature(getattr(gpu_twins.COMPILED, name)).parameters)
    if name == "reshape_and_cache_flash":  # it is called by position
        from vllm._custom_ops import reshape_and_cache_flash

        assert list(inspect.signature(reshape_and_cache_flash).parameters) == ours
    else:  # their package cannot be imported without a driver, but this file can be run
        theirs = runpy.run_path(str(vllm / "vllm_flash_attn/flash_attn_interface.py"))
        inspect.signature(theirs[name]).bind(**dict.fromkeys(ours))


def test_flash_attention_takes_a_lone_kv_head_and_wider_pages():
    sample = SamplePass(EVERY_WINDOW, shape := Shape(4, 1, 8, 48, torch.float32), 544)
    torch.testing.assert_close(sample.run(paged_attention(shape, CPU, 3)), sample.expected())


def test_our_kernel_gets_only_the_keys_that_flash_attention_cannot_take():
    def keys_left(*names):
        windows, paged = [WINDOWS[name] for name in names], paged_attention(SHAPE, CPU, 3)
        rows = sum(map(len, windows))
        SamplePass(windows, SHAPE, rows).run(paged)
        tiles = paged.layer(rows).tiles
        bounds = tiles.table[: int(tiles.used), [3, 5, 6, 4]].view(-1, 2)
        return [[start, end] for start, end in bounds.tolist() if start < end]

    plain = "a canvas", "a block inside a canvas", "a long context"
    assert keys_left(*plain) == []
    assert keys_left(*plain, "drafts and their probes") == [[17, 18]]
    assert keys_left(*plain, "causal rows") == [[6, 21], [6, 25]]
    assert keys_left("a finished block and the next") == [[36, 40]]
    assert keys_left("a block and a guess in a sliding layer") == [[37, 48], [200, 204]]


def test_a_sliding_layer_hides_far_positions_in_the_cache_and_in_the_pass():
    # Positions 8 to 15 are scratch, and see the whole canvas of 30.
    window = scratch((0, 1), 30, hole=(8, 16), run=(0, 8)) * 8
    batch, positions = SamplePass([window], SHAPE, 8).batch, np.arange(8, 16)
    near = Sight(*batch.within(positions - 3, positions + 3, positions).sight)
    assert (near.visible_start == positions - 3).all() and (near.visible_end == positions + 3).all()
    assert near.run_start.tolist() == [0, 0, 0, 0, 1, 2, 3, 4]
    assert near.run_end.tolist() == [3, 4, 5, 6, 7, 8, 8, 8]


def test_a_crowd_gets_few_sequences_and_our_kernel_takes_those_left_over():
    paged = paged_attention(SHAPE, CPU, 3, max_rows=1024, seats=1024)
    sample = SamplePass([cached(seat % 7, [seat % 7 + 1]) for seat in range(1000)], SHAPE, 1024)
    torch.testing.assert_close(sample.run(paged), sample.expected())
    assert len(paged.layer(1024).sequences.seqused_k) == 261
    assert most_sequences(8192, 1024) == 992


def test_only_a_small_pass_has_its_keys_split():
    paged = paged_attention(Shape(32, 8, 128, 16, torch.bfloat16), CPU, splits_keys=True)
    assert [paged.layer(rows).splits for rows in (4, 32, 512)] == [32, 16, 1]
