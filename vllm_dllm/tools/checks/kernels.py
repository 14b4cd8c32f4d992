"""Each kernel against its plain twin, on made-up inputs of a model's sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import attention, embedding, head, head_torch, switches
from vllm_dllm.kernels.cpu import layers as cpu_layers
from vllm_dllm.kernels.cpu.attention import PagedPass
from vllm_dllm.kernels.cpu.threads import DTYPES
from vllm_dllm.model_executor.attention.flash import FusedWrite
from vllm_dllm.model_executor.attention.paged import Shape
from vllm_dllm.tools.checks.sample_logits import KINDS, SETTINGS, sample_filters, sample_logits
from vllm_dllm.tools.checks.sample_pass import (
    MAX_ROWS,
    WINDOWS,
    SamplePass,
    cached,
    paged_attention,
)
from vllm_dllm.tools.checks.verdicts import Verdict, isolated

# Of an output of attention, whose values are standard normal.
ATTENTION_TOLERANCE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
CROWD = 1024  # requests of one row each: vLLM's seats on a large card


@dataclass(frozen=True)
class Subject:
    """What an engine's kernels run on."""

    device: torch.device
    shape: Shape
    flash_version: int | None
    hidden_size: int
    model: ModelTraits


def _within(result: Tensor, expected: Tensor, tolerance: float) -> Verdict:
    gap = float((result.cpu() - expected).abs().max())
    return Verdict.of(gap <= tolerance, f"differs by {gap:.1e} at most")  # false for a NaN


def _attention(subject: Subject, flash: bool = False, splits_keys: bool = False) -> Verdict:
    """A small pass, a large one and a crowded one, since each size has its own launch."""
    version = subject.flash_version if flash else None
    paged = paged_attention(subject.shape, subject.device, version, splits_keys, CROWD, CROWD)
    small = [WINDOWS["a long context"], WINDOWS["drafts and their probes"]]
    crowd = [cached(seat % 7, [seat % 7 + 1]) for seat in range(CROWD)]
    passes = [(small, 16), (list(WINDOWS.values()), MAX_ROWS), (crowd, CROWD)]
    samples = [SamplePass(windows, subject.shape, rows) for windows, rows in passes]
    result = torch.cat([sample.run(paged) for sample in samples])
    expected = torch.cat([sample.expected() for sample in samples])
    return _within(result, expected, ATTENTION_TOLERANCE[subject.shape.dtype])


def _fused_write(subject: Subject) -> Verdict:
    sample, device = SamplePass([], subject.shape, rows=64), subject.device
    _, key, value = sample.split(sample.product.to(device))
    cells = torch.arange(64, device=device) * 37
    fused, plain = (torch.zeros_like(sample.cache, device=device) for _ in range(2))
    FusedWrite(subject.shape.page_size, device)(key, value, fused, cells)
    attention.write(key, value, plain, cells)
    return _within(fused, plain.cpu(), tolerance=0)


def _head(subject: Subject) -> Verdict:
    model, rows = subject.model, len(KINDS) * len(SETTINGS)
    logits, drafted = (sample_logits(rows, model, subject.shape.dtype, seed) for seed in (0, 1))
    filters = sample_filters(rows, model)
    drafts = head_torch.predict(drafted.clone(), filters, model)[:, 1].long()

    def run(predict: Callable, resample: Callable, device: torch.device) -> Tensor:
        copy = partial(Tensor.to, device=device, copy=True)
        own = head.Filters(*map(copy, filters))
        results = [predict(copy(logits), given, model) for given in (None, own)]
        results.append(resample(copy(logits), copy(drafted), copy(drafts), own, model))
        return torch.cat(results, dim=1).cpu()

    result = run(head.predict, head.resample, subject.device)
    expected = run(head_torch.predict, head_torch.resample, torch.device("cpu"))
    tokens = [0, 1, 6, 7, 12, 13]
    agree = torch.isclose(result, expected, rtol=1e-2, atol=1e-3)
    agree[:, tokens] = (result == expected)[:, tokens]
    count = int(agree.all(dim=1).sum())
    return Verdict.of(count == rows, f"{count} of {rows} rows agree")


def _embedding(subject: Subject) -> Verdict:
    random, hidden = torch.Generator().manual_seed(0), subject.hidden_size
    inputs = [torch.randn(3, width, hidden, generator=random) for width in (8, 1)]
    inputs += torch.rand(2, 3, 8, generator=random)
    result = embedding.guide_and_probe(*(tensor.to(subject.device) for tensor in inputs))
    return _within(result, embedding.guide_and_probe_in_torch(*inputs), tolerance=1e-4)


def _cpu_attention(subject: Subject) -> Verdict:
    shape = subject.shape
    windows = list(WINDOWS.values())
    sample = SamplePass(windows, shape, rows=sum(map(len, windows)))
    cells = sample.batch.cells(sample.slots, sample.pages, shape.page_size)
    pages, group = sample.pages[sample.slots], shape.heads // shape.kv_heads
    paged = PagedPass(sample.batch, pages, cells, shape.page_size, group)
    result = paged.attend_product(sample.product.flatten(1), sample.cache.clone(), sample.scale)
    return _within(result, sample.expected().flatten(1), ATTENTION_TOLERANCE[shape.dtype])


def _cpu_layers(subject: Subject) -> Verdict:
    shape, random, rows, epsilon = subject.shape, torch.Generator().manual_seed(0), 67, 1e-6
    heads, size = cpu_layers.Heads(shape.heads, shape.kv_heads, shape.head_size), shape.head_size

    def uniform(*sizes: int) -> Tensor:
        return (2 * torch.rand(sizes, generator=random) - 1).to(shape.dtype)

    def normalised(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight.float(), epsilon)

    x, residual = uniform(2, rows, subject.hidden_size)
    weight, gates_and_ups = uniform(subject.hidden_size), torch.cat([x, residual], dim=1)
    results = [cpu_layers.rms_norm(x, residual, weight, epsilon)[0]]
    expected = [normalised(x + residual, weight), F.silu(x.float()) * residual]
    results.append(cpu_layers.swiglu(gates_and_ups))

    product, angles = uniform(rows, heads.queries + heads.keys, size), uniform(rows, size)
    positions, weight = torch.randperm(rows, generator=random), uniform(size)
    low, high = normalised(product, weight).chunk(2, dim=-1)
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    expected.append(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).flatten(1))
    results.append(product.flatten(1))
    norms = cpu_layers.HeadNorms(weight, weight, epsilon)
    cpu_layers.rotate(results[-1], heads, positions, angles, norms)
    return _within(torch.cat(results, 1), torch.cat(expected, 1), ATTENTION_TOLERANCE[shape.dtype])


class Kernel(NamedTuple):
    switch: str | None
    check: Callable[[Subject], Verdict]
    devices: tuple[str, ...] = ("GPU",)


KERNELS = {
    "attention kernel": Kernel(None, _attention),
    "split keys": Kernel("split_keys", partial(_attention, splits_keys=True)),
    "FlashAttention": Kernel("flash_attention", partial(_attention, flash=True)),
    "fused cache write": Kernel("fused_write", _fused_write),
    "head": Kernel("head", _head, ("GPU", "CPU")),
    "ASRD's embeddings": Kernel("embedding", _embedding),
    "the CPU's attention": Kernel("cpu_attention", _cpu_attention, ("CPU",)),
    "the CPU's layers": Kernel("layers", _cpu_layers, ("CPU",)),
}


def check_kernel(kernel: Kernel, subject: Subject) -> Verdict:
    if kernel.switch and not switches.enabled(kernel.switch):
        return Verdict.skipped(f"{switches.VARIABLE} turns it off")
    if ("CPU" if subject.device.type == "cpu" else "GPU") not in kernel.devices:
        return Verdict.skipped(f"it needs a {kernel.devices[0]}")
    if kernel.devices == ("CPU",) and subject.shape.dtype not in DTYPES:
        return Verdict.skipped("it is not used with this precision")
    if kernel.switch == "flash_attention" and not subject.flash_version:
        return Verdict.skipped("it is not used with this card, precision or page size")
    try:
        return isolated(subject.device, partial(kernel.check, subject))
    except Exception as error:  # a compiler or a driver can raise any kind
        return Verdict.crashed(error)
