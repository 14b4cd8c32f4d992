"""The CPU's kernels against their twins, at sizes that do not fill their vectors."""

import random

import pytest
import torch

from tests.unit.test_attention import random_windows
from tests.unit.test_head import WIDE
from vllm_dllm.kernels.cpu import layers
from vllm_dllm.kernels.cpu.attention import PagedPass
from vllm_dllm.model_executor.attention.paged import Shape
from vllm_dllm.tools.checks.kernels import KERNELS, Subject
from vllm_dllm.tools.checks.sample_pass import WINDOWS, SamplePass


def paged_pass(sample):
    size, group = sample.shape.page_size, sample.shape.heads // sample.shape.kv_heads
    cells = sample.batch.cells(sample.slots, sample.pages, size)
    return PagedPass(sample.batch, sample.pages[sample.slots], cells, size, group)


@pytest.fixture(params=[1, 3])
def threads(request):
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(usual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(14, 2, 64, 16), (3, 3, 6, 48), (5, 1, 44, 16)])
@pytest.mark.parametrize("name", ["the CPU's attention", "the CPU's layers"])
def test_each_equals_its_twin(threads, name, sizes, dtype):
    subject = Subject(torch.device("cpu"), Shape(*sizes, dtype), None, 901, WIDE)
    assert not (verdict := KERNELS[name].check(subject)).failed, verdict


@pytest.mark.parametrize("seed", range(8))
def test_attention_takes_any_pattern(seed):
    windows = [WINDOWS["causal rows"], *random_windows(random.Random(seed), 400)[:9]]
    sample = SamplePass(windows, Shape(6, 2, 16, 16, torch.float32), sum(map(len, windows)))
    cache = sample.cache.clone()
    result = paged_pass(sample).attend_product(sample.product.flatten(1), cache, sample.scale)
    torch.testing.assert_close(result, sample.expected().flatten(1))


def test_what_would_read_or_write_out_of_bounds_is_refused():
    sample = SamplePass([WINDOWS["causal rows"]], Shape(2, 2, 8, 16, torch.float32), 20)
    product, ones = sample.product.flatten(1), torch.ones(4, 8)
    with pytest.raises(ValueError, match="does not fit"):
        paged_pass(sample).attend_product(product, sample.cache[:16], 1.0)
    with pytest.raises(ValueError, match="does not fit"):
        paged_pass(sample).attend_product(product[1:], sample.cache, 1.0)
    with pytest.raises(ValueError, match="needs 8 contiguous"):
        layers.rms_norm(ones, None, ones[0, :7], 1e-6)
    with pytest.raises(IndexError, match="outside the rotary table"):
        layers.rotate(product, layers.Heads(2, 2, 8), torch.arange(20), ones)
