"""A card's memory, counted by the rules of torch's caching allocator.

It takes *segments* from the driver, cuts *blocks* from them, and keeps a freed block for the next
tensor that fits. Graphs have a pool of segments of their own, which no eager call can use.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from vllm_dllm.tools.rehearsal.cards import MIB, OUTSIDE_TORCH

_SMALL = MIB  # torch packs tensors up to this size tightly, so we only add them up
_SHARED_SEGMENT, _OWN_SEGMENT_FROM = 20 * MIB, 10 * MIB


@dataclass(eq=False)
class Block:
    pool: Hashable  # None outside graphs
    size: int
    before: "Block | None" = None  # its neighbours in the segment
    after: "Block | None" = None


class Allocator:
    def __init__(self, total: int) -> None:
        self.total = self.limit = total
        self.allocated = self.peak_allocated = self.peak_reserved = 0
        self.mapped = 0
        """The bytes of the KV cache, which vLLM takes from the driver itself."""
        self.pools: dict[Hashable, int] = {None: 0}
        """The bytes of each pool's segments."""
        self._small = 0
        self._unused: list[Block] = []

    @property
    def reserved(self) -> int:
        return self._small + sum(self.pools.values())

    @property
    def free(self) -> int:
        return self.total - OUTSIDE_TORCH - self.mapped - self.reserved

    def take(self, size: int, pool: Hashable) -> Block:
        size = _round_up(size, 512)
        if size <= _SMALL:
            block = Block(pool, size)
            self._small += size
        else:
            block = self._cut(self._best_fit(size, pool) or self._new_segment(size, pool), size)
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def _best_fit(self, size: int, pool: Hashable) -> Block | None:
        fitting = [block for block in self._unused if block.pool == pool and block.size >= size]
        if block := min(fitting, key=lambda block: block.size, default=None):
            self._unused.remove(block)
        return block

    def _new_segment(self, size: int, pool: Hashable) -> Block:
        size = _SHARED_SEGMENT if size < _OWN_SEGMENT_FROM else _round_up(size, 2 * MIB)
        if size > self._room() and pool is None:
            self.empty_cache()
        if size > self._room():
            raise torch.OutOfMemoryError(
                f"Tried to allocate {size // MIB} MiB, with {self._room() // MIB} MiB left."
            )
        self.pools[pool] = self.pools.get(pool, 0) + size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return Block(pool, size)

    def _room(self) -> int:
        return min(self.free, self.limit - self.reserved)

    def _cut(self, block: Block, size: int) -> Block:
        if block.size - size > _SMALL:
            rest = Block(block.pool, block.size - size, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._unused.append(rest)
        return block

    def give_back(self, block: Block) -> None:
        self.allocated -= block.size
        if block.size <= _SMALL:
            self._small -= block.size
            return
        if block.after and block.after in self._unused:
            self._unused.remove(block.after)
            _join(block, block.after)
        if block.before and block.before in self._unused:
            _join(block.before, block)
        else:
            self._unused.append(block)

    def empty_cache(self, pool: Hashable = None) -> None:
        """Return the pool's unused segments to the driver."""
        for block in list(self._unused):
            if block.pool == pool and not (block.before or block.after):
                self._unused.remove(block)
                self.pools[pool] -= block.size

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved


def _join(first: Block, second: Block) -> None:
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
