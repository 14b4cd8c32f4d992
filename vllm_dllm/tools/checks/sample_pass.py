"""One layer of a made-up pass, with a window of every kind."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels import attention
from vllm_dllm.model_executor.attention.paged import PagedAttention, Shape

Row = tuple[int, ...]  # the fields of `Sight`, with rows counted from the window's first
Window = list[Row]
Span = tuple[int, int]
NOTHING = 0, 0


def cached(start: int, visible_ends: Iterable[int]) -> list[Row]:
    return [(key, 0, end, *[0] * 8) for key, end in enumerate(visible_ends, start)]


def sliding(window: Window, visible_starts: Iterable[int]) -> Window:
    return [(row[0], first, *row[2:]) for row, first in zip(window, visible_starts, strict=True)]


def scratch(
    group: Span, visible_end: int, hole: Span = NOTHING, run: Span = NOTHING, gap: Span = NOTHING
) -> list[Row]:
    """The rows of `group`."""
    return [(attention.SCRATCH, 0, visible_end, *hole, *run, *gap, *group)] * (group[1] - group[0])


WINDOWS: dict[str, Window] = {
    "a canvas": cached(0, [70] * 70),
    "a block inside a canvas": cached(21, [90] * 9),
    "a finished block and the next": cached(32, [36] * 4 + [40] * 4),
    "causal rows": cached(5, range(6, 26)),
    "drafts and their probes": cached(16, [17, 18]) + scratch((2, 3), 17) + scratch((3, 4), 18),
    "a long context": cached(400, [404] * 4),
    "a long prefill": cached(0, [(row // 4 + 1) * 4 for row in range(300)]),
    "a guess inside a canvas": cached(21, [90] * 9) + scratch((9, 18), 90, hole=(21, 30)),
    "a guess in the next block, and a shadow of it": (
        scratch((0, 4), 8)
        + cached(8, [12] * 4)
        + scratch((8, 12), 12)
        + scratch((12, 14), 12, run=(8, 12), gap=(9, 11))
    ),
    "a guess of a whole canvas": cached(0, [20] * 20) + scratch((20, 40), 0),
    "a sliding canvas": sliding(cached(0, [*range(7, 21), *[20] * 6]), [*[0] * 6, *range(14)]),
    "a block and a guess in a sliding layer": sliding(
        cached(200, [204] * 4) + scratch((4, 8), 200), [37] * 4 + [41] * 4
    ),
}
MAX_REQUESTS, MAX_KEYS, MAX_ROWS = 12, 512, 544


def paged_attention(
    shape: Shape,
    device: torch.device,
    flash_version: int | None = None,
    splits_keys: bool = False,
    max_rows: int = MAX_ROWS,
    seats: int = MAX_REQUESTS,
) -> PagedAttention:
    max_pages = -(-MAX_KEYS // shape.page_size)
    return PagedAttention(shape, max_rows, seats, max_pages, device, flash_version, 32, splits_keys)


def _batch_of(windows: Sequence[Window]) -> attention.Batch:
    counts = np.array([len(window) for window in windows], np.int64)
    rows = np.array([row for window in windows for row in window], np.int32)
    batch = attention.Batch(counts, rows.reshape(-1, len(attention.Sight._fields)).T.copy())
    is_scratch = batch.sight[attention.OWN_KEY] == attention.SCRATCH
    batch.sight[attention.RUN_START :] += (counts.cumsum() - counts)[batch.request] * is_scratch
    return batch


class SamplePass:
    """On the host. Pages that no request holds are NaN, so that a stray read shows."""

    def __init__(self, windows: Sequence[Window], shape: Shape, rows: int) -> None:
        self.shape, self.rows, random = shape, rows, torch.Generator().manual_seed(len(windows))
        self.batch, self.used = _batch_of(windows), sum(map(len, windows))
        seats = max(MAX_REQUESTS, len(windows))
        self.slots = torch.randperm(seats, generator=random)[: len(windows)].numpy()
        needed = [-(-max(row[2] for row in window) // shape.page_size) for window in windows]
        page_count = max(sum(needed) + 1, MAX_REQUESTS * -(-MAX_KEYS // shape.page_size))
        free = iter((1 + torch.randperm(page_count, generator=random)).tolist())
        self.pages = np.full((seats, -(-MAX_KEYS // shape.page_size)), next(free), np.int32)

        def normal(*size: int) -> Tensor:
            return torch.randn(size, generator=random).to(shape.dtype)

        page = shape.page_size, shape.kv_heads, 2 * shape.head_size
        cache = torch.full((1 + page_count, *page), torch.nan, dtype=shape.dtype)
        cache[0] = 0
        for slot, count in zip(self.slots, needed, strict=True):
            self.pages[slot, :count] = held = [next(free) for _ in range(count)]
            cache[held] = normal(count, *page)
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
        own_key = attention.Sight(*self.batch.sight).own_key
        writes = own_key != attention.SCRATCH
        known[self.slots[self.batch.request[writes]], own_key[writes] // page_size] = 0
        paged.pages[: len(known)] = torch.from_numpy(known).to(paged.pages.device)
        plan = paged.plan(self.batch, self.slots, self.pages, self.rows)
        return torch.from_numpy(plan).to(paged.pages.device)

    def run(self, paged: PagedAttention) -> Tensor:
        device = paged.pages.device
        cache = self.cache.to(device, copy=True)
        query, key, value = self.split(self.product.to(device))
        output = query.new_full(query.shape, torch.nan)
        paged.load(self.plan(paged), self.rows)
        attention.write(key, value, cache, paged.cells[: self.rows])
        paged.layer(self.rows)(query, key, value, cache, self.scale, output)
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
        attention.attend(buckets, query, key, value, cache, self.scale, output)
        return output
