"""Each Triton kernel against its torch twin: on a GPU, or else under Triton's interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import gpu_twins
from vllm_dllm.config.traits import BLOCK_CAUSAL, ModelTraits
from vllm_dllm.kernels import attention_triton, embedding, head_torch, head_triton
from vllm_dllm.kernels.statistics import Filters
from vllm_dllm.model_executor.attention import flash
from vllm_dllm.model_executor.attention.paged import Shape
from vllm_dllm.tools.checks.sample_logits import sample_filters, sample_logits
from vllm_dllm.tools.checks.sample_pass import WINDOWS, SamplePass, paged_attention, scratch

ON_GPU = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)
# Triton reads this variable when it is imported, so those cases run in a process of their own.
DEVICES = ["cpu"] if os.environ.get("TRITON_INTERPRET") else [ON_GPU]


@pytest.mark.parametrize(
    ("shape", "flash_version", "splits_keys"),
    [
        (Shape(3, 1, 24, 16, torch.float32), None, False),
        (Shape(4, 2, 64, 16, torch.float16), None, True),
        (Shape(6, 2, 64, 48, torch.float16), 3, False),
        (Shape(2, 1, 512, 16, torch.float16), None, True),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_attention_kernel_equals_its_twin(
    device, shape, flash_version, splits_keys, monkeypatch
):
    if device == "cpu":
        monkeypatch.setattr(flash, "vllm_kernels", lambda: gpu_twins.COMPILED)
        monkeypatch.setattr(attention_triton, "MAX_SPLITS", 4)  # the interpreter is slow
        monkeypatch.setattr(attention_triton, "PROGRAMS", 32 if splits_keys else 4)
    elif flash_version and not (flash_version := flash.usable_version(shape.dtype, 64, 48)):
        pytest.skip("this card has no FlashAttention 3 or 4")
    paged = paged_attention(shape, torch.device(device), flash_version, splits_keys)
    windows = list(WINDOWS.values())
    lone = scratch((0, 1), 0) + scratch((1, 2), 150, hole=(20, 140), run=(0, 1))
    # The second pass must leave no tile behind. Its first row sees only its own key.
    passes = [
        (windows[1:6] + windows[7:9] + windows[10:], 112),
        ([lone, windows[5], windows[11]], 16),
    ]
    if splits_keys and device == "cpu":
        del passes[0]  # too many rows for so few programs to split
    for windows, rows in passes:
        sample = SamplePass(windows, shape, rows)
        assert (paged.layer(rows).splits > 1) == splits_keys
        tolerance = 1e-5 if shape.dtype == torch.float32 else 4e-3
        torch.testing.assert_close(sample.run(paged), sample.expected(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_the_heads_kernel_equals_its_twin(device, dtype):
    model = ModelTraits(BLOCK_CAUSAL, 17, (), vocab_size=4500, tokenizer_size=4490)
    if device == "cuda":
        model = ModelTraits(BLOCK_CAUSAL, 151669, (), vocab_size=151936, tokenizer_size=151670)
    logits, drafted = (sample_logits(42, model, dtype, seed) for seed in (0, 1))
    drafted[1], filters = logits[1], sample_filters(42, model)
    drafts = head_torch.predict(drafted.clone(), filters, model)[:, 1].long()

    def compare(name, rows, *tensors, filters=filters):
        def run(head, device):
            given = [tensor[rows].to(device, copy=True) for tensor in tensors]
            own = filters and Filters(*(column[rows].to(device, copy=True) for column in filters))
            return getattr(head, name)(*given, own, model).cpu()

        result, expected = run(head_triton, device), run(head_torch, "cpu")
        assert torch.equal(result[:, :2], expected[:, :2])
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-3)

    # The interpreter is slow, so there each type takes its own few rows.
    few = {torch.float32: [0, 1, 2], torch.float16: [3, 4, 11], torch.bfloat16: [26, 9, 40]}[dtype]
    compare("predict", slice(6), logits, filters=None)
    compare("predict", few if device == "cpu" else slice(None), logits)
    if device == "cuda" or dtype == torch.bfloat16:
        compare(
            "resample", [0, 1, 2, 4] if device == "cpu" else slice(None), logits, drafted, drafts
        )


@pytest.mark.parametrize("device", DEVICES)
def test_the_embedding_kernel_equals_its_twin(device):
    from vllm_dllm.kernels.embedding_triton import guide_and_probe

    torch.manual_seed(0)
    inputs = torch.randn(3, 5, 96), torch.randn(3, 1, 96), torch.rand(3, 5), torch.rand(3, 5)
    inputs[0][1, 2] = 0
    output = guide_and_probe(*(tensor.to(device) for tensor in inputs), embedding.MIN_SQUARED_NORM)
    torch.testing.assert_close(output.cpu(), embedding.guide_and_probe(*inputs))


def test_guidance_and_the_probe_on_a_worked_example():
    embeds, centroid = torch.tensor([[[1.0, 1, 0], [2, 0, 0]]]), torch.tensor([[[0.5, 1, 1]]])
    weights = torch.tensor([[0.175, 0]]), torch.tensor([[0, 0.2]])
    expected = torch.tensor([[[0.9125, 1, 0.175], [2, 0.2, 0.2]]])
    torch.testing.assert_close(embedding.guide_and_probe(embeds, centroid, *weights), expected)


@pytest.fixture(scope="module")
def compilation(tmp_path_factory):
    """The process that compiles, and its cache. It runs while the interpreter does."""
    cache = tmp_path_factory.mktemp("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        yield process, cache
        process.kill()


def test_the_kernels_equal_their_twins_under_the_interpreter(compilation):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "equals_its_twin"]
    ran = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)
    assert ran.returncode == 0 and b"8 passed" in ran.stdout, ran.stdout.decode()


def test_the_kernels_compile_for_ampere_hopper_and_blackwell(compilation):
    process, cache = compilation
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    folder = Path(attention_triton.__file__).parent
    sources = "".join(path.read_text() for path in folder.glob("*_triton.py"))
    kernels = re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE)
    assert {path.stem for path in cache.glob("*/*.cubin")} == set(kernels)
