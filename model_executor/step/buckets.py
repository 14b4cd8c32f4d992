"""The few shapes that graphs are captured for. A step is padded up to the next one."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

# One run of a policy's program takes at most this many positions (windows times width) and windows,
# which bounds its scratch memory. The rest take another run.
MAX_CELLS, MAX_MEMBERS = 4096, 256
MAX_CHAINS = 16  # windows in a run that looks ahead. Few do at once, and each size is two graphs


def _round_up(size: int, sizes: Sequence[int]) -> int:
    index = bisect_left(sizes, size)
    return sizes[index] if index < len(sizes) else size


def _up_to(limit: int, sizes: Sequence[int]) -> tuple[int, ...]:
    return (*(size for size in sorted(set(sizes)) if size < limit), limit)


@dataclass(frozen=True)
class Buckets:
    """The sizes to pad to, each ascending. With none, nothing is padded."""

    max_requests: int
    reads: tuple[int, ...] = ()  # rows of the head
    rare_reads: tuple[int, ...] = ()  # the same in coarser steps, for its seldom used programs
    widths: tuple[int, ...] = ()  # of a policy's blocks
    counts: tuple[int, ...] = ()  # windows in one run of a policy

    @classmethod
    def for_graphs(cls, max_requests: int, max_rows: int, widths: Sequence[int]) -> "Buckets":
        # Up to 256 rows the head's cost is that of reading its weights, so padding is free.
        powers = [1 << n for n in range(3, 20)]
        between = [size * n // 4 for size in powers if size >= 256 for n in (5, 6, 7)]
        reads, rare_reads = _up_to(max_rows, powers + between), _up_to(max_rows, powers)
        return cls(max_requests, reads, rare_reads, tuple(sorted(set(widths))), (4, 16, 64, 256))

    @property
    def padded(self) -> bool:
        return bool(self.reads)

    def read_rows(self, count: int, rare: bool) -> int:
        return _round_up(count, self.rare_reads if rare else self.reads)

    def width(self, length: int) -> int:
        return _round_up(length, self.widths)

    def most_members(self, width: int, chained: bool = False) -> int:
        most = MAX_CHAINS if chained and self.padded else MAX_MEMBERS
        return min(self.max_requests, most, MAX_CELLS // width)

    def count(self, members: int, width: int) -> int:
        return min(_round_up(members, self.counts), self.most_members(width))

    def group_shapes(self) -> list[tuple[int, int]]:
        """Every (count, width), the largest first."""
        shapes = {(self.count(n, width), width) for n in self.counts for width in self.widths}
        return sorted(shapes, key=lambda shape: (-shape[0] * shape[1], shape))
