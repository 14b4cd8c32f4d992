"""Each Triton kernel against its torch twin: on a GPU, or else under Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import attention, embedding, statistics

PAGE, HEADS, KV_HEADS, HEAD = 16, 6, 2, 64
ON_GPU = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)
# Triton reads this variable when it is imported, so those cases run in a process of their own.
DEVICES = ["cpu"] if os.environ.get("TRITON_INTERPRET") else [ON_GPU]


def windows():
    """(start, visible_end for each row): canvas, block, two blocks, causal, and a verify pass."""
    return [
        (0, [70] * 70),
        (21, [90] * 9),
        (32, [36] * 4 + [40] * 4),
        (5, list(range(6, 26))),
        (16, [17, 18, 19, 17, 18, 19]),
    ]


def paged(requests, dtype):
    torch.manual_seed(0)
    counts, starts = np.array([(len(ends), start) for start, ends in requests]).T
    batch = attention.Batch(counts, starts, np.concatenate([ends for _, ends in requests]))
    table = (1 + torch.randperm(len(requests) * 6)).view(-1, 6).int()
    cache = torch.full(((table.numel() + 1) * PAGE, KV_HEADS, 2 * HEAD), torch.nan, dtype=dtype)
    slots = [(pages[:, None] * PAGE + torch.arange(PAGE)).flatten() for pages in table]
    for own, (start, ends) in zip(slots, requests, strict=True):  # all else stays NaN
        used = own[: max(*ends, start + len(ends))]
        cache[used] = torch.randn(len(used), KV_HEADS, 2 * HEAD).to(dtype)
    return batch, table, cache, torch.randn(len(batch.request), HEADS, HEAD).to(dtype), slots


def torch_attention(batch, table, cache, query):
    output, buckets = (
        torch.empty_like(query),
        attention.plan_buckets(batch, table.numpy(), PAGE, query.dtype, HEADS // KV_HEADS),
    )
    attention.attend(query, cache, buckets, 0.125, output)
    return output


def test_paged_attention_is_dense_attention_row_by_row():
    batch, table, cache, query, slots = paged(windows(), torch.float32)
    output = torch_attention(batch, table, cache, query)
    for row, request in enumerate(batch.request):
        seen = sorted({*range(batch.visible_end[row]), batch.own_key[row]})
        key, value = cache[slots[request][seen]].transpose(0, 1).chunk(2, -1)
        dense = F.scaled_dot_product_attention(query[row, :, None], key, value, enable_gqa=True)
        torch.testing.assert_close(output[row], dense[:, 0])


def test_flash_attention_gets_the_windows_that_it_can_express():
    def segments(requests):
        first = paged(requests, torch.float32)[0].segments()
        return None if first is None else first.tolist()

    assert segments(windows()[:3]) == [0, 70, 79, 83]
    assert segments(windows()[3:4]) is None  # a segment for each row would not pay
    assert segments([windows()[0], (16, [17, 17])]) is None  # a row's own key is past its end


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("device", DEVICES)
def test_the_attention_kernel_equals_its_twin(device, dtype):
    from vllm_dllm.kernels.attention_triton import TilePlan

    plan = TilePlan(128, 8, HEADS // KV_HEADS, torch.device(device))
    addresses = plan.tiles.data_ptr(), plan.visible_end.data_ptr()
    for requests in (windows(), windows()[2:]):  # the second pass must leave no tile behind
        batch, table, cache, query, _ = paged(requests, dtype)
        plan.update(batch)
        padded = F.pad(query, (0, 0, 0, 0, 0, 128 - len(query))).to(device)
        output = torch.zeros_like(padded)
        plan.attend(padded, cache.to(device), table.to(device), PAGE, 0.125, output)
        expected = torch_attention(batch, table, cache.float(), query.float())
        tolerance = 1e-5 if dtype == torch.float32 else 4e-3
        torch.testing.assert_close(
            output[: len(query)].float().cpu(), expected, atol=tolerance, rtol=0
        )
        assert not output[len(query) :].any()
        assert (plan.tiles.data_ptr(), plan.visible_end.data_ptr()) == addresses


def awkward_logits(dtype):
    model = ModelTraits(False, False, 17, (), vocab_size=9000, tokenizer_size=8990)
    logits = 4 * torch.randn(6, 9000, generator=torch.Generator().manual_seed(0))
    logits[1, [17, 8995]] = 99  # the mask, and an id with no token
    logits[2, [8000, 40]] = 50  # a tie across tiles
    logits[3, :5000] = -torch.inf
    logits[4, 3], logits[4, 4] = torch.nan, torch.inf
    logits[5] = torch.nan
    return logits.to(dtype), model


def assert_same_summary(summary, logits, model):
    expected = statistics.summarise(statistics.allowed_logits(logits.clone(), model))
    assert expected.top[2] == 40
    torch.testing.assert_close([f.cpu() for f in summary], list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("device", DEVICES)
def test_the_statistics_kernel_equals_its_twin(device, dtype):
    from vllm_dllm.kernels.statistics_triton import summarise_allowed

    logits, model = awkward_logits(dtype)
    assert_same_summary(summarise_allowed(logits.to(device), model), logits, model)


@pytest.mark.parametrize("device", DEVICES)
def test_the_embedding_kernel_equals_its_twin(device):
    from vllm_dllm.kernels.embedding_triton import guide_and_probe

    torch.manual_seed(0)
    inputs = torch.randn(3, 5, 96), torch.randn(3, 1, 96), torch.rand(3, 5), torch.rand(3, 5)
    inputs[0][1, 2] = 0
    output = guide_and_probe(*(tensor.to(device) for tensor in inputs))
    torch.testing.assert_close(output.cpu(), embedding.guide_and_probe(*inputs))


def test_guidance_and_the_probe_on_a_worked_example():
    embeds, centroid = torch.tensor([[[1.0, 1, 0], [2, 0, 0]]]), torch.tensor([[[0.5, 1, 1]]])
    weights = torch.tensor([[0.175, 0]]), torch.tensor([[0, 0.2]])
    expected = torch.tensor([[[0.9125, 1, 0.175], [2, 0.2, 0.2]]])
    torch.testing.assert_close(embedding.guide_and_probe(embeds, centroid, *weights), expected)


def test_the_kernels_equal_their_twins_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "equals_its_twin"]
    ran = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)
    assert b"5 passed" in ran.stdout, ran.stdout.decode()


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    subprocess.run([sys.executable, "-m", "tests.compile_kernels"], env=environment, check=True)
    assert len(list(tmp_path.glob("*/*.cubin"))) == 6
