"""One layer of a made-up pass, with a window of every kind."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels import attention
from vllm_dllm.model_executor.attention.paged import PagedAttention, Shape

# The index of a request's first key in this pass, and the `visible_end` of each of its rows.
Window = tuple[int, Sequence[int]]
WINDOWS: dict[str, Window] = {
    "a canvas": (0, [70] * 70),
    "a block inside a canvas": (21, [90] * 9),
    "a finished block and the next": (32, [36] * 4 + [40] * 4),
    "causal rows": (5, range(6, 26)),
    "drafts and their masks": (16, [17, 18, 19, 17, 18, 19]),
    "a long context": (400, [404] * 4),
    "a long prefill": (0, [(row // 4 + 1) * 4 for row in range(300)]),
}
MAX_REQUESTS, MAX_KEYS, MAX_ROWS = 8, 512, 512


def paged_attention(
    shape: Shape, device: torch.device, flash_version: int | None = None, splits_keys: bool = False
) -> PagedAttention:
    max_pages = -(-MAX_KEYS // shape.page_size)
    limits = MAX_ROWS, MAX_REQUESTS, max_pages
    return PagedAttention(shape, *limits, device, flash_version, 32, splits_keys)


class SamplePass:
    """On the host. Pages that no request holds are NaN, so that a stray read shows."""

    def __init__(self, windows: Sequence[Window], shape: Shape, rows: int) -> None:
        self.shape, self.rows, random = shape, rows, torch.Generator().manual_seed(len(windows))
        counts = np.array([len(ends) for _, ends in windows], np.int64)
        starts = np.array([start for start, _ in windows], np.int64)
        visible_end = np.array([end for _, ends in windows for end in ends], np.int64)
        self.batch, self.used = attention.Batch(counts, starts, visible_end), len(visible_end)
        self.slots = torch.randperm(MAX_REQUESTS, generator=random)[: len(windows)].numpy()
        page_count = MAX_REQUESTS * -(-MAX_KEYS // shape.page_size)
        pages = 1 + torch.randperm(page_count, generator=random).view(MAX_REQUESTS, -1)
        self.pages = pages.int().numpy()

        def normal(*size: int) -> Tensor:
            return torch.randn(size, generator=random).to(shape.dtype)

        page = shape.page_size, shape.kv_heads, 2 * shape.head_size
        cache = torch.full((1 + page_count, *page), torch.nan, dtype=shape.dtype)
        cache[0] = 0
        for slot, (start, ends) in zip(self.slots, windows, strict=True):
            held = pages[slot, : -(-max(*ends, start + len(ends)) // shape.page_size)]
            cache[held] = normal(len(held), *page)
        self.cache = cache.flatten(0, 1)
        # As in a model, the three are views of one product.
        self.product = normal(rows, shape.heads + 2 * shape.kv_heads, shape.head_size)
        self.scale = shape.head_size**-0.5

    def split(self, product: Tensor) -> tuple[Tensor, ...]:
        """The query, the key and the value."""
        return product.split([self.shape.heads, self.shape.kv_heads, self.shape.kv_heads], dim=1)

    def plan(self, paged: PagedAttention) -> Tensor:
        """Also gives `paged` the pages that this pass does not write, as earlier passes would."""
        known, page_size = self.pages.copy(), self.shape.page_size
        known[self.slots[self.batch.request], self.batch.own_key // page_size] = 0
        paged.pages[:MAX_REQUESTS] = torch.from_numpy(known).to(paged.pages.device)
        plan = paged.plan(self.batch, self.slots, self.pages, self.rows)
        return torch.from_numpy(plan).to(paged.pages.device)

    def run(self, paged: PagedAttention) -> Tensor:
        device = paged.pages.device
        cache = self.cache.to(device, copy=True)
        query, key, value = self.split(self.product.to(device))
        output = query.new_full(query.shape, torch.nan)
        paged.load(self.plan(paged), self.rows)
        attention.write(key, value, cache, paged.cells[: self.rows])
        paged.layer(self.rows)(query, cache, self.scale, output)
        return output.float().cpu()

    def expected(self) -> Tensor:
        """By torch's dense attention, in float32. The padding is zeros."""
        shape, cache = self.shape, self.cache.to(torch.float32, copy=True)
        query, key, value = self.split(self.product[: self.used].float())
        cells = self.batch.cells(self.slots, self.pages, shape.page_size)
        attention.write(key, value, cache, torch.from_numpy(cells))
        group, pages = shape.heads // shape.kv_heads, self.pages[self.slots]
        buckets = attention.plan_buckets(self.batch, pages, shape.page_size, torch.float32, group)
        output = torch.zeros(self.rows, shape.heads, shape.head_size)
        attention.attend(query, cache, buckets, self.scale, output)
        return output
